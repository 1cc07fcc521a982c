"""Loads a `ModelSource` as a Keras model, a PyTorch module or an ONNX graph."""

import json
import math
import warnings
from pathlib import Path
from typing import Any

import keras

from ...errors import (
    AtlasError,
    InputChangedError,
    format_option,
    format_root_cause,
    suggest_closest,
)
from ...inputs.models.hub import DownloadError
from ...inputs.models.inspection import OPAQUE_GRAPH_ADVICE, ModelFileInfo, inspect_model_file
from ...inputs.models.onnx_files import inspect_onnx, read_onnx
from ...inputs.models.sources import ModelSource
from ...inputs.models.timm_models import load_timm_model
from ...inputs.user_code import load_function, user_code_context
from ...text import read_text
from ..layer_copies import is_keras_model
from .custom_objects import get_custom_objects, rewrite_ellipsis_config
from .hub_models import build_hub_model

IMAGENET_STD = (0.229, 0.224, 0.225)


def load_model(model_source: ModelSource, trust_code: bool) -> tuple[Any, Any]:
    """Return the model and the loss stored in its file, if any."""
    with warnings.catch_warnings(action="ignore"), model_source.snapshot() as source:
        if source.kind in ("application", "hub"):
            check_keras_backend()
        if source.kind == "object":
            return _check_model_type(source.target, "MODEL"), None
        if source.kind == "application":
            return _load_application(source.target, source.weights), None
        assert source.path
        if source.kind == "hub":
            return build_hub_model(source.target, source.path), None
        if source.kind == "timm":
            return load_timm_model(source.target, source.path), None
        if source.kind == "onnx":
            model = read_onnx(source.path)
            if inspect_onnx(source.path)[0] != source.content_digest:
                raise InputChangedError(source.path)
            return model, None
        loss = None
        if source.kind == "code":
            model = _load_from_code(source.path, source.target)
        else:
            model_file = inspect_model_file(source.path, trust_code, bool(source.weights))
            model, loss = _load_from_file(source.path, model_file, trust_code), model_file.loss
        return _load_weights(model, source.weights) if source.weights else model, loss


def check_keras_backend() -> None:
    """Require the TensorFlow backend, which Keras 3 selects once per process, on import."""
    if (backend := keras.backend.backend()) != "tensorflow":
        raise AtlasError(
            f"Keras was imported with the {backend} backend, but convatlas requires tensorflow. "
            "Save the model with model.save('model.keras') and pass that file to the convatlas "
            "command, or set KERAS_BACKEND=tensorflow before importing Keras."
        )


def load_cifar10() -> Any:
    try:
        return keras.datasets.cifar10.load_data()
    except Exception as error:  # Keras raises a bare Exception for a failed download
        raise DownloadError("CIFAR-10", "images", error) from error


def _load_application(name: str, weights: Path | None) -> keras.Model:
    available = [entry for entry in dir(keras.applications) if entry[0].isupper()]
    if name not in available:
        raise AtlasError(
            f"keras.applications has no model '{name}'.{suggest_closest(name, available)}"
        )
    build = getattr(keras.applications, name)
    try:
        if not weights:
            return build(weights="imagenet")
        model = build(weights=str(weights))
        return _add_imagenet_rescaling(model) if name.startswith("EfficientNetB") else model
    except Exception as error:  # Keras raises a bare Exception for a failed download
        if weights:
            raise _make_weights_error(weights, error) from error
        raise DownloadError(f"The weights of {name}", "weights", error) from error


def _add_imagenet_rescaling(model: keras.Model) -> keras.Model:
    """Insert the Rescaling that Keras adds to EfficientNetB0-B7 only if weights="imagenet"."""
    rescaling = keras.layers.Rescaling([1 / math.sqrt(std) for std in IMAGENET_STD])

    def call_layer(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        output = layer(*args, **kwargs)
        return rescaling(output) if isinstance(layer, keras.layers.Normalization) else output

    return keras.models.clone_model(
        model, clone_function=lambda layer: layer, call_function=call_layer
    )


def _make_weights_error(weights: Path, error: Exception) -> AtlasError:
    return AtlasError(
        f"Weights file {weights.name} does not fit the model: {format_root_cause(error)}"
    )


def _load_weights(model: Any, weights: Path) -> Any:
    if not is_keras_model(model):
        raise AtlasError(
            f"{format_option('weights')} is for Keras models only. For a PyTorch module, call "
            "load_state_dict in the function that builds it."
        )
    try:
        model.load_weights(str(weights))
    except (ValueError, OSError, KeyError) as error:
        raise _make_weights_error(weights, error) from error
    return model


def _load_from_code(path: Path, name: str) -> Any:
    function = load_function(path, name)
    with user_code_context(path):
        model = function()
    return _check_model_type(model, f"The return value of {name}()")


def _check_model_type(model: Any, description: str) -> Any:
    if not (is_keras_model(model) or hasattr(model, "named_modules")):
        raise AtlasError(
            f"{description} must be a Keras model or a torch.nn.Module, not {type(model).__name__}."
        )
    if isinstance(model, keras.Model):
        check_keras_backend()
    return model


def _load_from_file(path: Path, model_file: ModelFileInfo, trust_code: bool) -> Any:
    """Load a saved Keras model. `path` must be a temporary copy: it is renamed and edited."""
    library = keras
    if model_file.is_keras2:
        import tf_keras as library  # type: ignore[no-redef]
    else:
        check_keras_backend()
    objects, name = get_custom_objects(library, model_file.format == "h5"), path.name
    try:
        if model_file.format == "json" and model_file.is_keras2:
            model = library.models.model_from_json(read_text(path), objects)
        elif model_file.format == "json":
            config = json.loads(read_text(path)) | {"compile_config": None}
            model = keras.saving.deserialize_keras_object(config, objects, safe_mode=not trust_code)
        else:
            # Keras selects the format by file extension, which often mismatches the content.
            path = path if path.is_dir() else path.rename(path.with_suffix(f".{model_file.format}"))
            if model_file.format == "h5" and not model_file.is_keras2:
                rewrite_ellipsis_config(path)
            with library.utils.custom_object_scope(objects):
                model = library.models.load_model(
                    str(path), compile=False, safe_mode=not trust_code
                )
    except Exception as error:  # a layer's constructor may raise anything
        cause = format_root_cause(error)
        fallback = (
            "If it has custom layers, load it in a Python function and pass file.py:function."
        )
        hint = OPAQUE_GRAPH_ADVICE if "KerasLayer" in cause else fallback
        raise AtlasError(f"Keras cannot load {name}: {cause.rstrip('.')}. {hint}") from error
    if not model.built:
        raise AtlasError(f"{name} was saved before it was built, so it has no weights.")
    return model
