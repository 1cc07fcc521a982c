"""Selects the layers that a study scans, and the target layers of its heat maps."""

import math
from dataclasses import dataclass

import numpy as np

from ..errors import AtlasError, suggest_closest
from .layers import HeatmapLayer, Layer, create_layer
from .model import ModelInfo

MAX_CONVOLUTIONS_TO_SCAN_ALL = 16
DEFAULT_LAYER_COUNT = 8  # scanned in a deeper model
MAX_HEATMAP_LAYERS = 4
MAX_HEATMAP_SIDE = 64


@dataclass(frozen=True)
class LayerSelection:
    scanned: list[Layer]
    heatmaps: list[HeatmapLayer]  # the main one, then the deepest at each other resolution

    @property
    def heatmap(self) -> HeatmapLayer:
        return self.heatmaps[0]


def select_layers(
    model: ModelInfo, target_count: int, names: list[str] | None = None, heatmap: str | None = None
) -> LayerSelection:
    """`names` and `heatmap` are the settings `layers` and `heatmap_layer`."""
    main = select_heatmap_layer(model, target_count, heatmap)
    is_shallow = sum(layer.is_conv for layer in model.layers) <= MAX_CONVOLUTIONS_TO_SCAN_ALL
    if names == ["all"] or (not names and is_shallow):
        selected = model.layers
    else:
        selected = [get_layer(model, name) for name in names or ()] or _space_evenly(model)
    by_node = {layer.node: layer for layer in [*selected, *main.branches]}
    scanned = [by_node[node] for node in sorted(by_node)]
    by_grid = {
        layer.grid: layer
        for layer in scanned
        if layer.grid != main.grid and max(layer.grid) <= MAX_HEATMAP_SIDE
    }
    deepest = sorted(by_grid.values(), key=lambda layer: -layer.node)
    heatmaps = [main, *(HeatmapLayer((layer,)) for layer in deepest)]
    return LayerSelection(scanned, heatmaps[:MAX_HEATMAP_LAYERS])


def select_heatmap_layer(model: ModelInfo, target_count: int, name: str | None) -> HeatmapLayer:
    """By default, every layer that the head reads with no other layer in between."""
    graph, layers = model.graph, model.layers
    if name or not graph:
        return HeatmapLayer((get_layer(model, name) if name else layers[-1],))
    head = graph.find_ancestors([graph.logits_node], [layers[-1].node])
    # As in SqueezeNet, whose last convolution is the classifier.
    is_classifier = layers[-1].is_conv and layers[-1].filter_count == target_count
    if is_classifier and layers[1:] and not any(graph.nodes[i].parameter_count for i in head[1:]):
        layers = layers[:-1]
    head = graph.find_ancestors([graph.logits_node], [layer.node for layer in layers])
    branches = [layer for layer in layers if layer.node in head]
    return HeatmapLayer(tuple(sorted(branches, key=lambda layer: -math.prod(layer.grid))))


def get_layer(model: ModelInfo, name: str) -> Layer:
    """Any spatial node, by its full name or by its unique name inside a nested model."""
    graph = model.graph
    spatial = (
        {
            graph.nodes[index].name: index
            for index in graph.live_nodes[1:]
            if index in graph.receptive_fields and len(graph.nodes[index].shape) == 3
        }
        if graph
        else {layer.name: layer.node for layer in model.layers}
    )
    matches = [name] if name in spatial else [full for full in spatial if full.endswith(f"/{name}")]
    # The name of a PyTorch container selects its last child.
    matches = matches or [full for full in spatial if full.startswith(f"{name}.")][-1:]
    if len(matches) > 1:
        raise AtlasError(f"Several layers are called '{name}': {', '.join(matches)}.")
    if not matches:
        exists = graph and any(node.name == name for node in graph.nodes)
        problem = "has no spatial output on the way to the output" if exists else "does not exist"
        raise AtlasError(
            f"The layer '{name}' {problem}.{suggest_closest(name, spatial)} "
            "'convatlas layers' lists them."
        )
    index = spatial[matches[0]]
    for layer in model.layers:
        nodes = graph.find_ancestors([layer.node], [layer.start_node]) if graph else [layer.node]
        if layer.start_node <= index and index in nodes:
            return layer
    assert graph
    return create_layer(graph, index, index)


def _space_evenly(model: ModelInfo) -> list[Layer]:
    """Prefers the layers that no skip connection bypasses, if there are enough."""
    graph, (*earlier, last) = model.graph, model.layers
    cuts = [x for x in earlier if graph and 0 not in graph.find_ancestors([last.node], [x.node])]
    candidates = [*cuts, last] if len(cuts) + 1 >= DEFAULT_LAYER_COUNT - 2 else model.layers
    indices = np.linspace(0, len(candidates) - 1, DEFAULT_LAYER_COUNT).round().astype(int)
    return [candidates[index] for index in np.unique(indices)]
