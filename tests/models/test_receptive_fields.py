"""Receptive field sizes, strides and offsets match the support of the input gradient."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from random_graphs import RandomGraph

from convatlas.network.loading.backend_factory import create_backend
from convatlas.network.training.architecture import build_six_layer_network
from convatlas.structure.receptive_field import ReceptiveField


def measure_support(model, name, positions):
    """Return, per position, the [[top, left], [bottom, right]] (exclusive) of nonzero gradients."""
    operation = next(op for op in model.operations if op.name == name)
    submodel = keras.Model(model.inputs[0], operation.output)

    # Graph mode skips the kernel gradients, which crash oneDNN on some shapes.
    @tf.function(autograph=False)
    def compute_gradients(pixels):
        return tf.gradients(
            tf.gather_nd(submodel(pixels), np.array(positions), batch_dims=1), pixels
        )[0]

    gradients = compute_gradients(tf.ones((len(positions), *model.input_shape[1:]))).numpy()
    supports = [np.argwhere(g.any(-1)) for g in gradients]
    return [
        np.array([indices.min(0), indices.max(0) + 1]) if len(indices) else None
        for indices in supports
    ]


def get_field_bounds(field, position):
    start = field.offset + np.array(position) * field.stride
    return np.array([start, start + field.size])


def build_model(shape, *operations):
    x = pixels = keras.Input(shape)
    for operation in operations:
        x = operation(x)
    x = layers.Conv2D(2, 3, padding="same", kernel_initializer="ones", name="last")(x)
    return keras.Model(pixels, layers.GlobalAveragePooling2D()(x))


def find_last_layer(model):
    return create_backend(model).info.layers[-1]


def test_six_layer_network_has_the_expected_receptive_fields():
    conv_layers = create_backend(build_six_layer_network((32, 32, 3), 10)).info.layers
    assert [layer.receptive_field.size.tolist() for layer in conv_layers] == [
        [n, n] for n in (3, 5, 10, 14, 24, 32)
    ]
    assert (conv_layers[2].name, conv_layers[2].output_name) == ("conv3", "relu3")
    assert conv_layers[2].receptive_field.to_lists() == [[10, 10], [2, 2], [-4, -4]]


@pytest.mark.parametrize("seed", range(20))
def test_random_graph_fields_match_gradient_support(seed):
    model = RandomGraph(seed, linear=True, size_range=(150, 180), depth=4).model
    conv_layers = create_backend(model).info.layers
    for layer in (conv_layers[len(conv_layers) // 2], conv_layers[-1]):
        center = np.array(layer.grid) // 2
        positions = [center, center - 1, center * 0, np.array(layer.grid) - 1]
        supports = measure_support(model, layer.output_name, positions)
        for position, support in zip(positions[:2], supports, strict=False):
            np.testing.assert_array_equal(
                get_field_bounds(layer.receptive_field, position), support
            )
        # At the border, part of the receptive field is padding.
        for position, support in zip(positions[2:], supports[2:], strict=True):
            start, end = get_field_bounds(layer.receptive_field, position)
            assert support is None or (np.all(start <= support[0]) and np.all(support[1] <= end))


def pad_reflect(x):
    return tf.pad(x, [(0, 0), (3, 1), (2, 2), (0, 0)], "REFLECT")


@pytest.mark.parametrize(
    "operation",
    [
        layers.Lambda(pad_reflect),
        layers.Lambda(lambda x: x[:, 1::2, 2::3]),
        layers.Lambda(lambda x: tf.nn.space_to_depth(x, 2)),
        layers.Lambda(lambda x: tf.nn.avg_pool2d(x, 3, 2, "SAME")),
        layers.CenterCrop(20, 30),
        layers.Resizing(24, 30),
        layers.Resizing(24, 24, crop_to_aspect_ratio=True),
        layers.Resizing(48, 60),
    ],
)
def test_padding_slicing_and_resizing_fields_are_exact(operation):
    model = build_model((48, 60, 3), operation)
    layer = find_last_layer(model)
    positions = [(6, 7), (12, 9)]
    for position, support in zip(positions, measure_support(model, "last", positions), strict=True):
        np.testing.assert_array_equal(get_field_bounds(layer.receptive_field, position), support)


@pytest.mark.parametrize(
    "operation",
    [
        layers.Resizing(37, 23),
        layers.Resizing(70, 100),
        layers.Resizing(47, 59),
        layers.Resizing(20, 20, crop_to_aspect_ratio=True),
        layers.Resizing(21, 21, pad_to_aspect_ratio=True),
        layers.Resizing(23, 29, interpolation="nearest"),
        layers.Resizing(20, 25, interpolation="bicubic"),
        layers.Resizing(20, 25, antialias=True),
        layers.UpSampling2D(2),
        layers.Conv2DTranspose(2, 3, 2, "same", kernel_initializer="ones"),
    ],
)
def test_fractional_stride_fields_are_within_tolerance(operation):
    model = build_model((48, 60, 3), operation)
    layer = find_last_layer(model)
    positions = [(5, 4), np.array(layer.grid) // 2, np.array(layer.grid) - 6]
    for position, support in zip(positions, measure_support(model, "last", positions), strict=True):
        np.testing.assert_allclose(
            get_field_bounds(layer.receptive_field, position), support, atol=1.5
        )


def test_dense_layer_gives_a_global_receptive_field():
    model = build_model((16, 16, 3), layers.Flatten(), layers.Dense(64), layers.Reshape((8, 8, 1)))
    start, end = get_field_bounds(find_last_layer(model).receptive_field, (0, 7))
    assert np.all(start <= 0) and np.all(end >= 16)


def test_patch_is_the_receptive_field_or_its_center_crop():
    small, large = ReceptiveField.create(10, 2, -4), ReceptiveField.create(435, 32, -217)
    assert small.get_patch_size((32, 32)).tolist() == [10, 10]
    assert small.get_patch_corner((0, 3), (32, 32)).tolist() == [-4, 2]
    assert large.get_patch_size((224, 224)).tolist() == [112, 112]
    assert large.get_patch_corner((3, 3), (224, 224)).tolist() == [40, 40]
