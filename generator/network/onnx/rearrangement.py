"""Reshapes, transposes, tiles and slices that are only convertible as a sequence.

ShuffleNet's channel shuffle passes through the batch axis, and Keras' UpSampling2D through a
fifth axis. Such nodes are applied to an array of indices, and the result becomes a single gather.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from ...structure.receptive_field import ReceptiveField
from .values import LayoutError, OpSpec, Value

REARRANGING_OPERATORS = {
    *("Expand", "Flatten", "Gather", "GatherND", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
FEATURE_MAP_ORDERS = ((0, 2, 3, 1), (0, 1, 2, 3))  # of an NCHW and of an NHWC tensor


@dataclass(frozen=True, eq=False)
class Rearrangement:
    """`indices` has the ONNX tensor's shape, and indexes the flattened, stored `source`."""

    source: Value
    indices: np.ndarray

    @classmethod
    def from_value(cls, source: Value) -> Rearrangement:
        indices = np.arange(math.prod(source.shape)).reshape(source.stored_shape)
        return cls(source, indices.transpose(np.argsort(source.order)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.indices.shape

    def build_gather(self, batch_size: int) -> OpSpec:
        """Raises LayoutError unless axis 0 is the batch, with the same indices for every image."""
        source, indices = self.source, self.indices
        image_size = math.prod(source.shape) // batch_size
        if indices.shape[:1] != (batch_size,) or not np.array_equal(
            indices, np.add.outer(image_size * np.arange(batch_size), indices[0] % image_size)
        ):
            raise LayoutError
        if source.is_map and source.rank == indices.ndim == 4:
            for order in FEATURE_MAP_ORDERS:
                if spec := _build_separable_gather(source, indices.transpose(order)[0]):
                    return replace(spec, output_order=order)
        return OpSpec(
            lambda x: tf.gather(tf.reshape(x, (-1, image_size)), indices[0], axis=1),
            source.order,
            kind="Reshape",
            output_order=tuple(range(indices.ndim)),
            is_map=False,
        )


def _build_separable_gather(source: Value, indices: np.ndarray) -> OpSpec | None:
    """None unless `indices` ([row, column, channel]) selects along each axis independently."""
    shape = source.stored_shape[1:]
    axis_indices = (indices[:, 0, 0], indices[0, :, 0], indices[0, 0, :])
    selections = [np.unravel_index(flat, shape)[axis] for axis, flat in enumerate(axis_indices)]
    if not np.array_equal(np.ravel_multi_index(np.ix_(*selections), shape), indices):
        return None
    is_changed = [
        not np.array_equal(selection, np.arange(length))
        for selection, length in zip(selections, shape, strict=True)
    ]

    def gather(x: tf.Tensor) -> tf.Tensor:
        for axis in np.flatnonzero(is_changed).tolist():
            x = tf.gather(x, selections[axis], axis=axis + 1)
        return x

    repeats = np.floor_divide(indices.shape[:2], shape[:2])
    is_repetition = all(
        np.array_equal(selections[axis], np.arange(shape[axis]).repeat(repeats[axis]))
        for axis in (0, 1)
    )
    return OpSpec(
        gather,
        source.order,
        window=ReceptiveField.create_centered(repeats.clip(1, 2), 1 / repeats)
        if is_repetition
        else None,
        kind="Expand" if shape[:2] == (1, 1) else "Regroup",
        croppable=not any(is_changed[:2]),
        is_map=True,
    )
