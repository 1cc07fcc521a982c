"""Builds small ONNX graphs, and runs them with ONNX's reference evaluator."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator


class OnnxGraph:
    """`graph.Relu(x)` adds a node and returns its output. Arrays and numbers become weights."""

    def __init__(self, shape=("N", 3, 13, 16), opset=20):
        self.shape, self.opset, self.nodes, self.weights = shape, opset, [], []
        self.inputs = {"x": shape}
        self._rng = np.random.default_rng(0)

    def __getattr__(self, operator):
        def add_node(*inputs, name="", outputs=1, **attributes):
            output_names = [f"value{len(self.nodes)}_{n}" for n in range(outputs)]
            input_names = [x if isinstance(x, str) else self.add_weight(x) for x in inputs]
            self.nodes.append(
                helper.make_node(operator, input_names, output_names, name, **attributes)
            )
            return output_names if outputs > 1 else output_names[0]

        return add_node

    def add_weight(self, values, name=None):
        values = np.asarray(values)
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        self.weights.append(numpy_helper.from_array(values, name or f"w{len(self.weights)}"))
        return self.weights[-1].name

    def make_noise(self, *shape):
        return self._rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)

    def add_conv(self, x, inputs=8, filters=8, size=3, **attributes):
        kernel = self.make_noise(filters, inputs // attributes.get("group", 1), size, size)
        return self.Conv(x, kernel, self.make_noise(filters), **attributes)

    def add_head(self, x, filters=8):
        pooled = self.Flatten(self.GlobalAveragePool(x))
        return self.Gemm(pooled, self.make_noise(3, filters), self.make_noise(3), transB=1)

    def build_model(self, *outputs):
        def make_value_info(name, shape=None):
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        inputs = [make_value_info(*item) for item in self.inputs.items()]
        graph = helper.make_graph(
            self.nodes, "g", inputs, map(make_value_info, outputs), self.weights
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)])

    def save_model(self, path, *outputs, **options):
        onnx.save(self.build_model(*outputs), path, **options)
        return path

    def run_reference(self, output, inputs):
        """Evaluates `output` on one input at a time, so a fixed batch size of 1 also works."""
        evaluator = ReferenceEvaluator(self.build_model(output))
        results = (evaluator.run(None, {"x": x[None].astype(np.float32)}) for x in inputs)
        return np.concatenate([y for (y,) in results])
