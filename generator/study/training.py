"""Loads a labelled data set and trains the six-layer network on it."""

from pathlib import Path
from typing import Any

import numpy as np

from ..errors import AtlasError
from ..inputs.images.image_set import ImageSet
from ..inputs.images.resizing import ResizeConfig, to_uint8
from ..inputs.labels.label_tables import LabelTableSpec
from ..inputs.labels.raw_labels import find_label_table, read_raw_labels
from ..inputs.models.sources import TRAINING_INTERPOLATION
from ..settings import TrainingSettings, resolve_path
from ..terminal import log_message
from .images import find_images

RESIZE_CONFIG = ResizeConfig((32, 32, 3), interpolation=TRAINING_INTERPOLATION)
HOLDOUT_INTERVAL = 10  # without a test split, hold out one image in this many
MIN_IMAGES = 20


def train_model(
    config: TrainingSettings, base_directory: Path, output_path: Path
) -> dict[str, Any]:
    if output_path.suffix != ".keras":
        raise AtlasError(f"The output file name must end in .keras, got '{output_path.name}'.")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    images = find_images(config.data, base_directory, "train")
    pixels, label_names = _load_labeled_images(images)
    classes = images.classes or sorted(set(label_names))
    if images.labels is not None and not images.classes and all(map(str.isdecimal, classes)):
        classes = [str(index) for index in range(max(map(int, classes), default=0) + 1)]
    if len(set(label_names)) < 2 or len(label_names) < MIN_IMAGES:
        raise AtlasError(
            f"Training needs at least {MIN_IMAGES} labelled images and 2 classes; "
            f"{images.title} has {len(label_names)} and {len(set(label_names))}."
        )
    class_to_index = {name: index for index, name in enumerate(classes)}
    labels = np.array([class_to_index[name] for name in label_names])

    if _has_test_split(images, config.data, base_directory):
        test_pixels, test_names = _load_labeled_images(
            find_images(config.data, base_directory, "test")
        )
        if unknown_classes := set(test_names) - set(class_to_index):
            raise AtlasError(f"Test class '{min(unknown_classes)}' is not in the training split.")
        test_split = test_pixels, np.array([class_to_index[name] for name in test_names])
    else:
        holdout = np.random.default_rng(0).permutation(len(labels)) % HOLDOUT_INTERVAL == 0
        test_split = pixels[holdout], labels[holdout]
        pixels, labels = pixels[~holdout], labels[~holdout]

    from ..network.training.loop import run_training

    return run_training(
        (pixels, labels),
        test_split,
        classes,
        output_path,
        recipe=config.recipe,
        epochs=config.epochs,
        seed=config.seed,
        data_name="CIFAR-10" if images.is_cifar10 else images.title,
    )


def _load_labeled_images(images: ImageSet) -> tuple[np.ndarray, list[str]]:
    table = find_label_table(images)
    table_spec = LabelTableSpec(table) if table else None
    labels_by_image = read_raw_labels(images, table=table_spec).by_image
    indices = [index for index, labels in enumerate(labels_by_image) if len(labels) == 1]
    pixels, labels = [np.empty((0, *RESIZE_CONFIG.shape), np.uint8)], []
    for batch in images.iter_batches(indices, 1024, RESIZE_CONFIG):
        for index, reason in batch.log.skipped.items():
            log_message(f"Skipped {images.names[index]}: {reason}")
        pixels.append(to_uint8(batch.pixels))
        labels += [labels_by_image[index][0] for index in batch.indices]
    return np.concatenate(pixels), labels


def _has_test_split(images: ImageSet, spec: str, base_directory: Path) -> bool:
    path = resolve_path(spec, base_directory)
    if images.is_cifar10:
        return spec == "cifar10" or (path.is_dir() and any(path.glob("test_batch*")))
    test_images = find_images(spec, base_directory, "test")
    return test_images.is_held_out and bool(read_raw_labels(test_images).counts)
