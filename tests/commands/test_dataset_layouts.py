"""End-to-end tests of dataset layouts and label sources, from the command to the accuracy."""

import re
import shlex
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import COLOURS, make_colour_images, read_study, save_class_directories
from keras import layers
from site_helpers import read_article_text

import convatlas
from convatlas.analysis.diagnosis.label_order import find_label_permutation
from convatlas.inputs.labels.matching import match_labels
from convatlas.inputs.labels.raw_labels import RawLabels

REPORT_COMMAND = ("report", "model.keras")


@pytest.mark.parametrize(
    ("layout", "expected_split"),
    [
        ("training_set test_set", "test_set"),
        ("train val test", "test"),
        ("data/Train data/Validation", "data/Validation"),
        ("seg_train/seg_train seg_test/seg_test", "seg_test/seg_test"),
    ],
)
def test_scores_only_the_held_out_split(layout, expected_split, project, cli):
    pixels, labels = make_colour_images()
    for split in layout.split():
        save_class_directories(
            Path("set", split), pixels, labels if split == expected_split else (labels + 1) % 3
        )
    shutil.copytree("images/red", "set/single_prediction")
    assert "only the 24 of" in cli(*REPORT_COMMAND, "set").err
    study = read_study()
    assert (study["accuracy"], study["classes"]) == (1, list(COLOURS))
    assert all(name.startswith(f"{expected_split}/") for name in study["images"])
    assert "divided into splits" in read_article_text(Path("atlas/site/index.html"))


def test_unlabelled_test_split_falls_back_to_validation(project, cli):
    for split in ("train", "valid"):
        shutil.copytree("images", f"set/{split}")
    shutil.copytree("images/red", "set/test")
    cli(*REPORT_COMMAND, "set")
    assert read_study()["images"][0] == "valid/blue/000.png"


@pytest.mark.parametrize("has_splits", [False, True])
def test_empty_directory_counts_as_a_class(has_splits, project, cli):
    if has_splits:
        shutil.copytree("images", "set/train")
    shutil.copytree("images", directory := Path("set", "test" * has_splits), dirs_exist_ok=True)
    shutil.rmtree(directory / "blue")
    if not has_splits:
        (directory / "blue").mkdir()
    cli(*REPORT_COMMAND, "set")
    assert (read_study()["accuracy"], read_study()["classes"]) == (1, list(COLOURS))


@pytest.mark.parametrize("photos", ["images/red/016.png", "images/red", "./images/red/../red/016*"])
def test_photo_in_dataset_keeps_its_name_and_label(photos, project, cli):
    cli(*REPORT_COMMAND, "images", "--photos", photos)
    assert read_study()["photos"][0]["image"] == "red/016.png"
    assert "Labelled red." in read_article_text(Path("atlas/site/model/photos.html"))


def make_gray_level_task(class_count):
    """Save a model that predicts k for grey level 20 * k; return matching images and labels."""
    stack = [
        layers.Conv2D(1, 1),
        layers.GlobalAveragePooling2D(),
        layers.Dense(class_count, "softmax"),
    ]
    model = keras.Sequential([keras.Input((6, 6, 1)), layers.Rescaling(1 / 255), *stack])
    k = np.arange(class_count)
    model.set_weights([np.full((1, 1, 1, 1), 255 / 20), np.zeros(1), 10.0 * k[None], -5.0 * k**2])
    model.save("model.keras")
    labels = np.repeat(k, 10)
    return np.broadcast_to(20 * labels[:, None, None], (len(labels), 6, 6)).astype(np.uint8), labels


def assert_suggested_orders_apply(cli, *command, initial_accuracy):
    message = cli(*REPORT_COMMAND, *command, fails=True).message
    assert f"Accuracy is {initial_accuracy:.1%}, and would be 100.0%" in message
    assert not Path("atlas/site").exists()
    for line, accuracy in zip(message.splitlines()[-2:], (initial_accuracy, 1), strict=True):
        cli(*REPORT_COMMAND, *command, *shlex.split(line.partition(":")[2]))
        assert read_study()["accuracy"] == pytest.approx(accuracy)
    return message


def test_detects_classes_swapped_by_a_renamed_directory(project, cli):
    save_class_directories(
        Path("set"), *make_gray_level_task(4), ["airplane", "car", "bird", "cat"]
    )
    message = assert_suggested_orders_apply(cli, "set", initial_accuracy=0.5)
    assert "'car' is mapped to output 2, but the model predicts 1" in message
    assert read_study()["classes"] == ["airplane", "car", "bird", "cat"]
    Path("names.txt").write_text("airplane\nbird\ncar\ncat")
    cli(*REPORT_COMMAND, "set", "--classes", "names.txt")
    assert read_study()["accuracy"] == 0.5


def test_suggests_keras_order_for_numeric_directories(project, cli):
    save_class_directories(Path("set"), *make_gray_level_task(12), sorted(map(str, range(12))))
    Path("names.txt").write_text("\n".join("abcdefghijkl"))
    message = assert_suggested_orders_apply(
        cli, "set", "--classes", "names.txt", initial_accuracy=2 / 12
    )
    assert message.endswith("--label-order keras")


def test_suggests_from_1_order_when_last_class_is_absent(project, cli):
    pixels, labels = make_gray_level_task(12)
    np.savez("set.npz", x=pixels[:110:10], y=labels[:110:10] + 1)
    assert assert_suggested_orders_apply(cli, "set.npz", initial_accuracy=0).endswith(
        "--label-order from-1"
    )


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    ("class_count", "image_count", "accuracy"),
    [(1000, 500, 0.7), (10, 300, 0.0), (3, 12, 0.5), (2, 200, None)],
)
def test_suggests_no_order_for_an_inaccurate_model(class_count, image_count, accuracy, seed):
    rng = np.random.default_rng(seed)
    targets = (
        rng.integers(0, class_count, image_count)
        if accuracy is not None
        else np.arange(image_count) > 20
    )
    random_predictions = rng.integers(0, class_count, image_count) * (accuracy is not None)
    predictions = np.where(rng.random(image_count) < (accuracy or 0), targets, random_predictions)
    labels = match_labels(RawLabels("array", "", [(str(int(n)),) for n in targets]), class_count)
    assert find_label_permutation(labels, np.arange(image_count), predictions) is None


@pytest.mark.parametrize("labelled_classes", [np.arange(1000), np.arange(0, 1000, 2)])
def test_suggests_no_order_for_consistently_misclassified_classes(labelled_classes):
    rng, class_predictions = np.random.default_rng(0), np.arange(1000)
    class_predictions[rng.choice(labelled_classes, 50, replace=False)] = rng.integers(0, 1000, 50)
    targets = labelled_classes.repeat(10)
    labels = match_labels(RawLabels("array", "", [(str(n),) for n in targets]), 1000)
    assert (
        find_label_permutation(labels, np.arange(len(targets)), class_predictions[targets]) is None
    )
    # A real swap is still detected, and no other class is remapped.
    class_predictions[[2, 4]], expected = (4, 2), np.arange(1000)
    expected[[2, 4]] = 4, 2
    assert find_label_permutation(
        labels, np.arange(len(targets)), class_predictions[targets]
    ).tolist() == list(expected)


@pytest.mark.parametrize("header", [",id_code,label", "id,image_id,label"])
def test_matches_shuffled_rows_to_numeric_file_names(header, project, cli):
    pixels, labels = make_colour_images()
    save_class_directories(Path(), pixels, labels, ["flat"] * 3)
    order = np.random.default_rng(0).permutation(len(labels))
    Path("t.csv").write_text(
        "\n".join([header, *(f"{r},{n},{labels[n]}" for r, n in enumerate(order))])
    )
    command = (*REPORT_COMMAND, "flat", "--labels", "t.csv")
    if header.startswith("id"):
        assert re.search("'id', 'image_id'.*--image-column", cli(*command, fails=True).message)
        command += ("--image-column", "image_id")
    cli(*command)
    assert read_study()["accuracy"] == 1


def test_scores_multi_label_head_on_multi_label_table(project):
    model = keras.models.load_model("model.keras")
    model.layers[-1].activation = keras.activations.sigmoid
    cells = ["blue green"] * 8 + ["blue green"] * 8 + ["red"] * 7 + ["blue green"]
    Path("t.csv").write_text("image,tags\n" + "\n".join(f"{n},{c}" for n, c in enumerate(cells)))
    convatlas.report(model, "images", labels="t.csv")
    study = read_study()
    assert (study["model"]["head"], study["classes"]) == ("multi-label", list(COLOURS))
    assert study["accuracy"] == 23 / 24


@pytest.mark.parametrize("images", ["export", "export/test"])
def test_reads_labels_from_roboflow_classes_csv(images, project):
    for split in ("train", "test"):
        (directory := Path("export", split)).mkdir(parents=True)
        rows = ["filename, blue, green, red"]
        for path in sorted(Path("images").rglob("*.png")):
            name = f"{path.stem}_png.rf.{split}.png"
            (directory / name).write_bytes(path.read_bytes())
            rows.append(", ".join([name, *(f"{path.parent.name == c:d}" for c in COLOURS)]))
        (directory / "_classes.csv").write_text("\n".join(rows))
    predictions = convatlas.analyse("model.keras", images).predictions
    assert predictions["label"] == predictions["predicted"] == np.repeat([*COLOURS], 8).tolist()
