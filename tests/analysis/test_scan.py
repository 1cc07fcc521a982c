"""The scan, compared with a brute-force sort of all activations."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import make_colour_images, make_colour_model, read_mosaics, read_study
from model_reference import capture_activations, run_study

import convatlas
from convatlas.errors import AtlasError
from convatlas.inputs.images.arrays import ArrayImages
from convatlas.inputs.images.loading import load_images
from convatlas.inputs.models.sources import BUNDLED_MODEL_PATH
from convatlas.network.execution.compilation import compile_function
from convatlas.structure.model import ModelInfo


@pytest.fixture(scope="module")
def tiles():
    return load_images("demo:tiles", None).array[::12]


@pytest.fixture(scope="module")
def reference_activations(tiles):
    import keras

    names = [f"relu{depth}" for depth in range(1, 7)]
    return capture_activations(keras.models.load_model(BUNDLED_MODEL_PATH), tiles, names)[1]


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVATLAS_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("batch_size", [1, 7, 64, 500])
def test_top_k_matches_brute_force(
    batch_size, tiles, reference_activations, monkeypatch, empty_cache
):
    monkeypatch.setattr(ModelInfo, "scan_batch_size", batch_size)
    for statistics in run_study("cifar10-cnn", tiles, circuits=False, photos="none").layers:
        values, top = reference_activations[statistics.layer.output_name], statistics.top
        flat = values.reshape(len(tiles), -1, statistics.layer.filter_count)
        max_activations = flat.max(1).T
        order = np.argsort(-max_activations, axis=1, kind="stable")[:, :16]
        expected_values = np.take_along_axis(max_activations, order, 1)
        np.testing.assert_allclose(top.value, expected_values, atol=1e-4)
        # Rounding may swap two images or positions, but only if their values are nearly equal.
        channel, rank = np.nonzero(top.image >= 0)
        image, position = top.image[channel, rank], top.cell[channel, rank]
        np.testing.assert_allclose(
            values[image, *position.T, channel], expected_values[channel, rank], atol=1e-4
        )
        assert np.mean(image == order[channel, rank]) > 0.995
        argmax_positions = flat.argmax(1)[image, channel]
        assert (
            np.mean(np.ravel_multi_index(position.T, statistics.layer.grid) == argmax_positions)
            > 0.995
        )

        np.testing.assert_allclose(statistics.image_rate, (max_activations > 0).mean(1), atol=0.01)
        np.testing.assert_allclose(statistics.firing_rate, (flat > 0).mean((0, 1)), atol=0.05)
        start, width, counts = vars(statistics.histograms[3]).values()
        expected = np.histogram(max_activations[3], start + width * np.arange(len(counts) + 1))[0]
        assert sum(counts) == len(tiles) and np.abs(counts - expected).sum() <= 2


def test_compiled_function_serializes_concurrent_calls():
    """Concurrent calls corrupt the state of oneDNN's fused kernels in a residual network."""
    import tensorflow as tf

    active_calls, concurrency_counts = [], []

    def record_concurrency(x):
        active_calls.append(x)
        time.sleep(0.02)
        concurrency_counts.append(len(active_calls))
        return active_calls.pop()

    function = compile_function(lambda x: tf.numpy_function(record_concurrency, [x], tf.float32))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(function, np.zeros((8, 1), np.float32)))
    assert concurrency_counts == [1] * 8


def test_ties_break_by_image_index_then_position():
    pixels = np.zeros((20, 16, 16, 3), np.uint8)
    pixels[2:, [9, 4, 4], [1, 12, 7], 2] = 255
    top = run_study(make_colour_model(), pixels).layers[0].top
    assert top.image[0].tolist() == list(range(2, 18))
    assert top.cell[0].tolist() == [[4, 7]] * 16
    assert top.counts[1] == 0


def test_mosaics_match_the_crops_in_report_json(tiles, tmp_path):
    convatlas.report("cifar10-cnn", tiles, tmp_path, photos="none", circuits=False)
    padded = np.pad(tiles, [(0, 0), (32, 32), (32, 32), (0, 0)], constant_values=128)
    layers = read_study(tmp_path)["layers"]
    assert [layer["field"][0] for layer in layers] == [3, 5, 10, 14, 24, 32]
    for layer in layers:
        size, top = layer["field"][0], layer["top"]
        mosaics = read_mosaics(tmp_path / "site" / "cifar10-cnn" / f"layer-{layer['name']}.html")
        actual = (
            mosaics.reshape(-1, 4, size, 4, size, 3).swapaxes(2, 3).reshape(-1, 16, size, size, 3)
        )
        expected = np.full_like(actual, 128)
        for index, patches in enumerate(zip(top["image"], top["cell"], strict=True)):
            for rank, (image, position) in enumerate(zip(*patches, strict=True)):
                row, column = 32 + np.multiply(position, layer["stride"]) + layer["offset"]
                expected[index, rank] = padded[image, row : row + size, column : column + size]
        np.testing.assert_array_equal(actual, expected)


def test_interrupted_scan_resumes_to_identical_results(monkeypatch, tmp_path, capsys):
    model, (pixels, _) = make_colour_model(), make_colour_images(100)

    def compute_results():
        study = run_study(model, pixels)
        return [
            study.predictions.confidence,
            *(vars(statistics.top) for statistics in study.layers),
        ]

    expected = compute_results()
    monkeypatch.setenv("CONVATLAS_CACHE", str(tmp_path))
    read, batch_starts = ArrayImages.read_batch, []

    def interrupt_fifth_read(self, indices, *arguments):
        batch_starts.append(indices[0])
        if len(batch_starts) == 5:
            raise KeyboardInterrupt
        return read(self, indices, *arguments)

    monkeypatch.setattr(ArrayImages, "read_batch", interrupt_fifth_read)
    with pytest.raises(KeyboardInterrupt):
        compute_results()
    np.testing.assert_equal(compute_results(), expected)
    assert batch_starts[5] > 0 and "images are known from the cache" in capsys.readouterr().err


def test_rejects_model_with_nan_weights():
    model = make_colour_model()
    model.set_weights([model.get_weights()[0] * np.nan, *model.get_weights()[1:]])
    with pytest.raises(AtlasError, match="NaN"):
        _ = run_study(model, make_colour_images()[0]).layers
