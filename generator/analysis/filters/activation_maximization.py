"""Activation maximisation: inputs optimised for filters and for classes."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ...backend import INPUT_NODE, Tensor
from ...structure.cropped_subgraph import build_cropped_subgraph
from ...structure.layers import Layer
from ...structure.model import ModelInfo
from ...terminal import create_progress_bar
from ..network import Network
from .gradient_ascent import FourierParameterization, PixelParameterization, run_gradient_ascent
from .patches import crop_with_padding

FILTER_STEPS = 128
CLASS_STEPS = 128
UNREGULARIZED_STEPS = 32
MAX_CANVAS_SIDE = 128


@dataclass(frozen=True)
class FilterInputs:
    filters: list[int]
    pixels: np.ndarray
    values: np.ndarray  # the activations that they reach


@dataclass(frozen=True)
class ClassInputs:
    """By variant: "plain" and "regularised"."""

    classes: list[int]
    pixels: dict[str, np.ndarray]
    confidence: dict[str, np.ndarray]


@dataclass(frozen=True)
class Canvas:
    """The input that is optimised for a layer."""

    layer: Layer
    shape: tuple[int, ...]
    position: np.ndarray  # in the layer's feature map of that input
    cost: float  # FLOPs of one forward pass


def create_canvas(model: ModelInfo, layer: Layer, can_crop: bool) -> Canvas:
    """The smallest input that holds one receptive field, up to a limit; or the whole input."""
    if not model.graph:
        return Canvas(layer, model.input_shape, np.array(layer.grid) // 2, model.cost)
    subgraph = build_cropped_subgraph(model.graph, layer, (), MAX_CANVAS_SIDE, can_crop)
    middle, is_cropped = subgraph.grid // 2, np.any(subgraph.grid < layer.grid)
    position = np.minimum(subgraph.margin, middle) if is_cropped else middle
    return Canvas(layer, subgraph.shapes[0], position, subgraph.cost)


def maximize_filters(
    network: Network, canvas: Canvas, filters: list[int], steps: int = FILTER_STEPS
) -> FilterInputs:
    """Each result is cropped like the filter's top patches, so that the two are comparable."""
    backend, layer, (row, column) = network.backend, canvas.layer, canvas.position.tolist()

    def compute_activation(pixels: Tensor, indices: Tensor, pre_activation: bool = False) -> Tensor:
        inputs = {INPUT_NODE: backend.preprocess(pixels)}
        values = backend.run_subgraph(inputs, layer.node, pre_activation=pre_activation)
        return backend.xp.batch_gather(values[:, row, column], indices)

    (height, width, _), targets = canvas.shape, np.array(filters, np.int32)
    images = run_gradient_ascent(
        backend,
        partial(compute_activation, pre_activation=True),  # an inactive ReLU has no gradient
        FourierParameterization(canvas.shape),
        targets,
        steps,
        jitter=int(min(*layer.receptive_field.size, height, width) // 16),
        batch_size=int(np.clip(2**18 // (height * width), 1, 256)),
    )
    values = network.map_batches(backend.compile(compute_activation), images, targets)
    shape = network.info.input_shape
    corner = layer.receptive_field.get_patch_corner(canvas.position, shape)
    size = layer.receptive_field.get_patch_size(shape)
    return FilterInputs(
        filters, np.stack([crop_with_padding(x, corner, size) for x in images]), values
    )


def maximize_classes(network: Network, classes: list[int]) -> ClassInputs:
    backend, shape, pixels = network.backend, network.info.input_shape, {}

    def compute_logit(images: Tensor, indices: Tensor) -> Tensor:
        return backend.xp.batch_gather(network.forward_logits(images), indices)

    def compute_score(images: Tensor, indices: Tensor) -> Tensor:
        logits = network.task.normalize_logits(backend.xp, network.forward_logits(images))
        return backend.xp.batch_gather(logits, indices)

    ascend = partial(
        run_gradient_ascent, backend, targets=np.array(classes), batch_size=network.info.batch_size
    )
    with create_progress_bar(
        "Synthesising classes", UNREGULARIZED_STEPS + CLASS_STEPS, "steps"
    ) as bar:
        pixels["plain"] = ascend(
            compute_score, PixelParameterization(shape), steps=UNREGULARIZED_STEPS, jitter=0
        )
        bar.update(UNREGULARIZED_STEPS)
        jitter = max(1, min(shape[:2]) // 16)
        pixels["regularised"] = ascend(
            compute_logit, FourierParameterization(shape), steps=CLASS_STEPS, jitter=jitter
        )
        bar.update(CLASS_STEPS)
    scores = {name: network.compute_scores(x)[:, classes].diagonal() for name, x in pixels.items()}
    return ClassInputs(classes, pixels, scores)
