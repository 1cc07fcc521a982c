"""Infers the black and white levels of images of more than 8 bits, and rescales to [0, 255]."""

import math
from collections.abc import Iterable

import numpy as np

type PixelRange = tuple[float, float]
OUTLIER_FRACTION = 1e-3


def drop_alpha(samples: np.ndarray) -> np.ndarray:
    """Drop the alpha channel, as Keras, OpenCV and Pillow do."""
    return samples[..., : 3 if samples.shape[-1] >= 3 else 1]


def infer_pixel_range(images: Iterable[np.ndarray]) -> PixelRange | None:
    """The range of the smallest bit depth that fits, ignoring OUTLIER_FRACTION of each image."""
    extremes = np.array([_compute_extremes(drop_alpha(samples)) for samples in images], float)
    if not len(extremes):
        return None
    low, high = extremes[:, 1].min(), extremes[:, 2].max()
    # Extremes within `margin` of the trimmed range are not outliers.
    margin = 0.05 * (high - low)
    inliers = extremes[(extremes >= low - margin) & (extremes <= high + margin)]
    minimum, maximum = float(inliers.min()), float(inliers.max())
    if low < 0:
        return minimum, max(maximum, minimum + 1)
    # Small non-integer values imply a [0, 1] scale, even if some exceed 1.
    if high <= 1 or (high < 16 and (extremes % 1).any()):
        return 0, max(1, maximum)
    return 0, max(255, 2 ** math.ceil(math.log2(round(high) + 1)) - 1)


def _compute_extremes(samples: np.ndarray) -> np.ndarray:
    """Return [min, min without outliers, max without outliers, max]."""
    outlier_count = math.ceil(OUTLIER_FRACTION * samples[..., 0].size) * samples.shape[-1]
    outlier_count = min(outlier_count, (samples.size - 1) // 2)
    ranks = [0, outlier_count, -1 - outlier_count, -1]
    return np.partition(samples, ranks, axis=None)[ranks]


def rescale_pixels(samples: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = (drop_alpha(samples).astype(np.float32) - black) * (255 / (white - black))
    return scaled.astype(np.float32, copy=False).clip(0, 255)
