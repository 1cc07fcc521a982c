"""Findings about the model's predictions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ..tasks.predictions import MIN_IMAGES_FOR_CHANCE
from .finding import DetectorContext, Finding


@dataclass(frozen=True)
class ConfusionThresholds:
    min_count: int = 3  # images per (label, prediction) pair
    max_pairs: int = 5


THRESHOLDS = ConfusionThresholds()


@dataclass
class NearChance(Finding):
    kind = "near-chance"
    needs_labels = True
    advice = (
        "The preprocessing or the class order is probably wrong, or the model is untrained. "
        "Fix that before relying on the other results."
    )

    accuracy: float | None
    chance: float

    @property
    def severity(self) -> float:
        return 9

    def format_title(self, class_names: list[str]) -> str:
        return "No better than chance"

    def format_summary(self, class_names: list[str]) -> str:
        return f"Accuracy is {self.accuracy:.1%}, and chance level is {self.chance:.1%}."

    @classmethod
    def get_skip_reason(cls, context: DetectorContext) -> str | None:
        has_enough = len(context.predictions.scored) >= MIN_IMAGES_FOR_CHANCE
        return None if has_enough else f"it requires {MIN_IMAGES_FOR_CHANCE} labelled images"

    @classmethod
    def detect(cls, context: DetectorContext) -> Iterator[Self]:
        if context.predictions.is_near_chance:
            yield cls(context.predictions.accuracy, context.predictions.chance_accuracy)


@dataclass
class Confusion:
    label: int
    predicted: int
    count: int


@dataclass
class ConfusedClasses(Finding):
    kind = "confused-classes"
    needs_labels = True
    MIN_COUNT = THRESHOLDS.min_count  # read by the template

    pairs: list[Confusion]

    @classmethod
    def get_skip_reason(cls, context: DetectorContext) -> str | None:
        return "the model is no better than chance" if context.predictions.is_near_chance else None

    @classmethod
    def detect(cls, context: DetectorContext) -> Iterator[Self]:
        pairs = [
            Confusion(label, predicted, count)
            for (label, predicted), count in context.predictions.confusion.most_common()
            if label != predicted and count >= cls.MIN_COUNT
        ]
        if pairs:
            yield cls(pairs[: THRESHOLDS.max_pairs])
