"""Converts Python API inputs to image sets: arrays, path lists, and Keras or PyTorch datasets."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import AtlasError
from ..preprocessing import PREPROCESS_PRESETS, Preprocessing
from .arrays import ArrayImages, to_channels_last
from .files import FileImages
from .image_set import ImageSet
from .loading import MAX_UNPACKED_BYTES
from .resizing import ResizeConfig
from .transforms import parse_transform

KERAS_INTERPOLATIONS = {
    "nearest": "nearest",
    "bilinear": "bilinear-antialias",
    "bicubic": "bicubic-antialias",
}
VERIFIED_IMAGE_COUNT = 8
SHUFFLE_BUFFER_BATCHES, SHUFFLE_BUFFER_IMAGES = 8, 1024  # Keras' sizes, batched and unbatched
INFINITE_CARDINALITY = -1  # as in tf.data


@dataclass
class ConvertedDataset:
    images: ImageSet
    # Resize and preprocessing settings inferred from the caller's input pipeline.
    settings: dict[str, Any] = field(default_factory=dict)
    preprocessing: Preprocessing | None = None


def convert_dataset(
    source: Any, labels: Any, title: str, preprocess: object = None
) -> ConvertedDataset:
    """`labels` is None or has one entry per image. `preprocess` is the caller's setting."""
    if hasattr(source, "filepaths"):
        converted = _from_keras_iterator(source)
    elif image_folder := _from_image_folder(source):
        converted = image_folder
    elif hasattr(source, "element_spec") or _is_dataset(source):
        converted = _from_directory_dataset(source) or _from_batches(source, title, preprocess)
    elif not isinstance(source, np.ndarray) and _is_path_list(source := _materialize(source)):
        converted = ConvertedDataset(_from_paths(source))
    else:
        converted = ConvertedDataset(ArrayImages(source, None, title))
    if labels is not None:
        converted.images.labels, converted.images.classes = np.asarray(labels), None
    return converted


def _materialize(source: Any) -> Any:
    return list(source) if isinstance(source, Iterator) else source


def _is_path_list(source: Any) -> bool:
    first = next(iter(source), None) if hasattr(source, "__iter__") else None
    return isinstance(first, str | os.PathLike)


def _is_dataset(source: Any) -> bool:
    is_keras = hasattr(source, "on_epoch_end") and hasattr(source, "__len__")
    return is_keras or _is_torch(source, "DataLoader") or _is_torch(source, "Dataset")


def _is_torch(source: Any, name: str) -> bool:
    bases = type(source).__mro__
    return any(base.__name__ == name and base.__module__.startswith("torch.") for base in bases)


def _from_paths(paths: Any) -> FileImages:
    """Keep the order of `paths`, and name each relative to their common ancestor."""
    absolute = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (keeps symlinks)
    root = Path(os.path.commonpath([path.parent for path in absolute]))
    return FileImages(root, [path.relative_to(root).as_posix() for path in absolute], root.name)


def _from_keras_iterator(iterator: Any) -> ConvertedDataset:
    """Convert a `flow_from_directory` or `flow_from_dataframe` iterator, ignoring augmentation."""
    images, generator = _from_paths(iterator.filepaths), iterator.image_data_generator
    if indices := getattr(iterator, "class_indices", None):
        images.classes = sorted(indices, key=indices.get)
        multi_hot = [np.isin(range(len(indices)), row) for row in iterator.classes]
        is_single_label = all(np.ndim(row) == 0 for row in iterator.classes)
        images.labels = np.array(iterator.classes if is_single_label else multi_hot)
    elif iterator.class_mode == "raw":
        images.labels = np.asarray(iterator.labels)
    if iterator.interpolation not in KERAS_INTERPOLATIONS:
        raise AtlasError(
            f"The iterator's interpolation '{iterator.interpolation}' is unsupported. "
            f"Use one of: {', '.join(KERAS_INTERPOLATIONS)}."
        )
    settings = {
        "interpolation": KERAS_INTERPOLATIONS[iterator.interpolation],
        "resize": "crop" if getattr(iterator, "keep_aspect_ratio", False) else "stretch",
        "size": iterator.target_size,
        "channels": "rgb",
    }

    def standardize(pixels: np.ndarray) -> np.ndarray:
        return np.stack([generator.standardize(image) for image in pixels])

    return _attach_preprocessing(standardize, images, settings, iterator.image_shape)


def _from_image_folder(dataset: Any) -> ConvertedDataset | None:
    """Convert torchvision's ImageFolder to files, with settings parsed from its transform."""
    subset_indices = []
    while hasattr(dataset, "dataset"):  # a DataLoader or a Subset, which may select indices
        subset_indices.append(getattr(getattr(dataset, "sampler", dataset), "indices", None))
        dataset = dataset.dataset
    if not hasattr(dataset, "imgs") or not hasattr(dataset, "class_to_idx"):
        return None
    samples = dataset.samples
    for indices in reversed(subset_indices):
        samples = samples if indices is None else [samples[index] for index in indices]
    paths, labels = zip(*samples, strict=True)
    images = _from_paths(paths)
    if dataset.target_transform:  # directory names no longer match the output indices
        images.labels = np.array([dataset.target_transform(label) for label in labels])
    else:
        images.labels, images.classes = np.array(labels), list(dataset.classes)
    if not dataset.transform:
        return ConvertedDataset(images)
    settings, normalize = parse_transform(dataset.transform)
    return _attach_preprocessing(normalize, images, settings, (4, 4, 3))


def _attach_preprocessing(
    function: Callable[[np.ndarray], np.ndarray],
    images: ImageSet,
    settings: dict[str, Any],
    shape: tuple[int, ...],
) -> ConvertedDataset:
    """Use a preset's name if `function` matches it on a random probe, else `function` itself."""
    probe = np.random.default_rng(0).uniform(0, 255, (2, *shape)).astype(np.float32)
    output = function(probe.copy())
    for name, preset in PREPROCESS_PRESETS.items():
        if preset.matches_channels(output) and np.allclose(
            preset.denormalize(output), probe, atol=0.01
        ):
            return ConvertedDataset(images, settings | {"preprocess": name})
    return ConvertedDataset(images, settings, Preprocessing(function.__name__, function=function))


def _from_directory_dataset(dataset: Any) -> ConvertedDataset | None:
    """Convert an `image_dataset_from_directory` dataset to files.

    Returns None unless some ResizeConfig reproduces the dataset's first images from those files.
    """
    if not hasattr(dataset, "file_paths"):
        return None
    images = _from_paths(dataset.file_paths)
    pixels, labels = next(_iter_batches(dataset))
    classes = list(getattr(dataset, "class_names", None) or [])
    file_classes = [
        next((part for part in Path(file).parts[::-1] if part in classes), None)
        for file in dataset.file_paths
    ]
    if labels is not None and None in file_classes:
        return None
    targets = np.array([classes.index(name) if name else -1 for name in file_classes])
    # The shuffle buffer is bounded, so the first batch comes from the first files.
    window = (
        (SHUFFLE_BUFFER_BATCHES + 1) * len(pixels) if len(pixels) > 1 else SHUFFLE_BUFFER_IMAGES + 1
    )
    indices, expected = range(min(window, len(images))), pixels[:VERIFIED_IMAGE_COUNT]
    for resize, interpolation in product(
        ("stretch", "crop", "pad"), ("bilinear", "nearest", "area")
    ):
        config = ResizeConfig(pixels.shape[1:], resize, interpolation, use_tensorflow_jpeg=True)  # type: ignore[arg-type]
        decoded = images.read_batch(indices, config).pixels if config.shape[2] in (1, 3) else ()
        if all(any(np.abs(image - other).max() <= 1 for other in decoded) for image in expected):
            order = sorted(range(len(images)), key=images.names.__getitem__)
            ordered = FileImages(images.root, [images.files[i] for i in order], images.title)
            ordered.labels, ordered.classes = (targets[order], classes) if classes else (None, None)
            size, ordered.is_decoded_by_tensorflow = config.shape[:2], True
            return ConvertedDataset(
                ordered, {"resize": resize, "interpolation": interpolation, "size": size}
            )
    return None


def _iter_batches(dataset: Any) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yield (pixels, labels) from a single iteration, since each iteration may reshuffle."""
    if hasattr(dataset, "cardinality") and dataset.cardinality() == INFINITE_CARDINALITY:
        raise AtlasError("The dataset is infinite. Pass it before repeat(), or take() a subset.")
    is_indexed = hasattr(dataset, "on_epoch_end") or (
        _is_torch(dataset, "Dataset") and not _is_torch(dataset, "IterableDataset")
    )
    for element in (dataset[i] for i in range(len(dataset))) if is_indexed else dataset:
        if isinstance(element, dict):
            element = (element.get("image"), element.get("label"))
        pixels, labels, *_ = (
            (*element, None) if isinstance(element, tuple | list) else (element, None)
        )
        pixels, labels = np.asarray(pixels), None if labels is None else np.asarray(labels)
        is_single = pixels.ndim == 3 and (pixels.shape[2] <= 4 or _is_torch(dataset, "Dataset"))
        if pixels.ndim == 2 or is_single:
            pixels, labels = np.atleast_3d(pixels)[None], None if labels is None else labels[None]
        yield pixels, labels


def _from_batches(dataset: Any, title: str, preprocess: object) -> ConvertedDataset:
    batches, byte_count = [], 0
    for pixels, labels in _iter_batches(dataset):
        batches.append((pixels, labels))
        if (byte_count := byte_count + pixels.nbytes) > MAX_UNPACKED_BYTES:
            raise AtlasError(
                f"The dataset exceeds the limit of {MAX_UNPACKED_BYTES // 2**30} GiB. "
                "Pass its directory or file paths, which have no limit, or take() a subset."
            )
    if len({pixels.shape[1:] for pixels, _ in batches}) != 1:
        raise AtlasError("The dataset must yield images, all of the same shape.")
    pixel_batches, labels = zip(*batches, strict=True)
    pixels = to_channels_last(np.concatenate(pixel_batches), title)
    all_labels = None if labels[0] is None else np.concatenate(labels)
    if pixels.min() >= 0 and pixels.max() > 3:
        return ConvertedDataset(ArrayImages(pixels, all_labels, title))
    # Any preset that inverts into [0, 255] will do: reapplying it restores the dataset's values.
    for name in [preprocess] if preprocess else ["0-1", "-1-1", "torch", "caffe"]:
        preset = PREPROCESS_PRESETS.get(str(name))
        if preset and name != "none" and preset.matches_channels(pixels):
            raw = preset.denormalize(pixels)
            if raw.min() > -0.5 and raw.max() < 255.5:
                images = ArrayImages(raw, all_labels, title)
                images.pixel_range = (0, 255)
                return ConvertedDataset(images, {"preprocess": name, "channels": "rgb"})
    mismatch = f"does not match preprocess='{preprocess}'" if preprocess else "matches no preset"
    raise AtlasError(
        f"The dataset is already normalised, and its pixel range [{pixels.min():.3g}, "
        f"{pixels.max():.3g}] {mismatch}. "
        "Pass unnormalised images, and the normalisation function as `preprocess`."
    )
