"""`--fail-on` exits with 0 only if every requested check ran and found nothing."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import make_colour_images, make_colour_model, save_class_directories
from scipy import stats
from site_helpers import read_article_text

from convatlas.analysis.comparison.predictions import PairedChange

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{:064}\nsize 1234\n"
FAST_OPTIONS = ("--no-circuits", "--photos", "none")
REPORT = ("report", "model.keras", "images", *FAST_OPTIONS)
STUDY_TOML = (
    '[[study]]\nmodel = "model.keras"\nimages = "images"\ncircuits = false\nphotos = "none"\n'
)


def read_comparison():
    return json.loads(Path("atlas/report.json").read_bytes())["comparisons"][0]


def test_merges_repeated_options_with_config(project, cli):
    cli(*REPORT, "--fail-on", "duplicate-images", "--fail-on", "near-chance")
    shutil.copy("images/red/016.png", "images/red/copy.png")
    Path("atlas.toml").write_text(f'fail_on = ["duplicate-images"]\n{STUDY_TOML}')
    for command in (
        (*REPORT, "--fail-on", "near-chance, duplicate-images", "--fail-on", "near-chance"),
        ("build", "--fail-on", "near-chance"),
    ):
        result = cli(*command, fails=True)
        assert result.message == 3 and "match --fail-on: duplicate-images." in result.err
    # A finding takes precedence, and the check that could not run is still reported.
    result = cli("build", "--fail-on", "label-error", fails=True)
    assert result.message == 3 and "could not check label-error" in result.err


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("shortcut", 'classes = ["a", "b", "c"]', "no label matches an output"),
        ("near-chance", 'classes = ["a", "b", "c"]', "no label matches an output"),
        ("near-chance", 'classes = ["blue", "green", "c"]', "only 16 of the 24 images are"),
        ("label-error", "", "it requires 50 labelled images"),
        ("dead-filter", "", "it requires 300 images"),
    ],
)
def test_skipped_check_exits_with_4(kind, settings, reason, project, cli):
    Path("atlas.toml").write_text(f'verdict = false\nfail_on = ["{kind}"]\n{STUDY_TOML}{settings}')
    result = cli("build", fails=True)
    assert result.message == 4 and "index.html" in result.out
    assert f"could not check {kind} for 'model', because {reason}" in result.err


@pytest.mark.parametrize(("pointer_count", "passes"), [(1, True), (21, False)])
def test_low_coverage_from_unreadable_files_exits_with_4(pointer_count, passes, project, cli):
    for index, path in enumerate(sorted(Path("images").rglob("*.png"))[:pointer_count]):
        path.write_text(LFS_POINTER.format(index))
    result = cli(*REPORT, "--fail-on", "duplicate-images", fails=not passes)
    assert passes or (result.message == 4 and "only 3 of the 24 images can be read" in result.err)


def test_unreadable_training_split_leaves_leakage_unchecked(project, cli):
    shutil.copytree("images", "data/test")
    for index, path in enumerate(shutil.copytree("images", Path("data/train")).rglob("*.png")):
        path.write_text(LFS_POINTER.format(index))
    result = cli(
        "report", "model.keras", "data", *FAST_OPTIONS, "--fail-on", "duplicate-images", fails=True
    )
    assert result.message == 4 and "only 0 of the 24 training images can be read" in result.err


def test_photos_only_study_passes_only_if_another_has_images(project, cli):
    config = 'fail_on = ["near-chance"]\n[[study]]\nname = "p"\nmodel = "model.keras"\n'
    Path("atlas.toml").write_text(config := f'{config}photos = "images/red/016.png"\n')
    assert "because it has no 'images'" in cli("build", fails=True).err
    Path("atlas.toml").write_text(config + STUDY_TOML)
    cli("build")


@pytest.mark.parametrize("kind", ["regression-error", "class-selectivity", "silent-filter"])
def test_rejects_informational_kinds(kind, project, cli):
    assert "also occurs in healthy models" in cli(*REPORT, "--fail-on", kind, fails=True).message
    assert not Path("atlas").exists()


@pytest.mark.parametrize(
    ("classes", "status", "verdict", "headline"),
    [
        ("blue green red", 3, "worse", "Worse On 24 images"),
        ("blue green reds", 4, "incomplete", "8 images left out; on the rest, no change"),
        ("a b c", 4, "incomplete", "Not scored Only one model"),
    ],
)
def test_excluded_class_fails_gate(classes, status, verdict, headline, project, cli):
    model = make_colour_model()
    model.layers[-1].bias.assign([0, 0, -100])  # it never predicts red
    model.save("new.keras")
    Path("new.txt").write_text(classes.replace(" ", "\n"))
    options = ("--new-classes", "new.txt", "--fail-on", "worse", *FAST_OPTIONS)
    result = cli("compare", "model.keras", "new.keras", "images", *options, fails=True)
    assert (result.message, read_comparison()["verdict"]) == (status, verdict)
    assert read_article_text(Path("atlas/site/comparison/index.html")).startswith(
        f"From model to new {headline}"
    )
    if classes.endswith("reds"):
        assert read_comparison()["excluded"] == {"images": 8, "classes": ["red"]}
        assert "label of 8 images ('red')" in result.err


def test_comparison_without_labels_exits_with_4(project, cli):
    command = ("compare", "model.keras", "model.keras", "images/red", *FAST_OPTIONS)
    assert cli(*command, "--fail-on", "worse", fails=True).message == 4
    assert read_comparison()["verdict"] == "incomplete"


def test_extra_class_without_images_excludes_nothing(project, cli):
    old = make_colour_model()
    new = keras.Sequential([keras.Input((16, 16, 3)), *old.layers[:-1], keras.layers.Dense(4)])
    new.layers[-1].set_weights([8 * np.eye(5, 4) * [1, 1, 1, 0], np.zeros(4)])
    new.save("new.keras")
    Path("new.txt").write_text("blue\ngreen\nred\nyellow")
    save_class_directories(Path("more"), *make_colour_images(2))
    options = ("--new-classes", "new.txt", "--fail-on", "worse", *FAST_OPTIONS)
    assert "leaves out no image" in cli("compare", "model.keras", "new.keras", "more", *options).err


@pytest.mark.parametrize("count", [2, 5, 200])
def test_regression_interval_matches_paired_t_test(count):
    before, after = np.random.default_rng(count).exponential(size=(2, count))
    change, expected = PairedChange.from_scores(before, after), stats.ttest_rel(after, before)
    assert (change.low, change.high) == pytest.approx(tuple(expected.confidence_interval()))


def test_accuracy_interval_is_clipped_to_valid_range():
    correct = np.ones(3, bool)
    assert (
        PairedChange.from_scores(~correct, correct).high,
        PairedChange.from_scores(correct, ~correct, 1000).low,
    ) == (1, -1)
