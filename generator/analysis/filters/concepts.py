"""Concepts: k-means centres of a layer's activation vectors, less polysemantic than its filters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...inputs.images.image_set import ImageSet
from ...structure.layers import Layer
from ..scanning.spec import REGIONS, get_filter_slices
from ..scanning.table import ActivationTable, Column, ScanTable
from ..statistics import TopK, fit_spherical_k_means, l2_normalize
from .activation_statistics import compute_statistics, rank_images
from .layer_statistics import Circuit, LayerStatistics, compute_layer_statistics

MIN_CONCEPTS, MAX_CONCEPTS, IMAGES_PER_CONCEPT = 8, 48, 6
MAX_FITTED_IMAGES = 1000
COSINE_EXPONENT = 3
TOP_K, FILTERS_PER_REGION = 6, 3
CHUNK_SIZE = 4096


@dataclass(frozen=True)
class Concepts:
    """One layer's concepts. `statistics` treats them as filters; its circuit has their filters."""

    statistics: LayerStatistics
    classes: np.ndarray  # the classes that the network predicts
    reliance: TopK  # for each of those: concepts, by their fraction of its heat maps
    regions: np.ndarray  # [image, region, (position, concept, *top filters)]


def find_concepts(
    table: ScanTable, groups: np.ndarray, top_k: int, images: ImageSet
) -> Iterator[Concepts]:
    """`groups` has each image's class, or -1."""
    if len(table.indices) < MIN_CONCEPTS * IMAGES_PER_CONCEPT:
        return
    sample = images.sample_indices(table.indices, MAX_FITTED_IMAGES)
    for index, layer in enumerate(table.spec.concept_layers):
        centres, assignments, scores = _cluster_regions(table, index, sample)
        activations = _create_activation_table(table, layer, len(centres), assignments, scores)
        (statistics,) = compute_statistics(activations, rank_images(activations, top_k), groups)
        filters = TopK.from_scores(centres, TOP_K)
        nodes = np.full_like(filters.index, layer.node)
        circuit = Circuit(filters.index[:, :0], nodes, filters.index, filters.value)
        layer_statistics = compute_layer_statistics(statistics, groups, top_k)
        reliance = _compute_reliance(table, layer, len(centres), assignments)
        yield Concepts(replace(layer_statistics, circuit=circuit), *reliance, assignments)


def _cluster_regions(
    table: ScanTable, index: int, sample: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fits concept layer `index` on `sample`: centres, assignments and [image, region] scores."""
    layer = table.spec.concept_layers[index]
    span = get_filter_slices(table.spec.concept_layers)[index]
    column = table.slice_columns(span).region_vectors

    def dequantize(quantized: np.ndarray, images: np.ndarray) -> np.ndarray:
        return quantized * table.columns.region_scales.read(images)[..., index, None]

    count = min(MAX_CONCEPTS, layer.filter_count // 2, len(table.indices) // IMAGES_PER_CONCEPT)
    vectors = dequantize(column.read(sample), sample)
    mean = vectors.mean((0, 1))
    centres = fit_spherical_k_means(l2_normalize(vectors - mean).reshape(-1, len(mean)), count, 10)

    dtype = np.min_scalar_type(max(math.prod(layer.grid), layer.filter_count))
    scores = np.zeros((len(table.rows), REGIONS**2), np.float32)
    assignments = np.zeros((*scores.shape, 2 + FILTERS_PER_REGION), dtype)
    assignments[..., 0] = table.columns.region_positions.read_all()[..., index]
    for images, quantized in column.iter_chunks():
        centred = dequantize(quantized, images) - mean
        norms = np.sqrt(np.einsum("irf,irf->ir", centred, centred)) + 1e-30
        projections = np.tensordot(centred, centres, (2, 1))
        assignments[images, :, 1] = projections.argmax(2)
        # By the projection alone, the largest vectors would lead however low their cosine.
        scores[images] = norms * (projections.max(2) / norms).clip(0) ** COSINE_EXPONENT
        for rank in range(FILTERS_PER_REGION):
            assignments[images, :, 2 + rank] = top_filter = quantized.argmax(2)
            np.put_along_axis(quantized, top_filter[..., None], -128, 2)
    return centres, assignments, scores


def _create_activation_table(
    table: ScanTable, layer: Layer, count: int, assignments: np.ndarray, scores: np.ndarray
) -> ActivationTable:
    """A region activates only its nearest concept."""

    def compute_maxima(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        maxima = np.zeros((len(images), count), np.float32)
        positions, rows = np.ones(maxima.shape, np.uint32), np.arange(len(images))
        for regions in scores[images].argsort(1).T:  # the highest is written last
            position, concept = assignments[images, regions, :2].T
            maxima[rows, concept] = scores[images, regions]
            positions[rows, concept] = position + 1
        return maxima, positions

    is_nearest = assignments[table.sample, :, 1, None] == np.arange(count)
    is_readable = table.rows >= 0
    return ActivationTable(
        [replace(layer, filter_count=count, is_rectified=True)],
        np.zeros(count, np.float32),
        Column(lambda images: compute_maxima(images)[0], is_readable, CHUNK_SIZE),
        Column(lambda images: compute_maxima(images)[1], is_readable, CHUNK_SIZE),
        Column(lambda images: np.zeros((len(images), count), np.uint32), is_readable, CHUNK_SIZE),
        table.sample,
        lambda: (is_nearest * scores[table.sample, :, None]).reshape(-1, count),
    )


def _compute_reliance(
    table: ScanTable, layer: Layer, count: int, assignments: np.ndarray
) -> tuple[np.ndarray, TopK]:
    """Each image splits one vote among its regions, by its prediction's heat map at each."""
    spec, size, grid = table.spec, table.spec.input_shape[:2], np.array(table.spec.heatmap_grid)
    predicted = table.slice_columns(slice(1)).targets.read_all()[:, 0]
    classes = np.unique(predicted[table.indices])
    votes = np.zeros((len(classes), count))
    corner, extent = spec.heatmap.receptive_field.get_extent(spec.heatmap.grid, size)
    for images, maps in table.columns.heatmaps.iter_chunks():
        positions, concepts = np.moveaxis(assignments[images, :, :2], 2, 0)
        centres = (
            layer.receptive_field.get_center(np.stack(np.divmod(positions, layer.grid[1]), -1))
            / size
        )
        row, column = np.moveaxis(((centres - corner) / extent * grid).clip(0, grid - 1), 2, 0)
        attributions = maps[np.arange(len(images))[:, None], 0, row.astype(int), column.astype(int)]
        fractions = attributions / np.maximum(attributions.sum(1, keepdims=True), 1e-30)
        np.add.at(votes, (np.searchsorted(classes, predicted[images, None]), concepts), fractions)
    return classes, TopK.from_scores(votes / np.maximum(votes.sum(1, keepdims=True), 1e-30), TOP_K)
