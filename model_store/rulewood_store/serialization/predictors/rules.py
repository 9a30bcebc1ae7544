"""The row mapping for a rule set. A condition that several rules share, as tree paths do, is stored once."""

import math
from collections import defaultdict
from itertools import zip_longest
from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, Integer

from rulewood.core.schema import Schema
from rulewood.exchange.codec.rules import StoredRuleSetSettings
from rulewood.rules.conditions import CategorySet, Condition, Interval
from rulewood.rules.rule import Rule
from rulewood.rules.rule_statistics import list_rules
from rulewood.rules.ruleset import RuleSet
from rulewood_store.database.column_types import NAME_TYPE, TEXT_TYPE
from rulewood_store.serialization.text import from_json, to_json
from rulewood_store.serialization.version_rows import RowsByTable, content_table

rules_table = content_table(
    "rulewood_rules",
    ["rule"],
    Column("rule_id", BigInteger, nullable=False),
    Column("value", Double),
    Column("points", BigInteger),
    Column("text", TEXT_TYPE, nullable=False),
    Column("prediction", TEXT_TYPE),
    Column("training_rows", Double),
    Column("support", Double),
    Column("confidence", Double),
    Column("lift", Double),
)
rule_classes_table = content_table(
    "rulewood_rule_classes",
    ["rule", "class_code"],
    Column("probability", Double),
    Column("training_rows", Double),
)
rule_conditions_table = content_table(
    "rulewood_rule_conditions", ["rule", "place"], Column("condition_id", Integer, nullable=False)
)
conditions_table = content_table(
    "rulewood_conditions",
    ["condition_id"],
    Column("feature_name", TEXT_TYPE, nullable=False),
    Column("test", NAME_TYPE, nullable=False),
    Column("missing_passes", Boolean, nullable=False),
    Column("low", Double),
    Column("high", Double),
    Column("low_closed", Boolean),
    Column("high_closed", Boolean),
)
condition_values_table = content_table(
    "rulewood_condition_values",
    ["condition_id", "place"],
    Column("category", TEXT_TYPE),
    Column("special_code", Double),
)


def to_rows(predictor: RuleSet, schema: Schema) -> tuple[str, RowsByTable]:
    """Return the settings as JSON, and the rows of the rules, their class statistics and their conditions."""
    rows: RowsByTable = {
        table: []
        for table in (
            rules_table,
            rule_classes_table,
            rule_conditions_table,
            conditions_table,
            condition_values_table,
        )
    }
    condition_ids = _add_conditions(predictor, rows)
    for rule_index, (rule, summary) in enumerate(
        zip(predictor.rules, list_rules(predictor, schema), strict=True)
    ):
        statistics = (summary.row_count, summary.support, summary.confidence, summary.lift)
        rows[rules_table].append(
            (rule_index, rule.id, rule.value, rule.points, summary.text, summary.prediction, *statistics)
        )
        class_values = zip_longest(rule.probabilities, rule.counts)
        rows[rule_classes_table] += [
            (rule_index, class_code, *pair) for class_code, pair in enumerate(class_values)
        ]
        rows[rule_conditions_table] += [
            (rule_index, index, condition_ids[id(condition)])
            for index, condition in enumerate(rule.conditions)
        ]
    return to_json(StoredRuleSetSettings.from_rule_set(predictor)), rows


def from_rows(settings: str, rows: RowsByTable, schema: Schema) -> RuleSet:
    """Rebuild a rule set from the output of `to_rows`."""
    values_by_condition, conditions_by_rule = defaultdict(list), defaultdict(list)
    probabilities_by_rule, counts_by_rule = defaultdict(list), defaultdict(list)
    for condition_id, _, category, special_code in rows[condition_values_table]:
        values_by_condition[condition_id].append(special_code if category is None else category)
    conditions = [
        _decode_condition(row, tuple(values_by_condition.get(row[0], ()))) for row in rows[conditions_table]
    ]
    for rule_index, _, condition_id in rows[rule_conditions_table]:
        conditions_by_rule[rule_index].append(conditions[condition_id])
    for rule_index, _, probability, count in rows[rule_classes_table]:
        if probability is not None:
            probabilities_by_rule[rule_index].append(probability)
        if count is not None:
            counts_by_rule[rule_index].append(count)
    rules = tuple(
        Rule(
            rule_id,
            tuple(conditions_by_rule[rule_index]),
            tuple(probabilities_by_rule[rule_index]),
            value,
            points,
            tuple(counts_by_rule[rule_index]),
        )
        for rule_index, rule_id, value, points, *_ in rows[rules_table]
    )
    return from_json(settings, StoredRuleSetSettings).build_rule_set(rules)


def _add_conditions(rule_set: RuleSet, rows: RowsByTable) -> dict[int, int]:
    """Add each distinct condition to `rows` once. Return the `condition_id` for each `id(condition)`."""
    conditions = {id(condition): condition for rule in rule_set.rules for condition in rule.conditions}
    condition_ids: dict[int, int] = {}
    ids_by_repr: dict[str, int] = {}
    for object_id, condition in conditions.items():
        # Deduplicate by repr, because equality would merge 0.0 with -0.0.
        condition_ids[object_id] = condition_id = ids_by_repr.setdefault(repr(condition), len(ids_by_repr))
        if condition_id < len(rows[conditions_table]):
            continue
        if isinstance(condition, Interval):
            low, high = (
                None if condition.low == -math.inf else condition.low,
                None if condition.high == math.inf else condition.high,
            )
            bounds = (low, high, condition.low_closed, condition.high_closed)
            rows[conditions_table].append(
                (condition_id, condition.feature, "interval", condition.matches_missing, *bounds)
            )
            rows[condition_values_table] += [
                (condition_id, index, None, code) for index, code in enumerate(condition.special_codes)
            ]
        else:
            operator = "not in" if condition.negated else "in"
            rows[conditions_table].append(
                (condition_id, condition.feature, operator, condition.matches_missing, None, None, None, None)
            )
            rows[condition_values_table] += [
                (condition_id, index, value, None) for index, value in enumerate(condition.values)
            ]
    return condition_ids


def _decode_condition(row: tuple[Any, ...], values: tuple[Any, ...]) -> Condition:
    """Deserialize a row of `conditions_table`. `values` are its categories or special codes."""
    _, feature, operator, matches_missing, low, high, low_closed, high_closed = row
    if operator != "interval":
        return CategorySet(feature, values, operator == "not in", matches_missing)
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return Interval(feature, low, high, low_closed, high_closed, matches_missing, values)
