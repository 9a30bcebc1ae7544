"""Classification metrics at a policy's decisions instead of at the most probable class."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.output_columns import parse_probability_column
from rulewood.core.predictor import Predictor
from rulewood.core.schema import Schema
from rulewood.explain.objective import AdverseObjective
from rulewood.policy.decisions import list_policy_decisions
from rulewood.policy.definition import Policy
from rulewood.rules.conditions import CategorySet
from rulewood.rules.ruleset import get_rule_set
from rulewood.stats.metrics import replace_confusion_matrix
from rulewood.utils.array_types import BoolArray, FloatArray

OVERRIDES_KEY = "overrides"
"""The internal key of `provenance.evaluation` that `get_override_weights` reads."""
PROBABILITY_GROUPS_KEY = "probability_groups"
"""The internal key of `provenance.evaluation` that stores the result of `group_by_probability`."""

_MAX_GROUPS, _CUT_OFF_STEPS = 100, 100


def list_adverse_labels(schema: Schema, predictor: Predictor, policy: Policy) -> list[str]:
    """List the classes that an adverse decision predicts. The list is empty if they are unknown."""
    objective = AdverseObjective.from_policy(schema, predictor, policy)
    if objective and (signs := set(objective.band_signs)) in ({1}, {-1}):
        is_higher_adverse = signs == {1}
        return [
            label
            for index, label in enumerate(schema.labels)
            if (index in objective.class_indexes) == is_higher_adverse
        ]
    return [] if (adverse := infer_adverse_class(schema)) is None else [adverse]


def apply_decisions(
    metrics: Mapping[str, Any],
    adverse_labels: list[str],
    probabilities: FloatArray,
    class_weights: FloatArray,
    is_adverse: BoolArray,
    basis: str,
) -> dict[str, Any]:
    """Recompute the confusion matrix of `metrics`, and the rates that depend on it, from decisions.

    An adverse decision predicts the most probable of `adverse_labels`, and an approval the most probable of
    the other classes.

    Args:
        metrics: The classification metrics.
        adverse_labels: The result of `list_adverse_labels`.
        probabilities: Shaped (classes, rows).
        class_weights: Each row's weight in each true class, shaped (classes, rows).
        is_adverse: Whether each row's decision is adverse, shaped (rows,).
        basis: What made the decisions: "policy", or "bands" without policy rules and the fallback.
    """
    is_adverse_class = np.isin(metrics["labels"], adverse_labels)
    predictions = np.where(is_adverse_class[:, None] == is_adverse, probabilities, -1).argmax(axis=0)
    confusion = np.array(
        [np.bincount(predictions, weights, len(class_weights)) for weights in class_weights], np.float64
    )
    approval_rate = float(class_weights[:, ~is_adverse].sum() / class_weights.sum())
    decisions = {"basis": basis, "adverse_labels": adverse_labels, "approval_rate": approval_rate}
    return replace_confusion_matrix(metrics, confusion) | {"decisions": decisions}


def group_by_probability(
    probabilities: FloatArray, targets: FloatArray, weights: FloatArray
) -> list[list[float]]:
    """Summarize binary predictions, so that a confusion matrix can be computed later at any cut-off.

    A group has one distinct probability or at most 1% of the weight, and never spans a multiple of 0.01.

    Returns:
        For each group, the lowest probability of the second class, and the weight of each true class.
    """
    values, value_indexes = np.unique(probabilities[1], return_inverse=True)
    if len(values) > _MAX_GROUPS:
        quantiles = np.bincount(value_indexes, weights).cumsum() / weights.sum() * _MAX_GROUPS
        keys = np.floor([np.append(0, quantiles[:-1]), quantiles, values * _CUT_OFF_STEPS, values > 0.5])
        is_first = np.append(True, (keys[:, 1:] != keys[:, :-1]).any(axis=0))
        values, value_indexes = values[is_first], (is_first.cumsum() - 1)[value_indexes]
    class_weights = [np.bincount(value_indexes, weights * (targets == index)) for index in (0, 1)]
    groups: list[list[float]] = np.column_stack([values, *class_weights]).tolist()
    return groups


def compute_rules_digest(policy: Policy, labels: tuple[str, ...]) -> str:
    """Return a digest of the policy rules and the fallback, which does not depend on the bands.

    The digest of a computed policy covers all of its text, because a band's outputs can trigger the fallback.
    """
    if policy.is_computed:
        return hashlib.sha256(policy.source.encode()).hexdigest()
    decisions = list_policy_decisions(policy, policy.fields, labels)
    del decisions[len(policy.rules) : len(policy.rules) + len(policy.bands)]
    outcomes = [(decision.decided_by, decision.decision, decision.is_adverse) for decision in decisions]
    return hashlib.sha256(repr(outcomes).encode()).hexdigest()


def get_override_weights(
    metrics: Mapping[str, Any], labels: tuple[str, ...], policy: Policy | None
) -> FloatArray | None:
    """Return the held-out weights by source of decision, or None unless measured for the rules of `policy`.

    Returns:
        Shaped (3, classes, probability groups): the rows that the bands decide, those that a policy rule or
        the fallback approves, and those to which one gives an adverse decision.
    """
    overrides = metrics.get(OVERRIDES_KEY)
    if policy and overrides and overrides["digest"] == compute_rules_digest(policy, labels):
        return np.array(overrides["weights"], np.float64)
    return None


def apply_bands_to_holdout(
    metrics: Mapping[str, Any], schema: Schema, predictor: Predictor, policy: Policy | None
) -> Mapping[str, Any]:
    """Return stored held-out `metrics` at the bands of `policy`, or at the most probable class for None.

    Policy rules and the fallback apply too, if training measured them. Metrics without `probability_groups`
    are returned unchanged.
    """
    if PROBABILITY_GROUPS_KEY not in metrics:
        return metrics
    groups = np.array(metrics[PROBABILITY_GROUPS_KEY]).T
    probabilities, class_weights = np.array([1 - groups[0], groups[0]]), groups[1:]
    weights = get_override_weights(metrics, schema.labels, policy)
    if (
        policy
        and (policy.bands or weights is not None)
        and (adverse_labels := list_adverse_labels(schema, predictor, policy))
    ):
        is_adverse = _match_adverse_bands(probabilities, schema, predictor, policy)
        if weights is None:
            return apply_decisions(metrics, adverse_labels, probabilities, class_weights, is_adverse, "bands")
        is_adverse = np.concatenate([is_adverse, np.zeros_like(is_adverse), np.ones_like(is_adverse)])
        return apply_decisions(
            metrics, adverse_labels, np.tile(probabilities, 3), np.hstack(list(weights)), is_adverse, "policy"
        )
    if "decisions" not in metrics:
        return metrics
    restored = apply_decisions(metrics, [schema.labels[1]], probabilities, class_weights, groups[0] > 0.5, "")
    del restored["decisions"]
    return restored


def convert_to_scores(probabilities: FloatArray, schema: Schema, predictor: Predictor) -> FloatArray | None:
    """Return the score of each column of the binary `probabilities`, or None without a point scale."""
    if not ((rule_set := get_rule_set(predictor)) and (scale := rule_set.scale)):
        return None
    risks = probabilities[schema.labels.index(str(scale.get_adverse_class(schema)))].clip(1e-15, 1 - 1e-15)
    doublings = np.log2((1 - risks) / risks) - math.log2(scale.base_odds)
    scores: FloatArray = (scale.base_score + scale.points_to_double * doublings).round()
    return scores


def _match_adverse_bands(
    probabilities: FloatArray, schema: Schema, predictor: Predictor, policy: Policy
) -> BoolArray:
    """Return whether each column of the binary `probabilities` is in a band that does not approve."""
    if not policy.bands:
        return np.zeros(probabilities.shape[1], np.bool_)
    labels, column = schema.labels, policy.bands[0].conditions[0].feature
    if column == "score" and (scores := convert_to_scores(probabilities, schema, predictor)) is not None:
        values = scores
    elif column == "prediction":
        values = probabilities.argmax(axis=0)
    else:
        values = probabilities[labels.index(parse_probability_column(column))]
    conditions = [band.conditions[0] for band in policy.bands if band.decision not in policy.approvals]
    return np.array(
        [
            any(
                (labels[value] in condition.values) != condition.negated
                if isinstance(condition, CategorySet)
                else condition.matches_value(value)
                for condition in conditions
            )
            for value in values.tolist()
        ],
        np.bool_,
    )
