"""Error slice discovery: clusters of similar images with a far higher error rate than the rest."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..scanning.image_statistics import IMAGE_STATISTICS
from ..statistics import TopK, compute_binomial_p_value, solve_lda
from .finding import DetectorContext, Finding
from .shortcut_candidates import FilterReference, find_discriminative_filters
from .shortcuts import Shortcut


@dataclass(frozen=True)
class ErrorSliceThresholds:
    min_images: int = 100
    min_errors: int = 8
    max_classes: int = 12
    min_class_size: int = 64
    max_images: int = 3000
    # Features.
    component_count: int = 24  # of the embedding; half as many of the early layers' means
    min_variance_ratio: float = 1e-4  # of a principal component, over the first
    max_projected_fraction: float = 0.25  # of the dimensions, removed as between-class directions
    # Search.
    max_seeds: int = 64
    seed_sizes: tuple[int, ...] = (12, 24, 48, 96)
    max_starts: int = 16  # the best (seed, size) pairs, which are refined
    refinement_iterations: int = 8
    lda_ridge: float = 0.05
    variance_floor: float = 0.02  # added to each image's Bernoulli variance
    min_z_score: float = 2.0  # of the slice's excess errors
    min_size: int = 16
    max_fraction: float = 0.35
    min_separation: float = 2.5  # standard deviations between the slice and the rest
    # Validation. The null hypothesis is the expected error rate + margin, at this odds ratio.
    null_margin: float = 0.01
    null_odds_ratio: float = 1.5
    significance_level: float = 0.001
    min_error_gap: float = 0.2  # between the slice's error rate and the expected one
    min_odds_ratio: float = 4
    max_shortcut_fraction: float = 0.2  # of a class with a shortcut, which explains larger slices
    # The error rate among the errors' neighbours must exceed this mix of overall and slice rates.
    neighbour_count: int = 10
    overall_weight: float = 0.7
    slice_weight: float = 0.3
    # Description.
    max_descriptions: int = 3
    min_effect_size: float = 1  # Cohen's d of an image statistic
    base_severity: float = 0.1


THRESHOLDS = ErrorSliceThresholds()


@dataclass
class ErrorSlice(Finding):
    kind = "error-slice"
    needs_labels = True
    check_name = "error slices"
    advice = "Add similar images to the training set, or use augmentation that produces them."

    class_: int | None  # set if all members have one class
    images: list[int]
    accuracy: float
    baseline_accuracy: float
    held_out_count: int  # the number of members whose predictions were held out of the search
    held_out_accuracy: float
    descriptions: list[str]
    filters: list[FilterReference]
    # A regression's mean absolute error, inside and outside the slice.
    mean_errors: list[float] | None
    fraction: float

    @property
    def severity(self) -> float:
        return THRESHOLDS.base_severity + self.fraction * (self.baseline_accuracy - self.accuracy)

    def format_title(self, class_names: list[str]) -> str:
        scope = "" if self.class_ is None else f" in {class_names[self.class_]}"
        details = f": {' and '.join(self.descriptions[:2])}" if self.descriptions else ""
        return f"An error slice{scope}{details}"

    def format_summary(self, class_names: list[str]) -> str:
        if self.mean_errors:
            return (
                f"{len(self.images):,} similar images have a mean absolute error of "
                f"{self.mean_errors[0]:.3g}, against {self.mean_errors[1]:.3g} for the rest."
            )
        scope = "their classes" if self.class_ is None else class_names[self.class_]
        return (
            f"Accuracy is {self.accuracy:.0%} on {len(self.images):,} similar images, against "
            f"{self.baseline_accuracy:.0%} on the rest of {scope}."
        )

    @classmethod
    def get_skip_reason(cls, context: DetectorContext) -> str | None:
        if len(context.predictions.labelled) < THRESHOLDS.min_images:
            return f"it requires {THRESHOLDS.min_images} labelled images"
        return None

    @classmethod
    def detect(cls, context: DetectorContext) -> Iterator[Self]:
        predictions = context.predictions
        # A regression's images are treated as one class.
        labelled, labels = predictions.labelled, np.maximum(predictions.labels, 0)
        is_regression = predictions.label_values is not None
        is_error = np.isin(np.arange(len(labels)), predictions.mistakes)
        error_counts, sizes = np.bincount(labels[is_error]), np.bincount(labels[labelled])
        worst = np.argsort(-error_counts, kind="stable")[: THRESHOLDS.max_classes].tolist()
        # A shortcut finding already reports that its class fails without the spurious feature.
        shortcut_classes = {f.class_ for f in context.findings if isinstance(f, Shortcut)}
        pools = {
            c: labelled[labels[labelled] == c]
            for c in worst
            if sizes[c] >= THRESHOLDS.min_class_size
        }
        features, is_assigned = _SliceFeatures(context), np.zeros(len(labels), bool)
        for label, pool in [(None, labelled), *pools.items()]:
            pool = context.sample_indices(pool[~is_assigned[pool]])
            errors, classes = is_error[pool], labels[pool]
            if errors.sum() < THRESHOLDS.min_errors:
                continue
            mask = _find_slice(
                features, pool, errors, _estimate_error_rates(classes, errors, classes)
            )
            if mask is None or (
                label in shortcut_classes and mask.mean() > THRESHOLDS.max_shortcut_fraction
            ):
                continue
            inside, outside, rate = pool[mask], pool[~mask], errors[mask].mean()
            expected = _estimate_error_rates(classes[~mask], errors[~mask], classes[mask]).mean()
            # The errors at odd positions were held out of the search.
            held_out = errors[1::2][mask[1::2]]
            p_value = compute_binomial_p_value(
                held_out.sum(),
                len(held_out),
                _scale_odds(expected + THRESHOLDS.null_margin, THRESHOLDS.null_odds_ratio),
            )
            if p_value >= THRESHOLDS.significance_level or rate < max(
                expected + THRESHOLDS.min_error_gap,
                _scale_odds(expected, THRESHOLDS.min_odds_ratio),
            ):
                continue
            # Mislabelled images have neighbours of another class, which are predicted correctly.
            neighbours = context.neighbours.index[inside[is_error[inside]]]
            neighbour_errors = is_error[neighbours[:, : THRESHOLDS.neighbour_count]]
            min_rate = (
                THRESHOLDS.overall_weight * is_error[labelled].mean()
                + THRESHOLDS.slice_weight * rate
            )
            if label is None or neighbour_errors.mean() > min_rate:
                is_assigned[inside], unique = True, np.unique(labels[inside])
                mean_errors = [float(predictions.errors[i].mean()) for i in (inside, outside)]
                yield cls(
                    int(unique[0]) if len(unique) == 1 and not is_regression else None,
                    sorted(inside.tolist(), key=lambda index: not is_error[index]),
                    float(1 - rate),
                    float(1 - expected),
                    len(held_out),
                    float(1 - held_out.mean()),
                    features.describe_difference(inside, outside),
                    find_discriminative_filters(context, inside, outside),
                    mean_errors if is_regression else None,
                    len(inside) / len(labelled),
                )


def _estimate_error_rates(
    classes: np.ndarray, errors: np.ndarray, queries: np.ndarray
) -> np.ndarray:
    """The error rate of each class in `queries`, smoothed towards the overall rate."""
    class_count = max(classes.max(), queries.max()) + 1
    counts, sizes = (np.bincount(classes, weights, class_count) for weights in (errors, None))
    return ((counts + errors.mean()) / (sizes + 1))[queries]


def _scale_odds(probability: float, odds_ratio: float) -> float:
    return min(1, odds_ratio * probability / (1 + (odds_ratio - 1) * probability))


class _SliceFeatures:
    """Principal components of the embedding and of early activations, and image statistics."""

    def __init__(self, context: DetectorContext) -> None:
        table, predictions = context.table, context.predictions
        log_size = np.log(np.maximum(table.columns.size.read_all(), 1))
        self.statistics = np.column_stack(
            [
                table.columns.image_statistics.read_all(),
                log_size.sum(1),
                log_size[:, 1] - log_size[:, 0],
            ]
        )
        sample = context.sample_indices(predictions.labelled, THRESHOLDS.max_images)
        embedding, labels = context.embedding, predictions.labels[sample]
        centroids = np.stack(
            [embedding[sample[labels == label]].mean(0) for label in np.unique(labels)]
        )
        # Project out between-class directions, or mislabelled and ambiguous images form a slice.
        between = np.linalg.svd(centroids - centroids.mean(0), full_matrices=False)[2]
        max_directions = int(embedding.shape[1] * THRESHOLDS.max_projected_fraction)
        between = between[: min(len(centroids) - 1, max_directions)]
        deep_axes = _fit_pca(
            embedding[sample] - embedding[sample] @ between.T @ between, THRESHOLDS.component_count
        )
        means = table.columns.early_features.read(sample)
        scale = means.std(0) + 1e-3 * means.std(0).max() + 1e-12
        early_axes = _fit_pca(means / scale, THRESHOLDS.component_count // 2) / scale[:, None]
        self.values = np.zeros(
            (len(embedding), deep_axes.shape[1] + early_axes.shape[1] + self.statistics.shape[1]),
            "f",
        )
        for indices, chunk in table.columns.early_features.iter_chunks():
            self.values[indices] = np.hstack(
                [embedding[indices] @ deep_axes, chunk @ early_axes, self.statistics[indices]]
            )

    def describe_difference(self, members: np.ndarray, others: np.ndarray) -> list[str]:
        inside, outside = self.statistics[members], self.statistics[others]
        effect_sizes = (inside.mean(0) - outside.mean(0)) / np.sqrt(
            (inside.var(0) + outside.var(0)) / 2 + 1e-6
        )
        adjectives = [*IMAGE_STATISTICS.values(), ("smaller", "larger"), ("taller", "wider")]
        return [
            adjectives[i][int(effect_sizes[i] > 0)]
            for i in np.argsort(-np.abs(effect_sizes))[: THRESHOLDS.max_descriptions]
            if abs(effect_sizes[i]) > THRESHOLDS.min_effect_size
        ]


def _fit_pca(samples: np.ndarray, count: int) -> np.ndarray:
    """[feature, component]: up to `count` principal axes, without those of negligible variance."""
    from sklearn.decomposition import PCA  # slow to import, and a cached build does not need it

    with np.errstate(invalid="ignore"):  # constant samples have no variance ratios
        pca = PCA(svd_solver="covariance_eigh").fit(samples.astype(np.float64))
    variances = pca.explained_variance_
    return pca.components_[variances > THRESHOLDS.min_variance_ratio * variances[0]][:count].T


def _find_slice(
    features: _SliceFeatures, pool: np.ndarray, errors: np.ndarray, expected: np.ndarray
) -> np.ndarray | None:
    """The mask over `pool` of its worst slice, using only the `errors` at even positions."""
    values = features.values[pool]
    values = (values - values.mean(0)) / (values.std(0) + 1e-6)
    rows = slice(THRESHOLDS.max_images)
    is_train = (np.arange(len(pool)) % 2 == 0)[rows]
    excess = (errors - expected)[rows] * is_train
    variance = (expected * (1 - expected) + THRESHOLDS.variance_floor)[rows] * is_train
    seeds, sample = np.flatnonzero(errors[rows] & is_train)[: THRESHOLDS.max_seeds], values[rows]
    distances = (sample**2).sum(1) - 2 * sample[seeds] @ sample.T
    # A slice is initialised with an error's nearest neighbours, or the extremes of one feature.
    rankings = TopK.from_scores(
        np.vstack([-distances, sample.T, -sample.T]),
        min(THRESHOLDS.seed_sizes[-1], int(THRESHOLDS.max_fraction * len(sample))),
    ).index
    z_scores = np.cumsum(excess[rankings], 1) / np.sqrt(np.cumsum(variance[rankings], 1) + 1)
    sizes = [size for size in THRESHOLDS.seed_sizes if size <= rankings.shape[1]]
    # Solved once for the identity, since the weights are linear in the centroid.
    precision = solve_lda(sample, np.eye(sample.shape[1]), THRESHOLDS.lda_ridge)
    best_score, best_mask = THRESHOLDS.min_z_score, None
    starts = np.argsort(-z_scores[:, np.subtract(sizes, 1)], axis=None)
    for start in starts[: THRESHOLDS.max_starts]:
        seed, size = divmod(start, len(sizes))
        if boundary := _fit_boundary(sample, precision, rankings[seed, : sizes[size]]):
            direction, cutoff = boundary
            inside = sample @ direction > cutoff
            if (score := excess[inside].sum() / np.sqrt(variance[inside].sum() + 1)) > best_score:
                best_score, best_mask = score, values @ direction > cutoff
    return best_mask


def _fit_boundary(
    values: np.ndarray, precision: np.ndarray, members: np.ndarray
) -> tuple[np.ndarray, float] | None:
    """Refine `members` without the errors, by alternating an LDA direction and a cutoff on it."""
    count = np.arange(1, len(values))
    for _ in range(THRESHOLDS.refinement_iterations):
        direction = precision @ values[members].mean(0)
        projections = np.sort(values @ direction)[::-1]
        high = np.cumsum(projections)[:-1] / count
        low = (projections.sum() - np.cumsum(projections)[:-1]) / count[::-1]
        between = count * count[::-1] * (high - low) ** 2 / len(values) ** 2
        # Otsu's criterion, with class priors so that a small slice is not absorbed.
        prior = count / len(values)
        within = np.maximum(projections.var() - between, 1e-9)
        likelihood = prior * np.log(prior) + (1 - prior) * np.log(1 - prior) - np.log(within) / 2
        allowed = slice(THRESHOLDS.min_size - 1, int(THRESHOLDS.max_fraction * len(values)))
        size = THRESHOLDS.min_size + int(likelihood[allowed].argmax())
        cutoff = float(projections[size - 1 : size + 1].mean())
        members = np.flatnonzero(values @ direction > cutoff)
        if not len(members):
            return None
    min_gap = THRESHOLDS.min_separation * np.sqrt(within[size - 1])
    return (direction, cutoff) if high[size - 1] - low[size - 1] >= min_gap else None
