"""Scans a study's images, and runs the analyses that read the scan."""

from dataclasses import dataclass, field, replace

import numpy as np

from ..analysis.budget import LAPTOP_OPERATIONS_PER_MINUTE
from ..analysis.diagnosis.finding import DetectorContext, Finding
from ..analysis.diagnosis.label_order import check_label_order
from ..analysis.diagnosis.registry import run_detectors
from ..analysis.filters.activation_statistics import (
    ActivationStatistics,
    compute_statistics,
    find_unlocated_images,
    rank_images,
)
from ..analysis.filters.concepts import Concepts, find_concepts
from ..analysis.filters.disclosure_limit import CANDIDATES_PER_RANK
from ..analysis.filters.galleries import score_patch_coherence
from ..analysis.filters.layer_statistics import LayerStatistics, compute_layer_statistics
from ..analysis.neighbours import compute_embedding, find_nearest_neighbours
from ..analysis.scanning.table import ScanTable
from ..analysis.scanning.validation import select_extreme_images
from ..analysis.statistics import TopK
from ..analysis.tasks.predictions import Predictions
from ..cache import load_or_compute
from ..errors import format_option
from ..files import compute_digest
from ..inputs.images.image_set import DecodeLog
from ..terminal import log_message, time_stage
from .context import StudyContext, get_bfloat16_skip_reason
from .results import ImageDetails
from .thumbnail_selection import select_class_examples, select_thumbnails

NEIGHBOR_COUNT, SHOWN_NEIGHBOR_COUNT = 20, 6
LONG_SCAN_MINUTES = 2


@dataclass(frozen=True)
class ScanResults:
    """Empty for a study of photos alone."""

    predictions: Predictions | None = None
    layers: list[LayerStatistics] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    skip_reasons: dict[str, str] = field(default_factory=dict)
    log: DecodeLog = field(default_factory=DecodeLog)
    # With `patches_only`, these stay empty.
    concepts: list[Concepts] = field(default_factory=list)
    details: ImageDetails | None = None
    thumbnail_indices: np.ndarray | None = None


def compute_scan_key(context: StudyContext) -> str:
    data, layers = context.data, context.layers
    return compute_digest(
        context.keys.network,
        context.precision,
        data.main.content_digest,
        data.training and data.training.content_digest,
        [layer.node for layer in layers.scanned],
        layers.heatmap.nodes,
        context.settings.top,
        context.settings.patches_only,
    )


def get_scan_results(context: StudyContext) -> ScanResults:
    if not context.data.has_images:
        return ScanResults()
    return load_or_compute("scan", compute_scan_key(context), lambda: _analyze(context))


def run_scan(context: StudyContext) -> ScanTable:
    """Runs the network only on the images that have no cached record."""
    scanner, network = context.scanner, context.network
    minutes = scanner.missing_count * network.info.cost / LAPTOP_OPERATIONS_PER_MINUTE
    is_slow = minutes > LONG_SCAN_MINUTES and context.precision == "float32"
    if is_slow and not get_bfloat16_skip_reason(network.task):
        log_message(
            f"This scan will take minutes. On this CPU, {format_option('precision', 'bfloat16')} "
            "is quicker."
        )
    with time_stage("scan"):
        return scanner.scan(_get_candidate_count(context))


def check_study_label_order(
    context: StudyContext, images: np.ndarray, predicted: np.ndarray
) -> None:
    option, pipeline = format_option("channels", "bgr"), context.pipeline
    hint = f"Swapped colours can do this too: a model trained through OpenCV needs {option}."
    may_be_bgr = pipeline.reasons["channels"] == "default" and pipeline.resize_config.shape[2] == 3
    check_label_order(context.data.main.labels, images, predicted, hint * may_be_bgr)


def _get_candidate_count(context: StudyContext) -> int:
    return context.settings.top * (CANDIDATES_PER_RANK if context.settings.patches_only else 1)


def _analyze(context: StudyContext) -> ScanResults:
    data, top_k, table = context.data, context.settings.top, run_scan(context)
    predictions = _read_predictions(context, table)
    with time_stage("rank the images"):
        top = rank_images(table.activations, _get_candidate_count(context))
        table = context.scanner.rescan(find_unlocated_images(table.activations, top))
    with time_stage("find nearest neighbours"):
        embedding = compute_embedding(table, data.main.images)
        neighbors = find_nearest_neighbours(embedding, table.indices, NEIGHBOR_COUNT)
    with time_stage("describe the filters"):
        activations = compute_statistics(table.activations, top, data.groups)
        layers = [_describe_layer(context, statistics, embedding) for statistics in activations]
    _validate_extreme_images(context, predictions, layers)
    findings, skip_reasons = run_detectors(
        DetectorContext(
            predictions,
            layers,
            activations,
            table,
            embedding,
            neighbors,
            context.inputs,
            context.network,
            data.training,
        )
    )
    if context.settings.patches_only:
        return ScanResults(predictions, layers, findings, skip_reasons, table.log)

    with time_stage("find concepts"):
        concepts = [
            replace(
                layer, statistics=score_patch_coherence(layer.statistics, context.inputs, embedding)
            )
            for layer in find_concepts(table, data.groups, top_k, data.main.images)
        ]
    examples, columns = select_class_examples(table.indices, data.groups), table.columns
    required = [*predictions.select_examples(), *(i for row in examples.values() for i in row)]
    thumbnails = select_thumbnails(
        table.spec,
        layers + [layer.statistics for layer in concepts],
        findings,
        predictions,
        required,
        data.main.images.hash_order,
    )
    contributors = TopK(columns.contributors.read_all(), columns.contributions.read_all())
    details = ImageDetails(contributors, neighbors.index[:, :SHOWN_NEIGHBOR_COUNT], examples)
    return ScanResults(
        predictions, layers, findings, skip_reasons, table.log, concepts, details, thumbnails
    )


def _read_predictions(context: StudyContext, table: ScanTable) -> Predictions:
    labels, columns = context.data.main.labels, table.columns
    targets = np.where(table.rows[:, None] >= 0, columns.targets.read_all(), -1)
    check_study_label_order(context, table.indices, targets[table.indices, 0])
    return Predictions(
        context.network.task,
        labels.resolve_ground_truth(np.arange(len(targets)), targets[:, 0]),
        TopK(targets, columns.scores.read_all()),
        labels.values,
    )


def _describe_layer(
    context: StudyContext, activations: ActivationStatistics, embedding: np.ndarray
) -> LayerStatistics:
    layer, network = activations.layer, context.network
    statistics = compute_layer_statistics(activations, context.data.groups, context.settings.top)
    if context.settings.patches_only:
        statistics = replace(statistics, shown=activations.top, quantile_patches=None)
    else:
        statistics = score_patch_coherence(statistics, context.inputs, embedding)
    graph, is_first = network.info.graph, layer is network.info.layers[0]
    if not (is_first and graph and graph.nodes[layer.start_node].kind == "Conv2D"):
        return statistics
    node = layer.start_node
    kernel = context.run_stage("kernel", node, lambda: network.backend.get_kernel(node))
    return replace(statistics, kernel=kernel if kernel.shape[2] in (1, 3) else None)


def _validate_extreme_images(
    context: StudyContext, predictions: Predictions, layers: list[LayerStatistics]
) -> None:
    """A conversion error may show only at large activations, or where outputs are unsaturated."""
    images, top_patches = context.data.main.images, [layer.top for layer in layers]
    indices = select_extreme_images(predictions.readable, predictions.confidence, top_patches)

    def validate() -> bool:
        context.network.validate(images.read_batch(indices, context.pipeline.resize_config).pixels)
        return True

    context.run_stage("validation", [images.digests[index] for index in indices], validate)
