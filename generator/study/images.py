"""Opens a study's images: from disk, or CIFAR-10 as Keras downloads it."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ..cache import load_or_compute
from ..files import compute_digest
from ..inputs.images.files import FileImages
from ..inputs.images.image_set import ImageSet
from ..inputs.images.loading import load_images, make_cifar10_images
from ..inputs.labels.matching import Labels, match_labels_like
from ..inputs.labels.raw_labels import RawLabels, read_raw_labels


@dataclass(frozen=True)
class LabelledImages:
    images: ImageSet
    labels: Labels

    @cached_property
    def content_digest(self) -> str:
        images, labels = self.images, self.labels
        matching = (len(labels.names), labels.extra_labels, labels.candidate_orders)
        return compute_digest(
            images.content_digest, images.pixel_range, labels.group_indices, labels.values, matching
        )


def find_images(spec: str, base: Path, split: str | None = "test") -> ImageSet:
    if spec != "cifar10":
        return load_images(spec, base, split)
    split = split or "test"

    def download_split() -> tuple[np.ndarray, np.ndarray]:
        from ..network.loading.model_loader import load_cifar10

        return load_cifar10()[split == "test"]

    return make_cifar10_images(*load_or_compute("cifar10", split, download_split), split=split)


def find_training_split(spec: str, base: Path, held_out: ImageSet) -> ImageSet | None:
    if not held_out.is_held_out:
        return None
    training = find_images(spec, base, "train")
    return training if training.content_digest != held_out.content_digest else None


def label_photos(main: LabelledImages, main_labels: RawLabels, photos: ImageSet) -> LabelledImages:
    """A photo inside the images' directory takes the name and the label that it has there."""
    images, inherited = main.images, {}
    if isinstance(images, FileImages) and isinstance(photos, FileImages):
        for normalize in (os.path.abspath, os.path.realpath):
            inner, outer = Path(normalize(photos.root)), normalize(images.root)
            if inner.is_relative_to(outer):
                files = [(inner.relative_to(outer) / file).as_posix() for file in photos.files]
                photos = FileImages(images.root, files, photos.title, images.subdirectories)
                inherited = dict(zip(images.names, main_labels.by_image, strict=True))
                break
    raw = read_raw_labels(photos, main.labels.names)
    by_image = list(map(inherited.get, photos.names, raw.by_image, strict=True))
    return LabelledImages(photos, match_labels_like(main.labels, replace(raw, by_image=by_image)))
