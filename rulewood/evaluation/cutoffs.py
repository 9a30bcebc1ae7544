"""Cut-off tables: the approval rate and bad rate at each probability threshold."""

from collections.abc import Mapping, Sequence

import numpy as np

from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.schema import Schema
from rulewood.evaluation.outcomes import LabeledPredictions
from rulewood.stats.thresholds import find_shortest_decimal
from rulewood.utils.array_types import FloatArray

_STEP_COUNT = 200
OUTCOME_RATE_TITLES = {"bad_rate": "Bad rate", "response_rate": "Response rate"}


def get_outcome_rate_key(table: Sequence[Mapping[str, float]]) -> str:
    """Return the key of `OUTCOME_RATE_TITLES` that the rows of `table` have."""
    return "response_rate" if table and "response_rate" in table[0] else "bad_rate"


def _get_rate_class(schema: Schema) -> tuple[str | None, str]:
    """Return the class whose rate a cut-off table gives, or None if it is unknown, and the rate's key."""
    return (
        (infer_adverse_class(schema), "bad_rate")
        if schema.favorable is None
        else (schema.favorable, "response_rate")
    )


def build_cut_off_table(outcomes: LabeledPredictions, schema: Schema) -> list[dict[str, float]]:
    """Return a row of `cut_off`, `approval_rate` and `bad_rate` for about every 0.5% of the weight.

    Rows with an adverse probability below the cut-off are approved. The table is empty if the adverse class
    is unknown. With a favorable class, rows whose probability of it is at or above the cut-off are approved,
    and `response_rate` replaces `bad_rate`.
    """
    label, rate_key = _get_rate_class(schema)
    if label is None:
        return []
    class_index, is_favorable = schema.labels.index(label), schema.is_positive_favorable
    risks = outcomes.predictions[class_index] * (-1 if is_favorable else 1)
    is_in_class, weights = outcomes.targets == class_index, outcomes.weights
    distinct_risks, risk_indexes = np.unique(risks, return_inverse=True)
    approved_weight, class_weight = (
        np.bincount(risk_indexes, weights).cumsum(),
        np.bincount(risk_indexes, weights * is_in_class).cumsum(),
    )
    last_indexes = (
        np.searchsorted(
            approved_weight, approved_weight[-1] * np.arange(1, _STEP_COUNT) / _STEP_COUNT, "right"
        )
        - 1
    )
    return [
        {
            "cut_off": _find_cut_off(*sorted(abs(distinct_risks[index : index + 2]))),
            "approval_rate": float(approved_weight[index] / approved_weight[-1]),
            rate_key: float(class_weight[index] / approved_weight[index]),
        }
        for index in np.unique(last_indexes.clip(0)).tolist()
        if index + 1 < len(distinct_risks)
    ]


def compute_bad_rates(outcomes: LabeledPredictions, schema: Schema) -> list[dict[str, float]]:
    """Return the bad or response rate by approval rate of held-out rows, up to an approval rate of 1.

    The cut-offs are omitted, because these rows were scored by fold models and not by the final model.
    """
    label, rate_key = _get_rate_class(schema)
    if label is None:
        return []
    overall_rate = float(np.average(outcomes.targets == schema.labels.index(label), weights=outcomes.weights))
    rows = [*build_cut_off_table(outcomes, schema), {"approval_rate": 1.0, rate_key: overall_rate}]
    return [{key: row[key] for key in ("approval_rate", rate_key)} for row in rows]


def apply_holdout_bad_rates(
    table: Sequence[Mapping[str, float]], held_out: Sequence[Mapping[str, float]]
) -> list[dict[str, float]]:
    """Return `table` with each outcome rate interpolated from `held_out` at the same approval rate."""
    rate_key = get_outcome_rate_key(held_out)
    approval_rates = np.array([0, *(row["approval_rate"] for row in held_out)])
    bad_fractions = approval_rates * [0, *(row[rate_key] for row in held_out)]
    return [
        {
            **row,
            rate_key: float(np.interp(row["approval_rate"], approval_rates, bad_fractions))
            / row["approval_rate"],
        }
        for row in table
    ]


def apply_holdout_overrides(
    table: Sequence[Mapping[str, float]], weights: FloatArray, schema: Schema
) -> list[dict[str, float]]:
    """Return `table` with the held-out rates of each cut-off after the policy rules and the fallback.

    Args:
        table: The result of `build_cut_off_table`. A cut-off that approves no row is omitted.
        weights: The result of `get_override_weights`.
        schema: The model's schema, with two classes.
    """
    label, rate_key = _get_rate_class(schema)
    class_index = schema.labels.index(str(label))
    if (class_index == 0) != schema.is_positive_favorable:
        weights = weights[..., ::-1]  # Order the groups by ascending risk.
    cumulative_weights = np.pad(weights, [(0, 0), (0, 0), (1, 0)]).cumsum(axis=2)
    quantiles = cumulative_weights.sum(axis=(0, 1)) / weights.sum()
    approved_weights = cumulative_weights[0] + cumulative_weights[1, :, -1:]
    rows = []
    for row in table:
        approved = [float(np.interp(row["approval_rate"], quantiles, curve)) for curve in approved_weights]
        if total := sum(approved):
            rows.append(
                {
                    **row,
                    "approval_rate": total / float(weights.sum()),
                    rate_key: approved[class_index] / total,
                }
            )
    return rows


def _find_cut_off(lower: float, upper: float) -> float:
    """Return the shortest decimal between two probabilities, below 1 if possible, as CUTOFF requires."""
    return find_shortest_decimal(lower, upper if upper < 1 else (lower + 1) / 2)
