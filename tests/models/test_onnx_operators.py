"""Compares each converted operator with ONNX's reference evaluator."""

import numpy as np
import pytest
import tensorflow as tf
from onnx_graphs import OnnxGraph
from scipy.special import softmax

from convatlas import AtlasError
from convatlas.inputs.models.onnx_files import OnnxModel
from convatlas.network.loading.backend_factory import create_backend
from convatlas.network.onnx.resizing import COORDINATE_MODES, ROUNDING_MODES

INPUTS = np.random.default_rng(1).normal(size=(2, 3, 13, 16))
UNIT_PADS = [1] * 4


def make_norm_weights(g, count=8):
    return (
        g.make_noise(count),
        g.make_noise(count),
        g.make_noise(count),
        g.make_noise(count) ** 2 + 0.5,
    )


def shuffle_channels(g, x):
    grouped = g.Transpose(g.Reshape(x, [1, 2, 4, 13, 16]), perm=[0, 2, 1, 3, 4])
    return g.Reshape(grouped, [1, 8, 13, 16])


def add_group_norm(g, x):
    normed = g.InstanceNormalization(g.Reshape(x, [0, 2, -1]), np.ones(2), np.zeros(2))
    return g.Mul(g.Reshape(normed, g.Shape(x)), g.make_noise(8, 1, 1))


def add_channels_last_dense(g, x):
    normed = g.LayerNormalization(
        g.Transpose(x, perm=[0, 2, 3, 1]), g.make_noise(8), g.make_noise(8)
    )
    return g.Transpose(g.MatMul(normed, g.make_noise(8, 8)), perm=[0, 3, 1, 2])


def add_standardized_conv(g, x):
    kernel = g.BatchNormalization(g.make_noise(1, 8, 72), *make_norm_weights(g))
    return g.Conv(x, g.Reshape(kernel, [8, 8, 3, 3]))


def gather_positions(g, x):
    """As PyTorch exports adaptive pooling."""
    indices = np.stack(np.meshgrid([0, 5, 12], [-1, 3], indexing="ij"), -1)
    return g.Transpose(g.GatherND(g.Transpose(x, perm=[2, 3, 0, 1]), indices), perm=[2, 3, 0, 1])


def shuffle_through_batch_axis(g, x):
    """The channel shuffle of the original ShuffleNetV2 code."""
    pairs = g.Transpose(g.Reshape(x, [4, 2, -1]), perm=[1, 0, 2])
    halves = g.Reshape(pairs, [2, -1, 4, 13, 16])
    return g.Concat(g.Gather(halves, 1), g.Gather(halves, 0), axis=1)


def upsample_with_tile(g, x):
    """As Keras exports UpSampling2D."""
    rows = g.Transpose(g.Tile(g.Unsqueeze(x, [3]), [1, 1, 1, 2, 1]), perm=[0, 2, 3, 4, 1])
    columns = g.Tile(g.Unsqueeze(g.Reshape(rows, [1, 26, 16, 8]), [3]), [1, 1, 1, 3, 1])
    return g.add_conv(g.Transpose(g.Reshape(columns, [1, 26, 48, 8]), perm=[0, 3, 1, 2]), size=1)


WINDOW_CASES = {
    "shuffle through the batch axis": shuffle_through_batch_axis,
    "strided": lambda g, x: g.add_conv(x, strides=[2, 2], pads=UNIT_PADS),
    "asymmetric pads": lambda g, x: g.add_conv(x, strides=[2, 1], pads=[0, 2, 1, 0]),
    "same lower": lambda g, x: g.add_conv(x, size=2, auto_pad="SAME_LOWER"),
    "dilated": lambda g, x: g.add_conv(x, dilations=[2, 2], pads=[2] * 4),
    "dilated, strided": lambda g, x: g.add_conv(x, dilations=[2, 2], strides=[2, 2], pads=[2] * 4),
    "grouped": lambda g, x: g.add_conv(x, group=2),
    "depthwise": lambda g, x: g.add_conv(x, filters=16, group=8, strides=[2, 2], pads=UNIT_PADS),
    "average": lambda g, x: g.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], pads=UNIT_PADS),
    "count_include_pad": lambda g, x: g.AveragePool(
        x, kernel_shape=[3, 3], pads=UNIT_PADS, count_include_pad=1
    ),
    "pad": lambda g, x: g.Pad(x, [0, 0, 2, 1, 0, 0, 0, 3], mode="reflect"),
    "slice": lambda g, x: g.Slice(x, [1, 2], [99, -1], [2, 3], [2, 3]),
    "shuffle": shuffle_channels,
    "split": lambda g, x: g.Concat(*g.Split(x, [3, 5], axis=1, outputs=2)[::-1], axis=1),
    "channels-last dense": add_channels_last_dense,
    "standardised kernel": add_standardized_conv,
}
OTHER_CASES = {
    "upsampling with Tile": upsample_with_tile,
    "clip above 100": lambda g, x: g.Clip(g.Mul(x, 200.0), 0.0, 120.0),
    "selu": lambda g, x: g.Selu(x, alpha=0.5, gamma=3.0),
    "celu": lambda g, x: g.Celu(x, alpha=0.3),
    "LRN of even size": lambda g, x: g.LRN(x, size=4, alpha=0.5),
    "negative pad": lambda g, x: g.Pad(x, [0, 0, -2, 1, 0, 0, 1, -3]),
    "circular pad": lambda g, x: g.Pad(x, [0, 0, 2, 1, 0, 0, 1, 3], mode="wrap"),
    "symmetric resize": lambda g, x: g.Resize(
        x,
        "",
        [1, 1, 1.7, 0.6],
        mode="linear",
        coordinate_transformation_mode="half_pixel_symmetric",
    ),
    "aspect ratio": lambda g, x: g.Resize(
        x, "", "", [20, 9], axes=[2, 3], keep_aspect_ratio_policy="not_smaller"
    ),
    "max": lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=UNIT_PADS),
    "ceil": lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    "transposed": lambda g, x: g.ConvTranspose(
        x, g.make_noise(8, 4, 3, 3), strides=[2, 2], pads=UNIT_PADS
    ),
    "nearest": lambda g, x: g.Resize(x, "", [1, 1, 2.0, 1.5]),
    "linear": lambda g, x: g.Resize(x, "", "", [1, 8, 20, 9], mode="linear"),
    "batch norm": lambda g, x: g.BatchNormalization(x, *make_norm_weights(g)),
    "instance norm": lambda g, x: g.InstanceNormalization(x, *make_norm_weights(g)[:2]),
    "group norm": add_group_norm,
    "gate": lambda g, x: g.Mul(x, g.HardSigmoid(g.add_conv(g.ReduceMean(x, [2, 3]), size=1))),
    "softmax": lambda g, x: g.Softmax(x, axis=1),
    "GatherND": lambda g, x: g.add_conv(gather_positions(g, x), size=1),
    "where": lambda g, x: g.Where(g.Greater(x, 0.5), x, g.Neg(x)),
    "prelu": lambda g, x: g.PRelu(x, g.make_noise(8, 1, 1)),
    "chained activations": lambda g, x: g.Mish(g.Selu(g.Elu(g.LeakyRelu(g.Celu(x, alpha=2.0))))),
}
DECOMPOSED_ACTIVATIONS = {
    "silu": lambda g, x: g.Mul(x, g.Sigmoid(x)),
    "relu6": lambda g, x: g.Clip(x, 0.0, 6.0),
    "hard_swish": lambda g, x: g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0),
    "relu": lambda g, x: g.Max(0.0, x),
    "hard_sigmoid": lambda g, x: g.HardSigmoid(x, alpha=1 / 6),
    "sigmoid": lambda g, x: g.Reciprocal(g.Add(g.Exp(g.Neg(x)), 1.0)),
    "mish": lambda g, x: g.Mul(x, g.Tanh(g.Softplus(x))),
    "gelu_tanh": lambda g, x: g.Mul(
        g.Mul(x, 0.5),
        g.Add(g.Tanh(g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), 0.7978846)), 1.0),
    ),
    "gelu": lambda g, x: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5),
}


def convert_after_conv(block, opset=20):
    """Returns the graph of Conv then `block` at batch size 1, its output name and the backend."""
    g = OnnxGraph((1, *INPUTS.shape[1:]), opset)
    output = block(g, g.add_conv("x", 3, pads=UNIT_PADS))
    return g, output, create_backend(OnnxModel(g.build_model(output)))


@pytest.mark.parametrize("name", WINDOW_CASES | OTHER_CASES | DECOMPOSED_ACTIVATIONS)
def test_output_matches_reference(name):
    g, output, backend = convert_after_conv(
        (WINDOW_CASES | OTHER_CASES | DECOMPOSED_ACTIVATIONS)[name]
    )
    assert_output(backend, g.run_reference(output, INPUTS))


def assert_output(backend, expected):
    """Checks the converted network and its reference runtime against NCHW `expected`."""
    inputs = tf.constant(np.moveaxis(INPUTS, 1, -1), tf.float32)
    expected = np.moveaxis(expected, 1, -1)
    np.testing.assert_allclose(backend.forward(inputs).output, expected, atol=2e-4)
    reference_output, _ = backend.reference.run(inputs, [])
    np.testing.assert_allclose(reference_output, expected.reshape(len(INPUTS), -1), atol=2e-4)


def assert_matches_function(block, function, opset):
    """For cases in which ONNX's default evaluator deviates from the specification."""
    g, _, backend = convert_after_conv(block, opset)
    del g.nodes[1:]
    assert_output(backend, function(g.run_reference(g.nodes[0].output[0], INPUTS)))


@pytest.mark.parametrize(("attributes", "axes"), [({}, (1, 2, 3)), ({"axis": -2}, (2, 3))])
def test_softmax_before_opset_13_covers_later_axes(attributes, axes):
    assert_matches_function(
        lambda g, x: g.Mul(g.Softmax(x, **attributes), 100.0), lambda x: 100 * softmax(x, axes), 11
    )


@pytest.mark.parametrize("opset", [7, 9, 13])
def test_batch_norm_uses_running_statistics_in_every_opset(opset):
    weights = np.full((4, 8), [[2.0], [1], [3], [4]])
    assert_matches_function(
        lambda g, x: g.BatchNormalization(x, *weights, epsilon=0.0), lambda x: x - 2, opset
    )


@pytest.mark.parametrize(
    ("opset", "block"),
    [
        (7, lambda g, x: g.Upsample(x, scales=[1.0, 1.0, 2.0, 2.0], mode="linear")),
        (9, lambda g, x: g.Upsample(x, [1, 1, 2.0, 2.0], mode="linear")),
        (10, lambda g, x: g.Resize(x, [1, 1, 2.0, 2.0], mode="linear")),
    ],
)
def test_resize_before_opset_11_matches_tensorflow_1(opset, block):
    def resize(x):
        resized = tf.compat.v1.image.resize_bilinear(np.moveaxis(x, 1, -1), (26, 32))
        return np.moveaxis(resized, -1, 1)

    assert_matches_function(block, resize, opset)


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "NOTSET"])
def test_transposed_convolution_derives_its_padding(auto_pad, is_explicit, size):
    kernel = np.random.default_rng(0).normal(size=(8, 4, size, size)).astype("f")
    attributes = {"output_shape": [26, 32]} if is_explicit or auto_pad == "NOTSET" else {}
    # TensorFlow's SAME is SAME_UPPER; the other modes are its mirror image.
    flip = (lambda x: x) if auto_pad == "SAME_UPPER" else lambda x: x[..., ::-1, ::-1]

    def convolve(x):
        x, filters = np.moveaxis(flip(x), 1, -1), flip(kernel).transpose(2, 3, 1, 0)
        return flip(np.moveaxis(tf.nn.conv2d_transpose(x, filters, (2, 26, 32, 4), 2), -1, 1))

    assert_matches_function(
        lambda g, x: g.ConvTranspose(x, kernel, strides=[2, 2], auto_pad=auto_pad, **attributes),
        convolve,
        20,
    )


@pytest.mark.parametrize("seed", range(40))
def test_converter_and_reference_agree_on_random_geometry(seed):
    rng = np.random.default_rng(seed)
    size, stride, ceil_mode, count_include_pad = rng.integers([2, 1, 0, 0], [5, 4, 2, 2]).tolist()
    padding = rng.choice(
        [
            {"auto_pad": "SAME_UPPER"},
            {"auto_pad": "SAME_LOWER"},
            {"pads": rng.integers(0, size, 4).tolist(), "ceil_mode": ceil_mode},
        ]
    )
    window = {"kernel_shape": [size] * 2, "strides": [stride] * 2} | padding
    modes = {
        "mode": rng.choice(["nearest", "linear"]),
        "nearest_mode": rng.choice(list(ROUNDING_MODES)),
        "coordinate_transformation_mode": rng.choice(list(COORDINATE_MODES)[:-1]),
    }

    def block(g, x):
        x = g.Resize(x, "", "", [1, 8, *rng.integers(6, 60, 2)], **modes)
        average = g.AveragePool(x, count_include_pad=count_include_pad, **window)
        return g.Add(g.MaxPool(x, **window), average)

    backend = convert_after_conv(block)[2]
    inputs = tf.constant(np.moveaxis(INPUTS, 1, -1), tf.float32)
    expected, _ = backend.reference.run(inputs, [])
    np.testing.assert_allclose(
        np.ravel(backend.forward(inputs).output), expected.ravel(), atol=1e-4
    )


@pytest.mark.parametrize(
    "block",
    [
        lambda g, x: g.Clip(x, 0.0, 1e6),
        lambda g, x: g.Min(g.Relu(x), 120.0),
        lambda g, x: g.Add(g.Relu(x), g.Relu(g.Sub(x, 500.0))),
        lambda g, x: g.Mul(g.Max(x, -500.0), g.Sigmoid(x)),
        lambda g, x: g.Clip(g.Mul(x, -1.0), 0.0, 6.0),
    ],
)
def test_does_not_fuse_function_that_only_resembles_activation(block):
    g, output, backend = convert_after_conv(block)
    inputs = INPUTS * 1e6
    actual = backend.forward(tf.constant(np.moveaxis(inputs, 1, -1), tf.float32)).output
    with np.errstate(all="ignore"):
        expected = g.run_reference(output, inputs)
    np.testing.assert_allclose(np.moveaxis(actual, -1, 1), expected, 1e-4, 2)


@pytest.mark.parametrize(
    ("opset", "block", "message"),
    [
        (20, lambda g, x: g.Relu(x, threshold=1.0), "threshold=1.0 is unsupported"),
        (6, lambda g, x: g.Add(x, np.ones(16), axis=3, broadcast=1), "axis=3 is unsupported"),
        (20, lambda g, x: g.Gelu(x, approximate="fast"), "approximate='fast' is unsupported"),
        (20, lambda g, x: g.Dropout(x, 0.5, True), "training_mode=True"),
        (20, lambda g, x: g.Mul(x, g.MaxPool(x, kernel_shape=[1, 1], outputs=2)[1]), "first out"),
        (20, lambda g, x: g.Relu(g.Transpose(g.Tile(x, [2, 1, 1, 1]))), "batch axis"),
    ],
)
def test_rejects_unsupported_attributes_outputs_and_layouts(opset, block, message):
    with pytest.raises(AtlasError, match=message):
        convert_after_conv(block, opset)


def test_upsampling_with_tile_keeps_a_local_receptive_field():
    graph = convert_after_conv(upsample_with_tile)[2].graph
    field = graph.receptive_fields[graph.logits_node]
    np.testing.assert_allclose([field.size, field.stride], [[4, 4], [1 / 2, 1 / 3]])


@pytest.mark.parametrize("name", WINDOW_CASES)
def test_receptive_field_matches_perturbation_support(name):
    g, output, backend = convert_after_conv(WINDOW_CASES[name])
    field, position = backend.graph.receptive_fields[backend.graph.logits_node], np.array([3, 3])
    for axis, length in enumerate(INPUTS.shape[2:]):
        # Input i perturbs row or column i. The last input is the unperturbed baseline.
        perturbations = np.expand_dims(np.eye(length + 1, length), (1, 3 - axis))
        activations = g.run_reference(output, INPUTS[:1] + perturbations)[:, :, *position]
        support = np.flatnonzero(np.abs(activations - activations[-1]).max(1) > 1e-5)
        start = (field.offset + position * field.stride)[axis]
        assert (support[0], support[-1] + 1) == (start, start + field.size[axis])


@pytest.mark.parametrize("name", DECOMPOSED_ACTIVATIONS)
def test_fuses_decomposed_activation_into_layer_output(name):
    info = convert_after_conv(DECOMPOSED_ACTIVATIONS[name])[2].info
    (layer,) = info.layers
    assert [node.activation for node in info.graph.nodes] == [None, None, name]
    assert layer.node == 2


def add_decomposed_layer_norm(g, x):
    centred = g.Sub(x, g.ReduceMean(x, [1]))
    return g.Div(centred, g.Sqrt(g.ReduceMean(g.Pow(centred, 2.0), [1])))


def add_token_mixing(g, x):
    tokens = g.MatMul(g.Reshape(x, [1, 8, -1]), g.make_noise(208, 208))
    return g.Add(x, g.Reshape(tokens, [1, 8, 13, 16]))


def add_expanded_gate(g, x):
    return g.Mul(x, g.Expand(g.GlobalAveragePool(x), g.Shape(x)))


@pytest.mark.parametrize(
    ("block", "merge_count"),
    [(add_decomposed_layer_norm, 0), (add_expanded_gate, 0), (add_token_mixing, 1)],
)
def test_only_branches_create_merge_layers(block, merge_count):
    layers = convert_after_conv(block)[2].info.layers
    assert [layer.is_conv for layer in layers] == [True] + [False] * merge_count


def test_layer_output_is_taken_after_group_norm():
    (layer,) = convert_after_conv(lambda g, x: g.Relu(add_group_norm(g, x)))[2].info.layers
    assert layer.is_rectified
    assert layer.receptive_field.size.tolist() == [3, 3]
