"""The input of every attribution method: one image with its activations and gradients."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...structure.layers import HeatmapLayer
from ..network import Network
from .gradients import Gradients

PERTURBATION_BATCH_SIZE = 64


@dataclass(frozen=True)
class AttributionContext:
    """One image at one branch of `layer`."""

    pixels: np.ndarray
    targets: np.ndarray
    logits: np.ndarray
    activation: np.ndarray  # [row, column, filter]
    gradient: np.ndarray  # [target, row, column, filter]
    extent: np.ndarray
    gradients: Gradients
    layer: HeatmapLayer
    other_branches: tuple[AttributionContext, ...] = ()

    @property
    def network(self) -> Network:
        return self.gradients.network

    @property
    def branches(self) -> tuple[AttributionContext, ...]:
        return (self, *self.other_branches)

    def compute_perturbed_logits(
        self, count: int, perturb: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """[i, target] for the images `perturb(i)`, which are built a batch at a time."""
        size = PERTURBATION_BATCH_SIZE
        batches = (range(count)[start : start + size] for start in range(0, count, size))
        logits = [self.network.compute_logits(np.stack([*map(perturb, b)])) for b in batches]
        return np.concatenate(logits)[:, self.targets]


def create_contexts(
    gradients: Gradients, pixels: np.ndarray, labels: np.ndarray | None = None
) -> Iterator[list[AttributionContext]]:
    """For each image, one context per layer. Its targets are the top ones, then its label."""
    extra_targets = labels[:, None] if labels is not None and (labels >= 0).any() else None
    result = gradients.compute_layer_gradients(pixels, extra_targets)
    for image, targets in enumerate(result.targets):
        count = len(targets) if gradients.network.task.target_count else 0
        if extra_targets is not None and targets[-1] in (-1, *targets[:-1]):
            count -= 1
        contexts, arrays = [], zip(result.activations, result.gradients, strict=True)
        for layer in gradients.layers:
            first, *others = (
                AttributionContext(
                    pixels[image].astype(np.float32, copy=False),
                    targets[:count],
                    result.logits[image],
                    activation[image],
                    gradient[image, :count],
                    branch.receptive_field.get_extent(branch.grid, pixels.shape[1:]),
                    gradients,
                    layer,
                )
                for branch, (activation, gradient) in zip(layer.branches, arrays, strict=False)
            )
            contexts.append(replace(first, other_branches=tuple(others)))
        yield contexts
