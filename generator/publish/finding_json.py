"""Serialises findings with the keys that docs/report-json.md documents."""

from typing import Any

import numpy as np

from ..analysis.diagnosis.error_slices import ErrorSlice
from ..analysis.diagnosis.filter_findings import ClassSelectivity, DuplicateFilters, FlaggedFilters
from ..analysis.diagnosis.finding import Finding
from ..analysis.diagnosis.label_errors import LabelErrors
from ..analysis.diagnosis.near_duplicates import NearDuplicates
from ..analysis.diagnosis.prediction_findings import ConfusedClasses, NearChance
from ..analysis.diagnosis.regression import RegressionError
from ..analysis.diagnosis.shortcuts import Shortcut


def serialize_finding(finding: Finding, readable_indices: np.ndarray) -> dict[str, Any]:
    """Image indices become positions in the sorted `readable_indices`, which omits skipped ones."""
    return {"kind": finding.kind} | _serialize_evidence(finding, readable_indices)


def _serialize_evidence(finding: Finding, readable_indices: np.ndarray) -> dict[str, Any]:
    def reindex(images: int | list[int]) -> Any:
        return np.searchsorted(readable_indices, images).tolist()

    match finding:
        case NearChance():
            return {"accuracy": finding.accuracy, "chance": finding.chance}
        case Shortcut():
            return {
                "class": finding.class_,
                "cue": finding.category,
                "images": reindex(finding.images),
                "effect": finding.effect,
                "control": finding.control,
                "baseline": finding.baseline,
                "tested": finding.tested_count,
                "recall_with": finding.recall_with,
                "recall_without": finding.recall_without,
                "expected_accuracy": finding.expected_accuracy,
                "filters": [{"layer": ref.layer, "filter": ref.filter} for ref in finding.filters],
            }
        case ErrorSlice():
            return {
                "class": finding.class_,
                "images": reindex(finding.images),
                "accuracy": finding.accuracy,
                "elsewhere": finding.baseline_accuracy,
                "confirmed_on": finding.held_out_count,
                "confirmed_accuracy": finding.held_out_accuracy,
                "traits": finding.descriptions,
                "filters": [{"layer": ref.layer, "filter": ref.filter} for ref in finding.filters],
                "errors": finding.mean_errors,
            }
        case LabelErrors():
            return {
                "images": reindex(finding.images),
                "suggested": finding.suggested_labels,
                "chances": finding.error_probabilities,
                "memorised": finding.is_memorised,
                "precision": finding.precision,
            }
        case NearDuplicates():
            return {
                "groups": list(map(reindex, finding.groups)),
                "conflicting": finding.conflict_count,
                "in_training": [
                    {"image": reindex(leak.image), "training": leak.training_name}
                    for leak in finding.leaked
                ],
                "training_images": finding.training_image_count,
            }
        case RegressionError():
            return {
                "outputs": [
                    {
                        "mean_absolute": output.mean_absolute,
                        "root_mean_square": output.root_mean_square,
                        "bias": output.bias,
                        "baseline": output.baseline,
                    }
                    for output in finding.outputs
                ],
                "images": reindex(finding.images),
            }
        case ConfusedClasses():
            return {
                "pairs": [
                    {"true": pair.label, "predicted": pair.predicted, "count": pair.count}
                    for pair in finding.pairs
                ]
            }
        case FlaggedFilters():
            return {"layer": finding.layer, "filters": finding.filters}
        case DuplicateFilters():
            return {
                "layer": finding.layer,
                "filters": finding.filters,
                "correlation": finding.correlation,
            }
        case ClassSelectivity():
            return {
                "layers": finding.layers,
                "purity": finding.purity,
                "grows": finding.is_increasing,
            }
    raise NotImplementedError(f"No JSON keys are defined for the finding kind '{finding.kind}'.")
