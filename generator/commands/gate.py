"""`--fail-on`: a build passes only if every requested check ran and reported no finding."""

from collections.abc import Iterator
from pathlib import Path

from ..analysis.diagnosis.finding import MIN_COVERAGE
from ..analysis.diagnosis.registry import FINDING_TYPES
from ..errors import AtlasError, GateError, suggest_closest
from ..publish.comparison import ComparisonPage
from ..study.results import Study

FINDING_EXIT_STATUS, UNCHECKED_EXIT_STATUS = 3, 4
WORSE = "worse"
KINDS_BY_NAME = {kind.kind: kind for kind in FINDING_TYPES}


def validate_kinds(requested: list[str], has_comparison: bool) -> None:
    valid = [kind.kind for kind in FINDING_TYPES if kind.is_fault] + [WORSE] * has_comparison
    for name in requested:
        if name not in valid:
            problem = (
                f"does not accept '{name}', which also occurs in healthy models."
                if name in KINDS_BY_NAME
                else f"has no kind '{name}'.{suggest_closest(name, valid)}"
            )
            raise AtlasError(f"--fail-on {problem} Valid kinds: {', '.join(valid)}.")


def enforce_gate(
    requested: list[str], studies: list[Study], comparisons: list[ComparisonPage], page: Path
) -> None:
    """Raise GateError unless every check passes. A finding outranks a skipped check."""
    # The findings of a comparison's old model do not fail the gate.
    old_names = {c.comparison.studies[0] for c in comparisons}
    current = [study for study in studies if study.name not in old_names] or studies
    detected = {finding.kind for study in current for finding in study.findings}
    detected |= {WORSE for c in comparisons if c.comparison.predictions.direction < 0}
    failed = [name for name in dict.fromkeys(requested) if name in detected]
    lines = [f"Findings that match --fail-on: {', '.join(failed)}."] * bool(failed) + [
        f"--fail-on could not check {name} for {subject}, because {reason}."
        for name in dict.fromkeys(requested)
        if name not in detected
        for subject, reason in _find_skip_reasons(name, current, comparisons)
    ]
    if lines:
        raise GateError(
            "\n".join(lines), page, FINDING_EXIT_STATUS if failed else UNCHECKED_EXIT_STATUS
        )


def _find_skip_reasons(
    name: str, studies: list[Study], comparisons: list[ComparisonPage]
) -> Iterator[tuple[str, str]]:
    """Yield (study or comparison, reason) wherever the check `name` is incomplete."""
    if name == WORSE:
        for page in comparisons:
            old, new = (section.study for section in page.sections)
            if reason := page.incomplete_reason or _describe_low_coverage(new, needs_labels=True):
                yield f"'{new.name}' against '{old.name}'", reason
        return
    # A photos-only study is exempt if another study has `images`.
    for study in [study for study in studies if study.predictions] or studies:
        needs_labels = KINDS_BY_NAME[name].needs_labels
        # Report unreadable files first: they often cause the other skip reasons.
        if reason := (
            _describe_low_coverage(study, needs_labels=False)
            or study.skip_reasons.get(name)
            or _describe_low_coverage(study, needs_labels)
        ):
            yield f"'{study.name}'", reason


def _describe_low_coverage(study: Study, needs_labels: bool) -> str | None:
    if not (predictions := study.predictions):
        return "it has no 'images'"
    total = len(study.images.names)
    count = len(predictions.labelled if needs_labels else predictions.readable)
    if count >= MIN_COVERAGE * total:
        return None
    condition = (
        "are readable, with a label that matches an output" if needs_labels else "can be read"
    )
    return f"only {count:,} of the {total:,} images {condition}; the minimum is {MIN_COVERAGE:.0%}"
