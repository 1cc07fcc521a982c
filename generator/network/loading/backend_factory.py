"""Infers a model's input shape and pixel scaling, and creates its TensorFlow backend."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from ...errors import AtlasError, format_option, format_root_cause
from ...inputs.models.inspection import OPAQUE_GRAPH_ADVICE
from ...inputs.models.onnx_files import OnnxModel
from ...inputs.preprocessing import Preprocessing
from ...structure.graph import Graph
from ...structure.layers import find_layers
from ...structure.model import Framework, ModelInfo
from ..execution.backend import TensorFlowBackend
from ..execution.preprocessing import Preprocessor
from ..execution.validation import Reference
from ..layer_copies import is_keras_model
from .flat_graph import FlatGraph, NodeCall
from .flattening import FlatKerasGraph, iter_sublayers
from .outputs import classify_loss, expose_logits, select_output

DEFAULT_SIZE = (224, 224)
# Validation tolerances, as fractions of a tensor's largest magnitude.
FLOAT32_TOLERANCE, FLOAT16_TOLERANCE = 0.002, 0.03

type Size = tuple[int, int]


@dataclass(frozen=True)
class _ConvertedModel:
    trace: FlatGraph
    parameter_count: int
    is_size_assumed: bool
    create_reference: Callable[[int], Reference]  # from the output's index
    framework: Framework = "tensorflow"


def create_backend(
    model: Any,
    size: Size | None = None,
    output_name: str | None = None,
    default_size: Size | None = None,
    saved_loss: Any = None,
) -> TensorFlowBackend:
    """`model` is Keras, PyTorch or ONNX. `default_size` applies if its input size is dynamic."""
    convert = _convert_keras if is_keras_model(model) else _convert_onnx
    converted = convert(model, size, default_size)
    trace = converted.trace
    if not any(node.role == "conv" for node in trace.nodes):
        raise _create_no_convolution_error(trace)
    index, name = select_output(trace, output_name)
    logits, output = expose_logits(trace, tf.nest.flatten(trace.outputs)[index].index)
    loss = saved_loss or (getattr(model, "loss", None) if is_keras_model(model) else None)
    is_backbone = getattr(model, "num_classes", None) == 0  # timm's convention
    graph = Graph(trace.nodes, logits)
    info = ModelInfo(
        input_shape=tuple(graph.nodes[0].shape),
        output=replace(output, loss=classify_loss(loss, index, name), is_embedding=is_backbone),
        layers=find_layers(graph),
        parameter_count=converted.parameter_count,
        cost=sum(graph.nodes[node].cost for node in graph.live_nodes),
        max_tensor_size=max(math.prod(node.shape) for node in graph.nodes),
        scales_pixels=_detect_scaling(trace, graph),
        is_size_assumed=converted.is_size_assumed,
        framework=converted.framework,
        graph=graph,
    )
    return TensorFlowBackend(
        info,
        graph,
        trace.calls,
        [getattr(value, "dtype", None) for value in trace.values],
        converted.create_reference(index),
        Preprocessor(Preprocessing(), info.input_shape),
    )


def _convert_keras(model: Any, size: Size | None, default_size: Size | None) -> _ConvertedModel:
    for weight in model.weights:
        _check_weight(getattr(weight, "path", weight.name), weight)
    declared = _get_declared_shape(model, size)
    resizing = (layer for layer in iter_sublayers(model) if type(layer).__name__ == "Resizing")
    inner_size = next(((layer.height, layer.width) for layer in resizing), None)
    shape = _resolve_input_shape(declared, size, inner_size or default_size)
    try:
        with warnings.catch_warnings(action="ignore"):
            trace = FlatKerasGraph(model, _create_probe(shape), squeeze_channel=len(declared) == 2)
    except AtlasError:
        raise
    except Exception as error:  # the user's layers may raise anything
        raise AtlasError(
            f"The model fails on an input of shape {shape}: {format_root_cause(error)} "
            f"If it expects another size, pass {format_option('size')}."
        ) from error

    def run_model(index: int, inputs: tf.Tensor, _: list[int]) -> tuple[Any, dict[int, Any]]:
        """The nodes are the model's own layers, so only its output needs a comparison."""
        inputs = inputs[..., 0] if len(declared) == 2 else inputs
        with warnings.catch_warnings(action="ignore"):
            return tf.nest.flatten(model(_pack_input(model, inputs), training=False))[index], {}

    advice = "A layer wired with training=True does this, and so may code that keeps state."
    return _ConvertedModel(
        trace,
        sum(math.prod(weight.shape) for weight in model.weights),
        None in declared[:2] and not size and not inner_size,
        lambda index: Reference(partial(run_model, index), 4, FLOAT16_TOLERANCE, advice),
    )


def _convert_onnx(model: Any, size: Size | None, default_size: Size | None) -> _ConvertedModel:
    """A PyTorch module is exported first, and remains the reference for the output."""
    from ..onnx.graph_converter import GraphConverter
    from ..onnx.pytorch import export_to_onnx

    run_module = None
    if not isinstance(model, OnnxModel):
        model, run_module = export_to_onnx(model, size or default_size or DEFAULT_SIZE)
    trace = GraphConverter(
        model, _create_probe(_resolve_input_shape(model.input_shape, size, default_size))
    )
    for node, call in zip(trace.nodes[1:], trace.calls[1:], strict=True):
        for weight in call.operation.weights:
            _check_weight(node.name, weight)

    def run_reference(
        name: str, inputs: tf.Tensor, nodes: list[int]
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        # A node that `expose_logits` has replaced has no counterpart in the file.
        nodes = [node for node in nodes if isinstance(trace.calls[node], NodeCall)]
        names = [name, *(trace.tensor_names[node] for node in nodes)]
        output, *values = trace.run_reference(np.asarray(inputs), names)
        if run_module:
            index = [value.name for value in model.proto.graph.output].index(name)
            outputs = (run_module(np.moveaxis(x, -1, 0)[None])[index] for x in inputs.numpy())
            output = np.vstack([trace.to_stored_layout(name, row) for row in outputs])
        return output, dict(zip(nodes, values, strict=True))

    advice = "Some operator is read wrongly. An export with another opset may avoid it."
    return _ConvertedModel(
        trace,
        sum(node.parameter_count for node in trace.nodes),
        (bool(run_module) or None in model.input_shape) and not size,
        lambda index: Reference(
            partial(run_reference, sorted(trace.outputs)[index]),
            max(model.batch_size, 2),
            FLOAT32_TOLERANCE,
            advice,
        ),
        model.framework,
    )


def _pack_input(model: Any, inputs: tf.Tensor) -> Any:
    """A model's single input may be nested in a list or a dictionary."""
    structure = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
    return tf.nest.pack_sequence_as(structure, [inputs])


def _check_weight(name: str, weight: Any) -> None:
    """A ReLU can turn NaN into zero, which would look like dead filters."""
    if tf.as_dtype(weight.dtype).is_floating and np.isnan(tf.reduce_sum(weight)):
        raise AtlasError(
            f"The weight '{name}' holds NaN, so training diverged. Use an earlier checkpoint, or "
            "train with a lower learning rate."
        )


def _create_no_convolution_error(trace: FlatGraph) -> AtlasError:
    for node in trace.nodes:
        if node.kind in ("TFSMLayer", "KerasLayer"):
            return AtlasError(f"The layer '{node.name}' cannot be opened. {OPAQUE_GRAPH_ADVICE}")
    for name, cause in trace.trace_errors.items():
        return AtlasError(
            f"The subclassed model or layer '{name}' cannot be traced ({cause}). Write its call() "
            "with keras.ops, or wire its layers into a Functional model in file.py:function."
        )
    return AtlasError(
        "The model has no 2-D convolution over an image, so it has no filters to show. "
        "convatlas needs Conv2D, DepthwiseConv2D or SeparableConv2D layers."
    )


def _get_declared_shape(model: Any, size: Size | None) -> tuple[int | None, ...]:
    """Without the batch axis. A subclassed model declares none, but records its first input's."""
    if inputs := getattr(model, "inputs", None):
        shapes = [tensor.shape for tensor in inputs]
    else:
        config = model.get_build_config() or {}
        recorded = config.get("input_shape") or config.get("shapes_dict") or (None, None, None, 3)
        shapes = list(recorded.values() if isinstance(recorded, dict) else recorded)
        shapes = shapes if tf.nest.is_nested(shapes[0]) else [shapes]
    if len(shapes) > 1:
        raise AtlasError(
            f"The model has {len(shapes)} inputs, and convatlas feeds it one image. Wrap it in a "
            "model with one input that fixes the others, and pass that as file.py:function."
        )
    declared = tuple(shapes[0])[1:]
    if len(declared) not in (2, 3) or declared[2:] not in ((), (1,), (3,), (None,)):
        raise AtlasError(
            f"The model takes inputs of shape {declared}. convatlas needs a 2-D convolution over "
            "(height, width, channels), with 1 or 3 channels last. If the inputs are images, "
            "wrap the model to take that shape, and pass it as file.py:function."
        )
    return (*size, *declared[2:]) if size and not inputs else declared


def _resolve_input_shape(
    declared: tuple[int | None, ...], size: Size | None, default_size: Size | None
) -> tuple[int, ...]:
    fallback = size or default_size or DEFAULT_SIZE
    height, width = (fixed or other for fixed, other in zip(declared, fallback, strict=False))
    if size and tuple(size) != (height, width):
        raise AtlasError(
            f"The model's input is fixed at {height}x{width}, so {format_option('size')} cannot "
            "change it."
        )
    channels = 1 if len(declared) == 2 else declared[2] or 3
    return height, width, channels


def _create_probe(shape: tuple[int, ...]) -> tf.Tensor:
    """Black, grey and white stripes, wide enough to survive a resize or a crop."""
    levels = np.arange(shape[1]) * 6 // shape[1] % 3 * 127.5
    return tf.constant(np.broadcast_to(levels[:, None], (1, *shape)), tf.float32)


def _detect_scaling(trace: FlatGraph, graph: Graph) -> bool:
    """Whether the probe reaches the first convolution normalised, or centred as in Caffe."""
    first = next(graph.nodes[i] for i in graph.live_nodes if graph.nodes[i].role == "conv")
    values = np.asarray(tf.cast(trace.values[first.inputs[0]], tf.float32))[..., 0]
    low, high = values.min(), values.max()
    # Clipping also gives small values, but turns the grey stripes white.
    keeps_grey = np.mean(np.abs(values - (low + high) / 2) < (high - low) / 4) > 0.1
    is_in_range = max(-low, high) <= 10 or (-140 < low < -90 and 90 < high < 160)
    return bool(keeps_grey and is_in_range)
