"""Splits the time budget among the extras. Counts operations, not seconds, for determinism."""

from dataclasses import dataclass

import numpy as np

from .diagnosis import robustness
from .filters import activation_maximization
from .heatmaps import faithfulness
from .heatmaps.methods import METHODS
from .network import Network

LAPTOP_OPERATIONS_PER_MINUTE = 60 * 300e9
BACKWARD_COST = 1.55  # relative to a forward pass
MAX_FAITHFULNESS_PHOTOS = 24
MAX_CLASSES = 10
ROBUSTNESS_IMAGE_RANGE = (8, 500)


@dataclass(frozen=True)
class ExtrasPlan:
    photo_count: int
    faithfulness_photos: int
    fast_faithfulness_photos: int  # further photos, evaluated only with the non-extra methods
    robustness_images: int
    class_count: int
    filters: dict[str, list[int]]
    # For the time estimate: single-image passes, and each ascent's (steps, passes per step).
    forward_passes: float
    backward_passes: float
    ascents: list[tuple[int, float]]


def plan_extras(
    network: Network,
    minutes: float,
    photo_count: int,
    image_count: int,
    requested_filters: list[tuple[activation_maximization.Canvas, list[int]]],
    all_filters: bool,
) -> ExtrasPlan:
    """Size each extra analysis to fit `minutes`. Each gets at least one item regardless."""
    task, cost = network.task, network.info.cost
    pass_budget = minutes * LAPTOP_OPERATIONS_PER_MINUTE / cost

    def allocate(fraction: float, item_cost: float, max_count: int, min_count: int = 1) -> int:
        """Return how many items of `item_cost` passes fit in `fraction` of the budget."""
        return min(max_count, max(min_count, int(fraction * pass_budget / item_cost)))

    forward, backward = np.sum([method.passes for method in METHODS.values()], axis=0).tolist()
    step_cost = 1 + BACKWARD_COST
    canvas_costs = {canvas.layer: canvas.cost / cost for canvas, _ in requested_filters}
    round_cost = max(
        sum(canvas_costs.values()) * step_cost * activation_maximization.FILTER_STEPS, 1e-9
    )
    max_rounds = max((len(indices) for _, indices in requested_filters), default=0)
    rounds = allocate(0.25, round_cost, max_rounds, max_rounds if all_filters else 1)

    def count_curve_passes(method_count: int) -> int:
        return (method_count + len(faithfulness.BASELINES)) * 2 * faithfulness.CURVE_STEPS

    eligible = (
        min(max(photo_count, image_count), MAX_FAITHFULNESS_PHOTOS)
        if photo_count and task.has_classes
        else 0
    )
    evaluated = allocate(
        0.25, 2 * (forward + BACKWARD_COST * backward) + count_curve_passes(len(METHODS)), eligible
    )
    # If the slow methods leave too few photos for a ranking, the fast ones may still get one.
    shortfall = faithfulness.MIN_IMAGES - evaluated
    fast_cost = count_curve_passes(sum(not method.is_extra for method in METHODS.values()))
    use_fast = 0 < shortfall <= min(0.15 * pass_budget / fast_cost, eligible - evaluated)
    min_images, max_images = ROBUSTNESS_IMAGE_RANGE
    class_steps = activation_maximization.CLASS_STEPS + activation_maximization.UNREGULARIZED_STEPS
    backward_per_photo = task.explained_count * backward
    explained = allocate(
        0.25, forward + BACKWARD_COST * backward_per_photo, photo_count * bool(task.target_count)
    )
    fast_evaluated = allocate(0.15, fast_cost, eligible - evaluated) if use_fast else 0
    perturbed = allocate(
        0.1, robustness.CONDITION_COUNT, min(image_count, max_images) * task.has_classes, min_images
    )
    classes = allocate(0.05, step_cost * class_steps, min(task.class_count, MAX_CLASSES))
    filters = {canvas.layer: indices[:rounds] for canvas, indices in requested_filters if indices}
    ascents = [
        (activation_maximization.FILTER_STEPS, len(indices) * canvas_costs[layer])
        for layer, indices in filters.items()
    ]
    return ExtrasPlan(
        explained,
        evaluated,
        fast_evaluated,
        perturbed,
        classes,
        {layer.name: indices for layer, indices in filters.items()},
        forward_passes=(explained + 2 * evaluated) * forward
        + evaluated * count_curve_passes(len(METHODS))
        + fast_evaluated * fast_cost
        + perturbed * robustness.CONDITION_COUNT,
        backward_passes=explained * backward_per_photo + 2 * evaluated * backward,
        ascents=ascents + [(class_steps, classes)] * bool(classes),
    )
