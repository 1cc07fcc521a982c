"""The TensorFlow backend, which runs a model node by node. `Backend` documents its methods."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import tensorflow as tf

from ...backend import INPUT_NODE, ForwardPass
from ...inputs.preprocessing import Preprocessing
from ...structure.graph import Graph
from ...structure.model import ModelInfo
from ..layer_copies import copy_with_random_weights, copy_without_activation
from .compilation import compile_function
from .fusion import fuse_convolutions
from .ops import TENSORFLOW_OPS
from .preprocessing import Preprocessor
from .validation import Reference, validate_backend

ZERO = tf.UnconnectedGradients.ZERO


@dataclass(eq=False)
class TensorFlowBackend:
    info: ModelInfo
    graph: Graph
    calls: list[Any]  # by node: computes its value from those of its inputs
    dtypes: list[Any]  # by node
    reference: Reference
    preprocessor: Preprocessor

    xp = TENSORFLOW_OPS
    compile = staticmethod(compile_function)
    validate = validate_backend

    @property
    def has_input_gradient(self) -> bool:
        return self.preprocessor.has_gradient

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        backend = copy.copy(self)  # unlike `replace`, it shares `_fused_calls`
        backend.preprocessor = Preprocessor(preprocessing, self.info.input_shape)
        return backend

    def with_random_weights(self) -> Self:
        rng, calls = np.random.default_rng(0), list(self.calls)
        for index in self.graph.live_nodes:
            node, layer = self.graph.nodes[index], getattr(calls[index], "operation", None)
            if layer and (node.role == "conv" or node.kind in ("Dense", "Conv2D")):
                calls[index] = replace(calls[index], operation=copy_with_random_weights(layer, rng))
        return replace(self, calls=calls)

    def get_weights(self) -> list[np.ndarray]:
        layers: list[Any] = [getattr(call, "operation", None) for call in self.calls]
        return [w for layer in layers if hasattr(layer, "get_weights") for w in layer.get_weights()]

    def preprocess(self, pixels: tf.Tensor) -> tf.Tensor:
        return self.preprocessor(pixels)

    def forward(
        self, pixels: tf.Tensor, nodes: Sequence[int] = (), wrt: Sequence[int] = ()
    ) -> ForwardPass:
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            if INPUT_NODE in wrt:
                tape.watch(pixels)
            inputs = {INPUT_NODE: self.preprocess(pixels)}
            values = self.run_nodes(inputs, [self.graph.logits_node, *nodes], tape, wrt)
            output = _to_float32(values[self.graph.logits_node])
        sources = [pixels if node == INPUT_NODE else values[node] for node in wrt]

        def compute_gradients(target: Callable[[tf.Tensor], tf.Tensor]) -> list[tf.Tensor]:
            (output_gradient,) = self.compute_gradients(target, [output])
            return list(map(_to_float32, tape.gradient(output, sources, output_gradient, ZERO)))

        return ForwardPass(output, [_to_float32(values[node]) for node in nodes], compute_gradients)

    def compute_gradients(
        self, function: Callable[..., tf.Tensor], inputs: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            value = function(*inputs)
        return tape.gradient(value, list(inputs), unconnected_gradients=ZERO)

    def run_subgraph(
        self, inputs: dict[int, tf.Tensor], node: int, *, pre_activation: bool = False
    ) -> tf.Tensor:
        last = self.graph.nodes[node]
        if not (pre_activation and last.activation and len(last.inputs) == 1):
            return _to_float32(self.run_nodes(inputs, [node])[node])
        x = self.run_nodes(inputs, last.inputs)[last.inputs[0]]
        if last.parameter_count:
            x = copy_without_activation(self._fused_calls[node].operation)(x)
        return _to_float32(x)

    def get_kernel(self, node: int) -> np.ndarray:
        kernel = np.asarray(self.calls[node].operation.get_weights()[0], np.float32)
        preprocessing = self.preprocessor.preprocessing
        is_bgr = (preprocessing.name == "caffe") != (preprocessing.channels == "bgr")
        return kernel[:, :, ::-1] if is_bgr else kernel

    def run_nodes(
        self,
        inputs: dict[int, tf.Tensor],
        outputs: Sequence[int],
        tape: tf.GradientTape | None = None,
        watched: Sequence[int] = (),
    ) -> dict[int, tf.Tensor]:
        """The values of `outputs` and their ancestors, each in its node's own dtype."""
        values = {i: tf.cast(x, self.dtypes[i]) if i else x for i, x in inputs.items()}
        for index in self.graph.find_ancestors(outputs, inputs):
            if index not in values:
                arguments = [values[source] for source in self.graph.nodes[index].inputs]
                values[index] = self._fused_calls[index](*arguments)
            if tape and index in watched:
                tape.watch(values[index])
        return values

    @cached_property
    def _fused_calls(self) -> list[Any]:
        with tf.init_scope():
            return fuse_convolutions(self.graph, self.calls, self.dtypes)


def _to_float32(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32)
