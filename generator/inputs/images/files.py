"""An image set backed by image files."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from ...cache import load_or_compute
from ...errors import InputChangedError
from ...files import compute_digest
from .bit_depth import PixelRange, infer_pixel_range
from .decoding import DecodedImage, UnreadableImageError, decode_high_depth_samples, decode_image
from .image_set import ImageSet
from .resizing import ResizeConfig

UNREADABLE_DIGEST = "unreadable"
JPEG_MAGIC = b"\xff\xd8"


class FileImages(ImageSet):
    """`subdirectories` lists every directory under `root`, since an empty one may be a class."""

    def __init__(
        self, root: Path, files: list[str], title: str, subdirectories: Sequence[str] = ()
    ) -> None:
        self.root, self.title, self.files = root, title, files
        self.names = list(map(_to_printable, self.files))
        self.subdirectories = list(map(_to_printable, subdirectories))

    @cached_property
    def content_digest(self) -> str:
        return compute_digest(self.names, self.digests)

    @cached_property
    def digests(self) -> list[str]:
        return [file_digest for file_digest, _ in self._file_info]

    @cached_property
    def pixel_range(self) -> PixelRange | None:
        def iter_high_depth_samples() -> Iterator[np.ndarray]:
            for index, (_, is_jpeg) in enumerate(self._file_info):
                with suppress(UnreadableImageError):  # `read_batch` logs it as skipped
                    samples = (
                        None if is_jpeg else decode_high_depth_samples(self._read_verified(index))
                    )
                    if samples is not None:
                        yield samples

        return load_or_compute(
            "depth", self.content_digest, lambda: [infer_pixel_range(iter_high_depth_samples())]
        )[0]

    @cached_property
    def _file_info(self) -> list[tuple[str, bool]]:
        """(SHA-256, is_jpeg) for each file. A JPEG is 8-bit, so `pixel_range` skips it."""

        def inspect_file(file: str) -> tuple[str, bool]:
            try:
                content = self._read_bytes(file)
            except OSError:
                return UNREADABLE_DIGEST, False
            return hashlib.sha256(content).hexdigest(), content.startswith(JPEG_MAGIC)

        return list(map(inspect_file, self.files))

    def _read_bytes(self, file: str) -> bytes:
        # Constructing a Path is slower than reading a small file.
        with open(f"{self.root}/{file}", "rb", buffering=0) as stream:  # noqa: PTH123
            return stream.readall()

    def decode(
        self, index: int, config: ResizeConfig | None = None, min_side: int = 0
    ) -> DecodedImage:
        return decode_image(
            self._read_verified(index), self.pixel_range or (0, 255), config, min_side
        )

    def _read_verified(self, index: int) -> bytes:
        """Read a file, and check that its bytes still match `digests[index]`."""
        path, expected = f"{self.root}/{self.files[index]}", self.digests[index]
        try:
            content = self._read_bytes(self.files[index])
        except OSError as error:
            if expected != UNREADABLE_DIGEST:
                raise InputChangedError(self.names[index]) from error
            is_broken_link = isinstance(error, FileNotFoundError) and Path(path).is_symlink()
            raise UnreadableImageError(
                "a broken link" if is_broken_link else error.strerror
            ) from error
        if hashlib.sha256(content).hexdigest() != expected:
            raise InputChangedError(self.names[index])
        return content


def _to_printable(name: str) -> str:
    """Replace invalid Unicode, which is legal in a file name but cannot be written to a page."""
    return os.fsencode(name).decode(errors="replace")
