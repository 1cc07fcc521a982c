"""The terminal summary of a finished study."""

from ..study.results import VERDICT_LENGTH, Study
from ..terminal import log_message

MAX_LISTED_SKIPS = 20


def describe_skipped(reasons: dict[str, str]) -> list[str]:
    """Format the skipped files; `reasons` maps a file name to its error."""
    lines = [f"Skipped {name}: {reason}" for name, reason in reasons.items()]
    overflow = f"Skipped {len(lines) - MAX_LISTED_SKIPS} more; a report's site lists them all."
    return lines[:MAX_LISTED_SKIPS] + [overflow] * (len(lines) > MAX_LISTED_SKIPS)


def log_summary(study: Study, with_verdict: bool) -> None:
    for notice in describe_skipped(study.skipped) + study.notices:
        log_message(notice)
    pipeline, source_labels = study.pipeline, {"inferred": "inferred by search"}
    parts = [
        f"{setting} {getattr(pipeline.config, setting)} ({source_labels.get(source, source)})"
        for setting, source in pipeline.reasons.items()
        if setting == "preprocess" or source == "inferred"
    ]
    if predictions := study.predictions:
        layers = f"{len(study.layers)} layer{'s' * (len(study.layers) > 1)}"
        parts.append(f"{layers} scanned on {len(predictions.readable):,} images")
        parts += study.task.describe_metrics(predictions.metrics)
    log_message(f"{study.name}: {', '.join(parts)}.")
    for finding in study.verdict[:VERDICT_LENGTH] if with_verdict else ():
        log_message(
            f"- {finding.format_title(study.names)}. {finding.format_summary(study.names)} "
            f"{finding.advice}"
        )
    for line in study.check_summaries if with_verdict else ():
        log_message(line)
