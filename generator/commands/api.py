"""The Python API, for a notebook or the end of a training script."""

import os
from pathlib import Path
from typing import Any

from ..errors import AtlasError
from ..inputs.images.python_datasets import convert_dataset
from ..inputs.models.sources import ModelSource
from ..inputs.preprocessing import Preprocessing
from ..publish.output_directory import validate_output_directory
from ..settings import AtlasSettings, StudySettings, split_comparison_settings, validate_settings
from ..study.context import StudyContext, open_study
from .analysis import Analysis
from .building import build_atlas


def report(
    model: Any,
    images: Any,
    out: str | os.PathLike[str] = "atlas",
    *,
    title: str | None = None,
    introduction: str | None = None,
    **settings: Any,
) -> Path:
    """Build a site and return its index page. The other arguments are as for `analyse`."""
    validate_output_directory(Path(out))
    context = _open_study(model, images, **settings)
    config = {"title": title, "introduction": introduction, "study": [context.settings]}
    return build_atlas(
        validate_settings(AtlasSettings, config), Path(), Path(out), contexts=[context]
    )


def compare(
    old: Any,
    new: Any,
    images: Any,
    out: str | os.PathLike[str] = "atlas",
    *,
    title: str | None = None,
    introduction: str | None = None,
    **settings: Any,
) -> Path:
    """Like `report`, for two models. A prefixed setting (`old_preprocess`) applies to one."""
    validate_output_directory(Path(out))
    images = list(images) if type(images).__name__ in ("generator", "map") else images
    sides = zip((old, new), split_comparison_settings(settings), strict=True)
    contexts = [_open_study(model, images, **kwargs) for model, kwargs in sides]
    config = {"title": title, "introduction": introduction, "study": [s.settings for s in contexts]}
    return build_atlas(
        validate_settings(AtlasSettings, config),
        Path(),
        Path(out),
        contexts=contexts,
        is_comparison=True,
    )


def analyse(model: Any, images: Any, **settings: Any) -> Analysis:
    """Return lazily computed results, without building a site.

    `model` is a model object, or any value of the CLI's MODEL. `images` and `photos` are a path, a
    list of paths, an array of unnormalised pixels, or a dataset. `labels` is a table's path, or one
    label per image. The other keywords are study settings. Invalid input raises `AtlasError`.
    """
    return Analysis(_open_study(model, images, **settings))


def _open_study(
    model: Any, images: Any, labels: Any = None, photos: Any = None, **settings: Any
) -> StudyContext:
    inputs = {"model": model, "images": images, "labels": labels, "photos": photos}
    paths = {k: os.fspath(v) for k, v in inputs.items() if isinstance(v, str | os.PathLike)}
    objects = {
        key: value for key, value in inputs.items() if value is not None and key not in paths
    }
    if "labels" in objects and "images" not in objects:
        raise AtlasError(
            "labels= as an array needs images= as a list or an array; otherwise pass a CSV path."
        )
    if not isinstance(settings.get("classes"), str | os.PathLike | None):
        settings["classes"] = [str(name) for name in settings["classes"]]

    preprocess, image_set, preprocessing = settings.get("preprocess"), None, None
    if "images" in objects:
        adapted = convert_dataset(images, objects.get("labels"), "the given images", preprocess)
        image_set, settings = adapted.images, adapted.settings | settings
        preprocessing = None if preprocess else adapted.preprocessing
    if callable(preprocess):
        function = settings.pop("preprocess")
        preprocessing = Preprocessing(getattr(function, "__name__", "function"), function=function)

    name = str(getattr(model, "name", type(model).__name__))
    return open_study(
        validate_settings(StudySettings, {"model": name} | paths | settings),
        Path(),
        model=ModelSource("object", name, name, target=model) if "model" in objects else None,
        images=image_set,
        photos=convert_dataset(photos, None, "the given photos").images
        if "photos" in objects
        else None,
        preprocessing=preprocessing,
    )
