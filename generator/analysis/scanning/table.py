"""Read-only access to a scan's records, which stay on disk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...inputs.images.image_set import DecodeLog
from ...structure.layers import Layer
from .spec import ScanRecord, ScanSpec
from .store import RecordStore


@dataclass(frozen=True)
class Column:
    read: Callable[[np.ndarray], np.ndarray]  # image indices -> their values
    is_readable: np.ndarray  # [image]
    chunk_size: int

    def read_all(self) -> np.ndarray:
        """For every image; zero for an unreadable one."""
        values = self.read(np.flatnonzero(self.is_readable))
        padded = np.zeros((len(self.is_readable), *values.shape[1:]), values.dtype)
        padded[self.is_readable] = values
        return padded

    def iter_chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """(image indices, values) for all readable images, in bounded memory."""
        indices = np.flatnonzero(self.is_readable)
        for start in range(0, len(indices), self.chunk_size):
            yield (chunk := indices[start : start + self.chunk_size]), self.read(chunk)


@dataclass(frozen=True)
class ActivationTable:
    """Each image's max activations, of filters or of concepts. See `ScanRecord`."""

    layers: list[Layer]
    thresholds: np.ndarray
    max_activations: Column
    argmax_positions: Column
    neighborhoods: Column
    sample: np.ndarray  # the images that have every argmax position
    read_sampled_activations: Callable[[], np.ndarray]  # [sampled position in those, filter]


@dataclass(frozen=True, eq=False)
class ScanTable:
    """A snapshot: a rescan returns a new table."""

    spec: ScanSpec
    store: RecordStore
    rows: np.ndarray  # each image's row in `store`; -1 if it is unreadable
    sample: np.ndarray
    read_sampled_activations: Callable[[], np.ndarray]
    skipped: dict[int, str]

    @cached_property
    def indices(self) -> np.ndarray:
        """Of the readable images."""
        return np.flatnonzero(self.rows >= 0)

    @cached_property
    def columns(self) -> ScanRecord[Column]:
        return self.slice_columns(None)

    def slice_columns(self, span: slice | None) -> ScanRecord[Column]:
        """Columns that read only `span` of their last axis."""

        def create_column(name: str) -> Column:
            return Column(
                lambda images: self.store.read_column(name, self.rows[images], span),
                self.rows >= 0,
                self.store.chunk_size,
            )

        return ScanRecord(*map(create_column, ScanRecord._fields))

    @property
    def activations(self) -> ActivationTable:
        return ActivationTable(
            self.spec.layers,
            self.spec.thresholds,
            self.columns.max_activations,
            self.columns.argmax_positions,
            self.columns.neighborhoods,
            self.sample,
            self.read_sampled_activations,
        )

    @property
    def log(self) -> DecodeLog:
        flags = (self.columns.has_more_pages, self.columns.is_rotated)
        return DecodeLog(self.skipped, *(np.flatnonzero(x.read_all()).tolist() for x in flags))
