"""Compares two studies of the same images."""

from dataclasses import dataclass, replace

import numpy as np

from ..analysis.comparison.filters import FilterComparison, match_filters
from ..analysis.comparison.findings import ComparedModel, FindingStatus, compare_findings
from ..analysis.comparison.predictions import PredictionComparison, compare_predictions
from ..cache import load_or_compute
from ..errors import AtlasError, find_name_index
from ..terminal import time_stage
from .context import StudyContext
from .scan import ScanResults, compute_scan_key, run_scan

MAX_CHANGE_THUMBNAILS = 300  # for each kind of change


@dataclass(frozen=True)
class Comparison:
    studies: list[str]  # [old name, new name]
    predictions: PredictionComparison
    statuses: list[FindingStatus]
    filters: FilterComparison | None


def resolve_pair(names: list[str], contexts: list[StudyContext]) -> list[StudyContext]:
    all_names = [context.name for context in contexts]
    old, new = pair = [contexts[find_name_index(name, all_names, "study")] for name in names]
    if old is new:
        raise AtlasError(f"'compare' names the study '{old.name}' twice.")
    if not (old.data.has_images and new.data.has_images and _share_images(old, new)):
        raise AtlasError(f"To be compared, '{old.name}' and '{new.name}' need the same 'images'.")
    return pair


def compare_studies(pair: list[StudyContext], scans: dict[StudyContext, ScanResults]) -> Comparison:
    old, new = (scans[context].predictions for context in pair)
    assert old and new
    classes = [c.data.main.labels.names[: c.network.task.class_count] for c in pair]

    def compare_internals() -> tuple[list[FindingStatus], FilterComparison | None]:
        sides = [
            ComparedModel(
                scans[c].findings, scans[c].skip_reasons, predictions, c.inputs, c.network
            )
            for c, predictions in zip(pair, (old, new), strict=True)
        ]
        matches = match_filters(run_scan(pair[0]), run_scan(pair[1]), pair[0].data.main.images)
        return list(compare_findings(sides)), matches

    with time_stage("compare"):
        return Comparison(
            [context.name for context in pair],
            compare_predictions(old, new, classes),
            *load_or_compute("comparison", list(map(compute_scan_key, pair)), compare_internals),
        )


def share_thumbnails(
    pairs: list[list[StudyContext]],
    comparisons: list[Comparison],
    scans: dict[StudyContext, ScanResults],
) -> dict[StudyContext, ScanResults]:
    """Gives the compared studies of one set the same thumbnails, so that they share files."""
    requests = [(c, scans[c].thumbnail_indices) for pair in pairs for c in pair] + [
        (old, np.array(images[:MAX_CHANGE_THUMBNAILS], int))
        for (old, _), changes in zip(pairs, (c.predictions for c in comparisons), strict=True)
        for images in (changes.fixed, changes.broken, changes.differing)
    ]
    updated = {}
    for context in (context for pair in pairs for context in pair):
        if (scan := scans[context]).details and scan.predictions:
            parts = [x for other, x in requests if x is not None and _share_images(context, other)]
            indices = np.intersect1d(np.concatenate(parts), scan.predictions.readable)
            updated[context] = replace(scan, thumbnail_indices=indices)
    return updated


def _share_images(first: StudyContext, second: StudyContext) -> bool:
    return first.data.main.images.content_digest == second.data.main.images.content_digest
