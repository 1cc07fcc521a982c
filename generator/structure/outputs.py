"""What a model declares about its output. A `Task` adds the interpretation."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

OutputActivation = Literal["softmax", "log_softmax", "sigmoid"]
# What a compiled loss expects: softmax logits, sigmoid logits, probabilities or values.
LossKind = Literal["softmax", "sigmoid", "probabilities", "values"]


@dataclass(frozen=True)
class OutputSpec:
    shape: tuple[int, ...]  # of one image's output: (width,), or a map's
    activation: OutputActivation | None = None  # which the backend removes, to expose logits
    loss: LossKind | None = None
    is_linear: bool = False  # a dense layer or a convolution produces it, with no activation
    is_embedding: bool = False  # the model declares that it has no classifier

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def is_map(self) -> bool:
        return len(self.shape) > 1

    def pool(self, xp: Any, output: Any) -> Any:
        """[batch, ...] -> [batch, width]; a map is averaged over its positions."""
        position_count = math.prod(output.shape[1:]) // self.width
        return xp.mean(xp.reshape(output, (-1, position_count, self.width)), 1)


def apply_activation(activation: OutputActivation | None, logits: np.ndarray) -> np.ndarray:
    """Over the last axis, in float64."""
    logits = logits.astype(np.float64)
    if not activation:
        return logits
    if activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    shifted = logits - logits.max(-1, keepdims=True)
    log_probabilities = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return log_probabilities if activation == "log_softmax" else np.exp(log_probabilities)
