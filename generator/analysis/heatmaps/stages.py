"""Sample feature maps of one image, at a few depths of the network."""

from dataclasses import dataclass

import numpy as np

from ...structure.layers import Layer
from ...structure.model import ModelInfo
from ..network import Network
from ..statistics import standardize_columns

MAX_STAGES = 7
MAPS_PER_STAGE = 5


@dataclass(frozen=True)
class Stage:
    layer: Layer
    filters: list[int]
    maps: np.ndarray  # [filter, row, column]


def select_stage_layers(model: ModelInfo, last: Layer) -> list[Layer]:
    """Among the ancestors of `last`: the first layer, and the deepest at each resolution."""
    ancestors = model.graph.find_ancestors([last.node])[:-1] if model.graph else range(last.node)
    path = [*(layer for layer in model.layers if layer.node in ancestors), last]
    deepest = {layer.grid: layer for layer in path}.values()
    return sample_evenly(
        [layer for layer in path if layer is path[0] or layer in deepest], MAX_STAGES
    )


def compute_stages(network: Network, layers: list[Layer], pixels: np.ndarray) -> list[Stage]:
    outputs = network.compile_feature_maps([layer.node for layer in layers])(pixels[None])
    feature_maps = (np.moveaxis(output[0], -1, 0) for output in outputs)
    return [
        Stage(layer, filters := _select_diverse_filters(maps), maps[filters])
        for layer, maps in zip(layers, feature_maps, strict=True)
    ]


def _select_diverse_filters(maps: np.ndarray) -> list[int]:
    """Greedily, by contrast, discounted by correlation with the earlier selections."""
    margin = min(maps.shape[1:]) // 8  # where contrast comes from the padding
    flat = maps[:, margin : -margin or None, margin : -margin or None].reshape(len(maps), -1)
    contrast, normalized = flat.std(1), standardize_columns(flat.T)
    selected, similarity = list[int](), np.zeros(len(maps))
    for _ in range(min(MAPS_PER_STAGE, len(maps))):
        scores = contrast * (1 - similarity)
        scores[selected] = -np.inf
        selected.append(int(np.argmax(scores)))
        similarity = np.maximum(similarity, np.abs(normalized[:, selected[-1]] @ normalized))
    return selected


def sample_evenly[Item](items: list[Item], max_count: int) -> list[Item]:
    """Up to `max_count` evenly spaced items, with the first and the last."""
    indices = np.linspace(0, len(items) - 1, min(max_count, len(items)))
    return [items[index] for index in indices.round().astype(int)]
