"""Imports follow the layering, and the workflows pass actionlint."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, read_study, require_program

# A subpackage may import only those before it.
PACKAGE_ORDER = [
    "errors",
    "terminal",
    "files",
    "hardware",
    "cache",
    "text",
    "settings",
    "inputs",
    "structure",
    "backend",
    "network",
    "analysis",
    "study",
    "drawing",
    "publish",
    "commands",
]
SUBPACKAGE_BY_FILE = {
    file: file.relative_to(ROOT / "generator").parts[0].removesuffix(".py")
    for file in (ROOT / "generator").rglob("*.py")
}


def iter_imports(nodes, file):
    package = ["convatlas", *file.relative_to(ROOT / "generator").parts[:-1]]
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) + 1 - node.level] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from ([*parent, *module, alias.name] for alias in node.names)


@pytest.mark.parametrize("subpackage", PACKAGE_ORDER)
def test_imports_follow_package_order(subpackage):
    for file in [file for file in SUBPACKAGE_BY_FILE if SUBPACKAGE_BY_FILE[file] == subpackage]:
        tree = ast.parse(file.read_bytes())
        for package, *inner in iter_imports(ast.walk(tree), file):
            if package == "convatlas":
                assert PACKAGE_ORDER.index(inner[0]) <= PACKAGE_ORDER.index(subpackage), file
            assert subpackage != "analysis" or inner[:1] != ["network"], file
            assert subpackage == "network" or package not in ("tensorflow", "keras", "tf_keras"), (
                file
            )
        top_level_imports = [name[:2] for name in iter_imports(tree.body, file)]
        assert subpackage == "network" or ["convatlas", "network"] not in top_level_imports, file


def test_only_entry_points_of_network_are_imported():
    """Everything else goes through the `Backend` protocol."""
    imported = {
        name[-1]
        for file, subpackage in SUBPACKAGE_BY_FILE.items()
        if subpackage != "network"
        for name in iter_imports(ast.walk(ast.parse(file.read_bytes())), file)
        if name[:2] == ["convatlas", "network"]
    }
    entry_points = "create_backend list_gpu_names load_cifar10 load_model run_training"
    assert imported == set(entry_points.split())


def test_package_order_lists_every_subpackage():
    assert set(SUBPACKAGE_BY_FILE.values()) == {*PACKAGE_ORDER, "__init__", "__main__"}


@pytest.mark.slow
def test_user_module_named_generator_is_importable(project):
    Path("generator.py").write_text("FILE = 'model.keras'")
    Path("net.py").write_text(
        "import keras\nfrom generator import FILE\n"
        "def build(): return keras.saving.load_model(FILE)"
    )
    script = "import convatlas; convatlas.report('net.py:build', 'images')"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert read_study()["accuracy"] == 1


def test_workflows_match_starter_and_pass_actionlint(tmp_path, cli):
    cli("init", tmp_path, "--install", ".")
    starter = tmp_path / ".github/workflows/atlas.yml"
    assert (ROOT / ".github/workflows/atlas.yml").read_text().endswith(starter.read_text())
    subprocess.run(
        [require_program("actionlint"), starter, *ROOT.glob(".github/workflows/*")], check=True
    )
