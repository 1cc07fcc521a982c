"""Validates the backend against the model's own code, or against a reference runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from ...backend import INPUT_NODE
from ...errors import AtlasError
from ...structure.outputs import apply_activation

if TYPE_CHECKING:
    from .backend import TensorFlowBackend

MIN_SCALE = 1e-4


@dataclass
class Reference:
    # (preprocessed batch, nodes) -> the model's output, and the value of each node that it exposes
    run: Callable[[tf.Tensor, list[int]], tuple[Any, dict[int, np.ndarray]]]
    batch_size: int
    tolerance: float  # as a fraction of a tensor's largest magnitude
    advice: str  # appended to the error on a mismatch


def validate_backend(
    backend: TensorFlowBackend, pixels: np.ndarray, output: np.ndarray | None = None
) -> None:
    """Raises unless the feature maps, logits and activated output match the reference's."""
    size = backend.reference.batch_size
    for start in range(0, len(pixels), size):
        batch = slice(start, start + size)
        _validate_batch(backend, pixels[batch], None if output is None else output[batch])


def _validate_batch(backend: TensorFlowBackend, pixels: np.ndarray, output: Any) -> None:
    graph, spec, reference = backend.graph, backend.info.output, backend.reference
    inputs = backend.preprocess(pixels)
    nodes = sorted({graph.logits_node, *(layer.node for layer in backend.info.layers)})
    reference_output, expected_values = reference.run(inputs, nodes)
    if expected_values or output is None:
        values = backend.run_nodes({INPUT_NODE: inputs}, nodes)
        output = values[graph.logits_node] if output is None else output

    def pool(tensor: Any) -> np.ndarray:
        return spec.pool(np, np.asarray(tf.cast(tensor, tf.float32)))

    # Saturated probabilities hide most errors, so the earlier tensors are compared too.
    comparisons = [
        (f"'{graph.nodes[node].name}'", np.ravel(values[node]), expected.ravel(), MIN_SCALE)
        for node, expected in expected_values.items()
    ]
    expected_output = pool(reference_output)
    activated = apply_activation(spec.activation, pool(output))
    min_scale = 1 if spec.activation else MIN_SCALE
    comparisons.append(("its output", activated, expected_output, min_scale))
    for name, actual, expected, min_scale in comparisons:
        if not np.isfinite(expected).all():
            raise AtlasError(
                f"The model gives NaN or infinite values at {name}. Check the preprocessing, and "
                "whether training diverged."
            )
        errors = np.abs(actual - expected)
        if errors.max() <= reference.tolerance * max(min_scale, np.abs(expected).max()):
            continue
        # A model that is stochastic at inference has no single output to compare with.
        if np.array_equal(pool(reference.run(inputs, [])[0]), expected_output):
            raise AtlasError(
                f"The model gives {expected.flat[errors.argmax()]:.4g} at {name}, where convatlas, "
                f"running it layer by layer, gets {actual.flat[errors.argmax()]:.4g}. Nothing is "
                f"published. {reference.advice}"
            )
