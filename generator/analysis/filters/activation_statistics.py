"""Aggregates each image's max activations over the set. Nothing here runs the network."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...structure.layers import Layer
from ..scanning.spec import get_filter_slices
from ..scanning.table import ActivationTable, Column
from ..statistics import TopK, standardize_columns
from .patches import Patches

BIN_COUNT = 64  # over [-2**exponent, 2**exponent), for each filter
MIN_EXPONENT = -100
MIN_ACTIVE_SAMPLES = 30


@dataclass(frozen=True)
class Histogram:
    """Image counts, by max activation."""

    start: float
    width: float
    counts: list[int]


@dataclass(frozen=True)
class ActivationStatistics:
    """Statistics of one layer's per-image max activations."""

    layer: Layer
    image_count: int
    top: Patches
    histograms: list[Histogram]
    positive_counts: np.ndarray  # [filter]: the count of images with a positive activation
    mean: np.ndarray
    variance: np.ndarray
    groups: np.ndarray  # the classes that have images
    group_sizes: np.ndarray
    group_means: np.ndarray  # [group, filter]
    sample: Patches  # [filter, sample image]
    sampled_activations: np.ndarray  # [sampled position, filter]

    @cached_property
    def correlation(self) -> np.ndarray:
        """[filter, filter], over the sampled positions; 0 for a filter that is rarely active."""
        active = np.count_nonzero(
            self.sampled_activations != np.median(self.sampled_activations[::8], axis=0), axis=0
        )
        normalized = standardize_columns(self.sampled_activations) * (active >= MIN_ACTIVE_SAMPLES)
        return normalized.T @ normalized


def rank_images(table: ActivationTable, top_k: int) -> TopK:
    """[filter, rank]: the images with the highest max activations, then -1.

    Ties go to the earlier image, so a value equal to the threshold never enters.
    """
    values = np.tile(table.thresholds[:, None], top_k)
    indices = np.full(values.shape, -1)
    for images, maxima in table.max_activations.iter_chunks():
        changed = np.flatnonzero(maxima.max(0) > values[:, -1])
        top = TopK.from_scores(np.hstack([values[changed], maxima.T[changed]]), top_k)
        merged = np.hstack([indices[changed], np.tile(images, (len(changed), 1))])
        values[changed], indices[changed] = top.value, np.take_along_axis(merged, top.index, 1)
    return TopK(indices, values)


def find_unlocated_images(table: ActivationTable, top: TopK) -> np.ndarray:
    """The images in `top` with no argmax position, because they ranked lower when scanned."""
    return np.unique(top.index[(top.index >= 0) & (_gather(table.argmax_positions, top) == 0)])


def compute_statistics(
    table: ActivationTable, top: TopK, groups: np.ndarray
) -> list[ActivationStatistics]:
    """Return one result per layer. `groups` has each image's class, or -1."""
    filter_count, image_groups = len(table.thresholds), groups[table.max_activations.is_readable]
    classes, sizes = np.unique(image_groups, return_counts=True)
    sums = np.zeros((len(classes), filter_count))
    positive_counts, squares, magnitudes = np.zeros((3, filter_count))
    for images, maxima in table.max_activations.iter_chunks():
        positive_counts += np.count_nonzero(maxima > 0, axis=0)
        squares += np.einsum("if,if->f", maxima, maxima, dtype=np.float64)
        magnitudes = np.maximum(magnitudes, np.abs(maxima).max(0))
        for group in np.unique(groups[images]):
            members = maxima[groups[images] == group]
            sums[np.searchsorted(classes, group)] += members.sum(0, dtype=np.float64)

    count, is_labelled = len(image_groups), classes >= 0
    mean, histograms = sums.sum(0) / count, _compute_histograms(table.max_activations, magnitudes)
    locations = (table.argmax_positions, table.neighborhoods)
    top_arrays = (top.index, top.value, *(_gather(column, top) for column in locations))
    sample = [column.read(table.sample).T for column in (table.max_activations, *locations)]
    sample_images = np.where(sample[0] > table.thresholds[:, None], table.sample, -1)
    sampled_activations = table.read_sampled_activations()
    return [
        ActivationStatistics(
            layer,
            count,
            Patches.from_columns(layer, span, *top_arrays),
            histograms[span],
            positive_counts[span],
            mean[span],
            squares[span] / count - mean[span] ** 2,
            classes[is_labelled],
            sizes[is_labelled],
            sums[is_labelled, span] / sizes[is_labelled, None],
            Patches.from_columns(layer, span, sample_images, *sample),
            sampled_activations[:, span],
        )
        for layer, span in zip(table.layers, get_filter_slices(table.layers), strict=True)
    ]


def _gather(column: Column, top: TopK) -> np.ndarray:
    """[filter, rank]: each filter's value of `column` in its top images."""
    result = np.zeros(top.index.shape, int)
    for images, values in column.iter_chunks():
        filters, ranks = np.nonzero((top.index >= images[0]) & (top.index <= images[-1]))
        result[filters, ranks] = values[np.searchsorted(images, top.index[filters, ranks]), filters]
    return result


def _compute_histograms(column: Column, magnitudes: np.ndarray) -> list[Histogram]:
    exponents = np.frexp(np.maximum(magnitudes, 2.0**MIN_EXPONENT))[1]
    widths, zero_bin = np.ldexp(np.float32(2 / BIN_COUNT), exponents), BIN_COUNT // 2
    offsets = np.arange(len(widths)) * BIN_COUNT + zero_bin
    counts = np.zeros(len(widths) * BIN_COUNT, int)
    for _, maxima in column.iter_chunks():
        bins = np.floor(maxima / widths).astype(np.intp) + offsets
        counts += np.bincount(bins.ravel(), minlength=len(counts))

    def trim_histogram(row: np.ndarray, width: float) -> Histogram:
        filled = np.flatnonzero(row)
        first = min(int(filled[0]), zero_bin)
        return Histogram((first - zero_bin) * width, width, row[first : filled[-1] + 1].tolist())

    return list(map(trim_histogram, counts.reshape(-1, BIN_COUNT), widths.tolist(), strict=True))
