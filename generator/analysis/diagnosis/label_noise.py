"""A model of symmetric and class-conditional label noise, fitted by maximum likelihood."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class LabelNoiseThresholds:
    max_fit_images: int = 4000
    # The log-likelihood, in nats, that class-conditional noise must gain over symmetric noise.
    min_gain: float = 5
    min_gain_per_image: float = 0.005
    # Correct labels added per class, so a small one gets no rates of its own.
    pseudocount: float = 5
    initial_noise_logit: float = -3
    initial_conditional_fraction: float = 0.5
    # A low initial weight can converge to zero noise where a high one finds a likelier fit.
    initial_log_weights: tuple[float, ...] = (-1.0, 1.0)
    noise_logit_bounds: tuple[float, float] = (-9, -0.5)
    max_conditional_fraction: float = 0.99
    log_weight_bounds: tuple[float, float] = (-5, 3)
    tolerance: float = 1e-5


THRESHOLDS = LabelNoiseThresholds()


@dataclass(frozen=True)
class NoiseFit:
    posterior: np.ndarray  # [image, candidate]: the probability of being the true class
    parameters: np.ndarray
    negative_log_likelihood: float


@dataclass(frozen=True)
class LabelNoiseModel:
    """The candidate true classes are the label, the top-k predictions, and all others as one."""

    classes: np.ndarray  # [image, candidate], without the last candidate
    scores: np.ndarray  # [source, image, candidate]
    log_prior: np.ndarray  # the log of the number of classes that a candidate represents
    class_count: int

    def fit_symmetric(self) -> NoiseFit:
        starts = [
            np.array([THRESHOLDS.initial_noise_logit, 0, *[weight] * len(self.scores)])
            for weight in THRESHOLDS.initial_log_weights
        ]
        fits = [
            self._fit(start, np.zeros_like(self.log_prior), max_conditional=0) for start in starts
        ]
        return min(fits, key=lambda fit: fit.negative_log_likelihood)

    def fit_best(self) -> NoiseFit:
        """The class-conditional fit if it is clearly likelier, or else the symmetric one.

        Under symmetric noise alone, dogs labelled as cats would look like a hard pair of classes.
        """
        is_correct = self.classes[:, 0] == self.classes[:, 1]
        one_hot = np.eye(self.log_prior.shape[1])[np.where(is_correct, 0, 1)]
        initial = self._fit(
            np.array(
                [
                    THRESHOLDS.initial_noise_logit,
                    THRESHOLDS.initial_conditional_fraction,
                    *[0] * len(self.scores),
                ]
            ),
            self._estimate_transitions(one_hot),
        )
        conditional = self._fit(initial.parameters, self._estimate_transitions(initial.posterior))
        symmetric = self.fit_symmetric()
        image_count = min(len(self.log_prior), THRESHOLDS.max_fit_images)
        gain = symmetric.negative_log_likelihood - conditional.negative_log_likelihood
        min_gain = max(THRESHOLDS.min_gain / image_count, THRESHOLDS.min_gain_per_image)
        return conditional if gain > min_gain else symmetric

    def _estimate_transitions(self, posterior: np.ndarray) -> np.ndarray:
        """[image, candidate]: leave-one-out P(observed label | true class = candidate)."""
        classes, weights = self.classes, posterior[:, :-1]

        def sum_others(keys: np.ndarray) -> np.ndarray:
            groups = np.unique(keys, return_inverse=True)[1].reshape(keys.shape)
            return np.bincount(groups.ravel(), weights.ravel())[groups] - weights

        counts = sum_others(classes.astype(np.int64) * self.class_count + classes[:, :1])
        counts[:, 0] += THRESHOLDS.pseudocount
        return np.pad(counts / (sum_others(classes) + THRESHOLDS.pseudocount), [(0, 0), (0, 1)])

    def _fit(
        self,
        start: np.ndarray,
        transitions: np.ndarray,
        max_conditional: float = THRESHOLDS.max_conditional_fraction,
    ) -> NoiseFit:
        """A softmax of the weighted `scores` gives the true class, then noise flips some labels.

        The parameters are the logit of the symmetric noise rate, the fraction of labels that follow
        `transitions` instead, and the log-weight of each score source.
        """
        from scipy.optimize import minimize  # slow to import
        from scipy.special import expit, softmax

        def compute_joint(parameters: np.ndarray, rows: slice) -> np.ndarray:
            noise_rate, conditional = expit(parameters[0]), parameters[1]
            logits = np.tensordot(np.exp(parameters[2:]), self.scores[:, rows], 1)
            probabilities = softmax(logits + self.log_prior[rows], 1)
            symmetric = np.array(
                [
                    1 - noise_rate,
                    *[noise_rate / (self.class_count - 1)] * (probabilities.shape[1] - 1),
                ]
            )
            return probabilities * ((1 - conditional) * symmetric + conditional * transitions[rows])

        def compute_loss(parameters: np.ndarray) -> float:
            joint = compute_joint(parameters, slice(THRESHOLDS.max_fit_images))
            return -np.log(joint.sum(1)).mean()

        bounds = [
            THRESHOLDS.noise_logit_bounds,
            (0, max_conditional),
            *[THRESHOLDS.log_weight_bounds] * len(self.scores),
        ]
        result = minimize(compute_loss, start, bounds=bounds, tol=THRESHOLDS.tolerance)
        joint = compute_joint(result.x, slice(None))
        return NoiseFit(joint / joint.sum(1, keepdims=True), result.x, result.fun)
