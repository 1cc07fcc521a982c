"""Receptive field arithmetic. Every quantity is a (row, column) pair."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# A patch's side is at most max(MIN_PATCH_LIMIT, image side // 2).
MIN_PATCH_LIMIT = 32


def to_pair(value: ArrayLike) -> np.ndarray:
    return np.broadcast_to(np.asarray(value, float), 2).copy()


@dataclass(frozen=True, eq=False)
class ReceptiveField:
    """Position `p` covers `size` input pixels from `offset + p * stride`.

    Values can be fractional after a resize.
    """

    size: np.ndarray
    stride: np.ndarray
    offset: np.ndarray

    @classmethod
    def create(
        cls, size: ArrayLike = 1, stride: ArrayLike = 1, offset: ArrayLike = 0
    ) -> ReceptiveField:
        return cls(to_pair(size), to_pair(stride), to_pair(offset))

    @classmethod
    def from_kernel(
        cls,
        kernel: ArrayLike,
        stride: ArrayLike,
        dilation: ArrayLike,
        same: bool,
        in_size: ArrayLike,
    ) -> ReceptiveField:
        """The window of a convolution or pooling. `same` padding puts the smaller half first."""
        size, strides = (to_pair(kernel) - 1) * to_pair(dilation) + 1, to_pair(stride)
        padding = np.maximum(
            (np.ceil(to_pair(in_size) / strides) - 1) * strides + size - to_pair(in_size), 0
        )
        return cls.create(size, strides, -(padding // 2) if same else 0)

    @classmethod
    def create_centered(cls, size: ArrayLike, stride: ArrayLike) -> ReceptiveField:
        """Windows centred on an even tiling of the input, as after a resize."""
        return cls.create(size, stride, (to_pair(stride) - to_pair(size)) / 2)

    @classmethod
    def union(cls, fields: Sequence[ReceptiveField]) -> ReceptiveField:
        start = np.min([field.offset for field in fields], axis=0)
        end = np.max([field.offset + field.size for field in fields], axis=0)
        return cls(end - start, fields[0].stride, start)

    def compose(self, window: ReceptiveField) -> ReceptiveField:
        """Return the receptive field of a layer that applies `window` to this layer's output."""
        return ReceptiveField(
            self.size + (window.size - 1) * self.stride,
            self.stride * window.stride,
            self.offset + window.offset * self.stride,
        )

    def get_center(self, position: ArrayLike) -> np.ndarray:
        return self.offset + np.asarray(position) * self.stride + self.size / 2

    def crop_center(self, max_size: ArrayLike) -> ReceptiveField:
        """Return the central region of the receptive field, at most `max_size` a side."""
        size = np.minimum(self.size, max_size)
        return ReceptiveField(size, self.stride, self.offset + (self.size - size) / 2)

    def get_patch_size(self, image_shape: Sequence[int]) -> np.ndarray:
        """Return the receptive field's size, capped so that a patch is not most of the image."""
        limit = np.minimum(
            image_shape[:2], np.maximum(MIN_PATCH_LIMIT, np.array(image_shape[:2]) // 2)
        )
        return np.minimum(np.ceil(self.size), limit).astype(int)

    def get_patch_corner(self, position: ArrayLike, image_shape: Sequence[int]) -> np.ndarray:
        """Return the top left pixel. A full field may overlap padding; a cropped one may not."""
        size = self.get_patch_size(image_shape)
        corner = np.floor(self.get_center(position) - size / 2).astype(int)
        return np.where(size < self.size, corner.clip(0, image_shape[:2] - size), corner)

    def get_extent(self, grid: Sequence[int], image_shape: Sequence[int]) -> np.ndarray:
        """Return a feature map's [[top, left], [height, width]] as fractions of `image_shape`."""
        return (
            np.stack([self.get_center(0) - self.stride / 2, self.stride * grid[:2]])
            / image_shape[:2]
        )

    def to_lists(self) -> list[list[float]]:
        pairs = (self.size, self.stride, self.offset)
        return [[int(v) if v.is_integer() else v for v in pair.tolist()] for pair in pairs]
