"""Traces an ONNX graph, and emits a graph node for each operation that depends on the input."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import onnx
import tensorflow as tf

from ...errors import AtlasError, format_option, format_root_cause
from ...inputs.models.onnx_files import OnnxModel
from ...structure.graph import Node
from ...structure.receptive_field import ReceptiveField
from ..layer_copies import FunctionLayer
from ..loading.flat_graph import FlatGraph, NodeCall, NodeRef
from .activations import ACTIVATIONS, X, expand_node, to_polynomial
from .node_names import assign_unique_names, get_node_name
from .operators import OPERATORS
from .pointwise import POINTWISE
from .rearrangement import REARRANGING_OPERATORS, Rearrangement
from .reference import evaluate_graph, evaluate_node
from .values import LayoutError, OnnxNode, OpSpec, Value, flatten_non_spatial

MAX_ACTIVATION_NODES = 12
EXPORT_HINT = (
    "Export the model without that node, or replace it with supported operators. If it follows "
    "the classifier, remove it with onnx.utils.extract_model."
)


class GraphConverter(FlatGraph):
    """Converts `model` by running it on `probe`, a [1, height, width, channel] batch."""

    def __init__(self, model: OnnxModel, probe: tf.Tensor) -> None:
        super().__init__(probe)
        graph = model.proto.graph
        self._batch_size, self._input_name = model.batch_size, model.input_name
        self._opsets = {
            "" if opset.domain == "ai.onnx" else opset.domain: opset.version
            for opset in model.proto.opset_import
        }
        shape = tuple(
            np.take((model.batch_size, *probe.shape[1:]), np.argsort(model.nhwc_axes)).tolist()
        )
        self._values: dict[str, Any] = {
            "": None,
            model.input_name: Value(0, shape, model.nhwc_axes, True),
        }
        self._values |= {init.name: onnx.numpy_helper.to_array(init) for init in graph.initializer}
        pending = _prune_nodes(graph.node, model.output_names)
        self._use_counts = Counter(
            [*(name for node in pending for name in node.input), *model.output_names]
        )
        self._producers = {name: node for node in pending for name in node.output}
        pending = [node for node in pending if not self._try_fold_constants(node)]
        # The constant-folded graph, which the reference runtime evaluates.
        self._nodes = list(pending)
        inputs = {name: self._values.get(name) for node in pending for name in node.input}
        self._constants = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
        while pending:
            if _get_op_name(node := pending[0]) not in {"Shape", *REARRANGING_OPERATORS}:
                self._gather_rearrangements(node.input)
            if not (
                self._try_fold_constants(node)
                or self._try_skip_group_reshape(pending)
                or self._try_fuse_activation(pending)
            ):
                self._visit(node)
            del pending[0]
        self._gather_rearrangements(model.output_names)
        for graph_node, name in zip(self.nodes, assign_unique_names(self.nodes), strict=True):
            graph_node.name = name
        self.outputs = {name: NodeRef(self._values[name].node_index) for name in model.output_names}
        # graph node index -> the first ONNX tensor that holds its output
        self.tensor_names = {
            value.node_index: name
            for name, value in reversed(self._values.items())
            if isinstance(value, Value)
        }

    def run_reference(self, inputs: np.ndarray, names: list[str]) -> list[np.ndarray]:
        """Returns the ONNX tensors `names` in stored layout, for channels-last `inputs`."""
        order, batches = np.argsort(self._values[self._input_name].order), []
        try:
            for start in range(0, len(inputs), self._batch_size):
                batch = np.resize(inputs[start:], (self._batch_size, *inputs.shape[1:]))
                feeds = self._constants | {self._input_name: batch.transpose(order)}
                tensors = evaluate_graph(self._nodes, feeds, names, self._opsets)
                batches.append([self.to_stored_layout(name, tensors[name]) for name in names])
            return [np.vstack(parts)[: len(inputs)] for parts in zip(*batches, strict=True)]
        except Exception as error:  # the evaluator propagates any NumPy exception
            raise AtlasError(
                "The conversion cannot be validated, because ONNX's reference evaluator fails on "
                f"the model: {format_root_cause(error).rstrip('.')}. Export it with another opset."
            ) from error

    def to_stored_layout(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """Returns ONNX tensor `name` as [image, flattened value], in its stored axis order."""
        value = self._values[name]
        return tensor.reshape(value.shape).transpose(value.order).reshape(self._batch_size, -1)

    def _try_fold_constants(self, node: Any) -> bool:
        """Evaluates `node` if all its inputs are constant, and returns whether it did."""
        # A subgraph can read tensors that are not among the node's inputs.
        has_subgraphs = any(attr.type == attr.GRAPH for attr in node.attribute)
        inputs = (self._values.get(name) for name in node.input if name)
        if has_subgraphs or not all(isinstance(x, np.ndarray) for x in inputs):
            return False
        with self._wrap_errors(node):
            self._values |= evaluate_node(node, self._values, self._opsets)
        return True

    def _parse_node(self, node: Any) -> OnnxNode:
        return OnnxNode(node, [self._values.get(name) for name in node.input], self._opsets[""])

    def _try_skip_group_reshape(self, pending: list[Any]) -> bool:
        """Skips the Reshape of PyTorch's GroupNorm export: Reshape, InstanceNormalization."""
        node = pending[0]
        consumers = (other.op_type for other in pending if node.output[0] in other.input)
        if node.op_type != "Reshape" or list(consumers) != ["InstanceNormalization"]:
            return False
        self._gather_rearrangements(node.input)
        x, shape = (self._values[name] for name in node.input)
        if is_grouping := x.is_map and len(shape) == 3 and shape[1] > 0 and shape[2] == -1:
            self._values[node.output[0]] = x
        return bool(is_grouping)

    def _try_fuse_activation(self, pending: list[Any]) -> bool:
        """Fuses the next `pending` nodes if they form a known activation of a single tensor."""
        sources = {n for n in pending[0].input if isinstance(self._values.get(n), Value)}
        if len(sources) != 1 or _get_op_name(pending[0]) not in POINTWISE:
            return False
        source = self._values[name := sources.pop()]
        expressions, fused, longest_match = {name: X}, [], None
        for node in pending[:MAX_ACTIVATION_NODES]:
            constants = {n: self._values.get(n) for n in node.input if n and n not in expressions}
            are_scalars = all(isinstance(c, np.ndarray) and c.size == 1 for c in constants.values())
            has_variable_bound = node.op_type == "Clip" and expressions.keys() & node.input[1:]
            if _get_op_name(node) not in POINTWISE or not are_scalars or has_variable_bound:
                continue
            operands = [
                expressions.get(n) or to_polynomial(float(self._values[n].item()))
                for n in node.input
                if n
            ]
            output = node.output[0]
            with self._wrap_errors(node):
                expressions[output] = expand_node(self._parse_node(node), operands, output)
            fused.append(node)
            inner_uses = Counter(n for part in fused for n in part.input)
            is_self_contained = all(
                inner_uses[p.output[0]] == self._use_counts[p.output[0]] for p in fused[:-1]
            )
            if is_self_contained and (activation := ACTIVATIONS.get(str(expressions[output]))):
                longest_match = activation, list(fused)
        if not longest_match:
            return False
        (activation_name, function), fused = longest_match
        spec = OpSpec(
            function,
            source.order,
            "channelwise",
            ReceptiveField.create(),
            [],
            "Activation",
            activation_name,
        )
        self._values[fused[-1].output[0]] = self._add_node(fused[-1], [source], spec)
        for part in fused[1:]:
            pending.remove(part)
        return True

    def _visit(self, node: Any) -> None:
        if (operator := _get_op_name(node)) not in OPERATORS:
            raise AtlasError(
                f"Unsupported ONNX operator {operator} at '{get_node_name(node)}'. {EXPORT_HINT}"
            )
        with self._wrap_errors(node):
            if operator not in REARRANGING_OPERATORS:
                return self._convert(node)
            if not isinstance(self._values[node.input[0]], Rearrangement):
                # TensorFlow rejects a reshape that needs more than the probe's one image.
                with suppress(LayoutError, tf.errors.InvalidArgumentError):
                    return self._convert(node)
            self._values |= self._rearrange(node)

    def _convert(self, node: Any) -> None:
        parsed = self._parse_node(node)
        converted = OPERATORS[node.op_type](parsed)
        results: list[Any] = converted if isinstance(converted, list) else [converted]
        values = [x for x in parsed.inputs if isinstance(x, Value)]
        for name, result in zip(node.output, results, strict=False):
            is_spec = isinstance(result, OpSpec)
            self._values[name] = self._add_node(node, values, result) if is_spec else result
        for name, value in parsed.unhandled_attributes.items():
            raise ValueError(f"{name}={value!r} is unsupported")
        if any(name and self._use_counts[name] for name in node.output[len(results) :]):
            raise ValueError("only its first output is supported")

    def _rearrange(self, node: Any) -> dict[str, Rearrangement]:
        """Applies `node` to the index array of the feature map that its input derives from."""
        name, *parameters = node.input
        if not all(isinstance(self._values[key], np.ndarray | None) for key in parameters):
            raise ValueError("all inputs after the first must be constant")
        x, producer = self._values[name], self._producers.get(name)
        if isinstance(x, Value):
            is_derived = producer and producer.op_type in REARRANGING_OPERATORS
            is_source = not is_derived or (x.is_map and x.rank == 4)
            x = Rearrangement.from_value(x) if is_source else self._rearrange(producer)[name]
        outputs = evaluate_node(node, self._values | {name: x.indices}, self._opsets)
        return {key: Rearrangement(x.source, indices) for key, indices in outputs.items()}

    def _gather_rearrangements(self, names: list[str]) -> None:
        """Emits a gather node for each of `names` that is still a Rearrangement."""
        for name in names:
            if isinstance(x := self._values.get(name), Rearrangement):
                with self._wrap_errors(node := self._producers[name]):
                    self._values[name] = self._add_node(
                        node, [x.source], x.build_gather(self._batch_size)
                    )

    def _add_node(self, node: Any, inputs: list[Value], spec: OpSpec) -> Value:
        if len({(spec.order[0], x.order[0], x.stored_shape[0]) for x in inputs}) > 1:
            raise LayoutError("its operands differ in the position or size of the batch axis")
        if spec.order[0] != inputs[0].order[0]:
            raise LayoutError
        # `spec.window` is only valid if feature maps are read in their stored axis order.
        is_stored_order = all(x.order[:3] == spec.order[:3] for x in inputs if x.is_map)
        is_map = (
            is_stored_order and any(x.is_map for x in inputs)
            if spec.is_map is None
            else spec.is_map
        )

        def forward(*tensors: tf.Tensor) -> tf.Tensor:
            transposed = (
                x.to_order(tensor, spec.order) for x, tensor in zip(inputs, tensors, strict=False)
            )
            return spec.function(*transposed, *tensors[len(inputs) :])

        weights = tuple(tf.constant(weight, tf.float32) for weight in spec.weights)
        output = forward(*(self.values[x.node_index] for x in inputs), *weights)
        layer = FunctionLayer(
            forward if is_map else lambda *xs: flatten_non_spatial(forward(*xs)), weights
        )
        value = output if is_map else flatten_non_spatial(output)
        window = spec.window if is_stored_order and is_map else None
        role = spec.role if is_map and len(value.shape) == 4 else "other"
        graph_node = Node(
            get_node_name(node),
            spec.kind or node.op_type,
            role,
            [x.node_index for x in inputs],
            list(value.shape[1:]),
            sum(np.size(weight) for weight in spec.weights if np.any(weight)),
            window.to_lists() if window else None,
            bool(window) and spec.croppable,
            spec.activation,
        )
        call = NodeCall(layer, (tuple(NodeRef(x.node_index) for x in inputs), {}))
        order = spec.output_order or spec.order
        stored_shape = (output.shape[0] * self._batch_size, *output.shape[1:])
        shape = tuple(np.take(stored_shape, np.argsort(order)).tolist())
        return Value(self.add_node(graph_node, call, value), shape, order, is_map)

    @staticmethod
    @contextmanager
    def _wrap_errors(node: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # an invalid or unusual graph can raise any exception
            raise AtlasError(
                f"The {node.op_type} node at '{get_node_name(node)}' cannot be converted: "
                f"{format_root_cause(error).rstrip('.')}. Check {format_option('size')}, if "
                f"the model's input size is dynamic. {EXPORT_HINT}"
            ) from error


def _get_op_name(node: Any) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _prune_nodes(nodes: Any, outputs: list[str]) -> list[Any]:
    """Returns the nodes that `outputs` depend on, in their original order."""
    required, kept = set(outputs), []
    for node in reversed(nodes):
        if required & set(node.output):
            required.update(filter(None, node.input))
            kept.append(node)
    return kept[::-1]
