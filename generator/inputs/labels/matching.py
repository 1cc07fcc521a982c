"""Maps raw labels to output indices. An ambiguous label stays unmatched."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ...errors import AtlasError, format_names, format_option, suggest_closest
from .raw_labels import RawLabels
from .tables import normalize_name, parse_int

type LabelMapping = dict[str, int]  # raw label -> output index


@dataclass
class Labels:
    """`names` lists the model's outputs, followed by the labels that match no output."""

    names: list[str]
    output_count: int
    group_indices: np.ndarray  # [image]; an index into `names`, or -1 if unlabelled
    notices: list[str] = field(default_factory=list)
    mapping: LabelMapping = field(default_factory=dict)
    # Conventional orders that fit the labels; None if label_order or class names fix the order.
    candidate_orders: dict[str, LabelMapping] | None = None
    # Multi-label images only: image index -> labels other than the one in `group_indices`.
    extra_labels: dict[int, list[int]] = field(default_factory=dict)
    values: np.ndarray | None = None  # regression targets, [image, output]; NaN if missing

    @cached_property
    def ground_truth(self) -> np.ndarray:
        """The true output index of each image, or -1 if it is unlabelled or unmatched."""
        return np.where(self.group_indices < self.output_count, self.group_indices, -1)

    def resolve_ground_truth(self, indices: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Return the labels of images `indices`; of multiple labels, prefer the predicted one."""
        labels = self.ground_truth[indices]
        for position in np.flatnonzero(np.isin(indices, list(self.extra_labels))):
            if predictions[position] in self.extra_labels[indices[position]]:
                labels[position] = predictions[position]
        return labels


def make_unscored_labels(raw: RawLabels, names: list[str]) -> Labels:
    """Build labels for a head without classes. Non-numeric labels still group the images."""
    if raw.source == "folders" or all(map(_is_name, raw.counts)):
        return _build_labels(raw, names, {})
    notice = (
        f"The numbers in {raw.title} are not scored: the model has no regression output for them."
    )
    return Labels(names, len(names), np.full(len(raw.by_image), -1), [notice])


def _is_name(label: str) -> bool:
    return bool(label.strip("0123456789.,-+e "))


def is_class_compatible(raw: RawLabels, output_count: int) -> bool:
    """Return whether `raw` can be the labels of a classifier with `output_count` classes."""
    orders = _find_orders(raw, output_count)
    if raw.source == "folders" or any(map(_is_name, raw.counts)):
        return "keras" in orders
    return "from-0" in orders or ("from-1" in orders and output_count > 2)


def match_labels(
    raw: RawLabels,
    output_count: int,
    classes: list[str] | None = None,
    order: list[str] | None = None,
) -> Labels:
    """Map `raw` labels to output indices.

    `classes` names the outputs. `order` is ["keras"], ["from-0"], ["from-1"], or the label of each
    output.
    """
    if raw.source == "table" and not classes:
        # "Cat" and "cat" must not count as two of the model's classes.
        canonical = {normalize_name(label): label for label, _ in raw.counts.most_common()[::-1]}
        normalized = [
            tuple(canonical[normalize_name(label)] for label in labels) for labels in raw.by_image
        ]
        raw = replace(raw, by_image=normalized)
    orders, notices = _find_orders(raw, output_count), list[str]()
    mapping = _match_by_name(list(raw.counts), classes or [])
    is_explicit = bool(order or mapping)
    if order:
        mapping = _parse_label_order(raw, order, orders, output_count)
    elif raw.integers and len(mapping) < len(raw.integers):
        mapping, notices = _match_by_index(raw, orders, classes, output_count)
        is_explicit = False
    elif raw.integers and raw.source != "folders":
        if orders.get("from-0", mapping) != mapping:
            notices.append(f"The numbers in {raw.title} are read as class names, not indices.")
    elif not classes:
        mapping = orders.get("keras", {})
        if mapping and raw.source != "folders" and not raw.class_names:
            notices.append(
                "The labels are matched to outputs in alphabetical order, as Keras does. "
                f"If the model has another order, name its outputs with {format_option('classes')}."
            )

    names = classes or [f"class {index}" for index in range(output_count)]
    if not classes and (raw.source == "folders" or not raw.integers):
        output_to_label = {output: label for label, output in mapping.items()}
        names = [output_to_label.get(index, name) for index, name in enumerate(names)]
    labels = _build_labels(raw, names, mapping)
    if unmatched := labels.names[output_count:]:
        notices.append(_describe_unmatched(unmatched, raw, classes, output_count))
    return replace(
        labels, notices=labels.notices + notices, candidate_orders=None if is_explicit else orders
    )


def match_labels_like(reference: Labels, raw: RawLabels) -> Labels:
    """Match the labels of additional images, such as photos, with the mapping of `reference`."""
    names = reference.names[: reference.output_count]
    mapping = _match_by_name(list(raw.counts), names) | reference.mapping
    return _build_labels(raw, names, mapping)


def _build_labels(raw: RawLabels, names: list[str], mapping: LabelMapping) -> Labels:
    unmatched = sorted(set(raw.counts) - set(mapping))
    indices = mapping | {label: len(names) + offset for offset, label in enumerate(unmatched)}
    image_groups = [sorted(map(indices.__getitem__, labels)) for labels in raw.by_image]
    group = np.array([groups[0] if groups else -1 for groups in image_groups])
    extra = {index: groups[1:] for index, groups in enumerate(image_groups) if len(groups) > 1}
    return Labels(names + unmatched, len(names), group, raw.notices, mapping, None, extra)


def _find_orders(raw: RawLabels, output_count: int) -> dict[str, LabelMapping]:
    """Return the conventional mappings ("from-0", "from-1", "keras") that fit `raw`."""
    orders = {}
    for base in (0, 1):
        shifted = {label: n - base for label, n in (raw.integers or {}).items()}
        if shifted and all(0 <= index < output_count for index in shifted.values()):
            orders[f"from-{base}"] = shifted
    # As in Keras, an empty directory is a class, unless only the non-empty ones fit the outputs.
    non_empty = sorted(raw.counts) if raw.source == "folders" or not raw.class_names else []
    for names in (non_empty, raw.class_names or []):
        if len(names) == output_count:
            orders["keras"] = {name: index for index, name in enumerate(names)}
    return orders


def _parse_label_order(
    raw: RawLabels, order: list[str], orders: dict[str, LabelMapping], output_count: int
) -> LabelMapping:
    if len(order) == 1 and order[0] in orders:
        return orders[order[0]]
    if len(order) != output_count:
        raise AtlasError(
            f"{format_option('label_order', ','.join(order))} is invalid. Expected "
            f"{output_count} comma-separated labels, one per output (empty to skip an output)"
            + "".join(f"; or {name}" for name in orders)
        )
    return _match_by_name(list(raw.counts), order)


def _match_by_name(labels: list[str], classes: list[str]) -> LabelMapping:
    """Match labels to `classes` exactly, else after normalisation. Omit ambiguous labels."""

    def normalize(name: str) -> int | str:
        return normalize_name(name) if (number := parse_int(name)) is None else number

    exact, normalized = defaultdict(list), defaultdict(list)
    for index, name in enumerate(classes):
        exact[name].append(index)
        normalized[normalize(name)].append(index)
    matches = {label: exact[label] or normalized[normalize(label)] for label in labels}
    return {label: indices[0] for label, indices in matches.items() if len(indices) == 1}


def _match_by_index(
    raw: RawLabels, orders: dict[str, LabelMapping], classes: list[str] | None, output_count: int
) -> tuple[LabelMapping, list[str]]:
    if raw.source != "folders":
        if "from-0" in orders:
            return orders["from-0"], []
        max_label = max((raw.integers or {}).values())
        advice = (
            f"pass {format_option('label_order', 'from-1')}"
            if "from-1" in orders
            else f"set {format_option('label_order')}"
        )
        raise AtlasError(
            f"{raw.title} has the label {max_label}, but the model's {output_count} outputs are "
            f"indexed 0 to {output_count - 1}. Use 0-based labels or class names, or {advice}."
        )
    if classes:
        # If any class name is an integer, directory names are class names, not indices.
        if any(parse_int(name) is not None for name in classes):
            return _match_by_name(list(raw.counts), classes), []
        return orders.get("from-0", {}), []
    mapping, numbers = orders.get("keras", {}), raw.integers or {}
    notice = (
        "Numbered directories are matched to outputs in Keras' order (0, 1, 10, 11, ...). "
        f"If the model uses numeric order, pass {format_option('label_order', 'from-0')}."
    )
    is_reordered = mapping and sorted(numbers) != sorted(numbers, key=numbers.__getitem__)
    return mapping, [notice] if is_reordered else []


def _describe_unmatched(
    unmatched: list[str], raw: RawLabels, classes: list[str] | None, output_count: int
) -> str:
    # List non-integer labels first: a single one stops the rest from being read as indices.
    unmatched = sorted(unmatched, key=lambda label: parse_int(label) is not None)
    if not classes:
        advice = f" Name the model's {output_count} outputs with {format_option('classes')}."
    elif normalize_name(unmatched[0]) in map(normalize_name, classes):
        option = format_option("classes")
        advice = f" Several outputs are named '{unmatched[0]}': make them unique with {option}."
    else:
        advice = suggest_closest(unmatched[0], classes)
    image_count = sum(raw.counts[label] for label in unmatched)
    return (
        f"No output matches {format_names(unmatched)}, so {image_count} images are shown "
        f"but not scored.{advice}"
    )
