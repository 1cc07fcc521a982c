"""Logit recovery for each head type, and detection of input scaling inside a model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from model_reference import load_classifier, make_noise
from scipy.special import expit, softmax

from convatlas.analysis.heatmaps.gradients import Gradients
from convatlas.errors import AtlasError
from convatlas.network.loading.backend_factory import create_backend
from convatlas.structure.layer_selection import select_heatmap_layer

SHAPE = (12, 12, 3)
PIXELS = make_noise(SHAPE, 3)


class Classifier(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3, "softmax")

    def call(self, x):
        return self.dense(x)


def build_models(before=(), after=()):
    keras.utils.set_random_seed(0)
    x = pixels = keras.Input(SHAPE)
    for layer in [*before, layers.Conv2D(4, 3, activation="relu"), layers.GlobalAveragePooling2D()]:
        x = layer(x)
    features = x
    for layer in after:
        x = layer(x)
    return keras.Model(pixels, x), keras.Model(pixels, features)


def make_dense(units=3, activation=None):
    return layers.Dense(units, activation)


HEADS = {
    "softmax": ("softmax", lambda: [make_dense(3, "softmax")]),
    "TensorFlow's softmax": ("softmax", lambda: [make_dense(3, tf.nn.softmax)]),
    "layer as activation": ("softmax", lambda: [make_dense(3, layers.Softmax())]),
    "Softmax layer": ("softmax", lambda: [make_dense(), layers.Softmax()]),
    "Activation layer": ("softmax", lambda: [make_dense(), layers.Activation("softmax")]),
    "operation": ("softmax", lambda: [make_dense(), ops.softmax]),
    "Lambda": ("softmax", lambda: [make_dense(), layers.Lambda(lambda x: tf.nn.softmax(x))]),
    "custom layer": ("softmax", lambda: [Classifier()]),
    "log-softmax": ("softmax", lambda: [make_dense(3, "log_softmax")]),
    "then a cast": ("softmax", lambda: [make_dense(3, "softmax"), layers.Activation("linear")]),
    "convolution": (
        "softmax",
        lambda: [
            layers.Reshape((1, 1, 4)),
            layers.Conv2D(3, 1, activation="softmax"),
            layers.Flatten(),
        ],
    ),
    "logits": ("softmax", lambda: [make_dense()]),
    "sigmoid": ("sigmoid", lambda: [make_dense(1, "sigmoid")]),
    "one logit": ("sigmoid", lambda: [make_dense(1)]),
    "squeezed sigmoid": ("sigmoid", lambda: [make_dense(1, "sigmoid"), lambda x: x[:, 0]]),
    "sigmoid in a Lambda": (
        "sigmoid",
        lambda: [make_dense(1), layers.Lambda(lambda x: tf.sigmoid(x))],
    ),
    "multi-label": ("multi-label", lambda: [make_dense(3, "sigmoid")]),
}


@pytest.mark.parametrize("name", HEADS)
def test_logits_and_gradients_are_exact_when_the_output_saturates(name):
    kind, make_layers = HEADS[name]
    keras.utils.set_random_seed(0)
    model, features = build_models(after=make_layers())
    kernel = model.weights[-2]
    kernel.assign(kernel * 10_000)
    weights = np.asarray(kernel).reshape(4, -1)
    weights = np.hstack([-weights, weights]) if kind == "sigmoid" else weights
    expected, original_output = np.asarray(features(PIXELS)) @ weights, np.asarray(model(PIXELS))
    assert np.ptp(expected, axis=1).min() > 200

    network = load_classifier(model)
    layer = select_heatmap_layer(network.info, network.task.target_count, None)
    result = Gradients(network, [layer], top_k=2).compute_layer_gradients(PIXELS)
    logits, classes, _, (gradients,) = result
    assert (network.task.kind, network.task.target_count) == (kind, weights.shape[1])
    np.testing.assert_allclose(logits, expected, rtol=1e-3)
    np.testing.assert_allclose(gradients.sum((2, 3)), weights.T[classes], rtol=1e-4)
    np.testing.assert_array_equal(model(PIXELS), original_output)


def test_probabilities_follow_the_head_kind():
    for head_layers, is_multi_label, expected in [
        ([make_dense()], False, lambda z: softmax(z, 1)),
        ([make_dense()], True, expit),
        ([make_dense(1)], False, lambda z: np.hstack([1 - expit(z), expit(z)])),
    ]:
        model, _ = build_models([layers.Rescaling(1 / 255)], head_layers)
        network = load_classifier(model, head="multi-label" if is_multi_label else None)
        actual = network.compute_scores(PIXELS)
        np.testing.assert_allclose(actual, expected(np.asarray(model(PIXELS))), atol=1e-5)


def test_softmax_ensemble_probabilities_match_the_model():
    def average_softmaxes(x):
        return layers.Average()([make_dense(3, "softmax")(x), make_dense(3, "softmax")(x)])

    model, _ = build_models([layers.Rescaling(1 / 255)], [average_softmaxes])
    network = load_classifier(model)
    actual = network.compute_scores(PIXELS)
    np.testing.assert_allclose(actual, model(PIXELS), atol=1e-5)


@pytest.mark.parametrize("as_dict", [False, True])
def test_selects_one_of_several_outputs(as_dict):
    def build_multi_output(**activations):
        def add_outputs(x):
            outputs = {
                name: layers.Dense(units, activation, name=name)(x)
                for units, (name, activation) in enumerate(activations.items(), 2)
            }
            return outputs if as_dict else list(outputs.values())

        return build_models(after=[add_outputs])[0]

    assert create_backend(build_multi_output(box=None, kind="softmax")).info.output.width == 3
    model = build_multi_output(colour="softmax", kind="softmax")
    backends = [create_backend(model, output_name=name) for name in ("colour", "kind", "1")]
    assert [backend.info.output.width for backend in backends] == [2, 3, 3]
    with pytest.raises(AtlasError, match=r"several outputs \(colour, kind\).*output="):
        create_backend(model)
    with pytest.raises(AtlasError, match="Did you mean 'colour'"):
        create_backend(model, output_name="color")


def make_normalization(mean, std):
    return layers.Normalization(mean=[mean] * 3, variance=[std**2] * 3)


SCALING = {
    "0-1": (True, lambda: [layers.Rescaling(1 / 255)]),
    "-1-1": (True, lambda: [layers.Rescaling(1 / 127.5, -1)]),
    "twice": (True, lambda: [layers.Rescaling(1 / 255), layers.Rescaling(1 / 255)]),
    "arithmetic": (True, lambda: [lambda x: x / 255]),
    "Lambda": (True, lambda: [layers.Lambda(lambda x: x / 255)]),
    "adapted to 0-255": (True, lambda: [make_normalization(120, 60)]),
    "caffe": (True, lambda: [keras.applications.vgg16.preprocess_input]),
    "torch": (True, lambda: [keras.applications.densenet.preprocess_input]),
    "among other layers": (
        True,
        lambda: [
            layers.RandomFlip(),
            layers.Rescaling(1 / 255),
            layers.Resizing(6, 6),
            layers.ZeroPadding2D(),
        ],
    ),
    "nothing": (False, list),
    "augmentation": (False, lambda: [layers.RandomFlip(), layers.Resizing(8, 8)]),
    "from 0-1 to -1-1": (False, lambda: [layers.Rescaling(2, -1)]),
    "adapted to 0-1": (False, lambda: [make_normalization(0.45, 0.25)]),
    "batch norm": (False, lambda: [layers.BatchNormalization()]),
    "clipping to 0-1": (False, lambda: [lambda x: ops.clip(x, 0, 1)]),
}


@pytest.mark.parametrize("name", SCALING)
def test_detects_built_in_scaling(name):
    expected, make_layers = SCALING[name]
    assert create_backend(build_models(make_layers())[0]).info.scales_pixels is expected
