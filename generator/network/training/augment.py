"""Data augmentation for a batch of training images."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def augment_batch(
    images: np.ndarray,
    flip_mask: np.ndarray,
    max_shift: int,
    cutout_size: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Apply horizontal flips, random translation and Cutout (DeVries and Taylor 2017)."""
    count, height, width, _ = images.shape
    images = np.where(flip_mask[:, None, None, None], images[:, :, ::-1], images)
    padded = np.pad(
        images, ((0, 0), (max_shift, max_shift), (max_shift, max_shift), (0, 0)), mode="reflect"
    )
    top, left = rng.integers(0, 2 * max_shift + 1, (2, count))
    windows = sliding_window_view(padded, (height, width), axis=(1, 2))
    images = np.ascontiguousarray(windows[np.arange(count), top, left].transpose(0, 2, 3, 1))
    if cutout_size:
        rows = np.abs(np.arange(height) - rng.uniform(0, height, (count, 1))) < cutout_size / 2
        columns = np.abs(np.arange(width) - rng.uniform(0, width, (count, 1))) < cutout_size / 2
        images[rows[:, :, None] & columns[:, None, :]] = 120
    return images
