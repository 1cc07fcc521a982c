"""Serialised keys are written out, so renaming a field cannot change them."""

import ast
import json
import re
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import get_args, get_origin

import numpy as np
import pytest
from helpers import ROOT

from convatlas.analysis.diagnosis.registry import FINDING_TYPES
from convatlas.drawing.sheets import SpriteSheets
from convatlas.publish.finding_json import serialize_finding

# In output order. `a.b` is the key `b` of each item of the list `a`.
EXPECTED_KEYS = {
    "near-chance": "accuracy chance",
    "shortcut": "class cue images effect control baseline tested recall_with recall_without "
    "expected_accuracy filters filters.layer filters.filter",
    "error-slice": "class images accuracy elsewhere confirmed_on confirmed_accuracy traits "
    "filters filters.layer filters.filter errors",
    "label-error": "images suggested chances memorised precision",
    "duplicate-images": "groups conflicting in_training in_training.image in_training.training "
    "training_images",
    "regression-error": "outputs outputs.mean_absolute outputs.root_mean_square outputs.bias "
    "outputs.baseline images",
    "confused-classes": "pairs pairs.true pairs.predicted pairs.count",
    "dead-filter": "layer filters",
    "silent-filter": "layer filters",
    "border-filter": "layer filters",
    "duplicate-filters": "layer filters correlation",
    "class-selectivity": "layers purity grows",
}
READABLE_INDICES = np.array([0, 2, 3])  # image 1 is skipped


def make_example(hint):
    """A value of type `hint` in which every number is 3 and every list has one item."""
    if is_dataclass(hint):
        return hint(**{field.name: make_example(field.type) for field in fields(hint)})
    if get_origin(hint) is list:
        return [make_example(get_args(hint)[0])]
    if get_origin(hint) is UnionType:
        return make_example(get_args(hint)[0])
    return hint(3) if hint in (bool, int, float, str) else object()


def iter_key_paths(entry):
    for key, value in entry.items():
        yield key
        if isinstance(value, list) and isinstance(value[0], dict):
            yield from (f"{key}.{path}" for path in iter_key_paths(value[0]))


@pytest.mark.parametrize("finding_type", FINDING_TYPES, ids=lambda finding_type: finding_type.kind)
def test_finding_is_serialized_with_its_documented_keys(finding_type):
    kind = finding_type.kind
    entry = json.loads(json.dumps(serialize_finding(make_example(finding_type), READABLE_INDICES)))
    paths = EXPECTED_KEYS[kind].split()
    assert list(iter_key_paths(entry)) == ["kind", *paths] and entry.pop("kind") == kind

    docs = (ROOT / "docs/report-json.md").read_text(encoding="utf-8")
    (description,) = re.findall(rf"^\|[^|\n]*`{kind}`[^|\n]*\|(.*)", docs, re.MULTILINE)
    documented_keys = set(re.findall(r"`(\w+)`", description))
    assert set(entry) <= documented_keys <= {path.split(".")[-1] for path in paths}


@pytest.mark.parametrize("finding_type", FINDING_TYPES, ids=lambda finding_type: finding_type.kind)
def test_only_image_indices_shift_after_a_skipped_image(finding_type):
    finding = make_example(finding_type)
    expected = serialize_finding(finding, np.arange(4))
    shifted = {"images": [2], "groups": [[2]], "in_training": [{"image": 2, "training": "3"}]}
    expected |= {key: value for key, value in shifted.items() if key in expected}
    assert serialize_finding(finding, READABLE_INDICES) == expected


def test_sheet_layout_round_trips_through_its_declared_keys():
    layout = SpriteSheets("images", "png", 3, 4, 5, "../other/", 0.5, (2, 0, 1))
    declarations = (ROOT / "site_src/types.d.ts").read_text(encoding="utf-8")
    (interface,) = re.findall(r"\{ stem: [^}]*\}", declarations)
    assert list(layout.to_json()) == re.findall(r"(\w+):", interface)
    assert SpriteSheets.from_json(layout.to_json()) == layout


def test_publish_does_not_reflect_on_field_names():
    for path in (ROOT / "generator/publish").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        assert not names & {"asdict", "astuple", "fields", "getattr", "vars"}, path
