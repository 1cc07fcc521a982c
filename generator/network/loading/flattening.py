"""Converts a nested Keras 2 or Keras 3 model to a flat graph, without modifying it."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from ...errors import format_root_cause
from ...structure.graph import Node
from ..layer_copies import get_class_names, sanitize_layer_name
from .flat_graph import FlatGraph, NodeCall, NodeRef
from .operation_geometry import CONVOLUTIONS, get_activation_name, infer_geometry


def iter_sublayers(layer: Any) -> Iterator[Any]:
    return iter(
        layer._flatten_layers(include_self=False) if "Layer" in get_class_names(layer) else ()
    )


class FlatKerasGraph(FlatGraph):
    def __init__(self, model: Any, probe: tf.Tensor, squeeze_channel: bool = False) -> None:
        super().__init__(probe)
        self.outputs = self._flatten(model, (NodeRef(0, squeeze_channel),), {}, None)

    def _flatten(self, operation: Any, args: Any, kwargs: Any, parent_prefix: str | None) -> Any:
        name = f"{parent_prefix}{operation.name}" if parent_prefix is not None else operation.name
        prefix = "" if parent_prefix is None else f"{name}/"
        call_owner = type(operation).call.__qualname__.partition(".")[0]
        refs = [x for x in tf.nest.flatten((args, kwargs)) if isinstance(x, NodeRef)]
        if call_owner == "Sequential":
            x = args[0] if args else refs[0]
            for layer in operation.layers:
                if "InputLayer" not in get_class_names(layer):
                    x = self._flatten(layer, (x,), {}, prefix)
            return x
        if call_owner == "Functional":
            return self._inline_model(operation, refs, prefix)
        has_convolutions = any(
            get_class_names(layer) & CONVOLUTIONS for layer in iter_sublayers(operation)
        )
        is_custom = type(operation).__module__.partition(".")[0] not in ("keras", "tf_keras")
        if has_convolutions or (is_custom and any(iter_sublayers(operation))):
            try:
                traced = self._trace_layer(operation, args, kwargs, refs)
            except Exception as error:  # the user's `call` may raise anything on symbolic tensors
                if has_convolutions:
                    self.trace_errors[name] = format_root_cause(error)
            else:
                return self._inline_model(traced, refs, prefix)
        return self._add_operation(name, operation, args, kwargs, refs)

    def _trace_layer(self, layer: Any, args: Any, kwargs: Any, refs: list[NodeRef]) -> Any:
        """Trace the `call` of a subclassed layer or model into a functional model."""
        library = keras
        if not isinstance(layer, keras.Layer):
            import tf_keras as library  # type: ignore[no-redef]
        samples = [ref.to_model_layout(self.values[ref.index]) for ref in refs]
        symbolic_inputs = [library.Input(tuple(x.shape[1:]), dtype=x.dtype.name) for x in samples]
        arguments = tf.nest.map_structure(
            lambda x: NodeRef(x.index) if isinstance(x, NodeRef) else x,
            (args, _disable_training(layer, kwargs)),
        )
        return library.Model(symbolic_inputs, NodeCall(layer.call, arguments)(*symbolic_inputs))

    def _inline_model(self, model: Any, refs: list[NodeRef], prefix: str) -> Any:
        refs_by_id = {id(tensor): ref for tensor, ref in zip(model.inputs, refs, strict=False)}

        def resolve_refs(structure: Any) -> Any:
            return tf.nest.map_structure(lambda x: refs_by_id.get(id(x), x), structure)

        is_keras3 = isinstance(model, keras.Model)
        for _, nodes in sorted(model._nodes_by_depth.items(), reverse=True):
            for node in nodes:
                outputs = tf.nest.flatten(node.outputs)
                if node.is_input or id(outputs[0]) in refs_by_id:
                    continue
                operation, args, kwargs = (
                    (node.operation, node.arguments.args, node.arguments.kwargs)
                    if is_keras3
                    else (node.layer, node.call_args, node.call_kwargs)
                )
                output_refs = self._flatten(
                    operation, resolve_refs(tuple(args)), resolve_refs(dict(kwargs)), prefix
                )
                refs_by_id.update(zip(map(id, outputs), tf.nest.flatten(output_refs), strict=True))
        return resolve_refs(model._outputs_struct if is_keras3 else model._nested_outputs)

    def _add_operation(
        self, name: str, operation: Any, args: Any, kwargs: Any, refs: list[NodeRef]
    ) -> Any:
        arguments = (args, _disable_training(operation, kwargs))
        inputs = [self.values[ref.index] for ref in refs]
        result = NodeCall(operation, arguments)(*inputs)
        output_refs = []
        for position, value in enumerate(tf.nest.flatten(result)):
            output_index = position if tf.nest.is_nested(result) else None
            call = NodeCall(sanitize_layer_name(operation), arguments, output_index)
            if 0 in getattr(value, "shape", ()):
                raise ValueError(f"Layer '{name}' has an empty output, of shape {value.shape}.")
            if any(ref.squeeze_channel for ref in refs) and len(value.shape) == 3:
                call, value = replace(call, expand_channel=True), value[..., None]
            role, window, croppable = infer_geometry(operation, call, inputs, value)
            if name in self.trace_errors and len(value.shape) == 4:
                role = "conv"  # treat an untraceable block's output channels as filters
            node = Node(
                name,
                type(operation).__name__,
                role,
                [ref.index for ref in refs],
                list(getattr(value, "shape", ()))[1:],
                sum(math.prod(weight.shape) for weight in getattr(operation, "weights", ())),
                window.to_lists() if window else None,
                croppable,
                get_activation_name(operation),
            )
            output_refs.append(NodeRef(self.add_node(node, call, value), call.expand_channel))
        return tf.nest.pack_sequence_as(result, output_refs)


def _disable_training(operation: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Force `training=False`: augmentation layers default to True, and a caller may pass True."""
    accepts_training = "training" in inspect.signature(operation.call).parameters
    return kwargs | {"training": False} if accepts_training or "training" in kwargs else kwargs
