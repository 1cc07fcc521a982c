"""A conversion error fails the build, whichever image and graph node it affects."""

import numpy as np
import pytest
import tensorflow as tf
from model_reference import make_noise
from onnx_graphs import OnnxGraph
from scipy.special import softmax

import convatlas
from convatlas import AtlasError
from convatlas.network.onnx import reference_operators
from convatlas.network.onnx.pointwise import POINTWISE

PIXELS = make_noise((13, 16, 3), 80)
OPTIONS = {"preprocess": "none"}


def save_brightness_model(path, block):
    """Its one output is twice the largest red value, after `block`."""
    g = OnnxGraph()
    x = block(g, g.Conv("x", np.eye(1, 3)[..., None, None], name="/stem/Conv"))
    return g.save_model(path, g.Mul(g.Flatten(g.GlobalMaxPool(x)), 2.0))


def test_clip_with_large_max_is_not_fused_to_relu(tmp_path):
    path = save_brightness_model(tmp_path / "net.onnx", lambda g, x: g.Clip(x, 0.0, 120.0))
    predictions = convatlas.analyse(path, PIXELS[:3], head="values", **OPTIONS).predictions
    assert list(predictions["value"]) == [240] * 3


def test_detects_error_at_large_activations_on_every_run(tmp_path, monkeypatch):
    monkeypatch.setitem(POINTWISE, "Clip", lambda _, x, *bounds: tf.nn.relu(x))
    path = save_brightness_model(tmp_path / "net.onnx", lambda g, x: g.Clip(x, 0.0, 130.0))
    pixels = PIXELS // 2
    pixels[70, 5, 5] = 255
    for _ in range(2):  # the second run reads the scan from the cache
        with pytest.raises(AtlasError, match=r"gives 130 at 'clip'.* gets 255"):
            _ = convatlas.analyse(path, pixels, head="values", **OPTIONS).predictions


def build_saturated_classifier(g, logit_block=lambda g, x: x, map_block=lambda g, x: x):
    x = map_block(g, g.add_conv(g.Div("x", 255.0), 3))
    logits = logit_block(g, g.Add(g.add_head(x), [40.0, 0, 0]))
    return g.Softmax(logits)


@pytest.mark.parametrize("position", ["logit_block", "map_block"])
def test_detects_error_despite_saturated_softmax(position, tmp_path, monkeypatch):
    monkeypatch.setitem(POINTWISE, "Selu", lambda node, x: tf.nn.selu(x) + 0 * node.get("gamma"))
    g = OnnxGraph()
    output = build_saturated_classifier(g, **{position: lambda g, x: g.Selu(x, gamma=3.0)})
    assert (g.run_reference(output, np.moveaxis(PIXELS[:4], -1, 1))[:, 0] == 1).all()
    with pytest.raises(AtlasError, match="at 'selu', where convatlas"):
        convatlas.analyse(g.save_model(tmp_path / "net.onnx", output), PIXELS, **OPTIONS).heatmap(0)


def test_selu_uses_gamma_attribute(tmp_path):
    g, pixels = OnnxGraph(), PIXELS[:4]
    logits = g.add_head(g.Selu(g.add_conv(g.Div("x", 255.0), 3), gamma=3.0))
    results = convatlas.analyse(
        g.save_model(tmp_path / "n.onnx", g.Softmax(logits)), pixels, **OPTIONS
    )
    expected = softmax(g.run_reference(logits, np.moveaxis(pixels, -1, 1)), 1).max(1)
    np.testing.assert_allclose(results.predictions["probability"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("run", "message"), [(lambda _, x: (x * np.nan,), "NaN"), (None, "evaluator fails")]
)
def test_validation_fails_if_reference_raises_or_returns_nan(run, message, tmp_path, monkeypatch):
    monkeypatch.setattr(reference_operators.Erf, "_run", run)
    path = save_brightness_model(tmp_path / "net.onnx", lambda g, x: g.Erf(x))
    with pytest.raises(AtlasError, match=message):
        convatlas.analyse(path, PIXELS, head="values", **OPTIONS).heatmap(0)


def test_fixed_batch_size_accepts_partial_batch(tmp_path):
    g, pixels = OnnxGraph((3, 3, 13, 16)), PIXELS[:5]
    x = g.GlobalAveragePool(g.add_conv("x", 3))
    expected = g.run_reference(x, np.moveaxis(pixels, -1, 1)).reshape(5, 8)
    path = g.save_model(tmp_path / "net.onnx", g.Reshape(x, [3, 8]))
    predictions = convatlas.analyse(path, pixels, head="values", **OPTIONS).predictions
    np.testing.assert_allclose(predictions["value of output 7"], expected[:, 7], 1e-4)
