"""Explains one image: its scores, its heat maps, and the filters that contribute most."""

from dataclasses import dataclass

import numpy as np

from ..scanning.spec import CONTRIBUTOR_COUNT
from ..statistics import TopK
from .attribution import AttributionContext
from .cams import compute_contributions
from .methods import METHODS
from .resampling import resample_to_finest_grid

TOP_FILTERS_PER_BLOCK = 3
MAX_BLOCKS_PER_SIDE = 16


@dataclass(frozen=True)
class Contributor:
    filter: int
    fraction: float  # of the sum of all positive contributions
    map: np.ndarray


@dataclass(frozen=True)
class LayerMaps:
    maps: dict[str, np.ndarray]  # by method: [target, row, column]
    contributors: list[list[Contributor]]  # for each target
    top_feature_maps: np.ndarray  # the feature maps with the highest means
    top_filters: TopK  # [block row, block column]: filters, by max activation


@dataclass(frozen=True)
class Explanation:
    """`targets` are the top classes and then the label, or else the output values."""

    targets: np.ndarray
    scores: np.ndarray
    layers: list[LayerMaps]

    @property
    def main(self) -> LayerMaps:
        return self.layers[0]


def explain_image(contexts: list[AttributionContext]) -> Explanation:
    """`contexts` has one entry per heat-map layer."""
    main = contexts[0]
    scores = main.network.task.compute_scores(main.logits)[main.targets]
    return Explanation(main.targets, scores, list(map(_compute_layer_maps, contexts)))


def _compute_layer_maps(context: AttributionContext) -> LayerMaps:
    methods = {n: m for n, m in METHODS.items() if not m.is_extra and m.supports(context.network)}
    contributions = np.hstack(
        [compute_contributions(np, b.activation, b.gradient) for b in context.branches]
    )
    by_branch = [np.moveaxis(branch.activation, -1, 0) for branch in context.branches]
    maps = np.concatenate(resample_to_finest_grid(by_branch, context.layer, context.pixels.shape))

    def select_contributors(row: np.ndarray) -> list[Contributor]:
        top = TopK.from_scores(row, CONTRIBUTOR_COUNT).index.tolist()
        total = np.maximum(row, 0).sum()
        return [Contributor(f, float(row[f] / total), maps[f].copy()) for f in top if row[f] > 0]

    return LayerMaps(
        {name: method.attribute(context) for name, method in methods.items()},
        list(map(select_contributors, contributions)),
        maps[TopK.from_scores(maps.mean((1, 2)), CONTRIBUTOR_COUNT).index],
        TopK.from_scores(_max_pool(np.moveaxis(maps, 0, -1)), TOP_FILTERS_PER_BLOCK),
    )


def _max_pool(activation: np.ndarray) -> np.ndarray:
    for axis in (0, 1):
        size = activation.shape[axis]
        starts = np.linspace(0, size, min(size, MAX_BLOCKS_PER_SIDE), endpoint=False).astype(int)
        activation = np.maximum.reduceat(activation, starts, axis)
    return activation
