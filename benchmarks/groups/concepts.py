"""Patch coherence of concepts, compared with that of the same layer's filters."""

from collections.abc import Iterator

import numpy as np

from benchmarks.model import BenchmarkModel
from benchmarks.peers.remote import Peer
from benchmarks.table import Row
from benchmarks.workload import Workload
from convatlas.analysis.filters.layer_statistics import LayerStatistics
from convatlas.analysis.filters.patches import iter_patches
from convatlas.analysis.scanning.image_cache import ImageCache
from convatlas.analysis.statistics import l2_normalize
from convatlas.inputs.images.discovery import find_image_files
from convatlas.study.scan import get_scan_results

MIN_COHERENCE_RATIO = 1.5


def run_benchmarks(workload: Workload) -> Iterator[Row]:
    datasets = {
        "resnet18": workload.sample_photos(workload.get_size(500, 100)),
        "cifar10-cnn": workload.cifar_jpegs,
    }
    with Peer("DINOv2") as embedder:
        for name, directory in datasets.items():
            model = BenchmarkModel(name, workload.temp_directory)
            context = model.make_context(find_image_files(directory))
            scanned = get_scan_results(context)
            statistics_by_node = {
                statistics.layer.node: statistics for statistics in scanned.layers
            }
            for concepts in scanned.concepts:
                layer = concepts.statistics.layer
                concept_score, filter_score = (
                    _compute_coherence(
                        embedder, statistics, context.inputs, workload.get_size(48, 2)
                    )
                    for statistics in (concepts.statistics, statistics_by_node[layer.node])
                )
                yield Row(
                    f"Mean cosine within a mosaic, by DINOv2: {model.title}, {layer.name}",
                    f"concepts: {concept_score:.3f}",
                    f"filters: {filter_score:.3f}",
                    f"{concept_score / filter_score:.2f}x",
                    f"at least {MIN_COHERENCE_RATIO}x",
                    concept_score >= MIN_COHERENCE_RATIO * filter_score,
                )


def _compute_coherence(
    embedder: Peer, statistics: LayerStatistics, inputs: ImageCache, max_count: int
) -> float:
    """Mean cosine similarity of centred embeddings within up to `max_count` random full mosaics."""
    full_mosaics = np.flatnonzero(statistics.top.counts == statistics.top_k)
    sample = np.random.default_rng(0).permutation(full_mosaics)[:max_count]
    patches = iter_patches(
        inputs,
        statistics.layer.receptive_field,
        statistics.top.image[sample],
        statistics.top.cell[sample],
    )
    embeddings = embedder.make_job("prepare_embeddings", patches=np.stack(list(patches)))().result
    vectors = l2_normalize(embeddings - embeddings.mean(0)).reshape(
        len(sample), statistics.top_k, -1
    )
    cosines = vectors @ vectors.swapaxes(1, 2)
    return float(cosines[:, ~np.eye(statistics.top_k, dtype=bool)].mean())
