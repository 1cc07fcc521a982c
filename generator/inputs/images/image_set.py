"""The base class of ordered image sets, which are read in batches."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ...errors import AtlasError
from .bit_depth import PixelRange
from .decoding import DecodedImage, UnreadableImageError
from .resizing import ResizeConfig


@dataclass
class DecodeLog:
    """Indices of images that were skipped (with the reason), multi-page, or EXIF-transposed."""

    skipped: dict[int, str] = field(default_factory=dict)
    multipage: list[int] = field(default_factory=list)
    exif_transposed: list[int] = field(default_factory=list)

    def extend(self, other: DecodeLog) -> None:
        self.skipped |= other.skipped
        self.multipage += other.multipage
        self.exif_transposed += other.exif_transposed


@dataclass
class Batch:
    """The requested images that were readable."""

    indices: np.ndarray
    pixels: np.ndarray  # float32 RGB or greyscale in [0, 255], [image, *ResizeConfig.shape]
    original_sizes: np.ndarray  # each image's (height, width) before resizing
    log: DecodeLog = field(default_factory=DecodeLog)


class ImageSet(ABC):
    names: list[str]
    title: str
    # The dataset's own labels, in their stored format, and the class name of each label index.
    labels: np.ndarray | None = None
    classes: list[str] | None = None
    notices: Sequence[str] = ()
    is_held_out = False  # the dataset also has a training split
    is_decoded_by_tensorflow = False  # in the caller's input pipeline
    is_cifar10 = False
    is_demo_tiles = False

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    @abstractmethod
    def content_digest(self) -> str: ...

    @cached_property
    @abstractmethod
    def digests(self) -> list[str]:
        """The hex digest of each image's content."""

    @cached_property
    def cache_keys(self) -> list[bytes]:
        """A 16-byte hash of each of `digests`."""
        return [hashlib.sha256(digest.encode()).digest()[:16] for digest in self.digests]

    @cached_property
    def hash_order(self) -> np.ndarray:
        """Indices sorted by content digest, so that samples are stable when the set changes."""
        return np.array(sorted(range(len(self)), key=self.digests.__getitem__))

    def sample_indices(self, candidates: np.ndarray, count: int | None = None) -> np.ndarray:
        """The first `count` of `candidates` in hash order."""
        return self.hash_order[np.isin(self.hash_order, candidates)][:count]

    @cached_property
    @abstractmethod
    def pixel_range(self) -> PixelRange | None:
        """(black, white) levels of the images that are not 8-bit, if any. Assignable."""

    @abstractmethod
    def decode(
        self, index: int, config: ResizeConfig | None = None, min_side: int = 0
    ) -> DecodedImage: ...

    def read_batch(self, indices: Sequence[int], config: ResizeConfig) -> Batch:
        readable: list[int] = []
        pixels, sizes, log = np.empty((len(indices), *config.shape), np.float32), [], DecodeLog()
        for index in map(int, indices):
            try:
                image = self.decode(index, config, config.allow_jpeg_downscale * max(config.shape))
                pixels[len(readable)] = config.resize_image(image.pixels)
            except UnreadableImageError as error:
                log.skipped[index] = str(error)
                continue
            except MemoryError as error:
                raise AtlasError(f"'{self.names[index]}' does not fit in memory.") from error
            readable.append(index)
            sizes.append(image.pixels.shape[:2])
            log.exif_transposed += [index] * image.is_exif_transposed
            log.multipage += [index] * image.is_multipage
        return Batch(
            np.array(readable, int),
            pixels[: len(readable)],
            np.array(sizes, int).reshape(-1, 2),
            log,
        )

    def iter_batches(
        self, indices: Sequence[int], batch_size: int, config: ResizeConfig
    ) -> Iterator[Batch]:
        """Yield `read_batch` results in order, prefetching on a thread pool."""
        if len(indices) <= batch_size:
            yield from [self.read_batch(indices, config)] if len(indices) else []
            return
        # For small images, extra threads only contend for the GIL.
        worker_count = min(8, max(1, (os.cpu_count() or 1) // 2)) if config.shape[0] > 64 else 1
        with ThreadPoolExecutor(worker_count) as pool:
            pending = []
            for start in range(0, len(indices), batch_size):
                pending.append(
                    pool.submit(self.read_batch, indices[start : start + batch_size], config)
                )
                if len(pending) > worker_count:
                    yield pending.pop(0).result()
            for future in pending:
                yield future.result()
