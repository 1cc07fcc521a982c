"""Injects label noise, error slices and near-duplicates into a split."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from benchmarks.faults.classifiers import Split
from benchmarks.faults.spurious_features import Transform, recompress_jpeg


def add_uniform_label_noise(
    split: Split, fraction: float, rng: Generator
) -> tuple[Split, np.ndarray]:
    labels, class_count = split.labels.copy(), split.labels.max() + 1
    flipped = rng.choice(len(labels), round(fraction * len(labels)), replace=False)
    labels[flipped] = (labels[flipped] + rng.integers(1, class_count, len(flipped))) % class_count
    return Split(split.pixels, labels), flipped


def add_pair_flip_label_noise(
    split: Split, fraction: float, rng: Generator
) -> tuple[Split, np.ndarray]:
    """Pair-flip noise: all label errors of a class go to one other class."""
    classes = rng.permutation(split.labels.max() + 1)
    labels, flipped = split.labels.copy(), add_uniform_label_noise(split, fraction, rng)[1]
    labels[flipped] = np.roll(classes, 1)[np.argsort(classes)][labels[flipped]]
    return Split(split.pixels, labels), flipped


def _add_gaussian_noise(image: Image.Image, rng: Generator) -> Image.Image:
    noise = rng.normal(0, 25, (image.height, image.width, 3))
    return Image.fromarray((image + noise).clip(0, 255).astype(np.uint8))


CORRUPTIONS: dict[str, Transform] = {
    "dark": lambda image, rng: ImageEnhance.Brightness(image).enhance(rng.uniform(0.1, 0.3)),
    "blurred": lambda image, _: image.filter(ImageFilter.GaussianBlur(image.width / 24)),
    "noisy": _add_gaussian_noise,
    "foggy": lambda image, _: Image.blend(image, Image.new("RGB", image.size, "silver"), 0.75),
    "inverted": lambda image, _: ImageOps.invert(image),
    "zoomed out": lambda image, _: ImageOps.expand(image.reduce(2), image.width // 4, "grey"),
}


def add_error_slice(split: Split, corruption: str, rng: Generator) -> tuple[Split, np.ndarray]:
    """Corrupt 50 to 120 images: from one class with probability 2/3, else from all classes."""
    candidates = np.flatnonzero((split.labels == rng.choice(split.labels)) | (rng.random() < 1 / 3))
    size = max(50, min(rng.integers(50, 121), len(candidates) // 4))
    indices, pixels = rng.choice(candidates, size, replace=False), split.pixels.copy()
    for index in indices:
        pixels[index] = CORRUPTIONS[corruption](Image.fromarray(pixels[index]), rng)
    return Split(pixels, split.labels), indices


def _resample_image(image: Image.Image, rng: Generator) -> Image.Image:
    size = round(image.width * rng.choice([0.5, 0.75, 1.5, 2]))
    return image.resize((size, size)).resize(image.size, Image.Resampling.BILINEAR)


DUPLICATE_TRANSFORMS: list[Transform] = [
    _resample_image,
    lambda image, rng: recompress_jpeg(image, int(rng.integers(40, 90))),
    lambda image, rng: ImageEnhance.Brightness(image).enhance(rng.uniform(0.75, 1.3)),
]


def add_near_duplicates(
    split: Split, count: int, rng: Generator
) -> tuple[Split, set[tuple[int, int]]]:
    """Append `count` near-duplicates, each with 1 to 3 transforms; also return the index pairs."""
    originals, duplicates = rng.choice(len(split.labels), count, replace=False), []
    for index in originals:
        image = Image.fromarray(split.pixels[index])
        for choice in rng.permutation(len(DUPLICATE_TRANSFORMS))[: rng.integers(1, 4)]:
            image = DUPLICATE_TRANSFORMS[choice](image, rng)
        duplicates.append(np.asarray(image))
    pairs = {(int(index), len(split.labels) + offset) for offset, index in enumerate(originals)}
    return Split(
        np.vstack([split.pixels, duplicates]), np.append(split.labels, split.labels[originals])
    ), pairs
