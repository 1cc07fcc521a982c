"""Label errors, ranked and cut off by the posterior of a fitted label noise model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..statistics import solve_lda
from .error_slices import ErrorSlice
from .finding import DetectorContext, Finding
from .label_noise import LabelNoiseModel


@dataclass(frozen=True)
class LabelErrorThresholds:
    min_images: int = 50
    min_class_size: int = 5  # in a smaller class, even a correct label has no agreeing neighbours
    fold_count: int = 5
    max_lda_images: int = 16_000
    lda_shrinkage: float = 0.02  # as a fraction of the mean within-class variance
    contradiction_posterior: float = 0.5  # below this, the embedding contradicts a label
    min_contradicted: int = 8
    min_contradicted_fraction: float = 0.005
    # A model that predicts this fraction of the contradicted labels has memorised them.
    memorised_fraction: float = 0.7
    min_top_probability: float = 0.7  # the likeliest error must reach it, or none is reported
    min_probability: float = 0.2  # of each reported error
    high_confidence: float = 0.9


THRESHOLDS = LabelErrorThresholds()


@dataclass
class LabelErrors(Finding):
    kind = "label-error"
    needs_labels = True
    check_name = "label errors"
    advice = "Review these labels in the order listed, and correct those that are wrong."

    images: list[int]
    suggested_labels: list[int]
    error_probabilities: list[float]  # that each label is wrong
    is_memorised: bool  # if so, the labels are judged by the embedding alone
    precision: float  # the accuracy of high-confidence predictions
    fraction: float

    @property
    def severity(self) -> float:
        return self.fraction

    def format_title(self, class_names: list[str]) -> str:
        return "Likely label errors"

    def format_summary(self, class_names: list[str]) -> str:
        reference = (
            "their nearest neighbours' labels" if self.is_memorised else "the model's predictions"
        )
        return (
            f"{len(self.images):,} of the labels ({self.fraction:.1%}) contradict {reference}; "
            f"a label noise model expects about {round(sum(self.error_probabilities)):,} "
            "to be wrong."
        )

    @classmethod
    def get_skip_reason(cls, context: DetectorContext) -> str | None:
        if context.network.task.is_multi_label:
            return "the model is multi-label"
        if len(context.predictions.scored) < THRESHOLDS.min_images:
            return f"it requires {THRESHOLDS.min_images} labelled images"
        return "the model is no better than chance" if context.predictions.is_near_chance else None

    @classmethod
    def detect(cls, context: DetectorContext) -> Iterator[Self]:
        predictions = context.predictions
        in_slices = [i for f in context.findings if isinstance(f, ErrorSlice) for i in f.images]
        indices = context.sample_indices(np.setdiff1d(predictions.scored, in_slices))
        noise_model = _build_noise_model(context, indices)
        is_correct = predictions.predicted[indices] == predictions.labels[indices]
        embedding_only = replace(noise_model, scores=noise_model.scores[1:])
        posterior = embedding_only.fit_symmetric().posterior
        is_contradicted = posterior[:, 0] < THRESHOLDS.contradiction_posterior
        has_enough = is_contradicted.sum() >= max(
            THRESHOLDS.min_contradicted, THRESHOLDS.min_contradicted_fraction * len(indices)
        )
        is_memorised = (
            has_enough and is_correct[is_contradicted].mean() >= THRESHOLDS.memorised_fraction
        )
        if not is_memorised:
            posterior = noise_model.fit_best().posterior

        probabilities = 1 - posterior[:, 0]
        order = np.argsort(-probabilities, kind="stable")
        # Cut the ranking where the expected F1 score is highest.
        expected_f1 = np.cumsum(probabilities[order]) / (
            np.arange(1, len(order) + 1) + probabilities.sum()
        )
        flagged = order[: expected_f1.argmax() + 1]
        if probabilities.max() < THRESHOLDS.min_top_probability:
            return
        is_likely = probabilities[flagged] >= THRESHOLDS.min_probability
        flagged = flagged[is_likely & (is_memorised | ~is_correct[flagged])]
        is_confident = predictions.confidence[indices] >= THRESHOLDS.high_confidence
        if len(flagged):
            yield cls(
                indices[flagged].tolist(),
                noise_model.classes[flagged, 1 + posterior[flagged, 1:-1].argmax(1)].tolist(),
                probabilities[flagged].round(4).tolist(),
                bool(is_memorised),
                round(float(is_correct[is_confident].mean()), 4) if is_confident.any() else 0,
                len(flagged) / len(predictions.scored),
            )


def _build_noise_model(context: DetectorContext, indices: np.ndarray) -> LabelNoiseModel:
    """The score sources are the network's log-probabilities, k-NN votes and LDA, in that order."""
    predictions, class_count = context.predictions, context.network.task.target_count
    labels, top_k = predictions.labels[indices, None], predictions.top_k
    classes, scores = np.hstack([labels, top_k.index[indices]]), top_k.value[indices]
    is_label = classes[:, 1:] == labels
    tail_count = class_count - scores.shape[1]
    tail_score = np.minimum((1 - scores.sum(1, keepdims=True)) / max(tail_count, 1), scores[:, -1:])
    label_score = np.where(
        is_label.any(1, keepdims=True), (scores * is_label).sum(1, keepdims=True), tail_score
    )
    log_probabilities = np.log(np.maximum(np.hstack([label_score, scores, tail_score]), 1e-12))

    neighbours = context.neighbours.index[indices]
    neighbour_labels = np.where(neighbours >= 0, predictions.labels[neighbours], -1)
    votes = np.pad((neighbour_labels[:, None] == classes[..., None]).mean(2), [(0, 0), (0, 1)])
    multiplicity = np.hstack(
        [np.ones_like(label_score), ~is_label, tail_count - ~is_label.any(1, keepdims=True)]
    )
    log_prior = np.log(np.maximum(multiplicity, 1e-30))
    is_large_class = np.bincount(labels[:, 0])[labels] >= THRESHOLDS.min_class_size
    embedding_scores = (
        np.stack([votes, _compute_lda_scores(context, indices, classes)]) * is_large_class
    )
    return LabelNoiseModel(
        classes, np.stack([log_probabilities, *embedding_scores]), log_prior, class_count
    )


def _compute_lda_scores(
    context: DetectorContext, indices: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """Out-of-fold LDA scores of `classes` [image, candidate], relative to the mean over classes."""
    embedding, all_labels = context.embedding, context.predictions.labels
    class_count = context.network.task.target_count
    folds = np.arange(len(indices)) % THRESHOLDS.fold_count
    scores = np.zeros((len(indices), classes.shape[1] + 1))
    for fold in range(THRESHOLDS.fold_count):
        train, is_test = indices[folds != fold][: THRESHOLDS.max_lda_images], folds == fold
        features, labels = embedding[train], all_labels[train]
        sizes = np.bincount(labels, minlength=class_count) + 1
        centroids = np.zeros((class_count, features.shape[1]))
        np.add.at(centroids, labels, features / sizes[labels, None])
        residuals = features - centroids[labels]
        weights = solve_lda(residuals, centroids.T, 1e-6, THRESHOLDS.lda_shrinkage).T
        biases = np.log(sizes) - (centroids * weights).sum(1) / 2
        weights, biases = weights - weights.mean(0), biases - biases.mean()
        test_features = embedding[indices[is_test]]
        for column, candidates in enumerate(classes[is_test].T):
            scores[is_test, column] = (
                np.einsum("id,id->i", test_features, weights[candidates]) + biases[candidates]
            )
    return scores
