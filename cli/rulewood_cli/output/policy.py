"""Format a model's decision policy and its cut-off table."""

from rulewood.audit.decision_list import build_policy_table, list_clause_decisions
from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.output_columns import format_probability_column
from rulewood.core.values import format_exact_number
from rulewood.evaluation.cutoffs import (
    OUTCOME_RATE_TITLES,
    apply_holdout_bad_rates,
    apply_holdout_overrides,
    get_outcome_rate_key,
)
from rulewood.explain.decision_metrics import get_override_weights
from rulewood.model import Model
from rulewood.policy.lint import lint_policy
from rulewood_cli.output.flows import print_flow, serialize_flow
from rulewood_cli.output.messages import format_messages
from rulewood_cli.output.terminal import JsonObject, print_message, print_table, print_warnings

_PRINTED_APPROVAL_RATES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


def serialize_policy(model: Model) -> JsonObject:
    """Return the JSON of a model's policy, protected columns and cut-off table."""
    is_computed = bool(model.policy and model.policy.is_computed)
    return {
        "policy": model.policy.source if model.policy else None,
        "policy_warnings": format_messages(lint_policy(model.policy, model)),
        **(serialize_flow(model) if is_computed else {"clauses": _serialize_clauses(model)}),
        "protected": [feature.name for feature in model.schema.protected],
        "cut_offs": _get_cutoff_table(model)[1],
    }


def _serialize_clauses(model: Model) -> list[JsonObject]:
    """Return the JSON of the rules and bands of a policy that is not computed."""
    return [
        {"decided_by": clause.decided_by, "decision": clause.decision, "outputs": dict(clause.outputs)}
        for clause in list_clause_decisions(model)
    ]


def print_policy(model: Model) -> None:
    """Print a model's policy and its warnings, the protected columns and a sample of the cut-off table."""
    if model.policy and model.policy.is_computed:
        print_flow(model)
    elif model.policy:
        print_table(*build_policy_table(model))
        print_message()
    print_warnings(lint_policy(model.policy, model))
    if model.schema.protected:
        print_message(f"Protected: {', '.join(feature.name for feature in model.schema.protected)}.\n")
    sample_description, cutoff_table = _get_cutoff_table(model)
    if not cutoff_table or (model.policy and not model.policy.bands):  # With ELSE, no cut-off applies.
        return
    nearest_rows = [
        min(cutoff_table, key=lambda row: abs(row["approval_rate"] - rate))
        for rate in _PRINTED_APPROVAL_RATES
    ]
    distinct_rows = {row["cut_off"]: row for row in nearest_rows}.values()
    rate_key, favorable = get_outcome_rate_key(cutoff_table), model.schema.favorable
    print_table(
        [
            f"Approve where {format_probability_column(infer_adverse_class(model.schema))} is below"
            if favorable is None
            else f"Approve where {format_probability_column(favorable)} is at least",
            "Approval rate",
            f"{OUTCOME_RATE_TITLES[rate_key]}, {sample_description}",
        ],
        [
            (format_exact_number(row["cut_off"]), f"{row['approval_rate']:.1%}", f"{row[rate_key]:.1%}")
            for row in distinct_rows
        ],
    )
    print_message()


def _get_cutoff_table(model: Model) -> tuple[str, list[dict[str, float]]]:
    """Return which rows the bad rates come from, and the table. Held-out rows are preferred."""
    training_table = model.provenance.data.get("cut_offs", [])
    evaluation = model.provenance.evaluation
    weights = get_override_weights(evaluation, model.schema.labels, model.policy)
    # With ELSE the rules decide every row, so the table describes the model alone.
    if training_table and weights is not None and model.policy and model.policy.bands:
        return "held-out rows", apply_holdout_overrides(training_table, weights, model.schema)
    qualifier = ", before policy rules" if model.policy and model.policy.rules else ""
    if holdout_table := evaluation.get("cut_offs"):
        return f"held-out rows{qualifier}", apply_holdout_bad_rates(training_table, holdout_table)
    return f"training rows{qualifier}", training_table
