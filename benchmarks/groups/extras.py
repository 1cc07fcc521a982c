"""Multi-pass attribution and visualisation methods, compared with the peers that have them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np

from benchmarks.agreement import Agreement, check_correlation, merge_agreements
from benchmarks.attribution import AttributionTask
from benchmarks.model import BenchmarkModel
from benchmarks.peers.remote import Peer
from benchmarks.table import CONVATLAS, Row, make_speedup_row
from benchmarks.timing import Run, Runner, make_runner, run_interleaved
from benchmarks.workload import Workload
from convatlas.analysis.filters.activation_maximization import CLASS_STEPS
from convatlas.analysis.filters.gradient_ascent import FourierParameterization, run_gradient_ascent
from convatlas.analysis.heatmaps import methods
from convatlas.analysis.heatmaps.attribution import AttributionContext
from convatlas.backend import Tensor
from convatlas.inputs.preprocessing import PREPROCESS_PRESETS

# pytorch-grad-cam scores every filter; this layer has 128, the number that convatlas scores.
SCORE_CAM_LAYER = "layer2.1.out"


def run_benchmarks(workload: Workload) -> Iterator[Row]:
    resnet = BenchmarkModel("resnet18", workload.temp_directory)
    small_cnn = BenchmarkModel("cifar10-cnn", workload.temp_directory)
    photo = resnet.load_pixels(workload.sample_photos(1))
    with (
        Peer("xplique") as xplique,
        Peer("tf-keras-vis") as keras_vis,
        Peer("pytorch-grad-cam") as grad_cam,
    ):
        for top_k in (1, 3):
            yield _benchmark_scorecam(
                workload,
                AttributionTask(resnet, photo, top_k, SCORE_CAM_LAYER),
                [keras_vis, grad_cam],
            )
            task = AttributionTask(resnet, photo, top_k)
            yield _benchmark_occlusion(workload, task, xplique)
            yield _benchmark_smoothgrad(workload, task, [xplique, keras_vis])
            yield _benchmark_integrated_gradients(workload, task, xplique)
            yield _benchmark_activation_maximization(
                workload, small_cnn, list(range(top_k)), [xplique, keras_vis]
            )


def _run_with_peers(
    workload: Workload, runner: Runner, peer_runners: dict[str, Runner]
) -> tuple[Run, dict[str, Run]]:
    runs = run_interleaved({CONVATLAS: runner} | peer_runners, workload.get_rounds(5))
    return runs.pop(CONVATLAS), runs


def _format_title(method: str, model: BenchmarkModel, class_count: int) -> str:
    return f"{method}, {model.title}, {class_count} {'class' if class_count == 1 else 'classes'}"


def _get_title_and_target(method: str, task: AttributionTask) -> tuple[str, int]:
    """Return the row's title and minimum speedup; several classes can share forward passes."""
    class_count = len(task.classes)
    return _format_title(method, task.model, class_count), 1 if class_count == 1 else 2


def _compare_heatmaps(
    workload: Workload, method: str, task: AttributionTask, runner: Runner, **peer_runners: Runner
) -> Row:
    run, peer_runs = _run_with_peers(workload, runner, peer_runners)
    title, target = _get_title_and_target(method, task)
    return make_speedup_row(
        title, run, peer_runs, target, lambda _, maps: check_correlation("", run.result[0], maps)
    )


def _preprocess_gray(task: AttributionTask, level: int) -> np.ndarray:
    return task.model.preprocess(np.full(3, level))


def _benchmark_scorecam(workload: Workload, task: AttributionTask, peers: list[Peer]) -> Row:
    peer_runners = {peer.name: task.make_peer_cam_runner(peer, ["scorecam"]) for peer in peers}
    run, peer_runs = _run_with_peers(
        workload, task.make_convatlas_runner([methods.compute_scorecam]), peer_runners
    )
    title, target = _get_title_and_target(
        f"Score-CAM of {methods.SCORECAM_FILTER_COUNT} filters", task
    )

    def check_agreement(peer: str, maps: list[np.ndarray]) -> Agreement:
        if peer == "tf-keras-vis":  # its softmax is over classes; convatlas's is over filters
            return check_correlation("", run.result[0], maps[0], same_formula=False)
        same_mask_maps = task.make_convatlas_runner([_compute_scorecam_with_peer_masks])().result[0]
        return merge_agreements(
            Agreement(check_correlation("", run.result[0], maps[0]).text),
            check_correlation("and with its masks", same_mask_maps, maps[0]),
        )

    return make_speedup_row(title, run, peer_runs, target, check_agreement)


def _compute_scorecam_with_peer_masks(context: AttributionContext) -> np.ndarray:
    """Score-CAM with pytorch-grad-cam's masks: aligned corners, and the mean colour as baseline."""
    image_size, grid = np.array(context.pixels.shape[:2]), np.array(context.activation.shape[:2])
    stride = (image_size - 1) / (grid - 1)
    extent = np.stack([0.5 - stride / 2, grid * stride]) / image_size
    with patch.object(
        methods, "BASELINE_GREY", np.array(PREPROCESS_PRESETS["torch"].mean, np.float32)
    ):
        return methods.compute_scorecam(replace(context, extent=extent))


def _benchmark_occlusion(workload: Workload, task: AttributionTask, xplique: Peer) -> Row:
    # xplique needs an integer stride, which the default of 10 steps does not give.
    steps = workload.get_size(8, 4)
    return _compare_heatmaps(
        workload,
        f"Occlusion with {steps**2} patches",
        task,
        task.make_convatlas_runner([partial(methods.compute_occlusion, steps=steps)]),
        xplique=task.make_peer_runner(
            xplique,
            "prepare_occlusion",
            steps=steps,
            fill_value=_preprocess_gray(task, methods.BASELINE_GREY),
        ),
    )


def _benchmark_integrated_gradients(
    workload: Workload, task: AttributionTask, xplique: Peer
) -> Row:
    steps = workload.get_size(methods.INTEGRATION_STEPS, 3)
    return _compare_heatmaps(
        workload,
        f"Integrated gradients in {steps} steps",
        task,
        task.make_convatlas_runner(
            [partial(methods.compute_integrated_gradients, steps=steps, power=1)]
        ),
        xplique=task.make_peer_runner(
            xplique, "prepare_integrated_gradients", steps=steps, baseline=_preprocess_gray(task, 0)
        ),
    )


def _benchmark_smoothgrad(workload: Workload, task: AttributionTask, peers: list[Peer]) -> Row:
    def make_runners(samples: int, noise: float) -> tuple[Runner, dict[str, Runner]]:
        return task.make_convatlas_runner(
            [partial(methods.compute_smoothgrad, samples=samples, noise=noise)]
        ), {
            peer.name: task.make_peer_runner(
                peer, "prepare_smoothgrad", samples=samples, noise=noise
            )
            for peer in peers
        }

    samples = workload.get_size(methods.SMOOTHGRAD_SAMPLES, 2)
    run, peer_runs = _run_with_peers(workload, *make_runners(samples, methods.SMOOTHGRAD_NOISE))
    runner, peer_runners = make_runners(1, 0.0)

    def check_agreement(peer: str, _: np.ndarray) -> Agreement:
        # Each library samples its own noise, so compare with noise=0.
        return check_correlation("without noise,", runner().result[0], peer_runners[peer]().result)

    title, target = _get_title_and_target(f"SmoothGrad of {samples} samples", task)
    return make_speedup_row(title, run, peer_runs, target, check_agreement)


def _benchmark_activation_maximization(
    workload: Workload, model: BenchmarkModel, classes: list[int], peers: list[Peer]
) -> Row:
    network, steps = model.network, workload.get_size(CLASS_STEPS, 32)
    backend, shape = network.backend, network.info.input_shape
    jitter = shape[0] // 16

    def compute_logit(images: Tensor, indices: Tensor) -> Tensor:
        return backend.xp.batch_gather(network.forward_logits(images), indices)

    def maximize_logits() -> np.ndarray:
        """The regularised variant of `maximize_classes` alone, in `steps` steps."""
        space, batch_size = FourierParameterization(shape), network.info.batch_size
        return run_gradient_ascent(
            backend, compute_logit, space, np.array(classes), steps, jitter, batch_size
        )

    job_args = {
        "model_path": model.logits_model_path,
        "classes": classes,
        "steps": steps,
        "jitter": jitter,
    }
    run, peer_runs = _run_with_peers(
        workload,
        make_runner(maximize_logits),
        {peer.name: peer.make_job("prepare_activation_maximization", **job_args) for peer in peers},
    )

    def check_agreement(_: str, images: np.ndarray) -> Agreement:
        # The images differ by design; check that each is classified as its target class.
        correct, peer_correct = (
            np.sum(network.predict(batch) == classes) for batch in (run.result, images)
        )
        text = f"{peer_correct} of {len(classes)} classified as the target (convatlas: {correct})"
        return Agreement(text, bool(correct >= peer_correct))

    title = _format_title(f"Feature visualisation in {steps} steps", model, len(classes))
    return make_speedup_row(title, run, peer_runs, 1, check_agreement)
