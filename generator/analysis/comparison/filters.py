"""Matches two models' layers (by CKA) and filters (by correlation) on their max activations."""

from dataclasses import dataclass

import numpy as np

from ...inputs.images.image_set import ImageSet
from ..scanning.spec import get_filter_slices
from ..scanning.table import ScanTable
from ..statistics import l2_normalize, standardize_columns

MIN_IMAGES, MAX_IMAGES, MAX_CKA_IMAGES = 20, 4096, 512
UNCHANGED_CORRELATION, MIN_MATCH_CORRELATION = 0.9, 0.5  # Pearson thresholds


@dataclass
class LayerMatch:
    """`match[old_filter]` is the index of the matched filter in the new layer, or -1."""

    names: list[str]
    cka: float
    match: np.ndarray
    correlation: np.ndarray
    removed: list[int]  # non-constant old filters without a match
    added: list[int]

    @property
    def unchanged(self) -> list[int]:
        return np.flatnonzero(self.correlation >= UNCHANGED_CORRELATION).tolist()

    @property
    def changed(self) -> list[int]:
        """Matched filters below `UNCHANGED_CORRELATION`, least correlated first."""
        order = np.argsort(self.correlation, kind="stable")
        is_changed = (self.match >= 0) & (self.correlation < UNCHANGED_CORRELATION)
        return order[is_changed[order]].tolist()


@dataclass
class FilterComparison:
    image_count: int
    cka: np.ndarray  # [old layer, new layer]
    layers: list[LayerMatch]


def match_filters(old: ScanTable, new: ScanTable, image_set: ImageSet) -> FilterComparison | None:
    images = image_set.sample_indices(np.intersect1d(old.indices, new.indices), MAX_IMAGES)
    if len(images) < MIN_IMAGES:
        return None
    activations = [
        [
            scan.slice_columns(span).max_activations.read(images)
            for span in get_filter_slices(scan.spec.layers)
        ]
        for scan in (old, new)
    ]
    before, after = (
        np.stack([_compute_cka_vector(a[:MAX_CKA_IMAGES]) for a in scan]) for scan in activations
    )
    cka, layers = (before @ after.T).clip(0, 1), []
    names = [[layer.name for layer in scan.spec.layers] for scan in (old, new)]
    filter_counts = [[layer.filter_count for layer in scan.spec.layers] for scan in (old, new)]
    for old_index, name in enumerate(names[0]):
        # With equal filter counts, pair layers by index, even where their CKA is low.
        new_index = (
            old_index if filter_counts[0] == filter_counts[1] else int(cka[old_index].argmax())
        )
        assignment = _assign_filters(activations[0][old_index], activations[1][new_index])
        layers.append(
            LayerMatch([name, names[1][new_index]], float(cka[old_index, new_index]), *assignment)
        )
    return FilterComparison(len(images), cka, layers)


def _compute_cka_vector(activations: np.ndarray) -> np.ndarray:
    """Return a unit vector whose dot products are debiased linear CKA (Kornblith et al. 2019)."""
    columns, count = standardize_columns(activations), len(activations)
    gram = columns @ columns.T
    np.fill_diagonal(gram, 0)
    means = gram.sum(0) / (count - 2)
    means -= means.sum() / (2 * (count - 1))
    gram -= means + means[:, None]
    np.fill_diagonal(gram, 0)
    return l2_normalize(gram.ravel())


def _assign_filters(
    old: np.ndarray, new: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[int], list[int]]:
    """Hungarian matching of two [image, filter] arrays. Returns `LayerMatch`'s last four fields."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    correlations = standardize_columns(old).T @ standardize_columns(new)
    # Filters active on the same single image all correlate at 1; magnitude breaks the tie.
    log_scales = [np.log(np.abs(activations).max(0) + 1e-30) for activations in (old, new)]
    scores = np.where(correlations >= MIN_MATCH_CORRELATION, correlations, 0).astype(float)
    scores *= 1 - 1e-3 * np.tanh(np.abs(np.subtract.outer(*log_scales)))
    rows, columns = linear_sum_assignment(scores, maximize=True)
    rows, columns = (indices[scores[rows, columns] > 0] for indices in (rows, columns))
    match, correlation = np.full(old.shape[1], -1), np.zeros(old.shape[1])
    match[rows], correlation[rows] = columns, correlations[rows, columns].clip(max=1)
    removed, added = (
        np.setdiff1d(np.flatnonzero(np.ptp(activations, axis=0)), matched).tolist()
        for activations, matched in ((old, rows), (new, columns))
    )
    return match, correlation, removed, added
