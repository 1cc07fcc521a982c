"""ONNX exports of PyTorch models: validated against PyTorch, and timed against a built-in."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.agreement import Agreement, check_correlation, check_equal
from benchmarks.groups.scanning import format_scan_title, make_scan_runner, run_top_k_scan
from benchmarks.model import BenchmarkModel
from benchmarks.peers.remote import Peer
from benchmarks.table import CONVATLAS, Row, make_rate_formatter, make_speedup_row
from benchmarks.timing import run_interleaved
from benchmarks.workload import Workload
from convatlas.commands.analysis import Analysis
from convatlas.inputs.images.arrays import ArrayImages
from convatlas.inputs.images.discovery import find_image_files
from convatlas.inputs.models.sources import resolve_model_source
from convatlas.settings import StudySettings
from convatlas.study.context import StudyContext, open_study

# Modules: an early one, a middle one, and the usual Grad-CAM target layer in PyTorch.
FAMILIES = {
    "ResNet": ("timm:resnet18", "layer1 layer3 layer4"),
    "ResNeXt": ("torchvision:resnext50_32x4d", "layer1 layer3 layer4"),
    "DenseNet": (
        "timm:densenet121",
        "features.transition1.conv features.transition3.conv features",
    ),
    "MobileNetV2": ("torchvision:mobilenet_v2", "features.3 features.13 features"),
    "MobileNetV3": ("torchvision:mobilenet_v3_small", "features.2 features.8 features"),
    "EfficientNet": ("timm:efficientnet_b0", "blocks.1 blocks.4 bn2"),
    "RegNet": ("timm:regnety_002", "s1 s3 s4"),
    "Inception": ("timm:inception_v3", "Mixed_5b Mixed_6e Mixed_7c"),
    "ConvNeXt": ("torchvision:convnext_tiny", "features.1 features.5 features"),
    "SqueezeNet": ("torchvision:squeezenet1_1", "features.3 features.9 features"),
    "ShuffleNet": ("torchvision:shufflenet_v2_x0_5", "stage2 stage3 conv5"),
}
EXPORTERS = {"dynamo": True, "TorchScript": False}
LOGIT_TOLERANCE = 1e-3  # relative to the largest absolute logit
MIN_SPEED_RATIO = 0.9


class OnnxModel(BenchmarkModel):
    """The ONNX export of a built-in model, with the same preprocessing."""

    def __init__(self, path: Path, built_in: BenchmarkModel) -> None:
        source = resolve_model_source(StudySettings(model=str(path)), Path())
        self.source = replace(source, pretrained_config=built_in.source.pretrained_config)
        self._load_network()


def run_benchmarks(workload: Workload) -> Iterator[Row]:
    built_in = BenchmarkModel("resnet18", workload.temp_directory)
    pixels = built_in.load_pixels(workload.sample_photos(workload.get_size(16, 4)))
    inputs = built_in.preprocess(pixels)
    with Peer("PyTorch") as peer:
        for family in list(FAMILIES)[: workload.get_size(len(FAMILIES), 1)]:
            yield from _compare_with_pytorch(peer, family, pixels, inputs, workload.temp_directory)
        path, weights = workload.temp_directory / "resnet18.onnx", str(built_in.source.path)
        exports = {str(path): True}
        _run_job(
            peer,
            "prepare_export",
            model="timm:resnet18",
            inputs=inputs,
            exports=exports,
            weights=weights,
        )

    images = find_image_files(workload.sample_photos(workload.get_size(500, 4)))
    models = {CONVATLAS: OnnxModel(path, built_in), "built in": built_in}
    runs = run_interleaved(
        {name: make_scan_runner(model, images) for name, model in models.items()},
        workload.get_rounds(4),
    )
    run = runs.pop(CONVATLAS)
    yield make_speedup_row(
        format_scan_title(built_in, len(images), "JPEG files, from ONNX"),
        run,
        runs,
        MIN_SPEED_RATIO,
        lambda _, expected: check_equal("image at each rank", run.result[1], expected[1]),
        make_rate_formatter(len(images)),
    )


def _run_job(peer: Peer, job: str, **arguments: Any) -> Any:
    run = peer.make_job(job, **arguments)()
    if run.error:
        raise RuntimeError(f"{peer.name} {run.error}")
    return run.result


def _compare_with_pytorch(
    peer: Peer, family: str, pixels: np.ndarray, inputs: np.ndarray, temp_directory: Path
) -> Iterator[Row]:
    model, modules = FAMILIES[family][0], FAMILIES[family][1].split()
    exports = {str(temp_directory / f"{name}.onnx"): dynamo for name, dynamo in EXPORTERS.items()}
    _run_job(peer, "prepare_export", model=model, inputs=inputs, exports=exports)
    expected = _run_job(
        peer, "prepare_reference_outputs", model=model, inputs=inputs, modules=modules
    )
    supports = _run_job(peer, "prepare_gradient_supports", model=model, modules=modules)
    for exporter, path in zip(EXPORTERS, exports, strict=True):
        # Omit the last module, to check that it is the default heat-map layer.
        settings = StudySettings(
            model=path, preprocess="torch", head="softmax", layers=modules[:-1]
        )
        context = open_study(settings, Path(), images=ArrayImages(pixels, None, "photos"))
        maps = [heatmap.values for heatmap in Analysis(context).heatmaps()]
        agreements = [
            _check_logits(context.network.compute_logits(pixels), expected["logits"]),
            _check_top_patches(context, expected["argmax_positions"]),
            check_correlation("Grad-CAM", np.stack(maps), expected["gradcam"]),
            _check_receptive_fields(context, supports),
        ]
        title = f"{family} ({model}, random weights), {exporter} exporter, {len(pixels)} photos"
        is_met = all(agreement.passed for agreement in agreements)
        yield Row(
            title,
            context.layers.heatmap.output_name,
            f"PyTorch: {modules[-1]}",
            "",
            "equal outputs",
            is_met,
            agreements,
        )


def _check_logits(actual: np.ndarray, expected: np.ndarray) -> Agreement:
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    return Agreement(f"logits within {error:.0e}", bool(error < LOGIT_TOLERANCE))


def _check_top_patches(context: StudyContext, positions: np.ndarray) -> Agreement:
    _, statistics = run_top_k_scan(context.scanner, context.data.groups, 1)
    rankings = [layer.top for layer in statistics]
    actual = np.vstack([np.hstack([ranking.image, ranking.cell[:, 0]]) for ranking in rankings])
    is_active = actual[:, 0] >= 0
    return check_equal(
        "top patch", (actual == positions).all(1)[is_active], np.ones(is_active.sum(), bool)
    )


def _check_receptive_fields(context: StudyContext, supports: np.ndarray) -> Agreement:
    max_error = 0.0
    for layer, (cell, *support) in zip(
        context.layers.scanned, supports.swapaxes(1, 2), strict=True
    ):
        start = layer.receptive_field.offset + cell * layer.receptive_field.stride
        max_error = max(
            max_error,
            np.abs(np.subtract([start, start + layer.receptive_field.size], support)).max(),
        )
    sizes = ", ".join(f"{layer.receptive_field.size[0]:g}" for layer in context.layers.scanned)
    return Agreement(
        f"receptive fields of {sizes} pixels, {max_error:g} off the gradient's support",
        max_error == 0,
    )
