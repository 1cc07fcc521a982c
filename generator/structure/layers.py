"""Feature maps with filters to show, and how they are found in a graph."""

import math
from dataclasses import dataclass

from ..errors import AtlasError
from .graph import CROSS_CHANNEL_NORMS, Graph
from .receptive_field import ReceptiveField

RECTIFIERS = ("relu", "relu6")


@dataclass(frozen=True, eq=False)
class Layer:
    """A named feature map of shape [*grid, filter_count], with its receptive field.

    It is a convolution or a merge, read after the channelwise nodes that directly follow it.
    """

    name: str
    output_name: str  # the name of the node that is read
    start_node: int  # the index of the convolution or merge
    node: int  # the index of the node that is read
    is_conv: bool
    filter_count: int
    grid: tuple[int, int]
    receptive_field: ReceptiveField
    is_rectified: bool


@dataclass(frozen=True, eq=False)
class HeatmapLayer:
    """A CAM's target layer: the last layer of each branch, the highest resolution first.

    Filter indices run through the branches in that order.
    """

    branches: tuple[Layer, ...]

    @property
    def output_name(self) -> str:
        return " + ".join(branch.output_name for branch in self.branches)

    @property
    def grid(self) -> tuple[int, int]:
        return self.branches[0].grid

    @property
    def receptive_field(self) -> ReceptiveField:
        return self.branches[0].receptive_field

    @property
    def filter_count(self) -> int:
        return sum(branch.filter_count for branch in self.branches)

    @property
    def nodes(self) -> list[int]:
        return [branch.node for branch in self.branches]

    def locate_filter(self, index: int) -> tuple[Layer, int]:
        """The branch that holds filter `index`, and the filter's index in that branch."""
        for branch in self.branches:
            if index < branch.filter_count:
                break
            index -= branch.filter_count
        return branch, index


def find_layers(graph: Graph) -> list[Layer]:
    layers: list[Layer] = []
    absorbed: set[int] = set()
    spatial = [index for index in graph.live_nodes if graph.nodes[index].is_spatial]
    last_activation = max((i for i in spatial if graph.nodes[i].activation), default=0)
    last_merge = max(
        (i for i in spatial if _is_merge(graph, i) or graph.nodes[i].role == "conv"), default=0
    )
    for index in spatial:
        node = graph.nodes[index]
        if index in absorbed or len(node.shape) != 3:
            continue
        # A pooling node may separate the last convolution from its activation.
        is_last = index == last_activation > last_merge
        if node.role == "conv" or (layers and (_is_merge(graph, index) or is_last)):
            chain = _find_channelwise_chain(graph, index)
            absorbed.update(chain)
            layers.append(create_layer(graph, index, chain[-1]))
    if not any(layer.is_conv for layer in layers):
        raise AtlasError(
            "The model has no 2-D convolution with a spatial output, so it has no filters to show. "
            "convatlas needs Conv2D, DepthwiseConv2D or SeparableConv2D layers."
        )
    return layers


def create_layer(graph: Graph, start: int, end: int) -> Layer:
    first, last = graph.nodes[start], graph.nodes[end]
    rows, columns, filters = last.shape
    return Layer(
        first.name,
        last.name,
        start,
        end,
        first.role == "conv",
        filters,
        (rows, columns),
        graph.receptive_fields[end],
        _is_rectified(graph, end),
    )


def _is_merge(graph: Graph, index: int) -> bool:
    """A token sequence with the map's element count is a branch too, as after attention."""
    size, sources = math.prod(graph.nodes[index].shape), set(graph.nodes[index].inputs)
    branches = (graph.nodes[i] for i in sources if not _is_statistic(graph, i, sources - {i}))
    maps = (node for node in branches if node.is_spatial or math.prod(node.shape) == size)
    return sum(node.kind != "Expand" for node in maps) > 1  # Expand only broadcasts a gate


def _is_statistic(graph: Graph, index: int, sources: set[int]) -> bool:
    """Whether the node reduces `sources` over channels, as in a decomposed layer norm."""
    is_reduced = graph.nodes[index].shape[-1:] == [1]
    path = set(graph.find_ancestors([index], sources)) if is_reduced else set()
    return bool(path & sources) and not any(graph.nodes[i].parameter_count for i in path - sources)


def _find_channelwise_chain(graph: Graph, start: int) -> list[int]:
    """The channelwise nodes from `start` to the last one that all later nodes read through.

    They may fork and rejoin, as in a hard swish written as `x * relu6(x + 3) / 6`.
    """
    chain, length = [start], 1
    for index in graph.live_nodes[graph.live_nodes.index(start) + 1 :]:
        node = graph.nodes[index]
        if node.role != "channelwise" or not set(node.inputs) <= set(chain):
            continue
        chain.append(index)
        is_closed = all(set(graph.consumers[member]) <= set(chain) for member in chain[:-1])
        if is_closed and not _is_identity(graph, index) and node.kind not in CROSS_CHANNEL_NORMS:
            length = len(chain)
    return chain[:length]


def _is_identity(graph: Graph, index: int) -> bool:
    """Whether the node is an identity at inference."""
    kind = graph.nodes[index].kind
    return any(word in kind for word in ("Dropout", "Noise", "Identity", "StochasticDepth"))


def _is_rectified(graph: Graph, index: int) -> bool:
    node = graph.nodes[index]
    if node.role == "pool" or node.kind == "Concatenate" or _is_identity(graph, index):
        return all(_is_rectified(graph, source) for source in node.inputs)
    return node.activation in RECTIFIERS
