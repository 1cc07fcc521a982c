"""Scan records, compared with the per-photo explanations and with Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from model_reference import make_noise, open_context, perturb_weights, run_study

from convatlas.analysis.neighbours import find_nearest_neighbours
from convatlas.analysis.scanning.store import RecordStore
from convatlas.analysis.scanning.table import Column
from convatlas.analysis.statistics import TopK, l2_normalize
from convatlas.study import thumbnail_selection
from convatlas.study.scan import run_scan

INPUT_SHAPE = (18, 22, 3)


def build_random_model(seed):
    keras.utils.set_random_seed(seed)
    x = layers.Conv2D(5, 3, activation="relu")(pixels := keras.Input(INPUT_SHAPE))
    branches = [
        layers.Conv2D(6, 3, stride, activation="relu")(x) for stride in (1, 2)[: 1 + seed % 3 // 2]
    ]
    pool = layers.Flatten if seed % 2 else layers.GlobalAveragePooling2D
    pooled = [pool()(branch) for branch in branches]
    hidden = layers.Dense(8, "tanh")(layers.Concatenate()(pooled) if branches[1:] else pooled[0])
    return perturb_weights(keras.Model(pixels, [layers.Dense(12)(hidden), *branches]))


@pytest.mark.parametrize("seed", range(6))
def test_records_match_photo_explanations_and_keras(seed):
    model, pixels = build_random_model(seed), make_noise(INPUT_SHAPE, 9)
    labels = np.random.default_rng(seed).integers(0, 12, 9)
    study = run_study(model, pixels, labels, preprocess="0-1", label_order="from-0", circuits=False)
    details, predictions, heatmaps = (
        study.details,
        study.predictions.top_k,
        study.thumbnails.heatmaps,
    )
    assert study.thumbnails.indices.tolist() == list(range(9))
    with tf.GradientTape(persistent=True) as tape:
        logits, *branches = model(tf.constant(pixels / 255, tf.float32))
        target_logits = [
            tf.gather(logits, indices, batch_dims=1) for indices in (np.argmax(logits, 1), labels)
        ]
    probabilities = np.asarray(tf.nn.softmax(logits))
    np.testing.assert_array_equal(predictions.index, np.argsort(-probabilities)[:, :10])
    np.testing.assert_allclose(predictions.value, -np.sort(-probabilities)[:, :10], atol=1e-6)
    features = np.hstack([np.mean(branch, (1, 2)) for branch in branches])
    np.testing.assert_allclose(
        run_scan(study.context).columns.features.read_all(), features, atol=1e-5
    )
    similarity = (centred := l2_normalize(features - features.mean(0))) @ centred.T - 9 * np.eye(9)
    np.testing.assert_array_equal(details.neighbours, np.argsort(-similarity)[:, :6])

    is_wrong = probabilities.argmax(1) != labels
    for rank, target in enumerate(target_logits if len(branches) == 1 else ()):
        gradient = tape.gradient(target, branches[0]).numpy()
        gradient = gradient if seed % 2 else gradient.mean((1, 2), keepdims=True)
        expected = np.maximum(np.sum(gradient * branches[0], -1), 0)
        np.testing.assert_allclose(heatmaps[is_wrong, rank], expected[is_wrong], atol=1e-6)
    assert len(study.photos) >= 6
    for photo in study.photos:
        explanation, image = photo.explanation, photo.image
        ranks = [0, explanation.targets.tolist().index(labels[image])][: 1 + is_wrong[image]]
        maps = explanation.main.maps[study.default_method][ranks]
        np.testing.assert_allclose(heatmaps[image, : len(ranks)], maps, atol=1e-6)
        for rank, contributor in enumerate(explanation.main.contributors[0]):
            assert details.contributors.index[image, rank] == contributor.filter
            assert details.contributors.value[image, rank] == pytest.approx(
                contributor.fraction, abs=1e-4
            )


def test_store_drops_corrupt_and_truncated_records(tmp_path):
    store = RecordStore(path := tmp_path / "store", [("flag", bool), ("values", np.float64, (3,))])
    keys, values = [bytes([index]) * 16 for index in range(3)], np.eye(3)
    store.append(keys, values=values)
    content = path.read_bytes()
    for offset in range(store.dtype.itemsize):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 : -5])
        assert [row for _, row in store.find_rows(set(keys))] == [1]
    assert store.append(keys[2:], values=values[2:]).tolist() == [2]
    assert store.read_column("values", np.array([2, 1])).tolist() == [[0, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("seed", range(5))
def test_top_k_matches_stable_sort(seed):
    values = np.random.default_rng(seed).integers(0, 20, (3, 7, 90)).astype(float)
    np.testing.assert_array_equal(
        TopK.from_scores(values, 5).index, np.argsort(-values, kind="stable")[..., :5]
    )


def test_approximate_nearest_neighbors_have_high_recall():
    rng = np.random.default_rng(0)
    vectors = l2_normalize(rng.normal(size=(6000, 12)) @ rng.normal(size=(12, 64))).astype("f")
    actual = find_nearest_neighbours(vectors, np.arange(6000), 6).index[:500]
    expected = np.argsort(-vectors[:500] @ vectors.T)[:, 1:7]
    assert (
        np.mean(
            [
                np.isin(expected_row, actual_row)
                for expected_row, actual_row in zip(expected, actual, strict=True)
            ]
        )
        > 0.9
    )


def test_thumbnail_limit_prioritizes_misclassified_images(monkeypatch):
    monkeypatch.setattr(thumbnail_selection, "_estimate_capacity", lambda *_: 200)
    model, pixels = build_random_model(0), make_noise(INPUT_SHAPE, 400)
    labels = open_context(model, pixels, head="softmax").network.compute_logits(pixels).argmax(1)
    labels[misclassified := np.arange(5, 400, 13)] += 1
    study = run_study(model, pixels, labels % 12, label_order="from-0", circuits=False)
    assert len(study.thumbnails.indices) == 200 and set(misclassified) <= set(
        study.thumbnails.indices
    )


@pytest.mark.parametrize("row_count", [0, 1, 200])
def test_store_reads_unordered_rows_across_chunks(tmp_path, monkeypatch, row_count):
    monkeypatch.setattr("convatlas.analysis.scanning.store.CHUNK_BYTES", 300)
    store, rng = RecordStore(tmp_path / "store", [("values", int, (3,))]), np.random.default_rng(0)
    values = rng.integers(0, 1000, (90, 3))
    store.append([bytes(16)] * 90, values=values)
    rows = rng.integers(0, 90, row_count)
    np.testing.assert_array_equal(store.read_column("values", rows), values[rows])
    np.testing.assert_array_equal(store.read_column("values", rows, slice(2)), values[rows, :2])
    column = Column(
        lambda images: store.read_column("values", rows[images]), rows >= 0, store.chunk_size
    )
    chunks = list(column.iter_chunks())
    assert [image for images, _ in chunks for image in images] == list(range(row_count))
    for images, actual in chunks:
        np.testing.assert_array_equal(actual, values[rows[images]])
