"""Precision and recall of the diagnosis on injected faults. It was tuned on other seeds."""

import itertools
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any
from unittest.mock import patch

import numpy as np

import convatlas
from benchmarks.faults import corruptions, shortcuts
from benchmarks.faults.classifiers import (
    SETUPS,
    Split,
    make_feature_extractor,
    make_splits,
    train_classifier,
)
from benchmarks.model import BenchmarkModel
from benchmarks.peers.remote import Peer
from benchmarks.table import Row, make_cost_row
from benchmarks.workload import Workload
from convatlas import terminal

SEED, SHORTCUT_SEED = 2028, 2029
INPUT_SETTINGS = {"preprocess": "none", "channels": "rgb", "label_order": "from-0"}


def run_benchmarks(workload: Workload) -> Iterator[Row]:
    for benchmark in (
        _evaluate_shortcuts,
        _evaluate_clean_cases,
        _evaluate_label_errors,
        _evaluate_error_slices,
        _evaluate_near_duplicates,
        _measure_detector_cost,
    ):
        yield from benchmark(workload)


def _detect_findings(kind: str, model: Any, split: Split) -> list[dict[str, Any]]:
    findings = convatlas.analyse(
        model, split.pixels, labels=split.labels, **INPUT_SETTINGS
    ).findings
    return [finding for finding in findings if finding["kind"] == kind]


def _compute_precision_recall(
    detected: Iterable[Any], expected: Iterable[Any]
) -> tuple[float, float]:
    detected, expected = set(detected), set(expected)
    true_positives = len(detected & expected)
    return true_positives / max(len(detected), 1), true_positives / len(expected)


def _compute_f1(detected: Iterable[int], expected: Iterable[int]) -> float:
    precision, recall = _compute_precision_recall(detected, expected)
    return 2 * precision * recall / (precision + recall or 1)


def _make_precision_recall_row(
    title: str, scores: list[tuple[float, float]], *minimums: float
) -> Row:
    means = np.mean(scores or [(0, 0)], 0)
    result, target = ("precision {:.2f}, recall {:.2f}".format(*pair) for pair in (means, minimums))
    return Row(title, result, "", "", target, bool((means >= minimums).all()))


def _iter_cases(workload: Workload, is_clean: bool) -> Iterator[shortcuts.ShortcutCase]:
    for index in itertools.count():
        yield shortcuts.make_case(
            index, SHORTCUT_SEED, workload.data_directory, workload.cifar_directory, is_clean
        )


def _evaluate_shortcuts(workload: Workload) -> Iterator[Row]:
    strong_cases = (
        c for c in _iter_cases(workload, False) if c.flip_rate >= 0.5 and c.effect_size >= 0.3
    )
    count, scores, missed = workload.get_size(40, 1), [], []
    for case in itertools.islice(strong_cases, count):
        findings = [
            f for f in _detect_findings("shortcut", case.model, case.held_out) if f["class"] == 0
        ]
        if findings:
            scores.append(_compute_precision_recall(findings[0]["images"], case.affected_indices))
        else:
            missed.append(case.title)
    title = f"{count} shortcuts with a flip rate of at least 50%"
    result = f"{len(scores)} found" + (f"; missed: {'; '.join(missed)}" if missed else "")
    yield Row(title, result, "", "", "90% found", len(scores) >= 0.9 * count)
    yield _make_precision_recall_row("Images with the spurious feature", scores, 0.9, 0.8)


def _evaluate_clean_cases(workload: Workload) -> Iterator[Row]:
    """Count false positives. Skip cases where a feature unseen in training flips predictions."""
    count, clean_cases = (
        workload.get_size(20, 1),
        (c for c in _iter_cases(workload, True) if c.effect_size < 0.2),
    )
    false_positives = [
        f"{case.title}: {findings[0]['cue']}"
        for case in itertools.islice(clean_cases, count)
        if (findings := _detect_findings("shortcut", case.model, case.held_out))
    ]
    result = "; ".join([f"false positives: {len(false_positives)}", *false_positives])
    yield Row(f"{count} clean cases", result, "", "", "at most 1", len(false_positives) <= 1)


def _load_test_set(workload: Workload, count: int) -> tuple[Any, Split]:
    small_cnn = BenchmarkModel("cifar10-cnn", workload.temp_directory)
    pixels = small_cnn.load_pixels(
        workload.subsample(workload.cifar_directory / "cifar10-test-jpeg", count)
    )
    return small_cnn.keras_model, Split(pixels.astype(np.uint8), np.arange(count) * 10 // count)


def _train_photo_classifier(workload: Workload, rng: np.random.Generator) -> tuple[Any, Split]:
    training, held_out = make_splits(
        SETUPS[3], workload.data_directory, workload.cifar_directory, rng
    )
    return train_classifier(SETUPS[3], training, SEED), held_out


def _evaluate_label_errors(workload: Workload) -> Iterator[Row]:
    rng = np.random.default_rng(SEED)
    with np.load(workload.cifar_directory / "cifar10.npz") as arrays:
        lossless = Split(arrays["x_test"], arrays["y_test"].ravel())
    model, jpegs = _load_test_set(workload, workload.get_size(10_000, 500))
    datasets = {"six-layer network, lossless": (model, lossless), "the same, JPEG": (model, jpegs)}
    if not workload.quick:
        datasets[SETUPS[3]] = _train_photo_classifier(workload, rng)
    with Peer("cleanlab") as peer:

        def make_row(
            title: str, model: Any, fraction: float, split: Split, flipped: Any, job: str
        ) -> Row:
            is_memorised = job == "prepare_from_features"
            predictor = make_feature_extractor(model) if is_memorised else model
            values = predictor.predict(split.pixels, verbose=0)
            peer_run = peer.make_job(job, labels=split.labels, values=values)()
            detected = [
                i for f in _detect_findings("label-error", model, split) for i in f["images"]
            ]
            f1, peer_f1 = (
                _compute_f1(detected, flipped),
                0 if peer_run.error else _compute_f1(peer_run.result, flipped),
            )
            return Row(
                f"{fraction:.0%} label errors in {len(values):,}; {title}",
                f"F1 {f1:.2f}",
                f"cleanlab from {job.rpartition('_')[2]}: {peer_run.error or f'F1 {peer_f1:.2f}'}",
                "",
                "no worse" if is_memorised else "F1 0.86",
                f1 >= (peer_f1 if is_memorised else 0.86),
            )

        for title, (model, split) in list(datasets.items())[:2]:
            noisy, flipped = corruptions.add_pair_flip_label_noise(split, 0.05, rng)
            yield make_row(
                f"{title}, pair-flip noise",
                model,
                0.05,
                noisy,
                flipped,
                "prepare_from_probabilities",
            )
        for fraction in (0.05, 0.15):
            for title, (model, split) in datasets.items():
                noisy, flipped = corruptions.add_uniform_label_noise(split, fraction, rng)
                yield make_row(title, model, fraction, noisy, flipped, "prepare_from_probabilities")
            training = make_splits(
                SETUPS[0], workload.data_directory, workload.cifar_directory, rng
            )[0]
            noisy, flipped = corruptions.add_uniform_label_noise(training, fraction, rng)
            model = train_classifier(SETUPS[0], noisy, SEED, workload.get_size(40, 1))
            yield make_row(
                "a memorised training set", model, fraction, noisy, flipped, "prepare_from_features"
            )


def _evaluate_error_slices(workload: Workload) -> Iterator[Row]:
    rng, scores = np.random.default_rng(SEED), []
    datasets = [
        _load_test_set(workload, count) for count in (2000, 5000)[: workload.get_size(2, 1)]
    ]
    datasets += [] if workload.quick else [_train_photo_classifier(workload, rng)]
    for (model, split), corruption in itertools.product(datasets, corruptions.CORRUPTIONS):
        corrupted, indices = corruptions.add_error_slice(split, corruption, rng)
        is_correct = model.predict(corrupted.pixels, verbose=0).argmax(1) == split.labels
        controls = np.setdiff1d(
            np.flatnonzero(np.isin(split.labels, split.labels[indices])), indices
        )
        if is_correct[indices].mean() <= is_correct[controls].mean() - 0.3:
            slices = [
                finding["images"] for finding in _detect_findings("error-slice", model, corrupted)
            ]
            scores.append(
                _compute_precision_recall(
                    max([[], *slices], key=lambda g: _compute_f1(g, indices)), indices
                )
            )
            terminal.log_message(f"{corruption}, {len(indices)} of {len(is_correct)}: {scores[-1]}")
    yield _make_precision_recall_row(
        f"{len(scores)} error slices, accuracy 30 points below the rest", scores, 0.8, 0.6
    )


def _evaluate_near_duplicates(workload: Workload) -> Iterator[Row]:
    """Near-duplicates already in the public datasets count as false positives."""
    rng, (model, jpegs) = (
        np.random.default_rng(SEED),
        _load_test_set(workload, workload.get_size(10_000, 500)),
    )
    datasets = {"32 px": (model, jpegs)}
    if not workload.quick:
        resnet = BenchmarkModel("resnet18", workload.temp_directory)
        pixels = resnet.load_pixels(workload.data_directory / "imagenet-sample").astype(np.uint8)
        datasets["224 px"] = (resnet.keras_model, Split(pixels, np.arange(len(pixels))))
    for resolution, (model, split) in datasets.items():
        corrupted, expected = corruptions.add_near_duplicates(split, len(split.labels) // 20, rng)
        groups = [
            g
            for finding in _detect_findings("duplicate-images", model, corrupted)
            for g in finding["groups"]
        ]
        pairs = [pair for group in groups for pair in itertools.combinations(group, 2)]
        title = (
            f"{len(expected)} near-duplicates among {len(split.labels):,} images of {resolution}"
        )
        yield _make_precision_recall_row(
            title, [_compute_precision_recall(pairs, expected)], 0.9, 0.9
        )


def _measure_detector_cost(workload: Workload) -> Iterator[Row]:
    """TensorFlow is already imported here, which overstates the detectors' fraction of the time."""
    terminal.stage_seconds.clear()
    start = time.perf_counter()
    # An empty cache, because the `concepts` group scans the same images with the same model.
    with patch.dict(os.environ, CONVATLAS_CACHE=str(workload.temp_directory / "cost-cache")):
        convatlas.report("cifar10-cnn", workload.cifar_jpegs, workload.temp_directory / "cost")
    # A plain dict, so that an unknown stage name raises KeyError instead of counting as 0 s.
    total, stages = time.perf_counter() - start, dict(terminal.stage_seconds)
    detectors = sum(
        stages[f"detect {kind}"]
        for kind in ("shortcut", "error-slice", "label-error", "duplicate-images")
    )
    yield make_cost_row(
        "The four detectors, on 10,000 images", detectors, "the whole report", total, 0.15
    )
