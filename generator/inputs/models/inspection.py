"""Inspects a saved Keras model without loading it: format, version and embedded code."""

import builtins
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import h5py

from ...errors import AtlasError, format_option
from ...text import read_text
from ..images.loading import check_unpacked_size

OPAQUE_GRAPH_ADVICE = (
    "An exported or TF-Hub graph does not expose its layers. Save the original Keras model with "
    "model.save('model.keras') and pass that file; replace a TF-Hub backbone with one from "
    "keras.applications."
)
CODE_LAYERS = {"Lambda", "__lambda__", "TorchModuleWrapper"}
KERAS_MODULE_PATTERN = re.compile(
    r"(tf_)?keras(\.src)?($|\.(layers|models|engine|activations|initializers|regularizers|"
    r"constraints|ops|applications|mixed_precision|dtype_policies|legacy\.layers|backend)\b)"
)
SAFE_TF_OP_PATTERN = re.compile(
    r"(compat\.v1\.)?((math|nn|linalg|image|__operators__)\.\w+|concat|reshape|cast|(un)?stack|"
    r"split|squeeze|expand_dims|transpose|pad|identity|clip_by_value|shape|convert_to_tensor|"
    r"reverse|(strided_)?slice|tile|repeat|roll|gather|where|(zeros|ones)(_like)?|broadcast_to|"
    r"stop_gradient|einsum|tensordot|norm)"
)
TF_ACTIVATIONS = (
    "relu",
    "relu6",
    "leaky_relu",
    "elu",
    "selu",
    "gelu",
    "swish",
    "tanh",
    "sigmoid",
    "softplus",
    "softmax_v2",
)


@dataclass(frozen=True)
class ModelFileInfo:
    format: Literal["keras", "h5", "json", "saved-model"]
    is_keras2: bool
    loss: Any = None  # the compiled loss, as serialised by Keras


def inspect_model_file(path: Path, trust_code: bool, has_weights: bool = False) -> ModelFileInfo:
    if path.is_dir():
        return _inspect_saved_model(path, trust_code)
    try:
        file_format, config, version, compile_config = _read_configs(path)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise AtlasError(
            f"{path.name} is not a valid Keras model (.keras, .h5 or .hdf5). It may be truncated, "
            "a Git LFS pointer, or an ONNX file whose name lacks .onnx."
        ) from error
    if config is None:
        raise AtlasError(
            f"{path.name} contains weights only, with no architecture. Pass it as "
            f"{format_option('weights')}, and as MODEL either its model.json or a file.py:function "
            "that builds the model."
        )
    if file_format == "json" and not has_weights:
        raise AtlasError(
            f"{path.name} contains an architecture only. Add its weights with "
            f"{format_option('weights')}."
        )
    if not trust_code and (code := next(_find_embedded_code(config), None)):
        raise AtlasError(
            f"{path.name} contains {code}, which can run code on loading. If you trust the "
            f"file, pass {format_option('trust_code', True)}; or load the model yourself and pass "
            "file.py:function."
        )
    version = version.decode() if isinstance(version, bytes) else str(version)
    is_keras2 = version.partition(".")[0] != "3"
    return ModelFileInfo(file_format, is_keras2, (compile_config or {}).get("loss"))


def _read_configs(path: Path) -> tuple[Any, Any, Any, Any]:
    """Return the file format, model config, Keras version and compile config."""
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            config, compile_config = (
                json.loads(file.attrs.get(key, "null"))
                for key in ("model_config", "training_config")
            )
            return "h5", config, file.attrs.get("keras_version", "2"), compile_config
    if path.suffix.lower() == ".json":
        config = json.loads(read_text(path))
        if not isinstance(config, dict) or "class_name" not in config:
            raise ValueError
        return "json", config, config.get("keras_version", "3"), config.get("compile_config")
    with zipfile.ZipFile(path) as archive:
        check_unpacked_size(archive, path.name)
        config = json.loads(archive.read("config.json"))
        version = json.loads(archive.read("metadata.json"))["keras_version"]
        return "keras", config, version, config.get("compile_config")


def _inspect_saved_model(path: Path, trust_code: bool) -> ModelFileInfo:
    metadata = path / "keras_metadata.pb"
    if not metadata.is_file():
        raise AtlasError(
            f"'{path.name}' is a SavedModel without Keras metadata. {OPAQUE_GRAPH_ADVICE}"
        )
    if not trust_code:
        raise AtlasError(
            f"'{path.name}' is a SavedModel, which can run code on loading. "
            f"If you trust it, pass {format_option('trust_code', True)}."
        )
    # The metadata is JSON inside a protocol buffer.
    text, key = metadata.read_bytes().decode(errors="replace"), '"training_config": '
    compile_config = json.JSONDecoder().raw_decode(text.partition(key)[2])[0] if key in text else {}
    return ModelFileInfo("saved-model", True, (compile_config or {}).get("loss"))


def _find_embedded_code(item: Any) -> Iterator[str]:
    if isinstance(item, dict):
        class_name, module = item.get("class_name"), item.get("module")
        config = item.get("config", {})
        if class_name in ("TFSMLayer", "KerasLayer"):
            raise AtlasError(f"The model's {class_name} cannot be opened. {OPAQUE_GRAPH_ADVICE}")
        if isinstance(class_name, str) and class_name in CODE_LAYERS:
            yield f"a {class_name.strip('_').capitalize()} layer"
        elif class_name in ("TFOpLambda", "SlicingOpLambda"):
            if not SAFE_TF_OP_PATTERN.fullmatch(str(config.get("function"))):
                yield f"a call of tf.{config.get('function')}"
        elif class_name == "TensorFlowOpLayer":
            operation = str(config.get("node_def", {}).get("op"))
            if re.search("File|Func|Save|Restore|Print|Call|Reader|Writer|Dataset", operation):
                yield f"the operation {operation}"
        elif module == "builtins":
            if hasattr(builtins, str(config)):
                yield f"a call of {config}"
        elif class_name == "function" and str(module).startswith("tensorflow.python.ops."):
            if config not in TF_ACTIVATIONS:
                yield f"a call of {module}.{config}"
        elif module and not KERAS_MODULE_PATTERN.match(str(module)):
            yield f"{class_name} from the module {module}"
        # compile_config is never deserialised.
        item = [value for key, value in item.items() if key != "compile_config"]
    if isinstance(item, list):
        for value in item:
            yield from _find_embedded_code(value)
