"""Resolves how a study's images are resized and preprocessed, or raises rather than guess."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, get_args

import numpy as np

from ..analysis.diagnosis.preprocessing_search import (
    SAMPLE_SIZES,
    PreprocessingConfig,
    PreprocessingScore,
    PreprocessingSearch,
)
from ..analysis.network import Network
from ..cache import load_or_compute
from ..errors import AtlasError, format_option
from ..inputs.images.image_set import Batch
from ..inputs.images.resizing import ResizeConfig
from ..inputs.models.sources import PretrainedConfig
from ..inputs.preprocessing import COLOR_PRESETS, PREPROCESS_PRESETS, Preprocessing
from ..settings import Channels, Interpolation, StudySettings
from ..terminal import time_stage
from .images import LabelledImages
from .sources import StudySources

SEARCH_FLOPS = 4e12  # for each candidate, so that the search stays short for a large model

Reason = Literal["chosen", "published", "built in", "inferred", "default"]


@dataclass(frozen=True)
class Pipeline:
    resize_config: ResizeConfig
    config: PreprocessingConfig
    reasons: dict[str, Reason]  # for each field of `config`
    scores: list[PreprocessingScore]  # of the search, if one ran
    has_custom_function: bool  # whatever its name, which may be a preset's


def create_preprocessing(sources: StudySources, config: PreprocessingConfig) -> Preprocessing:
    preprocessing = sources.preprocessing or Preprocessing(config.preprocess)
    return replace(preprocessing, channels=config.channels)


def resolve_pipeline(
    settings: StudySettings, sources: StudySources, main: LabelledImages, network: Network, key: str
) -> Pipeline:
    """May run `network`, which has no preprocessing and is identified by `key`."""
    info, published = network.info, sources.model.pretrained_config or PretrainedConfig()
    requested, shape, is_grey = sources.preprocessing, info.input_shape, info.input_shape[2] == 1
    preprocess = requested.name if requested else published.preprocess
    default: Interpolation = "bilinear-antialias" if info.framework == "pytorch" else "bilinear"
    config = PreprocessingConfig(
        preprocess or "none",
        settings.channels or "rgb",
        settings.interpolation or published.interpolation or default,
    )
    reasons = {
        "preprocess": _get_reason(requested, published.preprocess),
        "channels": _get_reason(settings.channels, sources.model.pretrained_config),
        "interpolation": _get_reason(settings.interpolation, published.interpolation),
    }
    if not preprocess and info.scales_pixels:
        reasons["preprocess"] = "built in"
    if is_grey and config.preprocess in COLOR_PRESETS:
        raise AtlasError(
            f"{format_option('preprocess', config.preprocess)} is for colour, but the model takes "
            "grey."
        )
    if settings.crop_pct and settings.resize not in (None, "crop"):
        raise AtlasError(
            f"{format_option('crop_pct')} crops, so it cannot go with "
            f"{format_option('resize', settings.resize)}."
        )
    resize = settings.resize or ("crop" if settings.crop_pct else published.resize)
    if not resize:
        raise AtlasError(
            "The model was published for images with an added border, which convatlas cannot "
            f"reproduce. Choose another mode with {format_option('resize')}."
        )
    is_cropped = resize == "crop" or not settings.resize  # timm's squash stretches, then crops
    crop_pct = (settings.crop_pct or published.crop_pct) if is_cropped else 1
    # Every model with a published interpolation was trained on Pillow's pixels.
    may_use_tensorflow = info.framework == "tensorflow" and not published.interpolation

    def configure(config: PreprocessingConfig) -> tuple[ResizeConfig, Preprocessing]:
        is_keras_default = (config.interpolation, config.channels) == ("bilinear", "rgb")
        as_tensorflow = may_use_tensorflow and is_keras_default
        as_tensorflow |= main.images.is_decoded_by_tensorflow
        resize_config = ResizeConfig(shape, resize, config.interpolation, crop_pct, as_tensorflow)
        return resize_config, create_preprocessing(sources, config)

    unknown = [name for name, reason in reasons.items() if reason == "default"]
    scores: list[PreprocessingScore] = []
    if unknown and not sources.model.pretrained_config and (main.labels.ground_truth >= 0).any():
        resize_config, preprocessing = configure(config)
        inputs_key = (key, main.content_digest, resize_config, preprocessing.compute_digest(shape))
        best, scores = load_or_compute(
            "preprocessing",
            (*inputs_key, config, reasons),
            lambda: _search(network, main, config, unknown, configure),
        )
        for name in unknown if best else ():
            if name == "preprocess" or getattr(best, name) != getattr(config, name):
                reasons[name] = "inferred"
        config = best or config
    if reasons["preprocess"] == "default":
        raise _create_ambiguity_error(scores, main.labels.notices, is_grey)
    return Pipeline(configure(config)[0], config, reasons, scores, sources.has_custom_function)


def _get_reason(requested: object, published: object) -> Reason:
    return "chosen" if requested else "published" if published else "default"


def _search(
    network: Network,
    main: LabelledImages,
    config: PreprocessingConfig,
    unknown: list[str],
    configure: Callable[[PreprocessingConfig], tuple[ResizeConfig, Preprocessing]],
) -> tuple[PreprocessingConfig | None, list[PreprocessingScore]]:
    """Varies the `unknown` fields of `config`. Returns None if no scaling is clearly best."""
    shape = network.info.input_shape
    is_color = shape[2] == 3
    channels = get_args(Channels) if is_color and "channels" in unknown else (config.channels,)
    max_count = int(np.clip(SEARCH_FLOPS // network.info.cost, SAMPLE_SIZES[1], SAMPLE_SIZES[-1]))
    sample = main.images.sample_indices(np.flatnonzero(main.labels.ground_truth >= 0), max_count)

    @lru_cache(maxsize=2)
    def read_batch(resize_config: ResizeConfig, images: tuple[int, ...]) -> Batch:
        return main.images.read_batch(images, resize_config)

    def compute_scores(config: PreprocessingConfig, images: np.ndarray) -> np.ndarray:
        resize_config, preprocessing = configure(config)
        batch = read_batch(resize_config, tuple(images.tolist()))
        # An unreadable image scores zero under every candidate.
        scores = np.zeros((len(images), network.task.target_count), np.float32)
        if len(batch.indices):
            # Preprocessed apart, so that one compiled network serves all candidates.
            inputs = network.backend.with_preprocessing(preprocessing).preprocess(batch.pixels)
            scores[np.isin(images, batch.indices)] = network.compute_scores(np.asarray(inputs))
        return scores

    with time_stage("search the preprocessing"):
        search = PreprocessingSearch(compute_scores, main.labels, sample)
        if "preprocess" in unknown:
            presets = [name for name in PREPROCESS_PRESETS if is_color or name not in COLOR_PRESETS]
            candidates = [
                PreprocessingConfig(p, order, config.interpolation)
                for order in channels
                for p in presets
            ]
            if not (preset := search.select_preset(candidates)):
                return None, list(search.scores.values())
            config = replace(config, preprocess=preset)
        config = search.select_config(
            config, [replace(config, channels=order) for order in channels]
        )
        first_indices = tuple(sample[: SAMPLE_SIZES[0]].tolist())
        sizes = read_batch(configure(config)[0], first_indices).original_sizes
        if "interpolation" in unknown and (sizes != shape[:2]).any():
            candidates = [replace(config, interpolation=name) for name in get_args(Interpolation)]
            config = search.select_config(config, candidates)
    return config, list(search.scores.values())


def _create_ambiguity_error(
    scores: list[PreprocessingScore], notices: list[str], is_grey: bool
) -> AtlasError:
    def format_scores(name: str) -> str:
        matching = (score for score in scores if score.config.preprocess == name)
        figures = [f"{s.config.channels} {s.accuracy:.0%} of {s.image_count}" for s in matching]
        return f" [{', '.join(figures)}]" if figures else ""

    cause = (
        "no preprocess preset is clearly best on the labelled images"
        if scores
        else "there are no class labels to test the preprocess presets against"
    )
    presets = [name for name in PREPROCESS_PRESETS if not (is_grey and name in COLOR_PRESETS)]
    lines = [
        f"The model does not scale its own pixels, and {cause}. A guess could give wrong results.",
        *notices,
        "Name the preprocessing that it was trained with:",
        *(
            f"  {format_option('preprocess', p):19}{PREPROCESS_PRESETS[p].description}"
            + format_scores(p)
            for p in presets
        ),
        f"  {format_option('preprocess', 'file.py:function')}, for any other",
        *[f"Add {format_option('channels', 'bgr')} if OpenCV read its images."] * (not is_grey),
    ]
    return AtlasError("\n".join(lines))
