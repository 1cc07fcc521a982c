"""Writes report.json, with the keys that docs/report-json.md documents."""

import json
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ..analysis.diagnosis.registry import FINDING_TYPES
from ..analysis.diagnosis.robustness import Robustness
from ..analysis.filters.layer_statistics import LayerStatistics
from ..analysis.filters.patches import Patches
from ..analysis.heatmaps.faithfulness import Faithfulness
from ..analysis.tasks.predictions import Predictions
from ..study.results import Photo, Study
from .finding_json import serialize_finding

FORMAT_VERSION = 1


def get_versions() -> dict[str, str]:
    libraries = ("convatlas", "tensorflow", "keras", "numpy", "pillow")
    return {name: version(name) for name in libraries} | {"python": platform.python_version()}


def write_report(studies: list[Study], comparisons: list[dict[str, Any]], path: Path) -> None:
    report = {
        "format": FORMAT_VERSION,
        "versions": get_versions(),
        "studies": list(map(_serialize_study, studies)),
        "comparisons": comparisons,
    }
    text = json.dumps(report, separators=(",", ":"), allow_nan=False)
    path.write_text(f"{text}\n", encoding="ascii")


def _serialize_study(study: Study) -> dict[str, Any]:
    predictions, extras = study.predictions, study.extras
    config, resize_config = study.pipeline.config, study.pipeline.resize_config
    readable = predictions.readable if predictions else np.zeros(0, int)
    return {
        "name": study.name,
        "fingerprint": study.fingerprint,
        "model": {"title": study.model.title, "hash": study.model.hash, "head": study.task.kind},
        "data": {"title": study.images.title, "hash": study.images.hash},
        "settings": {
            **study.settings.model_dump(),
            "preprocess": config.preprocess,
            "channels": config.channels,
            "interpolation": config.interpolation,
            "resize": resize_config.resize,
            "crop_pct": resize_config.crop_pct,
            "pixel_range": study.images.pixel_range,
            "size": resize_config.shape[:2],
            "heatmap_layer": study.heatmap_layer.output_name,
        },
        "classes": study.target_names,
        "accuracy": None,
        "mean_error": None,
        **(predictions.metrics if predictions else {}),
        "images": [study.images.names[index] for index in readable],
        "per_image": predictions and _serialize_per_image(predictions),
        "skipped": [{"image": name, "reason": reason} for name, reason in study.skipped.items()],
        "notices": study.file_notices + study.notices,
        "layers": [_serialize_layer(study, statistics, readable) for statistics in study.layers],
        "photos": [_serialize_photo(study, photo) for photo in study.photos],
        "findings": [serialize_finding(finding, readable) for finding in study.findings],
        "unchecked": {
            kind.kind: study.skip_reasons[kind.kind]
            for kind in FINDING_TYPES
            if kind.check_name and kind.kind in study.skip_reasons
        },
        "trust": extras.faithfulness and _serialize_faithfulness(extras.faithfulness),
        "robustness": extras.robustness and _serialize_robustness(extras.robustness),
    }


def _serialize_per_image(predictions: Predictions) -> dict[str, Any]:
    readable, arrays = predictions.readable, predictions.task.get_per_image(predictions)
    return {
        "label": np.ma.masked_less(predictions.labels[readable], 0).tolist(),
        "predicted": [None] * len(readable),
        "probability": [None] * len(readable),
    } | {key: array[readable].tolist() for key, array in arrays.items()}


def _serialize_faithfulness(faithfulness: Faithfulness) -> dict[str, Any]:
    return {
        "photos": faithfulness.image_count,
        "enough": faithfulness.has_enough_images,
        "clear_winner": faithfulness.has_clear_winner,
        "methods": [
            {
                "method": row.method,
                "score": row.score,
                "margin": row.margin,
                "deletion": row.deletion,
                "insertion": row.insertion,
                "curves": row.curves,
                "beats": row.beaten_baselines,
                "similarity": row.similarity,
            }
            for row in faithfulness.methods
        ],
        "quick": faithfulness.single_pass and _serialize_faithfulness(faithfulness.single_pass),
    }


def _serialize_robustness(robustness: Robustness) -> dict[str, Any]:
    return {
        "images": robustness.image_count,
        "labelled": robustness.has_labels,
        "clean": robustness.clean_accuracy,
        "changes": [
            {"change": curve.corruption, "levels": curve.levels, "accuracy": curve.accuracy}
            for curve in robustness.curves
        ],
    }


def _serialize_layer(
    study: Study, statistics: LayerStatistics, readable: np.ndarray
) -> dict[str, Any]:
    layer = statistics.layer
    concepts = (
        {
            "top": _serialize_top(concept.statistics.top, readable),
            "filters": circuit.channel.tolist(),
        }
        for concept in study.concepts
        if concept.statistics.layer.node == layer.node and (circuit := concept.statistics.circuit)
    )
    return {
        "name": layer.name,
        "output": layer.output_name,
        **dict(zip(("field", "stride", "offset"), layer.receptive_field.to_lists(), strict=True)),
        "top": _serialize_top(statistics.top, readable),
        "concepts": next(concepts, None),
    }


def _serialize_top(top: Patches, readable: np.ndarray) -> dict[str, Any]:
    columns = {"image": np.searchsorted(readable, top.image), "value": top.value, "cell": top.cell}
    return {
        key: [row[:count] for row, count in zip(values.tolist(), top.counts, strict=True)]
        for key, values in columns.items()
    }


def _serialize_photo(study: Study, photo: Photo) -> dict[str, Any]:
    explanation, key = photo.explanation, "probability" if study.task.has_classes else "value"
    ranked = list(zip(explanation.targets.tolist(), explanation.scores.tolist(), strict=True))
    return {
        "image": photo.name,
        "predictions": [
            {"index": index, "label": study.names[index], "probability": None} | {key: score}
            for index, score in ranked[: study.task.explained_count]
        ],
        "layer": study.heatmap_layer.output_name,
        "maps": {method: maps[0].tolist() for method, maps in explanation.main.maps.items()},
        "filters": [
            contributor.filter for row in explanation.main.contributors[:1] for contributor in row
        ],
    }
