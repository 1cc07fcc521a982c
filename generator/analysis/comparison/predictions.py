"""Paired comparison of two models' predictions on the same images."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from ...inputs.labels.tables import normalize_name
from ..tasks.predictions import Predictions

SIGNIFICANCE_LEVEL = 0.05


@dataclass
class PairedChange:
    """A paired change in a mean, with a confidence interval for `after - before`."""

    image_count: int
    before: float
    after: float
    low: float
    high: float

    @property
    def direction(self) -> int:
        """The sign of the change, or 0 if the interval contains 0."""
        return (self.low > 0) - (self.high < 0)

    @classmethod
    def from_scores(
        cls, before: np.ndarray, after: np.ndarray, test_count: int = 1
    ) -> PairedChange:
        """Estimate from per-image scores, with a Bonferroni correction for `test_count` tests."""
        deltas, quantile = after.astype(float) - before, 1 - SIGNIFICANCE_LEVEL / 2 / test_count
        if before.dtype == bool:  # Bonett and Price (2012): one pseudo-count for each direction
            deltas = np.append(deltas, (-1, 1))
            deviation, limit = NormalDist().inv_cdf(quantile) * deltas.std(), 1.0
        else:
            from scipy.special import stdtrit  # slow to import, and only a regression needs it

            deviation, limit = stdtrit(len(deltas) - 1, quantile) * deltas.std(ddof=1), np.inf
        interval = deltas.mean() + np.array([-1, 1]) * deviation / np.sqrt(len(deltas))
        low, high = interval.clip(-limit, limit).tolist()
        return cls(len(before), float(before.mean()), float(after.mean()), low, high)


@dataclass(frozen=True)
class PredictionComparison:
    accuracy: PairedChange | None
    error: PairedChange | None  # if both models are regressors
    by_class: dict[int, PairedChange]  # by the old model's class index, largest decrease first
    # Image indices, most confident error first. Regression: images that left or entered the
    # worst 20%.
    fixed: list[int]
    broken: list[int]
    differing: list[int]  # images whose predictions differ, correct or not
    has_different_classes: bool
    # Labelled images on which only one model can be scored, and their class names.
    excluded_image_count: int
    excluded_classes: list[str]

    @property
    def direction(self) -> int:
        """1 if the new model is significantly better, -1 if worse, else 0."""
        if self.error:
            return -self.error.direction
        return self.accuracy.direction if self.accuracy else 0


def compare_predictions(
    old: Predictions, new: Predictions, class_names: list[list[str]]
) -> PredictionComparison:
    """`class_names` has one list per model, possibly empty. Each uses its own label mapping."""
    labelled = np.intersect1d(old.labelled, new.labelled)
    readable = np.intersect1d(old.readable, new.readable)
    excluded = np.intersect1d(np.setxor1d(old.labelled, new.labelled), readable)
    excluded_classes = [
        classes[index]
        for predictions, classes in zip((old, new), class_names, strict=True)
        for index in np.setdiff1d(predictions.labels[excluded], -1)
    ]
    differing, has_different_classes = [], False
    if all(class_names):
        before, after = (
            np.array(list(map(normalize_name, names)), object) for names in class_names
        )
        after[new.labels[labelled]] = before[old.labels[labelled]]  # unify two names for one label
        is_different = before[old.predicted[readable]] != after[new.predicted[readable]]
        differing = readable[is_different].tolist()
        has_different_classes = set(before) != set(after)
    result = PredictionComparison(
        None, None, {}, [], [], differing, has_different_classes, len(excluded), excluded_classes
    )
    has_classes = old.task.has_classes
    min_count = 1 if has_classes else 2  # Student's t needs two images
    if len(labelled) < min_count or has_classes != new.task.has_classes:
        return result

    if has_classes:
        correct, severities = [old.errors == 0, new.errors == 0], [old.confidence, new.confidence]
        labels = old.labels[labelled]
        by_label = {label: labelled[labels == label] for label in np.unique(labels).tolist()}
        changes = {
            label: PairedChange.from_scores(correct[0][rows], correct[1][rows], len(by_label))
            for label, rows in by_label.items()
        }
        result = replace(
            result,
            accuracy=PairedChange.from_scores(correct[0][labelled], correct[1][labelled]),
            by_class=dict(sorted(changes.items(), key=lambda item: item[1].after - item[1].before)),
        )
    else:
        severities = [old.errors, new.errors]
        correct = [errors < old.errors[old.mistakes[-1]] for errors in severities]
        result = replace(
            result, error=PairedChange.from_scores(old.errors[labelled], new.errors[labelled])
        )
    fixed, broken = (
        sorted(
            labelled[(correct[1 - side] & ~correct[side])[labelled]].tolist(),
            key=lambda i: -severity[i],
        )
        for side, severity in enumerate(severities)
    )
    return replace(result, fixed=fixed, broken=broken)
