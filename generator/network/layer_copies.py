"""Modified shallow copies of layers. The user's layers are never mutated."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import numpy as np
import tensorflow as tf


@dataclass(frozen=True)
class FunctionLayer:
    """The layer type of a converted ONNX model. Calls `function(*inputs, *weights)`."""

    function: Callable[..., tf.Tensor]
    weights: tuple[tf.Tensor, ...]
    compute_dtype = "float32"

    def __call__(self, *inputs: tf.Tensor) -> tf.Tensor:
        return self.function(*inputs, *self.weights)

    def get_weights(self) -> list[np.ndarray]:
        return [weight.numpy() for weight in self.weights]


def get_class_names(operation: Any) -> set[str]:
    """Returns the names of its class and base classes, which Keras 2 and Keras 3 share."""
    return {cls.__name__ for cls in type(operation).__mro__}


def is_keras_model(model: Any) -> bool:
    """Also checks for Layer, because many PyTorch modules are named Model too."""
    return {"Model", "Layer"} <= get_class_names(model)


def _copy_layer(layer: Any, overrides: dict[str, Any]) -> Any:
    """Copies `layer` shallowly, because a custom layer often cannot be rebuilt from its config."""
    clone = object.__new__(type(layer))
    for key, value in (vars(layer) | overrides).items():
        # Saving a Keras 2 model leaves each layer's `call` bound to it, as an attribute.
        is_bound = getattr(value, "__self__", None) is layer and hasattr(value, "__func__")
        vars(clone)[key] = MethodType(value.__func__, clone) if is_bound else value
    return clone


def sanitize_layer_name(operation: Any) -> Any:
    """Returns a renamed copy if the name, such as "my conv", is an invalid TensorFlow scope."""
    is_valid = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_./-]*", operation.name)
    return operation if is_valid else _copy_layer(operation, {"name": "renamed"})


def copy_without_activation(layer: Any) -> Any:
    return _copy_layer(layer, {"activation": lambda x: x})


def copy_with_random_weights(layer: Any, rng: np.random.Generator) -> Any:
    """Replaces each kernel, in sublayers too, with Gaussian noise of equal standard deviation."""
    noise = {
        id(weight): tf.cast(
            rng.standard_normal(weight.shape, np.float32) * np.std(weight.numpy()),
            layer.compute_dtype,
        )
        for weight in layer.weights
        if len(weight.shape) > 1
    }

    def randomize(value: Any) -> Any:
        if "Layer" in get_class_names(value):
            # Skip the private attributes in which Keras tracks its internal state.
            attributes = {k: v for k, v in vars(value).items() if k[0] != "_" or k == "_kernel"}
            return _copy_layer(value, {k: randomize(v) for k, v in attributes.items()})
        if isinstance(value, FunctionLayer):
            return replace(value, weights=tuple(map(randomize, value.weights)))
        if isinstance(value, list) and value and "Layer" in get_class_names(value[0]):
            return [randomize(sublayer) for sublayer in value]
        return noise.get(id(value), value)

    return randomize(layer)
