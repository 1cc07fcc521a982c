"""The per-image table behind predictions.csv and the Python API's `predictions`."""

import csv
from pathlib import Path
from typing import Any

from ..analysis.diagnosis.finding import Finding
from ..analysis.tasks.predictions import Predictions
from ..inputs.labels.matching import Labels

# A spreadsheet evaluates a cell with one of these prefixes as a formula.
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")

type Columns = dict[str, list[Any]]


def build_prediction_columns(
    images: list[str], labels: Labels, predictions: Predictions, findings: list[Finding]
) -> Columns:
    """One row per image. An unreadable image's prediction is None."""
    names, task = labels.names, predictions.task
    kinds: dict[int, dict[str, None]] = {}
    for finding in findings:
        for image in finding.affected_images:
            kinds.setdefault(image, {})[finding.kind] = None

    def format_label(image: int) -> str | None:
        groups = [labels.group_indices[image], *labels.extra_labels.get(image, ())]
        return "; ".join(names[group] for group in groups if group >= 0) or None

    return {
        "image": images,
        "label": list(map(format_label, range(len(images)))),
        "predicted": [None] * len(images),
        "probability": [None] * len(images),
        "findings": ["; ".join(kinds.get(image, ())) for image in range(len(images))],
        **task.get_columns(predictions, names[: task.target_count]),
    }


def write_predictions(tables: dict[str, Columns], path: Path) -> None:
    """`tables` is keyed by study name. The byte-order mark tells Excel that this is UTF-8."""
    column_names = list(dict.fromkeys(key for columns in tables.values() for key in columns))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["study", *column_names])
        for study, columns in tables.items():
            nulls = [None] * len(columns["image"])
            rows = zip(*(columns.get(name, nulls) for name in column_names), strict=True)
            writer.writerows(map(_escape_formula, (study, *row)) for row in rows)


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
