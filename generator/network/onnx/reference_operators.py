"""Replacements for the operators that ONNX's evaluator lacks, miscomputes or runs in Python loops.

The evaluator finds each by its class name, and passes the node's attributes as keywords.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import scipy.special
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_resize

type Outputs = tuple[np.ndarray, ...]


class _Window:
    """The geometry of a convolution or pooling. Each field has one value per spatial axis."""

    def __init__(self, kernel_shape: Any, attributes: dict[str, Any]) -> None:
        ones = np.ones(len(kernel_shape), int)
        self.kernel_shape, self.auto_pad = kernel_shape, attributes["auto_pad"]
        self.strides = ones * (attributes["strides"] or 1)
        self.dilations = ones * (attributes["dilations"] or 1)
        self.extent = (np.array(kernel_shape) - 1) * self.dilations + 1
        self.before, self.after = np.reshape(attributes["pads"] or [0, 0] * len(ones), (2, -1))

    def split_padding(self, total: np.ndarray) -> None:
        total = np.maximum(total, 0)
        self.before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
        self.after = total - self.before

    def iterate_taps(self, output_size: np.ndarray) -> Iterator[tuple[Any, Any]]:
        """Yields each kernel position's index, and its slices of the padded input."""
        for tap in np.ndindex(*self.kernel_shape):
            start = tap * self.dilations
            stop = start + (output_size - 1) * self.strides + 1
            yield (..., *tap), (..., *map(slice, start, stop, self.strides, strict=True))

    def slide(
        self, x: np.ndarray, fill: float, ceil_mode: int = 0, ceil_fill: float = 0
    ) -> Iterator[tuple[Any, np.ndarray]]:
        """Yields each kernel position's index, and its input value at every output position."""
        shape = np.array(x.shape[2:])
        if self.auto_pad.startswith("SAME"):
            self.split_padding((shape - 1) // self.strides * self.strides + self.extent - shape)
        span = shape + self.before + self.after - self.extent
        output_size = span // self.strides + 1
        if ceil_mode:
            output_size += (span % self.strides > 0) & (
                output_size * self.strides < shape + self.before
            )
        x = _pad(x, self.before, self.after, fill)
        x = _pad(x, 0 * span, np.maximum((output_size - 1) * self.strides - span, 0), ceil_fill)
        return ((tap, x[slices]) for tap, slices in self.iterate_taps(output_size))


def _pad(x: np.ndarray, before: np.ndarray, after: np.ndarray, fill: float) -> np.ndarray:
    widths = [(0, 0), (0, 0), *zip(before, after, strict=True)]
    return np.pad(x, widths, constant_values=fill) if np.any(widths) else x


def _add_bias(y: np.ndarray, bias: np.ndarray | None) -> Outputs:
    return (y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2)),)


class Conv(OpRun):
    """The default version's im2col takes 24 bytes for every input value and kernel position."""

    def _run(self, x: Any, kernel: Any, bias: Any = None, **attributes: Any) -> Outputs:
        groups, y = attributes["group"], np.float32(0)
        multiply = np.multiply if kernel.shape[1] == 1 else np.matmul
        for tap, values in _Window(kernel.shape[2:], attributes).slide(x, 0):
            weights = np.ascontiguousarray(kernel[tap]).reshape(groups, -1, kernel.shape[1])
            y += multiply(weights, values.reshape(len(x), groups, kernel.shape[1], -1))
        return _add_bias(y.reshape(len(x), -1, *values.shape[2:]), bias)


class ConvTranspose(OpRun):
    """The default version loops in Python, and derives no padding from `output_shape` alone."""

    def _run(self, x: Any, kernel: Any, bias: Any = None, **attributes: Any) -> Outputs:
        window, shape = _Window(kernel.shape[2:], attributes), np.array(x.shape[2:])
        full = (shape - 1) * window.strides + window.extent + (attributes["output_padding"] or 0)
        size = attributes["output_shape"]
        if size or window.auto_pad.startswith("SAME"):
            size = np.array(size or shape * window.strides)
            window.split_padding(full - size)
        else:
            size = full - window.before - window.after
        groups = attributes["group"]
        y = np.zeros((len(x), groups * kernel.shape[1], *np.maximum(full, size)), x.dtype)
        rows = x.reshape(len(x), groups, -1, shape.prod())
        for tap, slices in window.iterate_taps(shape):
            weights = np.ascontiguousarray(kernel[tap]).reshape(groups, -1, kernel.shape[1])
            y[slices] += (weights.mT @ rows).reshape(len(x), -1, *shape)
        crop: Any = (..., *map(slice, window.before, window.before + size, strict=True))
        return _add_bias(y[crop], bias)


class MaxPool(OpRun):
    """The default version loops over positions, and pads SAME_LOWER incorrectly."""

    def _run(self, x: Any, **attributes: Any) -> Outputs:
        window = _Window(attributes["kernel_shape"], attributes)
        taps = window.slide(x, -np.inf, attributes["ceil_mode"], -np.inf)
        return (reduce(np.maximum, (values for _, values in taps)),)


class AveragePool(OpRun):
    def _run(self, x: Any, **attributes: Any) -> Outputs:
        window = _Window(attributes["kernel_shape"], attributes)
        total, count = (
            sum(values for _, values in window.slide(tensor, fill, attributes["ceil_mode"]))
            for tensor, fill in ((x, 0), (np.ones_like(x[:1, :1]), attributes["count_include_pad"]))
        )
        return (np.divide(total, count),)


class BatchNormalization(OpRun):
    """Before opset 14, the default version mixes in the batch's statistics at inference."""

    def _run(self, x: Any, *parameters: Any, **attributes: Any) -> Outputs:
        scale, bias, mean, variance = (p.reshape(-1, *[1] * (x.ndim - 2)) for p in parameters)
        # Only constants are normalised in training mode, as in weight standardisation.
        if attributes["training_mode"] or len(self.output) > 1:
            axes = (0, *range(2, x.ndim))
            mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
        return (scale * (x - mean) / np.sqrt(variance + attributes["epsilon"]) + bias,)


class Softmax(OpRun):
    """Before opset 13, `axis` defaults to 1 and covers all later axes too."""

    function = staticmethod(scipy.special.softmax)

    def _run(self, x: Any, axis: int) -> Outputs:
        if self.run_params["opsets"][""] >= 13:
            return (self.function(x, axis),)
        first_axis = axis % x.ndim if self.onnx_node.attribute else 1
        return (self.function(x, tuple(range(first_axis, x.ndim))),)


class LogSoftmax(Softmax):
    function = staticmethod(scipy.special.log_softmax)


class Resize(op_resize.Resize):
    """Adds the coordinate modes of opsets 7 to 12."""

    def _run(self, x: Any, *inputs: Any, **attributes: Any) -> Outputs:  # type: ignore[override]
        mode_key = "coordinate_transformation_mode"
        if self.run_params["opsets"][""] < 11:
            inputs = (None, *(inputs or [np.array(attributes.pop("scales"))]))
            attributes |= {mode_key: "asymmetric", "nearest_mode": "floor"}
        elif attributes[mode_key] == "tf_half_pixel_for_nn":  # floor(c + 0.5) rounds c half up
            attributes |= {mode_key: "half_pixel", "nearest_mode": "round_prefer_ceil"}
        if len(inputs) > 2 and inputs[2] is not None:
            return super()._run(x, None, None, inputs[2], **attributes)
        # Convert through decimal strings, because in float64 10 * float32(0.7) rounds down to 6.
        return super()._run(x, None, inputs[1].astype(str).astype(float), **attributes)


class Upsample(Resize):
    pass


class Erf(OpRun):
    def _run(self, x: Any) -> Outputs:
        return (scipy.special.erf(x).astype(x.dtype),)


class Erfc(OpRun):
    """Not a standard operator, but tf2onnx emits it for Keras' GELU."""

    def _run(self, x: Any) -> Outputs:
        return (scipy.special.erfc(x).astype(x.dtype),)


OVERRIDES: list[type[OpRun]] = [
    *(Conv, ConvTranspose, MaxPool, AveragePool, BatchNormalization, Softmax, LogSoftmax),
    *(Resize, Upsample, Erf, Erfc),
]
