"""The docs' commands and examples run, their links resolve, and the reference is complete."""

import http.server
import re
import tomllib
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    COLOURS,
    ROOT,
    find_code_blocks,
    find_documented_commands,
    make_colour_images,
    make_colour_model,
    read_study,
    save_class_directories,
)
from PIL import Image

from convatlas.analysis.heatmaps.methods import METHODS
from convatlas.settings import AtlasSettings, StudySettings, TrainingSettings, validate_settings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The tutorial has a test of its own.
EXECUTED_PAGES = [page for page in PAGES if page.stem != "planted-shortcut"]


@pytest.fixture
def example_namespace(project, monkeypatch):
    pixels, labels = make_colour_images(10, (32, 32))
    make_colour_model(names=("conv2d", "conv2d_1")).save("model.keras")
    Path("labels.txt").write_text("\n".join(COLOURS))
    save_class_directories(
        Path("images"), *make_colour_images(17, seed=1)
    )  # enough for every check
    Path("photos").mkdir()
    Image.fromarray(pixels[0]).save("photos/cat.jpg")
    splits = [(pixels, labels[:, None])] * 2
    monkeypatch.setattr(keras.datasets.cifar10, "load_data", lambda: splits)
    monkeypatch.setenv("CONVATLAS_CACHE", str(project.parent / "cache"))
    monkeypatch.setattr(http.server.ThreadingHTTPServer, "serve_forever", lambda _: None)
    monkeypatch.setattr("convatlas.analysis.budget.LAPTOP_OPERATIONS_PER_MINUTE", 1)
    return {"model": make_colour_model(), "x_test": pixels, "y_test": labels, "np": np}


@pytest.mark.parametrize("page", EXECUTED_PAGES, ids=lambda page: page.stem)
def test_commands_and_examples_run(page, example_namespace, cli):
    for block in find_code_blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", block):
            Path(name[1]).write_text(block)
    for command in find_documented_commands(page):
        cli(*command, *["--port", 0] * (command[0] == "serve"))
    for block in find_code_blocks(page, "python"):
        exec(block, example_namespace)
    for block in find_code_blocks(page, "toml"):
        assert validate_settings(AtlasSettings, tomllib.loads(block)).study
    for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists(), link


def test_every_setting_method_and_key_is_documented(project, cli):
    def find_undocumented(names, page):
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        return [name for name in names if f"`{name}`" not in text]

    settings = [
        *StudySettings.model_fields,
        *TrainingSettings.model_fields,
        "title",
        "introduction",
        "fail_on",
    ]
    assert find_undocumented(settings, "configuration.md") == []
    assert find_undocumented(METHODS, "methods.md") == []
    cli("report", "model.keras", "images")
    study = read_study()
    assert (
        find_undocumented([*study, *study["layers"][0], *study["photos"][0]], "report-json.md")
        == []
    )
