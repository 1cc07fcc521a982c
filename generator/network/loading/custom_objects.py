"""Custom objects for built-in names that Keras serialises but cannot deserialise."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import keras

from ...inputs.models.inspection import TF_ACTIVATIONS

APPLICATION_LAYERS = {
    "LayerScale": "convnext",
    "StochasticDepth": "convnext",
    "CustomScaleLayer": "inception_resnet_v2",
}
OPERATION_NAMES = (
    "Add Subtract Multiply TrueDivide Divide Negative Mean Max GetItem Stack Concatenate"
)


def get_custom_objects(library: Any, is_hdf5: bool) -> dict[str, Any]:
    def import_internal(module: str, name: str) -> Any:
        return getattr(importlib.import_module(f"{library.__name__}.src.{module}"), name)

    objects = (
        {name: keras.activations.get(name.removesuffix("_v2")) for name in TF_ACTIVATIONS}
        if library is keras
        else {}
    )
    for name, module in APPLICATION_LAYERS.items():
        objects[name] = import_internal(f"applications.{module}", name)
    if library is keras and is_hdf5:
        for name in OPERATION_NAMES.split():
            objects[name] = _LayerOrOperationDeserializer(import_internal("ops.numpy", name))
        objects["Ellipsis"] = _EllipsisDeserializer
    return objects


def rewrite_ellipsis_config(h5_path: Path) -> None:
    """Rewrite `__ellipsis__` in place: Keras 3 deserialises `x[..., 0]` twice, and fails."""
    with h5py.File(h5_path, "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace("__ellipsis__", "Ellipsis")


class _EllipsisDeserializer:
    @staticmethod
    def from_config(_: object) -> object:
        return ...


@dataclass(frozen=True)
class _LayerOrOperationDeserializer:
    """HDF5 names both `x + 1` and `layers.Add` "Add"; only a layer's config has `trainable`."""

    operation: Any

    def from_config(self, config: dict[str, Any]) -> Any:
        is_layer = "trainable" in config
        target_class = (
            getattr(keras.layers, self.operation.__name__) if is_layer else self.operation
        )
        return target_class.from_config(config)
