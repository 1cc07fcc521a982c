"""Concepts, similar filters and argmax neighbourhoods, compared with Keras' activations."""

import keras
import numpy as np
import pytest
from keras import layers
from model_reference import capture_activations, run_study

FILTER_COLORS = np.random.default_rng(0).dirichlet(np.full(3, 0.3), 64)
CLASS_COLORS = 255 * np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]])


@pytest.fixture(scope="module")
def color_study():
    """(study, labels, activations). Each image has one square of its class's colour."""
    rng, labels = np.random.default_rng(0), np.arange(160) % 4
    pixels = rng.integers(0, 30, (160, 48, 48, 3))
    for image, label in zip(pixels, labels, strict=True):
        top, left = rng.integers(0, 36, 2)
        image[top : top + 12, left : left + 12] += (0.8 * CLASS_COLORS[label]).astype(int)
    keras.utils.set_random_seed(0)
    wide_conv = layers.Conv2D(64, 37, 4, "same", activation="relu", name="wide")
    body = [layers.Conv2D(3, 1, kernel_initializer="ones", name="first"), wide_conv]
    head = [layers.GlobalAveragePooling2D(), dense := layers.Dense(4, "softmax")]
    model = keras.Sequential([keras.Input((48, 48, 3)), *body, *head])
    body[0].set_weights([np.eye(3)[None, None], np.zeros(3)])
    kernel = np.zeros((37, 37, 3, 64))
    kernel[15:22, 15:22] = (FILTER_COLORS - 0.2).T / 49
    wide_conv.set_weights([kernel, np.zeros(64)])
    features = np.maximum((FILTER_COLORS - 0.2) @ CLASS_COLORS.T, 0)
    dense.set_weights([features / np.linalg.norm(features, axis=0), np.zeros(4)])
    study = run_study(model, np.uint8(pixels), labels, preprocess="0-1", circuits=False, top=4)
    return study, labels, capture_activations(model, pixels / 255, ["wide"])[1]["wide"]


def test_each_class_relies_on_the_concept_of_its_color(color_study):
    study, labels, _ = color_study
    (concepts,) = study.concepts
    assert study.predictions.accuracy == 1 and concepts.classes.tolist() == [0, 1, 2, 3]
    for label, concept in enumerate(concepts.reliance.index[:, 0]):
        assert set(labels[concepts.statistics.top.image[concept]]) == {label}
        assert (
            concepts.statistics.circuit.channel[concept, 0]
            in np.argsort(-FILTER_COLORS @ CLASS_COLORS[label])[:32]
        )


def test_regions_store_max_norm_position_and_top_filter(color_study):
    study, _, activations = color_study
    norms = np.linalg.norm(activations, axis=3)
    for image, regions in zip(range(160), study.concepts[0].regions, strict=True):
        rows, columns = np.divmod(regions[:, 0], 12)
        assert (rows // 4 * 3 + columns // 4).tolist() == list(range(9))
        max_norms = norms[image].reshape(3, 4, 3, 4).max((1, 3)).ravel()
        np.testing.assert_allclose(norms[image, rows, columns], max_norms, 1e-4)
        values = activations[image, rows, columns]
        np.testing.assert_allclose(values[range(9), regions[:, 2]], values.max(1), 0.01)


def test_large_patch_is_within_bounds_and_records_active_neighbors(color_study):
    study, _, activations = color_study
    top, receptive_field = study.layers[1].top, study.layers[1].layer.receptive_field
    corners = receptive_field.get_patch_corner(top.cell, (48, 48))
    assert corners.min() == 0 and corners.max() == 48 - 32
    for index, rank in np.argwhere(top.image >= 0):
        rows, columns = (
            np.clip(center + 2 * np.arange(-2, 3), 0, 11) for center in top.cell[index, rank]
        )
        neighborhood = activations[top.image[index, rank], rows[:, None], columns, index].ravel()
        is_active = top.activation_mask[index, rank] >> np.arange(25) & 1
        is_unambiguous = ~np.isclose(neighborhood, neighborhood[12] / 2, 1e-4)
        assert (is_active == (neighborhood >= neighborhood[12] / 2))[is_unambiguous].all()


def test_similar_filters_have_the_highest_correlation(color_study):
    study, _, activations = color_study
    correlations = np.corrcoef(activations.reshape(-1, 64).T) - np.eye(64)
    actual = correlations[range(64), study.layers[1].similar_filters.index[:, 0]]
    np.testing.assert_allclose(actual, correlations.max(1), atol=0.01)
