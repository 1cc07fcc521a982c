"""The analyses need only the `Backend` protocol: no TensorFlow, and no graph."""

import importlib.util
from dataclasses import replace

import keras
import numpy as np
import pytest
from helpers import read_study, require
from keras import layers
from model_reference import make_noise, run_study
from site_helpers import find_broken_links, read_article_text

import convatlas
from convatlas.network.loading.backend_factory import create_backend


@pytest.fixture
def model():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((40, 40, 3)),
            layers.Conv2D(8, 5, activation="relu", name="conv1"),
            layers.Conv2D(32, 3, dilation_rate=15, activation="relu", name="conv2"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(3),
        ]
    )


def use_backend(monkeypatch, backend):
    monkeypatch.setattr("convatlas.study.model.load_backend", lambda *_: backend)


def create_torch_backend(model):
    """With the weights and the feature maps of `model`."""
    require(importlib.util.find_spec("torch"), "PyTorch")
    import torch
    from torch import nn
    from torch_backend import TorchBackend

    convolutions = [nn.Conv2d(3, 8, 5), nn.ReLU(), nn.Conv2d(8, 32, 3, dilation=15), nn.ReLU()]
    module = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3))
    for parameter, weight in zip(module.parameters(), model.get_weights(), strict=True):
        parameter.data = torch.tensor(
            weight.transpose(3, 2, 0, 1) if weight.ndim == 4 else weight.T
        )
    info = create_backend(model).info
    maps = [replace(x, start_node=2 * i + 1, node=2 * i + 2) for i, x in enumerate(info.layers)]
    return TorchBackend(module.requires_grad_(False), replace(info, layers=maps, graph=None))


def test_model_without_graph_gets_every_page(model, monkeypatch, tmp_path):
    backend = create_backend(model)
    use_backend(monkeypatch, replace(backend, info=replace(backend.info, graph=None)))
    pixels = make_noise((40, 40, 3), 60)
    options = {"labels": np.arange(60) % 3, "photos": pixels[:2], "heatmap_layer": "conv1"}
    site = convatlas.report(model, pixels, tmp_path / "atlas", preprocess="0-1", **options).parent

    report = read_study(tmp_path / "atlas")
    assert report["per_image"]["predicted"] == np.argmax(model(pixels / 255), 1).tolist()
    assert [layer["name"] for layer in report["layers"]] == ["conv1", "conv2"]
    assert not list(find_broken_links(site))
    (directory,) = {page.parent for page in site.rglob("architecture.html")}
    for page in ("looks", "learns", "architecture"):
        assert f"{model.count_params():,} parameters" in read_article_text(
            directory / f"{page}.html"
        )
        assert "diagram" not in read_article_text(directory / f"{page}.html")


@pytest.mark.slow
def test_pytorch_backend_matches_tensorflow(model, monkeypatch):
    pixels, labels = make_noise((40, 40, 3), 60), np.arange(60) % 3
    options = {"preprocess": "0-1", "extras": True, "budget": 0.0001}
    expected = run_study(model, pixels, labels, **options)
    use_backend(monkeypatch, create_torch_backend(model))
    actual = run_study(model, pixels, labels, **options)

    def assert_close(first, second, tolerance=1e-4):
        np.testing.assert_allclose(first, second, atol=tolerance * np.abs(second).max())

    assert actual.key != expected.key  # so nothing came from the cache
    assert_close(actual.predictions.top_k.value, expected.predictions.top_k.value)
    assert_close(actual.thumbnails.heatmaps, expected.thumbnails.heatmaps)
    for first, second in zip(actual.layers, expected.layers, strict=True):
        np.testing.assert_array_equal(first.top.image, second.top.image)
        np.testing.assert_array_equal(first.top.cell, second.top.cell)
        np.testing.assert_array_equal(first.top.activation_mask, second.top.activation_mask)
    assert expected.layers[1].top.activation_mask.any()
    np.testing.assert_array_equal(actual.concepts[0].regions, expected.concepts[0].regions)
    maps = expected.photos[0].explanation.main.maps
    assert len(maps) == 9
    for method, values in maps.items():
        assert_close(actual.photos[0].explanation.main.maps[method], values, 0.01)
    for variant, values in expected.extras.classes.confidence.items():
        assert_close(actual.extras.classes.confidence[variant], values, 0.05)
    assert all((inputs.values > 0).any() for inputs in actual.extras.filters.values())
