"""Recognises an activation function that an exporter has decomposed into several ONNX nodes.

The nodes are expanded symbolically into a normal form, so a match holds for every input.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

import tensorflow as tf

from .pointwise import POINTWISE, get_clip_bounds, is_tanh_approximation
from .values import OnnxNode


class Factor(NamedTuple):
    """The term `name`, clipped to [`low`, `high`]."""

    name: str
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class Polynomial:
    """`terms` maps a sorted product of factors to its coefficient."""

    terms: dict[tuple[Factor, ...], float]

    def __add__(self, other: Polynomial | float) -> Polynomial:
        terms = defaultdict(float, self.terms)
        for factors, coefficient in to_polynomial(other).terms.items():
            terms[factors] += coefficient
        return Polynomial({factors: value for factors, value in terms.items() if value})

    def __mul__(self, other: Polynomial | float) -> Polynomial:
        pairs = product(self.terms.items(), to_polynomial(other).terms.items())
        terms = (Polynomial({tuple(sorted(f + g)): a * b}) for (f, a), (g, b) in pairs)
        return sum(terms, Polynomial({}))

    def __str__(self) -> str:
        """The normal form, to the five digits on which float32 constants agree."""
        return " + ".join(
            f"{coefficient:.5g}" + "".join(f" {n}[{a:.5g}, {b:.5g}]" for n, a, b in factors)
            for factors, coefficient in sorted(self.terms.items())
        )

    @property
    def constant(self) -> float | None:
        return None if any(self.terms) else self.terms.get((), 0)


def to_polynomial(value: Polynomial | float | str) -> Polynomial:
    """A string names a term that is not expanded further."""
    if isinstance(value, Polynomial):
        return value
    return Polynomial({(Factor(value),): 1} if isinstance(value, str) else {(): value})


def _make_term(name: str, *arguments: object) -> Polynomial:
    """Returns the opaque term `name(arguments)`."""
    return to_polynomial(f"{name}({', '.join(map(str, arguments))})")


def _clip(x: Polynomial, low: float = 0, high: float = math.inf) -> Polynomial:
    """Moves a positive scale and an offset out of the clip, and merges nested clips."""
    offset = x.terms.get((), 0)
    match list((x + -offset).terms.items()):
        case [((factor,), scale)] if scale > 0:
            start = max(factor.low, (low - offset) / scale)
            end = min(factor.high, (high - offset) / scale)
            if start < end:
                return Polynomial({(Factor(factor.name, start + 0.0, end),): scale}) + offset
    return _make_term("clip", x, low, high)


def _expand_max_or_min(node: OnnxNode, *operands: Polynomial) -> Polynomial:
    """Max or Min with one constant operand is a clip."""
    match sorted(operands, key=lambda operand: operand.constant is not None):
        case [x, Polynomial(constant=float() | int() as bound)]:
            return _clip(x, bound) if node.op_type == "Max" else _clip(x, -math.inf, bound)
    return _make_term(node.op_type, *operands)


def _invert(x: Polynomial) -> Polynomial:
    return to_polynomial(1 / x.constant) if x.constant else _make_term("reciprocal", x)


def _erf(x: Polynomial) -> Polynomial:
    sign = math.copysign(1, max(x.terms.values(), default=1))  # erf is an odd function
    return _make_term("erf", x * sign) * sign


def _sigmoid(x: Polynomial) -> Polynomial:
    return _invert(_make_term("exp", x * -1) + 1)


def _softplus(x: Polynomial) -> Polynomial:
    return _make_term("log", _make_term("exp", x) + 1)


def _hard_sigmoid(x: Polynomial) -> Polynomial:
    return _clip(x + 3, 0, 6) * (1 / 6)


def _mish(x: Polynomial) -> Polynomial:
    return x * _make_term("tanh", _softplus(x))


def _gelu(x: Polynomial, approximate: bool = False) -> Polynomial:
    if approximate:
        return x * (_make_term("tanh", (x + x * x * x * 0.044715) * (2 / math.pi) ** 0.5) + 1) * 0.5
    return x * (_erf(x * 0.5**0.5) + 1) * 0.5


# op_type -> function(node, *operands)
EXPANSIONS: dict[str, Callable[..., Polynomial]] = {
    "Add": lambda _, x, y: x + y,
    "Clip": lambda node, x, *_: _clip(x, *get_clip_bounds(node)),
    "Div": lambda _, x, y: x * _invert(y),
    "Erf": lambda _, x: _erf(x),
    "Erfc": lambda _, x: _erf(x) * -1 + 1,
    "Exp": lambda _, x: _make_term("exp", x),
    "Gelu": lambda node, x: _gelu(x, is_tanh_approximation(node)),
    "HardSigmoid": lambda node, x: _clip(x * node.get("alpha") + node.get("beta"), 0, 1),
    "HardSwish": lambda _, x: x * _hard_sigmoid(x),
    "LeakyRelu": lambda node, x: x * node.get("alpha") + _clip(x) * (1 - node.get("alpha")),
    "Log": lambda _, x: _make_term("log", x),
    "Max": _expand_max_or_min,
    "Min": _expand_max_or_min,
    "Mish": lambda _, x: _mish(x),
    "Mul": lambda _, x, y: x * y,
    "Neg": lambda _, x: x * -1,
    "Pow": lambda _, x, y: x * x * x if y.constant == 3 else _make_term("pow", x, y),
    "Reciprocal": lambda _, x: _invert(x),
    "Relu": lambda _, x: _clip(x),
    "Sigmoid": lambda _, x: _sigmoid(x),
    "Softplus": lambda _, x: _softplus(x),
    "Sub": lambda _, x, y: x + y * -1,
    "Swish": lambda node, x: x * _sigmoid(x * node.get("alpha")),
    "Tanh": lambda _, x: _make_term("tanh", x),
}
X = to_polynomial("x")
# normal form -> (Keras activation name, implementation)
ACTIVATIONS: dict[str, tuple[str, Callable[[tf.Tensor], tf.Tensor]]] = {
    str(_clip(X)): ("relu", tf.nn.relu),
    str(_clip(X, 0, 6)): ("relu6", tf.nn.relu6),
    str(_sigmoid(X)): ("sigmoid", tf.sigmoid),
    str(_make_term("tanh", X)): ("tanh", tf.tanh),
    str(X * _sigmoid(X)): ("silu", lambda x: x * tf.sigmoid(x)),
    str(_gelu(X)): ("gelu", tf.nn.gelu),
    str(_gelu(X, approximate=True)): ("gelu_tanh", partial(tf.nn.gelu, approximate=True)),
    str(_hard_sigmoid(X)): ("hard_sigmoid", lambda x: tf.nn.relu6(x + 3) * (1 / 6)),
    str(X * _hard_sigmoid(X)): ("hard_swish", partial(POINTWISE["HardSwish"], None)),
    str(_mish(X)): ("mish", partial(POINTWISE["Mish"], None)),
}


def expand_node(node: OnnxNode, operands: list[Polynomial], output_name: str) -> Polynomial:
    """An operator without an expansion, or with an unhandled attribute, stays an opaque term."""
    expansion = EXPANSIONS.get(node.op_type)
    result = expansion(node, *operands) if expansion else None
    return result if result and not node.unhandled_attributes else _make_term("node", output_name)
