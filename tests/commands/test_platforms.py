"""Windows, GPUs and other Keras backends, simulated with mocks."""

import os
import subprocess
import sys
import weakref
from pathlib import Path

import keras
import pytest
import typer.core
from helpers import make_colour_model, read_files, read_study

import convatlas
from convatlas.analysis.scanning.store import RecordStore

REPORT = ("report", "model.keras", "images")


def test_windows_preserves_quoted_glob_and_expands_tilde(project, cli, monkeypatch):
    windows = type(os)("os")
    vars(windows).update(vars(os), name="nt")
    monkeypatch.setattr(typer.core, "os", windows)
    monkeypatch.setenv("HOME", str(project))
    cli("report", "model.keras", "images/*/00[01].png", "--out", "~/result")
    assert read_study(project / "result")["images"] == ["blue/000.png", "blue/001.png"]


@pytest.mark.parametrize("name", ["predictions.csv", "site"])
def test_locked_file_preserves_previous_output(name, project, cli, monkeypatch):
    def read_build():
        return {k: v for k, v in read_files("atlas").items() if not k.startswith(".convatlas/")}

    def deny_open_file(move):
        def move_unless_open(source, target):
            if Path("atlas", name) in (Path(source), Path(target)):
                raise PermissionError(13, "The file is being used by another process")
            return move(source, target)

        return move_unless_open

    cli(*REPORT)
    previous, rebuild = read_build(), (*REPORT, "--name", "new", "--zip")
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", deny_open_file(os.rename))
        patch.setattr(os, "replace", deny_open_file(os.replace))
        assert f"{name}' cannot be replaced" in cli(*rebuild, fails=True).message
    assert read_build() == previous
    cli(*rebuild)
    assert read_study()["name"] == "new" and not Path("atlas/edited").exists()


def test_cache_pruning_skips_locked_files(project, cli, monkeypatch):
    monkeypatch.setenv("CONVATLAS_CACHE", str(cache := project.parent / "cache"))
    monkeypatch.setenv("CONVATLAS_CACHE_GB", "0")
    stores, create_store, unlink = weakref.WeakKeyDictionary(), RecordStore.__init__, Path.unlink

    def track_store(store, path, columns):
        create_store(store, path, columns)
        stores[store] = path

    def deny_open_file(path, missing_ok=False):
        if any(path == opened and not store._file.closed for store, opened in stores.items()):
            raise PermissionError(13, "The file is being used by another process")
        unlink(path, missing_ok)

    monkeypatch.setattr(RecordStore, "__init__", track_store)
    monkeypatch.setattr(Path, "unlink", deny_open_file)
    open_store = RecordStore(
        cache / "records" / f"{'0' * 32}.result", []
    )  # simulates another build
    open_store.append([bytes(16)])
    cli(*REPORT)
    assert list(cache.rglob("*.result")) == [stores[open_store]]


def test_gpu_memory_growth_is_enabled_unless_overridden():
    # The variable must be set before TensorFlow is imported, so mock the module.
    script = """import os, sys, unittest.mock
sys.modules["tensorflow"] = tensorflow = unittest.mock.Mock()
tensorflow.config.list_physical_devices = lambda: print(os.environ["TF_FORCE_GPU_ALLOW_GROWTH"])
import convatlas.network"""
    environment = {k: v for k, v in os.environ.items() if k != "TF_FORCE_GPU_ALLOW_GROWTH"}
    outputs = [
        subprocess.check_output([sys.executable, "-c", script], env=environment | extra, text=True)
        for extra in ({}, {"TF_FORCE_GPU_ALLOW_GROWTH": "false"})
    ]
    assert outputs == ["true\n", "false\n"]


@pytest.mark.parametrize("source", ["object", "model.keras", "keras:MobileNet"])
def test_rejects_non_tensorflow_keras_backend(source, project, monkeypatch, tmp_path):
    monkeypatch.setenv("CONVATLAS_CACHE", str(tmp_path / "cache"))
    model = make_colour_model() if source == "object" else source
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(convatlas.AtlasError, match=r"the jax backend.*KERAS_BACKEND=tensorflow"):
        convatlas.analyse(model, "images")
