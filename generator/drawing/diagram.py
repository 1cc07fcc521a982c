"""Layouts of the architecture diagram and the receptive-field figure."""

from dataclasses import dataclass

import numpy as np

from ..analysis.heatmaps.stages import sample_evenly
from ..structure.graph import Graph
from ..structure.layers import Layer
from ..structure.receptive_field import ReceptiveField

MAX_PANEL_COUNT = 8


@dataclass
class DiagramRow:
    name: str
    kind: str
    shape: list[int]
    field: ReceptiveField | None
    node_index: int
    sources: list[int]  # indices of the rows that feed this one


def build_diagram_rows(graph: Graph, layers: list[Layer]) -> list[DiagramRow]:
    """One row each for the input and the convolutional, pooling and dense layers."""
    layers_by_node = {layer.node: layer for layer in layers}
    rows: list[DiagramRow] = []
    source_rows: dict[int, list[int]] = {}
    for index in graph.live_nodes:
        node = graph.nodes[index]
        sources = sorted({row for source in node.inputs for row in source_rows[source]})
        is_pooling = node.role == "pool" or (
            node.kind.startswith("Global") and index > layers[-1].node
        )
        if index in layers_by_node:
            start = graph.nodes[layers_by_node[index].start_node]
            rows.append(
                DiagramRow(
                    start.name,
                    start.kind,
                    node.shape,
                    graph.receptive_fields[index],
                    index,
                    sources,
                )
            )
        elif (
            index in (0, graph.logits_node)
            or is_pooling
            or (node.kind == "Dense" and len(node.shape) == 1)
        ):
            rows.append(
                DiagramRow(
                    node.name,
                    node.kind,
                    node.shape,
                    graph.receptive_fields.get(index) if index else None,
                    index,
                    sources,
                )
            )
        else:
            source_rows[index] = sources
            continue
        source_rows[index] = [len(rows) - 1]
    return rows


def trace_receptive_field(graph: Graph, layer: Layer) -> list[tuple[str, int]] | None:
    """(node name, receptive-field height at its input) back to the image; None unless a chain."""
    sizes, size, index = [], 1, layer.node
    while index:
        node = graph.nodes[index]
        if len(node.inputs) != 1 or not node.window or node.window[1][0] % 1:
            return None
        if node.role in ("conv", "pool") or node.window[0][0] > 1 or node.window[1][0] > 1:
            size = int((size - 1) * node.window[1][0] + node.window[0][0])
            sizes.append((node.name, size))
        index = node.inputs[0]
    return sizes


@dataclass
class ReceptiveFieldPanel:
    """A layer's feature-map grid, or the input's pixel grid."""

    name: str
    grid: tuple[int, ...]
    windows: list[ReceptiveField]  # on this grid, of one unit of this panel and of each before it


def build_receptive_field_panels(graph: Graph, layers: list[Layer]) -> list[ReceptiveFieldPanel]:
    """From the deepest layer whose receptive field fits the input, back through its dominators."""
    height, width, _ = graph.nodes[0].shape
    fitting = [layer for layer in layers if (layer.receptive_field.size <= (height, width)).all()]
    path: list[Layer] = []
    for layer in reversed(fitting):
        if not path or 0 not in graph.find_ancestors([path[-1].node], [layer.node]):
            path.append(layer)
    grids = [
        (layer.name, layer.grid, layer.receptive_field)
        for layer in sample_evenly(path, MAX_PANEL_COUNT - 1)
    ]
    grids += [("The image", (height, width), ReceptiveField.create())] if path else []
    return [
        ReceptiveFieldPanel(
            name, grid, [_compute_relative_field(later, field) for *_, later in grids[: index + 1]]
        )
        for index, (name, grid, field) in enumerate(grids)
    ]


def _compute_relative_field(later: ReceptiveField, earlier: ReceptiveField) -> ReceptiveField:
    """The receptive field `later` on the grid of `earlier`. Fractional sizes round up."""
    return ReceptiveField(
        np.ceil((later.size - earlier.size) / earlier.stride + 1),
        later.stride / earlier.stride,
        (later.offset - earlier.offset) / earlier.stride,
    )
