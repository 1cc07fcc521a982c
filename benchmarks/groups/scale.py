"""Time and peak memory of a cold `report` when the image count grows tenfold."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.agreement import Agreement
from benchmarks.report_runner import ReportRunner
from benchmarks.table import Row, make_cost_row
from benchmarks.timing import run_interleaved
from benchmarks.workload import Workload


def run_benchmarks(workload: Workload) -> Iterator[Row]:
    count = workload.get_size(10_000, 200)
    directory = _write_jpegs(workload, 10 * count)
    reports = {
        "few": ReportRunner(workload.subsample(directory, count), workload.temp_directory),
        "many": ReportRunner(directory, workload.temp_directory),
    }
    small_run, large_run = run_interleaved(
        {name: report.run_cold for name, report in reports.items()}, 1
    ).values()
    image_counts = [len(report.read_study()["images"]) for report in reports.values()]
    agreement = Agreement(
        "{:,} and {:,} images scanned".format(*image_counts), image_counts == [count, 10 * count]
    )

    title, reference_name = f"Whole `report`, {10 * count:,} JPEG files", f"{count:,} files"
    row = make_cost_row(
        f"{title}: time", large_run.seconds, reference_name, small_run.seconds, 10.5
    )
    yield replace(row, agreements=[agreement])
    yield make_cost_row(
        f"{title}: peak memory",
        large_run.result.peak_bytes,
        reference_name,
        small_run.result.peak_bytes,
        1.3,
        lambda size: f"{size / 2**20:,.0f} MiB",
    )


def _write_jpegs(workload: Workload, count: int) -> Path:
    """Write CIFAR-10's training images, then their horizontal flips, so all files are distinct."""
    with np.load(workload.cifar_directory / "cifar10.npz") as arrays:
        images, labels = arrays["x_train"], arrays["y_train"]
    directory = workload.temp_directory / "many"
    classes = (workload.cifar_directory / "cifar10-classes.txt").read_text().split()
    for name in classes:
        (directory / name).mkdir(parents=True)
    for file_index in range(count):
        is_flipped, index = divmod(file_index, len(images))
        pixels = images[index, :, ::-1] if is_flipped else images[index]
        Image.fromarray(pixels).save(directory / classes[labels[index]] / f"{file_index:06}.jpg")
    return directory
