"""The base class of findings, and the context that their detectors receive."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from ...inputs.images.image_set import ImageSet
from ..filters.activation_statistics import ActivationStatistics
from ..filters.layer_statistics import LayerStatistics
from ..network import Network
from ..scanning.image_cache import ImageCache
from ..scanning.table import ScanTable
from ..statistics import TopK
from ..tasks.predictions import Predictions

MIN_COVERAGE = 0.95  # the fraction of the images that a check must examine to count as run


@dataclass(frozen=True)
class DetectorContext:
    predictions: Predictions
    layer_statistics: list[LayerStatistics]
    activation_statistics: list[ActivationStatistics]  # one per scanned layer
    table: ScanTable
    embedding: np.ndarray
    neighbours: TopK
    inputs: ImageCache
    network: Network
    training_images: ImageSet | None  # the training split, if there is one
    findings: Sequence[Finding] = ()  # of the detectors that have already run

    def load_pixels(self, indices: np.ndarray) -> np.ndarray:
        return self.inputs[indices].astype(np.float32)

    def sample_indices(self, candidates: np.ndarray, count: int | None = None) -> np.ndarray:
        return self.inputs.images.sample_indices(candidates, count)


@dataclass
class CounterfactualPair:
    """Images before and after an intervention, interleaved, with heat maps and predictions."""

    pixels: np.ndarray
    heatmaps: np.ndarray
    predictions: TopK


@dataclass
class Finding(ABC):
    """A detector's result. The fields hold its evidence.

    templates/findings/KIND.md.j2 renders one finding of the verdict, or else all of one kind.
    """

    kind: ClassVar[str]
    # Set by the kinds in the verdict: what the check looks for, and how to fix it.
    check_name: ClassVar[str] = ""
    advice: ClassVar[str] = ""
    is_fault: ClassVar[bool] = True  # False if a healthy model has it too; it cannot fail a build
    needs_labels: ClassVar[bool] = False

    @classmethod
    def get_skip_reason(cls, context: DetectorContext) -> str | None:
        """Why the detector cannot run, or None if it can."""
        return None

    @classmethod
    def describe_coverage_gap(cls, context: DetectorContext) -> str | None:
        """Why the detector's result is incomplete although it ran, or None if it is not."""
        return None

    @classmethod
    @abstractmethod
    def detect(cls, context: DetectorContext) -> Iterator[Self]: ...

    @property
    def affected_images(self) -> list[int]:
        """Indices of the affected images, strongest evidence first."""
        return getattr(self, "images", [])

    @property
    def severity(self) -> float:
        """Roughly the fraction of predictions affected; above 1 if the model is unreliable."""
        return 0

    def format_title(self, class_names: list[str]) -> str:
        return self.kind

    def format_summary(self, class_names: list[str]) -> str:
        """A sentence or two on the finding's size and evidence."""
        return ""
