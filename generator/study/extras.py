"""The costly analyses of `--extras`, within their budget."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ..analysis.budget import ExtrasPlan, plan_extras
from ..analysis.diagnosis.robustness import measure_robustness
from ..analysis.filters.activation_maximization import (
    create_canvas,
    maximize_classes,
    maximize_filters,
)
from ..analysis.filters.layer_statistics import LayerStatistics
from ..analysis.heatmaps.attribution import create_contexts
from ..analysis.heatmaps.faithfulness import Faithfulness, assess_methods, rank_methods
from ..analysis.heatmaps.gradients import Gradients
from ..analysis.heatmaps.methods import METHODS
from ..analysis.tasks.predictions import Predictions
from ..errors import format_option
from ..terminal import create_progress_bar, log_message
from .context import StudyContext
from .results import Extras, Photo

TRACE_COUNT = 6  # compiled functions with a backward pass, besides those of gradient ascent
PERTURBATION_SECONDS = 2e-4  # to build one perturbed image
OVERHEAD_FACTOR = 1.1


def has_input_gradient(context: StudyContext) -> bool:
    """Loads the backend only for a custom preprocessing function."""
    return not context.pipeline.has_custom_function or context.network.backend.has_input_gradient


def compute_extras(
    context: StudyContext,
    layers: list[LayerStatistics],
    predictions: Predictions | None,
    photos: list[Photo],
) -> Extras:
    settings, data, network = context.settings, context.data, context.network
    if not settings.extras:
        return Extras()
    resize_config = context.pipeline.resize_config
    use_all, has_gradient = settings.synthesise == "all", has_input_gradient(context)
    can_crop = not context.pipeline.has_custom_function  # which may depend on position or size
    requests = [
        (
            create_canvas(network.info, x.layer, can_crop),
            list(range(x.layer.filter_count)) if use_all else x.featured_filters,
        )
        for x in (layers if has_gradient else ())
    ]
    readable = predictions.readable if predictions else np.zeros(0, int)
    plan = plan_extras(network, settings.budget, len(photos), len(readable), requests, use_all)

    def read_photos(count: int) -> np.ndarray:
        indices = [photo.index for photo in photos[:count]]
        return data.photo_source.images.read_batch(indices, resize_config).pixels

    def read_sample(candidates: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        indices = data.main.images.sample_indices(candidates, count)
        return indices, data.main.images.read_batch(indices.tolist(), resize_config).pixels

    def run_extras() -> Extras:
        gradients = Gradients(network, [context.layers.heatmap])
        _log_time_estimate(gradients, plan)
        slow_maps = _compute_slow_maps(gradients, read_photos(plan.photo_count), photos)
        faithfulness, robustness, filters, classes = None, None, {}, None
        if plan.faithfulness_photos:
            # On a random sample if possible: the selected examples are not typical.
            count = plan.faithfulness_photos + plan.fast_faithfulness_photos
            pixels = (
                read_sample(readable, count)[1] if len(readable) >= count else read_photos(count)
            )
            faithfulness = _measure_faithfulness(replace(gradients, top_k=1), pixels, plan)
        if plan.robustness_images and predictions:
            has_labels = len(predictions.scored) > 0
            candidates = predictions.scored if has_labels else readable
            indices, pixels = read_sample(candidates, plan.robustness_images)
            labels = predictions.labels[indices] if has_labels else None
            robustness = measure_robustness(network, pixels, labels)
        with create_progress_bar("Maximising activations", len(plan.filters), "layers") as bar:
            for canvas, _ in requests:
                if selected := plan.filters.get(canvas.layer.name):
                    filters[canvas.layer.name] = maximize_filters(network, canvas, selected)
                    bar.update()
        if plan.class_count and has_gradient:
            predicted = [photo.explanation.targets[0] for photo in photos]
            predicted += predictions.predicted[readable].tolist() if predictions else []
            counts = np.bincount(predicted, minlength=network.task.target_count)
            most_common = np.argsort(-counts, kind="stable")[: plan.class_count]
            classes = maximize_classes(network, most_common.tolist())
        return Extras(slow_maps, faithfulness, robustness, filters, classes)

    images = (
        data.main.content_digest,
        data.photo_source.content_digest,
        [photo.index for photo in photos],
    )
    return context.run_stage("extras", (images, context.layers.heatmap.nodes, plan), run_extras)


def _time_call(function: Callable[[np.ndarray], object], pixels: np.ndarray) -> float:
    start = time.perf_counter()
    function(pixels)
    return time.perf_counter() - start


def _log_time_estimate(gradients: Gradients, plan: ExtrasPlan) -> None:
    """From a few timed passes, since the cost of a backward pass differs by network."""
    network, count = gradients.network, gradients.network.info.batch_size
    zeros = np.zeros((count, *network.info.input_shape), np.float32)
    forward = min(_time_call(network.compute_logits, zeros) for _ in range(3)) / count
    seconds = plan.forward_passes * (forward + PERTURBATION_SECONDS)
    if network.backend.has_input_gradient:
        backpropagate = partial(gradients.compute_input_gradients, targets=np.zeros(1, int))
        first, *later = (_time_call(backpropagate, zeros) for _ in range(3))
        step_seconds, tracing = min(later) / count, first - min(later)
        single_seconds = min(_time_call(backpropagate, zeros[:1]) for _ in range(3))
        overhead = max(single_seconds - step_seconds, 0)
        trace_count = TRACE_COUNT + len(plan.ascents)
        seconds += plan.backward_passes * (step_seconds - forward) + tracing * trace_count
        seconds += sum(steps * (overhead + size * step_seconds) for steps, size in plan.ascents)
    seconds *= OVERHEAD_FACTOR
    duration = (
        f"{seconds / 60:.0f} minutes" if seconds > 240 else f"{5 * round(seconds / 5) or 5} seconds"
    )
    log_message(
        f"The extras should take about {duration}; {format_option('budget')} changes how much they "
        "cover."
    )


def _compute_slow_maps(
    gradients: Gradients, pixels: np.ndarray, photos: list[Photo]
) -> list[dict[str, np.ndarray]]:
    methods = {
        name: m for name, m in METHODS.items() if m.is_extra and m.supports(gradients.network)
    }
    maps = []
    with create_progress_bar("Slow heat maps", len(pixels), "photos") as bar:
        for batch, photo in zip(pixels[:, None], photos, strict=False):
            (context,) = next(create_contexts(gradients, batch, np.array([photo.label])))
            maps.append({name: method.attribute(context) for name, method in methods.items()})
            bar.update()
    return maps


def _measure_faithfulness(
    gradients: Gradients, pixels: np.ndarray, plan: ExtrasPlan
) -> Faithfulness:
    randomized = replace(gradients, network=gradients.network.with_random_weights())
    assessments = []
    with create_progress_bar("Faithfulness", len(pixels), "photos") as bar:
        for index, batch in enumerate(pixels[:, None]):
            (context,) = next(create_contexts(gradients, batch))
            include_slow = index < plan.faithfulness_photos
            assessments.append(assess_methods(context, randomized, index, include_slow))
            bar.update()
    single_pass = rank_methods(assessments) if plan.fast_faithfulness_photos else None
    return replace(rank_methods(assessments[: plan.faithfulness_photos]), single_pass=single_pass)
