"""The registry of finding types, in page order."""

from dataclasses import replace

from ...terminal import time_stage
from . import filter_findings, prediction_findings
from .error_slices import ErrorSlice
from .finding import DetectorContext, Finding
from .label_errors import LabelErrors
from .near_duplicates import NearDuplicates
from .regression import RegressionError
from .shortcuts import Shortcut

# A detector may read the findings of those before it.
FINDING_TYPES: list[type[Finding]] = [
    prediction_findings.NearChance,
    Shortcut,
    ErrorSlice,
    LabelErrors,
    NearDuplicates,
    RegressionError,
    prediction_findings.ConfusedClasses,
    filter_findings.DeadFilters,
    filter_findings.SilentFilters,
    filter_findings.DuplicateFilters,
    filter_findings.BorderFilters,
    filter_findings.ClassSelectivity,
]


def run_detectors(context: DetectorContext) -> tuple[list[Finding], dict[str, str]]:
    """All findings, and the skip reason of each kind whose detector could not run."""
    predictions, findings, skip_reasons = context.predictions, list[Finding](), {}
    for detector in FINDING_TYPES:
        skip_reason = detector.get_skip_reason(context)
        labelled = predictions.labelled if detector is ErrorSlice else predictions.scored
        if detector.needs_labels and not len(labelled):
            has_classes = context.network.task.has_classes
            skip_reason = (
                "no label matches an output" if has_classes else "the outputs are not classes"
            )
        if not skip_reason:
            with time_stage(f"detect {detector.kind}"):
                findings += detector.detect(replace(context, findings=tuple(findings)))
                skip_reason = detector.describe_coverage_gap(context)
        if skip_reason:
            skip_reasons[detector.kind] = skip_reason
    return findings, skip_reasons
