"""The photos that get every method and layer: the user's own, or a few selected examples."""

from dataclasses import replace

import numpy as np

from ..analysis.heatmaps.attribution import create_contexts
from ..analysis.heatmaps.explanation import Explanation, explain_image
from ..analysis.heatmaps.gradients import Gradients
from ..analysis.scanning.validation import FIRST_IMAGE_COUNT
from ..analysis.tasks.predictions import Predictions
from ..errors import AtlasError
from ..inputs.images.image_set import DecodeLog
from ..terminal import create_progress_bar
from .context import StudyContext
from .results import Photo
from .scan import check_study_label_order

type Explained = list[tuple[int, np.ndarray, Explanation]]  # with each image's index and size


def explain_photos(
    context: StudyContext, predictions: Predictions | None
) -> tuple[list[Photo], DecodeLog]:
    data, settings, network = context.data, context.settings, context.network
    images, labels = data.photo_source.images, data.photo_source.labels
    if data.photos:
        reasons = dict.fromkeys(range(len(images)), "")
    elif predictions and settings.photos != "none" and not settings.patches_only:
        reasons = predictions.select_examples()
    else:
        return [], DecodeLog()

    def explain_all() -> tuple[Explained, DecodeLog]:
        explained: Explained = []
        log, gradients = DecodeLog(), Gradients(network, context.layers.heatmaps)
        batches = images.iter_batches(
            list(reasons), network.info.batch_size, context.pipeline.resize_config
        )
        with create_progress_bar("Explaining", len(reasons), "photos") as bar:
            for batch in batches:
                log.extend(batch.log)
                if not len(batch.indices):
                    continue
                inputs = list(
                    create_contexts(gradients, batch.pixels, labels.ground_truth[batch.indices])
                )
                if not predictions and not explained:
                    logits = np.stack([layers[0].logits for layers in inputs])
                    network.validate(batch.pixels[:FIRST_IMAGE_COUNT], logits[:FIRST_IMAGE_COUNT])
                explanations = map(explain_image, inputs)
                explained += zip(
                    batch.indices.tolist(), batch.original_sizes, explanations, strict=True
                )
                bar.update(len(batch.indices))
        return explained, log

    contents = [
        (index, images.digests[index], int(labels.ground_truth[index])) for index in reasons
    ]
    key = (contents, images.pixel_range, [layer.nodes for layer in context.layers.heatmaps])
    explained, log = context.run_stage("photos", key, explain_all)
    if not explained:
        raise AtlasError(f"No photo can be read. '{images.names[0]}' is {log.skipped[0]}.")
    if not predictions and network.task.has_classes:
        check_study_label_order(
            context, *np.transpose([(i, e.targets[0]) for i, _, e in explained])
        )

    main, scanned_indices = data.main.images, predictions.readable.tolist() if predictions else []
    scanned = {(main.names[i], main.digests[i]): i for i in scanned_indices}
    return [
        Photo(
            index,
            scanned.get((images.names[index], images.digests[index])),
            images.names[index],
            int(labels.resolve_ground_truth(np.array([index]), explanation.targets)[0]),
            reasons[index],
            context.pipeline.resize_config.compute_input_box(tuple(size)),
            explanation,
        )
        for index, size, explanation in explained
    ], log


def add_maps(photos: list[Photo], maps: list[dict[str, np.ndarray]]) -> list[Photo]:
    """Adds `maps`, by method, to the main layer of the first `len(maps)` photos."""

    def extend_photo(photo: Photo, by_method: dict[str, np.ndarray]) -> Photo:
        main, *others = photo.explanation.layers
        layers = [replace(main, maps=main.maps | by_method), *others]
        return replace(photo, explanation=replace(photo.explanation, layers=layers))

    return [*map(extend_photo, photos, maps, strict=False), *photos[len(maps) :]]
