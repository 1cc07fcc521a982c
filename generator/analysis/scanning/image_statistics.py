"""Image statistics and perceptual hashes. `pixels` is [image, row, column, channel]."""

from functools import cache

import numpy as np

# Each statistic's adjectives for a low and a high value.
IMAGE_STATISTICS = {
    "brightness": ("darker", "brighter"),
    "contrast": ("lower in contrast", "higher in contrast"),
    "sharpness": ("more blurred", "sharper"),
    "red": ("greener", "redder"),
    "yellow": ("bluer", "more yellow"),
    "saturation": ("greyer", "more colourful"),
    "flatness": ("busier", "flatter"),
}
HASH_FREQUENCIES = 10
HASH_LENGTH = HASH_FREQUENCIES**2 - 1


def to_grayscale(pixels: np.ndarray) -> np.ndarray:
    return pixels @ np.full(pixels.shape[-1], 1 / pixels.shape[-1], np.float32)


def average_pool(pixels: np.ndarray, stride: int) -> np.ndarray:
    """Mean of each `stride` × `stride` block; partial blocks are dropped."""
    count, height, width, channels = pixels.shape
    rows, columns = height // stride, width // stride
    blocks = pixels[:, : rows * stride, : columns * stride].reshape(
        count, rows, stride, columns, stride, channels
    )
    return np.einsum("irscxk->irck", blocks.sum(2, np.float32, keepdims=True)) / stride**2


def _compute_mean_square(values: np.ndarray) -> np.ndarray:
    rows = values.reshape(len(values), -1)
    return np.einsum("ip,ip->i", rows, rows) / max(rows.shape[1], 1)


def compute_sharpness(gray: np.ndarray) -> np.ndarray:
    """[image]: log-ratio of the energy of the second derivatives to that of the first."""
    gradients = [np.diff(gray, axis=axis) for axis in (1, 2)]
    curvatures = [np.diff(gradient, axis=axis) for axis, gradient in enumerate(gradients, 1)]
    second_order, first_order = (
        _compute_mean_square(vertical) + _compute_mean_square(horizontal)
        for vertical, horizontal in (curvatures, gradients)
    )
    return np.log((second_order + 0.1) / (first_order + 1))


def compute_image_statistics(pixels: np.ndarray, gray: np.ndarray) -> np.ndarray:
    """[image, statistic], in the order of `IMAGE_STATISTICS`."""
    stride = max(1, min(gray.shape[1:]) // 16)
    sample = pixels[:, ::stride, ::stride].reshape(len(pixels), -1, pixels.shape[3])
    red, green, blue = np.moveaxis(np.broadcast_to(sample, (*sample.shape[:2], 3)), 2, 0)
    luminance, redness, yellowness = (red + green + blue) / 3, red - green, (red + green) / 2 - blue
    columns = [
        luminance.mean(1),
        luminance.std(1),
        compute_sharpness(gray),
        np.median(redness, 1),
        np.median(yellowness, 1),
        np.sqrt(_compute_mean_square(redness) + _compute_mean_square(yellowness)),
        (np.abs(np.diff(gray[:, ::stride], axis=2, append=-9)) < 0.5).mean((1, 2)),
    ]
    return np.stack(columns, 1)


def compute_perceptual_hashes(gray: np.ndarray) -> np.ndarray:
    """Low-frequency DCT coefficients, which are robust to resizing, compression and brightening."""
    rows, columns = map(_get_dct_basis, gray.shape[1:])
    frequency = np.hypot(*np.indices((HASH_FREQUENCIES, HASH_FREQUENCIES), np.float32))
    # Weighted by frequency, or the lowest would dominate and any two horizons would match.
    return (rows @ gray @ columns.T * frequency).reshape(len(gray), -1)[:, 1:]


@cache
def _get_dct_basis(length: int) -> np.ndarray:
    """[frequency, position]: a truncated DCT-II, several times faster than a full transform."""
    from scipy.fft import dct  # slow to import, and a cached build does not need it

    basis = dct(np.eye(length), axis=0)[:HASH_FREQUENCIES] / (2 * length)
    return np.pad(basis, [(0, HASH_FREQUENCIES - len(basis)), (0, 0)]).astype(np.float32)
