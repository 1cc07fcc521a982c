"""Every setting, defined once for `report`'s options, atlas.toml and the Python API."""

import math
import re
import tomllib
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from .errors import AtlasError, suggest_closest
from .text import read_text

# Text copied from a web page may contain U+00A0. Group 1 preserves it inside quoted strings.
NO_BREAK_SPACE_PATTERN = re.compile(r"""("(?:\\.|[^"\\\n])*"|'[^'\n]*')|\xa0""")

FUNCTION_SPEC_PATTERN = r"(.+\.py):(\w+)"

HeadKind = Literal["softmax", "sigmoid", "multi-label", "values", "none"]
Channels = Literal["rgb", "bgr"]
Interpolation = Literal["bilinear", "nearest", "area", "bilinear-antialias", "bicubic-antialias"]
Resize = Literal["stretch", "crop", "pad"]
Precision = Literal["float32", "bfloat16"]
Recipe = Literal["fast", "classic"]


def _reject_bool(value: object, *, expected: str = "an integer") -> object:
    if isinstance(value, bool):
        raise ValueError(f"Expected {expected}, not a boolean")
    return value


def _parse_text(value: object) -> object:
    value = (
        str(value) if isinstance(_reject_bool(value, expected="text"), PurePath | int) else value
    )
    if isinstance(value, str) and re.search(r"[\x00-\x1f]", value):
        raise ValueError(
            "A backslash in double quotes starts an escape sequence; write paths with /"
        )
    if isinstance(value, str) and not value.strip():
        raise ValueError("Expected a non-empty string")
    return value


Text = Annotated[str, BeforeValidator(_parse_text)]
Integer = Annotated[int, BeforeValidator(_reject_bool)]


def _parse_layers(value: object) -> object:
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",") if name.strip()]
    if value == []:
        raise ValueError("Expected at least one layer name")
    return value


def _parse_size(value: object) -> object:
    if isinstance(value, int | str):
        dimensions = re.split(r"\s*[x×,]\s*", str(value).strip().lower())
        return dimensions * 2 if len(dimensions) == 1 else dimensions
    return value


def _validate_preprocess(value: object) -> object:
    if not re.fullmatch(f"none|0-1|-1-1|caffe|torch|{FUNCTION_SPEC_PATTERN}", str(value)):
        raise ValueError("Expected 'none', '0-1', '-1-1', 'caffe', 'torch' or file.py:function")
    return value


def _parse_pixel_range(value: Any) -> object:
    bounds = value.split(",") if isinstance(value, str) else value
    bounds = list(bounds) if isinstance(bounds, list | tuple) else [bounds]
    black, white = map(float, [0, *bounds] if len(bounds) == 1 else bounds)
    if not -math.inf < black < white < math.inf:
        raise ValueError("Expected WHITE or BLACK,WHITE, with BLACK < WHITE")
    return black, white


def _split_commas(value: object) -> object:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


def _parse_fail_on(value: object) -> object:
    """Split a comma-separated string, or a list of them, into finding kinds."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return _split_commas(",".join(value)) if value else []
    return _split_commas(value)


def _parse_pairs(value: Any) -> object:
    return [value] if value and isinstance(value, list) and isinstance(value[0], str) else value


StudyPair = Annotated[list[Text], Field(min_length=2, max_length=2)]
Dimension = Annotated[int, Field(ge=1, le=4096)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class TrainingSettings(_StrictModel):
    data: Text
    recipe: Recipe = "fast"
    epochs: Integer | None = Field(None, ge=1)
    seed: Integer = Field(0, ge=0)


class RecordedSettings(_StrictModel):
    """The settings stored with a finished study. None of them contains a path."""

    output: Text | None = Field(None, description="Which of several outputs to explain.")
    multi_label: bool = Field(False, description="The same as --head multi-label.")
    heatmap_layer: Text | None = Field(
        None, description="Default: the last spatial activation of each branch."
    )
    layers: Annotated[list[str] | None, BeforeValidator(_parse_layers)] = Field(
        None, description="Comma-separated layers to scan, or 'all'. Default: evenly spaced."
    )
    top: Integer = Field(16, ge=1, le=64, description="Top-activating patches per filter.")
    alpha: float = Field(0.65, ge=0, le=1, description="Opacity of a heat map over its photo.")
    circuits: bool = Field(True, description="Trace which earlier filters drive each filter.")
    extras: bool = Field(
        False,
        description="Add slow heat maps, faithfulness, activation maximisation and robustness.",
    )
    budget: float = Field(5, gt=0, description="Time budget for extras, in minutes on a laptop.")
    synthesise: Literal["featured", "all"] = Field(
        "featured", description="Which filters get activation maximisation under --extras."
    )
    precision: Precision = Field(
        "float32", description="bfloat16 is faster on some CPUs, and keeps the predictions."
    )
    patches_only: bool = Field(False, description="Publish no whole image and no file name.")


class StudySettings(RecordedSettings):
    """A field with a description is also an option of `report`."""

    model: Text
    images: Text | None = None
    name: Text | None = Field(None, description="The study's name. Default: the model's.")
    photos: Text | None = Field(
        None, description="Images that get heat maps, or 'none'. Default: a few of IMAGES."
    )
    classes: Text | list[Text] | None = Field(
        None, description="A text, JSON or CSV file that names the outputs, in order."
    )
    labels: Text | None = Field(None, description="A CSV of each image's true class.")
    image_column: Text | None = Field(
        None, description="The label table's image column, by header or 1-based number."
    )
    label_column: Text | None = Field(
        None, description="The label table's class column, or several one-hot columns."
    )
    label_order: Annotated[list[str] | None, BeforeValidator(_split_commas)] = Field(
        None, description="keras, from-0, from-1, or the label of each output, in order."
    )
    head: HeadKind | None = Field(None, description="What the outputs mean. Default: inferred.")
    preprocess: Annotated[str, BeforeValidator(_validate_preprocess)] | None = Field(
        None, description="The pixel scaling the model was trained with. Default: inferred."
    )
    channels: Channels | None = Field(
        None, description="bgr for a model trained through OpenCV. Default: inferred, or rgb."
    )
    resize: Resize | None = Field(
        None, description="How images are fitted to the input. Default: stretch; hub models crop."
    )
    crop_pct: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Crop to this fraction of the short side, as 0.875 for 224/256.",
    )
    interpolation: Interpolation | None = Field(
        None, description="Default: inferred, or bilinear as in TensorFlow and OpenCV."
    )
    pixel_range: Annotated[tuple[float, float], BeforeValidator(_parse_pixel_range)] | None = Field(
        None, description="WHITE or BLACK,WHITE, for images of more than 8 bits."
    )
    size: Annotated[tuple[Dimension, Dimension] | None, BeforeValidator(_parse_size)] = Field(
        None, description="The input size, as 224 or HEIGHTxWIDTH, for a model with a dynamic size."
    )
    weights: Text | None = Field(
        None, description="A local weights file for a model.json, file.py or a built-in model."
    )
    trust_code: bool = Field(False, description="Let the model file run the code stored in it.")
    notes: Text | dict[str, str] | None = Field(
        None, description="A Markdown file of your notes, under headings such as '## conv4/12'."
    )
    notes_for: str | None = None
    train: TrainingSettings | None = None


class AtlasSettings(_StrictModel):
    title: Text | None = None
    introduction: str | None = None
    verdict: bool = True
    fail_on: Annotated[list[str], BeforeValidator(_parse_fail_on)] = []
    compare: Annotated[list[StudyPair], BeforeValidator(_parse_pairs)] = []
    study: list[StudySettings] = Field(min_length=1)


def validate_settings[Settings: BaseModel](
    schema: type[Settings], values: dict[str, Any], prefix: str = ""
) -> Settings:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one; the misspelling is the cause.
        detail = min(error.errors(), key=lambda entry: entry["type"] != "extra_forbidden")
    keys = [part for part in detail["loc"] if isinstance(part, str)]
    valid_keys = [
        *AtlasSettings.model_fields,
        *StudySettings.model_fields,
        *TrainingSettings.model_fields,
    ]
    if detail["type"] == "extra_forbidden":
        key = keys[-1]
        hint = (
            " It belongs in another TOML table."
            if key in valid_keys
            else suggest_closest(key, valid_keys)
        )
        raise AtlasError(f"{prefix}Unknown setting '{key}'.{hint}")
    key = next((key for key in reversed(keys) if key in valid_keys), keys[0])
    if key == "study":
        raise AtlasError(f"{prefix}Each study needs a [[study]] header, with double brackets.")
    if detail["type"] == "missing":
        raise AtlasError(f"{prefix}The setting '{key}' is missing.")
    reason = detail["msg"].removeprefix("Value error, ")
    raise AtlasError(f"{prefix}'{key}' cannot be {detail['input']!r}. {reason}.")


def split_comparison_settings(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Return [old, new] settings. An `old_` or `new_` prefix overrides the shared setting."""
    shared = {k: v for k, v in settings.items() if not k.startswith(("old_", "new_"))}
    specified = {k: v for k, v in settings.items() if v is not None}
    return [
        shared | {k.removeprefix(prefix): v for k, v in specified.items() if k.startswith(prefix)}
        for prefix in ("old_", "new_")
    ]


def read_atlas_settings(path: Path) -> AtlasSettings:
    if not path.is_file():
        raise AtlasError(f"There is no file '{path}'. 'convatlas init' writes a starter.")
    try:
        values = tomllib.loads(
            NO_BREAK_SPACE_PATTERN.sub(lambda match: match[1] or " ", read_text(path))
        )
    except tomllib.TOMLDecodeError as error:
        raise AtlasError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, "
            "and paths need forward slashes."
        ) from error
    return validate_settings(AtlasSettings, values, f"{path}: ")


def resolve_path(value: str, base_directory: Path) -> Path:
    """Resolve a path setting relative to `base_directory`, the config file's directory."""
    return base_directory / Path(value).expanduser()
