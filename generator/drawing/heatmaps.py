"""Colour-maps a heat map and overlays it on its photo."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..analysis.heatmaps.methods import METHODS
from ..analysis.heatmaps.resampling import resize_map
from ..inputs.images.image_set import ImageSet
from ..inputs.images.resizing import array_to_pil, to_uint8
from ..study.results import Photo, Study
from .mosaics import upscale_nearest

# RGBA stops. Lightness increases monotonically in both, for colour-blind readers.
# "pink" is the original article's; "fire" is transparent at zero attribution.
COLORMAPS = {
    "pink": [[0, 0, 0, 255], [255, 0, 128, 255]],
    "fire": [
        [80, 18, 110, 0],
        [150, 30, 120, 90],
        [225, 70, 70, 150],
        [250, 150, 15, 170],
        [252, 250, 130, 175],
    ],
}
CONTOUR_COLOR = (255, 255, 255, 255)  # drawn at half of a map's scale
OUTSIDE_INPUT_COLOR = (0, 0, 0, 255)
PIXEL_QUANTILE = 0.995
MAX_PHOTO_SIDE, MIN_PHOTO_SIDE = 640, 256


@dataclass
class HeatMaps:
    """Heat maps [target, row, column] and their placement on a photo."""

    values: np.ndarray
    scales: list[float]  # per target, the value at the top of the colour map
    extent: np.ndarray
    input_box: np.ndarray
    colormap: str = "fire"

    @property
    def normalized(self) -> np.ndarray:
        return np.stack(list(map(normalize_map, self.values, self.scales, strict=True)))

    def render_rgba(self, rank: int, size: tuple[int, ...]) -> np.ndarray:
        """Map `rank` as RGBA, resized to `size`. Must match site_src/heatmap.js."""
        center, half_size = self.input_box[0] + self.input_box[1] / 2, self.input_box[1] / 2
        rows, columns = (
            np.abs((np.arange(side) + 0.5) / side - center[axis]) <= half_size[axis]
            for axis, side in enumerate(size[:2])
        )
        normalized = resize_map(self.normalized[rank], self.extent, size)
        rgba, is_above = apply_colormap(normalized, self.colormap), normalized >= 0.5
        if self.colormap == "fire":
            interior = is_above[1:, 1:]
            is_contour = (interior != is_above[:-1, 1:]) | (interior != is_above[1:, :-1])
            rgba[1:, 1:][is_contour] = CONTOUR_COLOR
        rgba[~(rows[:, None] & columns)] = OUTSIDE_INPUT_COLOR
        return rgba

    def render_overlay(self, photo: np.ndarray, alpha: float, rank: int = 0) -> np.ndarray:
        rgba = self.render_rgba(rank, photo.shape)
        opacity = rgba[..., 3:] * np.float32(alpha / 255)
        return to_uint8((1 - opacity) * photo + opacity * rgba[..., :3])


def build_photo_maps(study: Study, photo: Photo, method: str, layer: int = 0) -> HeatMaps:
    """Classes share one scale; regression outputs do not, since their units may differ."""
    maps = photo.explanation.layers[layer].maps[method]
    scales = compute_scales(maps, method)
    scales = [max(scales)] * len(maps) if study.task.has_classes else scales
    extent = (
        photo.input_box if METHODS[method].is_pixel_level else study.get_map_extent(photo, layer)
    )
    return HeatMaps(maps, scales, extent, photo.input_box, get_colormap_name(method))


def compute_scales(maps: np.ndarray, method: str) -> list[float]:
    """Each map's maximum, or for pixel-level methods its `PIXEL_QUANTILE`, to ignore outliers."""
    maxima = np.maximum(maps.max((1, 2)), 0)
    robust = (
        np.quantile(maps, PIXEL_QUANTILE, axis=(1, 2)) if METHODS[method].is_pixel_level else maxima
    )
    return np.where(robust > 0, robust, maxima).tolist()


def load_display_image(images: ImageSet, index: int) -> np.ndarray:
    """Decodes image `index` as RGB at display size."""
    image = array_to_pil(images.decode(index, min_side=MAX_PHOTO_SIDE).pixels).convert("RGB")
    image.thumbnail((MAX_PHOTO_SIDE, MAX_PHOTO_SIDE), Image.Resampling.BICUBIC)
    return upscale_nearest(np.asarray(image), MIN_PHOTO_SIDE)


def build_filter_map(study: Study, photo: Photo, values: np.ndarray, layer: int) -> HeatMaps:
    return HeatMaps(
        values[None], [float(values.max())], study.get_map_extent(photo, layer), photo.input_box
    )


def get_colormap_name(method: str) -> str:
    return "fire" if METHODS[method].is_class_specific else "pink"


def normalize_map(values: np.ndarray, scale: float) -> np.ndarray:
    return np.clip(values / scale, 0, 1) if scale > 0 else np.zeros_like(values)


def apply_colormap(normalized: np.ndarray, colormap: str) -> np.ndarray:
    stops = np.array(COLORMAPS[colormap])
    positions = np.linspace(0, 255, len(stops))
    table = np.column_stack([np.interp(np.arange(256), positions, channel) for channel in stops.T])
    return to_uint8(table).take(to_uint8(255 * normalized), axis=0)
