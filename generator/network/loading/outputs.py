"""Selects the output to explain, and finds the logits behind it."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from ...errors import AtlasError, format_option, suggest_closest
from ...structure.graph import Graph
from ...structure.outputs import LossKind, OutputActivation, OutputSpec
from ..layer_copies import copy_without_activation
from .flat_graph import FlatGraph

OUTPUT_ACTIVATIONS: dict[OutputActivation, Callable[[tf.Tensor], tf.Tensor]] = {
    "softmax": tf.nn.softmax,
    "log_softmax": tf.nn.log_softmax,
    "sigmoid": tf.sigmoid,
}
REGRESSION_LOSSES = r'mean_?(squared|absolute)|"m(s|a|ap|sl)e"|huber|log_?cosh|poisson'
EPSILON = 1e-30


def select_output(trace: FlatGraph, name: str | None) -> tuple[int, str]:
    """The index and the name of the output that `name` requests, or else of the only candidate."""
    nodes = [ref.index for ref in tf.nest.flatten(trace.outputs)]
    indices = {trace.nodes[node].name: index for index, node in enumerate(nodes)}
    if isinstance(trace.outputs, dict) and not any(map(tf.nest.is_nested, trace.outputs.values())):
        indices = {str(key): nodes.index(ref.index) for key, ref in trace.outputs.items()}
    if name is None:
        vectors = {key: nodes[i] for key, i in indices.items() if not _is_map(trace, nodes[i])}
        name, *others = _find_candidates(trace, vectors) or indices
        if others:
            raise AtlasError(
                f"The model has several outputs ({', '.join(indices)}). Choose one with "
                f"{format_option('output')}."
            )
    if name not in indices and name.isdecimal() and int(name) < len(indices):
        name = list(indices)[int(name)]
    if name not in indices:
        raise AtlasError(
            f"The model has no output '{name}'; it has {', '.join(indices)}."
            + suggest_closest(name, indices)
        )
    return indices[name], name


def _find_candidates(trace: FlatGraph, outputs: dict[str, int]) -> list[str]:
    """The names of the outputs that may hold the classes; `outputs` maps each to its node."""
    nodes = {name: _skip_reshapes(trace, index) for name, index in outputs.items()}
    activated = [name for name, index in nodes.items() if _detect_activation(trace, index)]
    if len(activated) != 1:
        return list(outputs)
    last = trace.nodes[nodes[activated[0]]]
    logits = None if last.parameter_count else _skip_reshapes(trace, last.inputs[0])
    # A classifier may also output its own logits, an embedding, or a narrower head such as a box.
    return activated + [
        name
        for name, index in nodes.items()
        if name not in activated and index != logits and _is_linear(trace, index)
        if math.prod(trace.nodes[index].shape) >= math.prod(last.shape)
    ]


def _is_linear(trace: FlatGraph, index: int) -> bool:
    """Whether a dense layer or a convolution produces the node's values, with no activation."""
    node = trace.nodes[index]
    if node.activation or "Norm" in node.kind or not node.inputs:
        return False
    return bool(node.parameter_count) or all(_is_linear(trace, source) for source in node.inputs)


def expose_logits(trace: FlatGraph, output: int) -> tuple[int, OutputSpec]:
    """Returns the logits' node, whose gradient does not saturate. May replace that node's call."""
    if _is_map(trace, output):
        return output, OutputSpec(tuple(trace.nodes[output].shape))
    index = _skip_reshapes(trace, output)
    node, call = trace.nodes[index], trace.calls[index]
    activation = _detect_activation(trace, index)
    if activation and node.parameter_count:
        trace.calls[index] = replace(call, operation=copy_without_activation(call.operation))
    elif activation:
        index = node.inputs[0]
    elif activation := _detect_implicit_activation(trace, index):

        def compute_logits(*inputs: tf.Tensor) -> tf.Tensor:
            probabilities = tf.cast(call(*inputs), tf.float32)
            complement = tf.nn.relu(1 - probabilities) + EPSILON if activation == "sigmoid" else 1.0
            return tf.math.log(probabilities + EPSILON) - tf.math.log(complement)

        trace.calls[index] = compute_logits
    shape = (math.prod(node.shape),)
    return index, OutputSpec(shape, activation, is_linear=_is_linear(trace, index))


def classify_loss(loss: Any, index: int, name: str) -> LossKind | None:
    """Of output `index` or `name`. `loss` is as passed to `compile`, or as Keras saves it."""
    if isinstance(loss, list | tuple):
        loss = loss[index : index + 1]
    elif isinstance(loss, dict) and "class_name" not in loss:
        loss = loss.get(name)

    def serialize_loss(part: Any) -> list[Any]:
        settings = vars(part) if hasattr(part, "get_config") else {}
        from_logits = settings.get("_fn_kwargs", settings).get("from_logits") is True
        return [getattr(part, "__name__", type(part).__name__), {"from_logits": from_logits}]

    text = json.dumps(loss, default=serialize_loss).lower()
    if '"from_logits": true' in text:
        return "sigmoid" if "binary" in text else "softmax"
    if "crossentropy" in text:
        return "probabilities"
    return "values" if re.search(REGRESSION_LOSSES, text) else None


def _is_map(trace: FlatGraph, index: int) -> bool:
    return math.prod(trace.nodes[index].shape[:-1]) > 1


def _detect_activation(trace: FlatGraph, index: int) -> OutputActivation | None:
    declared = (name for name in OUTPUT_ACTIVATIONS if name == trace.nodes[index].activation)
    probed = (name for name, f in OUTPUT_ACTIVATIONS.items() if _is_equivalent(trace, index, f))
    return next(declared, None) or next(probed, None)


def _detect_implicit_activation(trace: FlatGraph, index: int) -> OutputActivation | None:
    """For an ensemble or custom code: tests whether extreme inputs still give probabilities."""
    weighted = {i for i, node in enumerate(trace.nodes) if node.parameter_count}
    head = [i for i in Graph(trace.nodes, index).find_ancestors([index], weighted) if i]
    rng, values = np.random.default_rng(0), {}
    for source in {source for i in head for source in trace.nodes[i].inputs} - set(head):
        shape = trace.nodes[source].shape
        probe = rng.normal(0, [1, 10, 1e3] * 2, (*shape[-1:], 6)).T
        probe = np.concatenate([probe, -probe]).reshape(12, *[1] * len(shape[:-1]), *shape[-1:])
        values[source] = tf.cast(np.broadcast_to(probe, (12, *shape)), trace.values[source].dtype)
    for i in head:
        values[i] = trace.calls[i](*(values[source] for source in trace.nodes[i].inputs))
    scores = np.asarray(tf.cast(values[index], tf.float32)).reshape(12, -1)
    if not (scores.min() >= 0 and scores.max() <= 1.001 and np.ptp(scores, axis=0).any()):
        return None
    sums_to_one = scores.shape[1] > 1 and np.allclose(scores.sum(1), 1, atol=0.02)
    return "softmax" if sums_to_one else "sigmoid"


def _skip_reshapes(trace: FlatGraph, index: int) -> int:
    is_identity = _is_equivalent(trace, index, tf.identity)
    return _skip_reshapes(trace, trace.nodes[index].inputs[0]) if is_identity else index


def _is_equivalent(
    trace: FlatGraph, index: int, function: Callable[[tf.Tensor], tf.Tensor]
) -> bool:
    """Compares values on a probe, since a Lambda or a custom layer declares nothing."""
    node = trace.nodes[index]
    if node.parameter_count or len(node.inputs) != 1:
        return False
    source = trace.values[node.inputs[0]]
    if not source.dtype.is_floating or math.prod(source.shape) != math.prod(node.shape):
        return False
    sample = tf.random.stateless_uniform([math.prod(node.shape)], (0, 0), -3, 3)
    for probe in (sample, -sample):
        actual = trace.calls[index](tf.cast(tf.reshape(probe, source.shape), source.dtype))
        if not np.allclose(np.ravel(tf.cast(actual, tf.float32)), function(probe), 0.03, 1e-6):
            return False
    return True
