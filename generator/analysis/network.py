"""A backend and a task together: the model as the analyses run it, on NumPy arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..backend import Backend, Tensor
from ..settings import Precision
from ..structure.model import ModelInfo
from .tasks.base import Task


@dataclass(frozen=True, eq=False)
class Network:
    info: ModelInfo
    task: Task
    load_backend: Callable[[], Backend]  # called at first use, which a cached build never reaches

    @cached_property
    def backend(self) -> Backend:
        return self.load_backend()

    def with_random_weights(self) -> Network:
        return replace(self, load_backend=self.backend.with_random_weights)

    def compute_logits(self, pixels: np.ndarray) -> np.ndarray:
        """[image, target], always in float32."""
        return self.map_batches(self._compiled_logits, pixels.astype(np.float32, copy=False))

    def compute_scores(self, pixels: np.ndarray) -> np.ndarray:
        return self.task.compute_scores(self.compute_logits(pixels))

    def predict(self, pixels: np.ndarray) -> np.ndarray:
        """Each image's top class."""
        return self.compute_logits(pixels).argmax(1)

    def forward_logits(self, pixels: Tensor) -> Tensor:
        """`compute_logits` on tensors, for use inside a compiled function."""
        return self.task.compute_logits(self.backend.xp, self.backend.forward(pixels).output)

    def compile_feature_maps(
        self, nodes: Sequence[int], precision: Precision = "float32"
    ) -> Callable[[np.ndarray], list[np.ndarray]]:
        return self.backend.compile(
            lambda pixels: self.backend.forward(pixels, nodes).feature_maps, precision
        )

    def validate(self, pixels: np.ndarray, logits: np.ndarray | None = None) -> None:
        """Raises unless the user's model agrees with `logits`, which are computed if None."""
        width = self.info.output.width
        self.backend.validate(pixels, None if logits is None else logits[:, -width:])

    def map_batches(self, function: Callable[..., Any], *arrays: np.ndarray) -> Any:
        """Concatenates the array, or each of the arrays, that `function` returns for a batch."""
        size = self.info.batch_size
        starts = range(0, len(arrays[0]), size)
        results = [function(*(array[i : i + size] for array in arrays)) for i in starts]
        if isinstance(results[0], np.ndarray):
            return np.concatenate(results)
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    @cached_property
    def _compiled_logits(self) -> Callable[[np.ndarray], np.ndarray]:
        return self.backend.compile(self.forward_logits)
