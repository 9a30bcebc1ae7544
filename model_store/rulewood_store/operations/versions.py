"""Load a stored version, and list its rules."""

from dataclasses import dataclass

from rulewood.errors import ModelError
from rulewood.model import Model
from rulewood.rules.rule_statistics import RuleSummary, list_rules
from rulewood.rules.ruleset import HitPolicy
from rulewood_store.registry.versions import Version
from rulewood_store.store import Store


@dataclass(frozen=True)
class RuleListResult:
    """The rules of a version, with their training statistics."""

    version: Version
    hit_policy: HitPolicy
    rules: list[RuleSummary]
    flow: Model | None = None
    """The model if it is a flow. Its steps and rules are in its `policy`, and `rules` is empty."""


def load_version(store: Store, model: str) -> tuple[Version, Model]:
    """Resolve a reference once and load that version, so the two match even if an alias moves.

    Args:
        store: The model store.
        model: A model name for its live version, `NAME@VERSION` or `NAME@ALIAS`.

    Returns:
        The version's metadata and its model.

    Raises:
        NotFoundError: If `model` names no version.
    """
    version = store.version(model)
    return version, store.load(str(version))


def list_version_rules(store: Store, model: str) -> RuleListResult:
    """List the rules of a stored version.

    Args:
        store: The model store.
        model: A reference to the version.

    Returns:
        The version, its hit policy and its rules.

    Raises:
        ModelError: If the model is neither a rule set nor a flow.
    """
    version, loaded_model = load_version(store, model)
    if loaded_model.is_flow:
        return RuleListResult(version, HitPolicy.FIRST, [], loaded_model)
    if (rule_set := loaded_model.rule_set) is None:
        raise ModelError(f"{model} is a {version.algorithm} model, which has no rules.")
    return RuleListResult(version, rule_set.hit_policy, list_rules(rule_set, loaded_model.schema))
