"""VGG16 and the ResNets as Keras models, with timm's weights."""

from pathlib import Path
from typing import Any

import keras
from keras import layers
from safetensors import SafetensorError, safe_open

from ...errors import AtlasError, format_root_cause

VGG16_BLOCKS = (2, 2, 3, 3, 3)
RESNET_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


def build_hub_model(name: str, path: Path) -> keras.Model:
    pixels = keras.Input((224, 224, 3), name="pixels")
    try:
        with safe_open(path, "np") as file:
            builder = _ModelBuilder(file)
            logits = (
                builder.build_vgg16(pixels)
                if name == "vgg16"
                else builder.build_resnet(pixels, name)
            )
    except (SafetensorError, ValueError) as error:
        raise AtlasError(
            f"{path.name} is not timm's {name} checkpoint: {format_root_cause(error)}"
        ) from error
    return keras.Model(pixels, logits, name=name)


class _ModelBuilder:
    def __init__(self, file: Any) -> None:
        self._get_tensor = file.get_tensor
        self._keys = set(file.keys())

    def build_vgg16(self, x: Any) -> Any:
        index = 0  # PyTorch's `features` indices also count ReLU and pooling layers
        for block, depth in enumerate(VGG16_BLOCKS, 1):
            for position in range(1, depth + 1):
                x = self._add_conv(
                    x, f"features.{index}", f"block{block}_conv{position}", 1, "relu"
                )
                index += 2
            index += 1
            x = layers.MaxPooling2D(2, name=f"block{block}_pool")(x)
        x = layers.Flatten(name="flatten")(x)
        x = self._add_dense(x, "pre_logits.fc1", "fc1", "relu")
        x = self._add_dense(x, "pre_logits.fc2", "fc2", "relu")
        return self._add_dense(x, "head.fc", "predictions")

    def build_resnet(self, x: Any, name: str) -> Any:
        x = layers.ReLU(name="relu1")(self._add_conv_bn(x, "conv1", "bn1", 2))
        x = layers.ZeroPadding2D(1, name="pool_pad")(x)
        x = layers.MaxPooling2D(3, 2, name="pool")(x)
        for stage, depth in enumerate(RESNET_BLOCKS[name], 1):
            for block in range(depth):
                x = self._add_residual_block(
                    x, f"layer{stage}.{block}", 2 if stage > 1 and not block else 1
                )
        return self._add_dense(layers.GlobalAveragePooling2D(name="average")(x), "fc", "fc")

    def _add_residual_block(self, shortcut: Any, key: str, stride: int) -> Any:
        strides = (1, stride, 1) if f"{key}.conv3.weight" in self._keys else (stride, 1)
        x = shortcut
        for position, conv_stride in enumerate(strides, 1):
            x = self._add_conv_bn(x, f"{key}.conv{position}", f"{key}.bn{position}", conv_stride)
            if position < len(strides):
                x = layers.ReLU(name=f"{key}.relu{position}")(x)
        if f"{key}.downsample.0.weight" in self._keys:
            shortcut = self._add_conv_bn(
                shortcut, f"{key}.downsample.0", f"{key}.downsample.1", stride
            )
        return layers.ReLU(name=f"{key}.out")(layers.Add(name=key)([shortcut, x]))

    def _add_conv_bn(self, x: Any, conv_key: str, bn_key: str, stride: int) -> Any:
        layer = layers.BatchNormalization(epsilon=1e-5, name=bn_key)
        x = layer(self._add_conv(x, conv_key, conv_key, stride))
        suffixes = ("weight", "bias", "running_mean", "running_var")
        layer.set_weights([self._get_tensor(f"{bn_key}.{suffix}") for suffix in suffixes])
        return x

    def _add_conv(
        self, x: Any, key: str, name: str, stride: int = 1, activation: str | None = None
    ) -> Any:
        kernel = self._get_tensor(f"{key}.weight").transpose(2, 3, 1, 0)
        kernel_size = kernel.shape[0]
        if stride > 1 and kernel_size > 1:
            # PyTorch pads a strided convolution symmetrically; padding="same" would not.
            x = layers.ZeroPadding2D(kernel_size // 2, name=f"{name}_pad")(x)
        padding = "valid" if stride > 1 else "same"
        return self._add_layer(
            layers.Conv2D,
            x,
            key,
            kernel,
            name=name,
            activation=activation,
            filters=kernel.shape[-1],
            kernel_size=kernel_size,
            strides=stride,
            padding=padding,
        )

    def _add_dense(self, x: Any, key: str, name: str, activation: str | None = None) -> Any:
        weight = self._get_tensor(f"{key}.weight")
        # timm stores VGG's dense layers as convolutions over the whole feature map.
        kernel = keras.ops.transpose(weight, (2, 3, 1, 0) if weight.ndim == 4 else (1, 0))
        kernel = keras.ops.reshape(kernel, (-1, len(weight)))
        return self._add_layer(
            layers.Dense, x, key, kernel, units=len(weight), name=name, activation=activation
        )

    def _add_layer(self, layer_class: Any, x: Any, key: str, kernel: Any, **config: Any) -> Any:
        bias = [self._get_tensor(f"{key}.bias")] if f"{key}.bias" in self._keys else []
        layer = layer_class(use_bias=bool(bias), kernel_initializer="zeros", **config)
        x = layer(x)
        layer.set_weights([kernel, *bias])
        return x
