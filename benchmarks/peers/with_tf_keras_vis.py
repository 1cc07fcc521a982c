"""tf-keras-vis's heat maps and activation maximisation."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tf_keras_vis.activation_maximization import ActivationMaximization
from tf_keras_vis.activation_maximization.input_modifiers import Jitter
from tf_keras_vis.gradcam import Gradcam, GradcamPlusPlus
from tf_keras_vis.saliency import Saliency
from tf_keras_vis.scorecam import Scorecam
from tf_keras_vis.utils.scores import CategoricalScore

from benchmarks.peers.with_keras import load_cached_model

PACKAGES = ("tf-keras-vis", "tensorflow", "keras")
CAM_CLASSES = {"gradcam": Gradcam, "gradcam_plus_plus": GradcamPlusPlus, "scorecam": Scorecam}

type Job = Callable[[], np.ndarray]


def prepare_cams(
    model_path: str,
    layer: str,
    methods: list[str],
    inputs: np.ndarray,
    classes: np.ndarray,
    batch_size: int,
) -> Callable[[], list[np.ndarray]]:
    def run(name: str) -> np.ndarray:
        kwargs: dict[str, Any] = {"batch_size": batch_size} if name == "scorecam" else {}
        maps = CAM_CLASSES[name](load_cached_model(model_path))(
            CategoricalScore(classes.tolist()),
            inputs,
            penultimate_layer=layer,
            seek_penultimate_conv_layer=False,
            expand_cam=False,
            normalize_cam=False,
            **kwargs,
        )
        return np.asarray(maps)

    return lambda: [run(name) for name in methods]


def prepare_smoothgrad(
    model_path: str,
    inputs: np.ndarray,
    classes: np.ndarray,
    batch_size: int,
    samples: int,
    noise: float,
) -> Job:
    """`batch_size` is unused: tf-keras-vis runs one pass per noisy sample."""
    saliency = Saliency(load_cached_model(model_path))

    def run() -> np.ndarray:
        gradients = saliency(
            CategoricalScore(classes.tolist()),
            inputs,
            smooth_samples=samples,
            smooth_noise=noise,
            keepdims=True,
            gradient_modifier=None,
            normalize_map=False,
        )
        return np.abs(gradients).sum(-1)

    return run


def prepare_activation_maximization(
    model_path: str, classes: list[int], steps: int, jitter: int
) -> Job:
    model = load_cached_model(model_path)
    maximizer = ActivationMaximization(model)
    seed_input = np.random.default_rng(0).normal(128, 12, (len(classes), *model.input_shape[1:]))
    return lambda: np.asarray(
        maximizer(
            CategoricalScore(classes),
            seed_input.astype(np.float32),
            input_modifiers=[Jitter(jitter)],
            regularizers=[],
            steps=steps,
        )
    )
