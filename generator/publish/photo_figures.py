"""Renders a photo, its heat-map overlays, and the article figures that use it."""

from collections.abc import Iterator

import numpy as np

from ..analysis.heatmaps.stages import Stage
from ..drawing import heatmaps, mosaics
from ..inputs.images.image_set import ImageSet
from ..inputs.images.resizing import to_uint8
from ..study.results import Photo, Study
from .section import Section

NamedImages = Iterator[tuple[str, np.ndarray]]
MAX_LOSSLESS_MAP_SIDE = 64


def render_photo_figures(section: Section, photos: ImageSet, index: int) -> NamedImages:
    study, photo = section.study, section.study.photos[index]
    pixels = heatmaps.load_display_image(photos, photo.index)
    yield f"pictures/photo-{index}.jpg", pixels

    examples = section.example_photos if study.has_user_photos else None
    methods = {study.default_method}
    if examples and index in examples.shown:
        methods |= {"mean_activation"}
    if examples and index == examples.lead:
        methods |= {*photo.explanation.main.maps}
        yield (
            "pictures/input.png",
            photos.read_batch([photo.index], study.pipeline.resize_config).pixels[0],
        )
        yield from _render_stages(study.stages)
        yield from _render_mean_activation_steps(study, photo, pixels.shape)
    for method in sorted(methods):
        overlay = heatmaps.build_photo_maps(study, photo, method).render_overlay(
            pixels, study.settings.alpha
        )
        yield f"pictures/photo-{index}-{method}.jpg", overlay
    if examples and index == examples.failure_case and photo.label >= 0:
        maps = heatmaps.build_photo_maps(study, photo, study.default_method)
        rank = photo.explanation.targets.tolist().index(photo.label)
        yield (
            f"pictures/photo-{index}-label.jpg",
            maps.render_overlay(pixels, study.settings.alpha, rank),
        )


def get_stage_path(stage: Stage, index: int) -> str:
    suffix = "png" if max(stage.layer.grid) <= MAX_LOSSLESS_MAP_SIDE else "jpg"
    return f"pictures/stage-{stage.layer.node}-{index}.{suffix}"


def _render_stages(stages: list[Stage]) -> NamedImages:
    for stage in stages:
        for index, values in zip(stage.filters, stage.maps, strict=True):
            shifted = values - values.min()
            # Scale by a quantile, so that outliers such as border cells do not darken the map.
            scale = np.quantile(shifted, heatmaps.PIXEL_QUANTILE) or shifted.max()
            yield (
                get_stage_path(stage, index),
                255 * heatmaps.normalize_map(shifted, scale)[..., None],
            )


def _render_mean_activation_steps(study: Study, photo: Photo, size: tuple[int, ...]) -> NamedImages:
    """The mean-activation map's inputs, mean, colour-mapped and upsampled forms."""
    mean = heatmaps.build_photo_maps(study, photo, "mean_activation")
    filter_maps = [
        heatmaps.normalize_map(values, values.max())
        for values in photo.explanation.main.top_feature_maps
    ]
    tiles = mosaics.upscale_nearest(to_uint8(255 * np.stack(filter_maps)[..., None]), 112)
    yield "pictures/step-filters.png", mosaics.make_grid(tiles, 2, gap=4, fill=255)
    yield "pictures/step-mean.png", 255 * mean.normalized[0, ..., None]
    yield "pictures/step-tinted.png", heatmaps.apply_colormap(mean.normalized[0], "pink")[..., :3]
    yield "pictures/step-resized.png", mean.render_rgba(0, size)[..., :3]
