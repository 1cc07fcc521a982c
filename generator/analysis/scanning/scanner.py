"""The scan: the only pass of the network over a whole set. It caches one record per image."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import compress

import numpy as np
from PIL import Image

from ...cache import get_cache_path
from ...errors import AtlasError, format_option
from ...inputs.images.image_set import Batch
from ...settings import Precision
from ...terminal import create_progress_bar, log_message
from ..heatmaps.resampling import FULL_EXTENT, merge_branch_maps, resize_map
from ..network import Network
from ..statistics import TopK
from .image_cache import ImageCache
from .image_statistics import compute_image_statistics, compute_perceptual_hashes, to_grayscale
from .reduction import Reduction, compile_reduction
from .spec import CONTRIBUTOR_COUNT, ScanRecord, ScanSpec
from .store import RecordStore
from .table import ScanTable
from .validation import BatchValidator

# A sample of the images also stores activations at random positions, this many in total.
SAMPLE_IMAGE_COUNT, SAMPLED_POSITION_COUNT = 128, 2048
# Argmax positions are stored a little beyond the top-k, so that removing images needs no rescan.
SPARE_RANKS = 8
MAX_PENDING_BATCHES = 2  # the network runs one batch while the previous one is stored


class Scanner:
    """`key` identifies the model and its preprocessing. Records are keyed by image content."""

    def __init__(
        self, spec: ScanSpec, network: Network, key: str, inputs: ImageCache, labels: np.ndarray
    ) -> None:
        self.spec, self._network, self._inputs, self._labels = spec, network, inputs, labels
        self._keys = inputs.images.cache_keys
        self._sample = inputs.images.hash_order[:SAMPLE_IMAGE_COUNT]
        self._samples_per_image = 2 ** int(math.log2(SAMPLED_POSITION_COUNT / len(self._sample)))
        self._skipped: dict[int, str] = {}
        self._validator = BatchValidator(network)
        self._get_reduction = cache(partial(compile_reduction, network, spec))

        nodes = [layer.node for layer in spec.layers], spec.heatmap.nodes
        path = partial(get_cache_path, "records", key, spec.precision, nodes)
        self._store = RecordStore(path(), list(spec.schema._asdict().items()))
        shape = (self._samples_per_image, len(spec.thresholds))
        self._sample_store = RecordStore(path(shape), [("values", np.float32, shape)])
        self._sample_rows = dict(
            self._sample_store.find_rows({self._keys[i] for i in self._sample})
        )

        # Of an image's records, the latest with its present label, or else the latest.
        stored = list(self._store.find_rows(set(self._keys)))
        stored_rows = np.array([row for _, row in stored], int)
        old_labels = self._store.read_column("label", stored_rows).tolist()
        latest = dict(stored)
        by_label = {(k, label): row for (k, row), label in zip(stored, old_labels, strict=True)}
        pairs = zip(self._keys, labels.tolist(), strict=True)
        self._rows = np.array([by_label.get(pair, latest.get(pair[0], -1)) for pair in pairs])

    @property
    def missing_count(self) -> int:
        return int((self._rows < 0).sum())

    def scan(self, top_k: int) -> ScanTable:
        """Scans the uncached images, with argmax positions only for each filter's `top_k`."""
        is_missing = self._rows < 0
        is_missing[[i for i in self._sample if self._keys[i] not in self._sample_rows]] = True
        is_missing[list(self._skipped)] = False
        if is_missing.any() and (cached_count := np.count_nonzero(~is_missing)):
            log_message(
                f"{cached_count:,} of the {len(is_missing):,} images are known from the cache."
            )
        table = self.rescan(np.flatnonzero(is_missing), top_k + SPARE_RANKS)
        if not len(table.indices):
            name = self._inputs.images.names[0]
            raise AtlasError(f"No image can be read. '{name}' is {self._skipped[0]}.")
        return table

    def rescan(self, images: np.ndarray, top_k: int | None = None) -> ScanTable:
        """Scans `images` even if they are cached; by default, with every argmax position."""
        self._scan_batches(images, self.spec.precision, top_k)
        is_close_call = self._get_table().columns.is_close_call.read_all()
        self._scan_batches(np.flatnonzero(is_close_call), "float32", None)
        return self._get_table()

    def close(self) -> None:
        self._store.close()
        self._sample_store.close()

    def _get_table(self) -> ScanTable:
        sample = np.sort(self._sample[self._rows[self._sample] >= 0])

        def read_sampled_activations() -> np.ndarray:
            rows = np.array([self._sample_rows[self._keys[image]] for image in sample], int)
            values = self._sample_store.read_column("values", rows)
            return values.reshape(-1, len(self.spec.thresholds))

        return ScanTable(
            self.spec,
            self._store,
            self._rows.copy(),
            sample,
            read_sampled_activations,
            dict(self._skipped),
        )

    def _scan_batches(self, images: np.ndarray, precision: Precision, top_k: int | None) -> None:
        if not len(images):
            return
        # [filter, rank], ascending: the running top-k, whose lowest value is the threshold.
        top_values = np.tile(self.spec.thresholds[:, None], top_k or 1)
        with create_progress_bar("Scanning", len(images), "images") as bar:
            for batch, reduction in self._reduce_batches(images, precision, top_values[:, 0]):
                maxima = reduction.max_activations
                if not (np.isfinite(maxima).all() and np.isfinite(reduction.logits).all()):
                    name = self._inputs.images.names[batch.indices[0]]
                    raise AtlasError(
                        f"The model gives NaN or infinite values near '{name}'. "
                        f"Check {format_option('preprocess')}, and whether training diverged."
                    )
                self._append(batch, self._create_records(batch, reduction, precision), reduction)
                if top_k:
                    changed = np.flatnonzero(maxima.max(0) > top_values[:, 0])
                    merged = np.hstack([top_values[changed], maxima.T[changed]])
                    top_values[changed] = np.sort(merged)[:, -top_k:]
                bar.update(len(batch.indices))

    def _reduce_batches(
        self, images: np.ndarray, precision: Precision, thresholds: np.ndarray
    ) -> Iterator[tuple[Batch, Reduction]]:
        """Runs ahead of the caller on a thread. The caller may raise `thresholds` in place."""
        reduce_batch, count = self._get_reduction(precision), self._samples_per_image
        pending: deque[tuple[Batch, Future[Reduction]]] = deque()
        with ThreadPoolExecutor(1) as pool:
            for batch in self._inputs.stream(images, self._network.info.scan_batch_size):
                self._skipped |= batch.log.skipped
                if len(batch.indices):
                    is_sampled = self._is_sampled(batch)
                    seeds = (list(self._keys[image]) for image in batch.indices[is_sampled])
                    future = pool.submit(
                        reduce_batch,
                        batch.pixels,
                        self._labels[batch.indices].astype(np.int32),
                        np.where(is_sampled[:, None], -np.inf, thresholds),
                        np.flatnonzero(is_sampled).repeat(count).astype(np.int32),
                        np.ravel([np.random.default_rng(seed).random(count) for seed in seeds]),
                    )
                    pending.append((batch, future))
                if len(pending) >= MAX_PENDING_BATCHES:
                    batch, future = pending.popleft()
                    yield batch, future.result()
            yield from ((batch, future.result()) for batch, future in pending)

    def _is_sampled(self, batch: Batch) -> np.ndarray:
        return (batch.indices[:, None] == self._sample).any(1)

    def _create_records(
        self, batch: Batch, reduction: Reduction, precision: Precision
    ) -> ScanRecord[np.ndarray]:
        spec, images, grey = self.spec, batch.indices, to_grayscale(batch.pixels)
        top = self._network.task.decode(reduction.logits, spec.top_k)
        contributors = TopK.from_scores(reduction.contributions, CONTRIBUTOR_COUNT)
        total = np.maximum(reduction.contributions, 0).sum(1, keepdims=True)
        heatmaps = merge_branch_maps(
            reduction.heatmaps, spec.heatmap, spec.input_shape, spec.target_count > 0
        )
        if heatmaps.shape[2:] != (grid := spec.heatmap_grid):
            resize = partial(
                resize_map, extent=FULL_EXTENT, size=grid, resample=Image.Resampling.BOX
            )
            heatmaps = np.array([list(map(resize, pair)) for pair in heatmaps])
        argmaxes = reduction.argmaxes
        positions, neighborhoods = np.zeros((2, *reduction.max_activations.shape), np.uint32)
        positions[argmaxes.images, argmaxes.filters] = argmaxes.positions + 1
        neighborhoods[argmaxes.images, argmaxes.filters] = argmaxes.neighborhoods
        return ScanRecord(
            size=batch.original_sizes,
            is_rotated=np.isin(images, batch.log.exif_transposed),
            has_more_pages=np.isin(images, batch.log.multipage),
            is_close_call=self._validator.find_close_calls(
                batch.pixels, reduction.logits, precision
            ),
            label=self._labels[images],
            targets=top.index,
            scores=top.value,
            heatmaps=heatmaps,
            contributors=contributors.index,
            contributions=np.maximum(contributors.value, 0) / np.maximum(total, 1e-30),
            features=reduction.features,
            early_features=reduction.early_features,
            image_statistics=compute_image_statistics(batch.pixels, grey),
            perceptual_hash=compute_perceptual_hashes(grey),
            max_activations=reduction.max_activations,
            argmax_positions=positions,
            neighborhoods=neighborhoods,
            region_positions=_stack_layers([x.positions for x in reduction.regions]),
            region_scales=_stack_layers([x.scales for x in reduction.regions]),
            region_vectors=_stack_layers([x.vectors for x in reduction.regions]),
        )

    def _append(self, batch: Batch, records: ScanRecord[np.ndarray], reduction: Reduction) -> None:
        keys = [self._keys[image] for image in batch.indices]
        self._rows[batch.indices] = self._store.append(keys, **records._asdict())
        if keys := list(compress(keys, self._is_sampled(batch))):
            values = reduction.sampled_activations.reshape(len(keys), self._samples_per_image, -1)
            rows = self._sample_store.append(keys, values=values).tolist()
            self._sample_rows.update(zip(keys, rows, strict=True))


def _stack_layers(arrays: list[np.ndarray]) -> np.ndarray:
    """Along a third axis, which is empty if there is no concept layer."""
    return np.dstack(arrays) if arrays else np.zeros(0)
