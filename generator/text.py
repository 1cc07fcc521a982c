"""Reads text files, detecting the encoding and normalising newlines."""

from pathlib import Path

from bs4.dammit import UnicodeDammit

from .errors import AtlasError

ENCODINGS = ["utf-8", "windows-1252"]  # for a file with no byte-order mark


def read_text(path: Path) -> str:
    if not path.is_file():
        raise AtlasError(f"There is no file '{path}'.")
    content = path.read_bytes()
    text = content and UnicodeDammit(content, user_encodings=ENCODINGS).unicode_markup
    if not text:
        raise AtlasError(f"{path.name} is empty.")
    if "\0" in text:
        raise AtlasError(f"{path.name} is not plain text. Save it as CSV or text, in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
