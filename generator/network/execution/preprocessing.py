"""Preprocessing in TensorFlow operations, so that it is differentiable in the pixels."""

from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

from ...inputs.preprocessing import PREPROCESS_PRESETS, Preprocessing, PreprocessPreset


def _apply_preset(preset: PreprocessPreset, pixels: tf.Tensor) -> tf.Tensor:
    def broadcast_to_row(channel_values: tuple[float, ...]) -> np.ndarray:
        """TensorFlow broadcasts a [width, channel] array 3x faster than a [channel] vector."""
        return np.broadcast_to(np.array(channel_values, np.float32), tuple(pixels.shape[-2:]))

    pixels = tf.reverse(pixels, [-1]) if preset.reverse_channels else pixels
    pixels = pixels - broadcast_to_row(preset.mean) if any(preset.mean) else pixels
    return pixels / broadcast_to_row(preset.divisor) if preset.divisor != (1,) else pixels


class Preprocessor:
    """Converts RGB pixels to the model's input tensor."""

    def __init__(self, preprocessing: Preprocessing, shape: tuple[int, ...]) -> None:
        self.preprocessing = preprocessing
        self._transform = (
            _make_tensor_function(preprocessing, shape)
            if preprocessing.function
            else partial(_apply_preset, PREPROCESS_PRESETS[preprocessing.name])
        )

    @property
    def has_gradient(self) -> bool:
        return self._transform is not None

    def __call__(self, pixels: tf.Tensor) -> tf.Tensor:
        pixels = tf.cast(pixels, tf.float32)
        if self.preprocessing.channels == "bgr":
            pixels = tf.reverse(pixels, [-1])
        if self._transform:
            return self._transform(pixels)
        output = tf.numpy_function(self.preprocessing.apply_function, [pixels], tf.float32)
        return tf.ensure_shape(output, pixels.shape)


def _make_tensor_function(
    preprocessing: Preprocessing, shape: tuple[int, ...]
) -> Callable[[tf.Tensor], tf.Tensor] | None:
    """Wrap the custom function if it is differentiable and matches its NumPy result; else None."""

    def transform(pixels: tf.Tensor) -> tf.Tensor:
        assert preprocessing.function
        return tf.reshape(tf.cast(preprocessing.function(pixels), tf.float32), (-1, *shape))

    @tf.function(input_signature=[tf.TensorSpec((None, *shape))], autograph=False)
    def run_with_gradient(pixels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return (output := transform(pixels)), tf.gradients(output, pixels)[0]

    probe = np.random.default_rng(0).uniform(0, 255, (2, *shape)).astype(np.float32)
    try:
        output, gradient = run_with_gradient(probe)
    except Exception:  # NumPy-only code may raise anything on tensors
        return None
    matches_numpy = np.allclose(output, preprocessing.apply_function(probe), 1e-4, 1e-5)
    return transform if matches_numpy and gradient is not None else None
