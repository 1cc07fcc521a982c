"""Checks that convatlas and a reference implementation compute the same result."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from convatlas.analysis.heatmaps.resampling import FULL_EXTENT, resize_map

# Below 1 because libraries round differently, which can reorder near ties.
MIN_AGREEMENT = 0.99


@dataclass(frozen=True)
class Agreement:
    text: str
    passed: bool = True

    def __str__(self) -> str:
        return self.text if self.passed else f"**DISAGREES**: {self.text}"


def merge_agreements(*parts: Agreement) -> Agreement:
    return Agreement(", ".join(part.text for part in parts), all(part.passed for part in parts))


def check_equal(label: str, actual: np.ndarray, expected: np.ndarray) -> Agreement:
    fraction = float(np.mean(actual == expected))
    return Agreement(f"{fraction:.2%} same {label}", fraction >= MIN_AGREEMENT)


def check_correlation(
    label: str,
    actual: np.ndarray,
    expected: np.ndarray,
    resample: Image.Resampling = Image.Resampling.BILINEAR,
    same_formula: bool = True,
) -> Agreement:
    """Check the minimum Pearson r over map pairs, resizing `actual` with the peer's `resample`."""
    correlations = [
        np.corrcoef(
            resize_map(heatmap, FULL_EXTENT, reference.shape, resample).ravel(), reference.ravel()
        )[0, 1]
        for heatmap, reference in zip(actual, expected, strict=True)
    ]
    min_correlation = float(np.min(correlations))
    text = f"{label} r = {min_correlation:.4f}".strip()
    if not same_formula:
        return Agreement(f"{text} (different formula)")
    return Agreement(text, min_correlation >= MIN_AGREEMENT)
