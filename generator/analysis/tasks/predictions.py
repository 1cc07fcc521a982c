"""A model's predictions on a set of images, beside their labels."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..statistics import TopK, compute_chance_accuracy, is_above_chance
from .base import Task

MIN_IMAGES_FOR_CHANCE = 10
EXAMPLES_PER_REASON = 3


@dataclass(frozen=True, eq=False)
class Predictions:
    """Arrays are indexed by image. An unreadable image is predicted as -1."""

    task: Task
    labels: np.ndarray  # class indices; -1 if there is none
    top_k: TopK  # the top classes with their probabilities, or the output values
    label_values: np.ndarray | None = None  # regression labels, [image, output]

    @property
    def predicted(self) -> np.ndarray:
        return self.top_k.index[:, 0]

    @property
    def confidence(self) -> np.ndarray:
        return self.top_k.value[:, 0]

    @property
    def readable(self) -> np.ndarray:
        return np.flatnonzero(self.predicted >= 0)

    @cached_property
    def errors(self) -> np.ndarray:
        return self.task.compute_errors(self)

    @cached_property
    def labelled(self) -> np.ndarray:
        """The readable images that have a label of any kind."""
        return np.flatnonzero(np.isfinite(self.errors))

    @cached_property
    def mistakes(self) -> np.ndarray:
        return self.task.select_mistakes(self)

    @cached_property
    def metrics(self) -> dict[str, float]:
        return self.task.compute_metrics(self)

    @cached_property
    def scored(self) -> np.ndarray:
        """The readable images that have a class label."""
        return np.flatnonzero((self.predicted >= 0) & (self.labels >= 0))

    @cached_property
    def _scored_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        return self.predicted[self.scored], self.labels[self.scored]

    @property
    def accuracy(self) -> float | None:
        return float(np.mean(np.equal(*self._scored_pairs))) if len(self.scored) else None

    @property
    def chance_accuracy(self) -> float:
        return compute_chance_accuracy(*self._scored_pairs)

    @property
    def is_near_chance(self) -> bool:
        """On a set of one class, only if most predictions are wrong."""
        if len(self.scored) < MIN_IMAGES_FOR_CHANCE or is_above_chance(*self._scored_pairs):
            return False
        return (self.accuracy or 0) < max(0.5, min(0.9, self.chance_accuracy + 0.25))

    @cached_property
    def confusion(self) -> Counter[tuple[int, int]]:
        """Counts by (label, predicted class)."""
        predicted, labels = self._scored_pairs
        return Counter(zip(labels.tolist(), predicted.tolist(), strict=True))

    @property
    def confusion_matrix(self) -> list[list[int]]:
        classes = range(self.task.class_count)
        return [[self.confusion[label, predicted] for predicted in classes] for label in classes]

    def mask_unread(self, values: list[Any]) -> list[Any]:
        return [x if i >= 0 else None for x, i in zip(values, self.predicted, strict=True)]

    def select_examples(self) -> dict[int, str]:
        """Image index -> why it was selected. Each reason covers as many classes as it can."""
        selected: dict[int, str] = {}
        for reason, candidates in self.task.select_examples(self).items():
            candidates = candidates[~np.isin(candidates, list(selected))]
            first_indices = np.sort(np.unique(self.predicted[candidates], return_index=True)[1])
            ordered = candidates[first_indices].tolist() + candidates[:EXAMPLES_PER_REASON].tolist()
            selected |= dict.fromkeys(list(dict.fromkeys(ordered))[:EXAMPLES_PER_REASON], reason)
        readable, min_count = self.readable, 2 * EXAMPLES_PER_REASON
        for image in readable[np.linspace(0, len(readable) - 1, min_count).astype(int)].tolist():
            if len(selected) < min_count:
                selected.setdefault(image, "")
        return selected
