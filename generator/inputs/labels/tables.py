"""Lenient parsing of delimited text, names and integers."""

import csv
import io
import re
import unicodedata
from functools import lru_cache
from pathlib import Path

from ...errors import AtlasError

LABEL_HEADER_PATTERN = re.compile(
    r"(true |gt )?(label|class|category|target|species|breed|tag|y)(e?s)? ?(name|id|index|idx)?"
)


@lru_cache(maxsize=2**16)
def normalize_name(name: str) -> str:
    """Normalise Unicode (NFKC), case and word separators, for comparing names."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def parse_int(text: str) -> int | None:
    # Spreadsheets write 3 as 3.0 or 3,00; 1.000 is rejected, since it may mean 1000.
    match = re.fullmatch(r"(\d{1,18})([.,](0|00|0000+))?", text.strip())
    return int(match[1]) if match else None


def parse_rows(text: str, path: Path) -> dict[int, list[str]]:
    """Map line numbers to non-empty rows, using the delimiter that splits the most lines."""
    text = re.sub(r"\Asep=.\n", "\n", text)

    def split_rows(delimiter: str) -> dict[int, list[str]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ((reader.line_num, [text.strip() for text in cells]) for cells in reader)
        return {line: row for line, row in rows if any(row)}

    try:
        return max(
            map(split_rows, "\t;,|"), key=lambda rows: sum(len(r) > 1 for r in rows.values())
        )
    except csv.Error as error:
        raise AtlasError(f"{path.name} cannot be parsed as CSV: {error}.") from error


def get_cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""
