"""Image embeddings, and approximate nearest-neighbour search in sub-quadratic time."""

import math

import numpy as np

from ..inputs.images.image_set import ImageSet
from .scanning.table import ScanTable
from .statistics import TopK, fit_spherical_k_means, l2_normalize

MAX_DIMENSIONS = 128
PCA_SAMPLE_SIZE = 2048
MAX_EXACT_SEARCH_SIZE = 4096


def compute_embedding(table: ScanTable, images: ImageSet) -> np.ndarray:
    """[image, dimension]: pooled features, centred, reduced by PCA if wide, and L2-normalised."""
    sample = table.columns.features.read(images.sample_indices(table.indices, PCA_SAMPLE_SIZE))
    mean = sample.mean(0)
    axes = _fit_randomized_pca(sample - mean) if len(mean) > MAX_DIMENSIONS else None
    embedding = np.zeros((len(images), len(mean) if axes is None else axes.shape[1]), np.float32)
    for indices, features in table.columns.features.iter_chunks():
        embedding[indices] = l2_normalize(
            features - mean if axes is None else (features - mean) @ axes
        )
    return embedding


def _fit_randomized_pca(centered: np.ndarray) -> np.ndarray:
    """[feature, dimension]: a basis of roughly the principal subspace, by two power iterations.

    scikit-learn's PCA gives another subspace, which changes up to a tenth of the neighbours.
    """
    axes = np.random.default_rng(0).standard_normal((centered.shape[1], MAX_DIMENSIONS), np.float32)
    for _ in range(2):
        axes = np.linalg.qr(centered.T @ (centered @ axes))[0]
    return axes


def find_nearest_neighbours(
    vectors: np.ndarray, indices: np.ndarray, k: int, probe_count: int = 12
) -> TopK:
    """For each row in `indices`, the `k` others there with the highest dot product; -1 pads.

    Above `MAX_EXACT_SEARCH_SIZE` rows it uses an inverted file index: a cluster's rows are compared
    only with rows that have its centroid among their `probe_count` nearest.
    """
    neighbours = TopK(np.full((len(vectors), k), -1, np.int32), np.zeros((len(vectors), k), "f"))
    blocks = [(chunk, indices) for chunk in np.array_split(indices, len(indices) // 512 + 1)]
    if len(indices) > MAX_EXACT_SEARCH_SIZE:
        cluster_count = int(math.sqrt(len(indices)))
        centroids = fit_spherical_k_means(
            vectors[indices[:: max(1, len(indices) // (32 * cluster_count))]], cluster_count
        )
        probes = np.concatenate(
            [
                TopK.from_scores(vectors[chunk] @ centroids.T, probe_count).index
                for chunk, _ in blocks
            ]
        )
        blocks = [
            (indices[probes[:, 0] == cluster], indices[(probes == cluster).any(1)])
            for cluster in range(cluster_count)
        ]
    for block, pool in blocks:
        keys = vectors[pool].T
        for queries in np.array_split(block, len(block) * len(pool) // 2**22 + 1):
            similarity = vectors[queries] @ keys
            similarity[np.arange(len(queries)), np.searchsorted(pool, queries)] = -np.inf
            top = TopK.from_scores(similarity, min(k, max(len(pool) - 1, 0)))
            neighbours.index[queries, : top.index.shape[1]] = pool[top.index]
            neighbours.value[queries, : top.index.shape[1]] = top.value
    return neighbours
