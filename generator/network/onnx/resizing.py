"""The converter for Resize and Upsample."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from ...structure.receptive_field import ReceptiveField
from .values import OnnxNode, OpSpec

# (output indices, scale, input length) -> input coordinates to sample
COORDINATE_MODES: dict[str, Callable[[np.ndarray, float, int], np.ndarray]] = {
    "asymmetric": lambda index, scale, _: index / scale,
    "align_corners": lambda index, _, length: np.linspace(0, length - 1, len(index)),
    "half_pixel": lambda index, scale, _: (index + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda index, scale, length: (
        (index + 0.5 - len(index) / 2) / scale + length / 2 - 0.5
    ),
    "pytorch_half_pixel": lambda index, scale, _: ((index + 0.5) / scale - 0.5) * (len(index) > 1),
    "tf_half_pixel_for_nn": lambda index, scale, _: (index + 0.5) / scale,
}
ROUNDING_MODES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5),
}
ASPECT_RATIO_POLICIES = {"stretch": None, "not_larger": np.min, "not_smaller": np.max}


def convert_resize(node: OnnxNode) -> OpSpec:
    x, is_nearest = node.x, node.get_choice("mode", ("nearest", "linear")) == "nearest"
    # The defaults are those of opsets 7 to 10, which lack these attributes.
    mode = node.get_choice("coordinate_transformation_mode", COORDINATE_MODES, "asymmetric")
    rounding = node.get_choice("nearest_mode", ROUNDING_MODES, "floor")
    if mode == "tf_half_pixel_for_nn" and (rounding != "floor" or not is_nearest):
        raise ValueError(f"{mode} requires mode='nearest' and nearest_mode='floor'")
    scales, lengths = _compute_output_geometry(node)

    def interpolate(tensor: tf.Tensor) -> tf.Tensor:
        for axis in np.flatnonzero(scales != 1).tolist():
            length, stored = x.shape[axis], x.get_stored_axis(axis)
            coordinates = COORDINATE_MODES[mode](np.arange(lengths[axis]), scales[axis], length)
            coordinates = coordinates.clip(0, length - 1).round(5)
            if is_nearest:
                indices = ROUNDING_MODES[rounding](coordinates).astype(int)
                tensor = tf.gather(tensor, indices, axis=stored)
            else:
                lower, upper = (
                    tf.gather(tensor, indices.astype(int), axis=stored)
                    for indices in (np.floor(coordinates), np.ceil(coordinates))
                )
                weights = (coordinates % 1).astype("f").reshape(-1, *[1] * (x.rank - stored - 1))
                tensor = lower + weights * (upper - lower)
        return tensor

    window = (
        ReceptiveField.create_centered(3 - is_nearest, 1 / scales[list(x.order[1:3])])
        if x.is_map
        else None
    )
    return OpSpec(interpolate, x.order, window=window, croppable=False)


def _compute_output_geometry(node: OnnxNode) -> tuple[np.ndarray, np.ndarray]:
    """Returns the scale and the output length of every axis."""
    shape, axes = np.array(node.x.shape), node.get("axes", default=list(node.x.onnx_order))
    scales, sizes = np.ones(len(shape)), node.get("sizes", 3)
    policy = node.get_choice("keep_aspect_ratio_policy", ASPECT_RATIO_POLICIES, "stretch")
    if sizes is None:
        scales[axes] = node.get("scales", 1 if node.opset < 11 else 2)
        return scales, (shape.astype("f") * scales.astype("f")).astype(int)
    select = ASPECT_RATIO_POLICIES[policy]
    scales[axes] = select(sizes / shape[axes]) if select else sizes / shape[axes]
    return scales, (shape * scales + 0.5).astype(int)
