"""Resolves a directory, a file path or a glob to image files."""

import glob
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from ...errors import AtlasError
from ...files import METADATA_DIRECTORY
from .decoding import UnreadableImageError, open_image
from .files import FileImages

# Files with these extensions are read or logged as skipped. Others are included only if they open.
IMAGE_EXTENSIONS = set(
    "jpg jpeg jpe jfif jp2 j2k png webp avif gif bmp tif tiff heic heif ppm pgm pbm "  # noqa: SIM905
    "jxl dcm dicom dng cr2 cr3 nef arw psd exr tga svg".split()
)


def find_image_files(path: Path) -> FileImages:
    if path.is_file():
        try:
            with path.open("rb") as file, open_image(file):
                return FileImages(path.parent, [path.name], path.name)
        except UnreadableImageError as error:
            if zipfile.is_zipfile(path) or ".tar" in path.suffixes or path.suffix == ".tgz":
                raise AtlasError(
                    f"'{path}' is an archive. Extract it, and pass the directory."
                ) from error
            raise AtlasError(f"'{path}' cannot be read: {error}.") from error
    if path.is_dir():
        root, entries = path, set(_walk_entries(path))
    elif glob.has_magic(str(path)):
        root = next(parent for parent in path.parents if parent.is_dir())
        entries = set(_glob_entries(root, str(path.relative_to(root))))
    else:
        raise AtlasError(f"There is no file or directory '{path}'.")
    included = [name for name in entries if not _is_ignored(root, name)]
    files = [name for name in included if not name.endswith("/") and _is_image(root, name)]
    if not files:
        raise AtlasError(f"There are no images in '{path}'.")
    subdirectories = [name.removesuffix("/") for name in included if name.endswith("/")]
    return FileImages(root, sorted(files), root.resolve().name, subdirectories)


def _walk_entries(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield relative paths, with a trailing slash on directories. Follows acyclic symlinks."""
    ancestors = (*ancestors, directory.resolve())
    for entry in os.scandir(directory):
        path = entry.path
        if not os.path.isdir(path):  # noqa: PTH112
            yield entry.name
            # Treat a broken symlink without an extension as a directory, which may be a class.
            if "." not in entry.name and not Path(path).exists():
                yield f"{entry.name}/"
        elif not entry.name.startswith(".") and Path(path).resolve() not in ancestors:
            if not Path(path, METADATA_DIRECTORY).is_dir():
                yield f"{entry.name}/"
            try:
                yield from (f"{entry.name}/{name}" for name in _walk_entries(Path(path), ancestors))
            except PermissionError:
                yield entry.name


def _glob_entries(root: Path, pattern: str) -> Iterator[str]:
    for match in glob.glob(pattern, root_dir=root, recursive=True):  # noqa: PTH207
        name = Path(match).as_posix()
        if (root / match).is_dir():
            yield from (f"{name}/{child}" for child in _walk_entries(root / match))
        else:
            yield name


def _is_ignored(root: Path, name: str) -> bool:
    parts = name.split("/")
    for depth, part in enumerate(parts):
        if (part.startswith(".") and part != "..") or part in ("__MACOSX", "@eaDir"):
            return True
        # Exclude the output of an earlier build.
        is_output = part in ("site", "site_src", "edited")
        if is_output and root.joinpath(*parts[:depth], METADATA_DIRECTORY).is_dir():
            return True
    return False


def _is_image(root: Path, name: str) -> bool:
    """Also true for a file that raises OSError, so that it is logged as skipped."""
    if name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS:
        return True
    path = root / name
    if path.is_fifo() or path.is_socket():
        return False
    try:
        with path.open("rb") as file, open_image(file):
            return True
    except UnreadableImageError:
        return False
    except OSError:
        return True
