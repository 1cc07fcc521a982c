"""A disk cache of images resized to the model's input, so that each is decoded once."""

import math
import threading
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from PIL import Image

from ...cache import get_cache_path
from ...inputs.images.image_set import Batch, ImageSet
from ...inputs.images.resizing import ResizeConfig, array_to_pil, pil_to_array, to_uint8
from ...terminal import create_progress_bar, time_stage
from .store import RecordStore

MAX_STREAMED_BYTES = 2**30


class ImageCache:
    def __init__(self, images: ImageSet, config: ResizeConfig, size: tuple[int, ...] = ()) -> None:
        self.images, self.resize_config, self._lock = images, config, threading.Lock()
        self.shape = (*size, config.shape[2]) if size else config.shape
        self._by_size: dict[tuple[int, ...], ImageCache] = {self.shape[:2]: self}

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        rows, pixels = self.locate(indices)
        return pixels[rows]

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of `indices`, and a memory map of all pixels, resident while held."""
        with self._lock:
            if len(missing := np.unique(indices[(self._rows[indices] < 0) & (indices >= 0)])):
                self._load(missing)
            return self._rows[indices].clip(0), self._store.map_records()["pixels"]

    def stream(self, indices: np.ndarray, batch_size: int) -> Iterator[Batch]:
        """Yield full-precision batches, caching them if the set fits in `MAX_STREAMED_BYTES`."""
        for batch in self.images.iter_batches(indices.tolist(), batch_size, self.resize_config):
            if len(self.images) * math.prod(self.shape) <= MAX_STREAMED_BYTES:
                is_new = self._rows[batch.indices] < 0
                self._write(batch.indices[is_new], batch.pixels[is_new])
            yield batch

    def downscale(self, size: tuple[int, ...]) -> ImageCache:
        return self._by_size.setdefault(size, _DownscaledCache(self, size))

    def close(self) -> None:
        for cache in self._by_size.values():
            if "_store" in vars(cache):
                cache._store.close()

    @cached_property
    def _store(self) -> RecordStore:
        path = get_cache_path("inputs", self.resize_config, self.images.pixel_range, self.shape)
        store = RecordStore(path, [("pixels", np.uint8, self.shape)])
        if not len(store):  # row 0 is the placeholder for image index -1
            store.append([bytes(16)])
        return store

    @cached_property
    def _rows(self) -> np.ndarray:
        rows_by_key = dict(self._store.find_rows(set(self.images.cache_keys)))
        return np.array([rows_by_key.get(key, -1) for key in self.images.cache_keys])

    def _load(self, indices: np.ndarray) -> None:
        with (
            time_stage("reread images"),
            create_progress_bar("Rereading", len(indices), "images") as bar,
        ):
            for batch in self.images.iter_batches(indices.tolist(), 16, self.resize_config):
                self._write(batch.indices, batch.pixels)
                bar.update(len(batch.indices))

    def _write(self, indices: np.ndarray, pixels: np.ndarray) -> None:
        if len(indices):
            keys = [self.images.cache_keys[index] for index in indices]
            self._rows[indices] = self._store.append(keys, pixels=to_uint8(pixels))


class _DownscaledCache(ImageCache):
    def __init__(self, source: ImageCache, size: tuple[int, ...]) -> None:
        super().__init__(source.images, source.resize_config, size)
        self._source = source

    def _load(self, indices: np.ndarray) -> None:
        size = (self.shape[1], self.shape[0])
        for batch in np.array_split(indices, len(indices) // 32 + 1):
            resized = (
                array_to_pil(p).resize(size, Image.Resampling.HAMMING) for p in self._source[batch]
            )
            self._write(batch, np.stack(list(map(pil_to_array, resized))))
