"""The argument and result types of the operator converters.

A feature map is stored channels last whatever its ONNX axis order, so a Transpose costs nothing,
and each converter maps ONNX axes to stored axes.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import tensorflow as tf

from ...structure.graph import Role
from ...structure.receptive_field import ReceptiveField

type AxisOrder = tuple[int, ...]  # order[stored axis] = ONNX axis

FLOAT_TYPES = (1, 10, 11, 16)  # TensorProto FLOAT, FLOAT16, DOUBLE and BFLOAT16
# These cannot change a float32 result at inference, in any mode that the operators accept.
IGNORED_ATTRIBUTES = {
    *("consumed_inputs", "broadcast", "kernel_shape", "num_outputs", "storage_order"),
    *("momentum", "ratio", "seed", "is_test", "stash_type", "saturate", "round_mode"),
    *("cubic_coeff_a", "exclude_outside", "extrapolation_value"),
}


class LayoutError(ValueError):
    """The node cannot be expressed with the batch as a separate, leading axis."""

    def __init__(self, reason: str = "it acts on the batch axis, which is unsupported") -> None:
        super().__init__(reason)


@dataclass(frozen=True)
class Value:
    """A graph node's output. A feature map is stored as [batch, height, width, ...]."""

    node_index: int
    shape: tuple[int, ...]  # in ONNX axis order
    order: AxisOrder
    is_map: bool

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def onnx_order(self) -> AxisOrder:
        return tuple(range(self.rank))

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def batch_first(self) -> AxisOrder:
        """The ONNX axis order, with the batch axis moved to the front."""
        return (self.order[0], *sorted(self.order[1:]))

    @property
    def channels_last(self) -> AxisOrder:
        """The axis order that moves ONNX axis 1, the channels, to the end."""
        return (0, *range(2, self.rank), 1)

    def get_stored_axis(self, axis: int) -> int:
        if not (index := self.order.index(axis % self.rank)):
            raise LayoutError
        return index

    def is_spatial_axis(self, axis: int) -> bool:
        return self.is_map and self.get_stored_axis(axis) < 3

    def to_order(self, tensor: tf.Tensor, order: AxisOrder) -> tf.Tensor:
        """Transposes the stored `tensor` to `order`, after undoing `flatten_non_spatial`."""
        if len(tensor.shape) != self.rank:
            tensor = tf.reshape(tensor, (-1, *self.stored_shape[1:]))
        perm = [self.order.index(axis) for axis in order]
        return tensor if order == self.order else tf.transpose(tensor, perm)


def drop_batch_axis(constant: np.ndarray) -> np.ndarray:
    """Returns `constant[0]`, which must equal every other entry along axis 0."""
    if len(constant) > 1 and (constant != constant[0]).any():
        raise LayoutError(f"a constant of shape {constant.shape} varies along the batch axis")
    return constant[0]


def flatten_non_spatial(tensor: tf.Tensor) -> tf.Tensor:
    """Reshapes to rank 3 or less, because a higher rank identifies a feature map."""
    dims = [dim for dim in tensor.shape[1:] if dim > 1]
    if len(tensor.shape) < 3:
        return tensor
    last_dim = dims[-1] if dims else 1
    return tf.reshape(tensor, (-1, np.prod(dims[:-1]), last_dim) if dims[1:] else (-1, last_dim))


class OnnxNode:
    """An ONNX node that records which attributes are read, so that none is silently ignored."""

    def __init__(self, proto: Any, inputs: list[Any], opset: int) -> None:
        """Each of `inputs` is a Value, a constant array, or None for an omitted optional input."""
        self.op_type, self.output_count = proto.op_type, len(proto.output)
        self.inputs, self.opset = inputs, opset
        is_standard = onnx.defs.has(self.op_type, opset)
        schema = onnx.defs.get_schema(self.op_type, opset).attributes if is_standard else {}
        self._defaults = _parse_attributes(spec.default_value for spec in schema.values())
        self._attributes = self._defaults | _parse_attributes(proto.attribute)
        self._handled = set(IGNORED_ATTRIBUTES)

    @property
    def x(self) -> Value:
        """The first non-constant input."""
        return next(x for x in self.inputs if isinstance(x, Value))

    @property
    def unhandled_attributes(self) -> dict[str, Any]:
        """The attributes that were never read and differ from their default."""
        return {
            name: value
            for name, value in self._attributes.items()
            if name not in self._handled and value != self._defaults.get(name)
        }

    def get(self, name: str, position: int | None = None, default: Any = None) -> Any:
        """Returns attribute `name`, or the constant input at `position`, as in later opsets."""
        if position is None or position >= len(self.inputs) or self.inputs[position] is None:
            self._handled.add(name)
            return self._attributes.get(name, default)
        if not isinstance(self.inputs[position], np.ndarray):
            raise ValueError(
                f"input {position} ({name}) must be constant, but depends on the image"
            )
        return self.inputs[position]

    def get_choice(self, name: str, choices: Collection[Any], default: Any = None) -> Any:
        if (value := self.get(name, default=default)) not in choices:
            raise ValueError(f"{name}={value!r} is unsupported")
        return value


def _parse_attributes(attributes: Iterable[Any]) -> dict[str, Any]:
    values = {attr.name: onnx.helper.get_attribute_value(attr) for attr in attributes if attr.name}
    return {k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()}


@dataclass
class OpSpec:
    """Specifies a graph node. `function` takes the inputs, transposed to `order`, then weights."""

    function: Callable[..., tf.Tensor]
    order: AxisOrder
    role: Role = "other"
    window: ReceptiveField | None = None
    weights: list[np.ndarray] = field(default_factory=list)
    kind: str | None = None  # the Keras class name, if other code depends on it; else op_type
    activation: str | None = None
    croppable: bool = True  # ignored without a `window`
    output_order: AxisOrder | None = None  # the output's axis order, if it differs from `order`
    is_map: bool | None = None  # default: whether it reads a feature map in its stored order
