"""The interface of a task. Its defaults suit a model with no output to explain."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ...backend import ArrayOps, Tensor
from ...settings import HeadKind
from ...structure.outputs import OutputSpec, apply_activation
from ..statistics import TopK

if TYPE_CHECKING:
    from .predictions import Predictions

TOP_TARGET_COUNT = 3


@dataclass(frozen=True)
class Task:
    """A target is a class or an output value, and its logit precedes any final activation."""

    output: OutputSpec
    is_assumed: bool = False  # nothing said what the raw outputs are

    kind: ClassVar[HeadKind] = "none"
    has_classes: ClassVar[bool] = False
    is_multi_label: ClassVar[bool] = False
    supports_bfloat16: ClassVar[bool] = True

    # Decoding.

    @property
    def target_count(self) -> int:
        return 0

    @property
    def class_count(self) -> int:
        return self.target_count if self.has_classes else 0

    @property
    def is_ranked(self) -> bool:
        """Whether an image's top targets are explained, as opposed to all in index order."""
        return False

    @property
    def explained_count(self) -> int:
        return min(self.target_count, TOP_TARGET_COUNT) if self.is_ranked else self.target_count

    def compute_logits(self, xp: ArrayOps, output: Tensor) -> Tensor:
        """[batch, target]"""
        return self.output.pool(xp, output)

    def compute_scores(self, logits: np.ndarray) -> np.ndarray:
        """Class probabilities, or values as the model returns them."""
        return apply_activation(self.output.activation, logits)

    def select_targets(self, xp: ArrayOps, logits: Tensor, count: int) -> Tensor:
        """[batch, count]: the indices of the targets to explain."""
        return xp.top_k(logits if self.is_ranked else xp.zeros_like(logits), count)

    def decode(self, logits: np.ndarray, count: int) -> TopK:
        """The same targets on the host, with their scores."""
        indices = TopK.from_scores(logits if self.is_ranked else np.zeros_like(logits), count).index
        return TopK(indices, np.take_along_axis(self.compute_scores(logits), indices, 1))

    def compute_margins(self, logits: np.ndarray) -> np.ndarray:
        """For each image, the largest error in a logit that cannot change its prediction."""
        return np.full(len(logits), np.inf)

    # The differentiable target.

    def create_target(self, xp: ArrayOps, indices: Tensor) -> Callable[[Tensor], Tensor]:
        """output -> each image's logit at its entry of `indices`, or 0 where that is -1."""

        def compute_target(output: Tensor) -> Tensor:
            logits = self.compute_logits(xp, output)
            is_selected = indices[:, None] == xp.asarray(np.arange(logits.shape[1], dtype="i"))
            return xp.sum(logits * xp.astype(is_selected, np.float32), 1) * bool(self.target_count)

        return compute_target

    def normalize_logits(self, xp: ArrayOps, logits: Tensor) -> Tensor:
        """A function of `logits` that rises with each target's score."""
        return logits

    # Evaluation.

    def compute_errors(self, predictions: Predictions) -> np.ndarray:
        """Each image's error; NaN if it has no label."""
        return np.full(len(predictions.labels), np.nan)

    def select_mistakes(self, predictions: Predictions) -> np.ndarray:
        """Image indices, the worst first."""
        return np.zeros(0, int)

    def select_examples(self, predictions: Predictions) -> dict[str, np.ndarray]:
        """Image indices to illustrate the model with, the best first, by the reason shown."""
        return {}

    def compute_metrics(self, predictions: Predictions) -> dict[str, float]:
        """By their keys in report.json."""
        return {}

    def get_columns(self, predictions: Predictions, names: list[str]) -> dict[str, list[Any]]:
        """The task's columns of predictions.csv. `names` are the targets'."""
        return {}

    def get_per_image(self, predictions: Predictions) -> dict[str, np.ndarray]:
        """The task's arrays of `per_image` in report.json."""
        return {}

    # Wording, for the site and the terminal.

    model_noun: ClassVar[str] = "network"
    result_noun: ClassVar[str] = "numbers"
    prediction_noun: ClassVar[str] = "output"
    target_noun: ClassVar[str] = "output"
    target_plural: ClassVar[str] = "outputs"
    score_noun: ClassVar[str] = "output"
    heatmap_meaning: ClassVar[str] = "the higher the mean activation"  # the hotter a region, ...

    def get_default_names(self) -> list[str]:
        return [f"{self.target_noun} {index}" for index in range(self.target_count)]

    def describe_output(self, names: list[str]) -> str:
        """What the model turns an image into. `names` are the targets'."""
        shape = " × ".join(map(str, self.output.shape))
        return "one value" if shape == "1" else f"{shape} values"

    def describe_decoding(self, names: list[str]) -> str:
        return (
            f"Its output is {'a map' if self.output.is_map else 'ignored'}, so there is no "
            "prediction to explain: the only heat map is the mean activation."
        )

    def describe_metrics(self, metrics: dict[str, float]) -> list[str]:
        return []
