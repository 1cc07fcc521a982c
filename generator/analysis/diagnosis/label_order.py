"""Detects labels that match the predictions far better under a permutation of the outputs."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from ...errors import AtlasError, format_option
from ...inputs.labels.matching import LabelMapping, Labels
from ..statistics import compute_mcnemar_p_value

MAX_PRINTED_PAIRS = 20


@dataclass(frozen=True)
class LabelOrderThresholds:
    significance_level: float = 0.005
    # The permuted labels' balanced accuracy must exceed ratio * the current one + margin.
    min_accuracy_ratio: float = 2
    min_accuracy_margin: float = 0.1
    min_improved_in_cycle: float = 0.75  # the fraction of a cycle's outputs that must improve


THRESHOLDS = LabelOrderThresholds()


def find_label_permutation(
    labels: Labels, indices: np.ndarray, predicted: np.ndarray
) -> np.ndarray | None:
    """A map from current to new output indices that significantly raises accuracy, or None."""
    is_labelled = labels.ground_truth[indices] >= 0
    indices, predicted = indices[is_labelled], predicted[is_labelled]
    targets = labels.resolve_ground_truth(indices, predicted)
    if labels.candidate_orders is None or (targets == predicted).all():
        return None
    # Each candidate is a permutation, with the targets under it.
    permutations = [_build_permutation(labels, order) for order in labels.candidate_orders.values()]
    candidates = [(permutation, permutation[targets]) for permutation in permutations]
    # A fitted permutation overfits, so it is scored by stratified two-fold cross-validation.
    is_even, out_of_fold = np.argsort(np.argsort(targets, kind="stable")) % 2 == 0, targets.copy()
    for fold in (is_even, ~is_even):
        fitted = _fit_permutation(targets[~fold], predicted[~fold], labels.output_count)
        out_of_fold[fold] = fitted[targets[fold]]
    candidates.append((_fit_permutation(targets, predicted, labels.output_count), out_of_fold))

    permutation, permuted = max(candidates, key=lambda candidate: (candidate[1] == predicted).sum())
    before, after = targets == predicted, permuted == predicted
    if compute_mcnemar_p_value(before, after) > THRESHOLDS.significance_level:
        return None
    # Balanced accuracy over the permuted classes, or a constant predictor would pass.
    weights = (permutation[targets] != targets) / np.bincount(targets)[targets]
    margin = THRESHOLDS.min_accuracy_margin * weights.sum()
    threshold = THRESHOLDS.min_accuracy_ratio * (weights @ before) + margin
    return permutation if weights @ after > threshold else None


def _build_permutation(labels: Labels, order: LabelMapping) -> np.ndarray:
    permutation = np.arange(labels.output_count)
    for label, output in labels.mapping.items():
        permutation[output] = order.get(label, output)
    return permutation


def _fit_permutation(targets: np.ndarray, predicted: np.ndarray, output_count: int) -> np.ndarray:
    """The permutation with the highest accuracy, by linear assignment; ties keep the identity."""
    permutation = np.arange(output_count)
    confusion = Counter(zip(targets.tolist(), predicted.tolist(), strict=True))
    # A class can improve only if some other output is predicted for it more often than its own.
    confused = np.unique(
        [pair for pair, count in confusion.items() if count > max(1, confusion[pair[:1] * 2])]
    )
    if not len(confused):
        return permutation
    # These are slow to import, and seldom needed.
    from scipy.cluster.hierarchy import DisjointSet
    from scipy.optimize import linear_sum_assignment

    positions = {output: position for position, output in enumerate(confused.tolist())}
    matrix = 0.01 * np.eye(len(positions))
    for (target, prediction), count in confusion.items():
        if target in positions and prediction in positions:
            matrix[positions[target], positions[prediction]] += count
    permutation[list(positions)] = confused[linear_sum_assignment(matrix, maximize=True)[1]]
    is_improved = np.array(
        [confusion[old, new] > confusion[old, old] for old, new in enumerate(permutation.tolist())]
    )
    if is_improved.sum() > len(np.unique(targets)) / 2:
        return permutation
    # Undoing a real swap improves every class of its cycle. If only one improves, the model errs.
    cycles = DisjointSet(positions)
    for output in positions:
        cycles.merge(output, int(permutation[output]))
    for cycle in map(list, cycles.subsets()):
        if is_improved[cycle].mean() <= THRESHOLDS.min_improved_in_cycle:
            permutation[cycle] = cycle
    return permutation


def check_label_order(
    labels: Labels, indices: np.ndarray, predicted: np.ndarray, hint: str = ""
) -> None:
    permutation = find_label_permutation(labels, indices, predicted)
    if permutation is None:
        return
    targets = labels.ground_truth[indices]
    before, after = (
        np.mean((t == predicted)[targets >= 0]) for t in (targets, permutation[targets])
    )
    suggested = {label: int(permutation[output]) for label, output in labels.mapping.items()}
    pairs = [
        f"  '{label}' is mapped to output {output}, but the model predicts {suggested[label]}"
        for label, output in sorted(labels.mapping.items(), key=lambda pair: pair[1])
        if suggested[label] != output
    ]
    lines = [
        "The label order does not seem to match the model's outputs. "
        f"Accuracy is {before:.1%}, and would be {after:.1%}:",
        *pairs[:MAX_PRINTED_PAIRS],
        *[f"  and {len(pairs) - MAX_PRINTED_PAIRS} more"] * (len(pairs) > MAX_PRINTED_PAIRS),
        *filter(None, [hint]),
        f"List the class names in output order with {format_option('classes')}, spelt as in the "
        "labels, or set the order:",
        f"  current order:   {_format_order(labels, labels.mapping)}",
        f"  suggested order: {_format_order(labels, suggested)}",
    ]
    raise AtlasError("\n".join(lines))


def _format_order(labels: Labels, assignment: LabelMapping) -> str:
    for name, order in (labels.candidate_orders or {}).items():
        if order == assignment:
            return format_option("label_order", name)
    by_output = {output: label for label, output in assignment.items()}
    order_text = ",".join(by_output.get(output, "") for output in range(labels.output_count))
    return format_option("label_order", order_text)
