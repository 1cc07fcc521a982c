"""A reconstruction of the original article's recipe, whose hyperparameters are unpublished."""

import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from .architecture import build_six_layer_network

HYPERPARAMETERS: dict[str, Any] = {
    "batch": 64,
    "rmsprop_rates": [0.001, 0.0005, 0.0003],
    "rate_steps_at": [0.6, 0.8],
    "weight_decay": 1e-4,
    "dropout": [0.2, 0.3, 0.4],
    "shift": 3,
    "cutout": 0,
}


class ClassicTrainer:
    default_epochs = 128

    def __init__(
        self, input_shape: tuple[int, ...], class_count: int, image_count: int, epochs: int
    ) -> None:
        self.settings = HYPERPARAMETERS
        self._epochs = epochs
        self.network = build_six_layer_network(
            input_shape,
            class_count,
            dropout=HYPERPARAMETERS["dropout"],
            weight_decay=HYPERPARAMETERS["weight_decay"],
        )
        optimizer = keras.optimizers.RMSprop()
        optimizer.build(self.network.trainable_variables)
        self.network.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

    @property
    def state(self) -> list[Any]:
        return [*self.network.variables, *self.network.optimizer.variables]

    def run_epoch(
        self, epoch: int, batches: Iterator[tuple[np.ndarray, np.ndarray]]
    ) -> tuple[float, float]:
        stage = sum(
            epoch / self._epochs >= milestone for milestone in HYPERPARAMETERS["rate_steps_at"]
        )
        self.network.optimizer.learning_rate.assign(HYPERPARAMETERS["rmsprop_rates"][stage])
        with warnings.catch_warnings():
            # Keras warns when the generator is exhausted, which here marks the end of an epoch.
            warnings.filterwarnings("ignore", "Your input ran out of data")
            history = self.network.fit(batches, shuffle=False, verbose=0).history
        return history["loss"][0], history["accuracy"][0]
