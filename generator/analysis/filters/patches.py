"""Top-activating patches, and their extraction from the input images."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ...structure.layers import Layer
from ...structure.receptive_field import ReceptiveField
from ..scanning.image_cache import ImageCache

PADDING_GREY = 128
ACTIVATION_MASK_SIZE = 5  # side, in positions, of the activation mask around a patch's centre


def compute_mask_stride(layer: Layer, input_shape: tuple[int, ...]) -> int:
    """Return the mask's stride in positions, or 0 if a patch covers the whole receptive field."""
    patch_size = layer.receptive_field.get_patch_size(input_shape)
    stride = round((patch_size / layer.receptive_field.stride).max() / (ACTIVATION_MASK_SIZE - 1))
    return max(stride, 1) if (patch_size < layer.receptive_field.size).any() else 0


@dataclass(frozen=True)
class Patches:
    """Arrays indexed by [filter, rank]. An empty rank has image index -1."""

    image: np.ndarray
    value: np.ndarray
    cell: np.ndarray  # [filter, rank, (row, column)]
    activation_mask: np.ndarray

    @classmethod
    def from_columns(cls, layer: Layer, span: slice, *columns: np.ndarray) -> Patches:
        """Slice `span` from all layers' `columns`, whose positions are 1-based and row-major."""
        image, value, cell, activation_mask = (column[span] for column in columns)
        positions = np.divmod(np.maximum(cell.astype(int) - 1, 0), layer.grid[1])
        return cls(image, value, np.stack(positions, -1), activation_mask)

    @property
    def counts(self) -> np.ndarray:
        return (self.image >= 0).sum(1)

    def take(self, ranks: np.ndarray) -> Patches:
        """Gather `ranks` ([filter, rank]) for each filter; -1 gives an empty rank."""
        indices = np.arange(len(self.image))[:, None], ranks
        image = np.where(ranks >= 0, self.image[indices], -1)
        return Patches(
            image, self.value[indices], self.cell[indices], self.activation_mask[indices]
        )


def iter_patches(
    inputs: ImageCache, field: ReceptiveField, images: np.ndarray, positions: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield a full-size patch for each non-negative index in `images`."""
    present, size = images >= 0, field.get_patch_size(inputs.shape)
    rows, pixels = inputs.locate(images[present])
    corners = field.get_patch_corner(positions[present], inputs.shape)
    for row, corner in zip(rows, corners, strict=True):
        yield crop_with_padding(pixels[row], corner, size)


def extract_subsampled_patches(
    inputs: ImageCache, field: ReceptiveField, patches: Patches, max_size: int
) -> np.ndarray:
    """Extract all `patches` at once, subsampled to at most `max_size` pixels per side."""
    corners, (height, width, _) = field.get_patch_corner(patches.cell, inputs.shape), inputs.shape
    y, x = (
        corners[..., axis, None] + np.linspace(0, side - 1, min(side, max_size)).round().astype(int)
        for axis, side in enumerate(field.get_patch_size(inputs.shape))
    )
    rows, pixels = inputs.locate(patches.image)
    y, x, rows = y[..., None], x[..., None, :], rows[..., None, None]
    crops = pixels[rows, y.clip(0, height - 1), x.clip(0, width - 1)]
    crops[(y < 0) | (y >= height) | (x < 0) | (x >= width)] = PADDING_GREY
    crops[patches.image < 0] = PADDING_GREY
    return crops


def crop_with_padding(
    pixels: np.ndarray, corner: np.ndarray, size: np.ndarray, padding: ArrayLike = PADDING_GREY
) -> np.ndarray:
    (top, left), (height, width) = corner.tolist(), size.tolist()
    crop = np.full((height, width, pixels.shape[2]), padding, pixels.dtype)
    visible = pixels[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    crop[max(-top, 0) :, max(-left, 0) :][: visible.shape[0], : visible.shape[1]] = visible
    return crop
