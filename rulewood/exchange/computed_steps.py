"""Refusal of the exports that cannot represent a model's expressions."""

from rulewood.errors import ModelError, format_list
from rulewood.model import Model


def has_computed_steps(model: Model) -> bool:
    """Return whether `model` is a flow, has a computed policy, or has derived features."""
    return bool(model.derivation or (model.policy and model.policy.is_computed))


def reject_computed_steps(model: Model, operation: str, includes_policy: bool = True) -> None:
    """Raise ModelError, naming the steps, if `operation` would omit what `model` computes.

    Args:
        model: The model to export.
        operation: The subject of the error message, such as "PMML".
        includes_policy: Whether the export contains the policy of a trained model.
    """
    policy = model.policy
    if model.is_flow:
        subject = "a flow"
    elif model.derivation:
        subject = f"the derived features {format_list([step.name for step in model.derivation.steps])}"
    elif not (includes_policy and policy and policy.is_computed):
        return
    elif names := [
        *(step.name for step in policy.steps),
        *(name for clause in (*policy.rules, *policy.bands) for name, _ in clause.computed_outputs),
        *(name for name, _ in policy.outputs),
    ]:
        subject = f"the policy's computed values {format_list(list(dict.fromkeys(names)))}"
    else:
        subject = "a policy with ELSE, a rule's own REASON, or a date, boolean, text or bounded FIELD"
    raise ModelError(f"{operation} cannot represent {subject}. The json, sql and xlsx formats can.")
