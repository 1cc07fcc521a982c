"""Replaces the build in an output directory atomically, preserving the user's files."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import AtlasError, format_option
from ..files import METADATA_DIRECTORY, compute_file_digest, write_atomically
from ..terminal import log_message

ZIP_NAME = "site.zip"
EXPORT_DATA_DIRECTORY = ".studies"
TABLE_NAMES = ("predictions.csv", "convatlas-predictions.csv")  # default name, fallback name
BUILD_ENTRIES = (
    "site_src",
    "mkdocs.yml",
    "report.json",
    *TABLE_NAMES,
    EXPORT_DATA_DIRECTORY,
    "site",
    ZIP_NAME,
)
# The accepted digests of each generated file, by relative path; "" matches any digest.
type Manifest = dict[str, list[str]]


def _list_files(directory: Path, entry: str) -> set[str]:
    root = directory / entry
    if root.is_symlink() or root.is_file():
        return {entry}
    paths: set[str] = set()
    for parent, subdirectories, names in os.walk(root):
        links = [name for name in subdirectories if Path(parent, name).is_symlink()]
        prefix = Path(parent).relative_to(directory).as_posix()
        paths.update(f"{prefix}/{name}" for name in names + links)
    return paths


def _iter_empty_directories(directory: Path) -> Iterator[Path]:
    """A rebuild must preserve these: a git repository, for example, requires them."""
    for entry in BUILD_ENTRIES:
        for parent, subdirectories, names in os.walk(directory / entry):
            if not subdirectories and not names:
                yield Path(parent).relative_to(directory)


def _read_manifest(output_directory: Path) -> Manifest:
    path = output_directory / METADATA_DIRECTORY / "written.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError, ValueError:
        return {}


def _write_manifest(output_directory: Path, manifest: Manifest) -> None:
    with write_atomically(output_directory / METADATA_DIRECTORY / "written.json") as temporary_path:
        temporary_path.write_text(json.dumps(manifest), encoding="ascii")


def _make_conflict_error(output_directory: Path, name: str) -> AtlasError:
    return AtlasError(
        f"'{output_directory / name}' was not written by convatlas, "
        "and a build would replace it. "
        f"Choose another directory with {format_option('out')}."
    )


def validate_output_directory(output_directory: Path, make_zip: bool = False) -> None:
    if output_directory.exists() and not output_directory.is_dir():
        raise AtlasError(
            f"'{output_directory}' is a file. {format_option('out')} must be a directory."
        )
    exempt_entries = [*TABLE_NAMES] if make_zip else [*TABLE_NAMES, ZIP_NAME]
    # List files before reading the manifest: a concurrent first build writes the manifest first.
    existing_files = {
        entry: _list_files(output_directory, entry)
        for entry in set(BUILD_ENTRIES) - set(exempt_entries)
    }
    generated_entries = {name.partition("/")[0] for name in _read_manifest(output_directory)}
    for entry, files in sorted(existing_files.items()):
        if files and (entry not in generated_entries or (output_directory / entry).is_symlink()):
            raise _make_conflict_error(output_directory, entry)


def choose_table_name(output_directory: Path) -> str:
    path = output_directory / TABLE_NAMES[0]
    is_user_file = path.exists() and path.name not in _read_manifest(output_directory)
    if is_user_file:
        log_message(f"convatlas did not write '{path}', so the predictions go to {TABLE_NAMES[1]}.")
    return TABLE_NAMES[is_user_file]


@contextmanager
def stage_build(output_directory: Path) -> Iterator[Path]:
    """Yields an empty staging directory, and commits it to `output_directory` on success."""
    state_directory = output_directory / METADATA_DIRECTORY
    state_directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(state_directory / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log_message(f"Waiting for another build of '{output_directory}' to finish.")
        lock.acquire()
    staging, backup = state_directory / "draft", state_directory / "old"
    try:
        _clean_up(output_directory, staging, backup)
        validate_output_directory(output_directory)
        staging.mkdir()
        yield staging
        _commit_build(output_directory, staging, backup)
    finally:
        _clean_up(output_directory, staging, backup)
        lock.release()


def _clean_up(output_directory: Path, staging: Path, backup: Path) -> None:
    """Restores entries that a killed build left in `backup`, then deletes both directories."""
    for entry in BUILD_ENTRIES:
        if (backup / entry).exists() and not (output_directory / entry).exists():
            (backup / entry).rename(output_directory / entry)
    for directory in (staging, backup):
        shutil.rmtree(directory, ignore_errors=True)


def _commit_build(target: Path, staging: Path, backup: Path) -> None:
    previous = _read_manifest(target)
    existing_files, staged_files = (
        sorted(name for entry in BUILD_ENTRIES for name in _list_files(directory, entry))
        for directory in (target, staging)
    )
    current = {name: [_compute_short_digest(staging / name)] for name in staged_files}
    for name in existing_files:
        if name not in previous:
            if name in current:
                raise _make_conflict_error(target, name)
            _copy_file(target / name, staging / name)
            continue
        digest = _compute_short_digest(target / name)
        if {"", digest}.isdisjoint([*previous[name], *current.get(name, ())]):
            _copy_file(target / name, saved_path := target / "edited" / digest / name)
            log_message(
                f"Your edits to '{target / name}' are kept in '{saved_path}'. "
                "Notes survive a rebuild."
            )
    for directory in _iter_empty_directories(target):
        (staging / directory).mkdir(parents=True, exist_ok=True)
    _write_manifest(
        target,
        {name: previous.get(name, []) + current.get(name, []) for name in previous | current},
    )
    backup.mkdir()
    _move_atomically(
        [
            (target / entry, backup / entry)
            for entry in BUILD_ENTRIES
            if os.path.lexists(target / entry)
        ]
        + [
            (staging / entry, target / entry)
            for entry in BUILD_ENTRIES
            if os.path.lexists(staging / entry)
        ]
        + [(backup, staging / "replaced")]  # so that `_clean_up` restores nothing
    )
    _write_manifest(target, current)


def _move_atomically(moves: list[tuple[Path, Path]]) -> None:
    """Renames each source to its target, or else undoes the renames that succeeded."""
    with ExitStack() as undo:
        for source, target in moves:
            try:
                source.rename(target)
            except PermissionError as error:
                raise AtlasError(
                    f"'{source}' cannot be replaced: {error.strerror}. If another program has it "
                    "open, close it and build again. The previous build is unchanged."
                ) from error
            undo.callback(target.rename, source)
        undo.pop_all()


def _compute_short_digest(file: Path) -> str:
    return compute_file_digest(file)[:12] if file.is_file() else "link"


def _copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target, follow_symlinks=False)
