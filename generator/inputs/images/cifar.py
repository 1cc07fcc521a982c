"""Reads CIFAR-10 batch files, binary or pickled, without executing pickled code."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import AtlasError

BATCH_GLOBS = {"test": "test_batch*", "train": "data_batch_[1-5]*"}
CHW_SHAPE = (3, 32, 32)
CLASS_COUNT = 10


def find_batch_files(path: Path, split: str) -> list[Path]:
    if path.is_dir():
        files = sorted(path.glob(BATCH_GLOBS[split])) or sorted(path.glob(BATCH_GLOBS["train"]))
    else:
        files = [path] if any(map(path.match, BATCH_GLOBS.values())) else []
    return [file for file in files if file.is_file() and file.suffix in ("", ".bin")]


def read_cifar_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return NHWC pixels and labels."""
    try:
        if path.suffix == ".bin":
            rows = np.fromfile(path, np.uint8).reshape(-1, 1 + np.prod(CHW_SHAPE))
            planes, labels = rows[:, 1:], rows[:, 0]
        else:
            planes, labels = _unpickle_batch(path)
        if not labels.size or not np.isin(labels, range(CLASS_COUNT)).all():
            raise ValueError(f"expected labels from 0 to {CLASS_COUNT - 1}")
        return planes.reshape(labels.size, *CHW_SHAPE).transpose(0, 2, 3, 1), labels.reshape(-1)
    except Exception as error:  # a corrupt pickle can raise almost any exception
        raise AtlasError(f"{path.name} is not a CIFAR-10 batch: {error}") from error


class _RecordedCall:
    """Stub for NumPy's constructors, which can build object pointers from untrusted bytes."""

    state: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def to_array(self) -> np.ndarray:
        if self.state:
            _, shape, dtype, is_fortran, buffer = self.state
            order: Any = "F" if is_fortran else "C"
        else:
            buffer, dtype, shape, order = self.arguments
        return np.frombuffer(buffer, _to_str(dtype.arguments[0])).reshape(shape, order=order)


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_array_constructor = name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if is_array_constructor and module.partition(".")[0] == "numpy":
            return lambda *arguments: _RecordedCall(*arguments)
        if (module, name) == ("_codecs", "encode"):
            return str.encode  # pickle protocol 2 serialises bytes this way
        raise pickle.UnpicklingError(f"it would call {module}.{name}; only arrays are allowed")


def _to_str(value: str | bytes) -> str:
    """Python 2, which wrote the original batches, stored text as bytes."""
    return value.decode() if isinstance(value, bytes) else value


def _unpickle_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with path.open("rb") as file:
        content = _RestrictedUnpickler(file, encoding="bytes").load()
    batch = {_to_str(key): value for key, value in content.items()}
    if not isinstance(batch.get("data"), _RecordedCall) or "labels" not in batch:
        raise ValueError("expected an array 'data' and a list 'labels'")
    labels = batch["labels"]
    labels = labels.to_array() if isinstance(labels, _RecordedCall) else np.array(labels)
    return batch["data"].to_array(), labels
