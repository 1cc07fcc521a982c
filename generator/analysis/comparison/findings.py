"""Classifies two models' findings as resolved, persisting or introduced."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ...inputs.images.resizing import ResizeConfig
from ..diagnosis.finding import Finding
from ..diagnosis.shortcuts import Shortcut, is_relied_on
from ..network import Network
from ..scanning.image_cache import ImageCache
from ..tasks.predictions import Predictions

MIN_OVERLAP = 0.3  # as a fraction of the smaller finding's images


@dataclass
class ComparedModel:
    findings: list[Finding]
    skip_reasons: dict[str, str]
    predictions: Predictions
    inputs: ImageCache
    network: Network


@dataclass
class FindingStatus:
    """The status of the finding at index `position` of model `side` (0: old, 1: new).

    The values of `status` appear in report.json.
    """

    kind: str
    status: Literal["went", "stayed", "came", "unchecked"]
    side: int
    position: int
    # Shortcuts only, [old, new]: flip rates with the spurious feature and with its control.
    effects: list[float] | None = None
    controls: list[float] | None = None


def compare_findings(sides: list[ComparedModel]) -> Iterator[FindingStatus]:
    for side, (source, other) in enumerate((sides, sides[::-1])):
        for position, finding in enumerate(source.findings):
            is_shared = any(_is_same_finding(finding, f) for f in other.findings)
            # Report a shared finding once: from the new model, or for a shortcut from the old.
            reporting_side = 0 if isinstance(finding, Shortcut) else 1
            if not finding.advice or (is_shared and side != reporting_side):
                continue
            status = FindingStatus(
                finding.kind, "stayed" if is_shared else "came" if side else "went", side, position
            )
            if isinstance(finding, Shortcut):
                yield _retest_shortcut(finding, status, source, other)
            elif finding.kind in other.skip_reasons:
                yield replace(status, status="unchecked")
            else:
                yield status


def _is_same_finding(finding: Finding, other: Finding) -> bool:
    images, other_images = set(finding.affected_images), set(other.affected_images)
    overlaps = len(images & other_images) >= MIN_OVERLAP * min(len(images), len(other_images))
    return finding.kind == other.kind and overlaps


def _retest_shortcut(
    shortcut: Shortcut, status: FindingStatus, source: ComparedModel, other: ComparedModel
) -> FindingStatus:
    """Rerun `shortcut`'s intervention on the `other` model, with the same input images."""
    target = np.bincount(other.predictions.labels[shortcut.images] + 1).argmax() - 1
    if target < 0:
        return replace(status, status="unchecked")
    config = ResizeConfig(
        other.inputs.shape, interpolation=other.inputs.resize_config.interpolation
    )

    def compute_target_rate(pixels: np.ndarray) -> float:
        resized = [
            np.broadcast_to(config.resize_image(p), config.shape) for p in pixels.clip(0, 255)
        ]
        return float(np.mean(other.network.predict(np.stack(resized)) == target))

    pixels, feature = source.inputs[shortcut.tested_images].astype(np.float32), shortcut.feature
    effect, control, baseline = map(
        compute_target_rate, (feature.apply(pixels), feature.apply_control(pixels), pixels)
    )
    step = -1 if status.side else 1
    unshared: Literal["came", "went"] = "came" if status.side else "went"
    return replace(
        status,
        status="stayed" if is_relied_on(effect, control, baseline) else unshared,
        effects=[shortcut.effect, effect][::step],
        controls=[shortcut.control, control][::step],
    )
