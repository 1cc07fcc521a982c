"""What the scan stores for each image."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...settings import Precision
from ...structure.layers import HeatmapLayer, Layer
from ..filters.patches import ACTIVATION_MASK_SIZE, compute_mask_stride
from .image_statistics import HASH_LENGTH, IMAGE_STATISTICS

MAX_TOP_K = 10
CONTRIBUTOR_COUNT = 4
MAX_HEATMAP_SIDE = 32
MAX_EARLY_LAYERS = 4
MAX_CONCEPT_LAYERS, MIN_CONCEPT_FILTERS = 3, 32
REGIONS = 3  # along each side of a concept layer


class ScanRecord[T](NamedTuple):
    """The scan's columns: T is a dtype in the schema, an array in a batch, a `Column` in a table.

    A "filter" axis runs through all scanned layers, and a position is a row-major index in a map.
    """

    size: T  # the file's height and width
    is_rotated: T  # by its EXIF tag
    has_more_pages: T
    is_close_call: T  # scanned in bfloat16 with a small margin, so due for a rescan
    label: T  # for which `heatmaps[1]` was computed
    targets: T  # the top-k
    scores: T
    heatmaps: T  # [prediction or label, row, column]
    contributors: T  # the heat-map layer's filters that contribute most to the prediction
    contributions: T  # their fractions of all positive contributions
    features: T  # the heat-map layer, average-pooled
    early_features: T  # the last early layer, average-pooled
    image_statistics: T
    perceptual_hash: T
    max_activations: T  # [filter]
    argmax_positions: T  # [filter], from 1; 0 if not computed, for a value outside the top-k
    neighborhoods: T  # [filter]: a bit for each neighbour of the argmax with half its value
    region_positions: T  # [region, concept layer]: of the activation vector with the largest norm
    region_scales: T  # [region, concept layer]
    region_vectors: T  # [region, filter of a concept layer]: that vector, divided by its scale


@dataclass(frozen=True)
class ScanSpec:
    input_shape: tuple[int, ...]
    target_count: int
    layers: list[Layer]
    heatmap: HeatmapLayer
    method: str  # a key of `CAMS`
    precision: Precision

    @cached_property
    def thresholds(self) -> np.ndarray:
        """[filter]: the value that a max activation must exceed to enter a top-k."""
        by_layer = [0 if layer.is_rectified else -np.inf for layer in self.layers]
        return np.repeat(by_layer, [layer.filter_count for layer in self.layers]).astype(np.float32)

    @property
    def early_layers(self) -> list[Layer]:
        """The first layers, whose receptive fields are too small to recognise objects."""
        is_local = [
            max(x.receptive_field.size) <= min(self.input_shape[:2]) / 3 for x in self.layers
        ]
        return self.layers[: max(1, min([*is_local, False].index(False), MAX_EARLY_LAYERS))]

    @cached_property
    def concept_layers(self) -> list[Layer]:
        deep = self.layers[len(self.layers) // 2 :]
        deep = [x for x in deep if x.filter_count >= MIN_CONCEPT_FILTERS and min(x.grid) >= REGIONS]
        indices = np.linspace(0, len(deep) - 1, min(len(deep), MAX_CONCEPT_LAYERS))
        return [deep[index] for index in indices.astype(int)]

    @property
    def heatmap_grid(self) -> tuple[int, ...]:
        return tuple(min(side, MAX_HEATMAP_SIDE) for side in self.heatmap.grid)

    @property
    def top_k(self) -> int:
        return max(1, min(MAX_TOP_K, self.target_count))

    def get_neighbor_offsets(self, layer: Layer) -> np.ndarray:
        """From the argmax, along either axis; empty if a patch shows the whole receptive field."""
        step = compute_mask_stride(layer, self.input_shape)
        return step * (np.arange(ACTIVATION_MASK_SIZE if step else 0) - ACTIVATION_MASK_SIZE // 2)

    @property
    def schema(self) -> ScanRecord[np.dtype]:
        def create_dtype(scalar: type | np.dtype, *shape: int) -> np.dtype:
            return np.dtype((scalar, shape))

        filter_count, concept_layers = len(self.thresholds), self.concept_layers
        contributor_count = min(CONTRIBUTOR_COUNT, self.heatmap.filter_count)
        position_type = np.min_scalar_type(max(math.prod(layer.grid) for layer in self.layers))
        return ScanRecord(
            size=create_dtype(np.int32, 2),
            is_rotated=create_dtype(bool),
            has_more_pages=create_dtype(bool),
            is_close_call=create_dtype(bool),
            label=create_dtype(np.int32),
            targets=create_dtype(np.int32, self.top_k),
            scores=create_dtype(np.float64, self.top_k),
            heatmaps=create_dtype(np.float32, 2, *self.heatmap_grid),
            contributors=create_dtype(np.int32, contributor_count),
            contributions=create_dtype(np.float32, contributor_count),
            features=create_dtype(np.float32, self.heatmap.filter_count),
            early_features=create_dtype(np.float32, self.early_layers[-1].filter_count),
            image_statistics=create_dtype(np.float32, len(IMAGE_STATISTICS)),
            perceptual_hash=create_dtype(np.float32, HASH_LENGTH),
            max_activations=create_dtype(np.float32, filter_count),
            argmax_positions=create_dtype(position_type, filter_count),
            neighborhoods=create_dtype(np.uint32, filter_count),
            region_positions=create_dtype(np.int32, REGIONS**2, len(concept_layers)),
            region_scales=create_dtype(np.float32, REGIONS**2, len(concept_layers)),
            region_vectors=create_dtype(
                np.int8, REGIONS**2, sum(layer.filter_count for layer in concept_layers)
            ),
        )


def get_filter_slices(layers: list[Layer]) -> list[slice]:
    """Each layer's part of a filter axis that runs through all `layers`."""
    ends = np.cumsum([layer.filter_count for layer in layers]).tolist()
    return [slice(end - layer.filter_count, end) for layer, end in zip(layers, ends, strict=True)]
