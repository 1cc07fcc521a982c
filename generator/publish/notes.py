"""Parses and validates the user's notes on filters."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import AtlasError
from ..settings import StudySettings, resolve_path
from ..structure.layer_selection import get_layer
from ..structure.layers import Layer
from ..structure.model import ModelInfo
from ..text import read_text
from .user_markdown import UserMarkdown, read_user_markdown

FILTER_KEY = r"(.+?)[/ :]+(?:filter +)?(\d+)"
# Code and comments match too, so that a "## " inside them is skipped.
HEADING = re.compile(
    r"^```.*?^```|`[^`\n]+`|<!--.*?-->|^## +([^\n]+?)[ #]*(?=$|<!--)", re.MULTILINE | re.DOTALL
)


@dataclass
class Notes:
    # Keyed by (layer name, filter index).
    by_filter: dict[tuple[str, int], list[UserMarkdown]] = field(default_factory=dict)
    preface: UserMarkdown | None = None  # the text before the file's first heading
    fingerprint: str | None = None  # `notes_for`: the study that the notes apply to


def read_notes(
    settings: StudySettings, base: Path, model: ModelInfo, scanned: list[Layer]
) -> Notes:
    setting, preface = settings.notes or {}, None
    if isinstance(setting, str):
        path = resolve_path(setting, base)
        text = read_text(path)
        headings = [match for match in HEADING.finditer(text) if match[1]]
        if not headings:
            raise AtlasError(f"{path.name} has no heading such as '## conv4/12'.")
        ends = [*(match.start() for match in headings[1:]), len(text)]
        entries = [
            (match[1], UserMarkdown(text[match.end() : end], path.parent))
            for match, end in zip(headings, ends, strict=True)
        ]
        if preface_text := text[: headings[0].start()].strip():
            preface = UserMarkdown(preface_text, path.parent)
    else:
        entries = [(key, read_user_markdown(text, base)) for key, text in setting.items()]

    notes, scanned_nodes = defaultdict(list), {layer.node for layer in scanned}
    for key, note in entries:
        if not (match := re.fullmatch(FILTER_KEY, key.strip())):
            raise AtlasError(f"The note '{key}' must be named LAYER/FILTER, as in 'conv4/12'.")
        layer, index = get_layer(model, match[1]), int(match[2])
        if layer.node not in scanned_nodes:
            raise AtlasError(
                f"The note '{key}' is on a layer that is not scanned. Add it to 'layers'."
            )
        if index >= layer.filter_count:
            raise AtlasError(
                f"The note '{key}' has the filter index {index}, "
                f"which must be from 0 to {layer.filter_count - 1}."
            )
        notes[layer.name, index].append(note)
    return Notes(dict(notes), preface, settings.notes_for)
