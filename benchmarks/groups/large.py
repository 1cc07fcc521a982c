"""A report on thousands of photos: cold, in bfloat16, and incrementally after small changes."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.agreement import Agreement
from benchmarks.model import BenchmarkModel
from benchmarks.report_runner import BASELINE, ReportRunner, make_baseline_runner
from benchmarks.table import Row, make_cost_row
from benchmarks.timing import run_interleaved
from benchmarks.workload import Workload
from convatlas.hardware import has_bfloat16
from convatlas.inputs.images.discovery import find_image_files


def run_benchmarks(workload: Workload) -> Iterator[Row]:
    photos, count = workload.sample_photos(workload.get_size(500, 50)), workload.get_size(5000, 300)
    directory, edit_count = (
        _write_crops(photos, workload.temp_directory / "crops", count),
        max(count // 300, 1),
    )
    replacements = _write_crops(photos, workload.temp_directory / "spare", 2 * edit_count, seed=1)
    report, title = (
        ReportRunner(directory, workload.temp_directory, "resnet50"),
        f"`report`, ResNet-50, {count:,} photos",
    )
    runners = {
        BASELINE: make_baseline_runner(
            BenchmarkModel("resnet50", workload.temp_directory), photos, count
        )
    }
    baseline = run_interleaved(runners, workload.get_rounds(2))[BASELINE].seconds
    cold, expected = report.run_cold().seconds, report.read_study()
    yield make_cost_row(title, cold, BASELINE, baseline, 1.25)
    if has_bfloat16():
        bfloat16_report = ReportRunner(directory, workload.temp_directory, "resnet50")
        seconds = bfloat16_report.run_cold("--precision", "bfloat16").seconds
        row = make_cost_row("The same in bfloat16", seconds, BASELINE, baseline, 0.8)
        yield replace(row, agreements=[_check_bfloat16(expected, bfloat16_report.read_study())])

    initial_bytes = report.get_scan_cache_bytes()
    seconds = report.run_warm(
        "--top", "9", "--labels", _write_labels(directory, expected, workload.temp_directory)
    ).seconds
    rescanned = report.get_scan_cache_bytes() / initial_bytes - 1
    row = make_cost_row(
        "The same with other labels and a smaller `--top`", seconds, "cold", cold, 1
    )
    yield replace(
        row,
        target="no second pass",
        agreements=[Agreement(f"{rescanned:.1%} rescanned", rescanned < 0.1)],
    )

    files, new_files = (sorted(path.glob("*.jpg")) for path in (directory, replacements))
    for index, file in enumerate(files[:: count // edit_count][:edit_count]):
        file.unlink()
        shutil.copyfile(new_files[index], files[files.index(file) + 1])
        shutil.copyfile(new_files[edit_count + index], directory / f"added-{index}.jpg")
    yield make_cost_row(
        "The same with 1% added, removed or changed", report.run_warm().seconds, "cold", cold, 0.2
    )


def _write_crops(photos: Path, directory: Path, count: int, seed: int = 0) -> Path:
    """Write `count` random crops of `photos` to `directory`, each with its photo's label."""
    rng, names, rows = np.random.default_rng(seed), find_image_files(photos).names, []
    csv_path = photos / "labels.csv"
    lines = csv_path.read_text().splitlines() if csv_path.exists() else []
    directory.mkdir()
    for index in range(count):
        name = names[index % len(names)]
        with Image.open(photos / name) as photo:
            relative_box = np.concatenate([rng.uniform(0, 0.25, 2), rng.uniform(0.75, 1, 2)])
            crop = photo.resize(photo.size, box=tuple(relative_box * (photo.size * 2)))
        crop.convert("RGB").save(directory / f"{index:05}.jpg", quality=90)
        rows += [line.replace(name, f"{index:05}.jpg") for line in lines if name in line]
    if lines:
        (directory / csv_path.name).write_text("\n".join([lines[0], *rows]))
    return directory


def _write_labels(directory: Path, study: dict[str, Any], temp_directory: Path) -> Path:
    """Write a CSV of the model's predictions as labels, with every 50th label changed."""
    labels = np.array(study["per_image"]["predicted"])
    labels[::50] = (labels[::50] + 1) % len(study["classes"])
    rows = (f"{name},{label}\n" for name, label in zip(study["images"], labels, strict=True))
    (csv_path := temp_directory / f"{directory.name}.csv").write_text(
        "file,label\n" + "".join(rows)
    )
    return csv_path


def _check_bfloat16(expected: dict[str, Any], actual: dict[str, Any]) -> Agreement:
    changed_count = np.not_equal(
        expected["per_image"]["predicted"], actual["per_image"]["predicted"]
    ).sum()
    is_retained = [
        image in actual_top
        for layer, actual_layer in zip(expected["layers"], actual["layers"], strict=True)
        for expected_top, actual_top in zip(
            layer["top"]["image"], actual_layer["top"]["image"], strict=True
        )
        for image in expected_top
    ]
    return Agreement(
        f"{changed_count} predictions changed; {np.mean(is_retained):.1%} of top patches retained",
        not changed_count,
    )
