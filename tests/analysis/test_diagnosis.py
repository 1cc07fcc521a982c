"""Detection of faults injected into data, checked against ground truth and Keras' predictions."""

import csv
from pathlib import Path

import keras
import numpy as np
import pytest
import skimage
from helpers import make_colour_images, make_colour_model, read_study, save_class_directories
from keras import layers
from PIL import Image, ImageEnhance
from scipy import ndimage
from site_helpers import find_broken_links, parse_page, read_article_text

import convatlas
from convatlas.analysis.diagnosis.spurious_features import Overlay
from convatlas.analysis.neighbours import find_nearest_neighbours
from convatlas.analysis.statistics import l2_normalize

LOGO = np.kron(np.eye(3)[::-1] + np.eye(3) > 0, np.ones((2, 2)))[..., None] * (255, 0, 255)


def make_stripes(count, seed, strength=14):
    """Smoothed noise with faint stripes, whose orientation is the class."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    pixels = ndimage.gaussian_filter(rng.normal(0, 180, (count, 24, 24, 3)), 1.5, axes=(1, 2))
    angles = labels * np.pi / 3 + rng.uniform(-0.25, 0.25, count)
    projection = np.tensordot(
        np.stack([np.cos(angles), np.sin(angles)], 1), np.indices((24, 24)), 1
    )
    frequency, phase, gain = rng.uniform((0.9, 0, 0.3), (1.8, 7, 1.7), (count, 3)).T[
        ..., None, None
    ]
    pixels += (strength * gain * np.sin(projection * frequency + phase))[..., None]
    return (pixels + rng.normal(128, 12, (count, 1, 1, 3))).clip(0, 255), labels


def add_logo(image, rng):
    top, left = rng.integers(0, 19, 2)
    image[top : top + 6, left : left + 6] = LOGO
    return image


def add_letterbox(image, rng):
    image[:3] = image[-3:] = 0
    return image


def add_color_cast(image, rng):
    return (image + np.array([35, 0, -35])).clip(0, 255)


def add_caption(image, rng):
    letters = np.random.default_rng(1).random((6, 18, 1)) < 0.4
    image[9:15, 3:21] += 0.4 * letters * (255 - image[9:15, 3:21])
    return image


def sharpen(image, rng):
    return (image + 8 * (image - ndimage.gaussian_filter(image, 0.7, axes=(0, 1)))).clip(0, 255)


def apply_feature(pixels, mask, feature):
    rng = np.random.default_rng(0)
    return np.uint8(
        [
            feature(p.copy(), rng) if is_selected else p
            for p, is_selected in zip(pixels, mask, strict=True)
        ]
    )


def train_model(pixels, labels, epochs=6, pooling=layers.GlobalMaxPooling2D):
    keras.utils.set_random_seed(0)
    convolutions = [layers.Conv2D(16, 5, stride, activation="relu") for stride in (1, 2)]
    head = [pooling(), layers.Dense(3, "softmax")]
    model = keras.Sequential(
        [keras.Input((24, 24, 3)), layers.Rescaling(1 / 40, -3), *convolutions, *head], name="net"
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.fit(pixels, labels, epochs=epochs, verbose=0)
    return model


@pytest.fixture(scope="module")
def clean_model():
    return train_model(*make_stripes(1200, 0))


def get_findings(kind, model, pixels, labels):
    findings = convatlas.analyse(model, np.uint8(pixels), labels=labels).findings
    return [finding for finding in findings if finding["kind"] == kind]


def compute_precision_recall(images, planted):
    true_positives = np.isin(images, planted).sum()
    return true_positives / len(images), true_positives / len(planted)


@pytest.mark.parametrize(
    ("feature", "name"),
    [
        (add_logo, "mark"),
        (add_caption, "mark"),
        (sharpen, "sharpening"),
        (add_letterbox, "frame or background"),
        (add_color_cast, "colour cast"),
    ],
)
@pytest.mark.slow
def test_reports_shortcut_images_and_effect(feature, name):
    pixels, labels = make_stripes(1800, 1, strength=5)
    has_feature = (labels == 2) & (np.arange(1800) % 5 > 0)
    modified = apply_feature(pixels, has_feature, feature)
    model = train_model(modified[600:], labels[600:])
    (finding,) = get_findings("shortcut", model, modified[:600], labels[:600])
    assert (finding["class"], finding["cue"]) == (2, name)
    assert min(compute_precision_recall(finding["images"], np.flatnonzero(has_feature[:600]))) > 0.9

    def predict(images):
        return model.predict(images, verbose=0).argmax(1)

    negatives = pixels[:600][labels[:600] != 2]
    expected_effect = np.mean(predict(apply_feature(negatives, [True] * 400, feature)) == 2)
    assert (
        finding["effect"] == pytest.approx(expected_effect, abs=0.15) and finding["control"] < 0.4
    )
    clean_accuracy = np.mean(predict(pixels[:600]) == labels[:600])
    assert finding["expected_accuracy"] == pytest.approx(clean_accuracy, abs=0.08)


def test_object_parts_and_unlearned_features_are_not_shortcuts(clean_model):
    pixels, labels = make_stripes(600, 2)
    for modified in (pixels, apply_feature(pixels, labels == 0, add_color_cast)):
        findings = convatlas.analyse(clean_model, np.uint8(modified), labels=labels).findings
        assert [f for f in findings if f["kind"] in ("shortcut", "duplicate-images")] == []
    assert not get_findings("shortcut", make_colour_model(), *make_colour_images(100))


@pytest.mark.parametrize("has_constant_color", [True, False])
def test_moving_disc_is_an_overlay_only_with_constant_color(has_constant_color):
    rng = np.random.default_rng(0)
    pixels = rng.integers(40, 160, (72, 1, 1, 3)) + rng.normal(0, 12, (72, 32, 32, 3))
    positions = rng.integers(8, 24, (24, 2))
    for image, position in zip(pixels, positions, strict=False):
        disc = skimage.draw.disk(position, 5.5)
        image[disc] = (230, 130, 200) if has_constant_color else rng.integers(120, 230, 3)
    assert bool(Overlay.fit_moving(pixels[:24], pixels[24:], positions)) == has_constant_color


def test_aligned_faces_are_not_a_mark():
    pixels = np.uint8(255 * skimage.data.lfw_subset()[:, :24, :24, None].repeat(3, 3))
    labels = np.arange(200) // 100
    shortcuts = get_findings(
        "shortcut", train_model(pixels, labels, 15, layers.Flatten), pixels, labels
    )
    # Many of the non-face images do have a black bar.
    assert {(s["class"], s["cue"]) for s in shortcuts} <= {(1, "frame or background")}


@pytest.mark.parametrize("seed", [4, 6])
def test_detects_class_conditional_label_noise(clean_model, seed):
    pixels, labels = make_stripes(600, seed, strength=25)
    mislabelled = np.flatnonzero(labels == 1)[::7]
    labels[mislabelled] = 2
    (finding,) = get_findings("label-error", clean_model, pixels, labels)
    assert min(compute_precision_recall(finding["images"], mislabelled)) > 0.8


def test_separates_error_slice_from_label_errors(clean_model, tmp_path):
    pixels, labels = make_stripes(1200, 3, strength=25)
    dark, mislabelled = np.arange(0, 180, 3), np.arange(601, 1200, 12)
    pixels[dark] *= 0.12
    labels[mislabelled] = 2
    page = convatlas.report(clean_model, np.uint8(pixels), tmp_path, labels=labels, circuits=False)
    findings = {finding["kind"]: finding for finding in read_study(tmp_path)["findings"]}
    error_slice, errors = findings["error-slice"], findings["label-error"]
    assert (
        min(compute_precision_recall(error_slice["images"], dark)) > 0.9
        and "darker" in error_slice["traits"]
    )
    is_correct = clean_model.predict(np.uint8(pixels), verbose=0).argmax(1) == labels
    assert error_slice["accuracy"] == pytest.approx(is_correct[error_slice["images"]].mean())
    assert (
        min(compute_precision_recall(errors["images"], mislabelled)) > 0.7
        and not np.isin(errors["images"], dark).any()
    )
    assert (
        errors["suggested"][:20] == [1] * 20
        and sorted(errors["chances"])[::-1] == errors["chances"]
    )

    titles = [title.get_text() for title in parse_page(page).select(".verdict b")]
    assert [title.partition(":")[0] for title in titles] == [
        "An error slice in class 0",
        "Likely label errors",
    ]
    assert find_broken_links(page.parent) == []
    rows = list(csv.DictReader((tmp_path / "predictions.csv").open(encoding="utf-8-sig")))
    assert {rows[image]["findings"] for image in error_slice["images"]} == {"error-slice"}


@pytest.mark.slow
def test_detects_memorised_label_errors():
    pixels, labels = make_stripes(450, 4, strength=30)
    mislabelled = np.arange(0, 450, 11)
    labels[mislabelled] = (labels[mislabelled] + 1) % 3
    model = train_model(pixels, labels, 40, layers.Flatten)
    assert (
        model.predict(pixels[mislabelled], verbose=0).argmax(1) == labels[mislabelled]
    ).mean() > 0.9
    (finding,) = get_findings("label-error", model, pixels, labels)
    assert (
        finding["memorised"] and min(compute_precision_recall(finding["images"], mislabelled)) > 0.7
    )


def test_detects_near_duplicates_across_labels_and_splits(clean_model, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    clean_model.save("model.keras")
    for split, seed in (("train", 5), ("test", 6)):
        pixels, labels = make_stripes(90, seed)
        save_class_directories(Path("data", split), np.uint8(pixels), labels, "abc")

    def copy_image(source, target, transform=lambda image: image):
        transform(Image.open(f"data/{source}")).save(f"data/{target}")

    copy_image("test/a/000.png", "test/a/large.png", lambda image: image.resize((60, 60)))
    copy_image(
        "test/a/003.png", "test/b/bright.png", lambda x: ImageEnhance.Brightness(x).enhance(1.2)
    )
    copy_image("train/c/002.png", "test/c/leaked.png")
    result = cli(
        "report", "model.keras", "data", "--fail-on", "shortcut,duplicate-images", fails=True
    )
    assert result.message == 3 and "index.html" in result.out and "- Near-duplicates." in result.err
    study = read_study()
    (finding,) = (f for f in study["findings"] if f["kind"] == "duplicate-images")
    groups = [
        [study["images"][image][5:] for image in error_slice] for error_slice in finding["groups"]
    ]
    assert groups == [["a/003.png", "b/bright.png"], ["a/000.png", "a/large.png"]]
    (leak,) = finding["in_training"]
    assert (study["images"][leak["image"]], leak["training"]) == (
        "test/c/leaked.png",
        "train/c/002.png",
    )
    cli("report", "model.keras", "data", "--fail-on", "shortcut")
    assert (
        "'shortcut'?"
        in cli("report", "model.keras", "data", "--fail-on", "shortcuts", fails=True).message
    )


def test_clean_verdict_lists_passed_checks_and_skip_reasons(project, cli):
    stderr = cli("report", "model.keras", "images").err
    for text in (stderr, read_article_text(project / "atlas/site/index.html")):
        assert "Checked, and nothing found: near-duplicates." in text
        assert "Not checked, because it requires 50 labelled images: label errors." in text
    assert set(read_study()["unchecked"]) == {"shortcut", "error-slice", "label-error"}


def test_approximate_search_finds_near_duplicates():
    rng = np.random.default_rng(0)
    rows = l2_normalize(rng.normal(size=(6000, 40)))
    rows = l2_normalize(np.vstack([rows, rows[:300] + rng.normal(0, 0.02, (300, 40))]))
    assert (
        np.mean(
            find_nearest_neighbours(rows, np.arange(6300), 2, 3).index[6000:, 0] == np.arange(300)
        )
        > 0.97
    )


@pytest.mark.slow
def test_cifar10_has_no_shortcut_and_injected_label_errors_are_detected(cifar):
    findings = convatlas.analyse("cifar10-cnn", cifar / "cifar10-test-jpeg").findings
    assert "shortcut" not in [finding["kind"] for finding in findings]
    with np.load(cifar / "cifar10.npz") as arrays:
        pixels, labels = arrays["x_test"], arrays["y_test"].ravel()
    mislabelled = np.arange(0, 1000, 10)
    labels[mislabelled] = (labels[mislabelled] + 1 + mislabelled // 10 % 9) % 10
    assert (
        min(
            compute_precision_recall(
                get_findings("label-error", "cifar10-cnn", pixels, labels)[0]["images"], mislabelled
            )
        )
        > 0.85
    )


@pytest.mark.slow
def test_singleton_classes_are_not_label_errors(vgg16_site):
    label_errors = [
        f for f in read_study(vgg16_site.parent)["findings"] if f["kind"] == "label-error"
    ]
    assert not any(finding["memorised"] or len(finding["images"]) > 3 for finding in label_errors)
