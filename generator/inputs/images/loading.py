"""Loads a local IMAGES argument: image files, an .npz archive or CIFAR-10 batches."""

import importlib.util
import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from ...errors import AtlasError
from ...settings import resolve_path
from .arrays import ArrayImages
from .cifar import find_batch_files, read_cifar_batch
from .discovery import find_image_files
from .files import FileImages
from .image_set import ImageSet
from .splits import select_split

CIFAR10_CLASSES = [
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
]
MAX_UNPACKED_BYTES = 4 * 2**30
UNSPLIT_KEYS = [("x", "y"), ("images", "labels"), ("arr_0", "arr_1")]
TRAIN_KEYS = [("x_train", "y_train"), ("train_images", "train_labels"), *UNSPLIT_KEYS]
NPZ_KEYS = {
    "test": [("x_test", "y_test"), ("test_images", "test_labels"), *TRAIN_KEYS],
    "train": TRAIN_KEYS,
}
DEMO_PHOTOS = {
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "astronaut": "astronaut.png",
    "motorcycle": "motorcycle_left.png",
    "rocket": "rocket.jpg",
}
# The photos are unlabelled; these ImageNet and CIFAR-10 classes count as correct predictions.
DEMO_ACCEPTED_CLASSES = {
    "cat": ("cat", "Egyptian cat", "tabby", "tiger cat"),
    "coffee": ("espresso", "cup"),
    "astronaut": (),
    "motorcycle": ("moped", "motor scooter"),
    "rocket": ("missile", "projectile"),
}
DEMO_TEXTURES = {"brick": "brick.png", "grass": "grass.png", "galaxies": "hubble_deep_field.jpg"}


def load_images(spec: str, base: Path, split: str | None = "test") -> ImageSet:
    """With `split=None`, a directory's images are not filtered by split."""
    if spec == "demo:photos":
        return FileImages(
            _find_skimage_data(), sorted(DEMO_PHOTOS.values()), "scikit-image's photos"
        )
    if spec == "demo:tiles":
        return _make_demo_tiles()
    path = resolve_path(spec, base)
    if path.suffix.lower() in (".keras", ".h5", ".hdf5"):
        raise AtlasError(f"IMAGES is the model file '{path}'. MODEL comes before IMAGES.")
    if path.is_file() and path.suffix.lower() == ".npz":
        return _load_npz(path, split or "test")
    if batches := find_batch_files(path, split or "test"):
        pixels, labels = zip(*map(read_cifar_batch, batches), strict=True)
        split = "test" if batches[0].name.startswith("test") else "train"
        return make_cifar10_images(np.concatenate(pixels), np.concatenate(labels), split)
    return select_split(find_image_files(path), split) if split else find_image_files(path)


def check_unpacked_size(archive: zipfile.ZipFile, name: str) -> None:
    size = sum(member.file_size for member in archive.infolist())
    if size > MAX_UNPACKED_BYTES:
        raise AtlasError(
            f"{name} unpacks to {size / 2**30:.1f} GiB, over the limit of "
            f"{MAX_UNPACKED_BYTES // 2**30} GiB for an archive. An image directory has no limit."
        )


def make_cifar10_images(images: np.ndarray, labels: np.ndarray, split: str) -> ImageSet:
    image_set = ArrayImages(images, labels, f"the CIFAR-10 {split} set")
    image_set.classes, image_set.is_cifar10 = CIFAR10_CLASSES, True
    return image_set


def _find_split_keys(array_names: list[str], split: str) -> tuple[str, str | None] | None:
    """Return the (images, labels) keys of `split` in an .npz, matched case-insensitively."""
    keys = {key.lower(): key for key in array_names}
    return next(((keys[x], keys.get(y)) for x, y in NPZ_KEYS[split] if x in keys), None)


def _load_npz(path: Path, split: str) -> ImageSet:
    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked_size(archive, path.name)
        with np.load(path, allow_pickle=False) as arrays:
            keys = list(arrays)
            if split_keys := _find_split_keys(keys, split):
                x, y = split_keys
                images = ArrayImages(arrays[x], arrays[y] if y else None, path.name)
                images.is_held_out = _find_split_keys(keys, "train") not in (None, split_keys)
                return images
    except MemoryError as error:
        raise AtlasError(
            f"{path.name} does not fit in memory. An image directory has no such limit."
        ) from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError) as error:
        raise AtlasError(
            f"{path.name} is corrupt, or contains pickled objects instead of plain arrays: {error}"
        ) from error
    expected = " or ".join(f"{x}/{y}" for x, y in (NPZ_KEYS[split][0], UNSPLIT_KEYS[0]))
    actual = ", ".join(keys) or "no arrays"
    raise AtlasError(f"{path.name} contains {actual}; expected the keys {expected}.")


def _find_skimage_data() -> Path:
    """Locate scikit-image's data directory without the cost of importing the package."""
    package = importlib.util.find_spec("skimage")
    assert package and package.origin
    return Path(package.origin).parent / "data"


def _make_demo_tiles() -> ImageSet:
    """Overlapping 32x32 tiles of each photo at three scales, labelled by source photo."""
    sources = DEMO_PHOTOS | DEMO_TEXTURES
    tiles, labels = [], []
    for label, file in enumerate(sources.values()):
        with Image.open(_find_skimage_data() / file) as photo:
            for side in (64, 128, 256):
                width = side * photo.width // photo.height
                resized = np.asarray(photo.convert("RGB").resize((width, side)))
                for top in range(0, side - 31, 20):
                    for left in np.linspace(0, width - 32, side // 20).astype(int):
                        tiles.append(resized[top : top + 32, left : left + 32])
                        labels.append(label)
    images = ArrayImages(np.stack(tiles), np.array(labels), "tiles of scikit-image's photos")
    images.classes, images.is_demo_tiles = [f"{name} photo" for name in sources], True
    return images
