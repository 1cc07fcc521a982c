"""Data for the class table and the per-class view."""

from collections.abc import Iterator

import numpy as np

from ..section import Section
from .script import round_values


def iter_class_data(section: Section) -> Iterator[tuple[str, object]]:
    study, predictions = section.study, section.study.predictions
    if not predictions or not section.classes:
        return
    class_sizes, class_count = study.layers[0].class_sizes, len(study.names)
    predicted = predictions.predicted[predictions.readable] if study.task.has_classes else []
    scored = predictions.predicted[predictions.scored]
    correct = scored[scored == predictions.labels[predictions.scored]]
    confusions = [
        (*pair, count) for pair, count in predictions.confusion.most_common() if pair[0] != pair[1]
    ]

    def count_by_class(values: object) -> list[int]:
        return np.bincount(np.asarray(values, int), minlength=class_count)[section.classes].tolist()

    yield (
        "classes",
        {
            "classes": {
                "group": section.classes,
                "images": [class_sizes.get(group, 0) for group in section.classes],
                "answers": count_by_class(predicted),
                "judged": count_by_class(scored),
                "hits": count_by_class(correct),
            },
            "confusions": dict(
                zip(
                    ("label", "answer", "count"),
                    np.reshape(confusions, (-1, 3)).T.tolist(),
                    strict=True,
                )
            ),
            "reliance": [
                {
                    "layer": layer.position,
                    "answers": concepts.classes.tolist(),
                    "concepts": concepts.reliance.index.tolist(),
                    "shares": round_values(concepts.reliance.value),
                }
                for layer, concepts in [*zip(section.concepts, study.concepts, strict=True)][:-3:-1]
                if study.task.has_classes
            ],
            "filled": list(class_sizes),
            "selective": [
                {
                    "layer": layer.position,
                    "filters": layer.statistics.selective_filters.index.tolist(),
                    "scores": round_values(layer.statistics.selective_filters.value),
                }
                for layer in section.layers[::-1][:2]
            ],
        },
    )
