"""`Analysis`, the lazily computed result of `analyse`."""

import functools
import io
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..analysis.filters.patches import PADDING_GREY, iter_patches
from ..analysis.heatmaps.attribution import AttributionContext, create_contexts
from ..analysis.heatmaps.gradients import Gradients
from ..analysis.heatmaps.methods import METHODS, get_default_method
from ..analysis.heatmaps.resampling import compose_extents
from ..analysis.scanning.validation import BatchValidator
from ..drawing import heatmaps, mosaics
from ..errors import AtlasError, find_name_index
from ..inputs.images.arrays import ArrayImages
from ..inputs.images.discovery import find_image_files
from ..inputs.images.image_set import ImageSet
from ..inputs.images.resizing import array_to_pil
from ..publish.prediction_table import Columns, build_prediction_columns
from ..publish.report import serialize_finding
from ..settings import Precision
from ..structure.layer_selection import get_layer
from ..structure.layers import HeatmapLayer
from ..study.context import StudyContext
from ..study.data import copy_pixel_range
from ..study.notices import get_notices, get_skipped_files
from ..study.scan import ScanResults, get_scan_results
from .summary import describe_skipped

# Stack frames that warnings skip, so that they point at the caller's line.
INTERNAL_PATHS = (f"{Path(__file__).parents[1]}{os.sep}", functools.__file__.removesuffix(".py"))


@dataclass
class Picture:
    """A figure that renders inline in a notebook. `values` is the raw heat map or patches."""

    title: str
    values: np.ndarray
    _render: Callable[[], Image.Image]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save in the image format that the extension of `path` implies."""
        self._render().save(path)

    def _repr_png_(self) -> bytes:
        self._render().save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    def __repr__(self) -> str:
        return f"<{self.title}>"


class Analysis:
    def __init__(self, study: StudyContext) -> None:
        self._study, self._validator = study, BatchValidator(study.network)
        self._get_gradients = cache(self._create_gradients)
        self._notices: list[str] = []
        self._add_notices(study.data.file_notices + get_notices(study, []))

    @cached_property
    def _scanned(self) -> ScanResults:
        study, scanned = self._study, get_scan_results(self._study)
        logs = [(study.data.main.images.names, scanned.log)]
        self._add_notices(get_notices(study, logs) + describe_skipped(get_skipped_files(logs)))
        return scanned

    @property
    def notices(self) -> list[str]:
        """Messages about the images, labels and model. Each is also issued once as a warning."""
        _ = self._scanned
        return list(self._notices)

    def _add_notices(self, notices: list[str]) -> None:
        for notice in notices:
            if notice not in self._notices:
                self._notices.append(notice)
                warnings.warn(notice, skip_file_prefixes=INTERNAL_PATHS)

    @cached_property
    def predictions(self) -> Columns:
        """One row per image, as a dict of columns that `pandas.DataFrame` accepts."""
        main, scan = self._study.data.main, self._scanned
        assert scan.predictions
        return build_prediction_columns(
            main.images.names, main.labels, scan.predictions, scan.findings
        )

    @cached_property
    def findings(self) -> list[dict[str, Any]]:
        """The findings as in report.json; image indices refer to rows of `predictions`."""
        rows = np.arange(len(self._study.data.main.images))
        return [serialize_finding(finding, rows) for finding in self._scanned.findings]

    def heatmap(
        self,
        image: Any,
        target: str | int | None = None,
        method: str | None = None,
        layer: str | None = None,
    ) -> Picture:
        """Explain `image`: a name or index in the dataset, a path, or an array. Runs no scan."""
        images, index = self._resolve_image(image)
        return self._compute_heatmaps(images, [index], target, method, layer)[0]

    def heatmaps(
        self,
        images: Iterable[str | int] | None = None,
        target: str | int | None = None,
        method: str | None = None,
        layer: str | None = None,
    ) -> list[Picture]:
        """Batched `heatmap` for `images` (names or indices), by default the whole dataset."""
        dataset = self._study.data.main.images
        indices = range(len(dataset)) if images is None else map(self._resolve_index, images)
        return self._compute_heatmaps(dataset, list(indices), target, method, layer)

    def mosaic(self, layer: str, filter: int) -> Picture:
        """The top-activating patches of one filter."""
        study = self._study
        node_index = get_layer(study.network.info, layer).node
        stats = next((s for s in self._scanned.layers if s.layer.node == node_index), None)
        if not stats:
            raise AtlasError(f"The layer '{layer}' is not scanned. Pass layers=['{layer}'].")
        if not 0 <= filter < stats.layer.filter_count:
            raise AtlasError(
                f"filter must be from 0 to {stats.layer.filter_count - 1}, got {filter}."
            )
        field, top = stats.layer.receptive_field, stats.top
        input_shape = study.pipeline.resize_config.shape
        shape = (stats.top_k, *field.get_patch_size(input_shape), input_shape[2])
        patches = np.full(shape, PADDING_GREY, np.uint8)
        for rank, patch in enumerate(
            iter_patches(study.inputs, field, top.image[filter], top.cell[filter])
        ):
            patches[rank] = patch
        return Picture(
            f"Top patches of {stats.layer.name} filter {filter}",
            patches[: top.counts[filter]],
            partial(
                mosaics.render_large_mosaic, list(patches), mosaics.compute_grid_side(stats.top_k)
            ),
        )

    def _resolve_index(self, image: str | int) -> int:
        names = self._study.data.main.images.names
        if isinstance(image, str):
            return find_name_index(image, names, "image")
        if not 0 <= image < len(names):
            raise AtlasError(f"The image index must be from 0 to {len(names) - 1}, got {image}.")
        return image

    def _resolve_image(self, image: Any) -> tuple[ImageSet, int]:
        dataset = self._study.data.main.images
        is_name = isinstance(image, str) and (image in dataset.names or not Path(image).is_file())
        if is_name or isinstance(image, int | np.integer):
            return dataset, self._resolve_index(image)
        is_path = isinstance(image, str | os.PathLike)
        external: ImageSet = (
            find_image_files(Path(image))
            if is_path
            else ArrayImages(np.atleast_3d(image), None, "the image")
        )
        copy_pixel_range(dataset, external, self._study.settings)
        return external, 0

    def _create_gradients(self, name: str | None, precision: Precision) -> Gradients:
        study = self._study
        layer = (
            HeatmapLayer((get_layer(study.network.info, name),)) if name else study.layers.heatmap
        )
        return Gradients(study.network, [layer], top_k=1, precision=precision)

    def _compute_heatmaps(
        self,
        images: ImageSet,
        indices: list[int],
        target: Any,
        method: str | None,
        layer: str | None,
    ) -> list[Picture]:
        study, gradients = self._study, self._get_gradients(layer, self._study.precision)
        names = study.data.main.labels.names[: study.network.task.target_count]
        method = method or get_default_method(study.network, gradients.layers[0])
        find_name_index(
            method, [name for name, m in METHODS.items() if m.supports(study.network)], "method"
        )
        if isinstance(target, str):
            target = find_name_index(target, names, study.network.task.target_noun)
        if target is not None and not 0 <= target < len(names):
            raise AtlasError(f"target must be from 0 to {len(names) - 1}, got {target}.")

        def create_picture(index: int, size: np.ndarray, context: AttributionContext) -> Picture:
            values = METHODS[method].attribute(context)[-1:]
            box = study.pipeline.resize_config.compute_input_box(tuple(size))
            extent = box if METHODS[method].is_pixel_level else compose_extents(box, context.extent)
            overlay = heatmaps.HeatMaps(
                values,
                heatmaps.compute_scales(values, method),
                extent,
                box,
                heatmaps.get_colormap_name(method),
            )
            suffix = "".join(f" for {names[t]}" for t in context.targets[-1:])
            return Picture(
                f"{METHODS[method].label} of {images.names[index]}{suffix}",
                values[0],
                lambda: array_to_pil(
                    overlay.render_overlay(
                        heatmaps.load_display_image(images, index), study.settings.alpha
                    )
                ),
            )

        def run_batches(subset: list[int], precision: Precision) -> dict[int, Picture]:
            """Return the heat maps by image index, omitting near-ties that need float32."""
            gradients, pictures = self._get_gradients(layer, precision), {}
            for batch in images.iter_batches(
                subset, study.network.info.scan_batch_size, study.pipeline.resize_config
            ):
                for index, reason in batch.log.skipped.items():
                    raise AtlasError(f"'{images.names[index]}' cannot be read: {reason}.")
                extra_targets = None if target is None else np.full(len(batch.indices), target)
                per_image = create_contexts(gradients, batch.pixels, extra_targets)
                contexts = [context for (context,) in per_image]
                logits = np.stack([context.logits for context in contexts])
                for row in np.flatnonzero(
                    ~self._validator.find_close_calls(batch.pixels, logits, precision)
                ):
                    index = int(batch.indices[row])
                    pictures[index] = create_picture(
                        index, batch.original_sizes[row], contexts[row]
                    )
            return pictures

        pictures = run_batches(indices, study.precision)
        pictures |= run_batches([index for index in indices if index not in pictures], "float32")
        return [pictures[index] for index in indices]
