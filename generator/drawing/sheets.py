"""Sprite sheet addressing. Must match site_src/pictures.js."""

import math
from dataclasses import dataclass, replace
from typing import TypedDict

import numpy as np


@dataclass(frozen=True)
class SpriteLocation:
    file: str
    row: float
    column: float
    rows: float
    columns: float

    @property
    def position(self) -> str:
        """The CSS `background-position`."""
        pairs = ((self.column, self.columns), (self.row, self.rows))
        return " ".join(
            f"{round(100 * offset / (count - 1 or 1), 4):g}%" for offset, count in pairs
        )

    def crop(self, sheet: np.ndarray) -> np.ndarray:
        size = np.divide(sheet.shape[:2], (self.rows, self.columns))
        (top, left), (height, width) = np.rint([size * (self.row, self.column), size]).astype(int)
        return sheet[top : top + height, left : left + width]


class SheetsJson(TypedDict):
    """The keys that site_src/types.d.ts declares and that a build stores for `export`."""

    stem: str
    suffix: str
    count: int
    rows: int
    columns: int
    folder: str
    share: float
    order: tuple[int, ...]


@dataclass(frozen=True)
class SpriteSheets:
    """The layout of `count` sprites of one size. The last sheet has only the rows that it needs."""

    stem: str
    suffix: str
    count: int
    rows: int
    columns: int = 1
    url_prefix: str = ""  # set if the files belong to another study
    crop_fraction: float = 1  # the centre crop, as a fraction of each sprite's side
    order: tuple[int, ...] = ()  # sprite indices in storage order; empty means ascending

    @classmethod
    def from_json(cls, data: SheetsJson) -> SpriteSheets:
        return cls(
            stem=data["stem"],
            suffix=data["suffix"],
            count=data["count"],
            rows=data["rows"],
            columns=data["columns"],
            url_prefix=data["folder"],
            crop_fraction=data["share"],
            order=data["order"],
        )

    def to_json(self) -> SheetsJson:
        return {
            "stem": self.stem,
            "suffix": self.suffix,
            "count": self.count,
            "rows": self.rows,
            "columns": self.columns,
            "folder": self.url_prefix,
            "share": self.crop_fraction,
            "order": self.order,
        }

    def share_from(self, slug: str, crop_fraction: float) -> SpriteSheets:
        return replace(self, url_prefix=f"../{slug}/", crop_fraction=crop_fraction)

    def list_sheet_indices(self) -> list[np.ndarray]:
        """The sprite indices in each sheet."""
        size = self.rows * self.columns
        order = np.array(self.order or range(self.count))
        return [order[start : start + size] for start in range(0, self.count, size)]

    def locate(self, index: int) -> SpriteLocation:
        position = self.order.index(index) if self.order else int(index)
        sheet_index, cell = divmod(position, self.rows * self.columns)
        rows = min(self.rows, math.ceil(self.count / self.columns) - sheet_index * self.rows)
        file = f"{self.url_prefix}pictures/{self.stem}-{sheet_index}.{self.suffix}"
        corner = (offset + (1 - self.crop_fraction) / 2 for offset in divmod(cell, self.columns))
        return SpriteLocation(
            file, *(length / self.crop_fraction for length in (*corner, rows, self.columns))
        )
