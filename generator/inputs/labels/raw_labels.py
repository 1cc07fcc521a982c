"""Reads each image's raw labels from a table, an array or its directory name."""

import posixpath
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from ...errors import AtlasError
from ..images.files import FileImages
from ..images.image_set import ImageSet
from ..images.splits import DatasetLayout, PathParts, get_parent_parts
from .label_tables import LabelTableSpec, read_label_table
from .tables import normalize_name, parse_int

LABEL_TABLE_NAMES = ("labels.csv", "_classes.csv")  # the second is Roboflow's
SEPARATOR_PATTERNS = (r"\s*[,;|]\s*", r"[\s,;|]+")


@dataclass
class RawLabels:
    source: Literal["folders", "table", "array"]
    title: str
    by_image: list[tuple[str, ...]]
    # The source's ordered class list, if any. It may include classes without images.
    class_names: list[str] | None = None
    notices: list[str] = field(default_factory=list)

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(label for labels in self.by_image for label in labels)

    @cached_property
    def integers(self) -> dict[str, int] | None:
        """The integer value of each label, or None unless all labels are integers."""
        values = {label: n for label in self.counts if (n := parse_int(label)) is not None}
        return values if values and len(values) == len(self.counts) else None

    @property
    def is_multi_label(self) -> bool:
        return any(len(labels) > 1 for labels in self.by_image)

    def split_multi_labels(
        self, output_count: int, classes: list[str] | None, prefer_split: bool = False
    ) -> RawLabels:
        """Split cells such as "cat dog" if their parts fit the model's classes.

        Cells that fit unsplit are kept, unless `prefer_split`.
        """
        class_keys = set(map(normalize_name, classes or []))

        def is_compatible(labels: RawLabels) -> bool:
            keys = set(map(normalize_name, labels.counts))
            keys_match = keys <= class_keys if class_keys else len(keys) == output_count
            return bool(labels.integers) or keys_match

        if self.source == "folders" or (is_compatible(self) and not prefer_split):
            return self
        for separator in SEPARATOR_PATTERNS:
            parts = {cell: _split_cell(cell, separator, class_keys) for cell in self.counts}
            split = [sum(map(parts.__getitem__, cells), ()) for cells in self.by_image]
            if split != self.by_image and is_compatible(candidate := replace(self, by_image=split)):
                return candidate
        return self


def _split_cell(cell: str, separator: str, class_keys: set[str]) -> tuple[str, ...]:
    if normalize_name(cell) in class_keys:
        return (cell,)
    parts = (part.strip("'\"") for part in re.split(separator, cell.strip("[](){}")))
    return tuple(filter(None, parts))


def find_label_table(images: ImageSet) -> Path | None:
    if not isinstance(images, FileImages) or len(images) == 1 or images.labels is not None:
        return None
    # The images may be one split, whose subdirectory has its own table.
    common_path = posixpath.commonpath([posixpath.dirname(file) for file in images.files])
    tables = (
        path
        for directory in (images.root, images.root / common_path)
        for name in LABEL_TABLE_NAMES
        for path in directory.glob(name, case_sensitive=False)
    )
    return next(tables, None)


def get_directory_name(images: ImageSet) -> str:
    return images.root.resolve().name if isinstance(images, FileImages) else ""


def read_raw_labels(
    images: ImageSet, classes: list[str] | None = None, table: LabelTableSpec | None = None
) -> RawLabels:
    notices = []
    if table:
        name = table.path.name
        if parsed := read_label_table(
            table, images.names, get_directory_name(images), classes or []
        ):
            return RawLabels("table", name, parsed.labels, parsed.class_names, parsed.notices)
        if table.path != find_label_table(images):
            raise AtlasError(
                f"No row of {name} matches an image name, such as '{images.names[0]}'."
            )
        notices.append(f"{name} matches no image, so it is not used for labels.")
    if isinstance(images, FileImages) and images.labels is None:
        return replace(_read_directory_labels(images, classes or []), notices=notices)
    return _read_array_labels(images)


def _read_directory_labels(images: FileImages, classes: list[str]) -> RawLabels:
    """Label each image by the first directory on its path in `classes`, else by the first."""
    layout, class_keys = DatasetLayout(images), set(map(normalize_name, classes))

    def get_label(directory: PathParts) -> PathParts:
        parts = layout.get_class_parts(directory)
        return (*(part for part in parts if normalize_name(part) in class_keys), *parts)[:1]

    directory_labels = {directory: get_label(directory) for directory in {(), *layout.directories}}
    class_names = sorted({name for labels in directory_labels.values() for name in labels})
    by_image = [directory_labels[get_parent_parts(name)] for name in images.names]
    return RawLabels("folders", images.title, by_image, class_names)


def _read_array_labels(images: ImageSet) -> RawLabels:
    labels, image_count = images.labels, len(images)
    if labels is None:
        return RawLabels("array", images.title, [()] * image_count)
    if (
        labels.ndim == 2
        and labels.size > len(labels) == image_count
        and labels.dtype.kind in "buif"
    ):
        is_one_hot = np.isin(labels, (0, 1)).all() or np.allclose(labels.sum(1), 1, atol=0.01)
        rows = [np.flatnonzero(row > 0.5) if is_one_hot else row for row in labels]
    elif labels.size == image_count:
        rows = list(labels.reshape(-1, 1))
    else:
        raise AtlasError(f"{images.title} has {image_count} images but {labels.size} labels.")

    def format_label(label: object) -> str:
        if isinstance(label, float | bool) and float(label).is_integer():
            label = int(label)
        if isinstance(label, int) and images.classes:
            return images.classes[label]
        return label.decode(errors="replace") if isinstance(label, bytes) else str(label)

    by_image = [tuple(format_label(label) for label in row.tolist() if label != -1) for row in rows]
    return RawLabels("array", images.title, by_image, images.classes)
