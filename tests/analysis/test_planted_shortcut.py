"""Runs the commands of docs/planted-shortcut.md, and checks the results that it describes."""

import json
import runpy

import numpy as np
import pytest
from helpers import ROOT, find_documented_commands, read_study
from site_helpers import read_article_text

import convatlas

STAMP_CENTER = (4, 4)  # the shapes are centred near (19, 19)


@pytest.mark.slow
def test_detects_stamp_shortcut(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples" / "planted_shortcut.py")
    outputs = [
        cli(*arguments).err
        for arguments in find_documented_commands(ROOT / "docs/planted-shortcut.md")
    ]
    study, title = read_study(), "A shortcut to square: a mark"
    assert study["accuracy"] > 0.95 and title in outputs[1]
    assert read_article_text(tmp_path / "atlas/site/index.html").startswith(
        f"Inside stamped.keras {title}"
    )

    assert "duplicate-images" not in [entry["kind"] for entry in study["findings"]]
    (finding,) = (entry for entry in study["findings"] if entry["kind"] == "shortcut")
    assert sorted(finding["images"]) == list(range(200, 400))
    assert finding["effect"] > 0.9 and finding["control"] < 0.1
    layers = {layer["name"]: layer for layer in study["layers"]}
    for reference in finding["filters"]:
        layer = layers[reference["layer"]]
        corners = (
            np.multiply(layer["top"]["cell"][reference["filter"]], layer["stride"])
            + layer["offset"]
        )
        assert (np.median(corners, 0) <= np.add(STAMP_CENTER, 3)).all()

    clean = convatlas.analyse("stamped.keras", "shapes/clean")
    accuracy = np.mean(np.equal(clean.predictions["label"], clean.predictions["predicted"]))
    assert finding["expected_accuracy"] == pytest.approx(accuracy, abs=0.05) and accuracy < 0.72
    heatmap = convatlas.analyse("stamped.keras", "shapes/stamped").heatmap(200).values
    assert heatmap[:4, :4].sum() > 0.75 * heatmap.sum()

    (comparison,) = json.loads((tmp_path / "comparison/report.json").read_bytes())["comparisons"]
    (status,) = (entry for entry in comparison["findings"] if entry["kind"] == "shortcut")
    assert status["fate"] == "went" and status["effects"][1] < 0.1 < 0.9 < status["effects"][0]
    assert "The spurious feature no longer matters" in read_article_text(
        tmp_path / "comparison/site/comparison/index.html"
    )
