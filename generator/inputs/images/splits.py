"""Distinguishes a dataset's train, validation and test directories from its class directories."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

from .files import FileImages

Split = Literal["train", "validation", "test"]
type PathParts = tuple[str, ...]

SPLIT_PATTERNS: dict[Split, str] = {
    "train": "train(ing)?",
    "validation": "val(id(at(e|ion))?)?|dev|eval(uation)?",
    "test": "test(ing)?|hold[ _-]?out|held[ _-]?out",
}
SPLIT_PRIORITY: dict[str, tuple[Split, ...]] = {
    "test": ("test", "validation"),
    "train": ("train", "validation"),
}


def _parse_split_name(name: str) -> tuple[str, Split] | None:
    """Return (prefix, split) for names such as train, seg_test, Training Set and val2017."""
    for split, stem in SPLIT_PATTERNS.items():
        pattern = rf"(\w+[ _-])?({stem})[ _-]?(set|data(set)?|images?|imgs?|dir|split)?[ _-]?\d*"
        if match := re.fullmatch(pattern, name.lower()):
            return match[1] or "", split
    return None


def get_parent_parts(name: str) -> PathParts:
    return tuple(name.split("/")[:-1])


class DatasetLayout:
    """A directory is a split only beside another split: "train" beside "bus" is a class."""

    def __init__(self, images: FileImages) -> None:
        listed = {
            *map(get_parent_parts, images.names),
            *(get_parent_parts(f"{p}/") for p in images.subdirectories),
        }
        self.directories = {path[:n] for path in listed for n in range(1, len(path) + 1)}
        self._child_counts = Counter(path[:-1] for path in self.directories)
        self._candidates = {
            p: parsed for p in self.directories if (parsed := _parse_split_name(p[-1]))
        }
        siblings = defaultdict(set)
        for path, (prefix, split) in self._candidates.items():
            siblings[path[:-1], prefix].add(split)
        self._splits = {
            path: split
            for path, (prefix, split) in self._candidates.items()
            if len(siblings[path[:-1], prefix]) > 1
        }

    def find_split(self, path: PathParts) -> tuple[Split, str] | None:
        """Return the split that contains `path`, and the name of that split's directory."""
        ancestors = (path[:n] for n in range(1, len(path) + 1))
        return next(((self._splits[p], p[-1]) for p in ancestors if p in self._splits), None)

    def get_class_parts(self, path: PathParts) -> PathParts:
        """Return the components of `path` that may be class names."""
        for end in range(len(path), 0, -1):
            head = path[:end]
            if head in self._splits or (head in self._candidates and self._is_only_child(head)):
                # In cats/train, the class directory is the parent of the split.
                depths = [n for n in range(1, end) if path[:n] not in self._candidates]
                with_siblings = (path[n - 1] for n in depths if not self._is_only_child(path[:n]))
                return path[end:] or tuple(with_siblings)
        return () if self._splits else path

    def _is_only_child(self, path: PathParts) -> bool:
        return self._child_counts[path[:-1]] == 1


def select_split(images: FileImages, requested: str) -> FileImages:
    """Select the `requested` split ("test" or "train"), or all images if there are no splits."""
    layout = DatasetLayout(images)
    parents = list(map(get_parent_parts, images.names))
    split_info = {path: info for path in set(parents) if (info := layout.find_split(path))}
    if not split_info:
        return images

    def choose_split(paths: Iterable[PathParts]) -> Split | None:
        splits = {split_info[path][0] for path in paths}
        return next((split for split in SPLIT_PRIORITY[requested] if split in splits), None)

    # Prefer a labelled split: competition datasets have an unlabelled test directory.
    selected = choose_split(filter(layout.get_class_parts, split_info)) or choose_split(split_info)
    if not selected:
        return images
    included = {path for path, (split, _) in split_info.items() if split == selected}
    files = [file for file, path in zip(images.files, parents, strict=True) if path in included]
    subset = FileImages(images.root, files, images.title, ["/".join(p) for p in layout.directories])
    name = " and ".join(sorted({f"'{split_info[path][1]}'" for path in included}))
    subset.is_held_out = requested == "test" and any(
        split == "train" for split, _ in split_info.values()
    )
    subset.notices = [
        f"The images are divided into splits, so only the {len(files):,} of {len(images):,} in "
        f"{name} are used. For another split, name its folder."
    ]
    return subset
