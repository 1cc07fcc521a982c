"""Per-filter statistics of one layer, as the site shows them."""

import math
from dataclasses import dataclass, field

import numpy as np

from ...structure.layers import Layer
from ..statistics import TopK, compute_binomial_p_value
from .activation_statistics import ActivationStatistics, Histogram
from .patches import Patches

QUANTILES = (0.9, 0.75, 0.5, 0.25)
PATCHES_PER_QUANTILE = 4
MIN_IMAGES_FOR_QUANTILES = 32
PROFILE_CLASS_COUNT = 10
TOP_FILTER_COUNT = 6
# Rule of three: a filter inactive on n images is active on under 3/n of such images (95%).
MIN_IMAGES_FOR_DEAD = 300


@dataclass(frozen=True)
class Circuit:
    """[filter, edge], from the most excitatory input to the most inhibitory."""

    ranks: np.ndarray  # [filter, patch]: the top patches that a contribution averages, then -1
    node: np.ndarray
    channel: np.ndarray
    contribution: np.ndarray

    @property
    def patch_count(self) -> int:
        return self.ranks.shape[1]


@dataclass(frozen=True, eq=False)
class LayerStatistics:
    layer: Layer
    image_count: int
    top: Patches
    shown: Patches  # `top`; with `patches_only`, the candidates until `limit_disclosure` selects
    quantile_patches: Patches | None  # examples at `QUANTILES` of the max activation
    histograms: list[Histogram]
    image_rate: np.ndarray  # the fraction of images in which a filter is positive anywhere
    firing_rate: np.ndarray  # the fraction of positions at which it is positive
    is_silent: np.ndarray  # never positive, or constant
    is_border: np.ndarray  # its top patches lie on the padded border
    top_classes: TopK  # the two most common classes among a filter's top patches (or -1)
    class_sizes: dict[int, int]  # of the classes that have images
    class_profile: TopK  # [filter]: classes, by their mean max activation
    selective_filters: TopK  # for each of `class_sizes`: filters, by the z-score of that mean
    similar_filters: TopK  # [filter]: the other filters, by correlation
    coherence: np.ndarray = field(default_factory=lambda: np.zeros(0))
    featured_filters: list[int] = field(default_factory=list)
    circuit: Circuit | None = None
    kernel: np.ndarray | None = None

    @property
    def top_k(self) -> int:
        return self.top.image.shape[1]

    @property
    def max_activations(self) -> np.ndarray:
        return np.where(self.top.counts > 0, self.top.value[:, 0], 0)

    @property
    def purity(self) -> np.ndarray:
        """The fraction of a full mosaic that the most common class fills."""
        return self.top_classes.value[:, 0] / min(self.top_k, self.image_count)

    @property
    def can_prove_dead(self) -> bool:
        return self.image_count >= MIN_IMAGES_FOR_DEAD

    @property
    def has_class_statistics(self) -> bool:
        """Whether at least two classes have enough images to fill a mosaic."""
        return sum(size >= self.top_k for size in self.class_sizes.values()) >= 2


def compute_layer_statistics(
    statistics: ActivationStatistics, groups: np.ndarray, top_k: int
) -> LayerStatistics:
    """`groups` has each image's class, or -1."""
    top, mean = statistics.top.take(np.arange(top_k)[None]), statistics.mean
    is_silent = (top.counts == 0) | np.all(
        statistics.sampled_activations == top.value[:, 0], axis=0
    )
    std = np.sqrt(np.where(statistics.variance > 1e-9 * mean**2, statistics.variance, np.inf))
    profile = TopK.from_scores(statistics.group_means.T, PROFILE_CLASS_COUNT)
    correlation = np.where(np.eye(len(mean), dtype=bool), 0, statistics.correlation)
    class_sizes = zip(statistics.groups.tolist(), statistics.group_sizes.tolist(), strict=True)
    return LayerStatistics(
        statistics.layer,
        statistics.image_count,
        top=top,
        shown=top,
        quantile_patches=_select_quantile_patches(statistics.sample),
        histograms=statistics.histograms,
        image_rate=statistics.positive_counts / statistics.image_count,
        firing_rate=(statistics.sampled_activations > 0).mean(0),
        is_silent=is_silent,
        is_border=_find_border_filters(statistics.layer, top) & ~is_silent,
        top_classes=_count_top_classes(np.where(top.image >= 0, groups[top.image], -1)),
        class_sizes=dict(class_sizes),
        class_profile=TopK(statistics.groups[profile.index], profile.value),
        selective_filters=TopK.from_scores((statistics.group_means - mean) / std, TOP_FILTER_COUNT),
        similar_filters=TopK.from_scores(correlation, TOP_FILTER_COUNT),
    )


def _select_quantile_patches(sample: Patches) -> Patches | None:
    if (count := sample.value.shape[1]) < MIN_IMAGES_FOR_QUANTILES:
        return None
    centres = np.round((1 - np.array(QUANTILES)) * (count - 1)).astype(int)
    ranks = (centres[:, None] + np.arange(PATCHES_PER_QUANTILE) - PATCHES_PER_QUANTILE // 2).ravel()
    return sample.take(np.argsort(-sample.value, axis=1, kind="stable")[:, ranks])


def _find_border_filters(layer: Layer, top: Patches) -> np.ndarray:
    """A binomial test of the top patches on the padded border, against its fraction of the map."""
    grid, counts = np.array(layer.grid), top.counts
    padded_depth = math.ceil(max(-layer.receptive_field.offset / layer.receptive_field.stride))
    depths = np.minimum(top.cell, grid - 1 - top.cell).min(-1)
    is_border = np.zeros(layer.filter_count, bool)
    for depth in range(1, min(padded_depth, max(1, grid.min() // 8)) + 1):
        fraction = 1 - np.prod(np.maximum(grid - 2 * depth, 0)) / np.prod(grid)
        hits = ((depths < depth) & (top.image >= 0)).sum(1)
        p_values = compute_binomial_p_value(hits, counts, fraction)
        is_border |= (hits >= 0.75 * counts) & (p_values < 1e-4)
    return is_border


def _count_top_classes(groups: np.ndarray) -> TopK:
    classes, counts = np.zeros((2, len(groups), 2), int)
    for rank in range(2):
        votes = ((groups[:, :, None] == groups[:, None]) & (groups[:, None] >= 0)).sum(2)
        counts[:, rank] = votes.max(1)
        classes[:, rank] = groups[np.arange(len(groups)), votes.argmax(1)]
        groups = np.where(groups == classes[:, rank, None], -1, groups)
    return TopK(classes, counts)
