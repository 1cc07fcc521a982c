"""Reports on photos, relative to a baseline: the TensorFlow import plus a float32 forward pass."""

from collections.abc import Iterator

from benchmarks.model import BenchmarkModel
from benchmarks.report_runner import BASELINE, ReportRunner, make_baseline_runner
from benchmarks.table import Row, make_cost_row
from benchmarks.timing import run_interleaved
from benchmarks.workload import Workload


def run_benchmarks(workload: Workload) -> Iterator[Row]:
    count = workload.get_size(500, 50)
    photos = workload.sample_photos(count)
    for name, max_ratio in (("vgg16", 1.6), ("resnet50", 2)):
        model, report = (
            BenchmarkModel(name, workload.temp_directory),
            ReportRunner(photos, workload.temp_directory, name),
        )
        runners = {"cold": report.run_cold, BASELINE: make_baseline_runner(model, photos, count)}
        cold, baseline = (
            run.seconds for run in run_interleaved(runners, workload.get_rounds(2)).values()
        )
        yield make_cost_row(
            f"`report`, {model.title}, {count} photos", cold, BASELINE, baseline, max_ratio
        )

    report.run_command("report", "resnet18", photos)
    seconds = report.run_command("compare", "resnet18", "resnet50", photos).seconds
    yield make_cost_row(
        "`compare` with ResNet-18, both studies cached", seconds, "cold", cold, 0.33
    )
