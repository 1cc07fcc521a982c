"""The default recipe: Muon (Jordan et al. 2024) for conv kernels, Nesterov SGD for the rest."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ...hardware import has_bfloat16
from .architecture import build_six_layer_network

HYPERPARAMETERS: dict[str, Any] = {
    "batch": 128,
    "muon_rate": 0.06,
    "muon_momentum": 0.8,
    "sgd_rate": 0.1,
    "dense_rate": 0.01,
    "sgd_momentum": 0.9,
    "warm_up": 0.05,
    "label_smoothing": 0.1,
    "shift": 2,
    "cutout": 12,
}
# A shorter run does not overfit, so Cutout only slows convergence.
MIN_CUTOUT_EPOCHS = 25


class FastTrainer:
    default_epochs = 10

    def __init__(
        self, input_shape: tuple[int, ...], class_count: int, image_count: int, epochs: int
    ) -> None:
        on_cpu = not tf.config.list_physical_devices("GPU")
        precision = "mixed_bfloat16" if has_bfloat16() and on_cpu else "float32"
        self.settings = HYPERPARAMETERS | {"precision": precision}
        if epochs < MIN_CUTOUT_EPOCHS:
            self.settings["cutout"] = 0
        self.network = build_six_layer_network(input_shape, class_count, dtype=precision)
        self._class_count = class_count
        self._total_steps = epochs * max(1, image_count // HYPERPARAMETERS["batch"])
        self._step = tf.Variable(0.0)
        self._weights = [weight.value for weight in self.network.trainable_variables]
        self._velocities = [tf.Variable(tf.zeros_like(weight)) for weight in self._weights]
        self._compiled_train_step = tf.function(self._train_step)

    @property
    def state(self) -> list[Any]:
        return [*self.network.variables, *self._velocities, self._step]

    def run_epoch(
        self, epoch: int, batches: Iterator[tuple[np.ndarray, np.ndarray]]
    ) -> tuple[float, float]:
        loss, accuracy = np.mean([self._compiled_train_step(*batch) for batch in batches], axis=0)
        return float(loss), float(accuracy)

    def _compute_logits(self, images: tf.Tensor) -> tf.Tensor:
        """Run the forward pass with TensorFlow's fused batch norm, which Keras 3 does not use."""
        x = tf.cast(images, tf.float32)
        for layer in self.network.layers[1:-1]:
            if not isinstance(layer, keras.layers.BatchNormalization):
                x = layer(x)
                continue
            x, mean, variance = tf.compat.v1.nn.fused_batch_norm(
                x, layer.gamma.value, layer.beta.value, epsilon=layer.epsilon
            )
            for moving, batch_value in (
                (layer.moving_mean, mean),
                (layer.moving_variance, variance),
            ):
                moving.assign(moving * layer.momentum + batch_value * (1 - layer.momentum))
        return x

    def _train_step(self, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        targets = tf.one_hot(labels, self._class_count)
        smoothing = HYPERPARAMETERS["label_smoothing"]
        with tf.GradientTape() as tape:
            logits = self._compute_logits(images)
            loss = tf.reduce_mean(
                tf.nn.softmax_cross_entropy_with_logits(
                    targets * (1 - smoothing) + smoothing / self._class_count, logits
                )
            )
        gradients = tape.gradient(loss, self._weights)
        progress = (self._step.assign_add(1) - 0.5) / self._total_steps
        warm_up = HYPERPARAMETERS["warm_up"]
        lr_scale = tf.minimum(progress / warm_up, (1 - progress) / (1 - warm_up))
        for weight, velocity, gradient in zip(
            self._weights, self._velocities, gradients, strict=True
        ):
            is_kernel = weight.shape.rank == 4
            momentum = HYPERPARAMETERS["muon_momentum" if is_kernel else "sgd_momentum"]
            direction = gradient + momentum * velocity.assign(momentum * velocity + gradient)
            if is_kernel:
                lr = HYPERPARAMETERS["muon_rate"]
                updated = weight - lr_scale * lr * _orthogonalize(direction)
                weight.assign(updated * weight.shape[-1] ** 0.5 / tf.norm(updated))
            else:
                lr = HYPERPARAMETERS["dense_rate" if weight.shape.rank == 2 else "sgd_rate"]
                weight.assign_sub(lr_scale * lr * direction)
        is_correct = tf.argmax(logits, 1) == tf.argmax(targets, 1)
        return tf.stack([loss, tf.reduce_mean(tf.cast(is_correct, tf.float32))])


def _orthogonalize(update: tf.Tensor) -> tf.Tensor:
    """Move the update's singular values towards 1 with three Newton-Schulz iterations."""
    matrix = tf.reshape(update, (-1, update.shape[-1]))
    matrix /= tf.norm(matrix) + 1e-7
    for _ in range(3):
        gram = tf.matmul(matrix, matrix, transpose_a=True)
        matrix = 3.4445 * matrix + matrix @ (-4.775 * gram + 2.0315 * gram @ gram)
    return tf.reshape(matrix, update.shape)
