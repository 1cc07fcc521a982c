"""On-disk result cache, keyed by a digest of the inputs, source code and library versions."""

import hashlib
import io
import os
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions, requires
from pathlib import Path
from typing import Any

import platformdirs

from .errors import AtlasError
from .files import compute_digest, compute_file_digest, write_atomically

DEFAULT_LIMIT_GB = 5
CHECKSUM_BYTES = 32
ENTRY_SUFFIX = ".result"
# The unpickler's allowlist, by module. Python literals are always allowed.
NUMPY_TYPES = {
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
}
RESULT_TYPES = {
    "analysis.comparison.filters": "FilterComparison LayerMatch",
    "analysis.comparison.findings": "FindingStatus",
    "analysis.diagnosis.error_slices": "ErrorSlice",
    "analysis.diagnosis.filter_findings": (
        "BorderFilters ClassSelectivity DeadFilters DuplicateFilters SilentFilters"
    ),
    "analysis.diagnosis.finding": "CounterfactualPair",
    "analysis.diagnosis.label_errors": "LabelErrors",
    "analysis.diagnosis.near_duplicates": "LeakedImage NearDuplicates",
    "analysis.diagnosis.prediction_findings": "ConfusedClasses Confusion NearChance",
    "analysis.diagnosis.preprocessing_search": "PreprocessingConfig PreprocessingScore",
    "analysis.diagnosis.regression": "OutputError RegressionError",
    "analysis.diagnosis.robustness": "Robustness RobustnessCurve",
    "analysis.diagnosis.shortcut_candidates": "FilterReference",
    "analysis.diagnosis.shortcuts": "Shortcut",
    "analysis.diagnosis.spurious_features": "ColorShift Overlay SharpnessChange",
    "analysis.filters.activation_maximization": "ClassInputs FilterInputs",
    "analysis.filters.activation_statistics": "Histogram",
    "analysis.filters.concepts": "Concepts",
    "analysis.filters.layer_statistics": "Circuit LayerStatistics",
    "analysis.filters.patches": "Patches",
    "analysis.heatmaps.explanation": "Contributor Explanation LayerMaps",
    "analysis.heatmaps.faithfulness": "Faithfulness MethodScore",
    "analysis.heatmaps.stages": "Stage",
    "analysis.statistics": "TopK",
    "analysis.tasks.base": "Task",
    "analysis.tasks.classification": (
        "BinaryClassification MulticlassClassification MultilabelClassification"
    ),
    "analysis.tasks.predictions": "Predictions",
    "analysis.tasks.regression": "Regression",
    "inputs.images.image_set": "DecodeLog",
    "structure.graph": "Graph Node",
    "structure.layers": "Layer",
    "structure.model": "ModelInfo",
    "structure.outputs": "OutputSpec",
    "structure.receptive_field": "ReceptiveField",
    "study.results": "Extras ImageDetails",
    "study.scan": "ScanResults",
}
ALLOWED_TYPES = {"collections": "Counter", **NUMPY_TYPES} | {
    f"{__package__}.{module}": names for module, names in RESULT_TYPES.items()
}


def get_cache_directory() -> Path:
    return Path(os.environ.get("CONVATLAS_CACHE") or platformdirs.user_cache_dir("convatlas"))


@cache
def compute_code_version() -> str:
    """Digest the source files and library versions, so that any change invalidates the cache."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return compute_digest([compute_file_digest(file) for file in files], get_library_versions())


def get_library_versions() -> dict[str, list[str]]:
    """Return the versions of each runtime or optional dependency; [] if it is not installed."""
    requirements = (line for line in requires("convatlas") or () if 'extra == "dev"' not in line)
    names = (re.split(r"[^\w.-]", line)[0] for line in requirements)
    return {name: [dist.version for dist in distributions(name=name)] for name in names}


def get_cache_path(namespace: str, *key_parts: object) -> Path:
    return (
        get_cache_directory()
        / namespace
        / f"{compute_digest(compute_code_version(), *key_parts)[:32]}{ENTRY_SUFFIX}"
    )


def load_or_compute[Value](namespace: str, key: object, compute: Callable[[], Value]) -> Value:
    """Load the result for `key`, or compute and save it. It may nest only `ALLOWED_TYPES`."""
    path = get_cache_path(namespace, key)
    result = load_result(path)
    if result is None:
        save_result(path, result := compute())
    return result


def save_result(path: Path, result: object) -> None:
    content = pickle.dumps(result, protocol=5)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines([hashlib.sha256(content).digest(), content])


def load_result(path: Path) -> Any:
    """Return None for a missing or corrupt file. The checksum is verified before unpickling."""
    try:
        with path.open("rb") as file:
            checksum, content = file.read(CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if hashlib.sha256(content).digest() != checksum:
        return None
    with suppress(OSError):
        path.touch()  # mtime orders the LRU eviction
    return _RestrictedUnpickler(io.BytesIO(content)).load()


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in ALLOWED_TYPES.get(module, "").split():
            raise pickle.UnpicklingError(f"{module}.{name} is not in ALLOWED_TYPES")
        return super().find_class(module, name)


def prune_cache() -> None:
    """Evict the least recently used entries until the cache fits CONVATLAS_CACHE_GB."""
    limit_gb = os.environ.get("CONVATLAS_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        remaining_bytes = float(limit_gb) * 10**9
    except ValueError as error:
        raise AtlasError(f"CONVATLAS_CACHE_GB must be a number, not '{limit_gb}'.") from error
    entries = []
    for path in get_cache_directory().glob(f"*/{'[0-9a-f]' * 32}{ENTRY_SUFFIX}"):
        with suppress(FileNotFoundError):  # another build may be pruning too
            entries.append((path.stat(), path))
    for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        remaining_bytes -= stat.st_size
        if remaining_bytes < 0:
            with suppress(PermissionError):  # on Windows, while another process has it open
                path.unlink(missing_ok=True)
