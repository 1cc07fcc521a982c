"""Data for the image table and, in shards, the per-image view."""

import base64
from collections.abc import Iterator

import numpy as np

from ...analysis.filters.concepts import Concepts
from ...analysis.scanning.spec import REGIONS
from ...study.thumbnail_selection import MAX_DETAILED_IMAGES
from ..section import Section
from .script import encode_uint8, round_values

TOP_PREDICTION_COUNT = 5
MAX_SHARD_COUNT, MIN_SHARD_SIZE = 200, 64


def compute_shard_size(image_count: int) -> int:
    return max(MIN_SHARD_SIZE, -(-image_count // MAX_SHARD_COUNT))


def iter_image_data(section: Section) -> Iterator[tuple[str, object]]:
    study = section.study
    predictions, details, thumbnails = study.predictions, study.details, study.thumbnails
    if not (predictions and details and thumbnails):
        return
    names, size = study.images.names, compute_shard_size(len(study.images.names))
    table = {
        "name": names,
        "label": np.where(
            predictions.labels >= 0, predictions.labels, study.images.groups
        ).tolist(),
        "answer": predictions.predicted.tolist(),
        "score": round_values(predictions.confidence),
        "picture": section.thumbnail_indices[:-1].tolist(),
    }
    if predictions.label_values is not None:
        for key, values in {"truth": predictions.label_values, "error": predictions.errors}.items():
            table[key] = np.ma.array(round_values(values), mask=~np.isfinite(values)).tolist()
    groups = [
        {"key": key, "title": title, "images": images}
        for key, (title, images) in section.image_groups.items()
    ]
    yield "images", {"table": table, "groups": groups}

    target_count = TOP_PREDICTION_COUNT if study.task.is_ranked else study.task.target_count
    for shard, start in enumerate(range(0, len(names), size)):
        span = slice(start, start + size)
        detail_columns = {
            "targets": predictions.top_k.index[span, :target_count].tolist(),
            "scores": round_values(predictions.top_k.value[span, :target_count]),
            "filters": details.contributors.index[span].tolist(),
            "shares": round_values(details.contributors.value[span]),
            "alike": details.neighbours[span].tolist(),
        }
        if len(names) > MAX_DETAILED_IMAGES:
            has_thumbnail = (section.thumbnail_indices[:-1][span] >= 0).tolist()
            detail_columns = {
                key: [row if keep else [] for row, keep in zip(column, has_thumbnail, strict=True)]
                for key, column in detail_columns.items()
            }
        yield (
            f"images-{shard}",
            {key: column[span] for key, column in table.items()} | detail_columns,
        )

    for shard, start in enumerate(range(0, len(thumbnails.indices), size)):
        maps = thumbnails.heatmaps[start : start + size]
        maxima = maps.max((1, 2, 3), keepdims=True)
        normalized = np.maximum(maps, 0) / np.where(maxima > 0, maxima, np.inf)
        yield (
            f"maps-{shard}",
            {"grid": maps.shape[2:], "levels": list(map(encode_uint8, normalized))},
        )
        packed = [
            _encode_regions(concepts, thumbnails.indices[start : start + size])
            for concepts in study.concepts
        ]
        if packed:
            width = study.concepts[0].regions.shape[2] + 1
            yield f"spots-{shard}", {"side": REGIONS, "width": width, "packed": packed}


def _encode_regions(concepts: Concepts, images: np.ndarray) -> list[str]:
    """Per image, base64 of uint16 [region, (row, column, concept, *filters)]."""
    layer, regions = concepts.statistics.layer, concepts.regions[images]
    centers = layer.receptive_field.get_center(
        np.stack(np.divmod(regions[..., 0], layer.grid[1]), -1)
    )
    table = np.concatenate([centers.clip(0), regions[..., 1:]], 2).astype("<u2")
    return [base64.b64encode(image.tobytes()).decode() for image in table]
