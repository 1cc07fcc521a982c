"""A comparison's page text, view data and report.json entry."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..analysis.comparison.findings import FindingStatus
from ..analysis.comparison.predictions import PairedChange
from ..analysis.diagnosis.finding import Finding
from ..errors import format_names
from ..study.comparison import Comparison
from .section import Section

STATUS_LABELS = {
    "went": "Resolved",
    "stayed": "Persisting",
    "came": "Introduced",
    "unchecked": "Checked in one study only",
}


@dataclass
class ComparisonPage:
    comparison: Comparison
    sections: list[Section]  # old and new
    slug: str

    @property
    def title(self) -> str:
        return "From {} to {}".format(*self.comparison.studies)

    @property
    def has_thumbnails(self) -> bool:
        return all(section.study.details for section in self.sections)

    @property
    def incomplete_reason(self) -> str | None:
        """Why some or all labelled images are not scored; None if all are."""
        changes = self.comparison.predictions
        if count := changes.excluded_image_count:
            classes = changes.excluded_classes
            suffix = f" ({format_names(classes)})" if classes else ""
            images = _format_image_count(count)
            return f"only one model has an output for the label of {images}{suffix}"
        if not (changes.accuracy or changes.error):
            return "too few images have a label on which both can be scored"
        return None

    @property
    def verdict(self) -> tuple[str, str]:
        """(headline, evidence); both start with any excluded images."""
        changes, reason = self.comparison.predictions, self.incomplete_reason
        if not reason:
            return self._describe_change()
        reason = f"{reason[0].upper()}{reason[1:]}."
        if changes.accuracy or changes.error:
            headline, evidence = self._describe_change()
            excluded = f"{_format_image_count(changes.excluded_image_count)} left out"
            return f"{excluded}; on the rest, {headline.lower()}", f"{reason} {evidence}"
        has_classes = all(section.study.classes for section in self.sections)
        disagreement = f" Their predictions differ on {len(changes.differing):,}." * has_classes
        return "Not scored", reason + disagreement

    def _describe_change(self) -> tuple[str, str]:
        changes = self.comparison.predictions
        headline = ("No clear change", "Better", "Worse")[changes.direction]
        caveat = "" if changes.direction else ", so this may be noise"
        if change := changes.error:
            return headline, (
                f"On {change.image_count:,} images, the mean error goes from {change.before:.4g} "
                f"to {change.after:.4g}. The change lies between {change.low:+.3g} and "
                f"{change.high:+.3g} (95%){caveat}."
            )
        change = changes.accuracy
        assert change
        if not changes.fixed and not changes.broken:
            return "No change in accuracy", (
                f"Both get the same {change.before:.1%} of {change.image_count:,} images right."
            )
        return headline, (
            f"On {change.image_count:,} images, accuracy goes from {change.before:.1%} to "
            f"{change.after:.1%}: {len(changes.fixed):,} fixed and {len(changes.broken):,} broken. "
            f"The change lies between {100 * change.low:+.1f} and {100 * change.high:+.1f} points "
            f"(95%){caveat}."
        )

    @property
    def remarks(self) -> list[str]:
        changes, remarks = self.comparison.predictions, []
        if changes.has_different_classes and not self.incomplete_reason:
            remarks.append("The models have different classes, but that leaves out no image.")
        resolved = [
            status
            for status in self.comparison.statuses
            if status.effects and status.status == "went"
        ]
        if resolved and changes.direction < 0:
            remarks.append(
                "These images contain the old model's shortcut, which inflates its accuracy."
            )
        return remarks

    def get_finding(self, status: FindingStatus) -> Finding:
        return self.sections[status.side].study.findings[status.position]

    def describe_status(self, status: FindingStatus) -> tuple[str, str]:
        finding, names = self.get_finding(status), self.sections[status.side].study.names
        title = finding.format_title(names)
        headline = f"{STATUS_LABELS[status.status]}: {title[0].lower()}{title[1:]}"
        if not (status.effects and status.controls):
            return headline, ("Before: ", "After: ")[status.side] + finding.format_summary(names)
        relevance = {"went": "no longer matters", "stayed": "matters to both"}.get(
            status.status, "now matters"
        )
        old_effect, new_effect = status.effects
        controls = " and ".join(f"{control:.0%}" for control in status.controls)
        return headline, (
            f"The spurious feature {relevance}: with it added, {old_effect:.0%} of other classes' "
            f"images were predicted as that class before, and {new_effect:.0%} after. "
            f"With the control, {controls}."
        )

    @property
    def summary_lines(self) -> list[str]:
        statements = [self.verdict, *map(self.describe_status, self.comparison.statuses)]
        return [f"- {headline}. {evidence}" for headline, evidence in statements] + self.remarks

    @property
    def view_data(self) -> dict[str, Any]:
        changes = self.comparison.predictions
        groups = {"broken": changes.broken, "fixed": changes.fixed, "differing": changes.differing}
        return {
            "studies": [{"slug": section.slug} for section in self.sections],
            "groups": {key: images for key, images in groups.items() if images},
        }

    @property
    def report_entry(self) -> dict[str, Any]:
        """The entry in report.json. Image indices refer to the old study."""
        comparison, old = self.comparison, self.sections[0].study
        changes = comparison.predictions
        assert old.predictions
        layers = [
            {
                "names": layer.names,
                "likeness": layer.cka,
                "match": np.ma.masked_less(layer.match, 0).tolist(),
                "correlation": np.ma.array(layer.correlation, mask=layer.match < 0).tolist(),
            }
            for layer in (comparison.filters.layers if comparison.filters else ())
        ]
        verdict = ("noise", "better", "worse")[changes.direction]
        return {
            "studies": comparison.studies,
            "verdict": "incomplete" if self.incomplete_reason and verdict != "worse" else verdict,
            "excluded": {
                "images": changes.excluded_image_count,
                "classes": changes.excluded_classes,
            },
            "accuracy": changes.accuracy and _serialize_change(changes.accuracy),
            "error": changes.error and _serialize_change(changes.error),
            "classes": [
                {"class": old.names[index]} | _serialize_change(change)
                for index, change in changes.by_class.items()
            ],
            "fixed": np.searchsorted(old.predictions.readable, sorted(changes.fixed)).tolist(),
            "broken": np.searchsorted(old.predictions.readable, sorted(changes.broken)).tolist(),
            "findings": [
                {
                    "kind": status.kind,
                    "fate": status.status,
                    "side": status.side,
                    "position": status.position,
                    "effects": status.effects,
                    "controls": status.controls,
                }
                for status in comparison.statuses
            ],
            "layers": layers,
        }


def _serialize_change(change: PairedChange) -> dict[str, Any]:
    return {
        "images": change.image_count,
        "before": change.before,
        "after": change.after,
        "low": change.low,
        "high": change.high,
    }


def _format_image_count(count: int) -> str:
    return f"{count:,} image{'s' * (count != 1)}"


def share_sprite_sheets(sections: list[Section]) -> None:
    """Studies of the same images reuse the thumbnail sheets of the one with the widest crop."""
    candidates = [section for section in sections if section.study.details]
    for section in candidates:
        config = section.study.pipeline.resize_config
        providers = [
            (provider_config.crop_pct, provider_config.shape, provider)
            for provider in candidates
            if (provider_config := provider.study.pipeline.resize_config).contains_crop(config)
            and provider.study.images.hash == section.study.images.hash
            and provider.study.images.pixel_range == section.study.images.pixel_range
            and np.array_equal(provider.thumbnail_images, section.thumbnail_images)
            and not provider.thumbnail_sheets.url_prefix
        ]
        crop_pct, _, provider = max(providers, key=lambda entry: entry[:2])
        if provider is not section:
            section.thumbnail_sheets = provider.thumbnail_sheets.share_from(
                provider.slug, config.crop_pct / crop_pct
            )
