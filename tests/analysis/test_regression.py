"""Regression on a model that outputs channel means, so every error has a closed form."""

from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import read_study
from keras import layers
from PIL import Image
from site_helpers import find_broken_links, read_article_text

import convatlas


def build_channel_mean_model(output_count=1):
    conv = layers.Conv2D(3, 1, activation="relu")
    head = [layers.GlobalAveragePooling2D(), dense := layers.Dense(output_count)]
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Rescaling(1 / 255), conv, *head])
    conv.set_weights([np.eye(3)[None, None], np.zeros(3)])
    dense.set_weights([255 * np.eye(3, output_count), np.zeros(output_count)])
    return model


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    """Write four images with red values 10, 20, 30 and 40, and a green value of 5."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for index, name in enumerate("abcd", 1):
        Image.new("RGB", (8, 8), (10 * index, 5, 0)).save(f"images/{name}.png")


def analyse_with_labels(csv_text, output_count=1, **settings):
    Path("labels.csv").write_text(csv_text, encoding="utf-8")
    return convatlas.analyse(
        build_channel_mean_model(output_count), "images", labels="labels.csv", **settings
    )


@pytest.mark.parametrize(
    "csv_text",
    [
        "file,age\na.png,-1\nb.png,20.5\nc.png,NA\nd.png,4e1",
        "file;age\na.png;\u22121\nb.png;20,5\nc.png;\nd.png;40,0",
        "a.png -1\nb.png 20.5\nd.png 40\nd.png 40",
    ],
)
def test_parses_locale_specific_numbers_and_missing_values(image_directory, csv_text):
    columns = analyse_with_labels(csv_text).predictions
    assert columns["true value"] == [-1, 20.5, None, 40]
    assert columns["error"] == pytest.approx([11, 0.5, None, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.png;1,200\nb.png;7", "thousands"),
        ("a.png;12\nb.png;7\nc.png;3 kg", "'3 kg' for 'c.png'"),
        ("a.png;850\nb.png;1.200\nc.png;2.500", r"point in '1\.200' could be a thousands"),
        ("a.png;3,5\nb.png;1.200", r"point in '1\.200'"),
        ("a.png;12\na.png;7", "conflicting values"),
    ],
)
def test_error_names_the_ambiguous_or_invalid_value(image_directory, rows, message):
    with pytest.raises(convatlas.AtlasError, match=message):
        analyse_with_labels(f"file;age\n{rows}")


@pytest.mark.parametrize("separator", [".", ","])
def test_infers_decimal_separator_from_other_rows(image_directory, separator):
    columns = analyse_with_labels(
        f"file;age\na.png;1{separator}200\nb.png;0{separator}125"
    ).predictions
    assert columns["true value"][:2] == [1.2, 0.125]


def test_reports_metrics_for_each_output(image_directory):
    results = analyse_with_labels(
        "file,g,r\na.png,5,12\nb.png,1,16", 2, head="values", label_column="r,g"
    )
    red, green = next(f for f in results.findings if f["kind"] == "regression-error")["outputs"]
    expected = {"mean_absolute": 3, "root_mean_square": 10**0.5, "bias": 1, "baseline": 2}
    assert red == pytest.approx(expected, abs=1e-4)
    assert green["mean_absolute"] == pytest.approx(2, abs=1e-4)


@pytest.mark.parametrize("offset", [0, 30])
def test_detects_error_slice_from_residuals(offset, tmp_path):
    rng = np.random.default_rng(0)
    pixels = rng.integers(60, 140, (400, 1, 1, 3)) + rng.integers(-40, 40, (400, 8, 8, 3))
    pixels[:40, ..., 2] = 250
    errors = rng.normal(0, 2, 400) + offset * (np.arange(400) < 40)
    labels = pixels[..., 0].mean((1, 2)) - errors
    page = convatlas.report(build_channel_mean_model(), np.uint8(pixels), tmp_path, labels=labels)
    study = read_study(tmp_path)
    assert study["mean_error"] == pytest.approx(np.abs(errors).mean(), abs=1e-4)
    findings = {finding["kind"]: finding for finding in study["findings"]}
    assert findings["regression-error"]["images"] == np.argsort(-np.abs(errors))[:24].tolist()
    assert sorted(findings.get("error-slice", {}).get("images", [])) == [*range(40 * bool(offset))]
    text = read_article_text(page.parent / study["name"].replace("_", "-") / "findings.html")
    assert f"is {np.abs(errors).mean():.3g}. The root mean square error" in text
    assert not study["notices"] and not find_broken_links(page.parent)
