"""A finished study: immutable values, which the site, report.json and `export` read."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..analysis.diagnosis.finding import Finding
from ..analysis.diagnosis.registry import FINDING_TYPES
from ..analysis.diagnosis.robustness import Robustness
from ..analysis.filters.activation_maximization import ClassInputs, FilterInputs
from ..analysis.filters.concepts import Concepts
from ..analysis.filters.layer_statistics import LayerStatistics
from ..analysis.heatmaps.explanation import Explanation
from ..analysis.heatmaps.faithfulness import Faithfulness
from ..analysis.heatmaps.resampling import compose_extents
from ..analysis.heatmaps.stages import Stage
from ..analysis.statistics import TopK
from ..analysis.tasks.base import Task
from ..analysis.tasks.predictions import Predictions
from ..inputs.images.bit_depth import PixelRange
from ..inputs.labels.matching import Labels
from ..settings import RecordedSettings
from ..structure.layers import HeatmapLayer
from ..structure.model import ModelInfo
from .pipeline import Pipeline

VERDICT_LENGTH = 5


@dataclass(frozen=True)
class ModelMetadata:
    title: str
    is_user_file: bool  # if so, `title` is a file name on the user's disk
    hash: str
    info: ModelInfo
    training: dict[str, Any] | None  # the record that `train` saves with a model


@dataclass(frozen=True)
class ImageMetadata:
    title: str
    hash: str
    names: list[str]
    labels: Labels
    groups: np.ndarray  # each image's class if the site may name it, or -1
    pixel_range: PixelRange | None
    is_cifar10: bool
    is_demo_tiles: bool


@dataclass(frozen=True)
class ImageDetails:
    """What the image browser shows of each scanned image, beyond its prediction."""

    contributors: TopK  # filters of the heat-map layer, by their fraction of the prediction
    neighbours: np.ndarray
    examples: dict[int, list[int]]  # by class


@dataclass(frozen=True)
class Thumbnails:
    indices: np.ndarray  # of the images that get one
    heatmaps: np.ndarray  # [thumbnail, prediction or label, row, column]


@dataclass(frozen=True)
class Photo:
    index: int  # in the photos' own set, or else in the images
    image: int | None  # its index among the scanned images, if it is one
    name: str
    label: int
    reason: str  # why it was selected as an example, if it was
    input_box: np.ndarray
    explanation: Explanation


@dataclass(frozen=True)
class Extras:
    slow_maps: list[dict[str, np.ndarray]] = field(default_factory=list)  # of the first photos
    faithfulness: Faithfulness | None = None
    robustness: Robustness | None = None
    filters: dict[str, FilterInputs] = field(default_factory=dict)  # by layer name
    classes: ClassInputs | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Study:
    name: str
    fingerprint: str
    key: str  # a digest of all that the results depend on
    settings: RecordedSettings
    model: ModelMetadata
    task: Task
    images: ImageMetadata
    names: list[str]  # of the targets, and then of any other groups of images
    pipeline: Pipeline
    heatmap_layers: list[HeatmapLayer]  # the main one first
    default_method: str
    predictions: Predictions | None
    details: ImageDetails | None  # None with `patches_only`, as are the thumbnails
    thumbnails: Thumbnails | None
    layers: list[LayerStatistics]
    concepts: list[Concepts]  # of some of those layers
    findings: list[Finding]
    skip_reasons: dict[str, str]  # finding kind -> why its check was skipped
    photos: list[Photo]
    has_user_photos: bool
    stages: list[Stage]  # of the article's first photo
    extras: Extras
    skipped: dict[str, str]  # image name -> reason
    file_notices: list[str]  # which may name files and directories
    notices: list[str]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.model.info.input_shape

    @property
    def target_names(self) -> list[str]:
        return self.names[: self.task.target_count]

    @property
    def classes(self) -> list[str]:
        return self.names[: self.task.class_count]

    @property
    def heatmap_layer(self) -> HeatmapLayer:
        return self.heatmap_layers[0]

    @property
    def verdict(self) -> list[Finding]:
        """The findings that call for action, the most severe first."""
        return sorted((f for f in self.findings if f.advice), key=lambda f: -f.severity)

    @property
    def check_summaries(self) -> list[str]:
        """Sentences on the checks that found nothing, and on those that were skipped."""
        reported, by_reason = {finding.kind for finding in self.findings}, dict[str, list[str]]()
        for detector in FINDING_TYPES if self.predictions else ():
            if detector.check_name and detector.kind not in reported:
                skip_reason = self.skip_reasons.get(detector.kind, "")
                by_reason.setdefault(skip_reason, []).append(detector.check_name)
        return [
            f"Not checked, because {reason}: {'; '.join(subjects)}."
            if reason
            else f"Checked, and nothing found: {'; '.join(subjects)}."
            for reason, subjects in sorted(by_reason.items())
        ]

    def get_findings[Kind: Finding](self, kind: type[Kind]) -> list[Kind]:
        return [finding for finding in self.findings if isinstance(finding, kind)]

    def get_map_extent(self, photo: Photo, index: int = 0) -> np.ndarray:
        """The box that heat-map layer `index` covers, in fractions of `photo`."""
        layer = self.heatmap_layers[index]
        return compose_extents(
            photo.input_box, layer.receptive_field.get_extent(layer.grid, self.input_shape)
        )
