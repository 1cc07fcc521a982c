"""Selects the filters that the articles show, by patch coherence and class composition."""

from dataclasses import replace

import numpy as np

from ..scanning.image_cache import ImageCache
from ..statistics import l2_normalize, standardize_columns
from .layer_statistics import LayerStatistics
from .patches import PADDING_GREY, extract_subsampled_patches

FEATURED_COUNT = 6
GALLERY_SIZE = 6


def score_patch_coherence(
    stats: LayerStatistics, inputs: ImageCache, embedding: np.ndarray
) -> LayerStatistics:
    """Add each filter's patch coherence, and feature coherent but mutually dissimilar filters."""
    top, field = stats.shown, stats.layer.receptive_field
    thumbnails = extract_subsampled_patches(inputs, field, top, 8)
    mask = (thumbnails != PADDING_GREY).any(-1).repeat(inputs.shape[2], -1)
    mask, thumbnails = (part.reshape(*top.image.shape, -1) for part in (mask, thumbnails))
    # Padding and the layer's mean colours must not count as similarity.
    centred = (thumbnails - thumbnails.mean((0, 1), dtype=np.float32)) * mask
    directions = centred / (np.linalg.norm(centred, axis=2, keepdims=True) + 1e-6)
    mean_pixels = directions.mean(1)
    mean_embedding = (embedding[top.image] * (top.image >= 0)[..., None]).mean(1)
    # The larger the receptive field, the more weight moves from pixels to image embeddings.
    weight = min(1, float(np.mean(field.size / inputs.shape[:2])))
    coherence = [np.linalg.norm(mean, axis=1) for mean in (mean_pixels, mean_embedding)]
    scores = ((1 - weight) * coherence[0] + weight * coherence[1]) * mask.mean((1, 2))
    scores *= ~stats.is_silent
    is_full = top.counts == top.counts.max()
    score = np.where(is_full & ~stats.is_border & ~stats.is_silent, scores, -np.inf)

    pixel_features = standardize_columns(mean_pixels.T)
    image_features = l2_normalize(mean_embedding)
    selected: list[int] = []
    max_similarity = np.zeros(len(score))
    while len(selected) < FEATURED_COUNT and np.isfinite(score).any():
        selected.append(best := int(np.argmax(score - 0.7 * max_similarity)))
        score[best] = -np.inf
        pixel_similarity = pixel_features[:, best] @ pixel_features
        image_similarity = image_features @ image_features[best]
        similarity = (1 - weight) * pixel_similarity + weight * image_similarity
        max_similarity = np.maximum(max_similarity, similarity)
    return replace(stats, coherence=scores, featured_filters=selected)


def select_class_galleries(
    layers: list[LayerStatistics],
) -> dict[str, list[tuple[LayerStatistics, int]]]:
    """Select, in the deeper half, two-class filters and single-class filters with an outlier."""
    two_class, outliers = [], []
    for stats in layers[len(layers) // 2 :] if layers[0].has_class_statistics else []:
        classes, counts, ranks = stats.top_classes.index, stats.top_classes.value, stats.top_k
        usable = (stats.top.counts == ranks) & ~stats.is_border & ~stats.is_silent
        for index in np.flatnonzero(usable & (ranks >= 8)).tolist():
            first, second = counts[index]
            if second >= 0.3 * ranks and first + second >= 0.75 * ranks:
                two_class.append(
                    (first + 2 * second, frozenset(classes[index].tolist()), stats, index)
                )
            elif ranks - 2 <= first < ranks and second:
                outliers.append((first + stats.layer.node / 1e6, classes[index, 0], stats, index))
    return {"shared": _select_best_per_key(two_class), "imposters": _select_best_per_key(outliers)}


def _select_best_per_key(candidates: list) -> list[tuple[LayerStatistics, int]]:
    """Keep the best of the (score, key, statistics, filter index) `candidates` for each key."""
    best: dict[object, tuple[LayerStatistics, int]] = {}
    for _, key, stats, index in sorted(candidates, key=lambda candidate: -candidate[0]):
        best.setdefault(key, (stats, index))
    return list(best.values())[:GALLERY_SIZE]
