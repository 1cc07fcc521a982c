"""Generates CLI options from `StudySettings`, so that each setting is defined once."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from ..settings import StudySettings

HELP_PANELS = {
    "Model": ("head", "size", "output", "multi_label", "weights", "trust_code", "precision"),
    "Preprocessing": (
        "preprocess",
        "channels",
        "resize",
        "crop_pct",
        "interpolation",
        "pixel_range",
    ),
    "Classes": ("classes", "labels", "image_column", "label_column", "label_order"),
    "Visualisation": (
        "photos",
        "layers",
        "top",
        "heatmap_layer",
        "alpha",
        "circuits",
        "patches_only",
    ),
    "Extras": ("extras", "budget", "synthesise"),
}
METAVARS = {
    "preprocess": "none|0-1|-1-1|caffe|torch|file.py:function",
    **dict.fromkeys(("classes", "labels", "weights", "notes"), "FILE"),
    "photos": "PATH",
}


def add_setting_options(
    *names: str, sides: tuple[str, ...] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace a command's `**settings` with one option for each of `names` (default: all).

    Each prefix in `sides` adds a hidden copy of every non-boolean option, such as --old-size.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        declared = list(inspect.signature(command).parameters.values())[:-1]
        setting_names = names or [
            name for name, field in StudySettings.model_fields.items() if field.description
        ]
        parameters = declared + [_create_parameter(name) for name in setting_names]
        parameters += [
            _create_hidden_parameter(f"{side}_{name}")
            for side in sides
            for name in setting_names
            if not _is_flag(name)
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _create_parameter(name: str) -> inspect.Parameter:
    field = StudySettings.model_fields[name]
    # Other types arrive as strings, and are validated with the same messages as atlas.toml.
    value_type: Any = field.annotation if field.annotation in (bool, int, float) else str | None
    flags = [f"--{name.replace('_', '-')}"] if field.default is False else []
    panel = next((title for title, members in HELP_PANELS.items() if name in members), None)
    members = [field.annotation, *get_args(field.annotation)]
    choices = "|".join(c for m in members if get_origin(m) is Literal for c in get_args(m))
    option = typer.Option(
        *flags,
        help=field.description,
        metavar=METAVARS.get(name, choices or None),
        rich_help_panel=panel,
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=field.default,
        annotation=Annotated[value_type, option],
    )


def _is_flag(name: str) -> bool:
    return StudySettings.model_fields[name].annotation is bool


def _create_hidden_parameter(name: str) -> inspect.Parameter:
    annotation = Annotated[str | None, typer.Option(hidden=True)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
