"""Selects the images on which the backend is validated against the user's own model."""

from collections import Counter

import numpy as np

from ...settings import Precision
from ..filters.patches import Patches
from ..network import Network

FIRST_IMAGE_COUNT = 4
MAX_ACTIVATION_IMAGE_COUNT = 4
SAFETY_FACTOR = 3  # times the first batch's largest logit error
MIN_MARGIN = 0.125


class BatchValidator:
    """Validates the first batch. In bfloat16, that batch also bounds the error of a logit."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._margin: float | None = None

    def find_close_calls(
        self, pixels: np.ndarray, logits: np.ndarray, precision: Precision
    ) -> np.ndarray:
        """[image]: whether the prediction could differ in float32."""
        is_exact = precision == "float32"
        if self._margin is None:
            exact = logits if is_exact else self._network.compute_logits(pixels)
            self._network.validate(pixels[:FIRST_IMAGE_COUNT], exact[:FIRST_IMAGE_COUNT])
            self._margin = max(MIN_MARGIN, SAFETY_FACTOR * float(np.abs(exact - logits).max()))
        if is_exact:
            return np.zeros(len(logits), bool)
        return self._network.task.compute_margins(logits) <= self._margin


def select_extreme_images(
    indices: np.ndarray, scores: np.ndarray, top_patches: list[Patches]
) -> list[int]:
    """The images with the lowest and highest of `scores`, and with most layers' max activation.

    `scores` is by image, `indices` are the readable images, and `top_patches` is by layer.
    """
    by_score = indices[np.argsort(scores[indices], kind="stable")[[0, -1]]].tolist()
    layer_counts = Counter(
        int(top.image[:, 0][np.where(top.counts, top.value[:, 0], -np.inf).argmax()])
        for top in top_patches
        if top.counts.any()
    )
    by_activation = [index for index, _ in layer_counts.most_common(MAX_ACTIVATION_IMAGE_COUNT)]
    return sorted({*by_score, *by_activation})
