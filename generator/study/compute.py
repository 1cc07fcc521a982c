"""Runs the stages of a site's studies in order. Each comes from the cache if it can."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap

import numpy as np

from ..analysis.filters.circuits import trace_circuits
from ..analysis.filters.layer_statistics import LayerStatistics
from ..analysis.heatmaps.methods import get_default_method
from ..files import compute_digest
from ..settings import RecordedSettings
from ..terminal import time_stage
from .comparison import Comparison, compare_studies, share_thumbnails
from .context import StudyContext
from .disclosure import limit_disclosure
from .example_selection import compute_lead_stages
from .extras import compute_extras
from .notices import get_notices, get_skipped_files
from .photos import add_maps, explain_photos
from .results import ImageMetadata, ModelMetadata, Study, Thumbnails
from .scan import ScanResults, compute_scan_key, get_scan_results, run_scan


def compute_studies(
    contexts: list[StudyContext], pairs: list[list[StudyContext]]
) -> tuple[Iterator[Study], list[Comparison]]:
    """`pairs` are the studies to compare, each as [old, new]. The studies finish lazily."""
    scans = {context: get_scan_results(context) for context in contexts}
    scans |= limit_disclosure(scans)
    comparisons = [compare_studies(pair, scans) for pair in pairs]
    scans |= share_thumbnails(pairs, comparisons, scans)
    return starmap(_compute_study, scans.items()), comparisons


def _compute_study(context: StudyContext, scan: ScanResults) -> Study:
    settings, data, source = context.settings, context.data, context.source
    images, labels = data.main.images, data.main.labels
    thumbnails = _collect_thumbnails(context, scan)
    layers = _add_circuits(context, scan.layers)
    photos, photo_log = explain_photos(context, scan.predictions)
    extras = compute_extras(context, layers, scan.predictions, photos)

    recorded = settings.model_dump(include={*RecordedSettings.model_fields})
    recorded["precision"] = context.precision
    logs = [(images.names, scan.log), (data.photo_source.images.names, photo_log)]
    key = compute_digest(
        compute_scan_key(context),
        data.photo_source.content_digest,
        [len(photos), bool(data.photos)],
        recorded,
        labels.names,
        scan.thumbnail_indices,
        *(array for layer in layers for array in (layer.shown.image, layer.shown.cell)),
    )
    return Study(
        name=context.name,
        fingerprint=context.keys.fingerprint,
        key=key,
        settings=RecordedSettings.model_construct(**recorded),
        model=ModelMetadata(
            source.title,
            source.kind in ("file", "onnx", "code"),
            context.keys.model_hash,
            context.network.info,
            source.training_record,
        ),
        task=context.network.task,
        images=ImageMetadata(
            images.title,
            images.content_digest,
            images.names,
            labels,
            data.groups,
            images.pixel_range,
            images.is_cifar10,
            images.is_demo_tiles,
        ),
        names=labels.names[: labels.output_count if settings.patches_only else None],
        pipeline=context.pipeline,
        heatmap_layers=context.layers.heatmaps,
        default_method=get_default_method(context.network, context.layers.heatmap),
        predictions=scan.predictions,
        details=scan.details,
        thumbnails=thumbnails,
        layers=layers,
        concepts=scan.concepts,
        findings=scan.findings,
        skip_reasons=scan.skip_reasons,
        photos=add_maps(photos, extras.slow_maps),
        has_user_photos=bool(data.photos),
        stages=compute_lead_stages(context, photos) if data.photos else [],
        extras=extras,
        skipped=get_skipped_files(logs),
        file_notices=data.file_notices,
        notices=get_notices(context, logs),
    )


def _add_circuits(context: StudyContext, layers: list[LayerStatistics]) -> list[LayerStatistics]:
    network, graph = context.network, context.network.info.graph
    if not (context.settings.circuits and graph and len(layers) > 1):
        return layers
    with time_stage("circuits"):
        circuits = trace_circuits(
            network, graph, layers, context.inputs, context.keys.network, context.precision
        )
    return [replace(x, circuit=circuits.get(x.layer.name)) for x in layers]


def _collect_thumbnails(context: StudyContext, scan: ScanResults) -> Thumbnails | None:
    indices, predictions = scan.thumbnail_indices, scan.predictions
    if indices is None or not predictions:
        return None

    def collect_heatmaps() -> np.ndarray:
        table = run_scan(context)
        wrong = np.intersect1d(indices, np.intersect1d(predictions.mistakes, predictions.scored))
        # A record that was cached under another label lacks the map of the present one.
        is_stale = table.columns.label.read(wrong) != predictions.labels[wrong]
        heatmaps = context.scanner.rescan(wrong[is_stale]).columns.heatmaps.read(indices)
        heatmaps[~np.isin(indices, wrong), 1] = 0
        return heatmaps

    key = compute_digest(compute_scan_key(context), indices)
    return Thumbnails(indices, context.run_stage("heat maps", key, collect_heatmaps))
