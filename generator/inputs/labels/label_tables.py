"""Reads a label table: infers its image and label columns, and matches rows to images."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from ...errors import AtlasError, format_names, format_option, suggest_closest
from ...text import read_text
from .tables import LABEL_HEADER_PATTERN, get_cell, normalize_name, parse_int, parse_rows

MISSING_VALUES = {"", "-1", "-1.0", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"}
PANDAS_INDEX_HEADERS = {"", "unnamed: 0"}
BOOLEAN_PATTERN = re.compile(r"((?P<yes>1|true)|0|false|)([.,]0*)?(e\+?0+)?", re.IGNORECASE)


@dataclass(frozen=True)
class LabelTableSpec:
    path: Path
    # A header, or a 1-based column number.
    image_column: str | None = None
    label_column: str | None = None


@dataclass
class LabelTable:
    labels: list[tuple[str, ...]]  # raw labels per image
    class_names: list[str] | None  # the headers of one-hot columns
    notices: list[str]


def _split_path(name: str) -> list[str]:
    name = unicodedata.normalize("NFC", name).replace("\xa0", " ")
    return [part for part in re.split(r"[\\/]", name) if part not in ("", ".")]


class _ImageLookup:
    """Finds an image's index by its path, or by any unique suffix of the path."""

    def __init__(self, names: list[str], directory_name: str) -> None:
        self._directory_name = normalize_name(directory_name)
        self._exact = {"/".join(_split_path(name)): index for index, name in enumerate(names)}
        self._full_paths: dict[str, int | None] = {}
        self._suffixes: dict[str, int | None] = {}
        for name, index in self._exact.items():
            path = name.casefold()
            variants = {path, path.rpartition(".")[0] or path}
            suffixes = {v.split("/", n)[-1] for v in variants for n in range(path.count("/") + 1)}
            # Spreadsheets strip leading zeros (007 to 7); array images are named like #7.
            suffixes |= {str(int(s.lstrip("#"))) for s in suffixes if re.fullmatch(r"#?\d+", s)}
            for mapping, keys in ((self._full_paths, variants), (self._suffixes, suffixes)):
                for key in keys:
                    mapping[key] = None if key in mapping else index

    def _find(self, text: str) -> tuple[int | None, bool]:
        """Return (image index, verified), where verified means no foreign directory prefix."""
        parts = _split_path(re.sub(r"^(\d+)[.,]0+$", r"\1", text))  # pandas may write 7 as 7.0
        for start in range(len(parts)):
            path = "/".join(parts[start:])
            mapping = self._full_paths if start else self._suffixes
            if path in self._exact or path.casefold() in mapping:
                index = self._exact.get(path, mapping.get(path.casefold()))
                return index, not start or normalize_name(parts[start - 1]) == self._directory_name
        return None, False

    def find_all(self, cells: list[str]) -> list[int | None]:
        """Drop matches under other directories (train/1.jpg) if any is verified (test/1.jpg)."""
        matches = list(map(self._find, cells))
        any_verified = any(verified for index, verified in matches if index is not None)
        return [index if verified or not any_verified else None for index, verified in matches]


class _Table:
    def __init__(self, spec: LabelTableSpec, lookup: _ImageLookup) -> None:
        self.spec = spec
        rows_by_line = parse_rows(unicodedata.normalize("NFC", read_text(spec.path)), spec.path)
        self.line_numbers, rows = list(rows_by_line), list(rows_by_line.values())
        if all(len(row) == 1 for row in rows):
            rows = [row[0].rsplit(maxsplit=1) for row in rows]  # "cat/1.jpg 3", Caffe's list format
        column_count = max(map(len, rows), default=0)
        columns = [[get_cell(row, c) for row in rows] for c in range(column_count)]
        matches = list(map(lookup.find_all, columns))
        matched_rows = (n for n in range(len(rows)) if any(m[n] is not None for m in matches))
        first_match = next(matched_rows, 0)
        # A header such as "image" may itself match an image.
        headers = [n for n, row in enumerate(rows[: first_match + 1]) if _is_header(row)]
        headers = headers or [n for n, row in enumerate(rows[:first_match]) if _is_text_row(row)]
        self.first_row = headers[-1] + 1 if headers else 0
        self.header = [column[self.first_row - 1] for column in columns] if headers else []
        self.columns = [column[self.first_row :] for column in columns]
        self.image_indices = [indices[self.first_row :] for indices in matches]

    def get_title(self, column: int) -> str:
        return get_cell(self.header, column) or str(column + 1)

    def find_column(self, name: str) -> int:
        titles = [normalize_name(self.get_title(c)) for c in range(len(self.columns))]
        if normalize_name(name) in titles:
            return titles.index(normalize_name(name))
        if parse_int(name) in range(1, len(titles) + 1):
            return int(name) - 1
        raise AtlasError(
            f"{self.spec.path.name} has no column '{name}'.{suggest_closest(name, titles)}"
        )

    def make_ambiguity_error(self, role: str, columns: list[int]) -> AtlasError:
        return AtlasError(
            f"In {self.spec.path.name}, the {role} column is ambiguous: the candidates are "
            f"{format_names(map(self.get_title, columns), 12)}. Select one with "
            f"{format_option(f'{role}_column')}."
        )

    def find_image_column(self) -> int | None:
        if self.spec.image_column:
            return self.find_column(self.spec.image_column)

        def score_column(column: int) -> tuple[bool, bool, bool]:
            # Row numbers and integer labels also match images named 0.jpg, 1.jpg, ...
            pairs = zip(self.columns[column], self.image_indices[column], strict=True)
            matched = [text for text, index in pairs if index is not None]
            return (
                any(re.search(r"\.[a-z]", text, re.IGNORECASE) for text in matched),
                not self.header or normalize_name(self.header[column]) not in PANDAS_INDEX_HEADERS,
                2 * len(set(matched)) > len(matched),
            )

        scores = {
            column: score_column(column)
            for column, indices in enumerate(self.image_indices)
            if set(indices) != {None} and indices and not self._has_label_header(column)
        }
        best = [column for column, score in scores.items() if score == max(scores.values())]
        if any(self.image_indices[column] != self.image_indices[best[0]] for column in best):
            raise self.make_ambiguity_error("image", best)
        return best[0] if best else None

    def _has_label_header(self, column: int) -> bool:
        return bool(LABEL_HEADER_PATTERN.fullmatch(normalize_name(get_cell(self.header, column))))

    def find_label_columns(
        self, image_column: int, rows: list[int], classes: list[str]
    ) -> list[int]:
        """Return one label column, or several one-hot columns."""
        if self.spec.label_column:
            return [self.find_column(name.strip()) for name in self.spec.label_column.split(",")]
        values = {
            column: [normalize_name(cells[row]) for row in rows]
            for column, cells in enumerate(self.columns)
            if self.image_indices[column] != self.image_indices[image_column]
            or self._has_label_header(column)
            if any(cells[row] for row in rows)
            and (not self.header or normalize_name(self.header[column]) not in PANDAS_INDEX_HEADERS)
        }
        if not values:
            raise AtlasError(f"{self.spec.path.name} has an image column but no labels.")
        by_header = [column for column in values if self._has_label_header(column)]
        class_keys = set(map(normalize_name, classes))
        one_hot = [
            column
            for column, cells in values.items()
            if self.header and 5 * [_parse_bool(text) for text in cells].count(None) < len(cells)
        ]
        by_name = [c for c in values if normalize_name(get_cell(self.header, c)) in class_keys]
        if len(by_name) > 1:
            return by_name
        if len(one_hot) > 1 and set(by_header) <= set(one_hot):
            return one_hot
        candidates = (
            [c for c in by_header if normalize_name(self.header[c]) == "label"]
            or by_header
            or list(values)
        )
        by_name = [column for column in candidates if class_keys & set(values[column])]
        integer = [c for c in candidates if None not in map(parse_int, filter(None, values[c]))]
        candidates = by_name + integer if by_name else candidates
        # Among equivalent encodings of the labels, prefer the one with known class names.
        equivalent = all(_is_bijection(values[candidates[0]], values[c]) for c in candidates)
        preferred = by_name or integer or candidates
        if not equivalent or any(values[column] != values[preferred[0]] for column in preferred):
            raise self.make_ambiguity_error("label", sorted(set(candidates)))
        return preferred[:1]


def _is_header(row: list[str]) -> bool:
    return len(row) > 1 and any(
        LABEL_HEADER_PATTERN.fullmatch(normalize_name(text)) for text in row
    )


def _is_text_row(row: list[str]) -> bool:
    return sum(map(bool, row)) > 1 and not any(re.search(r"\.\w+$", text) for text in row)


def _parse_bool(text: str) -> bool | None:
    match = BOOLEAN_PATTERN.fullmatch(text)
    return bool(match["yes"]) if match else None


def _is_bijection(first: list[str], second: list[str]) -> bool:
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def read_label_table(
    spec: LabelTableSpec,
    image_names: list[str],
    directory_name: str,
    classes: list[str],
    raw: bool = False,
) -> LabelTable | None:
    """Read the labels of `image_names`, or return None if no row matches an image.

    `directory_name` is the name of the image directory. With `raw`, return each row's label cells
    unparsed, for regression targets.
    """
    table = _Table(spec, _ImageLookup(image_names, directory_name))
    image_column = table.find_image_column()
    indices = [] if image_column is None else table.image_indices[image_column]
    row_to_image = {row: index for row, index in enumerate(indices) if index is not None}
    if image_column is None or not row_to_image:
        return None
    columns = table.find_label_columns(image_column, list(row_to_image), classes)
    class_names = list(map(table.get_title, columns)) if len(columns) > 1 else None

    labels: list[tuple[str, ...]] = [()] * len(image_names)
    for row, index in row_to_image.items():
        cells = [" ".join(table.columns[column][row].split()) for column in columns]
        if raw:
            if labels[index] not in ((), tuple(cells)):
                raise AtlasError(
                    f"{spec.path.name} has conflicting values for '{image_names[index]}'."
                )
            labels[index] = tuple(cells) if any(cells) else ()
            continue
        if class_names and None in (flags := list(map(_parse_bool, cells))):
            raise AtlasError(
                f"Line {table.line_numbers[table.first_row + row]} of {spec.path.name} has "
                f"'{cells[flags.index(None)]}' in a one-hot column; expected 0 or 1."
            )
        if class_names:
            cells = [
                name for name, text in zip(class_names, cells, strict=True) if _parse_bool(text)
            ]
        for label in cells:
            is_new = normalize_name(label) not in map(normalize_name, labels[index])
            if is_new and (label not in MISSING_VALUES or label in classes):
                labels[index] += (label,)

    notices, name = [], spec.path.name
    if unlabelled_count := labels.count(()):
        notices.append(f"{name} has no label for {unlabelled_count} of {len(image_names)} images.")
    image_cells = table.columns[image_column]
    unmatched = [
        row
        for row, text in enumerate(image_cells)
        if row not in row_to_image and text != get_cell(table.header, image_column)
        if table.header or row > min(row_to_image) or re.search(r"\.\w{3,4}$", text)
    ]
    if unmatched:
        # Report the line number: notices are published, and file paths may be private.
        notices.append(
            f"{len(unmatched)} of the rows in {name} match no image or several; "
            f"the first is on line {table.line_numbers[table.first_row + unmatched[0]]}."
        )
    return LabelTable(labels, class_names, notices)
