"""The fast training recipe compared with the classic one, on CIFAR-10's hold-out split."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import mean

import numpy as np

from benchmarks.table import Row, format_duration, make_speedup_row
from benchmarks.timing import Run
from benchmarks.workload import Workload
from convatlas.network.training.loop import RECIPES
from convatlas.settings import Recipe, TrainingSettings
from convatlas.study.training import train_model

PUBLISHED_ACCURACY = 0.884
MIN_DEFAULT_ACCURACY = 0.9


def run_benchmarks(workload: Workload) -> Iterator[Row]:
    data = _prepare_dataset(workload)

    def run_training(recipe: Recipe, epochs: int, seed: int = 0) -> list[dict[str, float]]:
        training = TrainingSettings(data=str(data), recipe=recipe, epochs=epochs, seed=seed)
        return train_model(training, Path(), workload.temp_directory / "trained.keras")["history"]

    def run_fast_recipe(epochs: int, seed: int = 0) -> Run:
        """Return the final accuracy, and a time that includes tracing but not evaluation."""
        history = run_training("fast", epochs, seed)
        return Run(sum(epoch["seconds"] for epoch in history), history[-1]["test_accuracy"])

    # Extrapolate from the second epoch, because the first includes tracing.
    epoch_seconds, classic_epochs = (
        run_training("classic", 2)[-1]["seconds"],
        RECIPES["classic"].default_epochs,
    )
    classic_title = (
        f"classic recipe, one epoch of {format_duration(epoch_seconds)} times {classic_epochs}"
    )

    epochs = workload.get_size(5, 1)
    runs = [run_fast_recipe(epochs, seed) for seed in range(workload.get_size(3, 2))]
    accuracy = mean(run.result for run in runs)
    row = make_speedup_row(
        f"Training to {PUBLISHED_ACCURACY:.1%}: fast recipe, {epochs} epochs, "
        f"mean of {len(runs)} seeds",
        Run(mean(run.seconds for run in runs)),
        {classic_title: Run(epoch_seconds * classic_epochs)},
        50,
    )
    yield replace(
        row,
        result=f"{row.result}, {accuracy:.1%} ({', '.join(f'{run.result:.1%}' for run in runs)})",
        target=f"{row.target}, and {PUBLISHED_ACCURACY:.1%}",
        is_met=row.is_met and accuracy >= PUBLISHED_ACCURACY,
    )

    epochs = workload.get_size(RECIPES["fast"].default_epochs, 1)
    run = run_fast_recipe(epochs)
    yield Row(
        f"Training with the defaults: fast recipe, {epochs} epochs, one seed",
        f"{format_duration(run.seconds)}, {run.result:.1%}",
        "",
        "",
        f"at least {MIN_DEFAULT_ACCURACY:.0%}",
        run.result >= MIN_DEFAULT_ACCURACY,
    )


def _prepare_dataset(workload: Workload) -> Path:
    full_path = workload.cifar_directory / "cifar10-holdout.npz"
    if not workload.quick:
        return full_path
    subset_path = workload.temp_directory / "part.npz"
    with np.load(full_path) as arrays:
        np.savez(subset_path, **{name: values[::50] for name, values in arrays.items()})
    return subset_path
