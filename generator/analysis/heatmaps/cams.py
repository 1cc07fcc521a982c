"""Class activation maps that need one backward pass. They run on any backend, and in NumPy.

Each takes `activations` and `gradients` of [n, row, column, filter], and returns [n, row, column].
"""

from collections.abc import Callable
from typing import Any

from ...backend import Tensor

type Cam = Callable[[Any, Tensor, Tensor], Tensor]

SPATIAL_AXES = (1, 2)


def compute_weighted_map(xp: Any, activations: Tensor, weights: Tensor) -> Tensor:
    return xp.maximum(xp.vecdot(activations, weights), 0.0)


def compute_mean_activation(xp: Any, activations: Tensor, gradients: Tensor) -> Tensor:
    return xp.mean(activations, 3)


def compute_gradcam(xp: Any, activations: Tensor, gradients: Tensor) -> Tensor:
    return compute_weighted_map(xp, activations, xp.mean(gradients, SPATIAL_AXES, keepdims=True))


def compute_gradcam_plus_plus(xp: Any, activations: Tensor, gradients: Tensor) -> Tensor:
    positive = xp.maximum(gradients, 0.0)
    square = positive * positive
    divisor = square * (2 + xp.sum(activations, SPATIAL_AXES, keepdims=True) * positive) + 1e-6
    terms = square * positive / xp.where(divisor == 0, 1.0, divisor)
    return compute_weighted_map(xp, activations, xp.sum(terms, SPATIAL_AXES, keepdims=True))


def compute_hirescam(xp: Any, activations: Tensor, gradients: Tensor) -> Tensor:
    return compute_weighted_map(xp, activations, gradients)


def compute_layercam(xp: Any, activations: Tensor, gradients: Tensor) -> Tensor:
    return compute_weighted_map(xp, activations, xp.maximum(gradients, 0.0))


def compute_contributions(xp: Any, activations: Tensor, gradients: Tensor) -> Tensor:
    """[n, filter]: activation times gradient, summed over positions."""
    return xp.sum(activations * gradients, SPATIAL_AXES)


CAMS: dict[str, Cam] = {
    "mean_activation": compute_mean_activation,
    "gradcam": compute_gradcam,
    "gradcam_plus_plus": compute_gradcam_plus_plus,
    "hirescam": compute_hirescam,
    "layercam": compute_layercam,
}
