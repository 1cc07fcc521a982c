"""Shortcuts: spurious features that correlate with a class, and that the model relies on."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from ...inputs.images.resizing import to_uint8
from ..heatmaps.attribution import create_contexts
from ..heatmaps.gradients import Gradients
from ..heatmaps.methods import METHODS
from ..statistics import TopK
from .finding import CounterfactualPair, DetectorContext, Finding
from .shortcut_candidates import (
    Candidate,
    CandidateThresholds,
    FilterReference,
    find_candidates,
    find_discriminative_filters,
)

if TYPE_CHECKING:
    from .spurious_features import SpuriousFeature


@dataclass(frozen=True)
class ShortcutThresholds(CandidateThresholds):
    """An effect is the fraction of other classes' images predicted as the class."""

    max_classes: int = 4
    max_candidates: int = 4  # per class
    max_fit_values: int = 2**19  # pixel values in the positives of one fit
    # Of a filter's peak, over the image's side, to fit a moving overlay.
    min_movement: float = 0.125
    screening_images: int = 24
    min_screening_gain: float = 0.16
    max_screened: int = 3  # features that proceed to the full test
    test_images: int = 96
    # The effect's gain over the control and the baseline: absolute, and relative to its maximum.
    min_gain: float = 0.25
    min_relative_gain: float = 0.35
    min_prevalence_ratio: float = 3  # of the feature in the class, over the other classes
    cutoff_iterations: int = 4
    min_unaffected: int = 20  # images without the feature, to estimate recall from
    counterfactual_count: int = 4


THRESHOLDS = ShortcutThresholds()


def is_relied_on(effect: float, control: float, baseline: float) -> bool:
    reference = max(control, baseline)
    return effect - reference >= max(
        THRESHOLDS.min_gain, THRESHOLDS.min_relative_gain * (1 - reference)
    )


@dataclass
class Shortcut(Finding):
    kind = "shortcut"
    needs_labels = True
    check_name = "shortcuts (marks, frames, colour casts, blur)"
    advice = (
        "Remove the spurious feature from the training images, or add it to all classes equally, "
        "and retrain."
    )

    class_: int
    category: str
    images: list[int]
    effect: float
    control: float
    baseline: float  # the fraction of the same images predicted as the class when unmodified
    tested_count: int
    recall_with: float  # on the images that have the feature
    recall_without: float  # on the same images, with the feature removed
    expected_accuracy: float
    filters: list[FilterReference]
    counterfactuals: dict[str, CounterfactualPair]
    feature: SpuriousFeature
    tested_images: np.ndarray  # the images to which the feature was applied

    @property
    def severity(self) -> float:
        return 1 + self.effect - self.control

    def format_title(self, class_names: list[str]) -> str:
        return (
            f"A shortcut to {class_names[self.class_]}: "
            f"{'a ' * (self.category != 'sharpening')}{self.category}"
        )

    def format_summary(self, class_names: list[str]) -> str:
        return (
            f"The spurious feature is in {len(self.images):,} images of "
            f"{class_names[self.class_]}. With it added, {self.effect:.0%} of other classes' "
            f"images get that prediction; with a control perturbation, {self.control:.0%}."
        )

    @classmethod
    def get_skip_reason(cls, context: DetectorContext) -> str | None:
        sizes = np.bincount(context.predictions.labels[context.predictions.scored], minlength=1)
        if min(sizes.max(), sizes.sum() - sizes.max()) < THRESHOLDS.min_examples:
            return (
                f"it requires {THRESHOLDS.min_examples} labelled images of one class, "
                "and as many of others"
            )
        return None

    @classmethod
    def detect(cls, context: DetectorContext) -> Iterator[Self]:
        candidates, confirmed = find_candidates(context), list[int]()
        labels = list(dict.fromkeys(candidate.label for candidate in candidates))
        # One class's feature also separates the others by its absence, which is not their shortcut.
        for is_local, label in itertools.product((True, False), labels[: THRESHOLDS.max_classes]):
            matching = [c for c in candidates if c.label == label and c.is_local == is_local]
            if not matching or label in confirmed:
                continue
            experiment = InterventionExperiment(context, label, [] if is_local else confirmed)
            results = (
                cls._confirm(context, experiment, feature)
                for feature in experiment.screen(matching[: THRESHOLDS.max_candidates])
            )
            if shortcut := next(filter(None, results), None):
                confirmed.append(label)
                yield shortcut

    @classmethod
    def _confirm(
        cls, context: DetectorContext, experiment: InterventionExperiment, feature: SpuriousFeature
    ) -> Self | None:
        effect, control, baseline = experiment.measure_effects(feature)
        if not is_relied_on(effect, control, baseline):
            return None
        affected, predictions = experiment.find_affected(feature), context.predictions
        if len(affected) < max(
            THRESHOLDS.min_examples, THRESHOLDS.min_class_fraction * len(experiment.members)
        ):
            return None
        positives = context.load_pixels(context.sample_indices(affected, THRESHOLDS.test_images))
        cleaned = feature.remove(positives).clip(0, 255)
        is_predicted = predictions.predicted == experiment.label
        recall_without = experiment.measure_rate(cleaned)
        # Images that never had the feature estimate recall better than those it was removed from.
        unaffected = np.setdiff1d(experiment.members, affected)
        expected_recall = (
            is_predicted[unaffected].mean()
            if len(unaffected) >= THRESHOLDS.min_unaffected
            else recall_without
        )
        lost_count = is_predicted[affected].sum() - expected_recall * len(affected)
        negatives = experiment.pixels[: THRESHOLDS.screening_images]
        modified = feature.apply(negatives).clip(0, 255)
        was_predicted = is_predicted[experiment.others[: THRESHOLDS.screening_images]]
        is_flipped = experiment.predict_class(modified) & ~was_predicted
        flipped_first = np.argsort(~is_flipped, kind="stable")
        pairs = {
            "given": (negatives[flipped_first], modified[flipped_first]),
            "taken": (positives, cleaned),
        }
        return cls(
            experiment.label,
            feature.category,
            affected.tolist(),
            effect,
            control,
            baseline,
            len(experiment.others),
            float(is_predicted[affected].mean()),
            recall_without,
            float((predictions.accuracy or 0) - lost_count / len(predictions.scored)),
            find_discriminative_filters(
                context,
                affected,
                unaffected if len(unaffected) >= THRESHOLDS.example_count else experiment.others,
            ),
            {
                key: _build_counterfactuals(context, experiment.label, *pair)
                for key, pair in pairs.items()
            },
            feature,
            experiment.others,
        )


class InterventionExperiment:
    """Applies spurious features to a sample of images outside class `label` and `excluded`."""

    def __init__(self, context: DetectorContext, label: int, excluded: list[int]) -> None:
        self._context, self.label = context, label
        labels, labelled = context.predictions.labels, context.predictions.scored
        self.members = labelled[labels[labelled] == label]
        self.others = context.sample_indices(
            labelled[~np.isin(labels[labelled], [label, *excluded])], THRESHOLDS.test_images
        )
        self.pixels = context.load_pixels(self.others)

    def predict_class(self, pixels: np.ndarray) -> np.ndarray:
        """[image]: whether the prediction is `label`."""
        return self._context.network.predict(pixels.clip(0, 255)) == self.label

    def measure_rate(self, pixels: np.ndarray) -> float:
        return float(self.predict_class(pixels).mean())

    def measure_effects(self, feature: SpuriousFeature) -> tuple[float, float, float]:
        """The fraction predicted as `label`: with `feature`, with its control, and unmodified."""
        baseline = np.mean(self._context.predictions.predicted[self.others] == self.label)
        return (
            self.measure_rate(feature.apply(self.pixels)),
            self.measure_rate(feature.apply_control(self.pixels)),
            float(baseline),
        )

    def fit_features(self, candidate: Candidate) -> Iterator[SpuriousFeature]:
        # SciPy is slow to import, and seldom needed here.
        from .spurious_features import ColorShift, Overlay, SharpnessChange

        context, indices = self._context, candidate.indices
        # A faint mark shows only in the mean of many images, which is cheap if they are small.
        max_count = THRESHOLDS.max_fit_values // self.pixels[0].size
        count = int(np.clip(max_count, THRESHOLDS.example_count, THRESHOLDS.test_images))
        negatives = self.pixels[: 2 * count]
        features: list[SpuriousFeature | None] = []
        if candidate.is_local:
            strongest = context.load_pixels(
                indices[: max(THRESHOLDS.example_count, min(count, len(indices) // 2))]
            )
            features.append(Overlay.fit(strongest, negatives, min(negatives.shape[1:3])))
        else:
            sample = context.load_pixels(context.sample_indices(indices, THRESHOLDS.example_count))
            feature_type = SharpnessChange if candidate.statistic == "sharpness" else ColorShift
            features.append(feature_type.fit(sample, negatives))
        if candidate.source_filter:
            (layer, column), examples = candidate.source_filter, indices[: THRESHOLDS.example_count]
            argmaxes = context.table.columns.argmax_positions.read(examples)[:, column].astype(int)
            if (is_located := argmaxes > 0).sum() >= THRESHOLDS.min_examples:
                coordinates = np.stack(np.divmod(argmaxes[is_located] - 1, layer.grid[1]), 1)
                positions = layer.receptive_field.get_center(coordinates)
                min_distance = min(negatives.shape[1:3]) * THRESHOLDS.min_movement
                if np.ptp(positions, axis=0).max() > min_distance:
                    positives = context.load_pixels(examples[is_located])
                    features.append(Overlay.fit_moving(positives, negatives, positions))
        return filter(None, features)

    def screen(self, candidates: list[Candidate]) -> list[SpuriousFeature]:
        """The features that flip enough predictions in a small sample to justify the full test."""
        if len(self.others) < THRESHOLDS.min_examples:
            return []
        features = [feature for candidate in candidates for feature in self.fit_features(candidate)]
        rows = slice(THRESHOLDS.screening_images)
        baseline = np.mean(self._context.predictions.predicted[self.others[rows]] == self.label)
        gains = [self.measure_rate(f.apply(self.pixels[rows])) - baseline for f in features]
        return [
            features[i]
            for i in np.argsort(gains)[::-1][: THRESHOLDS.max_screened]
            if gains[i] >= THRESHOLDS.min_screening_gain
        ]

    def find_affected(self, feature: SpuriousFeature) -> np.ndarray:
        """The class's images that score like images with `feature` applied, highest first."""
        chunks = np.array_split(self.members, len(self.members) * self.pixels[0].size // 2**22 + 1)
        scores = np.concatenate(
            [feature.score(self._context.load_pixels(chunk)) for chunk in chunks]
        )
        absent = feature.score(self.pixels)
        present = feature.score(feature.apply(self.pixels).clip(0, 255))
        low, high = np.median(absent), np.median(present)
        # The midpoint between the images without the feature and the class's images with it.
        cutoff = (low + high) / 2
        for _ in range(THRESHOLDS.cutoff_iterations):
            above = scores[scores > cutoff]
            cutoff = (low + min(high, np.median(above))) / 2 if len(above) else cutoff
        order = np.argsort(-scores, kind="stable")[: int((scores > cutoff).sum())]
        # A feature that is as prevalent in other classes does not predict this one.
        min_prevalence = THRESHOLDS.min_prevalence_ratio * np.mean(absent > cutoff)
        is_predictive = len(order) / len(scores) > min_prevalence
        return self.members[order if is_predictive and high > low else []]


def _build_counterfactuals(
    context: DetectorContext, label: int, before: np.ndarray, after: np.ndarray
) -> CounterfactualPair:
    count = THRESHOLDS.counterfactual_count
    pixels = np.stack([before[:count], after[:count]], 1).reshape(-1, *before.shape[1:])
    network, spec = context.network, context.table.spec
    gradients, method = Gradients(network, [spec.heatmap], top_k=1), METHODS[spec.method]
    attributions = [x for (x,) in create_contexts(gradients, pixels, np.full(len(pixels), label))]
    scores = network.task.compute_scores(np.stack([x.logits for x in attributions]))
    return CounterfactualPair(
        to_uint8(pixels),
        np.stack([method.attribute(attribution)[-1] for attribution in attributions]),
        TopK.from_scores(scores, 1),
    )
