"""Exports one mosaic or heat map from a finished build.

A build directory is untrusted input, so the export data is only arrays and JSON.
"""

from pathlib import Path
from typing import TypedDict

import numpy as np
import safetensors.numpy
from PIL import Image
from pydantic import TypeAdapter, ValidationError

from ..analysis.filters.patches import crop_with_padding
from ..drawing import heatmaps, mosaics
from ..drawing.sheets import SheetsJson, SpriteLocation, SpriteSheets
from ..errors import AtlasError, find_name_index, format_names
from ..inputs.images.decoding import UnreadableImageError, open_image
from ..inputs.images.resizing import ResizeConfig, array_to_pil, to_uint8
from .output_directory import EXPORT_DATA_DIRECTORY
from .section import Section, make_slugs

DATA_FILE = f"{EXPORT_DATA_DIRECTORY}/export-1.safetensors"  # 1 is the format version


# The keys of these dictionaries are the stored format.
class LayerEntry(TypedDict):
    filter_count: int
    rank_count: int
    patch_size: list[int]
    sheets: SheetsJson
    crops_images: bool  # if true, the arrays rows/ and corners/ locate patches in thumbnails


class MapEntry(TypedDict):
    """The fields of a `HeatMaps` except `values`, which is stored as an array."""

    scales: list[float]
    extent: list[list[float]]
    input_box: list[list[float]]
    ramp: str


class PhotoEntry(TypedDict):
    name: str
    targets: dict[int, str]  # name by target index, in the order of the maps
    maps: dict[str, dict[str, MapEntry]]  # by layer, the main one first, and by method


class StudyEntry(TypedDict):
    name: str
    input_size: list[int]
    alpha: float
    default_method: str
    image_sheets: SheetsJson
    layers: dict[str, LayerEntry]
    photos: list[PhotoEntry]


INDEX_ADAPTER = TypeAdapter(dict[str, StudyEntry])  # by slug


def write_export_data(sections: list[Section], output_directory: Path) -> None:
    arrays: dict[str, np.ndarray] = {}
    index = {section.slug: _serialize_study(section, arrays) for section in sections}
    (output_directory / EXPORT_DATA_DIRECTORY).mkdir()
    tensors = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
    content = safetensors.numpy.save(tensors, {"index": INDEX_ADAPTER.dump_json(index).decode()})
    (output_directory / DATA_FILE).write_bytes(content)


def _serialize_study(section: Section, arrays: dict[str, np.ndarray]) -> StudyEntry:
    """Adds the study's arrays to `arrays`."""
    study, layers, photos = section.study, {}, []
    for layer in section.layers:
        top, tiling, key = layer.statistics.shown, layer.tiling, f"{section.slug}/{layer.name}"
        layers[layer.name] = LayerEntry(
            filter_count=len(top.image),
            rank_count=layer.statistics.top_k,
            patch_size=tiling.patch_size.tolist(),
            sheets=layer.sheets["top"].to_json(),
            crops_images=layer.crops_thumbnails,
        )
        if layer.crops_thumbnails:
            arrays[f"rows/{key}"] = section.thumbnail_indices[top.image]
            arrays[f"corners/{key}"] = tiling.field.get_patch_corner(top.cell, tiling.input_shape)
    for photo_index, photo in enumerate(study.photos):
        targets = {index: study.names[index] for index in photo.explanation.targets.tolist()}
        photos.append(entry := PhotoEntry(name=photo.name, targets=targets, maps={}))
        for depth, heatmap_layer in enumerate(study.heatmap_layers):
            for method in photo.explanation.layers[depth].maps:
                maps = heatmaps.build_photo_maps(study, photo, method, depth)
                layer_name = heatmap_layer.output_name
                arrays[f"maps/{section.slug}/{photo_index}/{layer_name}/{method}"] = maps.values
                entry["maps"].setdefault(layer_name, {})[method] = {
                    "scales": maps.scales,
                    "extent": maps.extent.tolist(),
                    "input_box": maps.input_box.tolist(),
                    "ramp": maps.colormap,
                }
    return {
        "name": study.name,
        "input_size": list(study.input_shape[:2]),
        "alpha": study.settings.alpha,
        "default_method": study.default_method,
        "image_sheets": section.thumbnail_sheets.to_json(),
        "layers": layers,
        "photos": photos,
    }


class BuildReader:
    """Reads one study's arrays and rendered images from a finished build."""

    def __init__(self, output_directory: Path, name: str | None = None) -> None:
        try:
            self._arrays = safetensors.safe_open(output_directory / DATA_FILE, "numpy")
            studies = INDEX_ADAPTER.validate_json((self._arrays.metadata() or {}).get("index", ""))
        except (OSError, safetensors.SafetensorError, ValidationError) as error:
            raise AtlasError(
                f"There is no build in '{output_directory}' in this version's format. "
                "Run 'convatlas build' or 'report'."
            ) from error
        if name is None and len(studies) > 1:
            raise AtlasError(
                f"The build has several studies ({format_names(studies)}). Pass --study."
            )
        names = [make_slugs([study["name"]])[0] for study in studies.values()]
        index = find_name_index(make_slugs([name])[0], names, "study") if name else 0
        self._slug = list(studies)[index]
        self._study, self._root = studies[self._slug], output_directory.resolve() / "site_src"

    def _read_image(self, name: str) -> np.ndarray:
        path = (self._root / self._slug / name).resolve()
        if not path.is_relative_to(self._root):
            raise AtlasError(f"The build's image path '{name}' is outside its own directory.")
        try:
            with path.open("rb") as file, open_image(file) as image:
                return np.asarray(image.convert("RGB"))
        except UnreadableImageError as error:
            raise AtlasError(f"The build's image '{name}' is {error}.") from error

    def _read_tile(self, sprite: SpriteLocation) -> np.ndarray:
        return sprite.crop(self._read_image(sprite.file))

    def render_mosaic(self, layer_name: str, index: int) -> Image.Image:
        study, names = self._study, list(self._study["layers"])
        layer = study["layers"][name := names[find_name_index(layer_name, names, "layer")]]
        if not 0 <= index < layer["filter_count"]:
            raise AtlasError(
                f"--filter must be from 0 to {layer['filter_count'] - 1} for layer '{name}', "
                f"got {index}."
            )
        side, key = mosaics.compute_grid_side(layer["rank_count"]), f"{self._slug}/{name}"
        rows = self._arrays.get_tensor(f"rows/{key}")[index] if layer["crops_images"] else [-1]
        if min(rows) < 0:
            strips = np.split(
                self._read_tile(SpriteSheets.from_json(layer["sheets"]).locate(index)), side
            )
            return mosaics.render_large_mosaic(
                [tile for strip in strips for tile in np.split(strip, side, 1)], side
            )
        resize_config, tiles = ResizeConfig((*study["input_size"], 3)), []
        sheets = SpriteSheets.from_json(study["image_sheets"])
        for row, corner in zip(rows, self._arrays.get_tensor(f"corners/{key}")[index], strict=True):
            # A thumbnail shared from another study may have a different size.
            pixels = to_uint8(resize_config.resize_image(self._read_tile(sheets.locate(row))))
            tiles.append(crop_with_padding(pixels, corner, np.array(layer["patch_size"])))
        return mosaics.render_large_mosaic(tiles, side)

    def _find_photo(self, name: str) -> tuple[int, PhotoEntry]:
        photo_index = find_name_index(
            name, [photo["name"] for photo in self._study["photos"]], "photo"
        )
        return photo_index, self._study["photos"][photo_index]

    def _read_maps(self, photo_index: int, layer: str, method: str) -> np.ndarray:
        return self._arrays.get_tensor(f"maps/{self._slug}/{photo_index}/{layer}/{method}")

    def read_raw_maps(self, name: str) -> dict[str, np.ndarray]:
        photo_index, photo = self._find_photo(name)
        return {"classes": np.array(list(photo["targets"]), int)} | {
            f"{layer}/{method}": self._read_maps(photo_index, layer, method)
            for layer, methods in photo["maps"].items()
            for method in methods
        }

    def render_heatmap(
        self,
        name: str,
        method: str | None = None,
        layer: str | None = None,
        target: str | None = None,
    ) -> Image.Image:
        photo_index, photo = self._find_photo(name)
        method = method or self._study["default_method"]
        layers = list(photo["maps"])
        layer = layers[find_name_index(layer, layers, "heat-map layer") if layer else 0]
        find_name_index(method, list(photo["maps"][layer]), "method")
        targets, entry = list(photo["targets"].values()), photo["maps"][layer][method]
        rank = find_name_index(target, targets, "class of this photo") if target else 0
        values = self._read_maps(photo_index, layer, method)
        maps = heatmaps.HeatMaps(
            values,
            entry["scales"],
            np.array(entry["extent"]),
            np.array(entry["input_box"]),
            entry["ramp"],
        )
        pixels = self._read_image(f"pictures/photo-{photo_index}.jpg")
        return array_to_pil(
            maps.render_overlay(pixels, self._study["alpha"], min(rank, len(values) - 1))
        )
