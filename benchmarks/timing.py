"""Wall-clock timing, shared by convatlas and the peers."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Run:
    seconds: float = math.inf
    result: Any = None
    error: str | None = None


type Runner = Callable[[], Run]


def make_runner(function: Callable[[], Any]) -> Runner:
    def run() -> Run:
        start = time.perf_counter()
        result = function()
        return Run(time.perf_counter() - start, result)

    return run


def run_interleaved(runners: Mapping[str, Runner], rounds: int) -> dict[str, Run]:
    """Return each runner's fastest run, which excludes the first round's tracing time.

    Runners alternate within a round, so that drift in machine speed affects them equally.
    """
    runs = [{name: runner() for name, runner in runners.items()} for _ in range(rounds)]
    return {name: min((r[name] for r in runs), key=lambda run: run.seconds) for name in runners}
