"""Reference values computed by Keras itself, and helpers that compare a study with them."""

from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf

from convatlas.analysis.network import Network
from convatlas.analysis.tasks.registry import infer_task
from convatlas.inputs.images.arrays import ArrayImages
from convatlas.inputs.models.sources import ModelSource
from convatlas.inputs.preprocessing import Preprocessing
from convatlas.network.loading.backend_factory import create_backend
from convatlas.settings import StudySettings
from convatlas.study.compute import compute_studies
from convatlas.study.context import open_study


def make_noise(shape, count=5):
    return np.random.default_rng(1).integers(0, 256, (count, *shape), np.uint8)


def open_context(model, pixels, labels=None, **settings):
    """`model` is a Keras model, or any value of the MODEL argument."""
    is_spec = isinstance(model, str | Path)
    source = None if is_spec else ModelSource("object", "model", "model", target=model)
    study_settings = StudySettings(
        model=model if is_spec else "model", **{"preprocess": "none"} | settings
    )
    return open_study(
        study_settings, Path(), model=source, images=ArrayImages(pixels, labels, "images")
    )


def run_study(model, pixels, labels=None, **settings):
    """Compute a study, and attach its `context`, `network` and `pixels`."""
    context = open_context(model, pixels, labels, **settings)
    (study,), _ = compute_studies([context], [])
    vars(study).update(context=context, network=context.network, pixels=pixels)
    return study


def load_classifier(model, preprocess="none", head=None, **options):
    """Load `model` with a classification head."""
    backend = create_backend(model, **options).with_preprocessing(Preprocessing(preprocess))
    task = infer_task(backend.info.output, head, has_class_labels=True)
    return Network(backend.info, task, lambda: backend)


def perturb_weights(model):
    """Randomise batch norm parameters and biases, whose identity defaults would hide bugs."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if any(part in weight.name for part in ("gamma", "moving_variance")):
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
        elif any(part in weight.name for part in ("beta", "moving_mean", "bias")):
            weight.assign(rng.normal(0, 0.1, weight.shape))
    return model


def find_operation(model, path):
    for name in path.split("/"):
        children = [*getattr(model, "_operations", ()), *model._flatten_layers(False, False)]
        model = next(child for child in children if child.name == name)
    return model


def capture_activations(model, inputs, names):
    """Return the model's output and the activations of the layers in `names`."""
    activations, patches = {}, []
    for name in names:
        operation = find_operation(model, name)

        def spy(*args, _name=name, _call=operation.call, **kwargs):
            activations[_name] = _call(*args, **kwargs)
            return activations[_name]

        patches.append(mock.patch.dict(vars(operation), call=spy))
        patches[-1].start()
    try:
        output = model(tf.constant(inputs, tf.float32), training=False)
    finally:
        for patch in patches:
            patch.stop()
    return output, {name: np.asarray(tf.cast(activations[name], tf.float32)) for name in names}


def assert_top_k_matches_keras(study, model, inputs, tolerance=1e-4):
    """Assert that each filter's top-k values and positions match Keras' per-image maxima."""
    output, activations = capture_activations(
        model, inputs, [stats.layer.output_name for stats in study.layers]
    )
    for layer_stats in study.layers:
        reference, top = activations[layer_stats.layer.output_name], layer_stats.top
        assert reference.shape[1:] == (*layer_stats.layer.grid, layer_stats.layer.filter_count)
        allclose_options = {
            "rtol": 0,
            "atol": tolerance * np.abs(reference).max(),
            "err_msg": layer_stats.layer.name,
        }
        expected = -np.sort(-reference.max((1, 2)).T, axis=1)[:, : top.image.shape[1]]
        actual = np.where(top.image >= 0, top.value, 0)[:, : expected.shape[1]]
        np.testing.assert_allclose(actual, expected, **allclose_options)
        channel, rank = np.nonzero(top.image >= 0)
        at_positions = reference[top.image[channel, rank], *top.cell[channel, rank].T, channel]
        np.testing.assert_allclose(top.value[channel, rank], at_positions, **allclose_options)
    return output


def assert_analyses_are_finite(study):
    """Assert finite circuits and heat maps, and that a randomised copy is finite and differs."""
    for layer_stats in study.layers:
        assert not layer_stats.circuit or np.isfinite(layer_stats.circuit.contribution).all()
    assert study.photos
    for photo in study.photos:
        for maps in photo.explanation.main.maps.values():
            assert maps.shape[1:] == study.heatmap_layer.grid
            assert np.isfinite(maps).all()
    pixels, nodes = study.pixels[:1], [study.layers[0].layer.node]
    randomized, original = (
        network.backend.forward(pixels, nodes)
        for network in (study.network.with_random_weights(), study.network)
    )
    assert np.isfinite(randomized.output).all()
    assert not np.array_equal(randomized.feature_maps[0], original.feature_maps[0])
