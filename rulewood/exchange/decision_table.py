"""Export of a rule set as a decision table, with one row per rule and one column per input feature."""

from functools import cache

import polars as pl

from rulewood.core.output_columns import format_probability_column
from rulewood.exchange.computed_steps import reject_computed_steps
from rulewood.model import Model
from rulewood.rules.language.formatting import format_condition
from rulewood.rules.rule_statistics import list_rules
from rulewood.rules.ruleset import HitPolicy


def build_decision_table(model: Model) -> pl.DataFrame:
    """Build the decision table of a model's rule set, without its policy.

    Returns:
        One row per rule, with its conditions, outcome and statistics. A null in an `if FEATURE` column means
        that the rule does not test that feature.

    Raises:
        ModelError: If the model is not a rule set, or has derived features.
    """
    reject_computed_steps(model, "A CSV decision table", includes_policy=False)
    rule_set, schema = model.require_rule_set("A decision table"), model.schema
    summaries = list_rules(rule_set, schema)
    format_cached = cache(lambda condition: format_condition(condition, schema[condition.feature]))
    condition_texts = [
        {condition.feature: format_cached(condition) for condition in rule.conditions}
        for rule in rule_set.rules
    ]
    columns = [
        pl.Series("rule", [rule.id for rule in summaries]),
        pl.Series("hit_policy", [str(rule_set.hit_policy)] * len(summaries)),
        *(
            pl.Series(f"if {feature.name}", [texts.get(feature.name) for texts in condition_texts], pl.String)
            for feature in rule_set.get_input_features(schema)
        ),
    ]
    if rule_set.hit_policy is HitPolicy.SUM:
        columns.append(pl.Series("points", [rule.points for rule in summaries]))
    elif schema.labels:
        columns.append(pl.Series("prediction", [rule.prediction for rule in summaries]))
        columns += (
            pl.Series(format_probability_column(label), [rule.probabilities[label] for rule in summaries])
            for label in schema.labels
        )
    else:
        columns.append(pl.Series("value", [rule.value for rule in summaries], pl.Float64))
    columns += [
        pl.Series("rows", [rule.row_count for rule in summaries], pl.Float64),
        pl.Series("support", [rule.support for rule in summaries], pl.Float64),
        pl.Series("confidence", [rule.confidence for rule in summaries], pl.Float64),
        pl.Series("lift", [rule.lift for rule in summaries], pl.Float64),
    ]
    return pl.DataFrame(columns)
