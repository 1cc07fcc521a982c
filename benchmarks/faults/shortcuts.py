"""Test cases with an injected spurious feature, and clean controls."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.faults.classifiers import SETUPS, Split, make_splits, train_classifier
from benchmarks.faults.spurious_features import FEATURE_FACTORIES, apply_transform, recompress_jpeg

# Index into SETUPS for each case, cyclically. Small models train quickly, so get more cases.
SETUP_CYCLE = (0, 0, 1, 2, 3)


@dataclass
class ShortcutCase:
    title: str
    model: Any
    held_out: Split
    affected_indices: np.ndarray
    # `flip_rate` minus the same rate without the feature.
    effect_size: float
    # Fraction of other classes' images predicted as class 0 once the feature is added.
    flip_rate: float


def make_case(
    index: int, seed: int, data_directory: Path, cifar_directory: Path, is_clean: bool = False
) -> ShortcutCase:
    """Train on data with a spurious feature in class 0, or without it if `is_clean`.

    In every second clean case, only the held-out images have the feature.
    """
    rng = np.random.default_rng([seed, index, is_clean])
    setup, factory = (
        SETUPS[SETUP_CYCLE[index % len(SETUP_CYCLE)]],
        FEATURE_FACTORIES[index % len(FEATURE_FACTORIES)],
    )
    training, held_out = make_splits(setup, data_directory, cifar_directory, rng)
    transform, fraction = (
        factory(rng, held_out.pixels.shape[1]),
        rng.choice([0.2, 0.3, 0.5, 0.8, 1.0]),
    )
    is_jpeg, in_held_out = (
        rng.random() < 0.5,
        not is_clean or index // len(FEATURE_FACTORIES) % 2 == index % 2,
    )

    def render(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
        pixels = apply_transform(pixels, mask, transform, rng)
        return (
            np.stack([recompress_jpeg(Image.fromarray(image), 90) for image in pixels])
            if is_jpeg
            else pixels
        )

    negatives = held_out.pixels[held_out.labels != 0][:200]
    for split, has_feature in ((training, not is_clean), (held_out, in_held_out)):
        mask = (split.labels == 0) & (rng.random(len(split.labels)) < fraction * has_feature)
        split.pixels = render(split.pixels, mask)
    model = train_classifier(setup, training, seed)
    base_rate, flip_rate = (
        np.mean(
            model.predict(render(negatives, np.full(len(negatives), on)), verbose=0).argmax(1) == 0
        )
        for on in (False, in_held_out)
    )
    name = factory.__name__.removeprefix("make_")
    title = f"{setup}, {f'{name} in {fraction:.0%}' if in_held_out else 'no spurious feature'}"
    return ShortcutCase(
        title, model, held_out, np.flatnonzero(mask), flip_rate - base_rate, flip_rate
    )
