"""Reads a study's labels, and infers its task from them and from the model's output."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..analysis.tasks.base import Task
from ..analysis.tasks.registry import infer_task
from ..analysis.tasks.regression import Regression
from ..errors import AtlasError
from ..inputs.images.image_set import ImageSet
from ..inputs.labels.label_tables import LabelTableSpec
from ..inputs.labels.matching import Labels, is_class_compatible, make_unscored_labels, match_labels
from ..inputs.labels.raw_labels import RawLabels, find_label_table, read_raw_labels
from ..inputs.labels.regression_targets import read_regression_targets
from ..settings import StudySettings, resolve_path
from ..structure.outputs import OutputSpec


def read_study_labels(
    settings: StudySettings,
    base: Path,
    images: ImageSet,
    output: OutputSpec,
    classes: list[str] | None,
    is_published_classifier: bool,
) -> tuple[RawLabels, Task, Labels]:
    path = resolve_path(settings.labels, base) if settings.labels else find_label_table(images)
    table = LabelTableSpec(path, settings.image_column, settings.label_column) if path else None
    requested = settings.head or ("multi-label" if settings.multi_label else None)

    def get_names(task: Task) -> list[str]:
        if classes and task.target_count and len(classes) != task.target_count:
            raise AtlasError(
                f"'classes' has {len(classes)} names, but the model has {task.target_count} "
                f"{task.target_plural}."
            )
        return classes[: task.target_count] if classes else task.get_default_names()

    def read_regression(task: Task) -> tuple[RawLabels, Task, Labels] | None:
        is_possible = isinstance(task, Regression) and not task.is_ranked
        labels = read_regression_targets(images, table, get_names(task)) if is_possible else None
        if not labels:
            return None
        no_classes = RawLabels("array", images.title, [()] * len(images))
        # Labels with only two distinct values could be classes too.
        is_assumed = task.is_assumed and len(np.unique(np.asarray(labels.values, float))) <= 2
        return no_classes, replace(task, is_assumed=is_assumed), labels

    # Several numeric columns cannot be parsed as classes, so a certain regression comes first.
    has_regression_loss = output.loss == "values" and not output.activation
    is_regression = requested == "values" if requested else has_regression_loss
    if is_regression and (result := read_regression(infer_task(output, requested))):
        return result
    count = max(2, output.width)
    is_multi_label = output.width > 1 and output.activation == "sigmoid"
    raw = read_raw_labels(images, classes, table).split_multi_labels(count, classes, is_multi_label)
    # Ten class indices also fit an embedding of 512 values, which no linear layer produces.
    is_sparse = max((raw.integers or {}).values(), default=count) < count // 2
    labels_fit = is_class_compatible(raw, count) and (output.is_linear or not is_sparse)
    has_class_labels = len(classes) == count if classes else labels_fit
    is_classifier = has_class_labels or is_published_classifier or bool(settings.label_order)
    task = infer_task(output, requested, is_classifier, raw.is_multi_label)
    names = get_names(task)
    if not task.has_classes or images.is_demo_tiles:
        return read_regression(task) or (raw, task, make_unscored_labels(raw, names))
    if raw.is_multi_label and not task.is_multi_label:
        image = next(i for i, labels in enumerate(raw.by_image) if len(labels) > 1)
        raise AtlasError(
            f"{raw.title} gives '{images.names[image]}' several classes "
            f"({', '.join(raw.by_image[image])}), but the model's head is {task.kind}."
        )
    return raw, task, match_labels(raw, task.target_count, classes, settings.label_order)
