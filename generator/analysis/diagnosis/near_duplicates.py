"""Near-duplicates (resized, recompressed or brightened images) and train/test leakage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...cache import load_or_compute
from ...inputs.images.image_set import ImageSet
from ...inputs.images.resizing import ResizeConfig
from ...terminal import create_progress_bar
from ..neighbours import find_nearest_neighbours
from ..scanning.image_statistics import (
    HASH_LENGTH,
    average_pool,
    compute_perceptual_hashes,
    to_grayscale,
)
from ..statistics import l2_normalize, standardize_columns
from .finding import MIN_COVERAGE, DetectorContext, Finding

CHUNK_SIZE = 4096


@dataclass(frozen=True)
class NearDuplicateThresholds:
    """Similarities are cosine similarities of perceptual hashes."""

    neighbour_count: int = 5
    probe_count: int = 3  # clusters searched per image
    min_hash_norm: float = 0.5  # the hash of a blank image is zero
    min_similarity: float = 0.94
    exact_similarity: float = 0.9995
    # Below exact_similarity: the last neighbour's cosine distance over a duplicate's.
    min_distance_ratio: float = 4
    min_color_correlation: float = 0.98  # of thumbnails; rejects images that only share a shape
    min_texture_correlation: float = 0.3  # of high-pass signs; separates plain drawings
    # For `group_near_duplicates`. They admit most resized and brightened JPEGs down to quality 15.
    loose_similarity: float = 0.9
    loose_color_correlation: float = 0.95
    sufficient_similarity: float = 0.98  # needs no other evidence: a smooth image has no texture
    thumbnail_size: int = 30  # approximate, in pixels
    color_grid_size: int = 10
    texture_window: int = 5  # of the high-pass filter, in pixels
    repeat_severity: float = 0.1  # of a plain repeat; a label conflict or a leak counts 1


THRESHOLDS = NearDuplicateThresholds()


@dataclass
class LeakedImage:
    image: int
    training_name: str  # the duplicate's name in the training split


@dataclass
class NearDuplicates(Finding):
    kind = "duplicate-images"
    check_name = "near-duplicates"
    advice = "Keep one image of each group, with the correct label, in one split only."

    groups: list[list[int]]
    conflict_count: int  # the number of leading groups that have more than one label
    leaked: list[LeakedImage]
    training_image_count: int  # the number searched
    affected_fraction: float

    @property
    def severity(self) -> float:
        return self.affected_fraction

    @property
    def affected_images(self) -> list[int]:
        conflicts, repeats = self.groups[: self.conflict_count], self.groups[self.conflict_count :]
        leaked = [leak.image for leak in self.leaked]
        return list(dict.fromkeys(i for group in (*conflicts, leaked, *repeats) for i in group))

    def format_title(self, class_names: list[str]) -> str:
        return "Near-duplicates"

    def format_summary(self, class_names: list[str]) -> str:
        counts = {
            "Groups with conflicting labels": self.conflict_count,
            "Held-out images also in the training split (train/test leakage)": len(self.leaked),
            "Groups without a label conflict": len(self.groups) - self.conflict_count,
        }
        return " ".join(f"{caption}: {count:,}." for caption, count in counts.items() if count)

    @classmethod
    def describe_coverage_gap(cls, context: DetectorContext) -> str | None:
        if not (training := context.training_images):
            return None
        _, count = _get_hashes(training, context.inputs.resize_config)
        is_covered = count >= MIN_COVERAGE * len(training)
        reason = f"only {count:,} of the {len(training):,} training images can be read"
        return None if is_covered else reason

    @classmethod
    def detect(cls, context: DetectorContext) -> Iterator[Self]:
        hashes, training = context.table.columns.perceptual_hash.read_all(), context.training_images
        image_count, training_names = len(hashes), training.names if training else []
        if training:
            hashes = np.vstack([hashes, _get_hashes(training, context.inputs.resize_config)[0]])
        digests = context.inputs.images.digests + (training.digests if training else [])

        def load_thumbnails(indices: np.ndarray) -> np.ndarray:
            splits = [(context.inputs.images, indices[indices < image_count])]
            if training:
                splits.append((training, indices[indices >= image_count] - image_count))
            config = context.inputs.resize_config
            batches = (
                b for split, rows in splits for b in split.iter_batches(rows.tolist(), 64, config)
            )
            stride = max(1, min(config.shape[:2]) // THRESHOLDS.thumbnail_size)
            return np.vstack([average_pool(batch.pixels, stride) for batch in batches])

        groups = _find_groups(hashes, digests, load_thumbnails)
        leaked = [
            LeakedImage(index, training_names[group[-1] - image_count])
            for group in groups
            if group[-1] >= image_count
            for index in group
            if index < image_count
        ]
        internal = [
            members for group in groups if len(members := [i for i in group if i < image_count]) > 1
        ]
        labels = context.predictions.labels
        conflicts = [group for group in internal if len(set(labels[group].tolist()) - {-1}) > 1]
        if internal or leaked:
            weighted_count = (
                len(conflicts) + len(leaked) + THRESHOLDS.repeat_severity * len(internal)
            )
            repeats = [group for group in internal if len(set(labels[group].tolist()) - {-1}) <= 1]
            yield cls(
                conflicts + repeats,
                len(conflicts),
                leaked,
                len(training_names),
                weighted_count / image_count,
            )


def _get_hashes(images: ImageSet, config: ResizeConfig) -> tuple[np.ndarray, int]:
    return load_or_compute(
        "hashes", (images.content_digest, config), lambda: _hash_images(images, config)
    )


def _hash_images(images: ImageSet, config: ResizeConfig) -> tuple[np.ndarray, int]:
    """Each image's perceptual hash, and the number of images that could be read."""
    hashes, read_count = np.zeros((len(images), HASH_LENGTH), np.float32), 0
    with create_progress_bar("Checking for train/test leakage", len(images), "images") as bar:
        for batch in images.iter_batches(
            range(len(images)), 64, replace(config, allow_jpeg_downscale=True)
        ):
            if len(batch.indices):
                hashes[batch.indices] = compute_perceptual_hashes(to_grayscale(batch.pixels))
            read_count += len(batch.indices)
            bar.update(len(batch.indices))
    return hashes, read_count


def _correlate_pairs(thumbnails: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pearson correlation of the colours, and of the high-pass signs, for `pairs` [pair, 2]."""
    from scipy.ndimage import uniform_filter  # slow to import, and most sets have no pairs

    def correlate(images: np.ndarray) -> np.ndarray:
        first, second = standardize_columns(images.reshape(len(images), -1).T).T[pairs.T]
        return (first * second).sum(1)

    gray = to_grayscale(thumbnails)
    stride = max(1, min(thumbnails.shape[1:3]) // THRESHOLDS.color_grid_size)
    texture = np.sign((gray - uniform_filter(gray, THRESHOLDS.texture_window, axes=(1, 2))).round())
    return correlate(average_pool(thumbnails, stride)), correlate(texture)


def group_near_duplicates(thumbnails: np.ndarray) -> np.ndarray:
    """Each image's group index. Favours recall, for callers that must miss no duplicate."""
    if not (count := len(thumbnails)):
        return np.zeros(0, int)
    thumbnails = np.vstack([thumbnails, thumbnails[:, :, ::-1]])  # row count + i mirrors row i
    chunks = np.array_split(thumbnails, 2 * count // CHUNK_SIZE + 1)
    hashes = l2_normalize(
        np.vstack([compute_perceptual_hashes(to_grayscale(chunk)) for chunk in chunks])
    )
    edges, representatives = np.zeros((0, 2), int), np.arange(count)
    # A large group fills its members' neighbour lists, so the search repeats among the groups.
    while True:
        rows = np.concatenate([representatives, representatives + count])
        edges = np.vstack([edges, _find_loose_pairs(thumbnails, hashes, rows) % count])
        groups = _label_components(edges, count)
        if groups.max() + 1 == len(representatives):
            return groups
        representatives = np.sort(np.unique(groups, return_index=True)[1])


def _find_loose_pairs(thumbnails: np.ndarray, hashes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    neighbours = find_nearest_neighbours(
        hashes, rows, THRESHOLDS.neighbour_count, probe_count=THRESHOLDS.probe_count
    )
    queries, ranks = np.nonzero(neighbours.value >= THRESHOLDS.loose_similarity)
    pairs = np.stack([queries, neighbours.index[queries, ranks]], 1)
    is_duplicate = neighbours.value[queries, ranks] >= THRESHOLDS.sufficient_similarity
    for start in range(0, len(pairs), CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        indices, positions = np.unique(pairs[chunk], return_inverse=True)
        color, texture = _correlate_pairs(thumbnails[indices], positions)
        is_same_texture = texture >= THRESHOLDS.min_texture_correlation
        is_duplicate[chunk] |= (color >= THRESHOLDS.loose_color_correlation) & is_same_texture
    return pairs[is_duplicate]


def _find_groups(
    hashes: np.ndarray, digests: list[str], load_thumbnails: Callable[[np.ndarray], np.ndarray]
) -> list[list[int]]:
    is_usable = np.linalg.norm(hashes, axis=1) > THRESHOLDS.min_hash_norm
    # Byte-identical files need no search, and many of them would displace the other neighbours.
    first_index: dict[str, int] = {}
    canonical = np.array(
        [
            first_index.setdefault(digests[i], i) if usable else i
            for i, usable in enumerate(is_usable)
        ]
    )
    searched = np.flatnonzero(is_usable & (canonical == np.arange(len(canonical))))
    neighbours = find_nearest_neighbours(
        l2_normalize(hashes),
        searched,
        THRESHOLDS.neighbour_count,
        probe_count=THRESHOLDS.probe_count,
    )
    distances = 1 - neighbours.value
    is_isolated = (neighbours.value >= THRESHOLDS.min_similarity) & (
        THRESHOLDS.min_distance_ratio * distances <= distances[:, -1:]
    )
    rows, ranks = np.nonzero(
        (neighbours.index >= 0) & (is_isolated | (neighbours.value >= THRESHOLDS.exact_similarity))
    )
    pairs = np.stack([rows, neighbours.index[rows, ranks]], 1)
    indices, positions = np.unique(pairs, return_inverse=True)
    if len(pairs):
        color, texture = _correlate_pairs(load_thumbnails(indices), positions)
        is_same_texture = texture >= THRESHOLDS.min_texture_correlation
        pairs = pairs[(color >= THRESHOLDS.min_color_correlation) & is_same_texture]

    edges = np.vstack([pairs, np.stack([np.arange(len(canonical)), canonical], 1)])
    if not len(edges := edges[edges[:, 0] != edges[:, 1]]):
        return []
    components, groups = _label_components(edges, len(canonical)), dict[int, list[int]]()
    for index in np.unique(edges).tolist():
        groups.setdefault(components[index], []).append(index)
    return list(groups.values())


def _label_components(edges: np.ndarray, count: int) -> np.ndarray:
    """The connected component of each of `count` nodes. `edges` is [edge, 2]."""
    from scipy.sparse import coo_array  # slow to import, and most sets have no edges
    from scipy.sparse.csgraph import connected_components

    adjacency = coo_array((np.ones(len(edges)), edges.T), (count, count))
    return connected_components(adjacency, directed=False)[1]
