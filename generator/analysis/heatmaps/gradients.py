"""Gradients of a task's targets, with respect to feature maps or to the input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...backend import INPUT_NODE, Tensor
from ...settings import Precision
from ...structure.layers import HeatmapLayer
from ..network import Network


class LayerGradients(NamedTuple):
    logits: np.ndarray  # [image, target]
    targets: np.ndarray  # [image, k]
    activations: list[np.ndarray]  # for each branch of each layer: [image, row, column, filter]
    gradients: list[np.ndarray]  # likewise, [image, k, row, column, filter]


@dataclass(frozen=True, eq=False)
class Gradients:
    """One forward pass, then one backward pass for each target."""

    network: Network
    layers: list[HeatmapLayer]
    top_k: int | None = None  # by default, as many targets as the task explains
    precision: Precision = "float32"

    def compute_layer_gradients(
        self, pixels: np.ndarray, extra_targets: np.ndarray | None = None
    ) -> LayerGradients:
        """For each image's `top_k` targets, and then its row of `extra_targets`."""
        extra_targets = np.empty((len(pixels), 0)) if extra_targets is None else extra_targets
        logits, targets, *arrays = self.network.map_batches(
            self._compiled_layer_gradients,
            pixels.astype(np.float32, copy=False),
            extra_targets.astype(np.int32),
        )
        count = len(arrays) // 2
        return LayerGradients(logits, targets, arrays[:count], arrays[count:])

    def compute_input_gradients(self, pixels: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
        """Logits, and [image, target, height, width, channel] for `targets`, in float32."""
        return self.network.map_batches(
            self._compiled_input_gradients,
            pixels.astype(np.float32, copy=False),
            np.tile(targets.astype(np.int32), (len(pixels), 1)),
        )

    @cached_property
    def _compiled_layer_gradients(self) -> Callable[..., Any]:
        backend, task, xp = self.network.backend, self.network.task, self.network.backend.xp
        nodes = [node for layer in self.layers for node in layer.nodes]
        top_k = max(1, min(self.top_k or task.explained_count, task.target_count))

        def compute(pixels: Tensor, extra_targets: Tensor) -> list[Tensor]:
            output, activations, backward = backend.forward(pixels, nodes, wrt=nodes)
            logits = task.compute_logits(xp, output)
            targets = xp.concat([task.select_targets(xp, logits, top_k), extra_targets], 1)
            # A loop traces the backward pass once, however many targets there are.
            by_target = xp.map(
                lambda indices: backward(task.create_target(xp, indices)),
                xp.permute_dims(targets, (1, 0)),
                len(nodes),
            )
            gradients = [xp.permute_dims(x, (1, 0, 2, 3, 4)) for x in by_target]
            return [logits, targets, *activations, *gradients]

        return backend.compile(compute, self.precision)

    @cached_property
    def _compiled_input_gradients(self) -> Callable[..., Any]:
        backend, task, xp = self.network.backend, self.network.task, self.network.backend.xp

        def compute(pixels: Tensor, targets: Tensor) -> list[Tensor]:
            output, _, backward = backend.forward(pixels, wrt=[INPUT_NODE])
            # Unrolled: inside a loop, max pooling recomputes its argmax for each target.
            columns = (targets[:, index] for index in range(targets.shape[1]))
            gradients = [backward(task.create_target(xp, indices))[0] for indices in columns]
            return [task.compute_logits(xp, output), xp.stack(gradients, 1)]

        return backend.compile(compute)
