"""The table of supported ONNX operators. Nodes with only constant inputs are folded instead."""

from collections.abc import Callable

import numpy as np
import onnx

from . import pointwise, sliding_window, tensor_ops
from .resizing import convert_resize
from .values import FLOAT_TYPES, LayoutError, OnnxNode, OpSpec, Value


def _convert_cast(node: OnnxNode) -> Value | np.ndarray:
    """Cast and CastLike."""
    x, dtype = node.inputs[0], node.get("to", default=FLOAT_TYPES[0])
    if isinstance(like := node.inputs[-1], np.ndarray):
        dtype = onnx.helper.np_dtype_to_tensor_dtype(like.dtype)
    if dtype not in FLOAT_TYPES:
        raise ValueError(f"to={onnx.TensorProto.DataType.Name(dtype)} is not differentiable")
    return x.astype(np.float32) if isinstance(x, np.ndarray) else x


def _convert_dropout(node: OnnxNode) -> Value:
    if node.get("training_mode", 2) and node.get("ratio", 1, 0.5):
        raise ValueError("training_mode=True is unsupported, because the output is random")
    return node.x


def _convert_tile(node: OnnxNode) -> Value:
    raise LayoutError  # the converter then falls back to a Rearrangement


def _convert_shape(node: OnnxNode) -> np.ndarray:
    return np.array(node.inputs[0].shape[node.get("start") : node.get("end")], np.int64)


OPERATORS: dict[str, Callable[[OnnxNode], OpSpec | list[OpSpec] | Value | np.ndarray]] = {
    **dict.fromkeys(pointwise.POINTWISE, pointwise.convert_pointwise),
    **dict.fromkeys(tensor_ops.REDUCTIONS, tensor_ops.convert_reduction),
    "AveragePool": sliding_window.convert_pool,
    "BatchNormalization": pointwise.convert_batch_norm,
    "Cast": _convert_cast,
    "CastLike": _convert_cast,
    "Concat": tensor_ops.convert_concat,
    "Conv": sliding_window.convert_conv,
    "ConvTranspose": sliding_window.convert_conv_transpose,
    "Dropout": _convert_dropout,
    "Expand": tensor_ops.convert_expand,
    "Flatten": tensor_ops.convert_flatten,
    "Gather": tensor_ops.convert_gather,
    "GatherND": tensor_ops.convert_gather_nd,
    "Gemm": tensor_ops.convert_matmul,
    "GroupNormalization": pointwise.convert_group_norm,
    "Identity": lambda node: node.x,
    "InstanceNormalization": pointwise.convert_group_norm,
    "LayerNormalization": pointwise.convert_layer_norm,
    "LogSoftmax": tensor_ops.convert_softmax,
    "LRN": pointwise.convert_lrn,
    "MatMul": tensor_ops.convert_matmul,
    "MaxPool": sliding_window.convert_pool,
    "Pad": sliding_window.convert_pad,
    "Reshape": tensor_ops.convert_reshape,
    "Resize": convert_resize,
    "Shape": _convert_shape,
    "Slice": tensor_ops.convert_slice,
    "Softmax": tensor_ops.convert_softmax,
    "Split": tensor_ops.convert_split,
    "Squeeze": tensor_ops.convert_squeeze,
    "Tile": _convert_tile,
    "Transpose": tensor_ops.convert_transpose,
    "Unsqueeze": tensor_ops.convert_unsqueeze,
    "Upsample": convert_resize,
}
