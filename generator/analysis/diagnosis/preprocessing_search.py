"""Sequential search for the preprocessing that labelled images significantly favour."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...inputs.labels.matching import Labels
from ...settings import Channels, Interpolation
from ..statistics import compute_mcnemar_p_value, is_above_chance
from .label_order import find_label_permutation

# Each round evaluates more images, on only the configs that are not yet eliminated.
SAMPLE_SIZES = (32, 128, 512, 2048)


@dataclass(frozen=True)
class PreprocessingThresholds:
    min_probability: float = 1e-4  # caps the loss, so that one label error cannot dominate it
    # A config is eliminated when its loss exceeds the best by this many standard errors.
    interim_z_score: float = 3
    final_z_score: float = 2
    significance_level: float = 0.001  # to replace the default config
    futility_level: float = 0.15  # from this p-value, an alternative is dropped
    # An alternative must fix fraction * images + count errors to run on the other images.
    min_fixed_fraction: float = 0.03
    min_fixed_count: int = 2


THRESHOLDS = PreprocessingThresholds()


@dataclass(frozen=True)
class PreprocessingConfig:
    preprocess: str
    channels: Channels
    interpolation: Interpolation


@dataclass(frozen=True)
class PreprocessingScore:
    config: PreprocessingConfig
    accuracy: float
    image_count: int


@dataclass
class _Evaluation:
    predicted: np.ndarray
    targets: np.ndarray
    losses: np.ndarray

    @property
    def is_correct(self) -> np.ndarray:
        return self.predicted == self.targets

    @property
    def is_above_chance(self) -> bool:
        return is_above_chance(self.predicted, self.targets)


class PreprocessingSearch:
    """`predict(config, indices)` returns probabilities. `sample` holds shuffled image indices."""

    def __init__(
        self,
        predict: Callable[[PreprocessingConfig, np.ndarray], np.ndarray],
        labels: Labels,
        sample: np.ndarray,
    ) -> None:
        self._predict, self._labels, self._sample = predict, labels, sample
        self._cache: dict[PreprocessingConfig, dict[int, np.ndarray]] = {}
        self._sizes = sorted({min(size, len(sample)) for size in SAMPLE_SIZES})
        self.scores: dict[PreprocessingConfig, PreprocessingScore] = {}

    def _get_probabilities(self, config: PreprocessingConfig, indices: np.ndarray) -> np.ndarray:
        cache = self._cache.setdefault(config, {})
        if missing := [index for index in indices.tolist() if index not in cache]:
            cache.update(
                zip(missing, np.nan_to_num(self._predict(config, np.array(missing))), strict=True)
            )
        return np.stack([cache[index] for index in indices.tolist()])

    def _evaluate(self, config: PreprocessingConfig, size: int) -> _Evaluation:
        indices = self._sample[:size]
        probabilities = self._get_probabilities(config, indices)
        predicted = probabilities.argmax(1)
        targets = self._labels.resolve_ground_truth(indices, predicted)
        # Permuted labels still rank the configs. The scan reports the label order afterwards.
        if (permutation := find_label_permutation(self._labels, indices, predicted)) is not None:
            targets = permutation[targets]
        likelihoods = probabilities[np.arange(size), targets] / (probabilities.sum(1) + 1e-12)
        result = _Evaluation(
            predicted, targets, -np.log(np.maximum(likelihoods, THRESHOLDS.min_probability))
        )
        self.scores[config] = PreprocessingScore(config, float(result.is_correct.mean()), size)
        return result

    def select_preset(self, configs: list[PreprocessingConfig]) -> str | None:
        """The preset that beats every other in both paired cross-entropy and accuracy, or None.

        Loss alone would mislead: inputs that are too large make correct predictions more confident.
        """
        for size in self._sizes:
            results = {config: self._evaluate(config, size) for config in configs}
            best = min(results.values(), key=lambda result: result.losses.mean())
            z_score = (
                THRESHOLDS.final_z_score if size == self._sizes[-1] else THRESHOLDS.interim_z_score
            )
            configs = [c for c in configs if not _is_significantly_worse(results[c], best, z_score)]
            if not best.is_above_chance and size >= SAMPLE_SIZES[2]:
                break
            if len({config.preprocess for config in configs}) == 1 and best.is_above_chance:
                return configs[0].preprocess
        return None

    def select_config(
        self, default: PreprocessingConfig, configs: list[PreprocessingConfig]
    ) -> PreprocessingConfig:
        """`default`, unless one of `configs` is significantly more accurate by McNemar's test."""
        remaining = [config for config in configs if config != default]
        for size in (self._sizes[1:] or self._sizes) if remaining else ():
            before = self._evaluate(default, size)
            errors = self._sample[:size][~before.is_correct]
            if len(errors) < np.log2(1 / THRESHOLDS.significance_level):
                break
            targets = before.targets[~before.is_correct]
            min_fixed = THRESHOLDS.min_fixed_fraction * size + THRESHOLDS.min_fixed_count
            remaining = [
                config
                for config in remaining
                if (self._get_probabilities(config, errors).argmax(1) == targets).sum() >= min_fixed
            ]
            after = {config: self._evaluate(config, size) for config in remaining}
            p_values = {
                c: compute_mcnemar_p_value(before.is_correct, after[c].is_correct)
                for c in remaining
            }
            if better := [
                c
                for c in remaining
                if p_values[c] < THRESHOLDS.significance_level and after[c].is_above_chance
            ]:
                return max(better, key=lambda config: self.scores[config].accuracy)
            if not (remaining := [c for c in remaining if p_values[c] < THRESHOLDS.futility_level]):
                break
        return default


def _is_significantly_worse(other: _Evaluation, best: _Evaluation, z_score: float) -> bool:
    differences = other.losses - best.losses
    is_significant = differences.mean() > z_score * differences.std() / np.sqrt(len(differences))
    return is_significant and other.is_correct.sum() < best.is_correct.sum()
