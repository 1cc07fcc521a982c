"""Equivalent, faster convolutions: batch norm folding, and depthwise kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ...structure.graph import Graph
from ..layer_copies import get_class_names


def fuse_convolutions(graph: Graph, calls: list[Any], dtypes: list[Any]) -> list[Any]:
    fused, nodes = list(calls), graph.nodes
    for index, consumers in graph.consumers.items():
        conv: Any = getattr(calls[index], "operation", None)
        is_linear_conv = nodes[index].kind == "Conv2D" and not nodes[index].activation
        if (
            "Layer" not in get_class_names(conv)
            or not is_linear_conv
            or any(dtypes[i] != tf.float32 for i in (index, *consumers))
        ):
            continue
        convolve = conv.convolution_op if conv.groups == 1 else _make_depthwise_op(conv)
        if not convolve:
            continue
        kernel, bias = _to_float64(conv.kernel), _to_float64(conv.bias) + np.zeros(conv.filters)
        feeds_batch_norm = [nodes[i].kind for i in consumers] == ["BatchNormalization"]
        norm = calls[consumers[0]].operation if feeds_batch_norm else None
        if norm and np.ravel(norm.axis).tolist() in ([-1], [3]):
            # Folding the batch norm into the kernel saves one pass over memory.
            std = np.sqrt(_to_float64(norm.moving_variance) + norm.epsilon)
            scale = _to_float64(norm.gamma, 1) / std
            bias = (bias - _to_float64(norm.moving_mean)) * scale + _to_float64(norm.beta)
            fused[index] = _make_convolution(convolve, kernel * scale, bias)
            fused[consumers[0]] = lambda x: x
        elif conv.groups > 1:
            fused[index] = _make_convolution(convolve, kernel, bias)
    return fused


def _to_float64(weight: Any, default: float = 0) -> np.ndarray:
    return np.asarray(default if weight is None else weight, np.float64)


def _make_depthwise_op(conv: Any) -> Callable[..., tf.Tensor] | None:
    """Use `depthwise_conv2d` if groups == input channels, as in ConvNeXt: Keras is far slower."""
    height, width, group_channels, _ = conv.kernel.shape
    if group_channels > 1 or len(set(conv.strides)) > 1 or max(conv.dilation_rate) > 1:
        return None
    return lambda x, kernel: tf.nn.depthwise_conv2d(
        x,
        tf.reshape(kernel, (height, width, conv.groups, -1)),
        (1, *conv.strides, 1),
        conv.padding.upper(),
    )


def _make_convolution(
    convolve: Callable[..., tf.Tensor], kernel: np.ndarray, bias: np.ndarray
) -> Callable[[tf.Tensor], tf.Tensor]:
    kernel_tensor, bias_tensor = tf.constant(kernel, tf.float32), tf.constant(bias, tf.float32)
    return lambda x: tf.nn.bias_add(convolve(tf.cast(x, tf.float32), kernel_tensor), bias_tensor)
