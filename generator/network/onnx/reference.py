"""The reference runtime for ONNX graphs: ONNX's own evaluator, which runs in NumPy.

It shares no arithmetic with the converter. ONNX Runtime is not used, because it sends telemetry.
"""

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from .reference_operators import OVERRIDES
from .values import FLOAT_TYPES

type Tensors = dict[str, np.ndarray]


def evaluate_node(node: Any, tensors: Tensors, opsets: dict[str, int]) -> Tensors:
    """Returns the outputs of `node`, whose inputs are in `tensors`."""
    # A bare node would be run by the latest opset, whatever the model's.
    evaluator = ReferenceEvaluator(onnx.GraphProto(node=[node]), opsets, new_ops=OVERRIDES)
    with np.errstate(all="ignore"):
        results = evaluator.run(
            None, {name: tensors[name] for name in node.input if name}, intermediate=True
        )
    assert isinstance(results, dict)
    return {name: np.asarray(results[name]) for name in node.output if name and name in results}


def evaluate_graph(
    nodes: list[Any], inputs: Tensors, output_names: Collection[str], opsets: dict[str, int]
) -> Tensors:
    """Runs `nodes` in float32, and frees each intermediate tensor after its last use."""
    tensors = {name: _to_float32(tensor) for name, tensor in inputs.items()}
    use_counts = Counter([*(name for node in nodes for name in node.input), *output_names])
    for node in nodes:
        if node.op_type == "Cast" and onnx.helper.get_node_attr_value(node, "to") in FLOAT_TYPES:
            tensors[node.output[0]] = tensors[node.input[0]].astype(np.float32)
        else:
            tensors |= evaluate_node(node, tensors, opsets)
        for name in node.input:
            use_counts[name] -= 1
            if not use_counts[name]:
                tensors.pop(name, None)
    return {name: tensors[name] for name in output_names}


def _to_float32(tensor: np.ndarray) -> np.ndarray:
    is_float = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype) in FLOAT_TYPES
    return tensor.astype(np.float32, copy=False) if is_float else tensor
