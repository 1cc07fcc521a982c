"""The study-wide data that every view loads, and the list of all data scripts."""

from collections.abc import Iterator

from ...analysis.filters.layer_statistics import QUANTILES
from ...analysis.filters.patches import ACTIVATION_MASK_SIZE, compute_mask_stride
from ...analysis.heatmaps.methods import METHODS
from ...drawing import heatmaps
from ...drawing.mosaics import plan_kernel_sheets
from ..section import LayerPage, Section
from .classes import iter_class_data
from .filters import FILTERS_PER_SHARD, iter_filter_data
from .images import compute_shard_size, iter_image_data
from .photos import iter_photo_data
from .script import Json, encode_script


def iter_view_scripts(section: Section) -> Iterator[tuple[str, bytes]]:
    for iter_data in (iter_filter_data, iter_class_data, iter_image_data, iter_photo_data):
        yield from (encode_script(name, data) for name, data in iter_data(section))


def build_study_data(section: Section) -> Json:
    study, shape = section.study, section.study.input_shape
    return {
        "slug": section.slug,
        "shape": shape,
        "names": study.names,
        "targets": study.task.target_count,
        "hasClasses": study.task.has_classes,
        "top": study.settings.top,
        "alpha": study.settings.alpha,
        "method": study.default_method,
        "trustedMethod": study.extras.faithfulness and study.extras.faithfulness.best_method,
        "isTested": bool(study.extras.faithfulness),
        "quantiles": QUANTILES,
        "scanned": len(study.predictions.readable) if study.predictions else 0,
        "imageSheets": section.thumbnail_sheets.to_json() if study.details else None,
        "filtersAFile": FILTERS_PER_SHARD,
        "imagesAShard": compute_shard_size(len(study.images.names)),
        "layers": list(map(_serialize_layer, section.layers + section.concepts)),
        "heatmapLayers": [
            {
                "name": layer.output_name,
                "extent": layer.receptive_field.get_extent(layer.grid, shape).tolist(),
                "branches": [
                    {"filters": branch.filter_count, "layer": page and page.position}
                    for branch in layer.branches
                    for page in [section.layers_by_node.get(branch.node)]
                ],
            }
            for layer in study.heatmap_layers
        ],
        "photos": [{"name": photo.name, "image": photo.image} for photo in study.photos],
        "hasOwnPhotos": study.has_user_photos,
        "methods": {
            n: {"label": m.label, "ramp": heatmaps.get_colormap_name(n)} for n, m in METHODS.items()
        },
        "ramps": heatmaps.COLORMAPS,
    }


def _serialize_layer(layer: LayerPage) -> Json:
    statistics, field = layer.statistics, layer.statistics.layer.receptive_field
    mask_stride = compute_mask_stride(statistics.layer, layer.tiling.input_shape)
    return {
        "name": layer.name,
        "slug": layer.slug,
        "noun": layer.noun,
        "sibling": layer.sibling and layer.sibling.position,
        "surround": layer.noun == "filter"
        and mask_stride > 0
        and {"side": ACTIVATION_MASK_SIZE, "step": (mask_stride * field.stride).tolist()},
        "field": field.size.tolist(),
        "patch": layer.tiling.patch_size.tolist(),
        "style": layer.style,
        "sheets": {kind: sheets.to_json() for kind, sheets in layer.sheets.items()},
        "cropsImages": layer.crops_thumbnails,
        "silenceIsProof": statistics.can_prove_dead,
        "classesTell": statistics.has_class_statistics and layer.shows_patch_classes,
        "circuitPatches": statistics.circuit and statistics.circuit.patch_count,
        "kernel": statistics.kernel is not None
        and {
            "size": statistics.kernel.shape[:2],
            "sheets": plan_kernel_sheets(statistics.layer.filter_count).to_json(),
        },
    }
