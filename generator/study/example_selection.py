"""Selects the photos that the article on heat maps uses as its examples."""

from dataclasses import dataclass

import numpy as np

from ..analysis.heatmaps.stages import Stage, compute_stages, select_stage_layers
from ..analysis.tasks.base import Task
from ..analysis.tasks.classification import CONFIDENCE_THRESHOLD
from ..inputs.images.loading import DEMO_ACCEPTED_CLASSES, DEMO_PHOTOS
from ..inputs.images.resizing import to_uint8
from .context import StudyContext
from .results import Photo

MAX_SHOWN = 8


@dataclass(frozen=True)
class ExamplePhotos:
    """As indices into the study's photos."""

    order: list[int]  # correct, then unlabelled, then wrong; each by descending confidence
    # The most confident mistake, or else the least confident unlabelled photo.
    failure_case: int | None
    subjects: dict[int, str]  # what the demo's photos show

    @property
    def lead(self) -> int:
        return self.order[0]

    @property
    def shown(self) -> list[int]:
        return [index for index in self.order if index != self.failure_case][:MAX_SHOWN]


def select_example_photos(photos: list[Photo], task: Task, names: list[str]) -> ExamplePhotos:
    if not task.has_classes:
        return ExamplePhotos(list(range(len(photos))), None, {})
    files = [photo.name for photo in photos]
    # The demo's accepted classes apply only to a model that has some of their names.
    accepted = {name for classes in DEMO_ACCEPTED_CLASSES.values() for name in classes}
    is_demo = files == sorted(DEMO_PHOTOS.values()) and not accepted.isdisjoint(names)
    subjects = {files.index(file): subject for subject, file in DEMO_PHOTOS.items() if is_demo}

    def grade_photo(index: int) -> int:
        """1 if the prediction is correct, -1 if it is wrong, and 0 if that is unknown."""
        label, predicted = photos[index].label, photos[index].explanation.targets[0]
        if label >= 0:
            return 1 if label == predicted else -1
        if index in subjects:
            return 1 if names[predicted] in DEMO_ACCEPTED_CLASSES[subjects[index]] else -1
        return 0

    scores = [photo.explanation.scores[0] for photo in photos]
    grades = list(map(grade_photo, range(len(photos))))
    order = np.lexsort(np.negative([scores, grades])).tolist()
    wrong = [index for index in order[1:] if grades[index] < 0]
    uncertain = [i for i in order[:0:-1] if not grades[i] and scores[i] < CONFIDENCE_THRESHOLD]
    return ExamplePhotos(order, next(iter(wrong + uncertain), None), subjects)


def compute_lead_stages(context: StudyContext, photos: list[Photo]) -> list[Stage]:
    """Feature maps of the article's first photo."""
    network, images = context.network, context.data.photo_source.images
    examples = select_example_photos(photos, network.task, context.data.main.labels.names)
    index = photos[examples.lead].index
    layers = select_stage_layers(network.info, context.layers.heatmap.branches[0])

    def compute() -> list[Stage]:
        (pixels,) = images.read_batch([index], context.pipeline.resize_config).pixels
        return compute_stages(network, layers, to_uint8(pixels))

    key = (images.digests[index], images.pixel_range, [layer.node for layer in layers])
    return context.run_stage("stages", key, compute)
