"""Warnings about policy statements that are valid but probably unintended."""

import re
from collections.abc import Iterator

from rulewood.core.schema import Schema
from rulewood.core.trained_model import TrainedModel
from rulewood.errors import format_suggestion
from rulewood.policy.definition import Policy
from rulewood.rules.language.syntax import (
    get_child_tokens,
    get_token_text,
    parse_number_token,
    parse_statements,
)

_APPROVAL_RATE_TOLERANCE = 0.02


def lint_policy(policy: Policy | None, model: TrainedModel) -> list[str]:
    """Return the warnings for `policy` on `model`, or an empty list if `policy` is None."""
    return (
        [
            *_iter_unseen_category_warnings(policy, model.schema),
            *_iter_field_name_warnings(policy, model),
            *_iter_approval_rate_warnings(policy, model),
        ]
        if policy
        else []
    )


def _iter_unseen_category_warnings(policy: Policy, schema: Schema) -> Iterator[str]:
    """Yield a warning for each category that `policy` names and no training row has."""
    schemas = [*(step.pinned.model.schema for step in policy.model_steps), schema]
    features = [feature for item in schemas for feature in item.features if feature.can_be_unseen]
    for field in policy.fields:
        if trained_features := [feature for feature in features if feature.name == field.name]:
            feature = trained_features[-1]
            categories = dict.fromkeys(value for item in trained_features for value in item.categories)
            category_keys = set(map(feature.get_category_key, categories))
            for value in field.categories:
                if feature.get_category_key(value) not in category_keys:
                    suggestion = format_suggestion(value, categories)
                    yield f"No training row has {field.name} = {value!r}. {suggestion}"


def _iter_field_name_warnings(policy: Policy, model: TrainedModel) -> Iterator[str]:
    """Yield a warning for each unquoted category in a model's policy that is also another field's name."""
    fields = (*model.schema.features, *policy.fields) if model.body.has_prediction else ()
    names = {field.name for field in fields if not field.is_numeric}
    for field in policy.fields:
        trained_categories = model.schema[field.name].categories if field.name in model.schema else ()
        for value in sorted(names.intersection(field.categories).difference(trained_categories)):
            if re.search(
                rf"(?<!\w){re.escape(field.name)}\s*[!=]?=\s*{re.escape(value)}(?!\w)", policy.source
            ):
                yield (
                    f"{field.name} is compared with the text {value!r}, and not with that field. "
                    "Put the word in backticks for the field, or in double quotes for the text."
                )


def _iter_approval_rate_warnings(policy: Policy, model: TrainedModel) -> Iterator[str]:
    """Yield a warning if tied probabilities keep the cut-off from reaching the target approval rate."""
    if "cutoff" not in policy.source.lower():
        return
    rates = [row["approval_rate"] for row in model.provenance.data.get("cut_offs", ())]
    for method, *arguments in (
        get_child_tokens(statement)
        for statement in parse_statements(policy.source)
        if statement.data == "cutoff"
    ):
        if get_token_text(method).lower().startswith("approval"):
            target_rate = parse_number_token(arguments[0])
            actual_rate = max((rate for rate in rates if rate <= target_rate + 1e-9), default=target_rate)
            if target_rate - actual_rate > _APPROVAL_RATE_TOLERANCE:
                next_rate = min((rate for rate in rates if rate > target_rate), default=1)
                yield (
                    f"The cut-off approves {actual_rate:.1%} of the training rows, not {target_rate:.1%}, "
                    f"as many rows have the same probability. A looser one would approve {next_rate:.1%}."
                )
