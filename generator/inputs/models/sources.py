"""Resolves MODEL to a `ModelSource`, with its pretrained preprocessing config."""

import ast
import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ...errors import AtlasError, InputChangedError, suggest_closest
from ...files import compute_digest, compute_file_digest
from ...settings import Interpolation, Resize, StudySettings, resolve_path
from ..user_code import parse_function_spec
from .hub import HUB_MODELS, download_hub_file
from .onnx_files import inspect_onnx
from .timm_models import get_timm_config

BUNDLED_MODEL_PATH = Path(__file__).parents[2] / "bundled" / "cifar10-cnn.keras"
TRAINING_RECORD_FILENAME = "convatlas-training.json"
TRAINING_INTERPOLATION: Interpolation = "bilinear-antialias"
# timm also reports a CLIP embedding size as `num_classes`. Its other label sets are larger.
MAX_EMBEDDING_SIZE = 4096
TIMM_CROP_MODES: dict[str, Resize] = {"center": "crop", "squash": "stretch"}
PYTORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
PYTORCH_FILE_MESSAGE = """{name} is a PyTorch file. It lacks the model's code, or may run code \
as it loads, so convatlas does not open it. Put this in net.py, and pass net.py:load as MODEL:

    import torch

    def load():
        model = MyNetwork()  # your own class
        model.load_state_dict(torch.load({path!r}, map_location="cpu"))
        return model

Or export it, and pass model.onnx:

    torch.onnx.export(model.eval(), (torch.zeros(1, 3, 224, 224),), "model.onnx")"""
APPLICATION_PREPROCESSING = {
    r"VGG\d+|ResNet\d+": "caffe",
    r"DenseNet\d+": "torch",
    r"EfficientNet\w+|ConvNeXt\w+|MobileNetV3\w+": "none",
    r"ResNet\d+V2|Inception\w+|Xception|MobileNet(V2)?|NASNet\w+": "-1-1",
}


@dataclass(frozen=True)
class PretrainedConfig:
    """The preprocessing and label set that a pretrained model was published with."""

    preprocess: str | None = None
    interpolation: Interpolation | None = None
    resize: Resize | None = "stretch"  # None for an unsupported crop mode
    crop_pct: float = 1
    size: tuple[int, int] | None = None
    is_imagenet: bool = False
    is_classifier: bool = True


@dataclass
class ModelSource:
    kind: Literal["file", "onnx", "hub", "timm", "application", "code", "object"]
    name: str
    title: str
    # None if the model must be loaded to compute its digest.
    content_digest: str | None = None
    path: Path | None = None
    target: Any = None  # the architecture's or function's name, or the model itself
    weights: Path | None = None
    pretrained_config: PretrainedConfig | None = None
    training_record: dict[str, Any] | None = None
    # Digests of the files behind `content_digest`, keyed by field name ("path", "weights").
    file_digests: dict[str, str] = field(default_factory=dict)
    classes: list[str] | None = None  # class names stored in the model file

    @contextmanager
    def snapshot(self) -> Iterator[ModelSource]:
        """Yield a source with verified temporary copies, since training may overwrite the files."""
        with tempfile.TemporaryDirectory() as directory:
            copies: dict[str, Any] = {}
            for key, expected in self.file_digests.items():
                original = getattr(self, key)
                copies[key] = copy = Path(directory, key, original.name)
                copy.parent.mkdir()
                (shutil.copytree if original.is_dir() else shutil.copyfile)(original, copy)
                if _hash_model_path(copy) != expected:
                    raise InputChangedError(original)
            yield replace(self, **copies)


def resolve_model_source(settings: StudySettings, base_directory: Path) -> ModelSource:
    spec = settings.model
    weights = resolve_path(settings.weights, base_directory) if settings.weights else None
    if weights and not weights.is_file():
        raise AtlasError(f"There is no weights file '{weights}'.")
    if spec in HUB_MODELS:
        return _load_hub_source(spec, weights)
    if spec == "vgg19" or spec.startswith("keras:"):
        return _load_application_source(
            "VGG19" if spec == "vgg19" else spec.removeprefix("keras:"), weights
        )
    if spec.startswith("timm:"):
        return _load_timm_source(spec.removeprefix("timm:"), weights)
    if code := parse_function_spec(spec, base_directory):
        path, function = code
        return ModelSource(
            "code", path.stem, f"{path.name}:{function}", None, path, function, weights
        )
    path = BUNDLED_MODEL_PATH if spec == "cifar10-cnn" else resolve_path(spec, base_directory)
    path = path.parent if path.name == "saved_model.pb" else path
    if path.suffix == ".py":
        raise AtlasError(f"Name the function that returns the model: {spec}:FUNCTION.")
    if path.is_dir() and not (path / "saved_model.pb").is_file():
        raise AtlasError(
            f"'{path}' is a directory but not a SavedModel. MODEL comes before IMAGES."
        )
    if not path.exists():
        built_in = ["cifar10-cnn", "vgg19", *HUB_MODELS]
        raise AtlasError(
            f"There is no model file '{path}', and no built-in model of that name "
            f"({', '.join(built_in)}).{suggest_closest(spec, built_in)}"
        )
    if path.suffix.lower() in PYTORCH_SUFFIXES:
        raise AtlasError(PYTORCH_FILE_MESSAGE.format(name=path.name, path=str(path)))
    if weights and path.suffix.lower() != ".json":
        raise AtlasError("'weights' does not apply to a model file, which contains its weights.")
    if path.suffix.lower() == ".onnx":
        return _load_onnx_source(path)
    return _load_file_source(path, weights)


def _load_onnx_source(path: Path) -> ModelSource:
    """Ultralytics' exporters store `names`, `imgsz` and `task` as Python literals or plain text."""
    content_digest, metadata = inspect_onnx(path)
    source = ModelSource("onnx", path.stem, path.name, content_digest, path)
    match _parse_literal(metadata.get("names")):
        case dict(names) if sorted(map(str, names)) == sorted(map(str, range(len(names)))):
            source.classes = [str(names[index]) for index in sorted(names, key=int)]
        case list(names):
            source.classes = list(map(str, names))
    match metadata.get("task"), _parse_literal(metadata.get("imgsz")):
        case "classify", [int(height), int(width)]:
            resize: Resize = "crop" if height == width else "stretch"
            source.pretrained_config = PretrainedConfig(
                "0-1", "bilinear-antialias", resize, 1, (height, width)
            )
    return source


def _parse_literal(text: str | None) -> object:
    try:
        return ast.literal_eval(text or "None")
    except ValueError, TypeError, SyntaxError, MemoryError, RecursionError:
        return None


def _load_hub_source(name: str, weights: Path | None) -> ModelSource:
    model = HUB_MODELS[name]
    path = weights or download_hub_file(
        model.repository, model.revision, "model.safetensors", "weights"
    )
    digests = {"path": compute_file_digest(path)} if weights else {}
    pretrained = PretrainedConfig(
        "torch", model.interpolation, "crop", model.crop_pct, is_imagenet=True
    )
    content_digest = compute_digest(name, digests.get("path", model.revision))
    return ModelSource(
        "hub",
        name,
        model.title,
        content_digest,
        path,
        name,
        weights,
        pretrained,
        file_digests=digests,
    )


def _load_timm_source(name: str, weights: Path | None) -> ModelSource:
    config = get_timm_config(name)
    if weights and weights.suffix != ".safetensors":
        raise AtlasError("The 'weights' of a timm model must be a .safetensors file.")
    if not (weights or config.get("hf_hub_id")):
        raise AtlasError(f"timm's {name} is not on the hub. Create it in file.py:function.")
    path = weights or download_hub_file(config["hf_hub_id"], "main", "model.safetensors", "weights")
    pretrained = PretrainedConfig(
        config["convention"] or "0-1",
        "bicubic-antialias" if config["interpolation"] == "bicubic" else "bilinear-antialias",
        TIMM_CROP_MODES.get(config["crop_mode"]) if config["crop_pct"] <= 1 else None,
        min(config["crop_pct"], 1),
        tuple(config["input_size"][1:]),
        is_imagenet=True,
        is_classifier=config["num_classes"] == 1000 or config["num_classes"] > MAX_EMBEDDING_SIZE,
    )
    weights_digest = compute_file_digest(path)
    content_digest = compute_digest(config, weights_digest)
    digests = {"path": weights_digest} if weights else {}
    return ModelSource(
        "timm", name, name, content_digest, path, name, weights, pretrained, None, digests
    )


def _load_application_source(name: str, weights: Path | None) -> ModelSource:
    presets = (
        preset
        for pattern, preset in APPLICATION_PREPROCESSING.items()
        if re.fullmatch(pattern, name)
    )
    digests = {"weights": compute_file_digest(weights)} if weights else {}
    return ModelSource(
        "application",
        name.lower(),
        name,
        compute_digest(name, digests.get("weights")),
        target=name,
        weights=weights,
        # `size` applies only to MobileNetV3, whose input size is dynamic.
        pretrained_config=PretrainedConfig(next(presets, None), size=(224, 224), is_imagenet=True),
        file_digests=digests,
    )


def _load_file_source(path: Path, weights: Path | None) -> ModelSource:
    files = {"path": path, "weights": weights}
    digests = {key: _hash_model_path(file) for key, file in files.items() if file}
    record = _read_training_record(path)
    return ModelSource(
        "file",
        path.resolve().stem if path.is_dir() else path.stem,
        "the six-layer network" if path == BUNDLED_MODEL_PATH else path.name or path.resolve().name,
        compute_digest(digests) if weights else digests["path"],
        path,
        weights=weights,
        pretrained_config=PretrainedConfig(interpolation=TRAINING_INTERPOLATION)
        if record
        else None,
        training_record=record,
        file_digests=digests,
    )


def _hash_model_path(path: Path) -> str:
    if not path.is_dir():
        return compute_file_digest(path)
    files = [*path.glob("*.pb"), *path.glob("variables/*")]
    return compute_digest({file.name: compute_file_digest(file) for file in files})


def _read_training_record(path: Path) -> dict[str, Any] | None:
    try:
        with zipfile.ZipFile(path) as archive:
            return dict(json.loads(archive.read(TRAINING_RECORD_FILENAME)))
    except zipfile.BadZipFile, zlib.error, KeyError, ValueError, OSError:
        return None
