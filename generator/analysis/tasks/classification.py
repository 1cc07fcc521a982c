"""Tasks whose targets are classes."""

from typing import Any

import numpy as np

from ...backend import ArrayOps, Tensor
from ...structure.outputs import apply_activation
from .base import Task
from .predictions import Predictions

CONFIDENCE_THRESHOLD = 0.5
CLOSE_CALL_MARGIN = 0.2  # between the two highest probabilities


class Classification(Task):
    has_classes = True
    model_noun, result_noun = "classifier", "a class name, its prediction"
    prediction_noun, score_noun = "prediction", "class's score"
    target_noun, target_plural = "class", "classes"
    heatmap_meaning = "the more it contributed to the top prediction"

    @property
    def target_count(self) -> int:
        return self.output.width

    @property
    def is_ranked(self) -> bool:
        return True

    def compute_scores(self, logits: np.ndarray) -> np.ndarray:
        return apply_activation("sigmoid", logits)

    def compute_margins(self, logits: np.ndarray) -> np.ndarray:
        second, first = np.partition(logits, -2)[:, -2:].T
        return first - second

    def compute_errors(self, predictions: Predictions) -> np.ndarray:
        errors, scored = super().compute_errors(predictions), predictions.scored
        errors[scored] = predictions.predicted[scored] != predictions.labels[scored]
        return errors

    def select_mistakes(self, predictions: Predictions) -> np.ndarray:
        return _sort_by_confidence(predictions, predictions.errors == 1)

    def select_examples(self, predictions: Predictions) -> dict[str, np.ndarray]:
        is_confident = predictions.confidence >= CONFIDENCE_THRESHOLD
        readable = predictions.readable
        margins = (predictions.confidence - predictions.top_k.value[:, 1])[readable]
        is_hit, is_mistake = ((predictions.errors == error) & is_confident for error in (0, 1))
        close_count = np.count_nonzero(margins < CLOSE_CALL_MARGIN)
        return {
            "confident hit": _sort_by_confidence(predictions, is_hit),
            "confident mistake": _sort_by_confidence(predictions, is_mistake),
            "close call": readable[np.argsort(margins, kind="stable")[:close_count]],
        }

    def compute_metrics(self, predictions: Predictions) -> dict[str, float]:
        return {} if predictions.accuracy is None else {"accuracy": predictions.accuracy}

    def get_columns(self, predictions: Predictions, names: list[str]) -> dict[str, list[Any]]:
        return {
            "predicted": predictions.mask_unread([names[i] for i in predictions.predicted]),
            "probability": predictions.mask_unread(predictions.confidence.tolist()),
        }

    def get_per_image(self, predictions: Predictions) -> dict[str, np.ndarray]:
        return {"predicted": predictions.predicted, "probability": predictions.confidence}

    def describe_output(self, names: list[str]) -> str:
        return f"a score for each of {self.target_count:,} classes"

    def describe_metrics(self, metrics: dict[str, float]) -> list[str]:
        return [f"accuracy {metrics['accuracy']:.1%}"] if metrics else []


class MulticlassClassification(Classification):
    kind = "softmax"

    def compute_scores(self, logits: np.ndarray) -> np.ndarray:
        return apply_activation("softmax", logits)

    def normalize_logits(self, xp: ArrayOps, logits: Tensor) -> Tensor:
        return xp.log_softmax(logits)

    def describe_decoding(self, names: list[str]) -> str:
        return f"Its outputs are read as a softmax over {self.target_count} classes."


class BinaryClassification(Classification):
    """One sigmoid unit, read as two classes with opposite logits."""

    kind = "sigmoid"

    @property
    def target_count(self) -> int:
        return 2

    def compute_logits(self, xp: ArrayOps, output: Tensor) -> Tensor:
        logits = super().compute_logits(xp, output)
        return xp.concat([-logits, logits], 1)

    def describe_output(self, names: list[str]) -> str:
        return f'one score, low for "{names[0]}" and high for "{names[1]}"'

    def describe_decoding(self, names: list[str]) -> str:
        return f"Its one output is read as a sigmoid: high for {names[1]}, low for {names[0]}."


class MultilabelClassification(Classification):
    kind = "multi-label"
    is_multi_label = True
    result_noun = "class names"

    def describe_decoding(self, names: list[str]) -> str:
        return (
            f"Its {self.target_count} outputs are read as independent binary scores. A prediction "
            "counts as correct when one of the image's labels scores highest."
        )


def _sort_by_confidence(predictions: Predictions, mask: np.ndarray) -> np.ndarray:
    indices = np.flatnonzero(mask)
    return indices[np.argsort(-predictions.confidence[indices], kind="stable")]
