"""The demo and the two configs that the repository ships."""

import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import keras
import numpy as np
import pytest
from helpers import ROOT, read_study
from site_helpers import find_broken_links, parse_page, read_article_text

from convatlas.commands import demo as demo_command
from convatlas.study import extras


@pytest.fixture
def small_extras_budget(monkeypatch):
    plan = extras.plan_extras
    monkeypatch.setattr(
        extras, "plan_extras", lambda network, _, *rest: plan(network, 0.001, *rest)
    )


def test_demo_builds_both_articles(demo):
    *_, page, last = demo.result.stdout.splitlines()
    assert page == "Open atlas/site/index.html" and "demo --images cifar10" in last
    looks = read_article_text(demo.site / "vgg16/looks.html")
    assert "7 × 7 × 512" in looks and "138,357,544" in looks and "espresso" in looks
    learns = read_article_text(demo.site / "six-layer-network/learns.html")
    assert "3, 5, 10, 14, 24 and 32" in learns and "stands in for its class" in learns
    assert read_study(demo.folder / "atlas", 1)["trust"]["quick"]["enough"]
    assert find_broken_links(demo.site) == []


def test_demo_lists_correct_predictions_first_and_astronaut_last(demo):
    astronaut = read_study(demo.folder / "atlas")["photos"][0]["predictions"][0]["label"]
    captions = [
        link.text for link in parse_page(demo.site / "index.html").select(".photos")[0]("a")
    ]
    assert captions[0].startswith("espresso") and captions[-1].startswith(astronaut)
    before, _, section = read_article_text(demo.site / "vgg16/looks.html").partition(
        "A doubtful prediction"
    )
    assert astronaut not in before and f'predicts "{astronaut}"' in section
    assert "astronaut, and no class has that name" in section


@pytest.mark.parametrize("builder", [("mkdocs", "build", "--strict"), ("zensical", "build")])
def test_mkdocs_and_zensical_build_the_output(builder, demo, tmp_path):
    shutil.copytree(
        demo.folder / "atlas", tmp_path / "atlas", ignore=shutil.ignore_patterns("site")
    )
    shutil.copy(ROOT / "mkdocs.yml", tmp_path)
    directory = tmp_path if builder[0] == "mkdocs" else tmp_path / "atlas"
    subprocess.run([sys.executable, "-m", *builder], cwd=directory, check=True)
    assert (directory / "site/vgg16/looks.html").is_file() and find_broken_links(
        directory / "site"
    ) == []


@pytest.mark.slow
def test_only_demo_falls_back_when_hub_is_unreachable(project, cli, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    monkeypatch.setattr(demo_command, "EXTRAS_BUDGET_MINUTES", 0.001)
    assert "'weights' setting" in cli("report", "vgg16", "images", fails=True).message
    assert "could not be reached" in cli("demo", "--images", "images").err
    assert "in place of VGG16" in read_article_text(Path("atlas/site/heat-maps/looks.html"))


@pytest.mark.slow
def test_root_config_builds(hub, project, cli, monkeypatch, cifar, small_extras_budget):
    """Random weights and a part of the test set replace Keras' two downloads."""
    vgg19, arrays = keras.applications.VGG19, np.load(cifar / "cifar10.npz")
    splits = [(arrays["x_test"], arrays["y_test"].reshape(-1, 1))] * 2
    monkeypatch.setattr(keras.applications, "VGG19", lambda weights: vgg19(weights=None))
    monkeypatch.setattr(keras.datasets.cifar10, "load_data", lambda: splits)
    monkeypatch.setenv("CONVATLAS_CACHE", str(project / "cache"))
    cli("build", ROOT / "atlas.toml")
    assert "143,667,240" in read_article_text(Path("atlas/site/vgg19/looks.html"))
    assert np.shape(read_study()["photos"][0]["maps"]["mean_activation"]) == (7, 7)
    assert "the CIFAR-10 test set" in read_article_text(Path("atlas/site/cifar10/learns.html"))


@pytest.mark.slow
def test_local_example_config_builds(hub, project, cli, cifar, small_extras_budget):
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("cifar10*"))
    Path("examples/cifar10-test-jpeg").symlink_to(cifar / "cifar10-test-jpeg")
    cli("build", "examples/local.toml")
    study = read_study(index=1)
    assert len(study["images"]) == 10_000 and 0.8 < study["accuracy"] < 0.86
    learns = read_article_text(Path("atlas/site/cifar10/learns.html"))
    assert all(part in learns for part in ("Wheels, nearly all", "Imposters", "two classes"))
    wheels = [study["images"][image] for image in study["layers"][3]["top"]["image"][63]]
    assert {name.split("/")[0] for name in wheels} <= {"automobile", "truck"}
