"""The architecture of the six-layer network."""

import keras
from keras import layers

FILTER_COUNTS = (32, 32, 64, 64, 128, 128)
POOLING_DEPTHS = (2, 4)


def build_six_layer_network(
    input_shape: tuple[int, ...],
    class_count: int,
    *,
    dropout: tuple[float, float, float] | None = None,
    weight_decay: float = 0.0,
    dtype: str = "float32",
) -> keras.Model:
    """Inputs are pixels in [0, 255]. `dropout` is the rate after each pair of convolutions."""
    regularizer = keras.regularizers.L2(weight_decay) if weight_decay else None
    pixels = keras.Input(input_shape, name="pixels")
    x = layers.Rescaling(1 / 64, offset=-1.875, name="scaling", dtype=dtype)(pixels)
    for depth, filters in enumerate(FILTER_COUNTS, 1):
        x = layers.Conv2D(
            filters,
            3,
            padding="same",
            use_bias=False,
            kernel_regularizer=regularizer,
            name=f"conv{depth}",
            dtype=dtype,
        )(x)
        x = layers.BatchNormalization(momentum=0.9, name=f"norm{depth}", dtype=dtype)(x)
        x = layers.ReLU(name=f"relu{depth}", dtype=dtype)(x)
        if depth in POOLING_DEPTHS:
            x = layers.MaxPooling2D(2, name=f"pool{depth // 2}", dtype=dtype)(x)
        if dropout and depth % 2 == 0:
            x = layers.Dropout(dropout[depth // 2 - 1], name=f"dropout{depth // 2}")(x)
    x = layers.Flatten(name="flatten")(x)
    x = layers.Dense(class_count, name="dense")(x)
    return keras.Model(pixels, layers.Softmax(name="softmax")(x), name="six_layer_network")
