"""Parses class names, in output order, from a text, JSON or CSV file."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path

from ...errors import AtlasError
from ...text import read_text
from .tables import LABEL_HEADER_PATTERN, get_cell, normalize_name, parse_int, parse_rows

NAME_HEADER_PATTERN = re.compile(r"(class|label|category|sign|display)? ?(names?|description)")
INDEX_HEADER_PATTERN = re.compile(r"(class|label|category|output)? ?(id|index|idx|no\.?|number)?")
INDEXED_LINE_PATTERNS = (
    re.compile(r"(?P<number>\d+)(?![.,-]\d)[\s:,;.)=|-]+(?P<name>\S.*)"),
    re.compile(r"(?P<name>.*?\S)[\s:,;=|]+(?P<number>\d+)"),
)


def read_class_names(path: Path, output_count: int) -> list[str]:
    """With `output_count` 1, accept two names (binary classifier) or one (regression)."""
    if output_count == 1:
        with suppress(AtlasError):
            return read_class_names(path, 2)
    text = read_text(path)
    if path.suffix.lower() == ".json":
        try:
            names = _parse_json(json.loads(text), path, output_count)
        except json.JSONDecodeError as error:
            raise AtlasError(f"{path.name} is not valid JSON: {error}.") from error
    elif path.suffix.lower() in (".csv", ".tsv"):
        names = _parse_table(list(parse_rows(text, path).values()), path, output_count)
    else:
        names = _parse_text(text, path, output_count)
    names = [" ".join(name.split()) for name in names]
    if len(names) != output_count:
        name_range = f" ('{names[0][:40]}' to '{names[-1][:40]}')" if names else ""
        raise AtlasError(
            f"{path.name} lists {len(names)} classes{name_range}, "
            f"but the model's class count is {output_count}."
        )
    if "" in names:
        raise AtlasError(f"{path.name} has no name for output {names.index('')}.")
    return names


def _is_contiguous(indices: list[int]) -> bool:
    return sorted(indices) in (list(range(len(indices))), list(range(1, len(indices) + 1)))


def _sort_by_index(indices: list[int], names: list[str], path: Path) -> list[str]:
    if len(indices) != len(names) or not _is_contiguous(indices):
        raise AtlasError(
            f"The class indices in {path.name} must be unique, consecutive and start at 0 or 1."
        )
    return [name for _, name in sorted(zip(indices, names, strict=True))]


def _is_header(row: list[str]) -> bool:
    return any(
        pattern.fullmatch(normalize_name(text))
        for pattern in (NAME_HEADER_PATTERN, LABEL_HEADER_PATTERN)
        for text in row
    )


def _parse_text(text: str, path: Path, output_count: int) -> list[str]:
    if re.fullmatch(r"\s*[\[{].*[\]}]\s*", text, re.DOTALL):
        # The repr of a Python list or dict.
        with suppress(ValueError, SyntaxError, TypeError):
            return _parse_json(ast.literal_eval(text.strip()), path, output_count)
    lines = [line.strip() for line in text.split("\n")]
    lines = [line for line in lines if line and not line.startswith("# ")]
    if len(lines) > output_count:
        lines = [line for line in lines if not line.startswith("#")]
    if len(lines) == output_count + 1 and _is_header(re.split(r"[\s,;]+", lines[0])):
        lines = lines[1:]
    if len(lines) == 1 and output_count > 1:
        return [name for row in parse_rows(lines[0], path).values() for name in row if name]
    for pattern in INDEXED_LINE_PATTERNS:
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        indices, names = [int(m["number"]) for m in matches], [m["name"] for m in matches]
        # The numbers in "20 km/h", "1 euro" and "Class 1" are part of the name.
        if len(matches) == len(lines) < 2 * len(set(names)) and {0, 1} & set(indices):
            return _sort_by_index(indices, names, path)
    return lines


def _parse_json(content: object, path: Path, output_count: int) -> list[str]:
    for key in ("id2label", "labels", "classes", "class_names", "class_indices", "names"):
        if isinstance(content, dict) and isinstance(content.get(key), list | dict):
            content = content[key]
    if isinstance(content, list) and all(isinstance(name, str | int) for name in content):
        return [str(name) for name in content]
    if isinstance(content, list) and all(isinstance(entry, dict) for entry in content):
        rows = [[str(entry.get(key, "")) for key in content[0]] for entry in content]
        return _parse_table([list(map(str, content[0])), *rows], path, output_count)
    if isinstance(content, dict):
        # Keras' ImageNet index maps each index to [WordNet ID, name].
        values = [v[-1] if v and isinstance(v, list) else v for v in content.values()]
        candidates = [(list(content), values), (values, list(content))]
        # In Keras' class_indices, such as {"0": 0, "1": 1, "10": 2}, the keys are the names.
        if not any(isinstance(value, str) for value in values):
            candidates.reverse()
        for raw_indices, names in candidates:
            indices = [n for index in raw_indices if (n := parse_int(str(index))) is not None]
            if len(indices) == len(names) and all(isinstance(name, str | int) for name in names):
                return _sort_by_index(indices, list(map(str, names)), path)
    raise AtlasError(f"{path.name} must contain a list of names or a name-to-index mapping.")


def _parse_int_column(rows: list[list[str]], column: int) -> list[int]:
    return [n for row in rows if (n := parse_int(get_cell(row, column))) is not None]


def _parse_table(rows: list[list[str]], path: Path, output_count: int) -> list[str]:
    if len(rows) < 2:
        return [name for row in rows for name in row if name]
    columns = [c for c in range(max(map(len, rows))) if any(get_cell(row, c) for row in rows)]
    int_columns = [c for c in columns if len(_parse_int_column(rows, c)) > len(rows) / 3]
    if int_columns and len(columns) > 1:
        # Title, header and total rows have no class index.
        body = [row for row in rows if parse_int(get_cell(row, int_columns[0])) is not None]
        start = rows.index(body[0])
    else:
        start = max(1, len(rows) - output_count)
        start = start if _is_header(rows[start - 1]) else 0
        body = rows[start:]
    header = [
        normalize_name(get_cell(rows[start - 1], c)) if start else ""
        for c in range(columns[-1] + 1)
    ]

    text_columns = [
        c for c in columns if c not in int_columns and any(get_cell(row, c) for row in body)
    ]
    name_columns = [c for c in columns if NAME_HEADER_PATTERN.fullmatch(header[c])]
    name_columns += [c for c in text_columns if LABEL_HEADER_PATTERN.fullmatch(header[c])]
    name_column = (name_columns or text_columns or columns[-1:])[0]
    names = [get_cell(row, name_column) for row in body]

    integers = {c: _parse_int_column(body, c) for c in int_columns if c != name_column}
    # Prefer a column with an index header to row numbers, and ignore columns of image counts.
    index_columns = [c for c in integers if header[c] and INDEX_HEADER_PATTERN.fullmatch(header[c])]
    contiguous = [c for c in index_columns or integers if _is_contiguous(integers[c])]
    index_columns = (
        contiguous or index_columns or [c for c in integers if not header[c] or 0 in integers[c]]
    )
    orders = {tuple(_sort_by_index(integers[c], names, path)) for c in index_columns}
    if len(orders) > 1:
        raise AtlasError(f"{path.name} has conflicting index columns. Keep only the model's.")
    return list(orders.pop()) if orders else names
