"""Content digests and atomic file writes."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

# The subdirectory that marks an output directory as containing a build.
METADATA_DIRECTORY = ".convatlas"


def compute_digest(*parts: object) -> str:
    """Return the SHA-256 hex digest of arrays, bytes and JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        elif isinstance(part, bytes):
            hasher.update(hashlib.sha256(part).digest())
        else:
            hasher.update(json.dumps(part, sort_keys=True, default=str).encode() + b"\0")
    return hasher.hexdigest()


def compute_file_digest(path: Path | str) -> str:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (Path is slow for small files)
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path, and atomically rename it to `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as directory:
        temporary_path = Path(directory) / target.name
        yield temporary_path
        temporary_path.replace(target)
