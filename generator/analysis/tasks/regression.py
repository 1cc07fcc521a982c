"""The task whose targets are plain values."""

import math
from typing import Any

import numpy as np

from .base import Task
from .predictions import Predictions

MAX_LISTED_VALUES = 8  # a wider output, such as an embedding, is explained by its top values
MISTAKE_FRACTION = 0.2  # the largest errors, which count as mistakes


class Regression(Task):
    kind = "values"
    supports_bfloat16 = False  # the values themselves would change
    heatmap_meaning = "the more it raised the first value"

    @property
    def target_count(self) -> int:
        return self.output.width

    @property
    def is_ranked(self) -> bool:
        return self.target_count > MAX_LISTED_VALUES

    def compute_errors(self, predictions: Predictions) -> np.ndarray:
        """The absolute error, averaged over the outputs."""
        if predictions.label_values is None:
            return super().compute_errors(predictions)
        errors = np.abs(predictions.top_k.value - predictions.label_values).mean(1)
        return np.where(predictions.predicted >= 0, errors, np.nan)

    def select_mistakes(self, predictions: Predictions) -> np.ndarray:
        labelled = predictions.labelled
        order = np.argsort(-predictions.errors[labelled], kind="stable")
        return labelled[order[: math.ceil(MISTAKE_FRACTION * len(labelled))]]

    def select_examples(self, predictions: Predictions) -> dict[str, np.ndarray]:
        labelled = predictions.labelled
        by_error = labelled[np.argsort(predictions.errors[labelled], kind="stable")]
        return {"small error": by_error, "large error": by_error[::-1]}

    def compute_metrics(self, predictions: Predictions) -> dict[str, float]:
        errors = predictions.errors[predictions.labelled]
        return {"mean_error": float(errors.mean())} if len(errors) else {}

    def get_columns(self, predictions: Predictions, names: list[str]) -> dict[str, list[Any]]:
        if self.is_ranked:
            return {}
        titles = ["value"] if len(names) == 1 else [f"value of {name}" for name in names]
        values = map(predictions.mask_unread, predictions.top_k.value.T.tolist())
        columns = dict(zip(titles, values, strict=True))
        if predictions.label_values is not None:
            for title, label_values in zip(titles, predictions.label_values.T, strict=True):
                columns[f"true {title}"] = np.ma.masked_invalid(label_values).tolist()
            columns["error"] = np.ma.masked_invalid(predictions.errors).tolist()
        return columns

    def get_per_image(self, predictions: Predictions) -> dict[str, np.ndarray]:
        arrays = {} if self.is_ranked else {"value": predictions.top_k.value}
        if predictions.label_values is not None:
            arrays["true_value"] = np.ma.masked_invalid(predictions.label_values)
        return arrays

    def describe_decoding(self, names: list[str]) -> str:
        values = f"{self.target_count:,} value{'s' * (self.target_count > 1)}"
        return f"It gives {values}, shown as they are: no probability is claimed."

    def describe_metrics(self, metrics: dict[str, float]) -> list[str]:
        return [f"mean absolute error {metrics['mean_error']:.4g}"] if metrics else []
