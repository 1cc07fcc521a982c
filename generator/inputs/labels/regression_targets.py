"""Reads regression targets from a label table or an array."""

import re

import numpy as np

from ...errors import AtlasError, format_option
from ..images.image_set import ImageSet
from .label_tables import MISSING_VALUES, LabelTableSpec, read_label_table
from .matching import Labels
from .raw_labels import get_directory_name

NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def read_regression_targets(
    images: ImageSet, table: LabelTableSpec | None, names: list[str]
) -> Labels | None:
    """Return targets for the outputs in `names`, or None if the labels are not numeric."""
    values, title, notices = images.labels, images.title, list[str]()
    if table and (
        parsed := read_label_table(table, images.names, get_directory_name(images), [], True)
    ):
        title, notices = table.path.name, parsed.notices
        values = _parse_targets(parsed.labels, images.names, title)
    elif table or values is None or images.classes or values.dtype.kind not in "uif":
        return None
    if values is None:
        return None
    if len(values) != len(images):
        raise AtlasError(f"{title} has {len(images)} images but {len(values)} labels.")
    values = values.reshape(len(images), -1).astype(float)
    if values.shape[1] != len(names):
        notices = [
            f"The targets in {title} are not scored: it has {values.shape[1]} per image, but the "
            f"model outputs {len(names)}. List one column per output in "
            f"{format_option('label_column')}."
        ]
        values = None
    return Labels(names, len(names), np.full(len(images), -1), notices, values=values)


def _parse_targets(
    rows: list[tuple[str, ...]], image_names: list[str], title: str
) -> np.ndarray | None:
    """Parse `rows` to [image, output], or None if half or more are not numeric. -1 is valid."""
    rows = [tuple(text.replace("\u2212", "-") for text in row) for row in rows]
    cells = {
        text
        for row in rows
        for text in row
        if NUMBER_PATTERN.fullmatch(text) or text not in MISSING_VALUES
    }
    numbers = set(filter(NUMBER_PATTERN.fullmatch, cells))
    if 2 * len(numbers) <= len(cells):
        return None
    for separator, name in ((",", "comma"), (".", "point")):
        with_separator = [text for text in numbers if separator in text]
        if with_separator and all(map(THOUSANDS_PATTERN.fullmatch, with_separator)):
            example = min(with_separator)
            raise AtlasError(
                f"In {title}, the {name} in '{example}' could be a thousands or a decimal "
                f"separator. Write {example.replace(separator, '')} for the former, or "
                f"{example}0 for the latter."
            )
    values = np.full((len(rows), max(map(len, rows))), np.nan)
    for index, row in enumerate(rows):
        for column, text in enumerate(row):
            if text in numbers:
                values[index, column] = float(text.replace(",", "."))
            elif text in cells:
                raise AtlasError(f"{title} has non-numeric '{text}' for '{image_names[index]}'.")
    return values
