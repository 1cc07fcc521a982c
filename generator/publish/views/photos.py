"""Data for the photo view: heat maps by layer and method."""

from collections.abc import Iterator

from ...analysis.heatmaps.explanation import LayerMaps
from ...drawing import heatmaps
from ...study.results import Photo, Study
from ..section import Section
from .script import Json, encode_uint8, round_values


def iter_photo_data(section: Section) -> Iterator[tuple[str, object]]:
    for index, photo in enumerate(section.study.photos):
        explanation = photo.explanation
        yield (
            f"photo-{index}",
            {
                "inputBox": photo.input_box.tolist(),
                "label": photo.label,
                "targets": explanation.targets.tolist(),
                "scores": round_values(explanation.scores),
                "layers": [
                    _serialize_layer(section.study, photo, *entry)
                    for entry in enumerate(explanation.layers)
                ],
            },
        )


def _serialize_layer(study: Study, photo: Photo, depth: int, layer_maps: LayerMaps) -> Json:
    return {
        "maps": {
            m: _serialize_maps(heatmaps.build_photo_maps(study, photo, m, depth))
            for m in layer_maps.maps
        },
        "contributors": [
            [
                {
                    "filter": contributor.filter,
                    "share": contributor.fraction,
                    "map": _serialize_maps(
                        heatmaps.build_filter_map(study, photo, contributor.map, depth)
                    ),
                }
                for contributor in row
            ]
            for row in layer_maps.contributors
        ],
        "strongest": layer_maps.top_filters.index.tolist(),
        "strongestValues": round_values(layer_maps.top_filters.value),
    }


def _serialize_maps(maps: heatmaps.HeatMaps) -> Json:
    return {
        "grid": maps.values.shape[1:],
        "extent": maps.extent.tolist(),
        "scales": maps.scales,
        "levels": encode_uint8(maps.normalized),
    }
