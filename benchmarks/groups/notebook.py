"""Heat maps through `convatlas.analyse`, on ResNet-50."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from PIL import Image

import convatlas
from benchmarks.agreement import MIN_AGREEMENT, Agreement
from benchmarks.model import BenchmarkModel
from benchmarks.peers.remote import Peer
from benchmarks.table import CONVATLAS, Row, make_cost_row, make_speedup_row
from benchmarks.timing import Runner, make_runner, run_interleaved
from benchmarks.workload import Workload
from convatlas.analysis.heatmaps.resampling import FULL_EXTENT, resize_map
from convatlas.commands.analysis import Analysis, Picture
from convatlas.hardware import has_bfloat16


def run_benchmarks(workload: Workload) -> Iterator[Row]:
    model, photos = (
        BenchmarkModel("resnet50", workload.temp_directory),
        workload.sample_photos(workload.get_size(500, 8)),
    )
    pixels = model.load_pixels(photos)
    analysis: Analysis = convatlas.analyse("resnet50", photos)
    inputs, classes = model.preprocess(pixels), model.network.predict(pixels)

    single_runners = {
        CONVATLAS: make_runner(lambda: analysis.heatmap(3))
    } | model.make_forward_runners(pixels[:1])
    seconds, *forward_seconds = (
        run.seconds for run in run_interleaved(single_runners, workload.get_rounds(20)).values()
    )
    yield make_cost_row(
        "`heatmap()` after the first, ResNet-50",
        seconds,
        "one forward pass",
        min(forward_seconds),
        1.3,
    )

    def make_peer_runner(peer: Peer) -> Runner:
        """Use the batch size that is fastest on 32 photos."""
        model_args = (
            {
                "model_path": model.logits_model_path,
                "layer": model.network.info.layers[-1].output_name,
            }
            if peer.name == "xplique"
            else {
                "architecture": "resnet50",
                "weights": str(model.source.path),
                "layer": "layer4",
            }
        )
        make_job = partial(peer.make_job, "prepare_cams", methods=["gradcam"], **model_args)
        trials = {
            str(size): make_job(inputs=inputs[:32], classes=classes[:32], batch_size=size)
            for size in (4, 8, 16, 32)
        }
        runs = run_interleaved(trials, workload.get_rounds(2))
        return make_job(
            inputs=inputs,
            classes=classes,
            batch_size=int(min(runs, key=lambda size: runs[size].seconds)),
        )

    analyses = {"float32": analysis}
    if has_bfloat16():
        analyses["bfloat16"] = convatlas.analyse("resnet50", photos, precision="bfloat16")
    with Peer("xplique") as xplique, Peer("pytorch-grad-cam") as grad_cam:
        runners = {peer.name: make_peer_runner(peer) for peer in (xplique, grad_cam)}
        runs = run_interleaved(
            runners | {name: make_runner(variant.heatmaps) for name, variant in analyses.items()},
            workload.get_rounds(2),
        )
    for name, target in zip(analyses, (1, 1.7), strict=False):
        yield make_speedup_row(
            f"`heatmaps()` of {len(pixels)} photo files in {name}, ResNet-50; peers get arrays",
            runs[name],
            {peer: runs[peer] for peer in runners},
            target,
            partial(_check_heatmaps, runs[name].result),
        )


def _check_heatmaps(actual: list[Picture], peer: str, expected: list[np.ndarray]) -> Agreement:
    resample = Image.Resampling.BICUBIC if peer == "xplique" else Image.Resampling.BILINEAR
    pairs = zip(actual, expected[0], strict=True)
    resized = (
        (resize_map(heatmap.values, FULL_EXTENT, reference.shape, resample), reference)
        for heatmap, reference in pairs
    )
    median = np.nanmedian([np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in resized])
    return Agreement(f"median r = {median:.4f}", bool(median >= MIN_AGREEMENT))
