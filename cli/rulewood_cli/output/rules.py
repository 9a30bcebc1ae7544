"""Format a model's rules."""

from collections.abc import Sequence

from rulewood.rules.rule_statistics import RuleSummary
from rulewood_cli.output.flows import serialize_flow
from rulewood_cli.output.terminal import JsonObject, format_number, print_table
from rulewood_cli.output.versions import serialize_version_id
from rulewood_store.operations import RuleListResult


def serialize_rule_list(result: RuleListResult) -> JsonObject:
    """Return the JSON of `rules`. The rules of a flow are its IF and ELSE statements."""
    if result.flow:
        document = serialize_flow(result.flow)
        rules = document.pop("clauses")
        return {
            **serialize_version_id(result.version),
            **document,
            "hit_policy": result.hit_policy,
            "rules": rules,
        }
    return {
        **serialize_version_id(result.version),
        "hit_policy": result.hit_policy,
        "rules": [
            {
                "id": rule.id,
                "text": rule.text,
                "prediction": rule.prediction,
                "probabilities": rule.probabilities,
                "value": rule.value,
                "points": rule.points,
                "rows": rule.row_count,
                "counts": rule.counts,
                "support": rule.support,
                "confidence": rule.confidence,
                "lift": rule.lift,
            }
            for rule in result.rules
        ],
    }


def print_rules(rules: Sequence[RuleSummary]) -> None:
    """Print one row for each rule, with its training statistics."""
    print_table(
        ["Id", "Rows", "Support", "Confidence", "Lift", "Rule"],
        [
            (
                str(rule.id),
                format_number(rule.row_count, ",.0f"),
                format_number(rule.support, ".1%"),
                format_number(rule.confidence, ".1%"),
                format_number(rule.lift, ".2f"),
                rule.text,
            )
            for rule in rules
        ],
    )
