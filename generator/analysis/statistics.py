"""Top-k selection, normalisation, clustering, LDA and significance tests."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ChanceThresholds:
    significance_level: float = 0.01
    max_trials: int = 500  # so that a tiny gain is not significant on a large set
    min_kappa: float = 0.1  # Cohen's: the fraction of the range from chance to perfect accuracy


THRESHOLDS = ChanceThresholds()


@dataclass
class TopK:
    """The top-k entries along the last axis, in descending order; ties go to the lower index."""

    index: np.ndarray
    value: np.ndarray

    @classmethod
    def from_scores(cls, scores: np.ndarray, k: int) -> TopK:
        if scores.shape[-1] <= 4 * k or not scores.size or not k:
            index = np.argsort(-scores, axis=-1, kind="stable")[..., :k]
        else:  # much faster than sorting whole rows
            rows = scores.reshape(-1, scores.shape[-1])
            kth_value = np.partition(rows, -k)[:, -k, None]
            row, column = np.divmod(np.flatnonzero(rows >= kth_value), rows.shape[1])
            column = column[np.lexsort((-rows[row, column], row))]
            starts = np.searchsorted(row, np.arange(len(rows)))
            index = column[starts[:, None] + np.arange(k)].reshape(*scores.shape[:-1], k)
        return cls(index, np.take_along_axis(scores, index, -1))


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def fit_spherical_k_means(
    vectors: np.ndarray, cluster_count: int, iterations: int = 6
) -> np.ndarray:
    """Unit-norm centroids of unit-norm `vectors`, initialised from evenly spaced rows.

    scikit-learn's KMeans does not renormalise between iterations, so it finds other clusters.
    """
    centroids = vectors[np.linspace(0, len(vectors) - 1, cluster_count).astype(int)]
    for _ in range(iterations):
        is_member = (vectors @ centroids.T).argmax(1) == np.arange(cluster_count)[:, None]
        centroids = l2_normalize(is_member.astype(vectors.dtype) @ vectors + 1e-3 * centroids)
    return centroids


def solve_lda(
    samples: np.ndarray, centroids: np.ndarray, ridge: float, shrinkage: float = 0
) -> np.ndarray:
    """Linear discriminant weights for `centroids` [feature, class], in the same shape.

    The covariance of `samples` gets `ridge` + `shrinkage` * its mean variance on the diagonal.
    scikit-learn's estimator computes a covariance per class, which is slow with many classes.
    """
    covariance = np.atleast_2d(np.cov(samples.T))
    penalty = ridge + shrinkage * covariance.diagonal().mean()
    return np.linalg.solve(covariance + penalty * np.eye(len(covariance)), centroids)


def standardize_columns(columns: np.ndarray) -> np.ndarray:
    """Zero-mean, unit-norm columns, whose dot products are Pearson correlations; 0 if constant."""
    centered = columns - columns.mean(0, dtype=np.float64)
    norms = np.linalg.norm(centered, axis=0)
    return (centered / np.where(norms > 0, norms, 1)).astype(np.float32)


def compute_binomial_p_value(successes: Any, trials: Any, probability: float) -> Any:
    """P(X >= `successes`) for X ~ Binomial(`trials`, `probability`)."""
    from scipy.special import bdtrc  # slow to import, and a cached build does not need it

    return bdtrc(successes - 1, trials, probability)


def compute_mcnemar_p_value(before: np.ndarray, after: np.ndarray) -> float:
    """One-sided exact McNemar p-value that `after` is more accurate than `before`."""
    fixed, broken = int((after & ~before).sum()), int((before & ~after).sum())
    return float(compute_binomial_p_value(fixed, fixed + broken, 0.5))


def compute_chance_accuracy(predicted: np.ndarray, labels: np.ndarray) -> float:
    """The expected accuracy of a random permutation of `predicted`."""
    size = max(predicted.max(), labels.max()) + 1
    return (
        float(np.bincount(predicted, minlength=size) @ np.bincount(labels, minlength=size))
        / len(labels) ** 2
    )


def is_above_chance(predicted: np.ndarray, labels: np.ndarray) -> bool:
    """Whether accuracy exceeds chance level, by both a binomial test and Cohen's kappa."""
    chance = compute_chance_accuracy(predicted, labels)
    accuracy = float(np.mean(predicted == labels))
    trials = min(len(labels), THRESHOLDS.max_trials)
    p_value = compute_binomial_p_value(round(accuracy * trials), trials, chance)
    is_significant = p_value < THRESHOLDS.significance_level
    return is_significant and accuracy - chance >= THRESHOLDS.min_kappa * (1 - chance)
