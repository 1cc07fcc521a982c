"""The scan's forward pass. It reduces each feature map on the device, so that little leaves it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...backend import ArrayOps, Tensor
from ...settings import Precision
from ..heatmaps.cams import CAMS, SPATIAL_AXES, compute_contributions
from ..network import Network
from .spec import REGIONS, ScanSpec, get_filter_slices


class Argmaxes(NamedTuple):
    """A sparse [image, filter] array: the entries whose max activation exceeds its threshold."""

    images: Tensor
    filters: Tensor
    positions: Tensor
    neighborhoods: Tensor


class RegionVectors(NamedTuple):
    positions: Tensor  # [image, region]
    scales: Tensor  # [image, region]
    vectors: Tensor  # int8 [image, region, filter]


class Reduction(NamedTuple):
    logits: Tensor
    heatmaps: list[Tensor]  # for each branch: [image, prediction or label, row, column]
    contributions: Tensor  # [image, filter of the heat-map layer], to the prediction
    features: Tensor
    early_features: Tensor
    max_activations: Tensor
    argmaxes: Argmaxes
    sampled_activations: Tensor  # [sample, filter]
    regions: list[RegionVectors]  # for each concept layer


def compile_reduction(
    network: Network, spec: ScanSpec, precision: Precision
) -> Callable[..., Reduction]:
    backend, task, xp = network.backend, network.task, network.backend.xp
    nodes, cam = [layer.node for layer in spec.layers], CAMS[spec.method]

    def reduce_batch(
        pixels: Tensor, labels: Tensor, thresholds: Tensor, images: Tensor, fractions: Tensor
    ) -> Reduction:
        """`thresholds` is [image, filter]. Sample i is `fractions[i]` through `images[i]`'s map."""
        output, maps, backward = backend.forward(pixels, nodes, wrt=spec.heatmap.nodes)
        maxima, argmaxes, samples, regions = [], [], [], []
        for layer, values, span in zip(
            spec.layers, maps, get_filter_slices(spec.layers), strict=True
        ):
            row_maxima = xp.max(values, 2)
            maxima.append(xp.max(row_maxima, 1))
            entries = xp.argwhere(maxima[-1] > thresholds[:, span])
            located = _locate(xp, values, row_maxima, entries, spec.get_neighbor_offsets(layer))
            argmaxes.append((entries[:, 0], entries[:, 1] + span.start, *located))
            if layer in spec.concept_layers:
                regions.append(_select_region_vectors(xp, values))
            area = layer.grid[0] * layer.grid[1]
            rows = images * area + xp.astype(fractions * area, np.int32)
            samples.append(xp.gather(xp.reshape(values, (-1, layer.filter_count)), rows))

        logits = task.compute_logits(xp, output)
        targets = (task.select_targets(xp, logits, 1)[:, 0], labels)
        branches = [maps[nodes.index(node)] for node in spec.heatmap.nodes]
        gradients = zip(*(backward(task.create_target(xp, i)) for i in targets), strict=True)
        pairs = list(zip(branches, gradients, strict=True))
        return Reduction(
            logits,
            [xp.stack([cam(xp, values, g) for g in both], 1) for values, both in pairs],
            xp.concat([compute_contributions(xp, values, both[0]) for values, both in pairs], 1),
            xp.concat([xp.mean(values, SPATIAL_AXES) for values in branches], 1),
            xp.mean(maps[len(spec.early_layers) - 1], SPATIAL_AXES),
            xp.concat(maxima, 1),
            Argmaxes(*(xp.concat(parts, 0) for parts in zip(*argmaxes, strict=True))),
            xp.concat(samples, 1),
            regions,
        )

    return backend.compile(reduce_batch, precision)


def _locate(
    xp: ArrayOps, values: Tensor, row_maxima: Tensor, entries: Tensor, offsets: np.ndarray
) -> tuple[Tensor, Tensor]:
    """The argmax position and neighbourhood of each [image, filter] in `entries`.

    It searches the row maxima and then one row, which costs far less than a full argmax.
    """
    _, height, width, filter_count = values.shape
    image, channel = entries[:, :1], entries[:, 1:]

    def gather(source: Tensor, positions: Tensor) -> Tensor:
        return xp.gather(xp.reshape(source, [-1]), positions * filter_count + channel)

    row = xp.argmax(gather(row_maxima, image * height + xp.asarray(np.arange(height))), 1)[:, None]
    row_values = gather(values, (image * height + row) * width + xp.asarray(np.arange(width)))
    column = xp.argmax(row_values, 1)[:, None]
    rows = xp.clip(row + xp.asarray(offsets.repeat(len(offsets))), 0, height - 1)
    columns = xp.clip(column + xp.asarray(np.tile(offsets, len(offsets))), 0, width - 1)
    maximum = xp.max(row_values, 1, keepdims=True)
    neighbors = gather(values, (image * height + rows) * width + columns)
    is_active = xp.astype(neighbors >= maximum - abs(maximum) / 2, np.int64)
    bits = xp.asarray(2 ** np.arange(len(offsets) ** 2))
    return (row * width + column)[:, 0], xp.sum(is_active * bits, 1)


def _select_region_vectors(xp: ArrayOps, values: Tensor) -> RegionVectors:
    """In each of the map's regions, the activation vector with the largest norm, quantised."""
    _, height, width, filter_count = values.shape
    rows, columns = ((2 * np.arange(side) + 1) * REGIONS // (2 * side) for side in (height, width))
    masks = np.add.outer(rows * REGIONS, columns).ravel() == np.arange(REGIONS**2)[:, None]
    vectors = xp.reshape(values, (-1, height * width, filter_count))
    positions = xp.argmax(
        xp.where(xp.asarray(masks), xp.vecdot(vectors, vectors)[:, None], -1.0), 2
    )
    selected = xp.batch_gather(vectors, positions)
    scales = xp.max(abs(selected), 2) / 127 + 1e-30
    quantized = xp.astype(xp.round(selected / scales[..., None]), np.int8)
    return RegionVectors(positions, scales, quantized)
