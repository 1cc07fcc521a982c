"""Data for a layer's filter grid and the per-filter view."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...analysis.filters.patches import Patches
from ..section import CircuitEdge, LayerPage, Section
from .script import Json, round_values

FILTERS_PER_SHARD = 16

type FilterKey = tuple[LayerPage | None, int]


def _serialize_edge(edge: CircuitEdge) -> Json:
    return {
        "layer": edge.layer.position,
        "filter": edge.filter,
        "value": float(f"{edge.value:.7g}"),
    }


def iter_filter_data(section: Section) -> Iterator[tuple[str, object]]:
    """Yields (name, data) for each layer and each shard of `FILTERS_PER_SHARD` filters."""
    inputs: dict[FilterKey, list[CircuitEdge]] = {
        (layer, index): section.get_input_edges(layer, index)
        for layer in section.layers + section.concepts
        for index in range(layer.statistics.layer.filter_count)
    }
    outputs: dict[FilterKey, list[CircuitEdge]] = defaultdict(list)
    for (consumer, index), edges in inputs.items():
        for edge in edges:
            if consumer and edge.value > 0:
                outputs[edge.layer, edge.filter].append(CircuitEdge(consumer, index, edge.value))
    photo_indices: dict[FilterKey, list[int]] = defaultdict(list)
    for position, photo in enumerate(section.study.photos):
        for index in {
            contributor.filter for row in photo.explanation.main.contributors for contributor in row
        }:
            photo_indices[section.locate_heatmap_filter(index)].append(position)

    for layer in section.layers + section.concepts:
        statistics, maximized = layer.statistics, section.study.extras.filters.get(layer.name)
        maximized = maximized if layer.noun == "filter" else None
        yield layer.page, _serialize_cards(layer)
        top = _serialize_patches(section, layer, statistics.shown)
        sources = [{key: row[key] for key in ("group", "image") if key in row} for row in top]
        yield f"{layer.page}-sources", sources
        maximized_values = (
            dict(zip(maximized.filters, maximized.values.tolist(), strict=True))
            if maximized
            else {}
        )
        indices = range(statistics.layer.filter_count)
        columns = {
            "top": top,
            "weaker": _serialize_patches(section, layer, statistics.quantile_patches)
            if statistics.quantile_patches
            else [None] * len(indices),
            "histogram": [
                {"start": histogram.start, "width": histogram.width, "counts": histogram.counts}
                for histogram in statistics.histograms
            ],
            "imageRate": round_values(statistics.image_rate),
            "firingRate": round_values(statistics.firing_rate),
            "silent": statistics.is_silent.tolist(),
            "border": statistics.is_border.tolist(),
            "profileGroups": statistics.class_profile.index.tolist(),
            "profileMeans": round_values(statistics.class_profile.value),
            "similar": statistics.similar_filters.index.tolist(),
            "correlations": statistics.similar_filters.value.astype(float).round(2).tolist(),
            "synthesised": list(map(maximized_values.get, indices)),
            "inputs": [list(map(_serialize_edge, inputs[layer, index])) for index in indices],
            "feeds": [
                [_serialize_edge(e) for e in sorted(outputs[layer, index], key=lambda e: -e.value)]
                for index in indices
            ],
            "photos": [photo_indices[layer, index] for index in indices],
        }
        for position, start in enumerate(indices[::FILTERS_PER_SHARD]):
            span = slice(start, start + FILTERS_PER_SHARD)
            yield (
                f"{layer.page}-{position}",
                {name: column[span] for name, column in columns.items()},
            )


def _serialize_cards(layer: LayerPage) -> Json:
    statistics = layer.statistics
    return {
        "clarity": layer.coherence.tolist(),
        "strength": round_values(statistics.max_activations),
        "purity": round_values(statistics.purity),
        "rate": round_values(statistics.firing_rate),
        "group": statistics.top_classes.index[:, 0].tolist(),
        "patches": statistics.top.counts.tolist(),
        "silent": statistics.is_silent.tolist(),
        "border": statistics.is_border.tolist(),
    }


def _serialize_patches(section: Section, layer: LayerPage, patches: Patches) -> list[Json]:
    is_valid, tiling = patches.image >= 0, layer.tiling
    columns = {
        "value": np.ma.array(round_values(patches.value), mask=~is_valid),
        "group": np.where(is_valid, section.study.images.groups[patches.image], -1),
    }
    if section.study.details:
        columns |= {
            "image": patches.image,
            "picture": section.thumbnail_indices[patches.image],
            "corner": tiling.field.get_patch_corner(patches.cell, tiling.input_shape),
        }
        if (tiling.patch_size < tiling.field.size).any():
            centers = tiling.field.get_center(patches.cell).astype(int)
            columns |= {"centre": centers, "surround": patches.activation_mask}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
