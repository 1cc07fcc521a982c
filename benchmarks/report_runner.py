"""Runs the `report` command in a subprocess, and measures a lower bound on its time."""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.launcher import launch_python
from benchmarks.model import BenchmarkModel, get_fastest_forward
from benchmarks.timing import Run, Runner, run_interleaved

BASELINE, TIMED_PHOTO_COUNT = "baseline", 192


class ReportRunner:
    def __init__(self, images: Path, temp_directory: Path, model: str = "cifar10-cnn") -> None:
        self._images, self._temp_directory, self._model = images, temp_directory, model

    def run_cold(self, *options: str | Path) -> Run:
        """Run with an empty cache and a new output directory."""
        self._root = Path(tempfile.mkdtemp(dir=self._temp_directory))
        return self.run_warm(*options)

    def run_warm(self, *options: str | Path) -> Run:
        return self.run_command("report", self._model, self._images, *options)

    def run_command(self, *command: str | Path) -> Run:
        output_directory, cache_directory = (self._root / "atlas", self._root / "cache")
        return launch_python(
            "-m", "convatlas", *command, "--out", output_directory, cache_directory=cache_directory
        )

    def read_study(self) -> dict[str, Any]:
        return json.loads((self._root / "atlas" / "report.json").read_bytes())["studies"][0]

    def get_scan_cache_bytes(self) -> int:
        return sum(file.stat().st_size for file in (self._root / "cache" / "records").iterdir())


def make_baseline_runner(model: BenchmarkModel, photos: Path, count: int) -> Runner:
    """Time of the TensorFlow import plus a float32 forward pass, extrapolated to `count` photos."""
    pixels = model.load_pixels(photos)[:TIMED_PHOTO_COUNT]
    runners = model.make_forward_runners(pixels)

    def run() -> Run:
        (forward,) = get_fastest_forward(run_interleaved(runners, 1)).values()
        return Run(
            launch_python("-c", "import tensorflow").seconds + forward.seconds * count / len(pixels)
        )

    return run
