"""Naive top-k image search: store every activation, then sort."""

from collections.abc import Callable
from functools import cache

import keras
import numpy as np

PACKAGES = ("tensorflow", "keras")

load_cached_model = cache(keras.models.load_model)


def prepare_top_images(
    model_path: str, layers: list[str], inputs: np.ndarray, top_k: int, batch_size: int
) -> Callable[[], np.ndarray]:
    model = load_cached_model(model_path)
    extractor = keras.Model(model.input, [model.get_layer(name).output for name in layers])

    def run() -> np.ndarray:
        activations = extractor.predict(inputs, batch_size=batch_size, verbose=0)
        max_activations = np.hstack([values.max((1, 2)) for values in activations])
        return np.argsort(-max_activations, axis=0, kind="stable")[:top_k].T

    return run
