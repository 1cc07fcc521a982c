"""Runs Python in a subprocess and measures its wall time, peak RSS and imports.

A child inherits its parent's peak RSS, so this module runs as a small intermediate process.
"""

import json
import os
import re
import resource
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import Run, make_runner

# convatlas.network silences stderr while it imports TensorFlow, so match its line too.
TENSORFLOW_IMPORT_PATTERN = re.compile(
    r"^import time:.*\| +(tensorflow|convatlas\.network)$", re.MULTILINE
)


@dataclass(frozen=True)
class ProcessStats:
    peak_bytes: int
    imports_tensorflow: bool


def launch_python(*arguments: str | Path, cache_directory: Path | None = None) -> Run:
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.launcher", *arguments],
        cwd=Path(__file__).parent.parent,
        env=os.environ | ({"CONVATLAS_CACHE": str(cache_directory)} if cache_directory else {}),
    )
    seconds, *stats = json.loads(output)
    return Run(seconds, ProcessStats(*stats))


def _measure_process(arguments: list[str]) -> None:
    command = [sys.executable, "-X", "importtime", *arguments]
    run = make_runner(lambda: subprocess.run(command, capture_output=True, text=True))()
    stderr = run.result.stderr
    if run.result.returncode:
        sys.exit(re.sub(r"(?m)^import time:.*\n", "", stderr))
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * bytes_per_unit
    print(json.dumps([run.seconds, peak_bytes, bool(TENSORFLOW_IMPORT_PATTERN.search(stderr))]))


if __name__ == "__main__":
    _measure_process(sys.argv[1:])
