"""Selects the images that get a thumbnail, so that a site stays small for a set of any size."""

import math

import numpy as np

from ..analysis.diagnosis.finding import Finding
from ..analysis.filters.layer_statistics import LayerStatistics
from ..analysis.scanning.spec import ScanSpec
from ..analysis.tasks.predictions import Predictions

MAX_SITE_BYTES = 270e6
THUMBNAIL_BYTES_RANGE = (15e6, 120e6)
MAX_FILES = 3000
SHEET_SIDE = 128
MAX_LOSSLESS_SIDE = 64
MAX_TILE_SIDE = 48  # a multiple of JPEG's block size, so that no patch bleeds into the next
BYTES_PER_PIXEL = {"png": 3, "jpg": 0.8}  # of pure noise, which no photo exceeds
BYTES_PER_ROW, BYTES_PER_FILTER, BYTES_PER_CONCEPT_LAYER = 350, 4500, 150
MAX_DETAILED_IMAGES = 200_000
EXAMPLE_COUNT = 10


def get_sheet_layout(shape: tuple[int, ...]) -> tuple[int, str]:
    """The image count along each side of a sprite sheet, and the sheet's file type."""
    longest = max(shape[:2])
    return max(1, SHEET_SIDE // longest), "png" if longest <= MAX_LOSSLESS_SIDE else "jpg"


def select_class_examples(indices: np.ndarray, groups: np.ndarray) -> dict[int, list[int]]:
    """A few of `indices` for each of the first classes; if classes are small, under the key -1."""
    classes, sizes = np.unique(groups[indices], return_counts=True)
    rows = {int(group): indices[groups[indices] == group] for group in classes[:EXAMPLE_COUNT]}
    return {
        group: row[np.unique(np.linspace(0, len(row) - 1, EXAMPLE_COUNT).astype(int))].tolist()
        for group, row in (rows if np.median(sizes) >= EXAMPLE_COUNT else {-1: indices}).items()
    }


def select_thumbnails(
    spec: ScanSpec,
    layers: list[LayerStatistics],
    findings: list[Finding],
    predictions: Predictions,
    required: list[int],
    hash_order: np.ndarray,
) -> np.ndarray:
    """By priority: a few images of each finding, the rest of those, mistakes, then top patches."""
    by_finding = [finding.affected_images for finding in findings]
    queue = np.concatenate(
        [
            required,
            *(layer.quantile_patches.image.ravel() for layer in layers if layer.quantile_patches),
            *(images[:24] for images in by_finding),
            *by_finding,
            predictions.mistakes,
            np.vstack([layer.top.image for layer in layers]).T.ravel(),
            hash_order,
        ]
    ).astype(int)
    queue = queue[(queue >= 0) & (predictions.predicted[queue] >= 0)]
    first_indices = np.sort(np.unique(queue, return_index=True)[1])
    return np.sort(queue[first_indices[: _estimate_capacity(spec, layers, len(hash_order))]])


def _estimate_capacity(spec: ScanSpec, layers: list[LayerStatistics], image_count: int) -> int:
    """How many thumbnails fit beside the rest of the site."""
    used_bytes = float(BYTES_PER_ROW) * min(image_count, MAX_DETAILED_IMAGES)
    for statistics in layers:
        patch = statistics.layer.receptive_field.get_patch_size(spec.input_shape)
        tile_bytes = (
            2 * patch.prod() * BYTES_PER_PIXEL["png"]
            if patch.max() <= MAX_TILE_SIDE
            else MAX_TILE_SIDE**2 * BYTES_PER_PIXEL["jpg"]
        )
        filter_bytes = statistics.top_k * tile_bytes + BYTES_PER_FILTER
        used_bytes += statistics.layer.filter_count * filter_bytes
    side, suffix = get_sheet_layout(spec.input_shape)
    image_bytes = (
        math.prod(spec.input_shape[:2]) * BYTES_PER_PIXEL[suffix]
        + 3 * math.prod(spec.heatmap_grid)
        + BYTES_PER_CONCEPT_LAYER * len(spec.concept_layers)
    )
    free_bytes = np.clip(MAX_SITE_BYTES - used_bytes, *THUMBNAIL_BYTES_RANGE)
    return min(int(free_bytes / image_bytes), MAX_FILES * side**2)
