"""Files written by the first release still load without loss."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, read_files, require, require_program
from site_helpers import find_broken_links, read_article_text

FIRST_RELEASE_COMMIT = "7d7fc53"
CONFIG = """
title = "Kept"
[[study]]
model = "trained.keras"
images = "images"
circuits = false
notes = { "conv1/0" = "A remark on the trained one." }
FINGERPRINT
[study.train]
data = "images"
epochs = 1
[[study]]
model = "net.py:load"
images = "images"
multi_label = false
notes = { "first/0" = "A remark on the coded one." }
FINGERPRINT
"""


def collect_key_paths(value, path=()):
    if isinstance(value, dict):
        return {
            key_path
            for key in value
            for key_path in {(*path, key)} | collect_key_paths(value[key], (*path, key))
        }
    return (
        set().union(*(collect_key_paths(item, path) for item in value))
        if isinstance(value, list)
        else set()
    )


@pytest.fixture
def first_release_environment(tmp_path):
    archive = subprocess.run(
        [require_program("git"), "archive", FIRST_RELEASE_COMMIT], cwd=ROOT, capture_output=True
    )
    require(archive.stdout, f"the commit {FIRST_RELEASE_COMMIT}")
    (directory := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=directory, check=True)
    for part in ("templates", "site_src"):
        (directory / part).rename(directory / "generator" / part)
    return os.environ | {"PYTHONPATH": str(directory)}


@pytest.mark.slow
def test_rebuilds_first_release_output_config_and_model(first_release_environment, project, cli):
    Path("net.py").write_text(
        "import keras\ndef load(): return keras.saving.load_model('model.keras')"
    )
    Path("atlas.toml").write_text(CONFIG.replace("FINGERPRINT", ""))
    subprocess.run(
        [sys.executable, "-m", "generator", "build"], env=first_release_environment, check=True
    )
    old, trained = (
        json.loads(Path("atlas/report.json").read_bytes()),
        Path("trained.keras").read_bytes(),
    )
    config = CONFIG
    for study in old["studies"]:
        config = config.replace("FINGERPRINT", f'notes_for = "{study["fingerprint"]}"', 1)
    Path("atlas.toml").write_text(config)
    Path("atlas/site/CNAME").write_text("mine")

    cli("build")
    cli("build", "--out", "fresh")
    assert read_files("atlas/site") == read_files("fresh/site") | {"CNAME": b"mine"}
    assert find_broken_links(project / "atlas/site") == [] and not Path("atlas/edited").exists()
    assert Path("trained.keras").read_bytes() == trained
    assert "remark on the trained" in read_article_text(Path("atlas/site/trained/learns.html"))
    assert "remark on the coded" in read_article_text(Path("atlas/site/net/learns.html"))
    new = json.loads(Path("atlas/report.json").read_bytes())
    for before, after in zip(old["studies"], new["studies"], strict=True):
        assert collect_key_paths(before | {"findings": []}) <= collect_key_paths(after)
        assert (before["accuracy"], before["images"]) == (after["accuracy"], after["images"])
        assert before["layers"][0]["top"]["image"] == after["layers"][0]["top"]["image"]
