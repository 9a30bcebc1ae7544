"""Import of a fitted scikit-learn decision tree as a rule set with identical predictions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rulewood.core.schema import Feature, FeatureKind, Schema
from rulewood.core.values import format_category, normalize_category
from rulewood.errors import ModelError, OptionError, format_suggestion
from rulewood.exchange.float32 import compute_float32_boundary
from rulewood.model import Model, Provenance
from rulewood.rules.conditions import Condition, Interval, intersect_conditions
from rulewood.rules.rule import Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet


def from_sklearn(
    fitted_tree: Any,
    feature_names: Sequence[str] | None = None,
    *,
    target: str = "target",
    positive: object = None,
) -> Model:
    """Convert a scikit-learn decision tree to a `unique` rule set with one rule per leaf.

    Args:
        fitted_tree: A fitted single-output decision tree classifier or regressor.
        feature_names: The input names. Defaults to `feature_names_in_`, or else to x0, x1 and so on.
        target: The name of the target.
        positive: The positive class, if any.

    Returns:
        A model that gives the same predictions as `fitted_tree`.

    Raises:
        ModelError: If `fitted_tree` is not such a tree, or two of its classes normalize to the same label.
        OptionError: If `feature_names` or `positive` does not match the tree.
    """
    from sklearn.tree import BaseDecisionTree  # An optional dependency.

    estimator_name = type(fitted_tree).__name__
    if not isinstance(fitted_tree, BaseDecisionTree):
        raise ModelError(f"A {estimator_name} cannot be imported: only a single decision tree can.")
    if not hasattr(fitted_tree, "tree_"):
        raise ModelError(f"This {estimator_name} is not fitted yet.")
    if fitted_tree.n_outputs_ != 1:
        raise ModelError(f"This {estimator_name} has {fitted_tree.n_outputs_} targets, and a model has one.")
    names = _resolve_feature_names(fitted_tree, feature_names, target)
    labels = tuple(format_category(label) for label in getattr(fitted_tree, "classes_", ()))
    if len({normalize_category(label, keep_case=True) for label in labels}) < len(labels):
        raise ModelError(f"Two classes of this {estimator_name} are spellings of one.")
    positive = None if positive is None else format_category(positive)
    if positive is not None and positive not in labels:
        raise OptionError(f"{positive!r} is not a class of this tree. {format_suggestion(positive, labels)}")

    tree = fitted_tree.tree_
    values = tree.value[:, 0]
    counts = tree.weighted_n_node_samples[:, None] * (values if labels else 1)
    rules = tuple(
        Rule(
            number,
            conditions,
            tuple(values[leaf].tolist()) if labels else (),
            None if labels else values[leaf].item(),
            counts=tuple(counts[leaf].round(9).tolist()),
        )
        for number, (leaf, conditions) in enumerate(_iter_leaves(tree, names), start=1)
    )
    target_feature = (
        Feature(target, FeatureKind.CATEGORY, labels, keep_case=True) if labels else Feature(target)
    )
    return Model(
        Schema(tuple(map(Feature, names)), target_feature, positive),
        RuleSet(HitPolicy.UNIQUE, rules, tuple(counts[0].round(9).tolist())),
        Provenance("scikit-learn", {"estimator": estimator_name}),
    )


def _resolve_feature_names(fitted_tree: Any, feature_names: Sequence[str] | None, target: str) -> list[str]:
    """Return one name per input. Raise OptionError unless they differ from each other and from `target`."""
    feature_count = fitted_tree.n_features_in_
    default_names = getattr(
        fitted_tree, "feature_names_in_", [f"x{column}" for column in range(feature_count)]
    )
    names = [str(name) for name in (default_names if feature_names is None else feature_names)]
    if len(names) != feature_count or len({*names, target}) != feature_count + 1:
        raise OptionError(f"The tree needs {feature_count} different feature names, none of them {target!r}.")
    return names


def _iter_leaves(tree: Any, names: Sequence[str]) -> Iterator[tuple[int, tuple[Condition, ...]]]:
    """Yield the node index and path conditions of each leaf, from left to right."""
    stack: list[tuple[int, dict[str, Condition]]] = [(0, {})]
    while stack:
        node, path = stack.pop()
        if tree.children_left[node] < 0:
            yield node, tuple(path.values())
            continue
        name = names[tree.feature[node]]
        left, right = _build_split_intervals(
            name, float(tree.threshold[node]), bool(tree.missing_go_to_left[node])
        )
        for child, condition in ((tree.children_right[node], right), (tree.children_left[node], left)):
            stack.append(
                (
                    child,
                    path | {name: intersect_conditions(path[name], condition) if name in path else condition},
                )
            )


def _build_split_intervals(name: str, threshold: float, missing_goes_left: bool) -> tuple[Interval, Interval]:
    """Return the intervals of the left and right child of a split.

    scikit-learn rounds inputs to float32 before it compares them with `threshold`, so the effective boundary
    is the midpoint of two adjacent float32 values.
    """
    if threshold == math.inf:  # The split only separates missing values from all others.
        return (
            Interval(name, matches_missing=missing_goes_left),
            Interval(name, math.inf, -math.inf, matches_missing=not missing_goes_left),
        )
    boundary, rounds_down = compute_float32_boundary(threshold)
    return (
        Interval(name, high=boundary, high_closed=rounds_down, matches_missing=missing_goes_left),
        Interval(name, low=boundary, low_closed=not rounds_down, matches_missing=not missing_goes_left),
    )
