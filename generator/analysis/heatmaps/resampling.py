"""Aligns heat maps with an image so that each cell lies on its receptive field's centre.

An extent is [[top, left], [height, width]], in fractions of the image size.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...structure.layers import HeatmapLayer

FULL_EXTENT = np.array([[0.0, 0.0], [1.0, 1.0]])


def compose_extents(input_box: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Convert `extent`, relative to `input_box`, to the coordinates that `input_box` is in."""
    return np.stack([input_box[0] + extent[0] * input_box[1], extent[1] * input_box[1]])


def resize_map(
    values: np.ndarray,
    extent: np.ndarray,
    size: tuple[int, ...],
    resample: Image.Resampling = Image.Resampling.BICUBIC,
) -> np.ndarray:
    """Resize the map `values`, which covers `extent`, to an image of `size`, with edge padding."""
    grid = np.array(values.shape)
    start, end = -extent[0] / extent[1] * grid, (1 - extent[0]) / extent[1] * grid
    margin = int(np.ceil(max(0, *-start, *(end - grid)))) + 2
    padded = Image.fromarray(np.pad(values.astype(np.float32), margin, mode="edge"))
    box = (start[1] + margin, start[0] + margin, end[1] + margin, end[0] + margin)
    return np.asarray(padded.resize((size[1], size[0]), resample, box))


def _resample_nearest(
    values: np.ndarray, extent: np.ndarray, new_extent: np.ndarray, grid: tuple[int, ...]
) -> np.ndarray:
    """Nearest-neighbour resample of [..., row, column] from `extent` to `grid` on `new_extent`."""
    for axis, cell_count in enumerate(grid):
        centers = (
            new_extent[0, axis] + new_extent[1, axis] * (np.arange(cell_count) + 0.5) / cell_count
        )
        positions = (centers - extent[0, axis]) / extent[1, axis] * values.shape[axis - 2]
        values = values.take(np.floor(positions).astype(int), axis - 2, mode="clip")
    return values


def resample_to_finest_grid(
    maps: Sequence[np.ndarray], layer: HeatmapLayer, image_shape: tuple[int, ...]
) -> list[np.ndarray]:
    """Resample each branch's [..., row, column] map to the first (finest) branch's grid."""
    finest_extent, *extents = (
        branch.receptive_field.get_extent(branch.grid, image_shape) for branch in layer.branches
    )
    resampled = (
        _resample_nearest(m, e, finest_extent, layer.grid)
        for m, e in zip(maps[1:], extents, strict=True)
    )
    return [maps[0], *resampled]


def merge_branch_maps(
    maps: Sequence[np.ndarray],
    layer: HeatmapLayer,
    image_shape: tuple[int, ...],
    is_attribution: bool,
) -> Any:
    """Merge branch maps: sum class attributions, or average activations over all filters."""
    if len(maps) == 1:
        return maps[0]
    weights = [
        math.prod(b.grid) / math.prod(layer.grid)
        if is_attribution
        else b.filter_count / layer.filter_count
        for b in layer.branches
    ]
    return np.tensordot(
        np.array(weights, np.float32), resample_to_finest_grid(maps, layer, image_shape), 1
    )
