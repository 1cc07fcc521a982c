"""The region of each node's feature map that one position of a later layer depends on."""

from dataclasses import dataclass

import numpy as np

from .cropped_subgraph import CroppedSubgraph, is_crop_equivariant
from .graph import Graph
from .receptive_field import ReceptiveField


@dataclass(frozen=True)
class CropWindow:
    """For a position, the crop starts at `clip(offset + position * stride, 0, max_origin)`."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: tuple[int, ...]
    max_origin: tuple[int, ...]

    @classmethod
    def from_arrays(cls, *arrays: np.ndarray) -> CropWindow:
        return cls(*(tuple(array.astype(int).tolist()) for array in arrays))


def compute_crop_windows(
    graph: Graph, subgraph: CroppedSubgraph
) -> dict[int, tuple[CropWindow | None, CropWindow | None]]:
    """Map each non-source node to its (input, output) crop windows; None means uncropped."""
    layer, crops = subgraph.layer, dict[int, tuple[CropWindow | None, CropWindow | None]]()
    required_regions: dict[int, list[ReceptiveField | None]] = {
        layer.node: [ReceptiveField.create()]
    }

    def get_cropped_size(index: int) -> np.ndarray:
        trimmed = (
            (layer.grid - subgraph.grid)
            * layer.receptive_field.stride
            / graph.receptive_fields[index].stride
        )
        return graph.nodes[index].shape[:2] - trimmed.round()

    for index in reversed(graph.find_ancestors([layer.node], subgraph.sources)):
        if index in subgraph.sources:
            continue
        node, regions = graph.nodes[index], [region for region in required_regions[index] if region]
        window = ReceptiveField.create(*node.window) if node.window else None
        is_local = all(required_regions[index]) and is_crop_equivariant(graph, index)
        input_region: ReceptiveField | None = None
        crops[index] = (None, None)
        if window and is_local and not np.any(window.stride % 1):
            region, stride = ReceptiveField.union(regions), window.stride
            in_size, out_size = get_cropped_size(node.inputs[0]), get_cropped_size(index)
            # A crop's border positions read padding, so they must lie outside the required region.
            overhang = (out_size - 1) * stride + window.offset + window.size - in_size
            before, after = np.ceil(np.maximum([-window.offset, overhang], 0) / stride)
            max_origin = np.maximum(out_size - region.size - before - after, 0)
            offset = region.offset - before
            crops[index] = (
                CropWindow.from_arrays(
                    in_size - max_origin * stride,
                    region.stride * stride,
                    offset * stride,
                    max_origin * stride,
                ),
                CropWindow.from_arrays(out_size - max_origin, region.stride, offset, max_origin),
            )
            input_region = window.compose(region)
        for source in node.inputs:
            required_regions.setdefault(source, []).append(input_region)
    return dict(reversed(crops.items()))
