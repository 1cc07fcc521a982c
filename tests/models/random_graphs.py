"""Seeded random networks that cover every type of spatial operation."""

import keras
import numpy as np
from keras import layers, ops


class Pad(layers.Layer):
    """A custom padding layer, whose window must be measured from its gradient."""

    def __init__(self, padding):
        super().__init__()
        self.padding = padding

    def call(self, x):
        return ops.pad(x, [(0, 0), *self.padding, (0, 0)])


class RandomGraph:
    """With `linear`, weights are positive and there are no activations, so gradients never cancel.

    Gates then use `stop_gradient`, since the computed receptive field ignores them too.
    """

    def __init__(self, seed, linear, size_range, depth):
        keras.utils.set_random_seed(seed)
        self.rng, self.linear = np.random.default_rng(seed), linear
        self.pixels = x = keras.Input((*self.rng.integers(*size_range, 2).tolist(), 3))
        x = self.add_conv(x, 4)
        builders = [self.add_conv] * 3 + [self.add_pooling, self.add_padding, self.add_cropping]
        builders += [self.add_gate, self.add_residual, self.add_concat, self.add_strided_residual]
        for _ in range(depth):
            x = builders[self.rng.integers(len(builders))](x)
        x = self.add_conv(x)
        self.model = keras.Model(self.pixels, layers.GlobalAveragePooling2D()(x))
        if linear:
            for weight in self.model.weights:
                weight.assign(self.rng.uniform(0.2, 0.4, weight.shape))

    def sample_pair(self, low, high):
        return tuple(self.rng.integers(low, high + 1, 2).tolist())

    def sample_window(self, x, keep_size):
        is_large = min(x.shape[1:3]) > 14 and not keep_size
        strided = is_large and self.rng.random() < 0.4
        return {
            "strides": self.sample_pair(1, 3) if strided else (1, 1),
            "padding": "valid" if is_large and self.rng.random() < 0.4 else "same",
        }

    def add_conv(self, x, filters=4, keep_size=False):
        variant = self.rng.choice(["plain", "plain", "grouped", "depthwise", "separable"])
        options = self.sample_window(x, keep_size) | {"kernel_size": self.sample_pair(1, 4)}
        if options["strides"] == (1, 1) and self.rng.random() < 0.3:
            options["dilation_rate"] = self.sample_pair(1, 2)
        if variant in ("depthwise", "separable"):
            options["strides"] = options["strides"][0]  # TensorFlow requires equal strides
        if variant == "depthwise" and x.shape[-1] == filters:
            x = layers.DepthwiseConv2D(**options)(x)
        elif variant == "separable":
            x = layers.SeparableConv2D(filters, **options)(x)
        else:
            groups = 2 if variant == "grouped" and x.shape[-1] % 2 == 0 else 1
            x = layers.Conv2D(filters, groups=groups, **options)(x)
        return x if self.linear else layers.ReLU()(layers.BatchNormalization()(x))

    def add_pooling(self, x):
        is_average = self.linear or self.rng.random() < 0.5
        layer_class = layers.AveragePooling2D if is_average else layers.MaxPooling2D
        return layer_class(self.sample_pair(2, 3), **self.sample_window(x, False))(x)

    def add_padding(self, x):
        layer_class = Pad if self.rng.random() < 0.4 else layers.ZeroPadding2D
        return layer_class((self.sample_pair(0, 2), self.sample_pair(0, 2)))(x)

    def add_cropping(self, x):
        is_large = min(x.shape[1:3]) > 10
        return (
            layers.Cropping2D((self.sample_pair(0, 2), self.sample_pair(0, 2)))(x)
            if is_large
            else x
        )

    def add_gate(self, x):
        squeezed = layers.GlobalAveragePooling2D(keepdims=True)(x)
        gate = layers.Conv2D(x.shape[-1], 1, activation="sigmoid")(squeezed)
        if self.linear:
            gate = layers.Lambda(ops.stop_gradient)(gate)
        return layers.Multiply()([gate, x] if self.rng.random() < 0.5 else [x, gate])

    def add_residual(self, x):
        branch = self.add_conv(self.add_conv(x, keep_size=True), x.shape[-1], True)
        return x + branch if self.rng.random() < 0.5 else layers.Add()([branch, x])

    def add_strided_residual(self, x):
        stride = 2 if min(x.shape[1:3]) > 14 else 1
        branches = [layers.Conv2D(4, self.sample_pair(1, 4), stride, "same")(x) for _ in range(2)]
        return layers.Add()(branches)

    def add_concat(self, x):
        return layers.Concatenate()([self.add_conv(x, keep_size=True) for _ in range(2)])
