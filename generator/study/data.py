"""A study's images with their labels."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ..analysis.tasks.base import Task
from ..errors import format_option
from ..inputs.images.files import FileImages
from ..inputs.images.image_set import ImageSet
from ..inputs.labels.class_lists import read_class_names
from ..inputs.models.hub import DownloadError, load_imagenet_classes
from ..settings import StudySettings, resolve_path
from .images import LabelledImages, find_training_split, label_photos
from .labels import read_study_labels
from .model import Model
from .sources import StudySources


@dataclass(frozen=True)
class StudyData:
    settings: StudySettings
    base: Path
    main: LabelledImages  # the images, or the photos if there are no images
    has_images: bool
    photos: LabelledImages | None  # if the user named them
    notices: list[str]  # which name no file

    @property
    def photo_source(self) -> LabelledImages:
        return self.photos or self.main

    @property
    def groups(self) -> np.ndarray:
        """Each image's class if the site may name it, or -1."""
        return (
            self.main.labels.ground_truth
            if self.settings.patches_only
            else self.main.labels.group_indices
        )

    @property
    def file_notices(self) -> list[str]:
        return [*self.main.images.notices, *self.main.labels.notices]

    @cached_property
    def training(self) -> ImageSet | None:
        """The training split, if the images are the held-out split of a directory or an .npz."""
        spec = self.settings.images
        return find_training_split(spec, self.base, self.main.images) if spec else None


def load_data(
    settings: StudySettings, base: Path, sources: StudySources, model: Model
) -> tuple[StudyData, Task]:
    """The task comes with the labels, which are evidence of what raw outputs mean."""
    classes, notices = None, []
    try:
        classes = _get_class_names(settings, base, model)
    except DownloadError:
        if not model.source.weights:
            raise
        option = format_option("classes")
        notices = [f"ImageNet's class names could not be downloaded; {option} gives them."]
    pretrained = model.source.pretrained_config
    is_classifier = bool(pretrained and pretrained.is_classifier)
    raw_labels, task, labels = read_study_labels(
        settings, base, sources.main, model.info.output, classes, is_classifier
    )
    main = LabelledImages(sources.main, labels)
    photos = None if sources.has_images else main
    if sources.has_images and sources.photos:
        photos = label_photos(main, raw_labels, sources.photos)
        copy_pixel_range(main.images, photos.images, settings)
        _ = photos.content_digest  # hashed now, so that a later change to the files is detected
    return StudyData(settings, base, main, sources.has_images, photos, notices), task


def copy_pixel_range(source: ImageSet, target: ImageSet, settings: StudySettings) -> None:
    """A study has one range, except that an array may be 0 to 1 beside files of another depth."""
    pixel_range = source.pixel_range
    are_files = isinstance(source, FileImages) and isinstance(target, FileImages)
    if pixel_range and (pixel_range[1] > 255 or are_files or settings.pixel_range):
        target.pixel_range = pixel_range


def _get_class_names(settings: StudySettings, base: Path, model: Model) -> list[str] | None:
    source, output = model.source, model.info.output
    if isinstance(settings.classes, str):
        return read_class_names(resolve_path(settings.classes, base), output.width)
    if settings.classes is not None:
        return settings.classes
    if source.classes and len(source.classes) == output.width and not output.is_map:
        return source.classes
    if source.training_record:
        # A model trained on integer labels has no names, but the images may.
        names = list(source.training_record["classes"])
        return None if names == [str(index) for index in range(output.width)] else names
    pretrained = source.pretrained_config
    is_imagenet = pretrained and pretrained.is_imagenet and output.width == 1000
    return load_imagenet_classes() if is_imagenet else None
