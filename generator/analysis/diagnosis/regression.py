"""The errors of a regression."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from .finding import DetectorContext, Finding

WORST_IMAGE_COUNT, MAX_PLOTTED_IMAGES = 24, 600


@dataclass
class OutputError:
    mean_absolute: float
    root_mean_square: float
    bias: float
    baseline: float  # the mean absolute error of always predicting the median
    points: np.ndarray  # [label or prediction, image], for a sample and the worst images


@dataclass
class RegressionError(Finding):
    kind = "regression-error"
    is_fault = False

    outputs: list[OutputError]
    images: list[int]

    def format_title(self, class_names: list[str]) -> str:
        return "The largest errors"

    @classmethod
    def detect(cls, context: DetectorContext) -> Iterator[Self]:
        predictions = context.predictions
        if predictions.label_values is None or not len(labelled := predictions.labelled):
            return
        worst = predictions.mistakes[:WORST_IMAGE_COUNT]
        plotted = np.union1d(context.sample_indices(labelled, MAX_PLOTTED_IMAGES), worst)
        outputs = []
        for labels, values in zip(
            predictions.label_values.T, predictions.top_k.value.T, strict=True
        ):
            errors = (values - labels)[labelled]
            outputs.append(
                OutputError(
                    float(np.abs(errors).mean()),
                    float(np.sqrt(np.mean(errors**2))),
                    float(errors.mean()),
                    float(np.abs(labels[labelled] - np.median(labels[labelled])).mean()),
                    np.stack([labels[plotted], values[plotted]]),
                )
            )
        yield cls(outputs, worst.tolist())
