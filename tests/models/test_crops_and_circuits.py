"""Activations and circuits computed on crops equal those computed on the full image."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from model_reference import (
    assert_top_k_matches_keras,
    capture_activations,
    make_noise,
    perturb_weights,
    run_study,
)
from random_graphs import RandomGraph

from convatlas.analysis.filters import circuits
from convatlas.network.loading.backend_factory import create_backend
from convatlas.structure.cropped_subgraph import build_cropped_subgraph


def assert_crops_are_exact(model, interval):
    """Stop at every `interval`-th layer, and return how many subgraphs were cropped."""
    backend = create_backend(model)
    graph, conv_layers = backend.graph, backend.info.layers
    pixels = make_noise(backend.info.input_shape, 1) / np.float32(255)
    _, reference = capture_activations(model, pixels, [layer.output_name for layer in conv_layers])
    activations = {0: pixels} | {layer.node: reference[layer.output_name] for layer in conv_layers}
    cropped_count = 0
    for layer in conv_layers:
        subgraph = build_cropped_subgraph(
            graph, layer, [other.node for other in conv_layers[::interval]]
        )
        positions = np.argwhere(np.ones(layer.grid))
        origins, crop_indices = np.unique(
            subgraph.get_origin(positions), axis=0, return_inverse=True
        )
        inputs = {
            source: tf.constant(
                np.stack([subgraph.crop_source(i, activations[source][0], o) for o in origins])
            )
            for i, source in enumerate(subgraph.sources)
        }
        values = backend.run_subgraph(inputs, layer.node)
        assert tuple(values.shape[1:3]) == tuple(subgraph.grid)
        actual = values.numpy()[crop_indices, *(positions - origins[crop_indices]).T]
        np.testing.assert_allclose(actual, activations[layer.node][0][*positions.T], atol=1e-4)
        cropped_count += len(origins) > 1
    return cropped_count


@pytest.mark.parametrize("seed", range(16))
def test_crops_are_exact_at_every_position(seed):
    model = perturb_weights(RandomGraph(seed, linear=False, size_range=(25, 40), depth=5).model)
    assert assert_crops_are_exact(model, interval=1 + seed % 3)


@pytest.mark.parametrize(
    "make_layers",
    [
        lambda: [layers.Cropping2D(2)],
        lambda: [layers.Cropping2D(2), layers.ZeroPadding2D(2)],
        lambda: [layers.MaxPooling2D(), layers.PReLU()],
        lambda: [layers.MaxPooling2D(), layers.BatchNormalization(axis=1)],
        lambda: [layers.MaxPooling2D(), layers.GroupNormalization(2)],
        lambda: [layers.MaxPooling2D(), layers.LayerNormalization()],
        lambda: [layers.UpSampling2D()],
    ],
)
def test_crops_are_exact_with_position_dependent_layers(make_layers):
    model = keras.Sequential(
        [
            keras.Input((14, 17, 3)),
            layers.Conv2D(4, 3, activation="relu"),
            *make_layers(),
            layers.Conv2D(4, 3, padding="same"),
            layers.GlobalAveragePooling2D(),
        ]
    )
    assert_crops_are_exact(perturb_weights(model), interval=1)


class ReferenceNetwork:
    """A network defined both as a Keras model and as per-layer pre-activation functions."""

    def __init__(self):
        keras.utils.set_random_seed(0)
        self.conv = {n: layers.Conv2D(4, 3, padding="same", name=n) for n in "abcd"}
        self.conv["e"] = layers.Conv2D(3, 2, 2, activation="relu", name="e")
        self.norm = {n: layers.BatchNormalization() for n in "abcd"}
        self.pool = layers.MaxPooling2D(3, 2, "same")
        pixels = keras.Input((22, 19, 3))
        values = {"pixels": pixels}
        for name, pre_activation in self.get_pre_activations().items():
            x = pre_activation(values)
            values[name] = x if name in ("c", "both") else layers.ReLU(name=f"{name}_out")(x)
        x = self.conv["e"](values["both"])
        self.model = perturb_weights(keras.Model(pixels, layers.GlobalAveragePooling2D()(x)))

    def get_pre_activations(self):
        def apply_conv_norm(name, x):
            return self.norm[name](self.conv[name](x))

        return {
            "a": lambda v: apply_conv_norm("a", v["pixels"]),
            "b": lambda v: apply_conv_norm("b", self.pool(v["a"])),
            "c": lambda v: apply_conv_norm("c", v["b"]),
            "sum": lambda v: layers.Add(name="sum")([v["b"], v["c"]]),
            "d": lambda v: apply_conv_norm("d", v["sum"]),
            "both": lambda v: layers.Concatenate(name="both")([v["sum"], v["d"]]),
        }


@pytest.mark.parametrize("scanned", [["all"], ["a", "sum"], ["b", "d"]])
@pytest.mark.parametrize(("min_pool_size", "patch_count"), [(64, 4), (0, 2)])
def test_contributions_are_activation_times_gradient(
    scanned, min_pool_size, patch_count, monkeypatch
):
    """With `min_pool_size` 0, a quarter of the 7 images is used, which rounds up to 2 patches."""
    monkeypatch.setattr(circuits, "MIN_POOL_SIZE", min_pool_size)
    network, pixels = ReferenceNetwork(), make_noise((22, 19, 3), 7)
    study = run_study(network.model, pixels, preprocess="0-1", layers=scanned)
    assert_top_k_matches_keras(study, network.model, pixels / 255)
    last = network.conv["e"]
    pre_activations = network.get_pre_activations() | {
        "e": lambda v: last.convolution_op(v["both"], last.kernel)
    }
    layers_by_node = {stats.layer.node: stats.layer for stats in study.layers}
    _, reference = capture_activations(
        network.model, pixels / 255, [layer.output_name for layer in layers_by_node.values()]
    )
    assert not study.layers[0].circuit

    for stats in study.layers[1:]:
        name, circuit = stats.layer.name, stats.circuit
        inputs = {
            layer.name: tf.constant(reference[layer.output_name])
            for layer in layers_by_node.values()
        }
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(inputs)
            values = {"pixels": tf.constant(pixels / 255, tf.float32)}
            for key, pre_activation in pre_activations.items():
                x = pre_activation(values)
                if key == name:
                    break
                values[key] = inputs.get(key, x if key in ("c", "both") else tf.nn.relu(x))
        counts = (circuit.ranks >= 0).sum(1)
        assert counts.max() == patch_count
        assert ((counts > 0) == (stats.top.counts > 0)).all()
        for index, count in enumerate(counts):
            upstream = np.zeros(x.shape, np.float32)
            ranks = circuit.ranks[index, :count]
            upstream[stats.top.image[index, ranks], *stats.top.cell[index, ranks].T, index] = 1
            gradients = tape.gradient(x, inputs, tf.constant(upstream / max(int(count), 1)), "zero")
            contributions = {key: np.sum(inputs[key] * gradients[key], (0, 1, 2)) for key in inputs}
            pairs = zip(circuit.node[index], circuit.channel[index], strict=True)
            expected = [
                contributions[layers_by_node[node].name][channel] for node, channel in pairs
            ]
            np.testing.assert_allclose(circuit.contribution[index], expected, atol=1e-4)
            max_contribution = max(contribution.max() for contribution in contributions.values())
            assert max(expected[0], 0) == pytest.approx(max_contribution, abs=1e-4)
