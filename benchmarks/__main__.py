"""Time convatlas and peer libraries on the same workloads and print a Markdown table."""

import argparse
import importlib
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.peers.remote import peer_versions
from benchmarks.peers.worker import format_versions
from benchmarks.table import CONVATLAS, TABLE_HEADER, describe_machine
from benchmarks.workload import Workload
from convatlas.terminal import log_message

GROUPS = (
    "scanning",
    "cams",
    "extras",
    "imports",
    "commands",
    "reports",
    "large",
    "notebook",
    "concepts",
    "scale",
    "training",
    "faults",
)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "data", type=Path, help="directory with cifar10/, unpack_cifar10.py and imagenet-sample/"
    )
    parser.add_argument(
        "--only",
        type=lambda names: names.split(","),
        default=GROUPS,
        metavar="GROUP,...",
        help=f"any of: {', '.join(GROUPS)}",
    )
    parser.add_argument(
        "--quick", action="store_true", help="smoke test; the timings are not meaningful"
    )
    args = parser.parse_args()
    if unknown := set(args.only) - set(GROUPS):
        parser.error(f"--only: unknown group '{min(unknown)}'; choose from {', '.join(GROUPS)}")
    for name in ("cifar10", "unpack_cifar10.py", "imagenet-sample"):
        if not (args.data / name).exists():
            parser.error(f"data directory '{args.data}' does not contain {name}")
    return args


def _run_group(group: str, workload: Workload) -> bool:
    """Print the group's rows; return whether all ran and passed their agreement checks."""
    all_passed = True
    try:
        for row in importlib.import_module(f"benchmarks.groups.{group}").run_benchmarks(workload):
            print(row, flush=True)
            all_passed &= all(agreement.passed for agreement in row.agreements)
    except Exception:  # a failing group must not discard the other groups' results
        traceback.print_exc()
        return False
    return all_passed


def main() -> None:
    args = _parse_arguments()
    # Force every framework onto the CPU, even those that could use a GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    failed_groups = []
    if args.quick:
        print("Smoke test with small workloads and no warm-up: the timings are not meaningful.\n")
    print(TABLE_HEADER, flush=True)
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["CONVATLAS_CACHE"] = str(Path(temp_directory) / "cache")
        workload = Workload(args.data.resolve(), Path(temp_directory), args.quick)
        for group in args.only:
            start = time.perf_counter()
            if not _run_group(group, workload):
                failed_groups.append(group)
            log_message(f"Finished '{group}' in {time.perf_counter() - start:.0f} s.")

    print(f"\n- Machine: {describe_machine()}")
    convatlas_versions = format_versions(CONVATLAS, "tensorflow", "keras", "numpy", "pillow")
    for name, package_versions in ({CONVATLAS: convatlas_versions} | peer_versions).items():
        print(f"- {name}: {package_versions}")
    if failed_groups:
        sys.exit(
            f"Groups that raised an error or failed an agreement check: {', '.join(failed_groups)}."
        )


if __name__ == "__main__":
    main()
