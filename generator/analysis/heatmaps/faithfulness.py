"""Faithfulness: deletion and insertion (Petsiuk et al. 2018), and a weight-randomisation check."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from ..statistics import standardize_columns
from .attribution import AttributionContext
from .gradients import Gradients
from .methods import BASELINE_GREY, METHODS
from .resampling import FULL_EXTENT, resize_map

CURVE_STEPS = 10
MIN_IMAGES = 10
# The highest acceptable Spearman correlation with a randomised network's map.
MAX_RANDOMIZED_CORRELATION = 0.5
BASELINES = {"centre": "Centre blob", "random": "Random map"}


@dataclass(frozen=True)
class Assessment:
    """One image's faithfulness measurements, by method."""

    curves: dict[str, np.ndarray]
    similarity: dict[str, float]  # to the map of a network with random weights


@dataclass(frozen=True)
class MethodScore:
    method: str
    score: float
    margin: float | None
    deletion: float
    insertion: float
    curves: list[list[float]]
    beaten_baselines: list[str]
    similarity: float | None

    @property
    def beats_baselines(self) -> bool:
        return len(self.beaten_baselines) == len(BASELINES)

    @property
    def fails_sanity_check(self) -> bool:
        return (self.similarity or 0) > MAX_RANDOMIZED_CORRELATION

    @property
    def passes(self) -> bool:
        """It significantly beats both baselines, and depends on the weights."""
        return self.beats_baselines and not self.fails_sanity_check


@dataclass(frozen=True)
class Faithfulness:
    image_count: int
    has_enough_images: bool
    has_clear_winner: bool
    methods: list[MethodScore]
    single_pass: Faithfulness | None = None  # of the single-pass methods alone, on more images

    @property
    def passing(self) -> list[MethodScore]:
        return [row for row in self.methods if row.passes]

    @property
    def best_method(self) -> str | None:
        """The top passing method, from the single-pass ranking if this one has too few images."""
        ranking = self if self.has_enough_images or not self.single_pass else self.single_pass
        return ranking.passing[0].method if ranking.passing else None


def compute_pixel_maps(context: AttributionContext, include_slow: bool) -> dict[str, np.ndarray]:
    """Each method's map of the first target, at the input's resolution."""
    return {
        name: resize_map(
            method.attribute(context)[0],
            FULL_EXTENT if method.is_pixel_level else context.extent,
            context.pixels.shape,
        )
        for name, method in METHODS.items()
        if (include_slow or not method.is_extra) and method.supports(context.network)
    }


def create_baseline_maps(
    shape: tuple[int, ...], grid: tuple[int, ...], seed: int
) -> dict[str, np.ndarray]:
    """The random map has the layer's resolution: per-pixel noise would disrupt any network."""
    rows, columns = np.meshgrid(*(np.linspace(-1, 1, side) for side in shape[:2]), indexing="ij")
    noise = np.random.default_rng(seed).random(grid[:2])
    return {"centre": -(rows**2 + columns**2), "random": resize_map(noise, FULL_EXTENT, shape)}


def compute_deletion_insertion(context: AttributionContext, heatmap: np.ndarray) -> np.ndarray:
    """[deletion or insertion, step]: the target's score, in descending order of attribution."""
    # Ties are broken at random, or a constant map would sweep the image from the top.
    shuffled = np.random.default_rng(0).permutation(heatmap.size)
    ranks = np.empty(heatmap.size)
    ranks[shuffled[np.argsort(-heatmap.ravel()[shuffled], kind="stable")]] = np.arange(heatmap.size)
    fractions = np.linspace(0, 1, CURVE_STEPS + 1)[:, None, None, None]
    masks = ranks.reshape(*heatmap.shape, 1) < fractions * heatmap.size
    deleted = np.where(masks, BASELINE_GREY, context.pixels)
    inserted = np.where(masks[1:-1], context.pixels, BASELINE_GREY)
    scores = context.network.compute_scores(np.vstack([deleted, inserted]))[:, context.targets[0]]
    deletion = scores[: CURVE_STEPS + 1]
    return np.stack([deletion, [deletion[-1], *scores[CURVE_STEPS + 1 :], deletion[0]]])


def compute_rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman's, at 32x32 so that maps of any resolution compare; 0 for a constant map."""
    from scipy import stats

    resized = [
        resize_map(np.nan_to_num(heatmap), FULL_EXTENT, (32, 32), Image.Resampling.BOX).ravel()
        for heatmap in (first, second)
    ]
    columns = standardize_columns(stats.rankdata(resized, axis=1).T)
    return float(columns[:, 0] @ columns[:, 1])


def recompute_context(context: AttributionContext, gradients: Gradients) -> AttributionContext:
    """The same image and target, under the network of `gradients`."""
    result = gradients.compute_layer_gradients(context.pixels[None], context.targets[None])
    first, *others = (
        replace(
            branch,
            logits=result.logits[0],
            activation=result.activations[index][0],
            gradient=result.gradients[index][0, -1:],
            gradients=gradients,
        )
        for index, branch in enumerate(context.branches)
    )
    return replace(first, other_branches=tuple(others))


def assess_methods(
    context: AttributionContext, randomized: Gradients, seed: int, include_slow: bool = True
) -> Assessment:
    maps = compute_pixel_maps(context, include_slow)
    random_maps = compute_pixel_maps(recompute_context(context, randomized), include_slow)
    candidates = maps | create_baseline_maps(context.pixels.shape, context.activation.shape, seed)
    return Assessment(
        {name: compute_deletion_insertion(context, m) for name, m in candidates.items()},
        {name: compute_rank_correlation(maps[name], random_maps[name]) for name in maps},
    )


def rank_methods(images: list[Assessment]) -> Faithfulness:
    """The methods that all `images` have, by insertion AUC minus deletion AUC."""
    names = [name for name in images[0].curves if all(name in i.curves for i in images)]
    curves = {name: np.stack([image.curves[name] for image in images]) for name in names}
    areas = {name: np.trapezoid(curves[name], dx=1 / CURVE_STEPS) for name in names}
    scores = {name: areas[name][:, 1] - areas[name][:, 0] for name in names}
    has_enough = len(images) >= MIN_IMAGES

    def is_better(name: str, other: str) -> bool:
        differences = scores[name] - scores[other]
        return has_enough and bool(differences.mean() > (_compute_margin(differences) or 0))

    order = sorted(names, key=lambda name: -scores[name].mean())
    rows = [
        MethodScore(
            name,
            float(scores[name].mean()),
            _compute_margin(scores[name]),
            float(areas[name][:, 0].mean()),
            float(areas[name][:, 1].mean()),
            curves[name].mean(0).round(4).tolist(),
            [other for other in BASELINES if is_better(name, other)],
            None if name in BASELINES else float(np.mean([i.similarity[name] for i in images])),
        )
        for name in order
    ]
    return Faithfulness(len(images), has_enough, rows[0].passes and is_better(*order[:2]), rows)


def _compute_margin(values: np.ndarray) -> float | None:
    """The half-width of the mean's 95% confidence interval."""
    if len(values) < 2:
        return None
    from scipy import stats  # slow to import, and only the extras need it

    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
