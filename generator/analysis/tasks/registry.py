"""Infers a model's task from its output, its labels and the `head` setting."""

from ...errors import AtlasError, format_option
from ...settings import HeadKind
from ...structure.outputs import OutputSpec
from .base import Task
from .classification import BinaryClassification, MulticlassClassification, MultilabelClassification
from .regression import Regression

TASKS: dict[HeadKind, type[Task]] = {
    task.kind: task
    for task in (
        MulticlassClassification,
        BinaryClassification,
        MultilabelClassification,
        Regression,
        Task,
    )
}


def infer_task(
    output: OutputSpec,
    requested: HeadKind | None = None,
    has_class_labels: bool = False,
    has_multiple_labels: bool = False,
) -> Task:
    """Raw outputs are read as logits only on evidence: a loss, or labels that fit them."""
    if output.is_map:
        if requested not in (None, "none"):
            raise AtlasError(f"The model's output is a map, so its head is none, not {requested}.")
        return Task(output)
    declared: HeadKind | None = output.activation and (
        "sigmoid" if output.activation == "sigmoid" else "softmax"
    )
    kind: HeadKind
    if requested:
        kind = requested
    elif output.is_embedding:
        kind = "none"
    elif declared:
        is_regression = declared == "sigmoid" and output.loss == "values" and not has_class_labels
        kind = "values" if is_regression else declared
    elif output.loss:
        kind = "values" if output.loss == "probabilities" else output.loss
    elif has_class_labels:
        kind = "sigmoid" if has_multiple_labels or output.width == 1 else "softmax"
    else:
        return Regression(output, is_assumed=True)

    if kind == "softmax" and output.width == 1:
        raise AtlasError(
            "A softmax over one output is always 1. End the model in a sigmoid; or, to see what "
            f"it gives now, pass {format_option('head', 'values')}."
        )
    if kind in ("sigmoid", "multi-label"):
        kind = "sigmoid" if output.width == 1 else "multi-label"
    if declared and TASKS[kind].has_classes and (kind == "softmax") != (declared == "softmax"):
        raise AtlasError(f"The model ends in a {declared}, so its head cannot be {requested}.")
    return TASKS[kind](output)
