"""keras.applications, with random weights."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from model_reference import (
    assert_analyses_are_finite,
    assert_top_k_matches_keras,
    make_noise,
    open_context,
    run_study,
)

from convatlas.errors import AtlasError
from convatlas.inputs.models.sources import resolve_model_source
from convatlas.inputs.preprocessing import Preprocessing
from convatlas.network.execution.preprocessing import Preprocessor
from convatlas.network.loading.backend_factory import create_backend
from convatlas.network.loading.model_loader import load_model
from convatlas.settings import StudySettings
from convatlas.structure.layer_selection import get_layer

APPLICATIONS = [name for name in dir(keras.applications) if name[0].isupper()]


def calibrate_batch_norm(model, pixels):
    """Set batch norm statistics from `pixels`; otherwise activations vanish with depth."""
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(pixels, training=True)
    return model


# Each size is the smallest for which the last feature map is still spatial (2x2).
@pytest.mark.parametrize(
    ("name", "size", "scales_pixels", "heatmap_pattern", "layer_pattern"),
    [
        ("ResNet50", 33, False, "conv5_block3_out", r"conv1_relu|.*_out"),
        ("MobileNetV3Small", 33, True, r"activation(_\d+)?", r".*"),
        ("EfficientNetB0", 33, True, "top_activation", r".*(activation|project_bn|add)"),
        ("InceptionV3", 107, False, "mixed10", r"activation(_\d+)?|mixed\d+"),
        ("DenseNet121", 61, False, "relu", r".*(relu|concat|pool\d_conv)"),
        ("ConvNeXtTiny", 64, True, r"add(_\d+)?", r".*(add|conv).*"),
    ],
)
@pytest.mark.slow
def test_saved_application_matches_keras(
    name, size, scales_pixels, heatmap_pattern, layer_pattern, tmp_path
):
    keras.utils.set_random_seed(0)
    shape = (size, size, 3)
    pixels = make_noise(shape, 3)
    model = getattr(keras.applications, name)(weights=None, input_shape=shape, classes=7)
    calibrate_batch_norm(model, pixels).save(path := tmp_path / "model.keras")
    study = run_study(path, pixels, top=2)
    path.unlink()
    output = assert_top_k_matches_keras(study, model, pixels, 2e-3)
    actual = study.network.compute_scores(pixels)
    np.testing.assert_allclose(actual, output, atol=2e-3)

    pooled = [op for op in model.operations if "GlobalAverage" in type(op).__name__][-1]
    assert study.heatmap_layer.output_name == pooled.input._keras_history.operation.name
    assert re.fullmatch(heatmap_pattern, study.heatmap_layer.output_name)
    assert study.model.info.scales_pixels == scales_pixels
    scanned = [stats.layer for stats in study.layers]
    assert 6 <= len(scanned) <= 9 and scanned[0] is study.model.info.layers[0]
    assert len({layer.grid for layer in scanned}) >= 4
    assert all(re.fullmatch(layer_pattern, layer.output_name) for layer in scanned)
    assert sum(bool(stats.circuit) for stats in study.layers) == len(scanned) - 1
    assert_analyses_are_finite(study)


@pytest.mark.parametrize("name", APPLICATIONS)
def test_preprocessing_matches_keras_preprocess_input(name):
    source = resolve_model_source(StudySettings(model=f"keras:{name}"), Path())
    module = getattr(keras.applications, name).__module__.rpartition(".")[2]
    pixels = make_noise((4, 4, 3)).astype(np.float32)
    expected = getattr(keras.applications, module).preprocess_input(pixels.copy())
    actual = Preprocessor(Preprocessing(source.pretrained_config.preprocess), (4, 4, 3))(
        tf.constant(pixels)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_vgg19_has_the_expected_graph(monkeypatch):
    requested_weights, build = [], keras.applications.VGG19

    def build_without_download(weights):
        requested_weights.append(weights)
        return build(weights=None)

    monkeypatch.setattr(keras.applications, "VGG19", build_without_download)
    source = resolve_model_source(StudySettings(model="vgg19"), Path())
    info = create_backend(load_model(source, False)[0]).info
    pool = get_layer(info, "block5_pool")
    assert (requested_weights, source.pretrained_config.preprocess) == (["imagenet"], "caffe")
    assert (info.parameter_count, info.output.width, info.scales_pixels) == (
        143_667_240,
        1000,
        False,
    )
    assert (*pool.grid, pool.filter_count, pool.is_rectified) == (7, 7, 512, True)
    assert pool.receptive_field.to_lists() == [[268, 268], [32, 32], [-118, -118]]
    assert (len(info.layers), info.layers[-1].name) == (16, "block5_conv4")


def test_download_error_names_the_weights_setting(monkeypatch):
    def fail_download(weights):
        raise Exception("URL fetch failure")

    monkeypatch.setattr(keras.applications, "VGG19", fail_download)
    with pytest.raises(
        AtlasError, match=r"VGG19 could not be downloaded: URL fetch failure.*'weights' setting"
    ):
        load_model(resolve_model_source(StudySettings(model="vgg19"), Path()), False)[0]


# The smallest model of each family, and the input size of its ImageNet weights.
INPUT_SIZES = {
    "ConvNeXtTiny": 224,
    "DenseNet121": 224,
    "EfficientNetB0": 224,
    "EfficientNetV2B1": 240,
    "InceptionV3": 299,
    "MobileNet": 224,
    "MobileNetV2": 224,
    "MobileNetV3Small": 224,
    "NASNetMobile": 224,
    "ResNet50V2": 224,
    "Xception": 299,
}


@pytest.mark.parametrize("name", INPUT_SIZES)
@pytest.mark.slow
def test_local_weights_build_the_same_model_as_downloaded_weights(name, monkeypatch, tmp_path):
    build, weights_path = getattr(keras.applications, name), tmp_path / "local.weights.h5"
    with monkeypatch.context() as patch:
        patch.setattr("keras.src.utils.file_utils.get_file", lambda *_, **__: "downloaded")
        patch.setattr(keras.Model, "load_weights", lambda *_, **__: None)
        expected = build(weights="imagenet")
    expected.save_weights(weights_path)
    source = resolve_model_source(
        StudySettings(model=f"keras:{name}", weights=weights_path), tmp_path
    )
    model = load_model(source, False)[0]
    weights_path.unlink()
    assert [type(layer) for layer in model.layers] == [type(layer) for layer in expected.layers]
    np.testing.assert_array_equal(model.weights[-2], expected.weights[-2])
    assert (model.input_shape[1] or source.pretrained_config.size[0]) == INPUT_SIZES[name]
    if name == "EfficientNetB0":
        assert [type(layer).__name__ for layer in model.layers[1:4]].count("Rescaling") == 2
        assert model.layers[3].scale == expected.layers[3].scale


def test_dynamic_size_application_uses_its_published_input_size(monkeypatch):
    build = keras.applications.MobileNetV3Small
    monkeypatch.setattr(keras.applications, "MobileNetV3Small", lambda weights: build(weights=None))
    context = open_context("keras:MobileNetV3Small", make_noise((40, 40, 3)), classes=["a"] * 1000)
    assert context.network.info.input_shape == (224, 224, 3)
