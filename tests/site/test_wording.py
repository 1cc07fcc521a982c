"""The articles' text and figures are correct for each kind of model."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from helpers import make_colour_images, make_colour_model, read_study, save_class_directories
from keras import layers
from PIL import Image
from site_helpers import find_broken_links, parse_page, read_article_text

import convatlas
from convatlas.analysis.heatmaps import faithfulness
from convatlas.publish.pages import create_environment


def build_site(directory, model, images, **settings):
    site = convatlas.report(model, images, directory / "atlas", name="net", **settings).parent
    assert find_broken_links(site.resolve()) == []
    return site / "net"


def test_article_leads_with_correct_prediction_and_shows_an_error(tmp_path):
    pixels, labels = make_colour_images(2)
    labels[0], model = 2, make_colour_model()
    images = save_class_directories(tmp_path / "images", pixels, labels)
    links = "[here](net/looks.md#the-network), [there](https://example.org/a.md)"
    site = build_site(tmp_path, model, images, photos=images, introduction=links)
    before, _, section = read_article_text(site / "looks.html").partition("A doubtful prediction")
    assert "000.png" not in before
    assert 'For red/000.png the network predicts "blue"' in section and 'label is "red"' in section
    assert [link["href"] for link in parse_page(site.parent / "index.html").select(".lead a")] == [
        "net/looks.html#the-network",
        "https://example.org/a.md",
    ]

    input_image = np.asarray(Image.open(site / "pictures/input.png"))
    assert any(np.array_equal(input_image, image) for image in pixels[1:])
    maps = keras.Model(model.inputs[0], model.get_layer("second").output)(input_image[None])[
        0
    ].numpy()
    element = parse_page(site / "looks.html").select_one("img[alt^='Map of second']")
    rendered, index = np.asarray(Image.open(site / element["src"])), int(element["alt"][-1])
    assert np.corrcoef(rendered.ravel(), maps[..., index].ravel())[0, 1] > 0.99
    assert "Of its 6 layers, 2 are convolutions" in before


def test_unlabelled_article_shows_least_confident_prediction(tmp_path):
    model = make_colour_model()
    model.layers[-1].kernel.assign(model.layers[-1].kernel / 20)
    site = build_site(tmp_path, model, None, photos="demo:photos")
    scores = {
        p["image"]: p["predictions"][0]["probability"]
        for p in read_study(site.parents[1])["photos"]
    }
    section = read_article_text(site / "looks.html").partition("A doubtful prediction")[2]
    assert f"For {min(scores, key=scores.get)} the" in section and "No label says" in section


def build_branched_greyscale_model(head):
    pixels = keras.Input((16, 16, 1))
    stem = layers.Conv2D(4, 3, activation="relu")(layers.Rescaling(1 / 255)(pixels))
    branches = [
        layers.GlobalAveragePooling2D()(layers.Conv2D(3, 3, stride)(stem)) for stride in (1, 2)
    ]
    return keras.Model(pixels, head(layers.Concatenate()(branches)))


@pytest.mark.parametrize(
    ("head", "activation", "width", "expected", "unexpected"),
    [
        ("sigmoid", "sigmoid", 1, 'low for "class 0" and high for "class 1"', "for each of"),
        ("multi-label", "sigmoid", 3, "returns class names", "can only choose"),
        ("values", None, 1, "turn that into one value", "prediction"),
        ("none", None, 4, "a photo and its heat map", "Why this"),
    ],
)
def test_article_text_matches_head_kind(head, activation, width, expected, unexpected, tmp_path):
    pixels = make_colour_images(1)[0][..., :1]
    model = build_branched_greyscale_model(layers.Dense(width, activation))
    site = build_site(tmp_path, model, pixels, photos=pixels, head=head)
    looks, learns = read_article_text(site / "looks.html"), read_article_text(site / "learns.html")
    assert (
        expected in looks and unexpected not in looks and "one of the network's branches" in looks
    )
    assert not any(word in learns for word in ("colours", "whole objects", "in their class"))
    assert (
        "an arc carries" in learns and len(parse_page(site / "learns.html").select(".panel")) == 3
    )


def render_faithfulness_page(photos, scores, similarity=0.0):
    """Render trust.md; `scores` is each method's insertion curve minus its deletion curve."""
    rng = np.random.default_rng(0)
    assessments = [
        faithfulness.Assessment(
            {
                name: np.full((2, faithfulness.CURVE_STEPS + 1), [[0], [rng.normal(score, 0.01)]])
                for name, score in scores.items()
            },
            {"gradcam": similarity, "hirescam": 0.0},
        )
        for _ in range(photos)
    ]
    study = SimpleNamespace(
        extras=SimpleNamespace(faithfulness=faithfulness.rank_methods(assessments))
    )
    return " ".join(create_environment().get_template("trust.md.j2").render(study=study).split())


@pytest.mark.parametrize(
    ("photos", "gradcam", "hirescam", "similarity", "expected"),
    [
        (12, 0.9, 0.7, 0, "**Grad-CAM** scores best for this model, and its lead"),
        (12, 0.9, 0.7, 0.8, "**HiResCAM** scores best of the methods that pass"),
        (12, 0.9, 0.3, 0.8, "**no method passes**"),
        (12, 0.4, 0.3, 0, "**no method significantly beats both baselines**"),
        (1, 0.9, 0.7, 0, "they are not ranked"),
    ],
)
def test_best_method_must_pass_both_faithfulness_tests(
    photos, gradcam, hirescam, similarity, expected
):
    scores = {"gradcam": gradcam, "hirescam": hirescam, "centre": 0.5, "random": 0.1}
    page = render_faithfulness_page(photos, scores, similarity)
    assert expected in page and "**Centre" not in page and ("<table" in page) == (photos > 1)
