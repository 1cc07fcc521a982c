"""A rebuild after any edit equals a cold build, and bfloat16 preserves the predictions."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import read_files, read_study, save_class_directories
from keras import layers
from PIL import Image

import convatlas
from convatlas.analysis.scanning.image_cache import ImageCache
from convatlas.hardware import has_bfloat16
from convatlas.inputs.images.loading import load_images


def assert_nested_close(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(actual, dict | list):
        items = [
            list(tree.items() if isinstance(tree, dict) else enumerate(tree))
            for tree in (actual, expected)
        ]
        for (key, value), (expected_key, expected_value) in zip(*items, strict=True):
            assert key == expected_key
            assert_nested_close(value, expected_value)
    else:
        assert actual == (
            pytest.approx(expected, 1e-4, 1e-5) if isinstance(actual, float) else expected
        )


@pytest.fixture
def scan_counts(monkeypatch):
    """The number of images that each scan pass read."""
    counts, stream = [], ImageCache.stream
    monkeypatch.setattr(
        ImageCache,
        "stream",
        lambda self, indices, batch_size: (
            counts.append(len(indices)) or stream(self, indices, batch_size)
        ),
    )
    return counts


@pytest.mark.slow
def test_rebuild_after_random_edits_equals_cold_build(tmp_path, monkeypatch, scan_counts):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    body = [layers.Conv2D(n, 3, 2, activation="relu") for n in (8, 32)]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")]
    keras.Sequential([keras.Input((24, 24, 3)), layers.Rescaling(1 / 255), *body, *head]).save(
        "net.keras"
    )
    rng = np.random.default_rng(0)
    save_class_directories(
        Path("images"), rng.integers(0, 256, (300, 24, 24, 3), np.uint8), np.arange(300) % 3
    )

    def build(output_directory, cache, **settings):
        monkeypatch.setenv("CONVATLAS_CACHE", str(tmp_path / cache))
        convatlas.report("net.keras", "images", output_directory, label_order="keras", **settings)
        return read_study(output_directory)

    build("warm", "kept")
    for iteration, top in enumerate((16, 16, 9)):
        removed, changed, moved, copied = rng.choice(
            sorted(Path("images").rglob("*.png")), 4, False
        )
        removed.unlink()
        moved.rename(Path("images", rng.choice(["red", "blue"]), f"moved-{iteration}.png"))
        shutil.copyfile(copied, f"images/green/copy-{iteration}.png")
        for file in (changed, f"images/blue/added-{iteration}.png"):
            Image.fromarray(rng.integers(0, 256, (24, 24, 3), np.uint8)).save(file)
        scan_counts.clear()
        warm = build("warm", "kept", top=top)
        assert sum(scan_counts) < 12
        assert_nested_close(warm, build("cold", f"empty-{iteration}", top=top))
        assert read_files("warm/site", "*.png") == read_files("cold/site", "*.png")


@pytest.mark.skipif(not has_bfloat16(), reason="needs a CPU with bfloat16")
def test_bfloat16_changes_activations_but_not_predictions(tmp_path):
    images = load_images("demo:tiles", Path())
    tiles = np.stack([images.decode(index).pixels for index in range(0, len(images), 3)])
    for precision in ("bfloat16", "float32"):
        convatlas.report("cifar10-cnn", tiles, tmp_path / precision, precision=precision)
    approximate, exact = (read_study(tmp_path / result) for result in ("bfloat16", "float32"))
    assert approximate["settings"]["precision"] == "bfloat16"
    assert approximate["per_image"]["predicted"] == exact["per_image"]["predicted"]
    max_activations = [
        [row[0] for row in result["layers"][3]["top"]["value"] if row]
        for result in (approximate, exact)
    ]
    assert max_activations[0] != max_activations[1] and max_activations[0] == pytest.approx(
        max_activations[1], 0.05
    )

    maps = [
        convatlas.analyse("cifar10-cnn", tiles[:300], precision=p).heatmaps()
        for p in ("bfloat16", "float32")
    ]
    assert [result.title for result in maps[0]] == [result.title for result in maps[1]]


def test_unsupported_bfloat16_falls_back_to_float32_with_notice(project, cli, monkeypatch):
    monkeypatch.setattr("convatlas.study.context.has_bfloat16", lambda: False)
    assert "not bfloat16" in cli("report", "model.keras", "images", "--precision", "bfloat16").err
    assert read_study()["settings"]["precision"] == "float32"
