"""The fingerprint of a model built in code equals the one that users have stored."""

import keras
import numpy as np
import pytest
from helpers import read_study
from keras import layers

import convatlas


def shift(pixels):
    return pixels + 1


@pytest.mark.parametrize(
    ("width", "activation", "preprocess", "expected"),
    # Computed by the release a592cfa.
    [(3, "softmax", "none", "94e0e5aa5e78"), (1, "sigmoid", shift, "712c1df27e83")],
)
def test_fingerprint_matches_release(width, activation, preprocess, expected, tmp_path):
    model = keras.Sequential(
        [
            keras.Input((16, 16, 3)),
            layers.Conv2D(2, 3, activation="relu", name="conv"),
            layers.GlobalMaxPooling2D(name="pool"),
            layers.Dense(width, activation=activation, name="dense"),
        ],
        name="model",
    )
    # Zero kernels make the logits exact on any processor.
    model.set_weights([np.full_like(weight, weight.ndim == 1) for weight in model.get_weights()])
    pixels = np.arange(4 * 768, dtype=np.uint8).reshape(4, 16, 16, 3)
    convatlas.report(model, pixels, tmp_path / "atlas", preprocess=preprocess)
    assert read_study(tmp_path / "atlas")["fingerprint"] == expected
