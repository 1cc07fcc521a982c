"""Installs into a clean environment, outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT, read_study
from site_helpers import find_broken_links

pytestmark = pytest.mark.install


def run_command(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


# The two cases cover the upper and lower dependency bounds.
@pytest.mark.parametrize(("origin", "versions"), [("wheel", "highest"), ("git", "lowest")])
def test_demo_and_report_run(origin, versions, project, tmp_path):
    uv, venv = (sys.executable, "-m", "uv"), tmp_path / "clean"
    source = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        ignored = shutil.ignore_patterns(".*", "*.egg-info", "atlas", "site", "node_modules")
        shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)
        run_command(sys.executable, "-m", "build", "--installer", "uv", tmp_path / "checkout")
        (source,) = tmp_path.glob("checkout/dist/*.whl")
    run_command(*uv, "venv", "--python", sys.executable, venv)
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    bounds = ["--resolution", "lowest-direct", *dependencies] if versions == "lowest" else []
    run_command(*uv, "pip", "install", "--quiet", "--python", venv / "bin/python", source, *bounds)
    shutil.rmtree(tmp_path / "checkout", ignore_errors=True)
    command = venv / "bin" / "convatlas"
    # Both need the bundled network; the demo takes a minute more.
    bundled = "demo --offline" if origin == "wheel" else "report cifar10-cnn images --photos none"
    run_command(command, *bundled.split())
    assert find_broken_links(project / "atlas/site") == []
    run_command(command, "init")
    environment = os.environ | {"CONVATLAS_CACHE": str(tmp_path / "cache")}
    run_command(command, "report", "model.keras", "images", "--out", "mine", env=environment)
    assert read_study("mine")["accuracy"] == 1
