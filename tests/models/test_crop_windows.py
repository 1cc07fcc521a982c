"""Gradients computed on one position's crop windows equal those on the full image."""

import numpy as np
import pytest
import tensorflow as tf
from model_reference import make_noise, perturb_weights
from random_graphs import RandomGraph

from convatlas.analysis.filters.contributions import compile_contributions
from convatlas.network.loading.backend_factory import create_backend
from convatlas.structure.cropped_subgraph import build_cropped_subgraph


@pytest.mark.parametrize("seed", range(8))
def test_contributions_match_full_image_at_corners_edges_and_interior(seed):
    backend = create_backend(
        perturb_weights(RandomGraph(seed, linear=False, size_range=(25, 40), depth=5).model)
    )
    graph, rng = backend.graph, np.random.default_rng(seed)
    *earlier, layer = backend.info.layers
    subgraph = build_cropped_subgraph(
        graph, layer, [other.node for other in earlier[: 1 + seed % 3]]
    )
    pixels = tf.constant(make_noise(backend.info.input_shape, 1) / np.float32(255))
    activations = backend.forward(pixels, subgraph.sources).feature_maps
    rows, columns = ([0, 1 % size, size // 2, size - 1] for size in layer.grid)
    positions = np.array([(row, column) for row in rows for column in columns])
    filters, origins = (
        rng.integers(layer.filter_count, size=len(positions)),
        subgraph.get_origin(positions),
    )
    crops = [
        np.stack([subgraph.crop_source(i, x[0], origin) for origin in origins])
        for i, x in enumerate(activations)
    ]
    targets = np.column_stack([positions - origins, filters]).astype(np.int32)
    actual = compile_contributions(backend, graph, subgraph, "float32")(targets, *crops)

    inputs = [tf.repeat(values, len(positions), 0) for values in activations]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = backend.run_subgraph(
            dict(zip(subgraph.sources, inputs, strict=True)), layer.node, pre_activation=True
        )
        selected = tf.gather_nd(output, np.column_stack([positions, filters]), batch_dims=1)
    gradients = tape.gradient(selected, inputs, unconnected_gradients="zero")
    expected = np.hstack([np.sum(x * g, (1, 2)) for x, g in zip(inputs, gradients, strict=True)])
    np.testing.assert_allclose(actual, expected, atol=1e-4)
