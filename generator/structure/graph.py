"""A model's dataflow graph, as a list of nodes in topological order. Node 0 is the input."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from .receptive_field import ReceptiveField

Role = Literal["input", "conv", "channelwise", "pool", "other"]
# These keep each channel's identity, but compute their statistics across channels.
CROSS_CHANNEL_NORMS = ("GroupNormalization", "LayerNormalization", "RMSNormalization")


@dataclass
class Node:
    name: str
    kind: str  # the layer's class name
    role: Role
    inputs: list[int]
    shape: list[int]  # without the batch axis
    parameter_count: int = 0
    # Kernel size, stride and offset on the node's input; None if unknown.
    window: list[list[float]] | None = None
    # Whether a crop of the input yields the matching crop of the output.
    is_croppable: bool = False
    activation: str | None = None

    @property
    def is_spatial(self) -> bool:
        return len(self.shape) >= 3 and self.shape[0] * self.shape[1] > 1

    @property
    def cost(self) -> int:
        """Estimated FLOPs, plus a memory-traffic term for each output value."""
        position_count = math.prod(self.shape[:-1]) if self.role != "channelwise" else 0
        return 2 * self.parameter_count * position_count + 40 * math.prod(self.shape)


@dataclass
class Graph:
    nodes: list[Node]
    logits_node: int  # the index of the output node, before any softmax or sigmoid

    def find_ancestors(self, outputs: Iterable[int], inputs: Collection[int] = ()) -> list[int]:
        """The nodes that `outputs` depend on, themselves included, back to `inputs`."""
        ancestors = set(outputs)
        for index in range(max(ancestors), -1, -1):
            if index in ancestors and index not in inputs:
                ancestors.update(self.nodes[index].inputs)
        return sorted(ancestors)

    @cached_property
    def live_nodes(self) -> list[int]:
        """The nodes that the logits depend on."""
        return self.find_ancestors([self.logits_node])

    @cached_property
    def consumers(self) -> dict[int, list[int]]:
        consumers: dict[int, list[int]] = {index: [] for index in self.live_nodes}
        for index in self.live_nodes:
            for source in dict.fromkeys(self.nodes[index].inputs):
                consumers[source].append(index)
        return consumers

    @cached_property
    def receptive_fields(self) -> dict[int, ReceptiveField]:
        """By spatial node. A 1x1 input, such as a gate, does not widen a receptive field."""
        input_size = np.array(self.nodes[0].shape[:2])
        fields = {0: ReceptiveField.create()}
        for index, node in enumerate(self.nodes[1:], 1):
            if not node.is_spatial:
                continue
            sources = [fields[source] for source in node.inputs if source in fields]
            if sources and node.window:
                fields[index] = ReceptiveField.union(sources).compose(
                    ReceptiveField.create(*node.window)
                )
            else:
                fields[index] = ReceptiveField.create_centered(
                    2 * input_size, input_size / node.shape[:2]
                )
        return fields

    @property
    def sequence_parameter_count(self) -> int:
        """The parameter count of nodes that output token sequences, and so have no filters."""
        nodes = (self.nodes[index] for index in self.live_nodes)
        return sum(
            node.parameter_count for node in nodes if len(node.shape) == 2 and node.shape[0] > 1
        )
