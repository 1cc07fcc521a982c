"""An image set backed by an in-memory array."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...errors import AtlasError, format_option
from ...files import compute_digest
from .bit_depth import PixelRange, drop_alpha, infer_pixel_range, rescale_pixels
from .decoding import DecodedImage
from .image_set import Batch, ImageSet
from .resizing import ResizeConfig, to_uint8


class ArrayImages(ImageSet):
    def __init__(self, images: np.ndarray, labels: np.ndarray | None, title: str) -> None:
        self._raw, self.title = to_channels_last(images, title), title
        self.names = [f"#{index}" for index in range(len(self._raw))]
        self.labels = None if labels is None else np.asarray(labels)

    @cached_property
    def content_digest(self) -> str:
        return compute_digest(self.array)

    @cached_property
    def digests(self) -> list[str]:
        return list(map(compute_digest, self.array))

    @cached_property
    def pixel_range(self) -> PixelRange | None:
        if self._raw.dtype == np.uint8:
            return None
        minimum, maximum = self._raw.min(), self._raw.max()
        if minimum < 0:
            raise AtlasError(
                f"{self.title} has pixel range [{minimum:g}, {maximum:g}], so it is already "
                "preprocessed. Pass raw pixels in [0, 255] or [0, 1], and set the normalisation "
                f"with {format_option('preprocess')}."
            )
        return infer_pixel_range(self._raw)

    @cached_property
    def array(self) -> np.ndarray:
        """Pixels in [0, 255]: uint8 if that is lossless, else float32."""
        if self._raw.dtype == np.uint8 or not self.pixel_range:
            return drop_alpha(self._raw)
        quantized = np.empty(drop_alpha(self._raw).shape, np.uint8)
        for index, image in enumerate(self._raw):
            rescaled = rescale_pixels(image, *self.pixel_range)
            quantized[index] = to_uint8(rescaled)
            if np.abs(quantized[index] - rescaled).max() > 0.01:
                return rescale_pixels(self._raw, *self.pixel_range)
        return quantized

    def decode(
        self, index: int, config: ResizeConfig | None = None, min_side: int = 0
    ) -> DecodedImage:
        return DecodedImage(self.array[index])

    def read_batch(self, indices: Sequence[int], config: ResizeConfig) -> Batch:
        """Skip resizing if the images already have `config.shape`."""
        if self.array.shape[1:] != config.shape:
            return super().read_batch(indices, config)
        selected = np.asarray(indices, int)
        sizes = np.tile(config.shape[:2], (len(selected), 1))
        return Batch(selected, self.array[selected].astype(np.float32), sizes)


def to_channels_last(images: np.ndarray, title: str) -> np.ndarray:
    """Validate `images` and convert NHWC, NCHW, NHW or HWC to NHWC."""
    try:
        images = np.asarray(images)
    except ValueError as error:
        raise AtlasError(f"The images in {title} must all have the same shape.") from error
    if images.ndim == 3:
        # A last axis of 1, 3 or 4 is the channels of one image, not the width of greyscale images.
        images = images[None] if images.shape[-1] in (1, 3, 4) else images[..., None]
    if images.ndim == 4 and images.shape[-1] > 4 and images.shape[1] in (1, 3):
        images = np.moveaxis(images, 1, -1)
    if (
        images.ndim != 4
        or images.shape[-1] > 4
        or not images.size
        or images.dtype.kind not in "buif"
    ):
        raise AtlasError(
            f"{title} has dtype {images.dtype} and shape {images.shape}; "
            "expected a non-empty numeric array of shape (count, height, width, channels)."
        )
    if images.dtype.kind == "f" and not np.isfinite([images.min(), images.max()]).all():
        raise AtlasError(f"{title} contains NaN or infinite pixel values.")
    return images
