"""The CAM methods that share one forward and backward pass, on VGG16."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from PIL import Image

from benchmarks.agreement import Agreement, check_correlation, merge_agreements
from benchmarks.attribution import AttributionTask
from benchmarks.model import BenchmarkModel, get_fastest_forward
from benchmarks.peers.remote import Peer
from benchmarks.table import CONVATLAS, Row, format_duration, make_cost_row, make_speedup_row
from benchmarks.timing import run_interleaved
from benchmarks.workload import Workload
from convatlas.analysis.heatmaps.methods import METHODS

CAM_NAMES = ["gradcam", "gradcam_plus_plus", "hirescam", "layercam"]
# xplique uses a map's mean where the paper uses its sum; tf-keras-vis normalises the weights.
DIFFERENT_FORMULAS = {("xplique", "gradcam_plus_plus"), ("tf-keras-vis", "gradcam_plus_plus")}


def run_benchmarks(workload: Workload) -> Iterator[Row]:
    vgg = BenchmarkModel("vgg16", workload.temp_directory)
    pixels = vgg.load_pixels(workload.sample_photos(workload.get_size(16, 2)))
    cams = [METHODS[name].compute for name in CAM_NAMES]
    title = "VGG16, all four CAMs x 3 classes"

    runner = AttributionTask(vgg, pixels, 3).make_convatlas_runner(cams)
    runs = run_interleaved(
        {CONVATLAS: runner} | vgg.make_forward_runners(pixels), workload.get_rounds(4)
    )
    ((name, forward),) = get_fastest_forward(runs).items()
    formatter = partial(_format_per_photo, len(pixels))
    yield make_cost_row(
        f"{title}, {len(pixels)} photos",
        runs[CONVATLAS].seconds,
        name,
        forward.seconds,
        1.3,
        formatter,
    )

    with (
        Peer("xplique") as xplique,
        Peer("tf-keras-vis") as keras_vis,
        Peer("pytorch-grad-cam") as grad_cam,
    ):
        peers, subset = (xplique, keras_vis, grad_cam), pixels[:2]
        task = AttributionTask(vgg, subset, 3)
        peer_runners = {peer.name: task.make_peer_cam_runner(peer, CAM_NAMES[:2]) for peer in peers}
        runs = run_interleaved(
            {CONVATLAS: task.make_convatlas_runner(cams)} | peer_runners, workload.get_rounds(3)
        )
        for peer in peers:
            yield make_speedup_row(
                f"{title}, {len(subset)} photos (the peer: Grad-CAM and Grad-CAM++ only)",
                runs[CONVATLAS],
                {peer.name: runs[peer.name]},
                6 if peer is xplique else 1,
                partial(_check_heatmaps, runs[CONVATLAS].result),
                partial(_format_per_photo, len(subset)),
            )

        task = AttributionTask(vgg, pixels[:1], 1)
        peer_runners = {peer.name: task.make_peer_cam_runner(peer, CAM_NAMES[:1]) for peer in peers}
        runs = run_interleaved(
            {CONVATLAS: task.make_convatlas_runner(cams[:1])} | peer_runners, workload.get_rounds(8)
        )
        run = runs.pop(CONVATLAS)
        yield make_speedup_row(
            "VGG16, one Grad-CAM", run, runs, 1, partial(_check_heatmaps, run.result)
        )


def _format_per_photo(photo_count: int, seconds: float) -> str:
    return f"{format_duration(seconds / photo_count)} per photo"


def _check_heatmaps(actual: list[np.ndarray], peer: str, expected: list[np.ndarray]) -> Agreement:
    resample = Image.Resampling.BICUBIC if peer == "xplique" else Image.Resampling.BILINEAR
    agreements = [
        check_correlation(
            METHODS[name].label, maps, reference, resample, (peer, name) not in DIFFERENT_FORMULAS
        )
        for name, maps, reference in zip(CAM_NAMES, actual, expected, strict=False)
    ]
    return merge_agreements(*agreements)
