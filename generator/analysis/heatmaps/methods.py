"""The attribution methods. Each returns [target, row, column], and has an entry in `METHODS`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from ...structure.layers import HeatmapLayer
from ..network import Network
from .attribution import AttributionContext
from .cams import CAMS, compute_weighted_map
from .resampling import merge_branch_maps, resize_map

SCORECAM_FILTER_COUNT = 128
OCCLUSION_STEPS = 10
SMOOTHGRAD_SAMPLES = 24
SMOOTHGRAD_NOISE = 0.15
INTEGRATION_STEPS = 32
MAX_INTEGRATION_STEPS = (512, 4096)  # for the costliest networks, and for the cheapest
INTEGRATION_FLOPS = 4e11
INTEGRATION_TOLERANCE = 0.01
BASELINE_GREY = 128


def compute_cam(name: str, context: AttributionContext) -> np.ndarray:
    return CAMS[name](np, context.activation[None], context.gradient)


def compute_scorecam(
    context: AttributionContext, filter_count: int = SCORECAM_FILTER_COUNT
) -> np.ndarray:
    """Uses the `filter_count` maps with the highest variance; a constant map masks nothing."""
    ranges = np.ptp(context.activation, axis=(0, 1))
    by_variance = np.argsort(-context.activation.var((0, 1)), kind="stable")
    filters = by_variance[: min(filter_count, np.count_nonzero(ranges))]
    weights = np.zeros((len(context.targets), len(ranges)), np.float32)

    def apply_mask(index: int) -> np.ndarray:
        values = context.activation[..., filters[index]]
        mask = (values - values.min()) / ranges[filters[index]]
        mask = resize_map(mask, context.extent, context.pixels.shape, Image.Resampling.BILINEAR)
        return BASELINE_GREY + (context.pixels - BASELINE_GREY) * mask[..., None]

    if len(filters):
        logits = context.compute_perturbed_logits(len(filters), apply_mask).T
        exponentials = np.exp(logits - logits.max(1, keepdims=True))
        weights[:, filters] = exponentials / exponentials.sum(1, keepdims=True)
    return compute_weighted_map(np, context.activation, weights[:, None, None])


def compute_occlusion(context: AttributionContext, steps: int = OCCLUSION_STEPS) -> np.ndarray:
    """The mean drop in the logit over the grey windows, a quarter wide, that cover each pixel."""
    image_size = np.array(context.pixels.shape[:2])
    height, width = size = np.maximum(image_size // 4, 1)
    tops, lefts = (
        np.unique(np.linspace(0, end, steps).round().astype(int)) for end in image_size - size
    )
    windows = [np.s_[top : top + height, left : left + width] for top in tops for left in lefts]

    def occlude(index: int) -> np.ndarray:
        pixels = context.pixels.copy()
        pixels[windows[index]] = BASELINE_GREY
        return pixels

    occluded_logits = context.compute_perturbed_logits(len(windows), occlude)
    total = np.zeros((*image_size, len(context.targets)), np.float32)
    counts = np.zeros((*image_size, 1), np.float32)
    for window, logits in zip(windows, occluded_logits, strict=True):
        total[window] += context.logits[context.targets] - logits
        counts[window] += 1
    return np.moveaxis(total / np.maximum(counts, 1), -1, 0)


def compute_smoothgrad(
    context: AttributionContext, samples: int = SMOOTHGRAD_SAMPLES, noise: float = SMOOTHGRAD_NOISE
) -> np.ndarray:
    normal = np.random.default_rng(0).standard_normal((samples, *context.pixels.shape), np.float32)
    noisy = context.pixels + 255 * noise * normal
    _, gradients = context.gradients.compute_input_gradients(noisy, context.targets)
    return np.abs(gradients.mean(0)).sum(-1)


def compute_integrated_gradients(
    context: AttributionContext, steps: int | None = None, power: int = 2
) -> np.ndarray:
    """From a black baseline. Without `steps`, the step halves until completeness holds.

    The path is `pixels * t**power`, because gradients change fastest near black.
    """

    def integrate(times: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logits at `times[0]`, and the integrand summed over `times`."""
        first_logits, total = None, np.zeros((len(targets), *context.pixels.shape))
        for part in np.array_split(times.astype(np.float32), -(-len(times) // 32)):
            scaled = np.multiply.outer(part**power, context.pixels)
            logits, gradients = context.gradients.compute_input_gradients(scaled, targets)
            first_logits = logits[0] if first_logits is None else first_logits
            total += np.tensordot(power * part ** (power - 1), gradients, 1)
        return np.asarray(first_logits), (total * context.pixels).sum(-1)

    max_count = np.clip(INTEGRATION_FLOPS / context.network.info.cost, *MAX_INTEGRATION_STEPS)
    count, max_count = steps or INTEGRATION_STEPS, steps or max_count
    baseline_logits, endpoints = integrate(np.array([0.0, 1.0]), context.targets)
    delta = (context.logits - baseline_logits)[context.targets]
    maps = (endpoints / 2 + integrate(np.arange(1, count) / count, context.targets)[1]) / count
    while True:
        is_inexact = np.abs(maps.sum((1, 2)) - delta) > INTEGRATION_TOLERANCE * np.abs(delta)
        if 2 * count > max_count or not is_inexact.any():
            return maps.astype(np.float32)
        midpoints = integrate((np.arange(count) + 0.5) / count, context.targets[is_inexact])[1]
        maps[is_inexact] = (maps[is_inexact] + midpoints / count) / 2
        count *= 2


@dataclass(frozen=True)
class Method:
    label: str
    compute: Callable[[AttributionContext], np.ndarray]
    paper: str | None = None
    is_class_specific: bool = True
    is_pixel_level: bool = False  # the map has the input's resolution, not the layer's
    # Passes per image beyond the shared one: forward, and backward per target.
    passes: tuple[int, int] = (0, 0)

    @property
    def is_extra(self) -> bool:
        return any(self.passes)

    def attribute(self, context: AttributionContext) -> np.ndarray:
        """Combines the maps of the layer's branches."""
        if self.is_pixel_level:
            return self.compute(context)
        maps = list(map(self.compute, context.branches))
        return merge_branch_maps(maps, context.layer, context.pixels.shape, self.is_class_specific)

    def supports(self, network: Network) -> bool:
        if self.passes[1] and not network.backend.has_input_gradient:
            return False
        return network.task.target_count > 0 or not self.is_class_specific


METHODS = {
    "mean_activation": Method(
        "Mean activation", partial(compute_cam, "mean_activation"), is_class_specific=False
    ),
    "gradcam": Method("Grad-CAM", partial(compute_cam, "gradcam"), "Selvaraju et al. 2017"),
    "gradcam_plus_plus": Method(
        "Grad-CAM++", partial(compute_cam, "gradcam_plus_plus"), "Chattopadhay et al. 2018"
    ),
    "hirescam": Method("HiResCAM", partial(compute_cam, "hirescam"), "Draelos and Carin 2020"),
    "layercam": Method("LayerCAM", partial(compute_cam, "layercam"), "Jiang et al. 2021"),
    "scorecam": Method(
        "Score-CAM", compute_scorecam, "Wang et al. 2020", passes=(SCORECAM_FILTER_COUNT, 0)
    ),
    "occlusion": Method(
        "Occlusion",
        compute_occlusion,
        "Zeiler and Fergus 2014",
        is_pixel_level=True,
        passes=(OCCLUSION_STEPS**2, 0),
    ),
    "smoothgrad": Method(
        "SmoothGrad",
        compute_smoothgrad,
        "Smilkov et al. 2017",
        is_pixel_level=True,
        passes=(SMOOTHGRAD_SAMPLES, SMOOTHGRAD_SAMPLES),
    ),
    "integrated_gradients": Method(
        "Integrated gradients",
        compute_integrated_gradients,
        "Sundararajan et al. 2017",
        is_pixel_level=True,
        passes=(256, 256),
    ),
}


def get_default_method(network: Network, layer: HeatmapLayer) -> str:
    """Grad-CAM averages gradients over positions, which is wrong for a head that flattens."""
    graph = network.info.graph
    may_flatten = not graph or any(
        node.kind in ("Flatten", "Reshape") and graph.nodes[node.inputs[0]].is_spatial
        for node in (graph.nodes[index] for index in graph.live_nodes if index > min(layer.nodes))
    )
    if not network.task.target_count:
        return "mean_activation"
    return "hirescam" if may_flatten else "gradcam"
