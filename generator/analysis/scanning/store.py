"""An append-only file of fixed-size, checksummed records, keyed by content hash."""

import mmap
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

HEADER = [("checksum", np.uint32), ("key", "V16")]
CHUNK_BYTES = 2**23


class RecordStore:
    """Reads in chunks of `CHUNK_BYTES`, so memory use is independent of the file's size."""

    def __init__(self, path: Path, columns: list[Any]) -> None:
        self.dtype = np.dtype(HEADER + columns, align=True)
        self.chunk_size = max(1, CHUNK_BYTES // self.dtype.itemsize)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        # Kept open, so that it stays readable if another build prunes the cache.
        self._file, self._lock = path.open("r+b", buffering=0), FileLock(path.parent / "lock")

    def close(self) -> None:
        self._file.close()

    __del__ = close

    def __len__(self) -> int:
        return os.fstat(self._file.fileno()).st_size // self.dtype.itemsize

    def append(self, keys: list[bytes], **columns: np.ndarray) -> np.ndarray:
        """Return the new row indices. Overwrites a partial record left by a killed build."""
        records = np.zeros(len(keys), self.dtype)
        for name, values in {"key": keys, **columns}.items():
            records[name] = values
        records["checksum"] = _compute_checksums(records)
        with self._lock:
            first_row = len(self)
            self._file.seek(first_row * self.dtype.itemsize)
            remaining = records.view(np.uint8).data
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
        return first_row + np.arange(len(records))

    def find_rows(self, keys: set[bytes]) -> Iterator[tuple[bytes, int]]:
        """Yield (key, row) for each record of `keys` with a valid checksum, oldest first."""
        stored = self.read_column("key", np.arange(len(self))).tolist()
        rows = np.flatnonzero([key in keys for key in stored])
        for chunk in self._group_by_chunk(rows):
            # Index as raw bytes, to preserve the padding that the checksum covers.
            records = (
                self.map_records().view(f"V{self.dtype.itemsize}")[rows[chunk]].view(self.dtype)
            )
            valid = rows[chunk][records["checksum"] == _compute_checksums(records)].tolist()
            yield from ((stored[row], row) for row in valid)

    def map_records(self) -> np.ndarray:
        """Return a new memory map on each call, so that its pages are released after use."""
        size = len(self) * self.dtype.itemsize
        return np.frombuffer(
            mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ), self.dtype
        )

    def read_column(self, name: str, rows: np.ndarray, span: slice | None = None) -> np.ndarray:
        """Read column `name` at `rows`; with `span`, only that part of its last axis."""

        def select(records: np.ndarray) -> np.ndarray:
            return records[name][..., span] if span else records[name]

        template = select(np.empty(0, self.dtype))
        values = np.empty((len(rows), *template.shape[1:]), template.dtype)
        for chunk in self._group_by_chunk(rows):
            values[chunk] = select(self.map_records())[rows[chunk]]
        return values

    def _group_by_chunk(self, rows: np.ndarray) -> list[np.ndarray]:
        """Group indices into `rows` by file chunk, since reading one row may map megabytes."""
        order = np.argsort(rows)
        starts = np.unique(rows[order] // self.chunk_size, return_index=True)[1]
        return np.split(order, starts)[1:]


def _compute_checksums(records: np.ndarray) -> list[int]:
    return [zlib.crc32(row) for row in records.view(np.uint8).reshape(len(records), -1)[:, 4:]]
