"""Resizes images to a model's input shape, matching Keras, torchvision and timm numerically."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import Image

from ...settings import Interpolation, Resize

PILLOW_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear-antialias": Image.Resampling.BILINEAR,
    "bicubic-antialias": Image.Resampling.BICUBIC,
}
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class ResizeConfig:
    shape: tuple[int, ...]
    resize: Resize = "stretch"
    interpolation: Interpolation = "bilinear"
    crop_pct: float = 1
    # Decode JPEG as TensorFlow does: its fast, less accurate DCT can flip borderline predictions.
    use_tensorflow_jpeg: bool = False
    allow_jpeg_downscale: bool = False  # allow approximate, downscaled decoding of large JPEGs

    def resize_image(self, pixels: np.ndarray) -> np.ndarray:
        """Resize HWC `pixels` in [0, 255] to `shape`, without rounding the result."""
        if pixels.shape[2] > self.shape[2]:
            pixels = _to_grayscale(pixels)
        size = np.array(self.shape[:2])
        if self.resize == "crop":
            return self._center_crop(pixels, size)
        if self.resize == "pad":
            return self._letterbox(pixels, size)
        if self.crop_pct < 1:  # timm's squash mode
            return self._resize_then_crop(pixels, (size / self.crop_pct).astype(int))
        return self._interpolate(pixels, self.shape)

    def compute_input_box(self, image_size: tuple[int, ...]) -> np.ndarray:
        """The model input's box, [[top, left], [height, width]], in fractions of `image_size`."""
        scale = np.divide(self.shape[:2], image_size[:2])
        extent = {
            "stretch": np.full(2, self.crop_pct),
            "crop": scale / scale.max() * self.crop_pct,
            "pad": scale / scale.min(),
        }[self.resize]
        return np.stack([(1 - extent) / 2, extent])

    def contains_crop(self, other: ResizeConfig) -> bool:
        """Whether `other` yields a centre crop of this output, at under 1.25x its resolution."""
        scale = np.divide(self.shape[:2], other.shape[:2]) * other.crop_pct / self.crop_pct
        is_same_mode = (self.resize, self.shape[2]) == (other.resize, other.shape[2])
        is_same_aspect = self.resize == "stretch" or scale[0] == scale[1]
        return bool(
            is_same_mode and is_same_aspect and self.crop_pct >= other.crop_pct and min(scale) > 0.8
        )

    def _center_crop(self, pixels: np.ndarray, size: np.ndarray) -> np.ndarray:
        image_size = np.array(pixels.shape[:2])
        if self.interpolation.endswith("antialias"):  # as torchvision and timm: resize, then crop
            min_size = (size / self.crop_pct).astype(int)
            resized_size = np.maximum(min_size, image_size * min_size[::-1] // image_size[::-1])
            return self._resize_then_crop(pixels, resized_size)
        crop_size = np.minimum(image_size, image_size[::-1] * size // size[::-1]) * self.crop_pct
        height, width = np.maximum(crop_size, 1).astype(int)
        top, left = (image_size - (height, width)) // 2
        return self._interpolate(pixels[top : top + height, left : left + width], self.shape)

    def _resize_then_crop(self, pixels: np.ndarray, resized_size: np.ndarray) -> np.ndarray:
        (height, width), size = self.shape[:2], tuple(resized_size.tolist())
        top, left = round((size[0] - height) / 2), round((size[1] - width) / 2)
        return self._interpolate(pixels, size)[top : top + height, left : left + width]

    def _letterbox(self, pixels: np.ndarray, size: np.ndarray) -> np.ndarray:
        image_size = np.array(pixels.shape[:2], np.float32)  # TensorFlow rounds at this precision
        scaled_size = image_size / (image_size / size.astype(np.float32)).max()
        inner_size = np.maximum(scaled_size, 1).astype(int)
        offset = np.clip((size - scaled_size) // 2, 0, size - inner_size).astype(int)
        padding = [*zip(offset, size - inner_size - offset, strict=True), (0, 0)]
        return np.pad(self._interpolate(pixels, tuple(inner_size)), padding)

    def _interpolate(self, pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        height, width = size[:2]
        if pixels.shape[:2] == (height, width):
            return pixels
        if self.interpolation in PILLOW_FILTERS:
            resample = PILLOW_FILTERS[self.interpolation]
            return pil_to_array(array_to_pil(pixels).resize((width, height), resample))
        if self.interpolation == "area":
            transposed = _resize_rows_by_area(pixels, height).swapaxes(0, 1)
            return _resize_rows_by_area(transposed, width).swapaxes(0, 1)
        return _resize_bilinear(pixels, height, width)


def _to_grayscale(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pil_to_array(array_to_pil(pixels).convert("L"))
    return (pixels @ LUMA_WEIGHTS)[..., None]


@lru_cache(maxsize=1024)
def _compute_lerp_coefficients(
    length: int, new_length: int, channels: int
) -> tuple[np.ndarray, ...]:
    """Return (lower index, upper index, weight) for each output value along a flattened axis."""
    scale = np.float32(length / new_length)
    positions = (np.arange(new_length, dtype=np.float32) + 0.5) * scale - 0.5
    bounds = np.clip([np.floor(positions), np.ceil(positions)], 0, length - 1).astype(int)
    lower, upper = (bounds[..., None] * channels + np.arange(channels)).reshape(2, -1)
    return lower, upper, (positions % 1).repeat(channels)


def _resize_bilinear(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    top_rows, bottom_rows, y_weight = _compute_lerp_coefficients(pixels.shape[0], height, 1)
    left, right, x_weight = _compute_lerp_coefficients(pixels.shape[1], width, pixels.shape[2])

    def lerp_columns(rows: np.ndarray) -> np.ndarray:
        flat_rows = pixels[rows].reshape(height, -1)
        start = flat_rows.take(left, 1).astype(np.float32)
        return start + (flat_rows.take(right, 1) - start) * x_weight

    top = lerp_columns(top_rows)
    return (top + (lerp_columns(bottom_rows) - top) * y_weight[:, None]).reshape(height, width, -1)


def _resize_rows_by_area(pixels: np.ndarray, height: int) -> np.ndarray:
    """Area-average axis 0 to `height` rows, weighting partly covered rows by their overlap."""
    starts, remainders = np.divmod(np.arange(height + 1) * len(pixels), height)
    sums = np.add.reduceat(pixels, starts[:-1], dtype=np.float32)
    sums[starts[:-1] == starts[1:]] = 0
    partial = pixels[np.minimum(starts, len(pixels) - 1)] * (remainders / height)[:, None, None]
    return (sums + np.diff(partial, axis=0)) * (height / len(pixels))


def to_uint8(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.dtype == np.uint8 else (pixels + 0.5).clip(0, 255).astype(np.uint8)


def array_to_pil(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(to_uint8(pixels[..., 0] if pixels.shape[-1] == 1 else pixels))


def pil_to_array(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))
