"""One study's section of the site: its layer pages, file names and URLs."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from urllib.parse import quote, urlencode

import numpy as np

from ..analysis.diagnosis.finding import Finding
from ..analysis.filters.disclosure_limit import limit_receptive_field
from ..analysis.filters.layer_statistics import LayerStatistics
from ..drawing.mosaics import Tiling, compute_grid_side, plan_thumbnail_sheets
from ..drawing.sheets import SpriteLocation, SpriteSheets
from ..files import compute_digest
from ..study.example_selection import ExamplePhotos, select_example_photos
from ..study.results import Photo, Study


def make_slugs(names: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
    """Unique, portable and deterministic file names for `names`, none of them in `reserved`."""
    used, result = set(reserved), []
    for name in names:
        ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
        slug = (
            re.sub(r"[^a-z0-9]+", "-", ascii_name.lower())[-80:].strip("-")
            or compute_digest(name)[:6]
        )
        while slug in used:
            slug = f"{slug}-{compute_digest(name)[:4]}"
        used.add(slug)
        result.append(slug)
    return result


@dataclass(eq=False)
class LayerPage:
    statistics: LayerStatistics
    position: int
    slug: str
    tiling: Tiling
    # Whether large patches are shown as crops of the published thumbnails.
    crops_thumbnails: bool
    shows_patch_classes: bool  # false with patches_only, whose patches are not the true top-k
    noun: str = "filter"
    sibling: LayerPage | None = None  # links a layer's filter page and its concept page

    @property
    def name(self) -> str:
        return self.statistics.layer.name

    @property
    def page(self) -> str:
        return f"layer-{self.slug}"

    @cached_property
    def style(self) -> str:
        height, width = self.tiling.tile_size
        return f"--side:{compute_grid_side(self.statistics.top_k)};--shape:{width}/{height}"

    @property
    def coherence(self) -> np.ndarray:
        return self.statistics.coherence.astype(float).round(2)

    @cached_property
    def sheets(self) -> dict[str, SpriteSheets]:
        suffix, count = self.tiling.suffix, self.statistics.layer.filter_count
        kinds = [
            "top",
            *["weaker"] * bool(self.statistics.quantile_patches and not self.crops_thumbnails),
        ]
        rows = self.tiling.count_mosaics_per_sheet(self.statistics.top_k)
        # Follow the page's default sort order, so that its first screen loads few files.
        orders = {"top": tuple(np.argsort(-self.coherence, kind="stable").tolist()), "weaker": ()}
        return {
            k: SpriteSheets(f"{self.slug}-{k}", suffix, count, rows, order=orders[k]) for k in kinds
        }


@dataclass
class CircuitEdge:
    layer: LayerPage
    filter: int
    value: float


class Section:
    def __init__(self, study: Study, slug: str) -> None:
        self.study, self.slug = study, slug
        # With patches_only, no file or directory name is published, except the model's classes.
        self.is_anonymous = patches_only = study.settings.patches_only
        self.model_title = (
            "a network" if patches_only and study.model.is_user_file else study.model.title
        )
        self.images_title = "a private set" if patches_only else study.images.title
        withheld = ["The remarks on the images and labels name files, so they are withheld."]
        file_notices = withheld if patches_only and study.file_notices else study.file_notices
        self.notices = file_notices + study.notices

        self.layers: list[LayerPage] = []
        input_shape = study.input_shape
        for statistics, layer_slug in zip(
            study.layers, make_slugs(entry.layer.name for entry in study.layers), strict=True
        ):
            field = statistics.layer.receptive_field
            tiling = Tiling(
                limit_receptive_field(field, input_shape) if patches_only else field, input_shape
            )
            crops_thumbnails = bool(study.details) and not tiling.is_lossless
            self.layers.append(
                LayerPage(
                    statistics,
                    len(self.layers),
                    layer_slug,
                    tiling,
                    crops_thumbnails,
                    not patches_only,
                )
            )
        self.layers_by_name: dict[str, LayerPage] = {layer.name: layer for layer in self.layers}
        self.layers_by_node: dict[int, LayerPage] = {
            layer.statistics.layer.node: layer for layer in self.layers
        }
        self.concepts: list[LayerPage] = []
        for position, concepts in enumerate(study.concepts, len(self.layers)):
            page = self.layers_by_node[concepts.statistics.layer.node]
            page.sibling = replace(
                page,
                statistics=concepts.statistics,
                position=position,
                slug=f"{page.slug}.concepts",
                noun="concept",
                sibling=page,
            )
            self.concepts.append(page.sibling)
        self.thumbnail_images = study.thumbnails.indices if study.thumbnails else np.zeros(0, int)

    @cached_property
    def classes(self) -> list[int]:
        """Indices of the classes that occur as a label or as a prediction."""
        predictions = self.study.predictions
        if not predictions:
            return []
        predicted = (
            predictions.predicted[predictions.readable] if self.study.task.has_classes else []
        )
        return np.union1d(list(self.study.layers[0].class_sizes), predicted).astype(int).tolist()

    @cached_property
    def example_photos(self) -> ExamplePhotos:
        return select_example_photos(self.study.photos, self.study.task, self.study.names)

    @cached_property
    def thumbnail_indices(self) -> np.ndarray:
        """Each image's thumbnail index, or -1. An extra last entry maps image -1 to -1."""
        rows = np.full(len(self.study.images.names) + 1, -1)
        rows[self.thumbnail_images] = np.arange(len(self.thumbnail_images))
        return rows

    @cached_property
    def image_groups(self) -> dict[str, tuple[str, list[int]]]:
        """The image browser's subsets, as (title, image indices) by URL key."""
        groups = {
            self.get_finding_key(finding): (
                finding.format_title(self.study.names),
                finding.affected_images,
            )
            for finding in self.study.findings
            if finding.affected_images
        }
        explained = [photo.image for photo in self.study.photos if photo.image is not None]
        return groups | ({"explained": ("Explained in full", explained)} if explained else {})

    def get_finding_key(self, finding: Finding) -> str:
        index = [id(other) for other in self.study.get_findings(type(finding))].index(id(finding))
        return f"{finding.kind}-{index + 1}" if index else finding.kind

    def get_counterfactual_path(self, finding: Finding, change: str, index: int) -> str:
        return f"pictures/{self.get_finding_key(finding)}-{change}-{index}.jpg"

    def select_with_thumbnails(self, images: list[int]) -> list[int]:
        return [image for image in images if self.thumbnail_indices[image] >= 0]

    def build_images_url(self, **state: object) -> str:
        return f"images.html?{urlencode(state, quote_via=quote)}"

    def build_photo_url(self, photo: Photo) -> str:
        if self.study.has_user_photos:
            return f"photos.html?photo={quote(photo.name)}"
        return self.build_images_url(image=photo.name)

    @cached_property
    def thumbnail_sheets(self) -> SpriteSheets:
        return plan_thumbnail_sheets(self.study.input_shape, len(self.thumbnail_images))

    def locate_thumbnail(self, image: int) -> SpriteLocation:
        return self.thumbnail_sheets.locate(int(self.thumbnail_indices[image]))

    def locate_heatmap_filter(self, index: int) -> tuple[LayerPage | None, int]:
        """Maps a heat-map layer channel to its branch's page (None if unscanned) and index."""
        branch, index = self.study.heatmap_layer.locate_filter(index)
        return self.layers_by_node.get(branch.node), index

    def get_input_edges(self, layer: LayerPage, index: int) -> list[CircuitEdge]:
        """A filter's strongest inputs, from most excitatory to most inhibitory."""
        if not (circuit := layer.statistics.circuit):
            return []
        columns = (
            part[index].tolist() for part in (circuit.node, circuit.channel, circuit.contribution)
        )
        return [
            CircuitEdge(self.layers_by_node[node], channel, value)
            for node, channel, value in zip(*columns, strict=True)
            if value
        ]
