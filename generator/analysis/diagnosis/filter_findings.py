"""Findings about filters."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..filters.layer_statistics import MIN_IMAGES_FOR_DEAD, LayerStatistics
from ..statistics import standardize_columns
from .finding import DetectorContext, Finding


@dataclass(frozen=True)
class FilterThresholds:
    # DuplicateFilters.
    min_images: int = 16
    min_spatial_correlation: float = 0.99  # of activations at sampled positions
    min_image_correlation: float = 0.97  # of per-image maximum activations
    # ClassSelectivity.
    min_z_score: float = 2  # of the rise in purity from the first layer to the last


THRESHOLDS = FilterThresholds()


@dataclass
class FlaggedFilters(Finding):
    layer: str
    filters: list[int]

    @staticmethod
    def get_mask(statistics: LayerStatistics) -> np.ndarray:
        raise NotImplementedError

    @classmethod
    def detect(cls, context: DetectorContext) -> Iterator[Self]:
        for statistics in context.layer_statistics:
            if flagged := np.flatnonzero(cls.get_mask(statistics)).tolist():
                yield cls(statistics.layer.name, flagged)


class DeadFilters(FlaggedFilters):
    kind = "dead-filter"
    get_mask = staticmethod(lambda statistics: statistics.is_silent & statistics.can_prove_dead)

    @classmethod
    def get_skip_reason(cls, context: DetectorContext) -> str | None:
        has_enough = context.layer_statistics[0].can_prove_dead
        return None if has_enough else f"it requires {MIN_IMAGES_FOR_DEAD} images"


class SilentFilters(FlaggedFilters):
    kind, MIN_IMAGES_FOR_DEAD = "silent-filter", MIN_IMAGES_FOR_DEAD
    is_fault = False
    get_mask = staticmethod(
        lambda statistics: statistics.is_silent & (not statistics.can_prove_dead)
    )


class BorderFilters(FlaggedFilters):
    kind = "border-filter"
    get_mask = staticmethod(lambda statistics: statistics.is_border)


@dataclass
class DuplicateFilters(Finding):
    """Filters whose activations are correlated across both positions and images."""

    kind = "duplicate-filters"
    MIN_CORRELATION = THRESHOLDS.min_spatial_correlation  # these two are read by the template
    MIN_IMAGES = THRESHOLDS.min_images

    layer: str
    filters: list[int]
    correlation: float

    @classmethod
    def get_skip_reason(cls, context: DetectorContext) -> str | None:
        has_enough = len(context.table.sample) >= cls.MIN_IMAGES
        return None if has_enough else f"it requires {cls.MIN_IMAGES} images"

    @classmethod
    def detect(cls, context: DetectorContext) -> Iterator[Self]:
        for statistics, activations in zip(
            context.layer_statistics, context.activation_statistics, strict=True
        ):
            maxima = standardize_columns(activations.sample.value.T)
            correlation = activations.correlation
            is_correlated = np.triu(correlation >= cls.MIN_CORRELATION, 1)
            grouped: set[int] = set()
            for first in np.flatnonzero(is_correlated.any(1)).tolist():
                is_duplicate = is_correlated[first] & (
                    maxima[:, first] @ maxima >= THRESHOLDS.min_image_correlation
                )
                duplicates = [i for i in np.flatnonzero(is_duplicate).tolist() if i not in grouped]
                if duplicates and first not in grouped:
                    grouped.update(duplicates)
                    minimum = round(min(1.0, float(correlation[first, duplicates].min())), 4)
                    yield cls(statistics.layer.name, [first, *duplicates], minimum)


@dataclass
class ClassSelectivity(Finding):
    kind = "class-selectivity"
    is_fault = False

    layers: list[str]
    purity: list[float]
    is_increasing: bool

    @classmethod
    def detect(cls, context: DetectorContext) -> Iterator[Self]:
        active = [stats for stats in context.layer_statistics if (~stats.is_silent).sum() > 1]
        if len(active) > 1 and active[0].has_class_statistics:
            purities = [stats.purity[~stats.is_silent] for stats in active]
            first, last = purities[0], purities[-1]
            standard_error = np.sqrt(
                sum(purity.var(ddof=1) / len(purity) for purity in (first, last))
            )
            yield cls(
                [stats.layer.name for stats in active],
                [round(float(purity.mean()), 4) for purity in purities],
                bool(last.mean() - first.mean() > THRESHOLDS.min_z_score * standard_error),
            )
