"""`analyse`, in-memory inputs, and predictions.csv."""

import csv
import io
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from helpers import (
    COLOURS,
    ROOT,
    make_colour_images,
    make_colour_model,
    read_study,
    save_class_directories,
)
from PIL import Image

import convatlas
from convatlas.analysis.scanning.scanner import Scanner


def test_example_notebook_runs_and_renders_images():
    cells = json.loads((ROOT / "examples/notebook.ipynb").read_bytes())["cells"]
    first, *others = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(first, namespace := {})
    heatmap, predictions, mosaic, _ = (eval(code, namespace) for code in others)
    assert dict(predictions)["chelsea.png"] == "cat" and heatmap.values.shape == (8, 8)
    for picture in (heatmap, mosaic):
        assert min(Image.open(io.BytesIO(picture._repr_png_())).size) >= 256


def test_heatmap_matches_report_without_scanning(project, monkeypatch):
    convatlas.report("model.keras", "images", photos="images/red/016.png")
    maps = read_study()["photos"][0]["maps"]
    monkeypatch.setattr(Scanner, "__init__", None)
    results = convatlas.analyse("model.keras", "images")
    pixels = np.asarray(Image.open("images/red/016.png"))
    for image in ("red/016.png", "016.png", 16, Path("images/red/016.png"), pixels):
        np.testing.assert_allclose(results.heatmap(image).values, maps["gradcam"], atol=1e-6)
    np.testing.assert_allclose(results.heatmap(16, "red", "layercam").values, maps["layercam"])
    blue = results.heatmap(16, "blue")
    assert repr(blue) == "<Grad-CAM of red/016.png for blue>"
    assert blue.values.sum() < 0.5 * np.sum(maps["gradcam"])
    assert results.heatmap(16, layer="first").values.shape == (16, 16)
    np.testing.assert_allclose(results.heatmaps()[16].values, maps["gradcam"], atol=1e-6)
    blue.save("blue.png")
    assert Image.open("blue.png").size == (256, 256)
    for arguments, message in [
        ((99,), "0 to 23"),
        ((0, "rde"), "'red'"),
        ((0, 0, "cam"), "method"),
    ]:
        with pytest.raises(convatlas.AtlasError, match=message):
            results.heatmap(*arguments)


def test_mosaic_contains_top_patches():
    pixels = np.zeros((3, 16, 16, 3), np.uint8)
    pixels[1, 5, 7, 2], pixels[2, 9, 3, 2] = 100, 200
    patches = convatlas.analyse(make_colour_model(), pixels).mosaic("first", 0).values
    np.testing.assert_array_equal(patches, [pixels[2, 8:11, 2:5], pixels[1, 4:7, 6:9]])


@pytest.fixture
def photos(tmp_path):
    pixels, labels = make_colour_images(6, (40, 30))
    labels[0] = 2
    return save_class_directories(tmp_path / "photos", pixels, labels)


def load_dataset(directory, **options):
    return keras.utils.image_dataset_from_directory(
        directory, image_size=(16, 16), batch_size=4, **options
    )


def load_legacy_iterator(directory, **options):
    generator = tf_keras.preprocessing.image.ImageDataGenerator(**options)
    return generator.flow_from_directory(directory, (16, 16), batch_size=4)


def make_scaled_loader(function):
    return lambda directory: load_dataset(directory).map(lambda x, y: (function(x), y))


DATASETS = {
    "directory": (load_dataset, True),
    "cropped, one-hot": (
        lambda directory: load_dataset(
            directory, crop_to_aspect_ratio=True, interpolation="nearest", label_mode="categorical"
        ),
        True,
    ),
    "gaussian": (lambda directory: load_dataset(directory, interpolation="gaussian"), False),
    "0-1": (make_scaled_loader(lambda x: x / 255), False),
    "-1-1": (make_scaled_loader(lambda x: x / 127.5 - 1), False),
    "caffe": (make_scaled_loader(keras.applications.vgg16.preprocess_input), False),
    "unbatched": (lambda directory: load_dataset(directory).unbatch().shuffle(99), False),
    "flow": (lambda directory: load_legacy_iterator(directory, rescale=1 / 255), True),
    "flow, centred": (
        lambda directory: load_legacy_iterator(directory, rescale=0.01, samplewise_center=True),
        True,
    ),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_shuffled_or_scaled_dataset_matches_keras_predictions(kind, photos):
    load, keeps_names = DATASETS[kind]
    model, dataset = (
        make_colour_model(
            scaling=kind in ("directory", "cropped, one-hot", "gaussian", "unbatched")
        ),
        load(photos),
    )
    batches = [dataset[n] for n in range(5)] if "flow" in kind else dataset
    expected = sorted(
        (float(scores.max()), int(scores.argmax()), int(np.argmax(y) if np.ndim(y) else y))
        for x, ys in (dataset.batch(4) if kind == "unbatched" else batches)
        for scores, y in zip(np.asarray(model(x)), ys, strict=True)
    )
    table = convatlas.analyse(
        model, dataset, classes=["blue", "green", "red"], channels="rgb", label_order="keras"
    ).predictions
    rows = zip(table["probability"], table["predicted"], table["label"], strict=True)
    actual = [(score, *map(list(COLOURS).index, names)) for score, *names in rows]
    assert sorted(row[1:] for row in actual) == sorted(row[1:] for row in expected)
    np.testing.assert_allclose(
        sorted(table["probability"]), [row[0] for row in expected], atol=1e-4
    )
    assert ("red/000.png" in table["image"]) == keeps_names


def test_rejects_infinite_or_already_normalised_datasets(photos):
    standardised = make_scaled_loader(lambda x: 3 * tf.image.per_image_standardization(x))(photos)
    for dataset, settings, message in [
        (load_dataset(photos).repeat(), {}, "is infinite"),
        (standardised, {"preprocess": "0-1"}, "already normalised.*Pass unnormalised images"),
        (standardised.map(lambda x, y: (1000 * x, y)), {}, "matches no preset"),
    ]:
        with pytest.raises(convatlas.AtlasError, match=message):
            convatlas.analyse(make_colour_model(), dataset, **settings)


def test_path_list_preserves_order_and_labels(project):
    paths = [
        "images/red/016.png",
        Path("images/blue/000.png"),
        "images/gone.png",
        "images/green/008.png",
    ]
    table = convatlas.analyse("model.keras", paths, classes=COLOURS).predictions
    assert table["image"] == ["red/016.png", "blue/000.png", "gone.png", "green/008.png"]
    assert table["predicted"] == table["label"] == ["red", "blue", None, "green"]
    relabelled = convatlas.analyse("model.keras", paths, labels=[0, 1, 1, 1], classes=COLOURS)
    assert relabelled.predictions["label"] == ["blue", "green", "green", "green"]
    convatlas.report("model.keras", paths, classes=COLOURS)
    assert read_study()["per_image"]["predicted"] == [2, 0, 1]


def test_predictions_csv_has_bom_and_escapes_formulas(project):
    Path("images/red/016.png").rename("images/=1+1.png")
    Path("images/red/017.png").rename('images/blue/é, "q".png')
    convatlas.report("model.keras", "images", classes=["blue", "green", "red"], name="@home")
    assert Path("atlas/predictions.csv").read_bytes().startswith(b"\xef\xbb\xbfstudy,image,label,")
    rows = list(csv.DictReader(Path("atlas/predictions.csv").read_text("utf-8-sig").splitlines()))
    assert list(rows[0].values())[:4] == ["'@home", "'=1+1.png", "", "red"]
    assert [rows[9][key] for key in ("image", "label", "predicted")] == [
        'blue/é, "q".png',
        "blue",
        "red",
    ]
    per_image = read_study()["per_image"]
    assert (per_image["label"][:2], per_image["predicted"][:2]) == ([None, 0], [2, 0])
    assert [float(row["probability"]) for row in rows] == per_image["probability"]
    assert not list(Path("atlas/site").rglob("*.csv"))


def test_preserves_existing_predictions_csv(project):
    Path("predictions.csv").write_text("mine")
    for _ in range(2):
        convatlas.report("model.keras", "images", ".")
    assert Path("predictions.csv").read_text() == "mine"
    assert "blue/000.png" in Path("convatlas-predictions.csv").read_text()


def test_notices_are_listed_and_warn_once(project):
    shutil.copytree("images", "data/train")
    shutil.copytree("images", "data/test")
    Path("data/test/red/broken.png").write_text("no image")
    with pytest.warns(UserWarning, match="only the 25 of 49 in 'test'") as load_warnings:
        results = convatlas.analyse("model.keras", "data")
    with pytest.warns(UserWarning, match="Skipped test/red/broken.png") as scan_warnings:
        assert len(results.predictions["image"]) == 25
    assert results.notices == [str(warning.message) for warning in (*load_warnings, *scan_warnings)]
    assert {warning.filename for warning in (*load_warnings, *scan_warnings)} == {__file__}
