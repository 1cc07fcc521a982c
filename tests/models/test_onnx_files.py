"""End-to-end tests of ONNX model files."""

import numpy as np
import onnx
import pytest
import tensorflow as tf
from helpers import read_study, run_cli_process
from model_reference import assert_analyses_are_finite, make_noise, open_context, run_study
from onnx.reference import ReferenceEvaluator
from onnx_graphs import OnnxGraph
from PIL import Image
from scipy.special import softmax

import convatlas
from convatlas import AtlasError
from convatlas.network.onnx.pointwise import POINTWISE

PIXELS = make_noise((13, 16, 3))
NCHW_INPUTS = np.moveaxis(PIXELS, -1, 1) / 255
OPTIONS = {"preprocess": "0-1", "head": "softmax"}
EXTERNAL_DATA = {"save_as_external_data": True, "location": "net.data", "size_threshold": 100}


def build_classifier(g, x="x", block=lambda g, x: g.Relu(x)):
    """Returns the names of the last feature map and the logits."""
    first = block(g, g.add_conv(x, 3, name="/stem/Conv"))
    second = g.add_conv(first, pads=[1] * 4, name="/body/body.0/conv/Conv")
    last = g.Relu(g.Add(first, second, name="/body/body.0/Add"))
    return last, g.add_head(last)


def save_classifier(directory, block=lambda g, x: g.Relu(x), **options):
    g = OnnxGraph()
    return g.save_model(directory / "net.onnx", build_classifier(g, block=block)[1], **options)


@pytest.mark.parametrize(
    "shape", [("N", 3, 13, 16), (1, 3, 13, 16), ("N", 13, 16, 3), ("N", 3, "H", "W")], ids=str
)
def test_predictions_heatmaps_and_patches_match_reference(tmp_path, shape):
    g, is_nhwc = OnnxGraph(shape), shape[3] == 3
    last, logits = build_classifier(g, g.Transpose("x", perm=[0, 3, 1, 2]) if is_nhwc else "x")
    path, inputs = (
        g.save_model(tmp_path / "net.onnx", logits),
        PIXELS / 255 if is_nhwc else NCHW_INPUTS,
    )
    results = convatlas.analyse(path, PIXELS, **OPTIONS)
    probabilities, maps = softmax(g.run_reference(logits, inputs), 1), g.run_reference(last, inputs)
    np.testing.assert_allclose(results.predictions["probability"], probabilities.max(1), atol=1e-5)

    # After global average pooling, Grad-CAM's weights are the class's dense weights / area.
    weights = onnx.numpy_helper.to_array(g.weights[-2])[2] / maps[0, 0].size
    expected = np.maximum(np.tensordot(weights, maps[0], 1), 0)
    assert expected.any()
    np.testing.assert_allclose(results.heatmap(0, 2).values, expected, atol=1e-6)

    image, row, column = np.unravel_index(maps[:, 1].argmax(), maps[:, 1].shape)
    padded = np.pad(PIXELS[image], [(1, 1), (1, 1), (0, 0)], constant_values=128)
    patch = results.mosaic("body.0", 1).values[0]
    np.testing.assert_array_equal(patch[1:-1, 1:-1], padded[row + 1 :, column + 1 :][:3, :3])


def test_circuits_and_weight_randomization_run(tmp_path):
    assert_analyses_are_finite(run_study(save_classifier(tmp_path), PIXELS, **OPTIONS))


def test_layers_keep_exported_names(tmp_path):
    def get_layer_names(path):
        return [layer.name for layer in open_context(path, PIXELS).network.info.layers]

    assert get_layer_names(save_classifier(tmp_path)) == ["stem", "body.0.conv", "body.0"]

    # As tf2onnx exports it: a folded batch norm, and an unused input.
    g = OnnxGraph()
    g.inputs["net/normalization/Sub/y:0"] = (1, 1, 1, 3)
    kernel = g.add_weight(g.make_noise(8, 3, 3, 3), "net/stem/convolution/merged_input:0")
    x = g.add_conv(g.Conv("x", kernel, name="net/stem_bn/batchnorm/mul_1"), name="net/top/BiasAdd")
    assert get_layer_names(g.save_model(tmp_path / "keras.onnx", g.add_head(x))) == ["stem", "top"]


def assert_matches_reference(g, logits, directory, tolerance=1e-4):
    results = convatlas.analyse(g.save_model(directory / "net.onnx", logits), PIXELS, **OPTIONS)
    expected = softmax(g.run_reference(logits, NCHW_INPUTS).astype(float), 1).max(1)
    np.testing.assert_allclose(results.predictions["probability"], expected, atol=tolerance)


def test_converts_opset_11_with_dynamic_batch_size(tmp_path):
    g = OnnxGraph(opset=11)
    x = g.GlobalAveragePool(build_classifier(g)[0])
    shape = g.Concat(g.Unsqueeze(g.Gather(g.Shape(x), 0), axes=[0]), [-1], axis=0)
    assert_matches_reference(g, g.MatMul(g.Reshape(x, shape), g.make_noise(8, 3)), tmp_path)


def test_converts_float16_model(tmp_path):
    g, half = OnnxGraph(), onnx.TensorProto.FLOAT16
    logits = build_classifier(g, g.Cast("x", to=half))[1]
    arrays = {weight.name: onnx.numpy_helper.to_array(weight) for weight in g.weights}
    g.weights = [onnx.numpy_helper.from_array(x.astype("f2"), name) for name, x in arrays.items()]
    assert_matches_reference(g, logits, tmp_path, 0.005)


def test_folds_constant_subgraphs(tmp_path):
    def add_standardized_conv(g, x):
        kernel = g.make_noise(1, 8, 8)
        mean = g.ReduceMean(kernel, [0, 2], keepdims=0)
        kernel = g.BatchNormalization(kernel, np.ones(8), np.zeros(8), mean, g.Abs(mean))
        return g.Conv(x, g.Reshape(kernel, [8, 8, 1, 1]))

    g = OnnxGraph()
    assert_matches_reference(g, build_classifier(g, block=add_standardized_conv)[1], tmp_path)


def test_loads_and_validates_external_data(tmp_path):
    def predict(path):
        return list(convatlas.analyse(path, PIXELS, **OPTIONS).predictions["probability"])

    expected, path = predict(save_classifier(tmp_path)), save_classifier(tmp_path, **EXTERNAL_DATA)
    assert predict(path) == expected
    (np.fromfile(data_path := tmp_path / "net.data", np.float32) / 2).tofile(data_path)
    assert predict(path) != expected
    data_path.write_bytes(data_path.read_bytes()[:50])
    with pytest.raises(AtlasError, match=r"weights of net\.onnx cannot be read"):
        predict(path)
    data_path.unlink()
    with pytest.raises(AtlasError, match=r"'net\.data' in its directory"):
        predict(path)


@pytest.mark.parametrize("location", ["../net.data", "{}/net.data", "link.data"])
def test_rejects_external_data_outside_model_directory(tmp_path, location):
    model = onnx.load(save_classifier(tmp_path, **EXTERNAL_DATA), load_external_data=False)
    for entry in (item for weight in model.graph.initializer for item in weight.external_data):
        entry.value = entry.value.replace("net.data", location.format(tmp_path))
    (directory := tmp_path / "inner").mkdir()
    (directory / "link.data").symlink_to(tmp_path / "net.data")
    (directory / "net.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(AtlasError, match="outside its directory"):
        open_context(directory / "net.onnx", PIXELS)


def add_if_node(g, x):
    nodes, outputs = [onnx.helper.make_node("Relu", [x], ["y"])], [onnx.ValueInfoProto(name="y")]
    branch = onnx.helper.make_graph(nodes, "branch", [], outputs)
    return g.If(True, then_branch=branch, else_branch=branch)


def add_second_input(g, x):
    g.inputs["gain"] = (1,)
    return g.Mul(x, "gain")


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (lambda g, x: g.Sin(x, name="/wave/Sin"), "operator Sin at 'wave'.*Export the model"),
        (lambda g, x: g.Relu(x, domain="my.ops"), r"operator my\.ops\.Relu"),
        (
            lambda g, x: g.DequantizeLinear(g.QuantizeLinear(x, 0.1), 0.1),
            "quantised.*'QuantizeLinear'.*floating-point model",
        ),
        (lambda g, x: g.Sub(x, g.ReduceMean(x, [0])), "acts on the batch axis"),
        (lambda g, x: g.Mul(x, np.full((8, 1, 1), np.nan)), "holds NaN"),
        (add_if_node, "operator If"),
        (add_second_input, r"2 inputs \('x', 'gain'\)"),
    ],
)
def test_rejects_unsupported_models(tmp_path, block, message):
    with pytest.raises(AtlasError, match=message):
        open_context(save_classifier(tmp_path, block), PIXELS)


def test_conversion_error_fails_the_build(tmp_path, monkeypatch):
    monkeypatch.setitem(POINTWISE, "LeakyRelu", lambda _, x: tf.nn.leaky_relu(x, 0.2))
    path = save_classifier(tmp_path, lambda g, x: g.LeakyRelu(x))
    with pytest.raises(AtlasError, match="Some operator is read wrongly"):
        convatlas.report(path, PIXELS, tmp_path / "atlas", **OPTIONS)
    assert not (tmp_path / "atlas" / "site").exists()


def test_rejects_truncated_file(tmp_path):
    path = save_classifier(tmp_path)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(AtlasError, match="not a valid ONNX model"):
        open_context(path, PIXELS)


def test_never_unpickles_pytorch_checkpoint(tmp_path):
    marker = tmp_path / "marker"
    (tmp_path / "net.pth").write_text(f"cos\nmkdir\n(V{marker}\ntR.")
    with pytest.raises(AtlasError, match=r"(?s)net\.py:load.*load_state_dict.*onnx\.export"):
        open_context(tmp_path / "net.pth", PIXELS)
    assert not marker.exists()


def test_timm_without_pytorch_prints_install_hint(project):
    block_imports = "import sys; sys.modules.update(torch=None, timm=None)"
    result = run_cli_process("report", "timm:resnet10t", "images", before=block_imports)
    assert "pip install '.[torch]'" in result.stderr
    assert "Traceback" not in result.stderr


def get_mobilenet_args(shared_data):
    path = shared_data / "models" / "mobilenetv3-onnx" / "mobilenetv3_small.onnx"
    preprocess_args = "--preprocess torch --crop-pct 0.875 --interpolation bicubic-antialias"
    return path, shared_data / "imagenet-sample", *preprocess_args.split()


@pytest.mark.slow
def test_mobilenet_accuracy_matches_pytorch(shared_data, project, cli):
    cli(
        "report",
        *get_mobilenet_args(shared_data),
        "--layers",
        "conv_stem",
        "--photos",
        "none",
        "--no-circuits",
    )
    study = read_study()
    assert study["accuracy"] == pytest.approx(0.75, abs=2 / 500)
    assert [layer["name"] for layer in study["layers"]] == ["conv_stem", "blocks.5.0.conv"]


@pytest.mark.slow
def test_extras_include_integrated_gradients(shared_data, project, cli):
    model, photos, *preprocess_args = get_mobilenet_args(shared_data)
    options = "--head softmax --extras --budget 0.01 --layers conv_stem --no-circuits"
    cli("report", model, photos / "n014*.jpg", *preprocess_args, *options.split())
    assert "integrated_gradients" in str(read_study()["photos"][0]["maps"])


def test_erfc_decomposition_matches_gelu(tmp_path):
    """tf2onnx cannot move a Transpose past the non-standard Erfc operator."""

    def add_gelu(g, x):
        half, scaled = g.Mul(0.5, x), g.Mul(g.Neg(x), 0.5**0.5)
        half, scaled = (g.Transpose(y, perm=[0, 2, 3, 1]) for y in (half, scaled))
        return g.Transpose(g.Mul(half, g.Erfc(scaled)), perm=[0, 3, 1, 2])

    actual, expected = (
        convatlas.analyse(save_classifier(tmp_path, block), PIXELS, **OPTIONS)
        .mosaic("stem", 0)
        .values
        for block in (add_gelu, lambda g, x: g.Gelu(x))
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_converts_fastestdet_shuffle_through_batch_axis(shared_data):
    path = shared_data / "models/fastestdet-onnx/FastestDet.onnx"
    pixels = make_noise((352, 352, 3), 2)
    network = open_context(path, pixels, preprocess="0-1").network
    (actual,) = network.compile_feature_maps([network.info.graph.logits_node])(pixels)
    inputs = {"input.1": np.moveaxis(pixels[1:], -1, 1).astype("f") / 255}
    (expected,) = ReferenceEvaluator(str(path)).run(None, inputs)
    np.testing.assert_allclose(actual[1], np.moveaxis(expected[0], 0, -1), atol=1e-4)
    # 3 after the stem, 7 after the pooling, 15 after a strided block, 31 after a shuffled one.
    field_sizes = [layer.receptive_field.size[0] for layer in network.info.layers]
    assert field_sizes[:10] == [3, 15, 15, 7, 15, 15, 15, 15, 31, 31]


def save_noise_photos(directory, count=4):
    directory.mkdir()
    for index, pixels in enumerate(make_noise((30, 47, 3), count)):
        Image.fromarray(pixels).save(directory / f"{index}.jpg")
    return sorted(directory.iterdir())


@pytest.mark.parametrize("size", [(16, 16), (16, 20)])
def test_ultralytics_metadata_sets_names_size_and_preprocessing(size, tmp_path):
    g, paths = OnnxGraph(("N", 3, "H", "W")), save_noise_photos(tmp_path / "photos")
    model = g.build_model(output := g.Softmax(build_classifier(g)[1]))
    names = {0: "tench", 1: "it's a cat", 2: "dog"}
    metadata = {"names": str(names), "imgsz": str(list(size)), "task": "classify"}
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, tmp_path / "best.onnx")

    def preprocess(path):
        """Resize and CenterCrop: of the short side if the size is square, else of both."""
        image = Image.open(path).resize((25, 16) if size[1] == 16 else size[::-1], Image.BILINEAR)
        left = round((image.width - size[1]) / 2)
        return np.moveaxis(np.asarray(image)[:, left : left + size[1]], -1, 0) / 255

    expected = g.run_reference(output, map(preprocess, paths))
    predictions = convatlas.analyse(tmp_path / "best.onnx", paths).predictions
    np.testing.assert_allclose(predictions["probability"], expected.max(1), atol=1e-6)
    assert list(predictions["predicted"]) == [names[index] for index in expected.argmax(1)]


@pytest.mark.parametrize("names", ["{0: 'a'}", "{1: 'a', 2: 'b', 3: 'c'}", "a, b, c", "[[["])
def test_ignores_invalid_class_names_in_metadata(names, tmp_path):
    model = onnx.load(path := save_classifier(tmp_path))
    onnx.helper.set_model_props(model, {"names": names, "task": "classify", "imgsz": "x"})
    onnx.save(model, path)
    assert open_context(path, PIXELS, head="softmax").data.main.labels.names[2] == "class 2"


@pytest.mark.parametrize("producer", ["pytorch", "paddle2onnx", "tf2onnx"])
def test_only_tensorflow_models_use_tensorflow_jpeg_decoder(producer, tmp_path):
    g, (path,) = OnnxGraph(("N", 3, 30, 47)), save_noise_photos(tmp_path / "photos", 1)
    model = g.build_model(logits := build_classifier(g)[1])
    model.producer_name = producer
    onnx.save(model, tmp_path / "net.onnx")
    pixels = tf.io.decode_jpeg(path.read_bytes()) if producer == "tf2onnx" else Image.open(path)
    expected = g.run_reference(logits, [np.moveaxis(np.asarray(pixels), -1, 0)])
    settings = {"preprocess": "none", "head": "values", "interpolation": "bilinear"}
    predictions = convatlas.analyse(tmp_path / "net.onnx", [path], **settings).predictions
    np.testing.assert_allclose(predictions["value of output 0"], expected[:, 0], 1e-5)


def test_logits_and_sigmoid_gate_are_ambiguous_outputs(tmp_path):
    g = OnnxGraph()
    last, logits = build_classifier(g)
    embedding = g.Flatten(g.GlobalAveragePool(last))
    gate = g.Sigmoid(g.MatMul(embedding, g.make_noise(8, 1)))
    with pytest.raises(AtlasError, match="several outputs"):
        open_context(g.save_model(tmp_path / "gate.onnx", logits, gate), PIXELS)
    # A classifier's logits and embedding do not count as additional heads.
    path = g.save_model(tmp_path / "all.onnx", embedding, logits, g.Softmax(logits))
    assert open_context(path, PIXELS).network.task.kind == "softmax"


def test_class_indices_do_not_make_an_embedding_a_classifier(tmp_path):
    g, labels = OnnxGraph(), np.arange(5) % 2
    embedding = g.Flatten(g.GlobalAveragePool(build_classifier(g)[0]))
    heads = {"values": embedding, "softmax": g.MatMul(embedding, g.make_noise(8, 8))}
    for kind, output in heads.items():
        path = g.save_model(tmp_path / f"{kind}.onnx", output)
        assert open_context(path, PIXELS, labels).network.task.kind == kind
