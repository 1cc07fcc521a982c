"""A cached result must equal a cold build's."""

import annotationlib
import hashlib
import itertools
import os
import pickle
import shutil
import typing
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    WITHOUT_TENSORFLOW,
    make_colour_images,
    make_colour_model,
    read_files,
    read_study,
    run_cli_process,
)
from model_reference import open_context
from PIL import Image

from convatlas import cache
from convatlas.analysis.comparison.filters import FilterComparison
from convatlas.analysis.comparison.findings import FindingStatus
from convatlas.analysis.diagnosis.preprocessing_search import PreprocessingScore
from convatlas.analysis.diagnosis.spurious_features import SpuriousFeature
from convatlas.analysis.heatmaps.explanation import Explanation
from convatlas.analysis.heatmaps.stages import Stage
from convatlas.analysis.tasks.registry import TASKS
from convatlas.inputs.images.image_set import DecodeLog
from convatlas.structure.model import ModelInfo
from convatlas.study import compute
from convatlas.study import model as study_model
from convatlas.study.results import Extras
from convatlas.study.scan import ScanResults

REPORT = ("report", "model.keras", "images")


def read_output(output_directory="atlas"):
    return read_files(Path(output_directory, "site")) | read_files(output_directory, "report.json")


@pytest.fixture
def cold_build(cli, monkeypatch, tmp_path):
    def build(*options):
        with monkeypatch.context() as patch:
            patch.setenv("CONVATLAS_CACHE", str(tmp_path / "empty"))
            cli(*REPORT, *options, "--out", "fresh")
        return read_output("fresh")

    return build


def overwrite_pixels():
    """Change an image's pixels but not its size or mtime, which a stat-based key would miss."""
    file = Path("images/red/016.png")
    before = file.stat()
    Image.new("RGB", (16, 16), "red").save(file)
    file.write_bytes(file.read_bytes().ljust(before.st_size, b"\0"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "weights": lambda: make_colour_model(seed=1).save("model.keras"),
    "pixels": overwrite_pixels,
    "a label": lambda: shutil.move("images/red/016.png", "images/blue") and None,
    "class names": lambda: (
        Path("names.txt").write_text("red\ngreen\nblue") and "--classes names.txt"
    ),
    "preprocessing": lambda: "--preprocess torch",
    "top": lambda: "--top 4",
    "layers": lambda: "--layers second",
    "heat-map layer": lambda: "--heatmap-layer pool",
    "alpha": lambda: "--alpha 0.2",
    "photos": lambda: "--photos images/red/016.png",
    "patches only": lambda: "--patches-only",
}


@pytest.mark.parametrize("change", CHANGES)
def test_input_change_invalidates_cache(change, project, cli, cold_build):
    cli(*REPORT)
    before = read_output()
    options = (CHANGES[change]() or "").split()
    cli(*REPORT, *options)
    assert before != read_output() == cold_build(*options)


def test_source_change_invalidates_cache(monkeypatch, tmp_path):
    (tmp_path / "analysis").mkdir()
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "cache.py"))
    monkeypatch.setattr(cache, "compute_code_version", cache.compute_code_version.__wrapped__)
    results = []
    for code, value in (("x = 1", "first"), ("x = 1", "unused"), ("x = 2", "second")):
        (tmp_path / "analysis" / "scan.py").write_text(code)
        results.append(
            cache.load_or_compute("step", "key", lambda value=value: {"value": value})["value"]
        )
    assert results == ["first", "first", "second"]


def test_text_change_rebuilds_without_tensorflow(project, cli):
    cli(*REPORT)
    Path("notes.md").write_text("## first/0\nSees *blue*.")
    result = run_cli_process(
        *REPORT, "--title", "Renamed", "--notes", "notes.md", before=WITHOUT_TENSORFLOW
    )
    assert result.returncode == 0, result.stderr
    page = Path("atlas/site/model/layer-first.html").read_text()
    assert "Renamed" in page and "Sees <em>blue</em>." in page


@pytest.mark.slow
def test_subprocess_build_is_identical_without_library_logs(project, cli, tmp_path):
    extras = ("--extras", "--budget", "0.0001")
    cli(*REPORT, *extras)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    environment |= {"CONVATLAS_CACHE": str(tmp_path / "empty"), "PYTHONHASHSEED": "1"}
    result = run_cli_process(*REPORT, *extras, "--out", "again", env=environment)
    assert read_output() == read_output("again") and read_study()["trust"]
    lines = [line for line in result.stderr.splitlines() if line.strip() and "%|" not in line]
    assert [line.split()[0] for line in lines] == ["The", "model:", "Checked,", *["Not"] * 3], (
        result.stderr
    )


@pytest.mark.parametrize("corruption", ["truncated", "emptied", "flipped byte"])
def test_corrupt_entries_are_recomputed(corruption, project, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("CONVATLAS_CACHE", str(tmp_path / "cache"))
    cli(*REPORT)
    before = read_output()
    for name, content in read_files(tmp_path / "cache").items():
        content = content or b"lock"
        middle = len(content) // 2
        changed = content[:middle] + bytes([content[middle] ^ 0xFF]) + content[middle + 1 :]
        corrupted = {"truncated": content[:middle], "emptied": b"", "flipped byte": changed}[
            corruption
        ]
        (tmp_path / "cache" / name).write_bytes(corrupted)
    cli(*REPORT)
    assert read_output() == before


def test_checksum_rejects_every_bit_flip(tmp_path):
    result, file = {"values": np.arange(5.0), "log": DecodeLog({3: "x"})}, tmp_path / "entry"
    cache.save_result(file, result)
    np.testing.assert_equal(cache.load_result(file), result)
    content = file.read_bytes()
    for offset, bit in itertools.product(range(len(content)), range(8)):
        file.write_bytes(
            content[:offset] + bytes([content[offset] ^ 1 << bit]) + content[offset + 1 :]
        )
        assert cache.load_result(file) is None


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("convatlas.settings", "Path.touch"),
        ("convatlas.settings", "Path"),
        ("convatlas.structure.graph", "Graph.find_ancestors"),
        ("convatlas.network.loading.flat_graph", "NodeCall"),
        ("numpy", "load"),
    ],
)
def test_unpickler_rejects_types_outside_allowlist(module, name, tmp_path):
    content = b"\x80\x04c" + f"{module}\n{name}\n.".encode()
    (tmp_path / "entry").write_bytes(hashlib.sha256(content).digest() + content)
    with pytest.raises(pickle.UnpicklingError, match="not in ALLOWED_TYPES"):
        cache.load_result(tmp_path / "entry")


def test_allowlist_equals_reachable_result_types():
    pending = [
        ScanResults,
        ModelInfo,
        Extras,
        Explanation,
        Stage,
        PreprocessingScore,
        FindingStatus,
        FilterComparison,
        SpuriousFeature,
    ]
    reachable = set()
    while pending:
        hint = pending.pop()
        pending += typing.get_args(hint)
        if (
            isinstance(hint, type)
            and hint.__module__.startswith("convatlas")
            and hint not in reachable
        ):
            reachable.add(hint)
            hints = typing.get_type_hints(hint, format=annotationlib.Format.FORWARDREF).values()
            pending += [*hints, *hint.__subclasses__()]
    concrete = {
        (c.__module__, c.__name__)
        for c in reachable
        if not c.__subclasses__() or c in TASKS.values()
    }
    allowlist = cache.RESULT_TYPES.items()
    assert concrete == {
        (f"convatlas.{m}", name) for m, names in allowlist for name in names.split()
    }


@pytest.mark.parametrize("library", ["scipy", "simplejpeg", "tf-keras", "onnx", "torch", "numpy"])
def test_dependency_version_changes_cache_key(library, monkeypatch, tmp_path):
    before = cache.compute_code_version()
    (directory := tmp_path / f"{library.replace('-', '_')}-99.dist-info").mkdir()
    (directory / "METADATA").write_text(f"Name: {library}\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert cache.compute_code_version.__wrapped__() != before


def test_prune_evicts_lru_entries_and_ignores_other_files(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVATLAS_CACHE", str(tmp_path))
    monkeypatch.setenv("CONVATLAS_CACHE_GB", "0.000025")
    for age, name in enumerate("cba"):
        cache.load_or_compute("step", name, lambda: bytes(10_000))
        os.utime(cache.get_cache_path("step", name), (1000 - age, 1000 - age))
    (user_file := tmp_path / "step" / "thesis.result").write_bytes(bytes(10**5))
    cache.load_or_compute("step", "a", None)
    cache.prune_cache()
    assert [cache.get_cache_path("step", name).exists() for name in "abc"] == [True, False, True]
    assert user_file.exists()


def test_build_prunes_cache_to_size_limit(project, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("CONVATLAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CONVATLAS_CACHE_GB", "0.00005")
    cli(*REPORT)
    assert sum(map(len, read_files(tmp_path / "cache").values())) <= 50_000


def test_model_overwritten_during_load_fails_and_is_not_cached(
    project, cli, monkeypatch, cold_build
):
    monkeypatch.setenv("CONVATLAS_CACHE", str(project / "cache"))
    old = Path("model.keras").read_bytes()
    with monkeypatch.context() as patch:
        newer = make_colour_model(seed=1)
        patch.setattr(study_model, "inspect_model_file", lambda *_: newer.save("model.keras"))
        assert "'model.keras' changed" in cli(*REPORT, fails=True).message
    Path("model.keras").write_bytes(old)
    cli(*REPORT)
    assert read_output() == cold_build()


@pytest.mark.parametrize("stage", ["get_scan_results", "explain_photos"])
def test_images_removed_during_build_fail_and_are_not_cached(
    stage, project, cli, monkeypatch, cold_build
):
    monkeypatch.setenv("CONVATLAS_CACHE", str(project / "cache"))
    original = getattr(compute, stage)

    def move_images_then_call(*arguments):
        if Path("images/red").exists():
            shutil.move("images/red", "away")
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(compute, stage, move_images_then_call)
        result = cli(*REPORT, "--photos", "images/red", fails=True)
    assert "removed during the build" in result.message
    shutil.move("away", "images/red")
    cli(*REPORT)
    assert read_output() == cold_build() and read_study()["skipped"] == []


def test_gpu_changes_cache_key_and_tf32_is_disabled(monkeypatch):
    pixels = make_colour_images()[0]
    on_cpu = open_context(make_colour_model(), pixels)
    monkeypatch.setattr("convatlas.network.list_gpu_names", lambda: ["A GPU"])
    assert open_context(make_colour_model(), pixels).keys.network != on_cpu.keys.network

    assert not tf.config.experimental.tensor_float_32_execution_enabled()
