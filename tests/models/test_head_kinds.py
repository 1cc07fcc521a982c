"""The published predictions for each head type match the model's output."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from helpers import read_study
from keras import layers
from model_reference import capture_activations, make_noise
from scipy.special import expit, softmax
from site_helpers import find_broken_links, read_article_text

import convatlas
from convatlas.analysis.tasks.base import Task
from convatlas.errors import AtlasError

SHAPE = (12, 12, 3)
PIXELS = make_noise(SHAPE, 6)


@pytest.fixture(autouse=True)
def use_tmp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)


def build_model(*head, library=keras, pooled=True):
    nn = library.layers
    body = [nn.Rescaling(1 / 255), nn.Conv2D(4, 3, activation="relu", name="conv")]
    x = pixels = library.Input(SHAPE)
    for layer in [*body, *[nn.GlobalAveragePooling2D()] * pooled, *head]:
        x = layer(x)
    return library.Model(pixels, x, name="net")


def run_report(model, **settings):
    convatlas.report(model, PIXELS, photos=PIXELS[:1], **settings)
    study = read_study()
    return study["model"]["head"], study["photos"][0]


def get_prediction_values(photo, key):
    return [
        prediction[key] for prediction in sorted(photo["predictions"], key=lambda a: a["index"])
    ]


def read_site_text():
    assert find_broken_links(Path("atlas/site").resolve()) == []
    return " ".join(
        read_article_text(page) for page in Path("atlas/site").rglob("*.html") if page.stem != "404"
    )


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("suffix", [None, "keras", "h5"])
def test_regression_reports_its_value_regardless_of_labels(library, suffix):
    model = build_model(last := library.layers.Dense(1), library=library)
    last.bias.assign([34.5])
    model.compile("adam", "mae")
    if suffix:
        model.save(f"net.{suffix}")
    head, photo = run_report(f"net.{suffix}" if suffix else model, labels=[0, 1] * 3)
    value = float(model(PIXELS)[0, 0])
    assert (head, get_prediction_values(photo, "probability")) == ("values", [None])
    assert (
        get_prediction_values(photo, "value") == pytest.approx([value])
        and read_study()["accuracy"] is None
    )
    assert f"output 0 {value:.4g}" in read_site_text() and "99.9%" not in read_site_text()


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_box_regression_has_a_value_and_heatmap_per_coordinate(activation, cli):
    model = build_model(last := layers.Dense(4, activation))
    model.compile("adam", keras.losses.Huber())
    names = ["x", "y", "w", "h"]
    options = {"head": "values"} if activation else {}
    head, photo = run_report(model, classes=names, extras=True, budget=1e-4, **options)
    assert (head, [prediction["label"] for prediction in photo["predictions"]]) == ("values", names)
    np.testing.assert_allclose(get_prediction_values(photo, "value"), model(PIXELS)[0], atol=1e-5)
    cli("export", "--photo", "#0", "--out", "maps.npz")
    maps = (
        capture_activations(model, PIXELS, ["conv"])[1]["conv"][0] @ np.asarray(last.kernel) / 100
    )
    expected = np.maximum(np.moveaxis(maps, -1, 0), 0)
    np.testing.assert_allclose(np.load("maps.npz")["conv/gradcam"], expected, atol=1e-6)
    assert "confiden" not in read_site_text()


CATEGORICAL_LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
BINARY_LOSS = keras.losses.BinaryCrossentropy(from_logits=True)


@pytest.mark.parametrize(
    ("units", "loss", "settings", "kind"),
    [
        (3, None, {}, "values"),
        (1, None, {}, "values"),
        (1, None, {"labels": [31, 45, 22, 60, 18, 27]}, "values"),
        (3, "categorical_crossentropy", {}, "values"),
        (3, CATEGORICAL_LOSS, {}, "softmax"),
        (3, BINARY_LOSS, {}, "multi-label"),
        (1, BINARY_LOSS, {}, "sigmoid"),
        (3, None, {"labels": [0, 1, 2] * 2}, "softmax"),
        (3, None, {"labels": [[1, 1, 0]] * 6}, "multi-label"),
        (1, None, {"labels": ["cat", "dog"] * 3}, "sigmoid"),
        (3, None, {"classes": ["a", "b", "c"]}, "softmax"),
        (1, None, {"classes": ["age"]}, "values"),
        (3, "mse", {"head": "softmax"}, "softmax"),
        (3, None, {"multi_label": True}, "multi-label"),
    ],
)
def test_linear_head_kind_is_inferred_from_loss_labels_or_settings(units, loss, settings, kind):
    model = build_model(layers.Dense(units))
    model.compile("adam", loss)
    model.save("net.keras")
    output = np.asarray(model(PIXELS))[0]
    expected = {"values": output, "softmax": softmax(output), "multi-label": expit(output)}
    for source in (model, "net.keras"):
        head, photo = run_report(source, circuits=False, **settings)
        actual = get_prediction_values(photo, "value" if kind == "values" else "probability")
        assert head == kind
        np.testing.assert_allclose(
            actual, expected.get(kind, expit([-output[0], output[0]])), atol=1e-5
        )
    is_assumed = kind == "values" and not loss and "labels" not in settings
    assert any("head='softmax'" in notice for notice in read_study()["notices"]) == is_assumed


def test_rejects_inconsistent_heads():
    for model, settings, message in [
        (build_model(layers.Dense(3, "sigmoid")), {"head": "softmax"}, "ends in a sigmoid"),
        (build_model(layers.Dense(1), layers.Softmax()), {}, "always 1"),
        (build_model(pooled=False), {"head": "softmax"}, "is a map"),
        (build_model(layers.Dense(3, "softmax")), {"labels": [[1, 1, 0]] * 6}, "several classes"),
    ]:
        with pytest.raises(AtlasError, match=message):
            run_report(model, **settings)


def apply_u_net(x):
    inner = layers.UpSampling2D()(layers.Conv2D(4, 3, 2, "same", activation="relu")(x))
    return layers.Conv2D(1, 1, activation="sigmoid", name="last")(layers.Concatenate()([x, inner]))


@pytest.mark.parametrize("head_layer", [layers.Conv2D(5, 3, name="last"), apply_u_net])
def test_spatial_output_reports_filters_and_mean_activation(head_layer):
    model = build_model(head_layer, pooled=False)
    head, photo = run_report(model, extras=True, budget=1e-4)
    assert (head, photo["predictions"], list(photo["maps"])) == ("none", [], ["mean_activation"])
    expected = np.mean(model(PIXELS)[0], -1)
    np.testing.assert_allclose(photo["maps"]["mean_activation"], expected, atol=1e-5)
    assert read_study()["classes"] == [] and len(read_study()["layers"]) >= 2
    assert not any(
        word in read_site_text() for word in ("class 0", "output 0", "network's predictions.")
    )


class HiddenSigmoid(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 1))

    def call(self, x):
        return tf.sigmoid(x @ self.kernel - 5.3)


def average_two_sigmoids(x):
    low_bias = keras.initializers.Constant(-5.3)
    return layers.Average()(
        [layers.Dense(1, "sigmoid", bias_initializer=low_bias)(x) for _ in "ab"]
    )


@pytest.mark.parametrize("make_head", [lambda: average_two_sigmoids, HiddenSigmoid])
def test_sigmoid_is_not_applied_twice(make_head):
    model = build_model(make_head())
    head, photo = run_report(model, classes=["no", "yes"])
    probability = float(model(PIXELS)[0, 0])
    assert head == "sigmoid" and probability < 0.02
    assert get_prediction_values(photo, "probability") == pytest.approx(
        [1 - probability, probability], abs=1e-6
    )


def test_scaled_sigmoid_is_a_regression_head():
    model = build_model(layers.Dense(1, "sigmoid"), layers.Rescaling(100))
    head, photo = run_report(model)
    assert head == "values" and get_prediction_values(photo, "value") == pytest.approx(
        model(PIXELS)[0].numpy()
    )


@pytest.mark.parametrize("photos_only", [False, True])
def test_prediction_mismatch_prevents_publishing(photos_only, monkeypatch):
    model = build_model(last := layers.Dense(3, "softmax"))
    last.bias.assign([7, 0, 0])
    monkeypatch.setenv("CONVATLAS_CACHE", "cache")
    monkeypatch.setattr(Task, "compute_logits", lambda _, xp, output: tf.nn.softmax(output))
    with pytest.raises(AtlasError, match=r"model gives 0\.99.* gets 0\.57"):
        convatlas.report(model, None if photos_only else PIXELS, photos=PIXELS)
    assert not Path("atlas/site").exists()


@pytest.mark.parametrize("active_branch", [0, 1])
def test_default_heatmap_covers_every_branch(active_branch):
    pixels = keras.Input((16, 16, 3))
    scaled = layers.Rescaling(1 / 255)(pixels)
    convolutions = [
        layers.Conv2D(2, size, size, activation="relu", kernel_initializer="ones", name=name)
        for name, size in (("fine", 2), ("coarse", 4))
    ]
    pooled = [layers.GlobalAveragePooling2D()(conv(scaled)) for conv in convolutions]
    model = keras.Model(pixels, (last := layers.Dense(2, "softmax"))(layers.Concatenate()(pooled)))
    kernel = np.zeros((4, 2))
    kernel[2 * active_branch + 1, 1] = 1
    last.kernel.assign(kernel)
    image = np.zeros((1, 16, 16, 3), np.uint8)
    image[0, 4:8, 8:12] = 255
    convatlas.report(model, image, extras=True, budget=1e-4)
    (photo,) = read_study()["photos"]
    expected = np.zeros((8, 8))
    expected[2:4, 4:6] = 1
    logit = float(np.log(model(image)[0, 1] / model(image)[0, 0]))
    assert (photo["layer"], photo["filters"]) == ("fine + coarse", [2 * active_branch + 1])
    np.testing.assert_allclose(
        photo["maps"]["gradcam"], expected * logit / expected.sum(), atol=1e-5
    )
    assert find_broken_links(Path("atlas/site").resolve()) == []


def test_transformer_reports_the_fraction_of_parameters_not_shown(capsys):
    def apply_attention(x):
        tokens = layers.Reshape((100, 4))(x)
        tokens = tokens + layers.MultiHeadAttention(2, 16)(tokens, tokens)
        return layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(tokens))

    run_report(build_model(apply_attention, pooled=False))
    notice = "Not shown: 83% of the parameters"  # 612 of 739
    assert notice in capsys.readouterr().err and notice in read_article_text(
        Path("atlas/site/index.html")
    )
