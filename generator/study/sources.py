"""The first stage: locates and checks a study's inputs, without loading the model."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import AtlasError
from ..inputs.images.decoding import UnreadableImageError
from ..inputs.images.image_set import ImageSet
from ..inputs.models.sources import ModelSource, resolve_model_source
from ..inputs.preprocessing import Preprocessing, load_preprocessing
from ..settings import StudySettings, resolve_path
from .images import find_images

MAX_PHOTOS = 1000
MAX_NATIVE_SIDE = 512


@dataclass(frozen=True)
class StudySources:
    model: ModelSource
    main: ImageSet  # the images, or the photos if there are no images
    has_images: bool
    photos: ImageSet | None
    preprocessing: Preprocessing | None  # if the user specified it
    native_size: tuple[int, int] | None  # for a model with no fixed input size

    @property
    def has_custom_function(self) -> bool:
        return bool(self.preprocessing and self.preprocessing.function)


def open_sources(
    settings: StudySettings,
    base: Path,
    model: ModelSource | None = None,
    images: ImageSet | None = None,
    photos: ImageSet | None = None,
    preprocessing: Preprocessing | None = None,
) -> StudySources:
    """The optional arguments are objects from the Python API, which replace their settings."""
    images = images or (find_images(settings.images, base) if settings.images else None)
    if not photos and settings.photos not in (None, "none"):
        photos = find_images(str(settings.photos), base, split=None)
    if not (main := images or photos):
        raise AtlasError(f"The study of '{settings.model}' needs 'images', 'photos' or both.")
    if photos and settings.patches_only:
        raise AtlasError("'patches_only' publishes no whole image, so it cannot go with 'photos'.")
    if photos and len(photos) > MAX_PHOTOS:
        raise AtlasError(
            f"'photos' names {len(photos):,} images, past the limit of {MAX_PHOTOS:,}. "
            "Name fewer, or leave it out and a few are picked."
        )
    for path in (settings.classes, settings.labels):
        if isinstance(path, str) and not resolve_path(path, base).is_file():
            raise AtlasError(f"There is no file '{resolve_path(path, base)}'.")
    model = model or resolve_model_source(settings, base)
    if settings.preprocess and not preprocessing:
        preprocessing = load_preprocessing(settings.preprocess, base)
    if settings.pixel_range:
        main.pixel_range = settings.pixel_range
    return StudySources(model, main, bool(images), photos, preprocessing, _get_native_size(main))


def _get_native_size(images: ImageSet) -> tuple[int, int] | None:
    """The height and width that the first few images share, unless it is large."""
    sizes = set()
    for index in range(min(len(images), 4)):
        with suppress(UnreadableImageError):
            height, width, _ = images.decode(index, min_side=2 * MAX_NATIVE_SIDE).pixels.shape
            sizes.add((height, width))
    size = sizes.pop() if len(sizes) == 1 else None
    return size if size and max(size) <= MAX_NATIVE_SIDE else None
