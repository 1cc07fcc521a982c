"""Subgraphs that run on a small crop and give exactly the activations of the full image."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from .graph import Graph
from .layers import Layer
from .receptive_field import ReceptiveField


@dataclass(frozen=True, eq=False)
class CroppedSubgraph:
    """The nodes from `sources` to `layer`, cropped so that the layer's output has size `grid`.

    Every source is trimmed by the same whole number of the layer's strides, which preserves its
    size modulo the stride and therefore the padding.
    """

    layer: Layer
    sources: list[int]
    grid: np.ndarray
    margin: np.ndarray
    stride_ratios: list[np.ndarray]  # the layer's stride divided by each source's
    shapes: list[tuple[int, ...]]
    cost: float

    def get_origin(self, position: np.ndarray) -> np.ndarray:
        """Return the top left of the crop for `position`, in the layer's coordinates."""
        return np.clip(position - self.margin, 0, np.subtract(self.layer.grid, self.grid))

    def crop_source(
        self, source_index: int, feature_map: np.ndarray, origin: np.ndarray
    ) -> np.ndarray:
        top, left = origin * self.stride_ratios[source_index]
        height, width, _ = self.shapes[source_index]
        return feature_map[top : top + height, left : left + width]


def is_crop_equivariant(graph: Graph, index: int) -> bool:
    """Whether a stride-aligned crop of a node's inputs gives the same crop of its output."""
    node = graph.nodes[index]
    if not node.is_croppable or not all(i in graph.receptive_fields for i in (index, *node.inputs)):
        return False
    return len({tuple(graph.receptive_fields[source].stride) for source in node.inputs}) == 1


def _compute_margins(graph: Graph, layer: Layer, nodes: list[int], stops: set[int]) -> np.ndarray:
    """Count the layer's leading and trailing positions that read out of bounds at any node."""
    regions, margins = {layer.node: [ReceptiveField.create()]}, np.zeros((2, 2))
    for index in reversed(nodes):
        node, region = graph.nodes[index], ReceptiveField.union(regions[index])
        end = region.offset + (np.array(layer.grid) - 1) * region.stride + region.size
        margins = np.maximum(
            margins, np.ceil([-region.offset, end - node.shape[:2]] / region.stride)
        )
        if index not in stops and node.window:
            for source in node.inputs:
                regions.setdefault(source, []).append(
                    ReceptiveField.create(*node.window).compose(region)
                )
    return margins


def build_cropped_subgraph(
    graph: Graph,
    layer: Layer,
    stops: Collection[int],
    max_size: int | None = None,
    can_crop: bool = True,
) -> CroppedSubgraph:
    """Build the subgraph from the nearest `stops` to `layer`.

    `max_size` caps the crop's side in input pixels, at the cost of exactness.
    """
    stops = {0, *stops} - {layer.node}
    nodes = graph.find_ancestors([layer.node], stops)
    sources = [index for index in nodes if index in stops]
    field, full_grid = layer.receptive_field, np.array(layer.grid)
    inner_nodes = [index for index in nodes if index not in stops]
    croppable = can_crop and all(is_crop_equivariant(graph, index) for index in inner_nodes)
    before, after = _compute_margins(graph, layer, nodes, stops) if croppable else np.zeros((2, 2))
    grid = np.minimum(before + after + 1, full_grid) if croppable else full_grid
    if max_size and croppable:
        grid = np.minimum(grid, np.maximum(max_size // field.stride, 1))
    grid = grid.astype(int)

    stride_ratios = [
        (field.stride / graph.receptive_fields[source].stride).round().astype(int)
        for source in sources
    ]
    shapes = [
        (
            *(graph.nodes[source].shape[:2] - (full_grid - grid) * ratio).tolist(),
            graph.nodes[source].shape[2],
        )
        for source, ratio in zip(sources, stride_ratios, strict=True)
    ]
    area_fraction = math.prod(shapes[0]) / math.prod(graph.nodes[sources[0]].shape)
    cost = area_fraction * sum(graph.nodes[index].cost for index in inner_nodes)
    return CroppedSubgraph(layer, sources, grid, before.astype(int), stride_ratios, shapes, cost)
