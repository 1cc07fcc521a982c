"""Attributes one activation to the channels of earlier layers, running only its receptive field."""

from collections.abc import Callable

import numpy as np

from ...backend import ArrayOps, Backend, Tensor
from ...settings import Precision
from ...structure.crop_windows import CropWindow, compute_crop_windows
from ...structure.cropped_subgraph import CroppedSubgraph
from ...structure.graph import Graph
from ..heatmaps.cams import compute_contributions


def compile_contributions(
    backend: Backend, graph: Graph, subgraph: CroppedSubgraph, precision: Precision
) -> Callable[..., np.ndarray]:
    """([n, (row, column, filter)], *crops of the sources) -> [n, source channel]."""
    xp, windows = backend.xp, compute_crop_windows(graph, subgraph)

    def compute(targets: Tensor, *crops: Tensor) -> Tensor:
        positions = targets[:, :2]

        def compute_activation(*crops: Tensor) -> Tensor:
            values: dict[int, tuple[Tensor, CropWindow | None]] = {
                node: (crop, None) for node, crop in zip(subgraph.sources, crops, strict=True)
            }
            for node, (input_window, window) in windows.items():
                inputs = {
                    source: _recrop(xp, *values[source], input_window, positions)
                    for source in graph.nodes[node].inputs
                }
                is_last = node == subgraph.layer.node
                output = backend.run_subgraph(inputs, node, pre_activation=is_last)
                values[node] = output, window
            _, height, width, channels = output.shape
            local = positions - _get_origins(xp, window, positions)
            indices = (local[:, 0] * width + local[:, 1]) * channels + targets[:, 2]
            return xp.batch_gather(xp.reshape(output, (-1, height * width * channels)), indices)

        pairs = zip(crops, backend.compute_gradients(compute_activation, crops), strict=True)
        return xp.concat([compute_contributions(xp, *pair) for pair in pairs], 1)

    return backend.compile(compute, precision)


def _get_origins(xp: ArrayOps, window: CropWindow | None, positions: Tensor) -> Tensor:
    if not window:
        return xp.zeros_like(positions)
    origins = positions * xp.asarray(window.stride) + xp.asarray(window.offset)
    return xp.clip(origins, 0, xp.asarray(window.max_origin))


def _recrop(
    xp: ArrayOps, values: Tensor, old: CropWindow | None, new: CropWindow | None, positions: Tensor
) -> Tensor:
    """From window `old` to `new`. Outside `old`, no value affects the target, so any will do."""
    if not new or old == new or not (any(new.max_origin) or (old and any(old.max_origin))):
        return values
    _, height, width, channels = values.shape
    shift = _get_origins(xp, new, positions) - _get_origins(xp, old, positions)
    rows = xp.clip(shift[:, :1] + xp.asarray(range(new.size[0])), 0, height - 1)
    columns = xp.clip(shift[:, 1:] + xp.asarray(range(new.size[1])), 0, width - 1)
    flat = xp.reshape(values, (-1, height * width, channels))
    return xp.batch_gather(flat, rows[..., None] * width + columns[:, None])
