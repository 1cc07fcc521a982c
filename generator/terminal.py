"""Messages, progress bars and stage timings, all on standard error."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tqdm import tqdm

stage_seconds: dict[str, float] = defaultdict(float)


def log_message(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def create_progress_bar(label: str, total: int, unit: str, initial: int = 0) -> tqdm[NoReturn]:
    """Create a bar that appears after 1 s, and refreshes every 30 s if stderr is not a TTY."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        unit=f" {unit}",
        delay=1,
        leave=False,
        mininterval=interval,
        maxinterval=60,
    )


@contextmanager
def time_stage(name: str) -> Iterator[None]:
    """Add the block's duration, excluding nested stages, to `stage_seconds` for `--timings`."""
    start, total_before = time.perf_counter(), sum(stage_seconds.values())
    try:
        yield
    finally:
        nested_seconds = sum(stage_seconds.values()) - total_before
        stage_seconds[name] += time.perf_counter() - start - nested_seconds
