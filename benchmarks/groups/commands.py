"""End-to-end command times, from interpreter start to written HTML."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.agreement import Agreement
from benchmarks.launcher import launch_python
from benchmarks.model import BenchmarkModel, get_fastest_forward
from benchmarks.report_runner import ReportRunner
from benchmarks.table import Row, format_duration, make_cost_row, make_speedup_row
from benchmarks.timing import Run, Runner, run_interleaved
from benchmarks.workload import Workload

UNCHANGED, RETITLED = "nothing changed", "only the title and notes changed"


def run_benchmarks(workload: Workload) -> Iterator[Row]:
    small_cnn = BenchmarkModel("cifar10-cnn", workload.temp_directory)
    pixels = small_cnn.load_pixels(workload.cifar_jpegs)
    report = ReportRunner(workload.cifar_jpegs, workload.temp_directory)
    notes = workload.temp_directory / "notes.md"
    notes.write_text(f"## {small_cnn.network.info.layers[0].name}/0\nA note on this filter.\n")
    rankings: dict[str, object] = {}

    def record_ranking(name: str, run: Run) -> Run:
        rankings[name] = [layer["top"] for layer in report.read_study()["layers"]]
        return run

    # Order matters: each round's cold run fills the cache for the two warm runs after it.
    commands: dict[str, Runner] = {
        "cold": lambda: record_ranking("cold", report.run_cold()),
        UNCHANGED: lambda: record_ranking(UNCHANGED, report.run_warm()),
        RETITLED: lambda: record_ranking(
            RETITLED, report.run_warm("--title", "Retitled", "--notes", notes)
        ),
        "import": lambda: launch_python("-c", "import tensorflow"),
        "help": lambda: launch_python("-m", "convatlas", "--help"),
    }
    runs = run_interleaved(
        commands | small_cnn.make_forward_runners(pixels), workload.get_rounds(2)
    )
    cold, (forward,) = runs["cold"], get_fastest_forward(runs).values()
    assert cold.result.imports_tensorflow, "TensorFlow's import was not detected in a cold run"

    yield make_cost_row(
        f"Whole `report`, {small_cnn.title}, {len(pixels):,} JPEG files, cold",
        cold.seconds,
        f"importing TensorFlow ({format_duration(runs['import'].seconds)}) plus a forward pass",
        runs["import"].seconds + forward.seconds,
        2,
    )
    for name in (UNCHANGED, RETITLED):
        row = make_speedup_row(f"The same again, {name}", runs[name], {"cold": cold}, 5)
        is_equal = rankings[name] == rankings["cold"]
        agreement = Agreement(f"{'identical' if is_equal else 'different'} top patches", is_equal)
        yield _require_no_tensorflow(replace(row, agreements=[agreement]), runs[name])
    row = Row("`convatlas --help`", format_duration(runs["help"].seconds), "", "", "", True)
    yield _require_no_tensorflow(row, runs["help"])


def _require_no_tensorflow(row: Row, run: Run) -> Row:
    imported = run.result.imports_tensorflow
    return replace(
        row,
        result=f"{row.result}, {'with' if imported else 'without'} TensorFlow",
        target=", ".join(filter(None, (row.target, "no TensorFlow import"))),
        is_met=row.is_met and not imported,
    )
