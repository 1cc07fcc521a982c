"""xplique's attributions and feature visualisation."""

from collections.abc import Callable
from typing import Any

import numpy as np
from xplique import attributions
from xplique.features_visualizations import Objective, optimize, transformations

from benchmarks.peers.with_keras import load_cached_model

PACKAGES = ("xplique", "tensorflow", "keras")

type Job = Callable[[], np.ndarray]


def _make_job(explainer: Any, inputs: np.ndarray, classes: np.ndarray) -> Job:
    targets = np.eye(explainer.model.output_shape[-1], dtype=np.float32)[classes]
    return lambda: np.asarray(explainer(inputs, targets))


def prepare_cams(
    model_path: str,
    layer: str,
    methods: list[str],
    inputs: np.ndarray,
    classes: np.ndarray,
    batch_size: int,
) -> Callable[[], list[np.ndarray]]:
    cam_classes = {"gradcam": attributions.GradCAM, "gradcam_plus_plus": attributions.GradCAMPP}
    explainers = [
        cam_classes[name](load_cached_model(model_path), batch_size=batch_size, conv_layer=layer)
        for name in methods
    ]
    jobs = [_make_job(explainer, inputs, classes) for explainer in explainers]
    return lambda: [job()[..., 0] for job in jobs]


def prepare_occlusion(
    model_path: str,
    inputs: np.ndarray,
    classes: np.ndarray,
    batch_size: int,
    steps: int,
    fill_value: np.ndarray,
) -> Job:
    input_size = inputs.shape[1]
    patch_size = input_size // 4
    stride = (input_size - patch_size) // (steps - 1)
    explainer = attributions.Occlusion(
        load_cached_model(model_path),
        batch_size,
        patch_size=patch_size,
        patch_stride=stride,
        occlusion_value=fill_value,
    )
    job = _make_job(explainer, inputs, classes)
    # xplique sums over the patches that cover a pixel; convatlas averages.
    coverage = np.zeros(input_size)
    for start in range(0, input_size - patch_size + 1, stride):
        coverage[start : start + patch_size] += 1
    return lambda: job()[..., 0] / np.outer(coverage, coverage)


def prepare_smoothgrad(
    model_path: str,
    inputs: np.ndarray,
    classes: np.ndarray,
    batch_size: int,
    samples: int,
    noise: float,
) -> Job:
    noise_std = noise * float(np.ptp(inputs))
    explainer = attributions.SmoothGrad(
        load_cached_model(model_path),
        batch_size=batch_size,
        reducer=None,
        nb_samples=samples,
        noise=noise_std,
    )
    job = _make_job(explainer, inputs, classes)
    return lambda: np.abs(job()).sum(-1)


def prepare_integrated_gradients(
    model_path: str,
    inputs: np.ndarray,
    classes: np.ndarray,
    batch_size: int,
    steps: int,
    baseline: np.ndarray,
) -> Job:
    # xplique's `steps` counts points on the path; convatlas counts intervals.
    explainer = attributions.IntegratedGradients(
        load_cached_model(model_path),
        batch_size=batch_size,
        reducer="sum",
        steps=steps + 1,
        baseline_value=baseline,
    )
    job = _make_job(explainer, inputs, classes)
    return lambda: job()[..., 0]


def prepare_activation_maximization(
    model_path: str, classes: list[int], steps: int, jitter: int
) -> Job:
    objective = Objective.neuron(load_cached_model(model_path), -1, classes)
    transform = transformations.compose_transformations(
        [transformations.pad(jitter), transformations.random_jitter(2 * jitter)]
    )

    def run() -> np.ndarray:
        images, _ = optimize(
            objective,
            nb_steps=steps,
            values_range=(0, 255),
            transformations=transform,
            custom_shape=None,
        )
        return np.asarray(images[-1])

    return run
