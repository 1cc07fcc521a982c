"""Result rows and their Markdown formatting."""

import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.agreement import Agreement
from benchmarks.timing import Run

CONVATLAS = "convatlas"
COLUMNS = ("Benchmark", CONVATLAS, "Compared with", "Ratio", "Target", "Met", "Agreement")
TABLE_HEADER = f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|"


@dataclass(frozen=True)
class Row:
    title: str
    result: str
    reference: str
    ratio: str
    target: str
    is_met: bool | None
    agreements: list[Agreement] = field(default_factory=list)

    def __str__(self) -> str:
        status = {True: "yes", False: "**no**", None: "not measured"}[self.is_met]
        cells = (self.title, self.result, self.reference, self.ratio, self.target, status)
        checks = "; ".join(map(str, self.agreements))
        return f"| {' | '.join(cell.replace('|', '/') for cell in (*cells, checks))} |"


def format_duration(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


def make_rate_formatter(image_count: int) -> Callable[[float], str]:
    return lambda seconds: (
        f"{image_count / seconds:,.{0 if image_count > 100 * seconds else 1}f} images/s"
    )


def make_speedup_row(
    title: str,
    run: Run,
    references: dict[str, Run],
    min_speedup: float,
    check: Callable[[str, Any], Agreement] | None = None,
    formatter: Callable[[float], str] = format_duration,
) -> Row:
    """Row with the speedup of `run` over the fastest of `references`.

    `check` receives each reference's name and result.
    """
    ranked = sorted(references.items(), key=lambda pair: pair[1].seconds)
    summary = "; ".join(
        f"{name}: {reference.error or formatter(reference.seconds)}" for name, reference in ranked
    )
    target = f"at least {min_speedup:g}x as fast"
    if ranked[0][1].error:
        return Row(title, formatter(run.seconds), summary, "", target, None)
    agreements = []
    for name, reference in ranked:
        if check and not reference.error:
            agreement = check(name, reference.result)
            text = f"{name}: {agreement.text}" if len(ranked) > 1 else agreement.text
            agreements.append(Agreement(text, agreement.passed))
    ratio = ranked[0][1].seconds / run.seconds
    return Row(
        title,
        formatter(run.seconds),
        summary,
        f"{ratio:.2f}x",
        target,
        ratio >= min_speedup,
        agreements,
    )


def make_cost_row(
    title: str,
    cost: float,
    reference_name: str,
    reference_cost: float,
    max_ratio: float,
    formatter: Callable[[float], str] = format_duration,
) -> Row:
    ratio, target = cost / reference_cost, f"at most {max_ratio:g}x the cost"
    return Row(
        title,
        formatter(cost),
        f"{reference_name}: {formatter(reference_cost)}",
        f"{ratio:.2f}x",
        target,
        ratio <= max_ratio,
    )


def describe_machine() -> str:
    processor, cpuinfo = platform.processor(), Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            processor = line.partition(":")[2].strip()
    memory_gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{processor}, {os.cpu_count()} cores, {memory_gib:.0f} GiB, "
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    )
