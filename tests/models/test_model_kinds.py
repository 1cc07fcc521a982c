"""Sequential, functional, nested and subclassed models all match Keras' activations."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, ops
from model_reference import (
    assert_analyses_are_finite,
    assert_top_k_matches_keras,
    load_classifier,
    make_noise,
    perturb_weights,
    run_study,
)

from convatlas.errors import AtlasError
from convatlas.network.loading.backend_factory import create_backend
from convatlas.structure.layer_selection import get_layer

SHAPE = (16, 20, 3)


def make_body(layers=layers, **policy):
    return [
        layers.Conv2D(4, 3, name="first", **policy),
        layers.BatchNormalization(name="norm", **policy),
        layers.ReLU(name="relu", **policy),
        layers.MaxPooling2D(name="pool", **policy),
        layers.Conv2D(6, 3, activation="relu", name="second", **policy),
    ]


def make_head(layers=layers, **policy):
    return [layers.GlobalAveragePooling2D(**policy), layers.Dense(3, "softmax", **policy)]


def build_chain(shape, operations, library=keras, name=None):
    x = pixels = library.Input(shape)
    for operation in operations:
        x = operation(x)
    return library.Model(pixels, x, name=name)


def build_nested(library=keras):
    inner = build_chain((None, None, 3), make_body(library.layers), library, "inner")
    base = library.Sequential([library.Input((None, None, 3)), inner], name="base")
    return build_chain(
        SHAPE, [lambda x: base(x, training=False), *make_head(library.layers)], library
    )


def build_augmented(library=keras):
    nn = library.layers
    augmentations = [nn.RandomFlip(), nn.RandomRotation(0.2), nn.RandomZoom(0.2)]
    input_layers = [library.Sequential(augmentations), nn.GaussianNoise(0.5), nn.Dropout(0.5)]
    return build_chain(SHAPE, [*input_layers, *make_body(nn), *make_head(nn)], library)


def build_mixed_precision(policy):
    return build_chain(SHAPE, [*make_body(dtype=policy), *make_head(dtype=policy)])


def build_grouped_keras2():
    nn = tf_keras.layers
    grouped_layers = [nn.Conv2D(4, 3, groups=2, name="groups"), nn.BatchNormalization(name="after")]
    return build_chain(SHAPE, [*make_body(nn), *grouped_layers, *make_head(nn)], tf_keras)


class Block(layers.Layer):
    def __init__(self, relu):
        super().__init__(name="block")
        self.relu = relu
        self.convolutions = [layers.Conv2D(6, 3, padding="same", name=n) for n in ("one", "two")]
        self.add = layers.Add(name="add")

    def call(self, x):
        first, second = self.convolutions
        return self.add([x, second(self.relu(first(x)))])


class Subclassed(keras.Model):
    def __init__(self, activation=ops.softmax):
        super().__init__()
        self.stages = [*make_body(), Block(layers.ReLU()), layers.Flatten(), layers.Dense(3)]
        self.activation = activation

    def call(self, x, training=False):
        for stage in self.stages:
            x = stage(x)
        return self.activation(x)


class CenteredConv2D(layers.Conv2D):
    """Cannot be rebuilt from its config."""

    def __init__(self, filters):
        super().__init__(filters, 3, activation="relu", name="centered")

    def convolution_op(self, inputs, kernel):
        return super().convolution_op(inputs, kernel - ops.mean(kernel))


def call_once(model):
    model(np.zeros((1, *SHAPE), np.float32))
    return model


def build_with_tail(*operations):
    return build_chain(
        SHAPE, [*make_body(), layers.Conv2D(4, 2, name="last"), *operations, *make_head()]
    )


def hard_swish(x):
    return layers.Multiply(name="swish")([x, layers.ReLU(6.0)(x + 3.0) * (1 / 6)])


MODEL_BUILDERS = {
    "sequential": (
        lambda: keras.Sequential([keras.Input(SHAPE), *make_body(), *make_head()]),
        "second",
    ),
    "nested": (build_nested, "base/inner/second"),
    "nested in Keras 2": (lambda: build_nested(tf_keras), "base/inner/second"),
    "augmented": (build_augmented, "second"),
    "augmented in Keras 2": (lambda: build_augmented(tf_keras), "second"),
    "grouped in Keras 2": (build_grouped_keras2, "after"),
    "dynamic size": (lambda: build_chain((None, None, 3), [*make_body(), *make_head()]), "second"),
    "subclassed": (lambda: call_once(Subclassed()), "block/add"),
    "untraceable block": (
        lambda: build_chain(SHAPE, [*make_body(), Block(tf.nn.relu), *make_head()]),
        "block",
    ),
    "custom convolution": (
        lambda: build_chain(SHAPE, [*make_body(), CenteredConv2D(4), *make_head()]),
        "centered",
    ),
    "one group per channel": (
        lambda: build_with_tail(
            layers.Conv2D(3, 1),
            layers.Conv2D(6, (2, 3), 2, "same", groups=3),
            layers.Conv2D(6, 3, padding="same", groups=6),
            layers.BatchNormalization(name="out"),
        ),
        "out",
    ),
    "group norm": (
        lambda: build_with_tail(layers.GroupNormalization(2), layers.ReLU(name="out")),
        "out",
    ),
    "pool before relu": (
        lambda: build_with_tail(layers.MaxPooling2D(), layers.ReLU(name="out")),
        "out",
    ),
    "hard swish": (lambda: build_with_tail(hard_swish, layers.Dropout(0.5)), "swish"),
}


@pytest.fixture(autouse=True)
def set_seeds():
    keras.utils.set_random_seed(0)
    tf_keras.utils.set_random_seed(0)


def assert_matches_keras(model, pixels, inputs, tolerance=1e-4):
    original_weights = [np.array(variable) for variable in model.weights]
    expected = np.asarray(tf.cast(model(tf.constant(inputs, "float32"), training=False), "float32"))
    study = run_study(model, pixels, preprocess="0-1")
    actual = study.network.compute_scores(pixels)
    np.testing.assert_allclose(actual, expected, atol=tolerance)
    assert_analyses_are_finite(study)
    output_after_study = assert_top_k_matches_keras(study, model, inputs, tolerance)
    np.testing.assert_array_equal(tf.cast(output_after_study, tf.float32), expected)
    for variable, value in zip(model.weights, original_weights, strict=True):
        np.testing.assert_array_equal(variable, value)
    return study


@pytest.mark.parametrize("kind", MODEL_BUILDERS)
def test_study_matches_keras_and_leaves_the_model_unchanged(kind):
    build, heatmap_output = MODEL_BUILDERS[kind]
    pixels = make_noise(SHAPE)
    study = assert_matches_keras(perturb_weights(build()), pixels, pixels / 255)
    assert study.heatmap_layer.output_name == heatmap_output
    assert study.input_shape == SHAPE
    first = study.layers[0].layer
    assert first.is_rectified and first.receptive_field.to_lists() == [[3, 3], [1, 1], [0, 0]]


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_matches_keras(policy):
    assert_matches_keras(
        perturb_weights(build_mixed_precision(policy)),
        make_noise(SHAPE),
        make_noise(SHAPE) / 255,
        2e-2,
    )


@pytest.mark.parametrize("shape", [(16, 20, 1), (16, 20)])
def test_grayscale_matches_keras_with_or_without_channel_axis(shape):
    model = build_chain(
        shape, [layers.Rescaling(2), layers.Reshape((16, 20, 1)), *make_body(), *make_head()]
    )
    study = assert_matches_keras(model, make_noise((16, 20, 1)), make_noise(shape) / 255)
    assert study.layers[1].layer.receptive_field.to_lists() == [[8, 8], [2, 2], [0, 0]]


def test_base_called_with_training_true_runs_in_inference_mode():
    base = keras.Sequential([layers.Dropout(0.5), *make_body()])
    model = build_chain(SHAPE, [lambda x: base(x, training=True), *make_head()])
    expected = model.layers[-1](ops.mean(base(make_noise(SHAPE) / 255, training=False), (1, 2)))
    network = load_classifier(model, "0-1")
    actual = network.compute_scores(make_noise(SHAPE))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_dynamic_size_precedence_is_setting_then_resizing_layer_then_images():
    def resolve_size(input_layers, **sizes):
        model = build_chain((None, None, 3), [*input_layers, *make_body(), *make_head()])
        info = create_backend(model, **sizes).info
        return info.input_shape[:2], info.is_size_assumed

    assert resolve_size([]) == ((224, 224), True)
    assert resolve_size([], default_size=(20, 30)) == ((20, 30), True)
    assert resolve_size([layers.Resizing(24, 28)], default_size=(20, 30)) == ((24, 28), False)
    assert resolve_size([layers.Resizing(24, 28)], size=(40, 50)) == ((40, 50), False)


def test_shared_layer_is_listed_once_per_call():
    shared = layers.Conv2D(3, 3, name="shared")
    conv_layers = create_backend(build_chain(SHAPE, [shared, shared, *make_head()])).info.layers
    assert [(layer.name, layer.receptive_field.size[0]) for layer in conv_layers] == [
        ("shared", 3),
        ("shared#2", 5),
    ]


def test_finds_nested_layers_by_short_name():
    info = create_backend(build_nested()).info
    assert get_layer(info, "norm").name == "base/inner/first"
    assert get_layer(info, "pool").grid == (7, 9)
    with pytest.raises(AtlasError, match="Did you mean 'base/inner/second'"):
        get_layer(info, "base/inner/secnod")


def build_two_inputs():
    pixels, age = keras.Input(SHAPE), keras.Input((1,))
    return keras.Model(
        [pixels, age], build_chain(SHAPE, [*make_body(), *make_head()])(pixels) + age
    )


class TwoInputSubclassed(Subclassed):
    def call(self, pair):
        return super().call(pair[0] + pair[1])


def build_two_input_subclassed():
    model = TwoInputSubclassed()
    model([np.zeros((1, *SHAPE), np.float32)] * 2)
    return model


UNSUPPORTED_MODELS = {
    "dense": (
        lambda: build_chain(SHAPE, [layers.Flatten(), layers.Dense(2)]),
        "no 2-D conv.*Conv2D",
    ),
    "sequence": (
        lambda: build_chain((9, 4), [layers.Conv1D(2, 3), layers.Flatten()]),
        "no 2-D conv",
    ),
    "vector": (lambda: build_chain((784,), [layers.Dense(2)]), r"\(784,\).*2-D convolution.*wrap"),
    "volume": (lambda: build_chain((8, 8, 8, 1), [layers.Conv3D(2, 3)]), "2-D convolution"),
    "channels first": (lambda: build_chain((3, 16, 16), [layers.Flatten()]), "channels last.*wrap"),
    "two inputs": (build_two_inputs, "2 inputs.*file.py:function"),
    "two inputs, subclassed": (build_two_input_subclassed, "2 inputs.*file.py:function"),
    "untraceable": (lambda: call_once(Subclassed(tf.nn.softmax)), "cannot be traced.*keras.ops"),
}


@pytest.mark.parametrize("kind", UNSUPPORTED_MODELS)
def test_unsupported_model_error_names_the_cause_and_fix(kind):
    build, message = UNSUPPORTED_MODELS[kind]
    with pytest.raises(AtlasError, match=message):
        run_study(build(), make_noise(SHAPE))


def test_rejects_incompatible_input_sizes():
    with pytest.raises(AtlasError, match="fixed at 16x20"):
        create_backend(build_nested(), size=(32, 32))
    with pytest.raises(AtlasError, match=r"\(6, 6, 3\).*size="):
        create_backend(
            build_chain((None, None, 3), [*make_body(), *make_head()]), default_size=(6, 6)
        )
