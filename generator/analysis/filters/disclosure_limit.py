"""Selects patches so that a site publishes at most `MAX_FRACTION` of any image."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain

import numpy as np

from ...inputs.images.resizing import ResizeConfig
from ...structure.layers import Layer
from ...structure.receptive_field import ReceptiveField
from .patches import Patches

MAX_FRACTION = 0.25
CANDIDATES_PER_RANK = 4
EPSILON = 1e-12


def limit_receptive_field(field: ReceptiveField, input_shape: tuple[int, ...]) -> ReceptiveField:
    """Limit `field` to half of each input side, so that one patch stays within `MAX_FRACTION`."""
    return field.crop_center(np.maximum(np.array(input_shape[:2]) // 2, 1))


@dataclass
class PatchSource:
    """One study's candidate patches. `image_ids` and `sizes` are indexed by image."""

    candidates: dict[Layer, Patches]
    rank_count: int
    resize_config: ResizeConfig
    image_ids: np.ndarray  # equal for equal content, across studies
    sizes: np.ndarray  # height and width


class DisclosureLedger:
    """The published area of each group of near-duplicates, in fractions of an image.

    Overlapping boxes of one image count once. Those of two images in a group add up, since the
    images need not be aligned.
    """

    def __init__(self, groups: np.ndarray) -> None:
        """`groups[image_id]` is the image's near-duplicate group."""
        self._groups, self._areas = groups, np.zeros(len(groups))
        self._boxes: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((0, 2, 2)))

    def try_add(self, image_id: int, box: np.ndarray, max_area: float) -> bool:
        """Add `box`, [[top, left], [bottom, right]], unless its group would exceed `max_area`."""
        overlaps, group = self._boxes[image_id].clip(*box), self._groups[image_id]
        overlaps = overlaps[(overlaps[:, 0] < overlaps[:, 1]).all(1)]
        new_area = (box[1] - box[0]).prod() - _compute_union_area(overlaps)
        if new_area < EPSILON:
            return True
        if self._areas[group] + new_area > max_area + EPSILON:
            return False
        self._boxes[image_id] = np.append(self._boxes[image_id], [box], 0)
        self._areas[group] += new_area
        return True


def _compute_union_area(boxes: np.ndarray) -> float:
    """Exact, by coordinate compression: each cell between the edges is covered or not."""
    if not len(boxes):
        return 0
    rows, columns = (np.sort(boxes[..., axis], None) for axis in (0, 1))
    in_rows, in_columns = (
        (boxes[:, :1, axis] <= edges[:-1]) & (edges[1:] <= boxes[:, 1:, axis])
        for axis, edges in enumerate((rows, columns))
    )
    return float(np.diff(rows) @ (in_rows.T @ in_columns) @ np.diff(columns))


def select_patches(sources: list[PatchSource], ledger: DisclosureLedger) -> list[list[Patches]]:
    """Return [source][layer]. Filters take their best patch within the limit, round-robin."""
    queues = [list(_create_queues(source, ledger)) for source in sources]
    ranks = [
        [np.full((len(layer), source.rank_count), -1) for layer in layers]
        for source, layers in zip(sources, queues, strict=True)
    ]
    for rank in range(max(source.rank_count for source in sources)):
        for layer, selected in zip(chain(*queues), chain(*ranks), strict=True):
            if rank < selected.shape[1]:
                selected[:, rank] = [next(queue, -1) for queue in layer]
    return [
        list(map(Patches.take, source.candidates.values(), selected, strict=True))
        for source, selected in zip(sources, ranks, strict=True)
    ]


def _create_queues(source: PatchSource, ledger: DisclosureLedger) -> Iterator[list[Iterator[int]]]:
    """Per layer and filter, an iterator that discloses the next patch and yields its rank."""
    input_size = source.resize_config.shape[:2]
    input_boxes = cache(lambda index: source.resize_config.compute_input_box(source.sizes[index]))

    @cache  # many filters peak at the same position, and the ledger's result never changes
    def try_disclose(index: int, top: int, left: int, height: int, width: int) -> bool:
        origin, extent = input_boxes(index)
        box = np.divide([(top, left), (top + height, left + width)], input_size).clip(0, 1)
        # The limit is relative to the model's input crop, not to the whole image.
        max_area = MAX_FRACTION * min(extent[0], 1) * min(extent[1], 1)
        return ledger.try_add(source.image_ids[index], (origin + box * extent).clip(0, 1), max_area)

    def create_queue(size: list[int], images: np.ndarray, corners: np.ndarray) -> Iterator[int]:
        for rank, index in enumerate(images.tolist()):
            if index >= 0 and try_disclose(index, *corners[rank].tolist(), *size):
                yield rank

    for layer, patches in source.candidates.items():
        field = limit_receptive_field(layer.receptive_field, input_size)
        size = field.get_patch_size(input_size).tolist()
        corners = field.get_patch_corner(patches.cell, input_size)
        yield [create_queue(size, *pair) for pair in zip(patches.image, corners, strict=True)]
