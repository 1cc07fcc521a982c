"""Converters for shape, indexing, reduction, softmax and matrix product operators."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from ...structure.receptive_field import ReceptiveField
from .values import LayoutError, OnnxNode, OpSpec, Value, drop_batch_axis

REDUCTIONS: dict[str, Callable[..., tf.Tensor]] = {
    "ReduceMean": tf.reduce_mean,
    "ReduceSum": tf.reduce_sum,
    "ReduceMax": tf.reduce_max,
    "ReduceMin": tf.reduce_min,
    "ReduceL2": lambda x, *args: tf.sqrt(tf.reduce_sum(x * x, *args) + 1e-30),
    "ReduceSumSquare": lambda x, *args: tf.reduce_sum(x * x, *args),
    "GlobalAveragePool": tf.reduce_mean,
    "GlobalMaxPool": tf.reduce_max,
}


def _build_axis_op(
    x: Value, axes: Any, function: Callable[..., tf.Tensor], keepdims: bool = True
) -> OpSpec:
    """Wraps a `function` that acts on the ONNX `axes`, and drops them unless `keepdims`."""
    axes = [axis % x.rank for axis in np.ravel(axes).tolist()]
    is_local = not any(map(x.is_spatial_axis, axes))
    remaining = [axis for axis in x.order if keepdims or axis not in axes]
    output_order = tuple(sorted(remaining).index(axis) for axis in remaining)
    window, is_map = ReceptiveField.create() if is_local else None, x.is_map and len(remaining) > 3
    return OpSpec(
        function,
        x.order,
        window=window,
        output_order=output_order,
        is_map=is_map and (keepdims or is_local),
    )


def convert_transpose(node: OnnxNode) -> Value:
    x, perm = node.x, node.get("perm", default=node.x.onnx_order[::-1])
    shape = tuple(x.shape[axis] for axis in perm)
    return replace(x, shape=shape, order=tuple(map(perm.index, x.order)))


def convert_reshape(node: OnnxNode) -> OpSpec | Value:
    x, dims = node.x, np.ravel(node.get("shape", 1)).tolist()
    if not node.get("allowzero"):
        dims = [dim or x.shape[axis] for axis, dim in enumerate(dims)]
    shape = np.empty(x.shape, np.dtype([])).reshape(dims).shape
    return x if shape == x.shape else _build_reshape(x, shape)


def convert_flatten(node: OnnxNode) -> OpSpec:
    x, axis = node.x, node.get("axis")
    return _build_reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def convert_unsqueeze(node: OnnxNode) -> OpSpec:
    dummy = np.empty(node.x.shape, np.dtype([]))
    return _build_reshape(
        node.x, np.expand_dims(dummy, np.ravel(node.get("axes", 1)).tolist()).shape
    )


def convert_squeeze(node: OnnxNode) -> OpSpec:
    x = node.x
    axes = np.ravel(node.get("axes", 1, [a for a in x.order[1:] if x.shape[a] == 1])).tolist()
    axes = [axis for axis in axes if axis % x.rank != x.order[0]]  # never squeeze the batch axis
    stored_axes = list(map(x.get_stored_axis, axes))
    return _build_axis_op(
        x, axes, lambda x: tf.squeeze(x, stored_axes) if stored_axes else x, keepdims=False
    )


def _build_reshape(x: Value, shape: tuple[int, ...]) -> OpSpec:
    """The result is a feature map if height and width are preserved, as in a channel shuffle."""
    if x.order[0]:
        raise LayoutError
    new_axes = {(math.prod(shape[:axis]), dim): axis for axis, dim in enumerate(shape) if axis}
    spatial_axes = [
        new_axes.get((math.prod(x.shape[:axis]), x.shape[axis])) for axis in x.order[1:3]
    ]
    if x.is_map and len(shape) > 3 and None not in spatial_axes and len(set(spatial_axes)) == 2:
        other_axes = [axis for axis in range(1, len(shape)) if axis not in spatial_axes]
        return OpSpec(
            lambda x: tf.reshape(x, (-1, *x.shape[1:3], *(shape[axis] for axis in other_axes))),
            (*x.order[:3], *sorted(x.order[3:])),
            window=ReceptiveField.create(),
            kind="Regroup",
            output_order=(0, *filter(None, spatial_axes), *other_axes),
            is_map=True,
        )
    dims = shape[1:] if len(shape) > 1 or shape[0] == x.shape[0] else (shape[0] // x.shape[0],)
    output_order = tuple(range(len(dims) + 1))
    return OpSpec(
        lambda x: tf.reshape(x, (-1, *dims)),
        x.onnx_order,
        kind="Reshape",
        output_order=output_order,
        is_map=False,
    )


def convert_concat(node: OnnxNode) -> OpSpec:
    primary = max((x for x in node.inputs if isinstance(x, Value)), key=lambda x: x.is_map)
    axis = node.get("axis")

    def forward(*tensors: tf.Tensor) -> tf.Tensor:
        variables, batch_size = iter(tensors), tf.shape(tensors[0])[0]
        parts = [
            next(variables)
            if isinstance(x, Value)
            else tf.repeat(
                drop_batch_axis(x.transpose(primary.order))[None].astype("f"), batch_size, 0
            )
            for x in node.inputs
        ]
        return tf.concat(parts, primary.get_stored_axis(axis))

    has_constant = any(isinstance(x, np.ndarray) for x in node.inputs)
    return replace(
        _build_axis_op(primary, axis, forward), kind="Concatenate", croppable=not has_constant
    )


def _build_slice(x: Value, slices: dict[int, slice]) -> OpSpec:
    """`slices` is keyed by ONNX axis. Stops become negative, so that they also apply to a crop."""
    spans = [range(x.shape[axis])[slices.get(axis, slice(None))] for axis in x.order]
    index = [
        slice(span.start, span.stop - x.shape[axis] or None, span.step)
        if span.step > 0
        else slices[axis]
        for axis, span in zip(x.order, spans, strict=True)
    ]
    if spans[0] != range(x.shape[x.order[0]]):
        raise LayoutError
    spatial_spans = spans[1:3]
    is_forward = x.is_map and all(span.step > 0 for span in spatial_spans)
    window = (
        ReceptiveField.create(1, *zip(*((s.step, s.start) for s in spatial_spans), strict=True))
        if is_forward
        else None
    )
    reaches_end = all(
        span.stop == x.shape[axis] for axis, span in zip(x.order[1:3], spatial_spans, strict=False)
    )
    return OpSpec(lambda x: x[tuple(index)], x.order, window=window, croppable=reaches_end)


def convert_slice(node: OnnxNode) -> OpSpec:
    starts, ends = (np.ravel(node.get(*key)).tolist() for key in (("starts", 1), ("ends", 2)))
    axes, steps = node.get("axes", 3, range(len(starts))), node.get("steps", 4, [1] * len(starts))
    slices = zip(axes, map(slice, starts, ends, map(int, steps), strict=True), strict=True)
    return _build_slice(
        node.x, {int(axis) % node.x.rank: axis_slice for axis, axis_slice in slices}
    )


def convert_split(node: OnnxNode) -> list[OpSpec]:
    x, axis = node.x, node.get("axis") % node.x.rank
    sizes = node.get("split", 1, [math.ceil(x.shape[axis] / node.output_count)] * node.output_count)
    ends = np.cumsum(sizes).tolist()
    return [
        _build_slice(x, {axis: part}) for part in map(slice, [0, *ends[:-1]], ends, strict=True)
    ]


def convert_gather(node: OnnxNode) -> OpSpec:
    x, axis, indices = node.x, node.get("axis"), node.get("indices", 1)
    if indices.ndim > 1:  # PyTorch's as_strided, which indexes a flattened batch
        if axis or x.rank != 2:
            raise LayoutError
        output_order = tuple(range(indices.ndim))
        return OpSpec(
            lambda x: tf.gather(x, indices[0], axis=1), x.order, output_order=output_order
        )
    stored_axis, wrapped = x.get_stored_axis(axis), indices % x.shape[axis]
    return _build_axis_op(
        x, axis, lambda x: tf.gather(x, wrapped, axis=stored_axis), keepdims=bool(indices.ndim)
    )


def convert_gather_nd(node: OnnxNode) -> OpSpec:
    """PyTorch exports adaptive pooling as GatherND when the windows differ in size."""
    x, indices = node.x, node.get("indices", 1)
    *index_shape, depth = indices.shape
    if node.get("batch_dims") or x.order[0] < depth:
        raise LayoutError
    other_axes = [axis for axis in x.onnx_order[depth:] if axis != x.order[0]]
    flat_indices = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), x.shape[:depth], "wrap")
    shape = (-1, math.prod(x.shape[:depth]), *(x.shape[axis] for axis in other_axes))
    batch_axis, *moved_axes = (
        axis - depth + len(index_shape) for axis in (x.order[0], *other_axes)
    )
    return OpSpec(
        lambda x: tf.gather(tf.reshape(x, shape), flat_indices, axis=1),
        (x.order[0], *range(depth), *other_axes),
        kind="Reshape",
        output_order=(batch_axis, *range(len(index_shape)), *moved_axes),
        is_map=False,
    )


def convert_expand(node: OnnxNode) -> OpSpec:
    x = node.x
    shape = np.broadcast_shapes(x.shape, tuple(node.get("shape", 1)))
    if len(shape) > x.rank or shape[x.order[0]] != x.stored_shape[0]:
        raise LayoutError
    multiples = [1, *(shape[axis] // x.shape[axis] for axis in x.order[1:])]
    return OpSpec(
        lambda x: tf.tile(x, multiples), x.order, window=ReceptiveField.create(), croppable=False
    )


def convert_reduction(node: OnnxNode) -> OpSpec:
    x, is_global = node.x, node.op_type.startswith("Global")
    axes = x.onnx_order[2:] if is_global else np.ravel(node.get("axes", 1, [])).tolist()
    if not node.get("noop_with_empty_axes"):
        axes = axes or x.onnx_order
    stored_axes = list(map(x.get_stored_axis, axes))
    keepdims = bool(node.get("keepdims", default=1))
    spec = _build_axis_op(
        x, axes, lambda x: REDUCTIONS[node.op_type](x, stored_axes, keepdims), keepdims
    )
    is_pooling = x.is_map and sorted(stored_axes) == [1, 2] and not is_global
    return replace(spec, kind=f"Global{node.op_type}" if is_pooling else None)


def convert_softmax(node: OnnxNode) -> OpSpec:
    """Softmax and LogSoftmax. Before opset 13, `axis` covers all later axes too."""
    x, is_log = node.x, node.op_type == "LogSoftmax"
    first_axis, *later_axes = range(node.get("axis") % x.rank, x.rank)
    axes = [first_axis, *(axis for axis in later_axes if node.opset < 13 and x.shape[axis] > 1)]
    stored_axes = list(map(x.get_stored_axis, axes))

    def normalize(x: tf.Tensor) -> tf.Tensor:
        if len(stored_axes) == 1:
            return (tf.nn.log_softmax if is_log else tf.nn.softmax)(x, stored_axes[0])
        shifted = x - tf.reduce_max(x, stored_axes, keepdims=True)
        log_probabilities = shifted - tf.reduce_logsumexp(shifted, stored_axes, keepdims=True)
        return log_probabilities if is_log else tf.exp(log_probabilities)

    return replace(
        _build_axis_op(x, axes, normalize), activation="log_softmax" if is_log else "softmax"
    )


def convert_matmul(node: OnnxNode) -> OpSpec:
    """Gemm and MatMul."""
    x, (a, b, *_) = node.x, node.inputs
    node.get_choice("transA", [0], 0)
    if not isinstance(a, Value):
        raise ValueError("a constant input A is unsupported")
    if isinstance(b, Value) and node.op_type == "MatMul":
        if x.rank != b.rank or x.order[0] >= x.rank - 2:
            raise LayoutError
        return OpSpec(tf.matmul, x.batch_first, is_map=False)
    kernel = node.get("B", 1)
    if x.order[0] == x.rank - 1 or kernel.ndim > (2 if x.order[0] else x.rank):
        raise LayoutError
    kernel = drop_batch_axis(kernel) if kernel.ndim == x.rank > 2 else kernel
    kernel = (kernel.T if node.get("transB") else kernel) * node.get("alpha", default=1)
    if kernel.ndim < 2:
        raise ValueError(f"input B must be a matrix, got shape {kernel.shape}")
    bias = node.get("bias", 2, np.zeros(kernel.shape[-1])) * node.get("beta", default=1)
    is_local = x.is_map and x.order[-1] == x.rank - 1 and kernel.ndim == 2
    return OpSpec(
        lambda x, kernel, bias: tf.linalg.matmul(x, kernel) + bias,
        x.order if is_local else x.batch_first,
        window=ReceptiveField.create() if is_local else None,
        weights=[kernel, drop_batch_axis(np.atleast_2d(bias))],
        kind="Dense",
        is_map=is_local,
    )
