"""Converters for pointwise operators: activations, arithmetic and normalisation."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from ...structure.receptive_field import ReceptiveField
from .values import LayoutError, OnnxNode, OpSpec, Value, drop_batch_axis

ACTIVATION_NAMES = {"LeakyRelu": "leaky_relu", "Elu": "elu", "Selu": "selu", "Celu": "celu"}


def get_clip_bounds(node: OnnxNode) -> tuple[float, float]:
    bounds = (node.get("min", 1, -np.inf), node.get("max", 2, np.inf))
    low, high = (float(np.ravel(bound)[0]) for bound in bounds)
    # Up to opset 10, a missing bound defaults to the largest float32.
    return -np.inf if low < -3.4e38 else low, np.inf if high > 3.4e38 else high


def is_tanh_approximation(node: OnnxNode) -> bool:
    return node.get_choice("approximate", ("none", "tanh")) == "tanh"


def _elu(node: OnnxNode, x: tf.Tensor) -> tf.Tensor:
    return tf.where(x > 0, x, node.get("alpha") * tf.nn.elu(x))


def _celu(node: OnnxNode, x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(x) + node.get("alpha") * tf.math.expm1(tf.minimum(x, 0) / node.get("alpha"))


def _clip(node: OnnxNode, x: tf.Tensor, *_: float) -> tf.Tensor:
    low, high = get_clip_bounds(node)
    return tf.minimum(tf.maximum(x, low), high)


# op_type -> function(node, *tensors)
POINTWISE: dict[str, Callable[..., tf.Tensor]] = {
    "Abs": lambda _, x: tf.abs(x),
    "Add": lambda _, x, y: x + y,
    "Celu": _celu,
    "Clip": _clip,
    "Div": lambda _, x, y: x / y,
    "Elu": _elu,
    "Erf": lambda _, x: tf.math.erf(x),
    "Erfc": lambda _, x: tf.math.erfc(x),
    "Exp": lambda _, x: tf.exp(x),
    "Gelu": lambda node, x: tf.nn.gelu(x, is_tanh_approximation(node)),
    "Greater": lambda _, x, y: tf.cast(x > y, tf.float32),
    "HardSigmoid": lambda node, x: (
        tf.nn.relu6(6 * node.get("alpha") * x + 6 * node.get("beta")) / 6
    ),
    "HardSwish": lambda _, x: x * tf.nn.relu6(x + 3) * (1 / 6),
    "LeakyRelu": lambda node, x: tf.nn.leaky_relu(x, node.get("alpha")),
    "Less": lambda _, x, y: tf.cast(x < y, tf.float32),
    "Log": lambda _, x: tf.math.log(x),
    "Max": lambda _, *xs: functools.reduce(tf.maximum, xs),
    "Min": lambda _, *xs: functools.reduce(tf.minimum, xs),
    "Mish": lambda _, x: x * tf.tanh(tf.nn.softplus(x)),
    "Mul": lambda _, x, y: x * y,
    "Neg": lambda _, x: -x,
    "Pow": lambda _, x, y: x**y,
    "PRelu": lambda _, x, slope: tf.nn.relu(x) - slope * tf.nn.relu(-x),
    "Reciprocal": lambda _, x: 1 / x,
    "Relu": lambda _, x: tf.nn.relu(x),
    "Selu": lambda node, x: node.get("gamma") * _elu(node, x),
    "Sigmoid": lambda _, x: tf.sigmoid(x),
    "Softplus": lambda _, x: tf.nn.softplus(x),
    "Sqrt": lambda _, x: tf.sqrt(x),
    "Sub": lambda _, x, y: x - y,
    "Sum": lambda _, *xs: functools.reduce(tf.add, xs),
    "Swish": lambda node, x: x * tf.sigmoid(node.get("alpha") * x),
    "Tanh": lambda _, x: tf.tanh(x),
    "Where": lambda _, condition, x, y: tf.where(condition > 0, x, y),
}


def convert_pointwise(node: OnnxNode) -> OpSpec:
    values = [x for x in node.inputs if isinstance(x, Value)]
    largest = max(values, key=lambda x: (np.prod(x.shape), x.is_map))
    inputs = [x for x in node.inputs if x is not None]
    aligned = [None if isinstance(x, Value) else _align_constant(x, largest) for x in inputs]
    constants = [c for c in aligned if c is not None]
    if any(x.rank != largest.rank for x in values):
        raise LayoutError("broadcasting operands of different rank moves the batch axis")
    is_relu = node.op_type == "Clip" and get_clip_bounds(node)[0] == 0

    def forward(*tensors: tf.Tensor) -> tf.Tensor:
        variables, weights = iter(tensors), iter(tensors[len(values) :])
        operands = [
            next(variables) if c is None else next(weights) if c.ndim else c.item() for c in aligned
        ]
        return POINTWISE[node.op_type](node, *operands)

    return OpSpec(
        forward,
        largest.order,
        "channelwise",
        ReceptiveField.create(),
        [c for c in constants if c.ndim],
        activation="relu" if is_relu else ACTIVATION_NAMES.get(node.op_type),
        croppable=all(c.ndim < 3 for c in constants),
    )


def _align_constant(constant: np.ndarray, value: Value) -> np.ndarray:
    """Transposes `constant` to broadcast against stored `value`, without leading size-1 axes."""
    if constant.ndim > value.rank:
        raise LayoutError(
            f"broadcasting rank {value.rank} to a constant's rank {constant.ndim} "
            "moves the batch axis"
        )
    shape = (1,) * (value.rank - constant.ndim) + constant.shape
    aligned = drop_batch_axis(constant.reshape(shape).transpose(value.order)).astype(np.float32)
    while aligned.ndim and len(aligned) == 1:
        aligned = np.asarray(aligned[0])
    return aligned


def convert_batch_norm(node: OnnxNode) -> OpSpec:
    gamma, beta, mean, variance = (x.astype(np.float64) for x in node.inputs[1:5])
    scale = gamma / np.sqrt(variance + node.get("epsilon"))
    weights, order = [scale, beta - mean * scale], node.x.channels_last
    return OpSpec(lambda x, a, b: x * a + b, order, "channelwise", ReceptiveField.create(), weights)


def _standardize(x: tf.Tensor, axes: list[int], node: OnnxNode) -> tf.Tensor:
    mean, variance = tf.nn.moments(x, axes, keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + node.get("epsilon"))


def convert_layer_norm(node: OnnxNode) -> OpSpec:
    x = node.x
    axes = [x.get_stored_axis(axis) for axis in range(node.get("axis") % x.rank, x.rank)]
    return OpSpec(
        lambda x, gamma, beta: _standardize(x, axes, node) * gamma + beta,
        x.order,
        "channelwise",
        ReceptiveField.create(),
        [
            _align_constant(node.get(name, i, np.zeros(1)), x)
            for i, name in enumerate(("scale", "bias"), 1)
        ],
        croppable=min(axes) > 2,
    )


def convert_group_norm(node: OnnxNode) -> OpSpec:
    """GroupNormalization, and InstanceNormalization, which has one group per scale value."""
    channels = node.x.shape[1]
    groups = node.get("num_groups", default=len(node.inputs[1]))

    def forward(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        grouped = tf.reshape(x, (-1, np.prod(x.shape[1:-1]), groups, channels // groups))
        return tf.reshape(_standardize(grouped, [1, 3], node), (-1, *x.shape[1:])) * gamma + beta

    weights = [weight.repeat(channels // len(weight)) for weight in node.inputs[1:3]]
    order, kind = node.x.channels_last, "GroupNormalization"
    return OpSpec(
        forward, order, "channelwise", ReceptiveField.create(), weights, kind, croppable=False
    )


def convert_lrn(node: OnnxNode) -> OpSpec:
    size, alpha, beta, bias = map(node.get, ("size", "alpha", "beta", "bias"))
    pads = [(0, 0)] * (node.x.rank - 1) + [((size - 1) // 2, size // 2)]

    def normalize(x: tf.Tensor) -> tf.Tensor:
        squares = tf.pad(x * x, pads)
        total = tf.add_n([squares[..., start : start + x.shape[-1]] for start in range(size)])
        return x / (bias + alpha / size * total) ** beta

    return OpSpec(normalize, node.x.channels_last, window=ReceptiveField.create())
