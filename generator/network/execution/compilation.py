"""Compiles a function of tensors into a TensorFlow graph that takes and returns NumPy arrays."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from ...settings import Precision


def compile_function(
    function: Callable[..., Any], precision: Precision = "float32"
) -> Callable[..., Any]:
    """One trace serves every batch size."""

    def run_with_kernel_labels(*inputs: tf.Tensor) -> Any:
        with tf.compat.v1.get_default_graph()._kernel_label_map(_get_kernel_labels()):
            return function(*inputs)

    @cache
    def trace(*signature: tf.TensorSpec) -> Callable[..., Any]:
        traced = tf.function(run_with_kernel_labels, input_signature=signature, autograph=False)
        return _to_bfloat16(traced.get_concrete_function()) if precision == "bfloat16" else traced

    # oneDNN's fused convolution and add keeps state in its kernel: concurrent calls corrupt it.
    lock = threading.Lock()

    def call(*arrays: np.ndarray) -> Any:
        signature = (tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in arrays)
        with lock:
            return tf.nest.map_structure(np.asarray, trace(*signature)(*arrays))

    return call


def _get_kernel_labels() -> dict[str, str]:
    """The default CPU kernel runs image by image, and is 40 times slower on small maps."""
    is_default_cpu = not IsMklEnabled() and not tf.config.get_visible_devices("GPU")
    return {"Conv2DBackpropInput": "eigen_tensor"} if is_default_cpu else {}


def _to_bfloat16(function: Any) -> Callable[..., Any]:
    """Has Grappler rewrite `function` alone; its public switch applies to the whole process."""
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.auto_mixed_precision_onednn_bfloat16 = 1

    def call(*arrays: np.ndarray) -> Any:
        outputs = tf.raw_ops.StatefulPartitionedCall(
            args=[*map(tf.convert_to_tensor, arrays), *function.captured_inputs],
            Tout=[output.dtype for output in function.outputs],
            f=function,
            config_proto=config.SerializeToString(),
        )
        return tf.nest.pack_sequence_as(function.structured_outputs, outputs)

    return call
