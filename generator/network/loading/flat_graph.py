"""A flat graph of callable nodes, built while a model is loaded."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from ...structure.graph import Node


@dataclass(frozen=True)
class NodeRef:
    """A placeholder for a node's output in another node's arguments."""

    index: int
    # The model expects this greyscale tensor without the channel axis that nodes always have.
    squeeze_channel: bool = False

    def to_model_layout(self, value: Any) -> Any:
        return value[..., 0] if self.squeeze_channel else value


@dataclass(frozen=True)
class NodeCall:
    operation: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    output_index: int | None = None  # for an operation with several outputs
    expand_channel: bool = False

    def __call__(self, *inputs: Any) -> Any:
        values = iter(inputs)
        args, kwargs = tf.nest.map_structure(
            lambda x: x.to_model_layout(next(values)) if isinstance(x, NodeRef) else x,
            self.arguments,
        )
        output = self.operation(*args, **kwargs)
        output = output if self.output_index is None else tf.nest.flatten(output)[self.output_index]
        return output[..., None] if self.expand_channel else output


class FlatGraph:
    """`values` holds each node's output for one `probe` image, which determines every shape."""

    outputs: Any  # a NodeRef, or a list or dict of them

    def __init__(self, probe: tf.Tensor) -> None:
        self.nodes = [Node("input", "Input", "input", [], list(probe.shape[1:]), is_croppable=True)]
        self.calls: list[Any] = [None]
        self.values = [probe]
        # By layer name, the error from tracing a layer that contains convolutions.
        self.trace_errors: dict[str, str] = {}
        self._name_counts: Counter[str] = Counter(["input"])

    def add_node(self, node: Node, call: NodeCall, value: Any) -> int:
        """Add `node` and return its index. A duplicate name gets a suffix, as in "conv#2"."""
        self._name_counts[node.name] += 1
        count = self._name_counts[node.name]
        self.nodes.append(node if count == 1 else replace(node, name=f"{node.name}#{count}"))
        self.calls.append(call)
        self.values.append(value)
        return len(self.nodes) - 1
