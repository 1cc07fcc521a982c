"""Infers a Keras operation's role and window from its config, or else from its gradient."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ...errors import AtlasError
from ...structure.graph import CROSS_CHANNEL_NORMS, Role
from ...structure.receptive_field import ReceptiveField
from ..layer_copies import get_class_names

CONVOLUTIONS = {"Conv2D", "DepthwiseConv2D", "SeparableConv2D"}
POOLING_LAYERS = {"MaxPooling2D", "AveragePooling2D"}
CHANNELWISE_LAYERS = {
    "Activation",
    "ReLU",
    "LeakyReLU",
    "ELU",
    "BatchNormalization",
    "Dropout",
    "Rescaling",
    "Normalization",
    "Add",
    "Multiply",
    "Subtract",
    "Average",
    "Maximum",
    "Minimum",
}
INTERPOLATION_TAPS = {"nearest": 1, "area": 1, "bicubic": 4, "lanczos3": 6, "lanczos5": 10}
# Keyed by layer or function name, in lower case and without underscores.
ACTIVATIONS = {name.replace("_", ""): name for name in dir(keras.activations) if name[0] != "_"}


def get_activation_name(operation: Any) -> str | None:
    """Return the name of the activation function that `operation` applies last, if any."""
    class_name = type(operation).__name__
    if get_class_names(operation) & {*CONVOLUTIONS, "Dense", "Activation"}:
        function = operation.activation
        if "Layer" in get_class_names(function):
            return get_activation_name(function)
        # tf.nn.softmax is named softmax_v2.
        name = getattr(function, "__name__", "custom").removesuffix("_v2")
        return None if name == "linear" else name
    if class_name == "ReLU" and operation.negative_slope:
        return "leaky_relu"
    name = str(operation.symbol).rpartition(".")[2] if class_name == "TFOpLambda" else class_name
    return ACTIVATIONS.get(name.lower().replace("_", ""))


def infer_geometry(
    operation: Any, call: Callable[..., Any], inputs: list[Any], output: Any
) -> tuple[Role, ReceptiveField | None, bool]:
    """Return the operation's role, its window on the input, and whether it is croppable."""
    class_name = type(operation).__name__
    if getattr(operation, "data_format", None) == "channels_first":
        raise AtlasError(
            f"The layer '{operation.name}' is channels-first, which is unsupported. Rebuild the "
            "model with data_format='channels_last'; its convolution weights need no conversion."
        )
    spatial_inputs = [i for i, x in enumerate(inputs) if _get_spatial_size(x).prod() > 1]
    if not spatial_inputs or not tf.is_tensor(output) or len(output.shape) < 4:
        return "other", None, False
    in_size = _get_spatial_size(inputs[spatial_inputs[0]])
    is_conv = bool(get_class_names(operation) & CONVOLUTIONS)
    if class_name in CONVOLUTIONS | POOLING_LAYERS:
        kernel = operation.kernel_size if is_conv else operation.pool_size
        dilation, same = getattr(operation, "dilation_rate", 1), operation.padding == "same"
        window = ReceptiveField.from_kernel(kernel, operation.strides, dilation, same, in_size)
        return "conv" if is_conv else "pool", window, True
    if class_name == "ZeroPadding2D":
        return "other", ReceptiveField.create(offset=-np.array(operation.padding)[:, 0]), True
    if class_name == "Cropping2D":
        return "other", ReceptiveField.create(offset=np.array(operation.cropping)[:, 0]), True
    keeps_shape = any(inputs[i].shape == output.shape for i in spatial_inputs)
    if (
        class_name in CHANNELWISE_LAYERS
        and keeps_shape
        and get_activation_name(operation) != "softmax"
    ):
        return "channelwise", ReceptiveField.create(), _is_croppable(call, inputs, output)
    if class_name == "Concatenate" and operation.axis in (-1, 3):
        return "other", ReceptiveField.create(), True
    if class_name in CROSS_CHANNEL_NORMS:
        # Global statistics, like a squeeze-and-excitation gate, do not widen the receptive field.
        is_per_position = np.ravel(operation.axis).tolist() in ([-1], [3])
        return (
            "channelwise",
            ReceptiveField.create(),
            is_per_position and class_name != "GroupNormalization",
        )
    if class_name == "Resizing" and np.any(in_size != _get_spatial_size(output)):
        return "other", _compute_resize_window(operation, in_size, _get_spatial_size(output)), False
    role, measured_window, croppable = _measure_window(
        call, inputs, spatial_inputs[0], _get_spatial_size(output)
    )
    return "conv" if is_conv else role, measured_window, croppable


def _get_spatial_size(value: Any) -> np.ndarray:
    is_map = tf.is_tensor(value) and len(value.shape) >= 4
    return np.array(value.shape[1:3] if is_map else (1, 1))


def _compute_resize_window(layer: Any, in_size: np.ndarray, out_size: np.ndarray) -> ReceptiveField:
    scale = in_size / out_size
    if layer.crop_to_aspect_ratio:
        scale = np.full(2, scale.min())
    elif getattr(layer, "pad_to_aspect_ratio", False):
        scale = np.full(2, scale.max())
    taps = INTERPOLATION_TAPS.get(layer.interpolation, 2)
    if getattr(layer, "antialias", False) or layer.interpolation == "area":
        taps = taps * np.maximum(scale, 1)
    # A window that is not pixel-aligned can read one more pixel.
    window = ReceptiveField.create_centered(taps + ((scale - taps) % 2 != 0), scale)
    return ReceptiveField(
        window.size, window.stride, window.offset + (in_size - scale * out_size) / 2
    )


def _measure_window(
    call: Callable[..., Any], inputs: list[Any], input_index: int, out_size: np.ndarray
) -> tuple[Role, ReceptiveField | None, bool]:
    """Measure an unknown operation's window from the support of its input gradient."""
    if not all(tf.is_tensor(x) and x.dtype.is_floating for x in inputs):
        return "other", None, False
    rng = np.random.default_rng(0)
    samples = [tf.cast(rng.uniform(-1, 3, (4, *x.shape[1:])), x.dtype) for x in inputs]
    in_size = _get_spatial_size(inputs[input_index])
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(samples)
        output = call(*samples)

    def find_support(position: np.ndarray, channel: slice) -> np.ndarray:
        upstream = np.zeros(output.shape, np.float32)
        upstream[:, position[0], position[1], ..., channel] = 1
        upstream *= rng.uniform(1, 2, output.shape[-1])
        gradient = tape.gradient(
            output,
            samples[input_index],
            tf.cast(upstream, output.dtype),
            tf.UnconnectedGradients.ZERO,
        )
        return np.argwhere(np.asarray(tf.cast(tf.convert_to_tensor(gradient), tf.float32)))

    radius = np.maximum(out_size // 8, 1)
    positions = np.clip([out_size // 2 - radius, out_size // 2 + radius], 0, out_size - 1)
    try:
        first, second = (find_support(position, slice(None))[:, 1:3] for position in positions)
    except LookupError, tf.errors.OpError:  # no gradient is defined
        return "other", None, False
    if not len(first) or not len(second):
        return "other", None, False
    size = np.maximum(np.ptp(first, axis=0), np.ptp(second, axis=0)) + 1
    if np.any((size > 1) & ((first.min(0) == 0) | (second.max(0) == in_size - 1))):
        return "other", None, False
    distance = np.maximum(positions[1] - positions[0], 1)
    stride = np.maximum(second.min(0) - first.min(0), 1) / distance
    overhang = np.abs(stride * out_size - in_size) > 2 * (size + stride)
    if np.any(stride != stride.round()) or (np.any(overhang) and np.any(size > 1)):
        return "other", ReceptiveField.create_centered(size + 1, in_size / out_size), False
    window = ReceptiveField.create(size, stride, first.min(0) - positions[0] * stride)
    if np.any(size > 1) or np.any(out_size != in_size) or np.any(window.offset):
        return "other", window, False
    same_shape = output.shape == samples[input_index].shape
    per_channel = same_shape and not find_support(positions[0], slice(1))[:, -1].any()
    return "channelwise" if per_channel else "other", window, _is_croppable(call, samples, output)


def _is_croppable(call: Callable[..., Any], samples: list[Any], output: Any) -> bool:
    def crop(x: Any) -> Any:
        top, left = np.minimum(_get_spatial_size(x) - 1, 1).tolist()
        return x[:, top:, left:] if top or left else x

    try:
        cropped_output = call(*map(crop, samples))
        error = tf.reduce_max(tf.abs(cropped_output - crop(output)))
        return bool(error <= 1e-3 * tf.reduce_max(tf.abs(output)))
    except ValueError, TypeError, tf.errors.OpError:
        return False
