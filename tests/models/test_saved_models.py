"""Loading models from Keras 2 files, Keras 3 files and Python functions."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from model_reference import (
    assert_analyses_are_finite,
    assert_top_k_matches_keras,
    make_noise,
    perturb_weights,
    run_study,
)

from convatlas.errors import AtlasError, format_root_cause

SHAPE = (12, 14, 3)
PIXELS = make_noise(SHAPE)
FORMATS = pytest.mark.parametrize(
    ("library", "suffix"),
    [(keras, "keras"), (keras, "h5"), (tf_keras, "keras"), (tf_keras, "h5")],
    ids=["3-keras", "3-h5", "2-keras", "2-h5"],
)
pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")


def build_sequential(library, *input_layers, activations=("relu", "softmax")):
    layers = library.layers
    body = [
        layers.Conv2D(4, 3, activation=activations[0], kernel_regularizer="l2"),
        layers.BatchNormalization(),
        layers.SeparableConv2D(4, 3),
        layers.LeakyReLU(name="leaky_relu"),
        layers.Flatten(),
        layers.Dense(3, activations[1]),
    ]
    return perturb_weights(library.Sequential([library.Input(SHAPE), *input_layers, *body]))


def assert_loads_as(path, model, **settings):
    study = run_study(path, PIXELS, preprocess="0-1", **settings)
    output = assert_top_k_matches_keras(study, model, PIXELS / 255)
    actual = study.network.compute_scores(PIXELS)
    np.testing.assert_allclose(actual, output, atol=1e-4)
    return study


@FORMATS
def test_loads_sequential_compiled_with_a_custom_loss(library, suffix, tmp_path):
    def custom_loss(y_true, y_pred):
        return y_pred

    model = build_sequential(library, library.layers.RandomFlip())
    model.compile("adam", custom_loss)
    model.save(path := tmp_path / f"model.{suffix}")
    assert_loads_as(path, model)


@FORMATS
def test_loads_tf_nn_activations(library, suffix, tmp_path):
    model = build_sequential(library, activations=(tf.nn.relu, tf.nn.softmax))
    model.save(path := tmp_path / f"model.{suffix}")
    assert_loads_as(path, model)


@FORMATS
def test_loads_nested_base_after_arithmetic_operations(library, suffix, tmp_path):
    pixels = library.Input(SHAPE)
    scaled = library.applications.mobilenet_v2.preprocess_input(pixels)
    scaled = library.layers.Subtract(name="Subtract")([2 * scaled, scaled])
    scores = build_sequential(library)(library.layers.ELU(name="elu")(scaled), training=False)
    model = library.Model(pixels, scores)
    model.save(path := tmp_path / f"model.{suffix}")
    assert_loads_as(path, model)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_loads_tensorflow_operations_in_keras2(suffix, tmp_path):
    layers, pixels = tf_keras.layers, tf_keras.Input(SHAPE)
    x = (tf.reverse(pixels, [-1]) - 0.5) / 3
    x = tf.nn.relu(layers.Conv2D(4, 3)(tf.pad(x, [[0, 0], [2, 0], [1, 1], [0, 0]])))
    x = tf.concat([x, x + layers.Conv2D(4, 3, padding="same")(x)], -1)
    model = tf_keras.Model(pixels, tf.nn.softmax(layers.Dense(3)(tf.reduce_mean(x, (1, 2)))))
    model.save(path := tmp_path / f"model.{suffix}")
    study = assert_loads_as(path, model)
    assert_analyses_are_finite(study)
    assert study.layers[0].layer.is_rectified
    assert study.heatmap_layer.receptive_field.to_lists() == [[5, 5], [1, 1], [-3, -2]]


@pytest.mark.parametrize("name", ["model.hdf5", "model.keras", "model"])
def test_format_is_detected_from_content_not_extension(name, tmp_path):
    model = build_sequential(tf_keras)
    model.save(tmp_path / "saved.h5")
    assert_loads_as((tmp_path / "saved.h5").rename(tmp_path / name), model)


@FORMATS
def test_serialized_lambda_runs_only_with_trust_code(library, suffix, tmp_path, capsys):
    printing_layer = library.layers.Lambda(lambda x: (print("it ran"), x)[1], output_shape=SHAPE)
    model = build_sequential(library, library.Sequential([printing_layer]))
    model.save(path := tmp_path / f"model.{suffix}")
    for _ in range(2):  # a cache hit must not bypass trust_code
        capsys.readouterr()
        with pytest.raises(AtlasError, match=r"Lambda.*trust_code=True"):
            run_study(path, PIXELS)
        assert "it ran" not in capsys.readouterr().out
        assert_loads_as(path, model, trust_code=True)


@FORMATS
def test_custom_layer_error_suggests_a_loader_function(library, suffix, tmp_path):
    class Doubling(library.layers.Layer):
        def call(self, x):
            return 2 * x

    build_sequential(library, Doubling()).save(path := tmp_path / f"model.{suffix}")
    with pytest.raises(AtlasError, match=r"Doubling.*file\.py:function"):
        run_study(path, PIXELS)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_rejects_weights_only_file(library, tmp_path):
    build_sequential(library).save_weights(path := tmp_path / "model.weights.h5")
    with pytest.raises(AtlasError, match=r"weights only.*weights=.*file\.py:function"):
        run_study(path, PIXELS)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_loads_json_architecture_with_weights(library, tmp_path):
    model = build_sequential(library)
    (path := tmp_path / "model.json").write_text(model.to_json())
    model.save_weights(weights := tmp_path / ("model.weights.h5" if library is keras else "w.h5"))
    with pytest.raises(AtlasError, match=r"architecture only.*weights="):
        run_study(path, PIXELS)
    assert_loads_as(path, model, weights=weights)


def test_loads_keras2_saved_model_directory(tmp_path):
    model = build_sequential(tf_keras)
    model.save(directory := tmp_path / "saved")
    with pytest.raises(AtlasError, match=r"can run code.*trust_code=True"):
        run_study(directory, PIXELS)
    assert_analyses_are_finite(assert_loads_as(directory, model, trust_code=True))
    # Saving as a SavedModel mutates the layers of the in-memory model.
    assert_analyses_are_finite(assert_loads_as(model, model))


def test_exported_graph_error_suggests_a_working_fix(tmp_path):
    model = build_sequential(keras)
    model.export(tmp_path / "exported", verbose=False)
    opaque_layer = keras.layers.TFSMLayer(str(tmp_path / "exported"), "serve")
    wrapped = keras.Sequential([keras.Input(SHAPE), opaque_layer])
    wrapped.save(tmp_path / "wrapped.keras")
    for source in (tmp_path / "exported", wrapped, tmp_path / "wrapped.keras"):
        with pytest.raises(
            AtlasError, match=r"does not expose its layers.*model\.save\('model\.keras"
        ):
            run_study(source, PIXELS, trust_code=True)
    model.save(tmp_path / "model.keras")
    assert_loads_as(tmp_path / "model.keras", model)


@pytest.mark.parametrize(("library", "suffix"), [(keras, "keras"), (keras, "h5"), (tf_keras, "h5")])
def test_loads_model_with_built_in_caffe_preprocessing(library, suffix, tmp_path):
    pixels = library.Input(SHAPE)
    scaled = library.applications.resnet50.preprocess_input(pixels)
    model = library.Model(pixels, build_sequential(library)(0.01 * scaled))
    model.save(path := tmp_path / f"model.{suffix}")
    assert_loads_as(path, model)


def test_long_root_cause_is_truncated_at_a_word_boundary():
    cause = format_root_cause(ValueError("Unknown-layer " * 40))
    assert len(cause) <= 300 and set(cause.split()) == {"Unknown-layer", "..."}


def test_rejects_nan_weight_in_a_composite_layer():
    class Gated(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = keras.layers.ReLU()
            self.gate = self.add_weight((), keras.initializers.Constant(np.nan), name="gate")

        def call(self, x):
            return self.inner(x * self.gate)

    with pytest.raises(AtlasError, match="gate' holds NaN"):
        run_study(build_sequential(keras, Gated()), PIXELS)


def test_rejects_invalid_model_files_and_names(tmp_path):
    build_sequential(keras).save(valid_path := tmp_path / "whole.keras")
    (tmp_path / "short.keras").write_bytes(valid_path.read_bytes()[:900])
    (tmp_path / "pointer.h5").write_text("version https://git-lfs.github.com/spec/v1")
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("data.pkl", "")
    for name in ("short.keras", "pointer.h5", "other.zip"):
        with pytest.raises(AtlasError, match="not a valid Keras model"):
            run_study(tmp_path / name, PIXELS)
    for name, message in [
        (tmp_path, "is a directory"),
        ("resnet-18", "Did you mean 'resnet18'"),
        ("keras:Resnet50", "Did you mean 'ResNet50'"),
        ("net.py", "net.py:FUNCTION"),
    ]:
        with pytest.raises(AtlasError, match=message):
            run_study(name, PIXELS)


MODEL_SCRIPT = """
import keras
from net_widths import WIDTH

class Doubling(keras.layers.Layer):
    def call(self, x):
        return keras.ops.multiply(2, x)

def build():
    return keras.Sequential([
        keras.Input((12, 14, 3)),
        Doubling(),
        keras.layers.Conv2D(WIDTH, 3, name="conv"),
        keras.layers.Flatten(),
        keras.layers.Dense(3, "softmax"),
    ])

def number():
    return 3

def broken():
    return 1 / 0

if __name__ == "__main__":
    raise SystemExit("training began")
"""


def test_loads_function_with_custom_layers_and_weights(tmp_path):
    (tmp_path / "net.py").write_text(MODEL_SCRIPT)
    (tmp_path / "net_widths.py").write_text("WIDTH = 4")
    layers = keras.layers
    body = [layers.Conv2D(4, 3, name="conv"), layers.Flatten(), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input(SHAPE), layers.Rescaling(2), *body])
    model.save_weights(weights := tmp_path / "net.weights.h5")
    assert_loads_as(f"{tmp_path}/net.py:build", model, weights=weights)

    build_sequential(keras).save_weights(weights)
    for function, message in [
        ("build", "does not fit the model"),
        ("biuld", "Did you mean 'build'"),
        ("number", "must be a Keras model or .*, not int"),
        ("broken", "raised ZeroDivisionError"),
    ]:
        with pytest.raises(AtlasError, match=message):
            run_study(f"{tmp_path}/net.py:{function}", PIXELS, weights=weights)


def test_loads_teachable_machine_layout(tmp_path):
    layers, shape = tf_keras.layers, (33, 33, 3)
    base = tf_keras.applications.MobileNetV2(shape, 0.35, include_top=False, weights=None)
    base = tf_keras.Model(base.input, base.get_layer("block_2_add").output)
    body = tf_keras.Sequential([base, layers.GlobalAveragePooling2D()])
    head = tf_keras.Sequential([layers.Dense(5, "relu"), layers.Dense(2, "softmax", False)])
    (model := perturb_weights(tf_keras.Sequential([body, head]))).save(
        path := tmp_path / "model.h5"
    )
    study = run_study(path, pixels := make_noise(shape), preprocess="-1-1")
    output = assert_top_k_matches_keras(study, model, pixels / 127.5 - 1)
    np.testing.assert_allclose(study.predictions.confidence, np.max(output, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "library", "preprocess", "scale", "heatmap_output", "class_count"),
    [
        ("catdog-sigmoid-h5/cat_dog_model.h5", tf_keras, "0-1", (255, 0), "conv2d_4", 2),
        ("cifar10-keras3/cifar10_model.keras", keras, "0-1", (255, 0), "conv2d_2", 10),
        ("teachable-machine-fruit/keras_model.h5", tf_keras, "-1-1", (127.5, 1), "out_relu", 2),
        ("traffic-signs-h5/traffic_classifier.h5", tf_keras, "none", (1, 0), "conv2d_3", 43),
    ],
)
@pytest.mark.slow
def test_third_party_models_match_keras(
    shared_data, file, library, preprocess, scale, heatmap_output, class_count
):
    path = shared_data / "models" / file
    model = library.models.load_model(path, compile=False)
    pixels = load_photos(shared_data, model.input_shape[1:3])
    study = run_study(path, pixels, preprocess=preprocess)
    output = assert_top_k_matches_keras(study, model, pixels / scale[0] - scale[1])
    actual = study.network.compute_scores(pixels)
    np.testing.assert_allclose(actual[:, -output.shape[1] :], output, atol=1e-4)
    assert study.heatmap_layer.output_name.rpartition("/")[2] == heatmap_output
    assert (study.task.target_count, study.model.info.scales_pixels) == (class_count, False)
    assert_analyses_are_finite(study)


def load_photos(shared_data, size):
    files = sorted((shared_data / "reference").glob("*.png"))[:3]
    return np.stack([np.asarray(keras.utils.load_img(file, target_size=size)) for file in files])
