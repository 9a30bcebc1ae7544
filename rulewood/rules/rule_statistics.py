"""Per-rule statistics: support, confidence and lift."""

from dataclasses import dataclass

from rulewood.core.schema import Schema
from rulewood.rules.language.formatting import format_rules
from rulewood.rules.rule import Rule
from rulewood.rules.ruleset import RuleSet


@dataclass(frozen=True, slots=True)
class RuleSummary:
    """A rule's text, outcome and training statistics."""

    id: int
    text: str
    prediction: str | None
    probabilities: dict[str, float]
    value: float | None
    points: int | None
    row_count: float
    """The total weight of the training rows that the rule fired for."""
    counts: dict[str, float]
    support: float | None
    """`row_count` as a fraction of all training rows."""
    confidence: float | None
    """The fraction of `row_count` in the predicted class, or in the adverse class for a `sum` rule set."""
    lift: float | None
    """`confidence` divided by that class's fraction of all training rows."""


def list_rules(rule_set: RuleSet, schema: Schema) -> list[RuleSummary]:
    """Return a summary of each rule in `rule_set`, in order."""
    rules_with_texts = zip(rule_set.rules, format_rules(rule_set.rules, schema), strict=True)
    return [_summarize_rule(rule, text, rule_set, schema) for rule, text in rules_with_texts]


def _summarize_rule(rule: Rule, text: str, rule_set: RuleSet, schema: Schema) -> RuleSummary:
    """Compute the statistics of `rule` from its counts and the class totals of `rule_set`."""
    probabilities = dict(zip(schema.labels, rule.probabilities, strict=False))
    counts = dict(zip(schema.labels, rule.counts, strict=False))
    prediction = max(probabilities, key=probabilities.__getitem__, default=None)
    totals, scale = rule_set.class_totals, rule_set.scale
    reference_class = prediction or (scale.get_adverse_class(schema) if scale else schema.positive)
    row_count, total_count = float(sum(rule.counts)), sum(totals)
    confidence = lift = None
    if reference_class is not None and row_count:
        confidence = counts[reference_class] / row_count
        if total_count and (class_total := totals[schema.labels.index(reference_class)]):
            lift = confidence * total_count / class_total
    return RuleSummary(
        id=rule.id,
        text=text,
        prediction=prediction,
        probabilities=probabilities,
        value=rule.value,
        points=rule.points,
        row_count=row_count,
        counts=counts,
        support=row_count / total_count if total_count else None,
        confidence=confidence,
        lift=lift,
    )
