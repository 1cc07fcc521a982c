"""Converters for convolution, pooling and padding operators."""

from typing import Any

import numpy as np
import tensorflow as tf

from ...structure.receptive_field import ReceptiveField
from .values import LayoutError, OnnxNode, OpSpec

# Narrow groups are slow, so they merge into block-diagonal kernels of up to this many inputs.
MAX_MERGED_CHANNELS = 64
AUTO_PAD_MODES = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


def _get_window_geometry(
    node: OnnxNode, kernel_shape: Any
) -> tuple[np.ndarray, list[int], np.ndarray]:
    """Returns the dilated kernel size, the strides, and the padding as [axis, (before, after)]."""
    strides = node.get("strides", default=[1] * len(kernel_shape))
    size = (np.array(kernel_shape) - 1) * node.get("dilations", default=1) + 1
    pads = np.reshape(node.get("pads", default=[0, 0] * len(kernel_shape)), (2, -1)).T
    if (mode := node.get_choice("auto_pad", AUTO_PAD_MODES)).startswith("SAME"):
        pads = _compute_same_padding(node.x.shape[2:], size, strides)
        pads = pads if mode == "SAME_UPPER" else pads[:, ::-1]
    return size, strides, pads


def _compute_same_padding(input_size: Any, size: np.ndarray, strides: list[int]) -> np.ndarray:
    total = np.maximum((-(-np.array(input_size) // strides) - 1) * strides + size - input_size, 0)
    return np.stack([total // 2, total - total // 2], 1)


def _pad(x: tf.Tensor, pads: np.ndarray, fill: float = 0) -> tf.Tensor:
    return tf.pad(x, [(0, 0), *pads.tolist(), (0, 0)], constant_values=fill) if pads.any() else x


def convert_conv(node: OnnxNode) -> OpSpec:
    kernel, groups = node.get("kernel", 1), node.get("group")
    size, strides, pads = _get_window_geometry(node, kernel.shape[2:])
    kernel = kernel.transpose(*range(2, kernel.ndim), 1, 0)
    is_2d, dilations = kernel.ndim == 4, node.get("dilations")
    window = ReceptiveField.create(size, strides, -pads[:, 0]) if is_2d else None
    subsample = None
    if max(dilations or [1]) > 1 and max(strides) > 1:  # TensorFlow cannot do both at once
        subsample = tuple(slice(None, None, stride) for stride in (1, *strides))
        strides = [1] * len(size)
    is_same = (pads == _compute_same_padding(node.x.shape[2:], size, strides)).all()
    is_depthwise = is_2d and groups > 1 and kernel.shape[2] == 1 and len(set(strides)) == 1
    padding = "SAME" if is_same and pads.any() else "VALID"

    def forward(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        x = x if is_same else _pad(x, pads)
        if is_depthwise:
            kernel = tf.reshape(kernel, (*kernel.shape[:2], groups, -1))
            y = tf.nn.depthwise_conv2d(x, kernel, (1, *strides, 1), padding, dilations=dilations)
        else:
            kernels = _merge_groups(kernel, groups)
            parts = zip(tf.split(x, len(kernels), -1) if kernels[1:] else [x], kernels, strict=True)
            y = tf.concat(
                [tf.nn.convolution(*part, strides, padding, dilations=dilations) for part in parts],
                -1,
            )
        return tf.nn.bias_add(y[subsample] if subsample else y, bias)

    weights, order = [kernel, node.get("bias", 2, np.zeros(kernel.shape[-1]))], node.x.channels_last
    if not is_2d:
        return OpSpec(forward, order, weights=weights)
    kind = "Depthwise" * is_depthwise + "Conv2D"
    return OpSpec(forward, order, "conv", window, weights, kind, is_map=True)


def _merge_groups(kernel: tf.Tensor, groups: int) -> list[tf.Tensor]:
    """Splits a grouped `kernel` into ungrouped kernels that each cover one or more groups."""
    if groups == 1:
        return [kernel]
    in_channels, out_channels = kernel.shape[-2], kernel.shape[-1] // groups
    candidates = (n for n in range(2, groups + 1) if n * in_channels <= MAX_MERGED_CHANNELS)
    merge_count = max((n for n in candidates if groups % n == 0), default=1)
    mask = np.kron(np.eye(merge_count), np.ones((in_channels, out_channels))).astype(np.float32)
    with tf.init_scope():
        parts = tf.split(kernel, groups // merge_count, -1)
        return [tf.concat([part] * merge_count, -2) * mask for part in parts]


def convert_conv_transpose(node: OnnxNode) -> OpSpec:
    if node.x.rank != 4:
        raise ValueError(f"only two spatial axes are supported, got {node.x.rank - 2}")
    node.get_choice("dilations", [[1, 1]], [1, 1])
    kernel, input_size = node.get("kernel", 1).transpose(2, 3, 1, 0), np.array(node.x.shape[2:])
    size, strides, pads = _get_window_geometry(node, kernel.shape[:2])
    full_size = (input_size - 1) * strides + size
    padded_size = full_size + node.get("output_padding", default=0)
    start, output_shape = pads[:, 0], padded_size - pads.sum(1)
    if node.get("output_shape") or node.get("auto_pad").startswith("SAME"):
        output_shape = np.array(node.get("output_shape", default=input_size * strides))
        total_padding = np.maximum(padded_size - output_shape, 0)
        start = (
            total_padding // 2
            if node.get("auto_pad") == "SAME_UPPER"
            else total_padding - total_padding // 2
        )
    (top, left), (bottom, right) = start, start + output_shape
    extra_pads = np.stack([[0, 0], np.maximum(start + output_shape - full_size, 0)], 1)

    def forward(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        shape = (tf.shape(x)[0], *full_size.tolist(), kernel.shape[2])
        y = tf.nn.conv2d_transpose(x, kernel, shape, strides, "VALID")
        return _pad(y, extra_pads)[:, top:bottom, left:right] + bias

    window = ReceptiveField.create_centered(np.ceil(size / strides) + 1, 1 / np.array(strides))
    weights = [kernel, node.get("bias", 2, np.zeros(kernel.shape[2]))]
    return OpSpec(
        forward, node.x.channels_last, "other", window, weights, croppable=False, is_map=True
    )


def convert_pool(node: OnnxNode) -> OpSpec:
    size, strides, pads = _get_window_geometry(node, node.get("kernel_shape"))
    if size.tolist() != node.get("kernel_shape"):
        raise ValueError(f"dilations={node.get('dilations')} is unsupported")
    input_size, ceil_pads = np.array(node.x.shape[2:]), np.zeros_like(pads)
    if node.get("ceil_mode"):  # adds one window, if that starts inside the input
        span = input_size + pads.sum(1) - size
        starts_inside = span + -span % strides < input_size + pads[:, 0]
        ceil_pads[:, 1] = -span % strides * starts_inside
    is_same = (pads + ceil_pads == _compute_same_padding(input_size, size, strides)).all()
    counts_padding = node.get("count_include_pad") and pads.any()

    def forward(x: tf.Tensor) -> tf.Tensor:
        pool = tf.nn.max_pool if node.op_type == "MaxPool" else tf.nn.avg_pool
        if is_same and not counts_padding:
            return pool(x, size.tolist(), strides, "SAME")
        if node.op_type == "MaxPool":
            return pool(_pad(x, pads + ceil_pads, -3e38), size.tolist(), strides, "VALID")
        mask = _pad(tf.ones((1, *x.shape[1:-1], 1)), pads, float(counts_padding or 0))
        total, count = (
            pool(_pad(tensor, ceil_pads), size.tolist(), strides, "VALID")
            for tensor in (_pad(x, pads), mask)
        )
        return total / count

    if len(size) != 2:
        return OpSpec(forward, node.x.channels_last)
    window = ReceptiveField.create(size, strides, -pads[:, 0])
    return OpSpec(forward, node.x.channels_last, "pool", window, is_map=True)


def convert_pad(node: OnnxNode) -> OpSpec:
    x, pads, mode = node.x, np.zeros((node.x.rank, 2), int), node.get("mode")
    pads[node.get("axes", 3, list(x.onnx_order))] = np.reshape(node.get("pads", 1), (2, -1)).T
    pads, fill = pads[list(x.order)], float(np.ravel(node.get("value", 2, 0))[0])
    if pads[0].any():
        raise LayoutError

    def forward(x: tf.Tensor) -> tf.Tensor:
        x = x[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in pads.tolist())]
        if mode == "constant":
            return tf.pad(x, np.maximum(pads, 0), constant_values=fill)
        for axis in np.flatnonzero((pads > 0).any(1)).tolist():
            x = tf.gather(x, np.pad(np.arange(x.shape[axis]), pads[axis].clip(0), mode), axis=axis)
        return x

    window = ReceptiveField.create(offset=-pads[1:3, 0]) if x.is_map else None
    return OpSpec(forward, x.order, window=window, croppable=mode != "wrap")
