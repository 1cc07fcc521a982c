"""Mosaics of patches, and the sprite sheets that hold them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from ..analysis.filters.patches import PADDING_GREY, crop_with_padding
from ..analysis.scanning.image_cache import ImageCache
from ..inputs.images.resizing import array_to_pil
from ..structure.receptive_field import ReceptiveField
from ..study.thumbnail_selection import MAX_TILE_SIDE, get_sheet_layout
from .sheets import SpriteSheets

MAX_MOSAICS_PER_SHEET = 16
MAX_LOSSLESS_SHEET_BYTES = 200_000  # so that a link to one filter loads little
EXPORT_TILE_SIDE, EXPORT_GAP = 224, 8


@dataclass(frozen=True)
class Tiling:
    """The tile size and file format of one layer's patches."""

    field: ReceptiveField
    input_shape: tuple[int, ...]

    @cached_property
    def patch_size(self) -> np.ndarray:
        return self.field.get_patch_size(self.input_shape)

    @property
    def is_lossless(self) -> bool:
        return bool(self.patch_size.max() <= MAX_TILE_SIDE)

    @cached_property
    def tile_size(self) -> np.ndarray:
        return np.maximum(
            self.patch_size * min(MAX_TILE_SIDE, self.patch_size.max()) // self.patch_size.max(), 1
        )

    def count_mosaics_per_sheet(self, patch_count: int) -> int:
        capacity = MAX_LOSSLESS_SHEET_BYTES // (
            patch_count * self.tile_size.prod() * self.input_shape[2]
        )
        return (
            int(np.clip(capacity, 2, MAX_MOSAICS_PER_SHEET))
            if self.is_lossless
            else MAX_MOSAICS_PER_SHEET
        )

    @property
    def suffix(self) -> str:
        return "png" if self.is_lossless else "jpg"


def compute_grid_side(patch_count: int) -> int:
    return math.ceil(math.sqrt(patch_count))


def make_grid(
    tiles: np.ndarray, columns: int, rows: int | None = None, gap: int = 0, fill: int = PADDING_GREY
) -> np.ndarray:
    """Arranges `tiles` [..., tile, row, column, channel] in a row-major grid."""
    *batch_shape, count, height, width, channels = tiles.shape
    rows = rows or math.ceil(count / columns)
    if gap or count < rows * columns:
        padding = [(0, 0)] * len(batch_shape) + [
            (0, rows * columns - count),
            (0, gap),
            (0, gap),
            (0, 0),
        ]
        tiles = np.pad(tiles, padding, constant_values=fill)
    height, width = height + gap, width + gap
    tiled = tiles.reshape(*batch_shape, rows, columns, height, width, channels).swapaxes(-4, -3)
    tiled = tiled.reshape(*batch_shape, rows * height, columns * width, channels)
    return tiled[..., : rows * height - gap, : columns * width - gap, :]


def render_mosaic_sheet(
    inputs: ImageCache, tiling: Tiling, images: np.ndarray, corners: np.ndarray
) -> np.ndarray:
    """One column of mosaics. Downscales each image once, which is faster than per patch."""
    size = np.rint(
        np.multiply(tiling.input_shape[:2], tiling.tile_size) / tiling.patch_size
    ).astype(int)
    rows, pixels = inputs.downscale(tuple(size.tolist())).locate(images)
    starts = np.rint(corners * size / tiling.input_shape[:2]).astype(int)
    fits = (corners >= 0) & (corners + tiling.patch_size <= tiling.input_shape[:2])
    starts = np.where(fits, np.minimum(starts, size - tiling.tile_size), starts)
    tiles = np.full((*images.shape, *tiling.tile_size, inputs.shape[2]), PADDING_GREY, np.uint8)
    is_inside = (images >= 0) & fits.all(-1)
    windows = sliding_window_view(pixels, tiles.shape[2:], (1, 2, 3))
    tiles[is_inside] = windows[rows[is_inside], *starts[is_inside].T, 0]
    for index in map(tuple, np.argwhere((images >= 0) & ~is_inside)):
        tiles[index] = crop_with_padding(pixels[rows[index]], starts[index], tiling.tile_size)
    side = compute_grid_side(images.shape[1])
    return np.concatenate(make_grid(tiles, side, side))


def render_large_mosaic(tiles: list[np.ndarray], side: int) -> Image.Image:
    return array_to_pil(
        make_grid(
            upscale_nearest(np.stack(tiles), EXPORT_TILE_SIDE), side, gap=EXPORT_GAP, fill=255
        )
    )


def plan_thumbnail_sheets(input_shape: tuple[int, ...], count: int) -> SpriteSheets:
    side, suffix = get_sheet_layout(input_shape)
    return SpriteSheets("images", suffix, count, side, side)


def plan_kernel_sheets(filter_count: int) -> SpriteSheets:
    return SpriteSheets("kernels", "png", filter_count, filter_count)


def render_kernels(kernel: np.ndarray) -> np.ndarray:
    """Stacks the filters vertically, each scaled by its maximum magnitude, with 0 as mid-grey."""
    filters = np.moveaxis(kernel, -1, 0)
    max_magnitude = np.abs(filters).max((1, 2, 3), keepdims=True)
    return np.concatenate(127.5 + 127.5 * filters / np.where(max_magnitude > 0, max_magnitude, 1))


def upscale_nearest(pixels: np.ndarray, min_side: int) -> np.ndarray:
    """Nearest-neighbour upscaling by an integer factor, until the longer side is >= `min_side`."""
    factor = math.ceil(min_side / max(pixels.shape[-3:-1]))
    return pixels.repeat(factor, -3).repeat(factor, -2)
