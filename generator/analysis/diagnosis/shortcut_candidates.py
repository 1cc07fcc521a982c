"""Shortcut candidates: filters and image statistics whose top images belong to one class."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...structure.layers import Layer
from ..scanning.image_statistics import IMAGE_STATISTICS, average_pool, to_grayscale
from ..scanning.spec import get_filter_slices
from ..statistics import TopK, l2_normalize
from .finding import DetectorContext


@dataclass(frozen=True)
class CandidateThresholds:
    example_count: int = 24  # the top images that decide a candidate's class, and fit its feature
    min_examples: int = 10
    min_class_fraction: float = 0.04
    max_images: int = 4096
    max_rank: int = 512
    # An image of the class scores its surprisal; any other, -(factor * surprisal + penalty).
    mismatch_factor: float = 4
    mismatch_penalty: float = 2
    min_score: float = 5
    # For patterns at a fixed position.
    max_pattern_values: int = 2**26  # pixel values to load
    pattern_size: int = 32  # approximate side after pooling, in pixels
    edge_scale: float = 16  # in grey levels
    flatness_scale: float = 2
    # For `find_discriminative_filters`.
    max_filter_images: int = 256
    max_filters: int = 6
    min_effect_size: float = 0.5


THRESHOLDS = CandidateThresholds()


@dataclass(frozen=True, eq=False)
class Candidate:
    """A metric whose top-ranked images nearly all have class `label`."""

    score: float
    label: int
    indices: np.ndarray  # of those images, highest first
    statistic: str | None = None
    source_filter: tuple[Layer, int] | None = None  # with its index among all scanned filters

    @property
    def is_local(self) -> bool:
        return self.statistic in (None, "flatness")


@dataclass
class FilterReference:
    layer: str
    filter: int


def find_candidates(context: DetectorContext) -> list[Candidate]:
    """The best candidate of each class and family of metrics, sorted by descending score."""
    table, spec = context.table, context.table.spec
    indices = context.sample_indices(context.predictions.scored, THRESHOLDS.max_images)
    statistics = table.columns.image_statistics.read(indices)
    labels = context.predictions.labels[indices]
    candidates: list[Candidate] = []
    for name, values in zip(IMAGE_STATISTICS, statistics.T, strict=True):
        for candidate, _ in _rank_metrics(np.stack([values, -values]), labels, indices):
            candidates.append(replace(candidate, statistic=name))
    by_color = [c for c in candidates if c.statistic not in ("sharpness", "flatness")]
    best_by_color = [
        max((c for c in by_color if c.label == label), key=lambda c: c.score)
        for label in {c.label for c in by_color}
    ]
    candidates = [c for c in candidates if c not in by_color or c in best_by_color]
    for layer, span in zip(spec.early_layers, get_filter_slices(spec.layers), strict=False):
        maxima = table.slice_columns(span).max_activations.read(indices)
        for candidate, index in _rank_metrics(maxima.T, labels, indices):
            candidates.append(replace(candidate, source_filter=(layer, span.start + index)))
    candidates += [
        c for c, _ in _rank_metrics(table.columns.early_features.read(indices).T, labels, indices)
    ]
    candidates += _find_fixed_patterns(context, indices)
    return sorted(candidates, key=lambda candidate: -candidate.score)


def _find_fixed_patterns(context: DetectorContext, indices: np.ndarray) -> Iterator[Candidate]:
    """Edges or flat regions at one position in a class's images, which no filter need detect."""
    shape = context.network.info.input_shape
    max_count = min(THRESHOLDS.max_pattern_values // math.prod(shape), THRESHOLDS.max_images // 2)
    indices = indices[:max_count]
    stride = max(1, min(shape[:2]) // THRESHOLDS.pattern_size)
    labels = context.predictions.labels[indices]
    is_member = np.flatnonzero(np.bincount(labels) >= THRESHOLDS.min_examples)[:, None] == labels
    if not len(is_member):
        return
    gray = np.concatenate(
        [
            average_pool(to_grayscale(context.load_pixels(batch))[..., None], stride)
            for batch in np.array_split(indices, len(indices) // 64 + 1)
        ]
    )
    gradients = np.hstack([np.diff(gray, axis=axis).reshape(len(gray), -1) for axis in (1, 2)])
    for features in (
        np.tanh(gradients / THRESHOLDS.edge_scale),
        np.exp(-np.abs(gradients) / THRESHOLDS.flatness_scale),
    ):
        vectors = l2_normalize(features - features.mean(0))
        # Leave-one-out: each image is compared with the sum of the class's other images.
        similarity = is_member.astype(np.float32) @ vectors @ vectors.T - is_member
        yield from (candidate for candidate, _ in _rank_metrics(similarity, labels, indices))


def _rank_metrics(
    metrics: np.ndarray, labels: np.ndarray, indices: np.ndarray
) -> Iterator[tuple[Candidate, int]]:
    """Each class's best candidate among `metrics` [metric, image], with that metric's index."""
    sizes = np.bincount(labels)
    order = TopK.from_scores(metrics, min(int(sizes.max()), THRESHOLDS.max_rank)).index
    top = labels[order[:, : THRESHOLDS.example_count]]
    modes = top[np.arange(len(top)), (top[:, :, None] == top[:, None]).sum(2).argmax(1)]
    surprisal = -np.log(sizes[modes] / len(labels))[:, None]
    scores = np.cumsum(
        np.where(
            labels[order] == modes[:, None],
            surprisal,
            -THRESHOLDS.mismatch_factor * surprisal - THRESHOLDS.mismatch_penalty,
        ),
        axis=1,
    )
    for label in np.unique(modes).tolist():
        best = int(np.where(modes == label, scores.max(1), -np.inf).argmax())
        members = order[best, : scores[best].argmax() + 1]
        members = indices[members[labels[members] == label]]
        min_count = max(THRESHOLDS.min_examples, THRESHOLDS.min_class_fraction * sizes[label])
        if len(members) >= min_count and scores[best].max() > THRESHOLDS.min_score:
            yield Candidate(float(scores[best].max()), label, members), best


def find_discriminative_filters(
    context: DetectorContext, members: np.ndarray, others: np.ndarray
) -> list[FilterReference]:
    """Per layer, the filter whose maximum activation best separates `members` from `others`."""
    inside, outside = (
        context.table.columns.max_activations.read(
            context.sample_indices(indices, THRESHOLDS.max_filter_images)
        )
        for indices in (members, others)
    )
    effect_sizes = (inside.mean(0) - outside.mean(0)) / np.sqrt(
        inside.var(0) + outside.var(0) + 1e-12
    )
    layers = context.table.spec.layers
    by_layer = [effect_sizes[span] for span in get_filter_slices(layers)]
    best = sorted(range(len(layers)), key=lambda i: -by_layer[i].max())[: THRESHOLDS.max_filters]
    return [
        FilterReference(layers[i].name, int(by_layer[i].argmax()))
        for i in sorted(best)
        if by_layer[i].max() > THRESHOLDS.min_effect_size
    ]
