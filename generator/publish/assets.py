"""Renders, caches and writes a study's images and data scripts."""

import io
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from ..analysis.diagnosis.shortcuts import Shortcut
from ..analysis.filters.patches import PADDING_GREY
from ..analysis.heatmaps.resampling import FULL_EXTENT
from ..analysis.scanning.image_cache import ImageCache
from ..cache import load_or_compute
from ..drawing import heatmaps, mosaics
from ..files import compute_digest
from ..inputs.images.image_set import ImageSet
from ..inputs.images.resizing import array_to_pil
from ..terminal import create_progress_bar, time_stage
from .photo_figures import NamedImages, render_photo_figures
from .section import Section
from .views.script import encode_script
from .views.study import build_study_data, iter_view_scripts

type EncodedFiles = list[tuple[str, bytes]]
type Job = tuple[object, Callable[[], EncodedFiles]]  # cache key, render function

IMAGE_SHEETS_PER_JOB = 128


def write_assets(
    section: Section, inputs: ImageCache, photos: ImageSet, output_directory: Path
) -> None:
    def run_job(job: Job) -> None:
        for name, content in load_or_compute("pictures", *job):
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (output_directory / name).write_bytes(content)

    jobs = list(_iter_jobs(section, inputs, photos))
    with (
        time_stage("render the figures"),
        ThreadPoolExecutor(os.cpu_count()) as executor,
        create_progress_bar("Rendering", len(jobs), "figures") as progress_bar,
    ):
        for _ in executor.map(run_job, jobs):
            progress_bar.update()
    name, content = encode_script("study", build_study_data(section))
    (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
    (output_directory / name).write_bytes(content)


def encode_image(name: str, pixels: np.ndarray) -> tuple[str, bytes]:
    """Encodes `pixels` as PNG or JPEG by the suffix of `name`, so no source metadata survives."""
    image, buffer = array_to_pil(pixels), io.BytesIO()
    if name.endswith(".png"):
        image.save(buffer, "PNG", compress_level=1)
    else:
        image.save(buffer, "JPEG", quality=80)
    return name, buffer.getvalue()


def _iter_jobs(section: Section, inputs: ImageCache, photos: ImageSet) -> Iterator[Job]:
    """Sprite sheets are keyed by content, so a rebuild renders only those that changed."""
    study, digests = section.study, np.array(inputs.images.cache_keys, "V16")

    def make_job(key: object, render: Callable[..., NamedImages], *arguments: object) -> Job:
        return key, lambda: [encode_image(*named_image) for named_image in render(*arguments)]

    def compute_cache_key(images: np.ndarray, *layout: object) -> str:
        return compute_digest(
            inputs.resize_config,
            study.images.pixel_range,
            digests[images[images >= 0]],
            images < 0,
            *layout,
        )

    def render_mosaic_sheet(path: str, *arguments: Any) -> NamedImages:
        yield path, mosaics.render_mosaic_sheet(inputs, *arguments)

    def render_image_sheets(sheet_indices: list[np.ndarray]) -> NamedImages:
        for indices in sheet_indices:
            pixels = mosaics.make_grid(
                inputs[section.thumbnail_images[indices]], section.thumbnail_sheets.columns
            )
            yield section.thumbnail_sheets.locate(indices[0]).file, pixels

    yield (study.key, "data"), lambda: list(iter_view_scripts(section))
    for layer in section.layers + section.concepts:
        for kind, sheets in layer.sheets.items():
            statistics, tiling = layer.statistics, layer.tiling
            patches = statistics.quantile_patches if kind == "weaker" else statistics.shown
            assert patches
            corners = tiling.field.get_patch_corner(patches.cell, tiling.input_shape)
            for filters in sheets.list_sheet_indices():
                path, images = sheets.locate(filters[0]).file, patches.image[filters]
                key = compute_cache_key(images, corners[filters], tiling.patch_size, path)
                yield make_job(key, render_mosaic_sheet, path, tiling, images, corners[filters])
    sheet_indices = (
        [] if section.thumbnail_sheets.url_prefix else section.thumbnail_sheets.list_sheet_indices()
    )
    for start in range(0, len(sheet_indices), IMAGE_SHEETS_PER_JOB):
        batch = sheet_indices[start : start + IMAGE_SHEETS_PER_JOB]
        yield make_job(
            compute_cache_key(section.thumbnail_images[np.concatenate(batch)], start),
            render_image_sheets,
            batch,
        )
    for photo_index in range(len(study.photos)):
        yield make_job((study.key, photo_index), render_photo_figures, section, photos, photo_index)
    yield make_job((study.key, "other"), _render_other_figures, section)
    for finding in study.get_findings(Shortcut) if study.details else ():
        yield make_job(
            (study.key, section.get_finding_key(finding)), _render_counterfactuals, section, finding
        )


def _render_counterfactuals(section: Section, finding: Shortcut) -> NamedImages:
    study = section.study
    layer = study.heatmap_layer
    extent = layer.receptive_field.get_extent(layer.grid, study.input_shape)
    for change, pairs in finding.counterfactuals.items():
        scales = pairs.heatmaps.reshape(len(pairs.heatmaps) // 2, -1).max(1).repeat(2).tolist()
        maps = heatmaps.HeatMaps(pairs.heatmaps, scales, extent, FULL_EXTENT)
        for index, pixels in enumerate(pairs.pixels):
            image = mosaics.upscale_nearest(np.broadcast_to(pixels, (*pixels.shape[:2], 3)), 192)
            overlay = maps.render_overlay(image, study.settings.alpha, index)
            gap = np.full_like(image[:, :4], PADDING_GREY)
            yield (
                section.get_counterfactual_path(finding, change, index),
                np.hstack([image, gap, overlay]),
            )


def _render_other_figures(section: Section) -> NamedImages:
    extras = section.study.extras
    for layer in section.layers:
        if (kernel := layer.statistics.kernel) is not None:
            yield (
                mosaics.plan_kernel_sheets(kernel.shape[-1]).locate(0).file,
                mosaics.render_kernels(kernel),
            )
        if maximized := extras.filters.get(layer.name):
            for index, pixels in zip(maximized.filters, maximized.pixels, strict=True):
                yield f"pictures/{layer.slug}-made-{index}.png", pixels
    if classes := extras.classes:
        for kind, inputs in classes.pixels.items():
            for index, pixels in zip(classes.classes, inputs, strict=True):
                yield f"pictures/class-{index}-{kind}.png", pixels
    for curve in extras.robustness.curves if extras.robustness and section.study.details else ():
        yield (
            f"pictures/changed-{curve.corruption}.png",
            mosaics.make_grid(curve.examples, len(curve.examples)),
        )
