"""Runs ONNX's node test cases for every supported operator, on the converter and the reference."""

import re
import warnings
from collections import defaultdict
from functools import cache
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import tensorflow as tf
from onnx.backend.test.case.node import collect_testcases
from onnx_graphs import OnnxGraph

from convatlas import AtlasError
from convatlas.network.onnx.graph_converter import GraphConverter
from convatlas.network.onnx.operators import OPERATORS
from convatlas.network.onnx.pointwise import POINTWISE
from convatlas.network.onnx.reference import evaluate_graph

pytestmark = pytest.mark.xdist_group("node_cases")

# The limits listed in docs/pytorch-and-onnx.md. Any other error fails the test.
EXPECTED_ERRORS = re.compile(
    r"batch axis|(mode='cubic'|antialias=1|training_mode=\w+|transA=1|group=\d|"
    r"dilations=\[.*\]|'tf_crop_and_resize') is unsupported|not differentiable|"
    r"only two spatial axes|input B must be a matrix"
)


@cache
def load_cases():
    """Returns the single-node cases with a non-empty float32 first input, by op_type."""
    with warnings.catch_warnings(action="ignore"):
        all_cases = collect_testcases(None)
    cases = defaultdict(list)
    for case in all_cases:
        (node, *other_nodes), (inputs, _) = case.model.graph.node, case.data_sets[0]
        inputs = [to_array(x) for x in inputs]
        image = inputs[node.op_type == "Where"] if inputs else None
        is_float = isinstance(image, np.ndarray) and image.dtype == np.float32
        if not other_nodes and is_float and image.size and image.ndim:
            cases[node.op_type].append(case)
    return cases


def to_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def convert_case(case):
    """Returns the converter, and its outputs by name. The case's first input is the image."""
    (node,), inputs = case.model.graph.node, list(map(to_array, case.data_sets[0][0]))
    operator, names = node.op_type, [x.name for x in case.model.graph.input]
    position = int(operator == "Where")
    # These broadcast, or count `axis` from the end, so an added batch axis changes nothing.
    if operator in POINTWISE:
        inputs[position] = inputs[position][None]
    elif operator == "Concat" and node.attribute[0].i < 0:
        inputs = [x[None] for x in inputs]
    # A 4-D tensor is a feature map, which is stored channels last. Others are reshaped from one.
    image, is_one_image = inputs[position], operator in ("GatherND", "Tile")
    pixels = image if image.ndim == 4 else image.reshape(len(image), 1, 1, -1)
    pixels = image.reshape(1, 1, 1, -1) if is_one_image else pixels

    g = OnnxGraph(pixels.shape, case.model.opset_import[0].version)
    g.nodes = [onnx.helper.make_node("Reshape", ["image", "image_shape"], [names[position]]), node]
    g.add_weight(image.shape, "image_shape")
    g.weights += [
        onnx.numpy_helper.from_array(np.asarray(value), name)
        for name, value in zip(names, inputs, strict=True)
        if name != names[position]
    ]
    outputs = node.output if operator == "Split" else node.output[:1]
    if is_one_image:
        outputs = [g.Reshape(outputs[0], [1, -1])]
    if operator == "Shape":  # its output is constant, so a graph node must consume it
        shape = g.Reshape(g.Cast(outputs[0], to=onnx.TensorProto.FLOAT), [1, 1, 1, -1])
        outputs = [g.Add(g.Mul(g.GlobalMaxPool(g.Slice("image", [0], [1], [1])), 0.0), shape)]
    model = SimpleNamespace(
        proto=g.build_model(*outputs),
        batch_size=len(pixels),
        input_name="image",
        nhwc_axes=(0, 2, 3, 1),
        output_names=outputs,
    )
    values = [tf.constant(np.moveaxis(pixels, 1, -1))]
    converted = GraphConverter(model, values[0][:1])
    for step, call in zip(converted.nodes[1:], converted.calls[1:], strict=True):
        values.append(call(*(values[index] for index in step.inputs)))
    return converted, {name: values[converted.outputs[name].index] for name in outputs}


def test_only_erfc_has_no_node_case():
    assert set(OPERATORS) - set(load_cases()) == {"Erfc"}


@pytest.mark.parametrize("operator", sorted(set(OPERATORS) - {"Erfc"}))
def test_converter_matches_or_rejects_each_case(operator):
    match_count = 0
    for case in load_cases()[operator]:
        expected_outputs = [np.asarray(to_array(x)) for x in case.data_sets[0][1]]
        is_half = expected_outputs[0].dtype != np.float32  # still computed in float32
        if not all(x.size for x in expected_outputs) or (
            operator.startswith("Cast") and expected_outputs[0].dtype not in ("f2", "f8")
        ):
            continue
        try:
            converted, outputs = convert_case(case)
        except AtlasError as error:
            assert EXPECTED_ERRORS.search(str(error)), case.name
            continue
        for (name, actual), expected in zip(outputs.items(), expected_outputs, strict=False):
            if operator == "Shape":
                expected = np.tile(expected, len(actual))
            np.testing.assert_allclose(
                np.ravel(actual),
                converted.to_stored_layout(name, expected.astype(np.float32)).ravel(),
                rtol=case.rtol,
                atol=1e-3 if is_half else 1e-5,
                err_msg=case.name,
            )
        match_count += 1
    assert match_count


@pytest.mark.parametrize("operator", sorted(set(OPERATORS) - {"Erfc", "Cast", "CastLike"}))
def test_reference_matches_each_case(operator):
    for case in load_cases()[operator]:
        # The converter rejects these, so they never reach the reference.
        if re.search("tf_crop_and_resize|training_dropout|averagepool_3d_dilations", case.name):
            continue
        graph, (inputs, (expected, *_)) = case.model.graph, case.data_sets[0]
        feeds = {x.name: np.asarray(value) for x, value in zip(graph.input, inputs, strict=True)}
        opsets, name = {"": case.model.opset_import[0].version}, graph.output[0].name
        actual = evaluate_graph(list(graph.node), feeds, [name], opsets)[name]
        np.testing.assert_allclose(actual, expected, case.rtol, 1e-5, err_msg=case.name)
