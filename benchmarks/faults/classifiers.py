"""Splits of real datasets, and small classifiers trained on them."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

# Must precede the Keras import, whose log output it suppresses.
from convatlas.network.loading.model_loader import load_model

# isort: split
import keras
from keras import layers

from convatlas.inputs.models.sources import resolve_model_source
from convatlas.settings import StudySettings

SETUPS = (
    "32 px, from scratch",
    "32 px, frozen base",
    "224 px, from scratch",
    "224 px, frozen base",
)
# ImageNet class boundaries: fish, birds and reptiles; mammals and insects; two halves of objects.
SUPERCLASS_BOUNDARIES = (147, 398, 700)
CROPS_PER_PHOTO = 5


@dataclass
class Split:
    pixels: np.ndarray
    labels: np.ndarray


@cache
def load_cifar(directory: Path) -> Split:
    with np.load(directory / "cifar10.npz") as arrays:
        return Split(arrays["x_train"], arrays["y_train"].ravel().astype(int))


def make_splits(
    setup: str, data_directory: Path, cifar_directory: Path, rng: np.random.Generator
) -> list[Split]:
    """Return the [training, held-out] splits for `setup`."""
    if setup.startswith("32"):
        dataset, classes = load_cifar(cifar_directory), rng.permutation(10)[: rng.choice([2, 3, 5])]
        indices = rng.permutation(np.flatnonzero(np.isin(dataset.labels, classes)))
        labels = (dataset.labels[:, None] == classes).argmax(1)
        return [
            Split(dataset.pixels[part], labels[part])
            for part in (indices[:4000], indices[4000:6000])
        ]
    files = sorted((data_directory / "imagenet-sample").glob("*.[jJ]*"))
    superclasses = np.searchsorted(SUPERCLASS_BOUNDARIES, 2 * np.arange(len(files)), "right")
    first = rng.choice([0, 2])
    indices = rng.permutation(np.flatnonzero(np.isin(superclasses, (first, first + 1))))
    return [
        Split(
            np.stack([_crop_randomly(files[index], rng) for index in part.repeat(CROPS_PER_PHOTO)]),
            superclasses[part].repeat(CROPS_PER_PHOTO) - first,
        )
        for part in np.array_split(indices, 2)
    ]


def _crop_randomly(file: Path, rng: np.random.Generator) -> np.ndarray:
    photo = Image.open(file).convert("RGB")
    size = min(photo.size) * rng.uniform(0.55, 0.95)
    left, top = rng.uniform(0, np.subtract(photo.size, size))
    return np.asarray(photo.resize((224, 224), box=(left, top, left + size, top + size)))


@cache
def _load_backbone(name: str, layer: str) -> keras.Model:
    model = load_model(resolve_model_source(StudySettings(model=name), Path()), False)[0]
    return keras.Model(model.input, model.get_layer(layer).output, name="base")


def train_classifier(setup: str, split: Split, seed: int, epochs: int = 8) -> keras.Model:
    keras.utils.set_random_seed(seed)
    class_count, shape = int(split.labels.max()) + 1, split.pixels.shape[1:]
    scaling, is_small = layers.Rescaling(1 / 58, -2), setup.startswith("32")
    if "frozen" in setup:
        backbone = (
            [_load_backbone("cifar10-cnn", "relu4")]
            if is_small
            else [scaling, _load_backbone("resnet18", "layer3.1.out")]
        )
        backbone = [keras.Input(shape), *backbone, layers.GlobalAveragePooling2D()]
        features = keras.Sequential(backbone).predict(split.pixels, verbose=0)
        head = [layers.Normalization(mean=features.mean(0), variance=features.var(0) + 1e-4)]
        head += [layers.Dense(class_count, "softmax")]
        _fit_model(
            keras.Sequential([keras.Input(features.shape[1:]), *head]),
            features,
            split.labels,
            3 * epochs,
        )
        return keras.Sequential([*backbone, *head])
    blocks = [] if is_small else [layers.Conv2D(16, 7, 4, "same", activation="relu")]
    for filters in (16, 32, 64):
        blocks += [
            layers.Conv2D(filters, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
        ]
    head = [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(class_count, "softmax")]
    model = keras.Sequential([keras.Input(shape), scaling, *blocks, *head])
    return _fit_model(model, split.pixels, split.labels, epochs)


def make_feature_extractor(model: keras.Model) -> keras.Model:
    """Pooled last convolution of a from-scratch `model`: the features that convatlas uses."""
    last_conv = [layer for layer in model.layers if isinstance(layer, layers.Conv2D)][-1]
    return keras.Model(model.inputs[0], layers.GlobalAveragePooling2D()(last_conv.output))


def _fit_model(
    model: keras.Model, inputs: np.ndarray, labels: np.ndarray, epochs: int
) -> keras.Model:
    model.compile("adam", "sparse_categorical_crossentropy", steps_per_execution=8)
    model.fit(inputs, labels, batch_size=32, epochs=epochs, verbose=0)
    return model
