"""The training loop: checkpoints each epoch, and saves the model with its training record."""

import json
import time
import zipfile
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ...cache import get_cache_path, load_result, save_result
from ...files import write_atomically
from ...inputs.models.sources import TRAINING_RECORD_FILENAME
from ...terminal import create_progress_bar, log_message
from .architecture import build_six_layer_network
from .augment import augment_batch
from .classic import ClassicTrainer
from .fast import FastTrainer

RECIPES: dict[str, type[FastTrainer | ClassicTrainer]] = {
    "fast": FastTrainer,
    "classic": ClassicTrainer,
}

type Split = tuple[np.ndarray, np.ndarray]


def run_training(
    train_split: Split,
    test_split: Split,
    classes: Sequence[str],
    output_path: Path,
    *,
    recipe: str,
    epochs: int | None,
    seed: int,
    data_name: str,
) -> dict[str, Any]:
    """Train and save the last epoch's weights. `test_split` is used only for monitoring."""
    epochs = epochs or RECIPES[recipe].default_epochs
    keras.utils.set_random_seed(seed)
    trainer = RECIPES[recipe](train_split[0].shape[1:], len(classes), len(train_split[0]), epochs)
    export_model = build_six_layer_network(train_split[0].shape[1:], len(classes))

    def sync_model() -> keras.Model:
        """Copy the weights to a float32 model without dropout or regularisers."""
        export_model.set_weights(trainer.network.get_weights())
        return export_model

    checkpoint = get_cache_path(
        "training", *train_split, *test_split, recipe, trainer.settings, epochs, seed
    )
    history: list[dict[str, float]] = []
    if saved := load_result(checkpoint):
        history = saved["history"]
        for variable, value in zip(trainer.state, saved["state"], strict=True):
            variable.assign(value)
        log_message(f"Resuming after epoch {len(history)} of {epochs}.")

    for epoch in range(len(history), epochs):
        start = time.perf_counter()
        loss, accuracy = trainer.run_epoch(
            epoch, _iter_batches(train_split, trainer.settings, seed, epoch)
        )
        seconds = time.perf_counter() - start
        test_accuracy = float(np.mean(_predict(sync_model(), test_split[0]) == test_split[1]))
        history.append(
            {"loss": loss, "accuracy": accuracy, "test_accuracy": test_accuracy, "seconds": seconds}
        )
        state = [
            variable.numpy()[...] for variable in map(keras.ops.convert_to_tensor, trainer.state)
        ]
        save_result(checkpoint, {"history": history, "state": state})
        log_message(
            f"Epoch {epoch + 1} of {epochs}: loss {loss:.3f}, test accuracy {test_accuracy:.1%}, "
            f"{seconds:.0f} s, {timedelta(seconds=round(seconds * (epochs - epoch - 1)))} left"
        )

    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (test_split[1], _predict(sync_model(), test_split[0])), 1)
    record = {
        "format": 1,
        "recipe": recipe,
        "settings": trainer.settings,
        "seed": seed,
        "data": data_name,
        "classes": list(classes),
        "training_images": len(train_split[0]),
        "test_images": len(test_split[0]),
        "history": history,
        "confusion": confusion.tolist(),
    }
    with write_atomically(output_path) as temporary_path:
        sync_model().save(temporary_path)
        with zipfile.ZipFile(temporary_path, "a") as archive:
            archive.writestr(TRAINING_RECORD_FILENAME, json.dumps(record))
    checkpoint.unlink(missing_ok=True)
    return record


def _iter_batches(
    train_split: Split, settings: dict[str, Any], seed: int, epoch: int
) -> Iterator[Split]:
    images, labels = train_split
    rng = np.random.default_rng([seed, 1, epoch])
    # Alternating flip: each image is flipped every second epoch, so both views are equally common.
    flip_mask = (np.random.default_rng([seed, 0]).integers(0, 2, len(images)) + epoch) % 2 == 1
    batch_size = min(settings["batch"], len(images))
    order = rng.permutation(len(images))[: len(images) // batch_size * batch_size]
    with create_progress_bar(f"Epoch {epoch + 1}", len(order), "images") as bar:
        for indices in order.reshape(-1, batch_size):
            batch = augment_batch(
                images[indices], flip_mask[indices], settings["shift"], settings["cutout"], rng
            )
            yield batch, labels[indices].astype(np.int32)
            bar.update(batch_size)


def _predict(model: keras.Model, images: np.ndarray) -> np.ndarray:
    return np.asarray(model.predict(images, batch_size=50, verbose=0).argmax(1))
