"""The scan for each filter's top-k images, from memory and from JPEG files."""

import uuid
from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import numpy as np

from benchmarks.agreement import Agreement, check_equal
from benchmarks.model import BenchmarkModel, get_fastest_forward
from benchmarks.peers.remote import Peer
from benchmarks.table import CONVATLAS, Row, make_rate_formatter, make_speedup_row
from benchmarks.timing import Runner, make_runner, run_interleaved
from benchmarks.workload import Workload
from convatlas.analysis.filters.activation_statistics import (
    ActivationStatistics,
    compute_statistics,
    find_unlocated_images,
    rank_images,
)
from convatlas.analysis.network import Network
from convatlas.analysis.scanning.image_cache import ImageCache
from convatlas.analysis.scanning.reduction import compile_reduction
from convatlas.analysis.scanning.scanner import Scanner
from convatlas.analysis.scanning.table import ScanTable
from convatlas.inputs.images.arrays import ArrayImages
from convatlas.inputs.images.discovery import find_image_files
from convatlas.inputs.images.image_set import ImageSet
from convatlas.structure.layer_selection import select_layers
from convatlas.structure.layers import Layer

TOP_K = 16
MIN_SPEED_RATIO = 0.8


def run_benchmarks(workload: Workload) -> Iterator[Row]:
    small_cnn = BenchmarkModel("cifar10-cnn", workload.temp_directory)
    files = find_image_files(workload.cifar_jpegs)
    pixels = small_cnn.load_pixels(workload.cifar_jpegs)
    sources = {"images in memory": _make_array_images(small_cnn, pixels), "JPEG files": files}
    yield from _compare_with_forward(workload, small_cnn, pixels, sources)

    with Peer("Keras predict + NumPy") as peer:
        yield _compare_with_peer(
            workload, small_cnn, pixels, peer, 4, model_path=small_cnn.logits_model_path
        )
    with Peer("zennit-crp") as peer:
        # Drop the input and softmax layers.
        layers = [
            (type(x).__name__, x.get_config(), x.get_weights())
            for x in small_cnn.keras_model.layers
        ]
        yield _compare_with_peer(
            workload, small_cnn, pixels[::5], peer, 10, keras_layers=layers[1:-1]
        )

    for name, count in (("vgg16", 48), ("resnet50", 160)):
        model, directory = (
            BenchmarkModel(name, workload.temp_directory),
            workload.sample_photos(workload.get_size(count, 4)),
        )
        sources = {"JPEG files": find_image_files(directory)}
        yield from _compare_with_forward(workload, model, model.load_pixels(directory), sources)


def _make_array_images(model: BenchmarkModel, pixels: np.ndarray) -> ImageSet:
    """Wrap `pixels` with synthetic labels, so that the scan also computes per-class statistics."""
    return ArrayImages(pixels, np.arange(len(pixels)) % model.network.task.target_count, "pixels")


def _get_scanned_layers(model: BenchmarkModel) -> list[Layer]:
    return select_layers(model.network.info, model.network.task.target_count).scanned


def run_top_k_scan(
    scanner: Scanner, groups: np.ndarray, top_k: int
) -> tuple[ScanTable, list[ActivationStatistics]]:
    """Scan, then aggregate each layer's statistics. `groups` has each image's class, or -1."""
    table = scanner.scan(top_k)
    top = rank_images(table.activations, top_k)
    table = scanner.rescan(find_unlocated_images(table.activations, top))
    return table, compute_statistics(table.activations, top, groups)


def make_scan_runner(model: BenchmarkModel, images: ImageSet) -> Runner:
    """Time the scan and the top-k aggregation. Only the first round traces the network."""
    context, network = model.make_context(images), model.network
    spec, labels = context.scanner.spec, context.data.main.labels.ground_truth
    reduce_batch = compile_reduction(network, spec, spec.precision)

    def run() -> tuple[np.ndarray, np.ndarray]:
        # A unique `key` misses the record cache, so that each round scans every image.
        inputs, key = ImageCache(images, context.pipeline.resize_config), uuid.uuid4().hex
        # Unpatched, each `Scanner` would trace the network again and validate its first batch.
        with (
            patch(f"{Scanner.__module__}.{compile_reduction.__name__}", lambda *_: reduce_batch),
            patch.object(Network, Network.validate.__name__, lambda *_: None),
        ):
            scanner = Scanner(spec, network, key, inputs, labels)
            table, statistics = run_top_k_scan(scanner, context.data.groups, TOP_K)
        predictions = table.columns.targets.read_all()[:, 0]
        return predictions, np.vstack([layer.top.image for layer in statistics])

    return make_runner(run)


def format_scan_title(model: BenchmarkModel, count: int, source: str) -> str:
    layer_count = len(_get_scanned_layers(model))
    return f"Scan of {layer_count} layers, {model.title}, {count:,} {source}"


def _compare_with_forward(
    workload: Workload, model: BenchmarkModel, pixels: np.ndarray, sources: dict[str, ImageSet]
) -> Iterator[Row]:
    runners = {source: make_scan_runner(model, images) for source, images in sources.items()}
    runs, count = (
        run_interleaved(runners | model.make_forward_runners(pixels), workload.get_rounds(3)),
        len(pixels),
    )

    def check_agreement(result: tuple[np.ndarray, ...], _: str, outputs: np.ndarray) -> Agreement:
        return check_equal("predictions", result[0], outputs.argmax(1))

    for source in sources:
        run, title = runs[source], format_scan_title(model, count, source)
        yield make_speedup_row(
            title,
            run,
            get_fastest_forward(runs),
            MIN_SPEED_RATIO,
            partial(check_agreement, run.result),
            make_rate_formatter(count),
        )


def _compare_with_peer(
    workload: Workload,
    model: BenchmarkModel,
    pixels: np.ndarray,
    peer: Peer,
    min_speedup: float,
    **model_args: object,
) -> Row:
    peer_runner = peer.make_job(
        "prepare_top_images",
        layers=[layer.output_name for layer in _get_scanned_layers(model)],
        inputs=model.preprocess(pixels),
        top_k=TOP_K,
        batch_size=model.network.info.batch_size,
        **model_args,
    )
    runner = make_scan_runner(model, _make_array_images(model, pixels))
    runs = run_interleaved({CONVATLAS: runner, peer.name: peer_runner}, workload.get_rounds(2))
    run = runs.pop(CONVATLAS)
    top_images = run.result[1]

    def check_agreement(_: str, expected: np.ndarray) -> Agreement:
        # convatlas stores -1 at a rank when too few images activate the filter.
        return check_equal(
            "image at each rank", top_images[top_images >= 0], expected[top_images >= 0]
        )

    title = format_scan_title(model, len(pixels), "images in memory")
    return make_speedup_row(
        title, run, runs, min_speedup, check_agreement, make_rate_formatter(len(pixels))
    )
