"""Model comparison, validated against Keras' predictions and known filter permutations."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    COLOURS,
    make_colour_images,
    make_colour_model,
    read_study,
    save_class_directories,
)
from keras import layers
from PIL import Image
from site_helpers import find_broken_links, read_article_text

import convatlas
from convatlas.analysis.comparison.predictions import PairedChange
from convatlas.inputs.models.sources import BUNDLED_MODEL_PATH
from convatlas.publish.export import BuildReader


def read_comparison(output_directory="atlas"):
    return json.loads(Path(output_directory, "report.json").read_bytes())["comparisons"][0]


def create_biased_model(class_index, bias, **options):
    model = make_colour_model(**options)
    model.layers[-1].bias.assign(bias * np.eye(3)[class_index])
    return model


@pytest.fixture
def low_contrast(project):
    """Save images of varying contrast to faint/, so that a bias flips some predictions."""
    pixels, labels = make_colour_images(30)
    contrast = np.random.default_rng(0).uniform(0.02, 0.5, (90, 1, 1, 1))
    save_class_directories(
        project / "faint", pixels := np.uint8(100 + contrast * (pixels - 100.0)), labels
    )
    return pixels, labels


def test_persisting_finding_is_reported_once_from_new_model(project):
    pixels, labels = make_colour_images(30)
    labels[:2] = 2
    page = convatlas.compare("model.keras", "model.keras", pixels, labels=labels)
    statuses = [
        (f["fate"], f["side"]) for f in read_comparison()["findings"] if f["kind"] == "label-error"
    ]
    assert statuses == [
        ("stayed", 1)
    ] and "label errors After: 2 of the labels" in read_article_text(page)


def test_self_comparison_reports_no_change(low_contrast, cli):
    result = cli("compare", "model.keras", "model.keras", "faint", "--fail-on", "worse")
    comparison, page = read_comparison(), Path(result.out.split()[-1])
    assert (
        comparison["studies"] == ["old", "new"]
        and comparison["fixed"] == comparison["broken"] == []
    )
    for layer in comparison["layers"]:
        assert all(match in (None, index) for index, match in enumerate(layer["match"]))
        assert layer["likeness"] == pytest.approx(1, abs=1e-4) and layer["match"][:3] == [0, 1, 2]
    assert read_article_text(page).startswith("From old to new No change")
    assert not find_broken_links(page.resolve().parent.parent)
    assert list(Path("atlas/site/old").rglob("images-*.png"))
    assert not list(Path("atlas/site/new").rglob("images-*.png"))


def test_fixed_and_broken_match_keras_and_accuracy_drop_fails_gate(low_contrast, cli):
    (pixels, labels), models = (
        low_contrast,
        {"a": create_biased_model(0, 0.3), "b": create_biased_model(1, 3)},
    )
    for name, model in models.items():
        model.save(f"{name}.keras")
    old, new = (np.argmax(model(pixels), 1) == labels for model in models.values())
    result = cli("compare", "a.keras", "b.keras", "faint", "--fail-on", "worse", fails=True)
    comparison = read_comparison()
    assert result.message == 3 and comparison["verdict"] == "worse"
    assert comparison["fixed"] == np.flatnonzero(new & ~old).tolist() != []
    assert comparison["broken"] == np.flatnonzero(old & ~new).tolist() != []
    assert (comparison["accuracy"]["before"], comparison["accuracy"]["after"]) == (
        old.mean(),
        new.mean(),
    )
    assert comparison["classes"][-1]["class"] == "green"

    studies = "".join(f'[[study]]\nmodel = "{n}.keras"\nimages = "faint"\n' for n in models)
    Path("atlas.toml").write_text(f'compare = ["b", "a"]\nfail_on = ["worse"]\n{studies}')
    cli("build")
    assert (
        read_comparison()["verdict"] == "better"
        and read_comparison()["fixed"] == comparison["broken"]
    )


def test_compares_models_with_different_classes_and_input_sizes(low_contrast):
    """The new model has only red and blue, takes 32x32 inputs in 0-1, and has no bias."""
    pixels, labels = low_contrast
    full_model = make_colour_model((32, 32), scaling=False)
    new = keras.Sequential(
        [keras.Input((32, 32, 3)), *full_model.layers[:-1], layers.Dense(2, "softmax")]
    )
    new.layers[-1].set_weights([full_model.layers[-1].get_weights()[0][:, [2, 0]], np.zeros(2)])
    settings = {
        "new_classes": ["red", "blue"],
        "new_preprocess": "0-1",
        "old_classes": list(COLOURS),
    }
    page = convatlas.compare(create_biased_model(0, 0.5), new, "faint", **settings)
    misclassified = np.argmax(create_biased_model(0, 0.5)(pixels), 1) != labels
    assert (
        read_comparison()["fixed"] == np.flatnonzero(misclassified & (labels != 1)).tolist() != []
    )
    assert read_comparison()["accuracy"][
        "images"
    ] == 60 and "30 images left out" in read_article_text(page)


@pytest.mark.slow
def test_narrower_crop_reuses_images_of_wider_crop(project):
    Path("photos").mkdir()
    ramp = np.linspace(0, 255, 160).repeat(3 * 160).reshape(160, 160, 3)
    Image.fromarray(np.uint8(ramp)).save("photos/ramp.png")
    convolution = layers.Conv2D(1, 90, padding="same", kernel_initializer="ones", name="wide")
    model = keras.Sequential([keras.Input((128, 128, 3)), convolution])
    settings = {"preprocess": "0-1", "top": 1, "old_crop_pct": 0.85, "new_crop_pct": 1}
    convatlas.compare(model, model, "photos", **settings)
    convatlas.report(model, "photos", "alone", preprocess="0-1", top=1, crop_pct=0.85)
    reused, expected = (
        BuildReader(Path(output_directory), name).render_mosaic("wide", 0)
        for output_directory, name in (("atlas", "old"), ("alone", None))
    )
    assert not list(Path("atlas/site/old").rglob("images-*.jpg"))
    np.testing.assert_allclose(np.asarray(reused), np.asarray(expected), atol=4)


@pytest.mark.slow
def test_permuted_filters_are_recovered(tmp_path):
    model, rng, permutations = (
        keras.saving.load_model(BUNDLED_MODEL_PATH),
        np.random.default_rng(0),
        {},
    )
    permutation = np.arange(3)
    for layer in model.layers:
        weights = layer.get_weights()
        if isinstance(layer, layers.Conv2D):
            weights[0] = weights[0][:, :, permutation]
            permutations[layer.name] = permutation = rng.permutation(layer.filters)
        if isinstance(layer, layers.Dense):
            weights[0] = (
                weights[0].reshape(-1, len(permutation), 10)[:, permutation].reshape(-1, 10)
            )
            layer.set_weights(weights)
        elif isinstance(layer, layers.Conv2D | layers.BatchNormalization):
            layer.set_weights([w[..., permutation] for w in weights])
    convatlas.compare("cifar10-cnn", model, "demo:tiles", tmp_path, circuits=False, photos="none")
    matches = {layer["names"][0]: layer["match"] for layer in read_comparison(tmp_path)["layers"]}
    for layer in read_study(tmp_path)["layers"]:
        expected, top_images = np.argsort(permutations[layer["name"]]), layer["top"]["image"]
        assert matches[layer["name"]] == [
            index if top else None for index, top in zip(expected, top_images, strict=True)
        ]


@pytest.mark.parametrize(("image_count", "flip_rate"), [(40, 0.3), (1000, 0.01), (1000, 0.2)])
def test_false_positive_rate_is_near_significance_level(image_count, flip_rate):
    rng, false_positives = np.random.default_rng(0), 0
    for _ in range(1000):
        before = rng.random(image_count) < 0.5
        false_positives += (
            PairedChange.from_scores(
                before, before ^ (rng.random(image_count) < flip_rate)
            ).direction
            != 0
        )
    assert 10 < false_positives < 70


def test_rejects_invalid_comparisons(low_contrast, cli):
    assert (
        "has no kind 'worse'"
        in cli("report", "model.keras", "faint", "--fail-on", "worse", fails=True).message
    )
    studies = "".join(
        f'[[study]]\nname = "{n}"\nmodel = "model.keras"\nimages = "{n}"\n'
        for n in ("faint", "images")
    )
    for pair, message in (
        ('"faint", "images"', "same 'images'"),
        ('"faint", "imags"', "mean 'images'"),
    ):
        Path("atlas.toml").write_text(f"compare = [{pair}]\n{studies}")
        assert message in cli("build", fails=True).message
