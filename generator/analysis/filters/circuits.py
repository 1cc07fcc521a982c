"""Circuits: the filters of earlier scanned layers that drive each filter at its top patches."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ...cache import get_cache_path
from ...settings import Precision
from ...structure.cropped_subgraph import CroppedSubgraph, build_cropped_subgraph
from ...structure.graph import Graph
from ...terminal import create_progress_bar
from ..network import Network
from ..scanning.image_cache import ImageCache
from ..scanning.store import RecordStore
from ..statistics import TopK
from .contributions import compile_contributions
from .layer_statistics import Circuit, LayerStatistics
from .patches import Patches

EDGES_PER_SIGN = 4
MAX_PATCHES = 4
# After its first patch, a filter uses only a pool of images that all filters share.
POOL_FRACTION, MIN_POOL_SIZE = 0.25, 64
FLOPS_PER_LAYER = 1e11
MAX_BUFFERED_VALUES = 2**23


def trace_circuits(
    network: Network,
    graph: Graph,
    layers: list[LayerStatistics],
    inputs: ImageCache,
    key: str,
    precision: Precision,
) -> dict[str, Circuit]:
    """By layer name. A contribution is activation times gradient, summed over the field."""
    scanned = [statistics.layer.node for statistics in layers]

    @cache
    def get_function(subgraph: CroppedSubgraph) -> Callable[..., np.ndarray]:
        return compile_contributions(network.backend, graph, subgraph, precision)

    tracers = {
        statistics.layer.name: _Tracer(statistics, subgraph, inputs, (key, precision), get_function)
        for statistics in layers
        if (subgraph := build_cropped_subgraph(graph, statistics.layer, scanned)).sources != [0]
    }
    if images := sorted({image for tracer in tracers.values() for image in tracer.requests}):
        nodes = sorted({node for tracer in tracers.values() for node in tracer.subgraph.sources})
        compute_feature_maps = network.compile_feature_maps(nodes, precision)
        with create_progress_bar("Tracing circuits", len(images), "images") as bar:
            for start in range(0, len(images), network.info.batch_size):
                batch = images[start : start + network.info.batch_size]
                maps = dict(zip(nodes, compute_feature_maps(inputs[np.array(batch)]), strict=True))
                for tracer in tracers.values():
                    for row, image in enumerate(batch):
                        tracer.add(image, [maps[node][row] for node in tracer.subgraph.sources])
                bar.update(len(batch))
    return {name: tracer.build_circuit() for name, tracer in tracers.items()}


class _Tracer:
    """Buffers one layer's crops into batches, and caches each filter's result."""

    def __init__(
        self,
        statistics: LayerStatistics,
        subgraph: CroppedSubgraph,
        inputs: ImageCache,
        key: object,
        get_function: Callable[[CroppedSubgraph], Callable[..., np.ndarray]],
    ) -> None:
        self.subgraph, self._get_function, layer = subgraph, get_function, statistics.layer
        affordable = FLOPS_PER_LAYER / (2 * subgraph.cost * layer.filter_count)
        patch_count = int(np.clip(affordable, 1, min(MAX_PATCHES, statistics.top_k)))
        self._ranks = _select_ranks(statistics.top, inputs.images.hash_order, patch_count)
        self._patches = patches = statistics.top.take(self._ranks)
        self._origins = subgraph.get_origin(patches.cell)

        widths = [shape[2] for shape in subgraph.shapes]
        self._nodes = np.repeat(subgraph.sources, widths)
        self._channels = np.concatenate(list(map(np.arange, widths)))
        shape = (min(2 * EDGES_PER_SIGN, np.count_nonzero(self._nodes)),)
        columns = [("source", np.int32, shape), ("contribution", np.float32, shape)]
        self._store = RecordStore(
            get_cache_path("circuits", key, layer.node, subgraph.sources), columns
        )
        self._keys = [
            _hash_patches(i, patches, inputs.images.cache_keys) for i in range(layer.filter_count)
        ]
        cached_rows = dict(self._store.find_rows(set(self._keys)))
        self._rows = np.array([cached_rows.get(key, -1) for key in self._keys])

        self.requests: dict[int, list[tuple[int, int]]] = defaultdict(list)  # (filter, patch)
        for index, patch in np.argwhere((patches.image >= 0) & (self._rows < 0)[:, None]).tolist():
            self.requests[int(patches.image[index, patch])].append((index, patch))
        self._sums = np.zeros((layer.filter_count, sum(widths)), np.float32)
        crop_size = sum(map(np.prod, subgraph.shapes))
        self._batch_size = int(np.clip(MAX_BUFFERED_VALUES // crop_size, 1, 512))
        self._crops: list[list[np.ndarray]] = []
        self._targets: list[tuple[int, int]] = []

    def add(self, image: int, feature_maps: list[np.ndarray]) -> None:
        for target in self.requests.get(image, ()):
            origin = self._origins[target]
            self._crops.append(
                [self.subgraph.crop_source(i, x, origin).copy() for i, x in enumerate(feature_maps)]
            )
            self._targets.append(target)
            if len(self._targets) == self._batch_size:
                self._flush()

    def _flush(self) -> None:
        if not self._targets:
            return
        filters, patches = np.array(self._targets).T
        positions = self._patches.cell[filters, patches] - self._origins[filters, patches]
        targets = np.column_stack([positions, filters]).astype(np.int32)
        crops = map(np.stack, zip(*self._crops, strict=True))
        np.add.at(self._sums, filters, self._get_function(self.subgraph)(targets, *crops))
        self._crops, self._targets = [], []

    def build_circuit(self) -> Circuit:
        """Each filter's strongest inputs of either sign. The image's own channels are excluded."""
        self._flush()
        filters, sources = np.flatnonzero(self._rows < 0), np.flatnonzero(self._nodes)
        if len(filters):
            counts = np.maximum(self._patches.counts[filters, None], 1)
            means = self._sums[filters][:, sources] / counts
            if len(sources) > 2 * EDGES_PER_SIGN:
                top, bottom = (TopK.from_scores(x, EDGES_PER_SIGN).index for x in (means, -means))
                order = np.hstack([top, bottom[:, ::-1]])
            else:
                order = TopK.from_scores(means, len(sources)).index
            self._rows[filters] = self._store.append(
                [self._keys[index] for index in filters],
                source=sources[order],
                contribution=np.take_along_axis(means, order, 1),
            )
        edges, values = (self._store.read_column(x, self._rows) for x in ("source", "contribution"))
        return Circuit(self._ranks, self._nodes[edges], self._channels[edges], values)


def _select_ranks(top: Patches, hash_order: np.ndarray, count: int) -> np.ndarray:
    """[filter, count]: the top patches whose images come first in `hash_order`, then -1.

    All filters prefer the same images, so few have to run, and an edit to the set changes little.
    """
    priorities = np.append(np.argsort(hash_order), len(hash_order))[top.image]
    ranks = np.argsort(priorities, axis=1, kind="stable")[:, :count]
    pool_size = max(POOL_FRACTION * len(hash_order), MIN_POOL_SIZE)
    is_traced = np.take_along_axis(priorities, ranks, 1) < pool_size
    is_traced[:, 0] = True
    return np.where(is_traced & (np.take_along_axis(top.image, ranks, 1) >= 0), ranks, -1)


def _hash_patches(index: int, patches: Patches, image_keys: Sequence[bytes]) -> bytes:
    pairs = zip(patches.image[index].tolist(), patches.cell[index].tolist(), strict=True)
    contents = [(image_keys[image], position) for image, position in pairs if image >= 0]
    return hashlib.sha256(repr([index, *contents]).encode()).digest()[:16]
