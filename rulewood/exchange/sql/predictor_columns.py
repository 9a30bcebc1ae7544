"""SQL for the result columns of a rule set whose inputs are already encoded."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rulewood.core.output_columns import SCORE_COLUMN, list_predictor_columns
from rulewood.core.schema import Feature
from rulewood.errors import ModelError
from rulewood.exchange.sql.case_expressions import (
    RuleSqlBuilder,
    build_case_expression,
    build_lookup_expression,
)
from rulewood.exchange.sql.dialects import join_terms
from rulewood.exchange.sql.staged_query import StagedQuery
from rulewood.flows.predictor_call import create_column_getter
from rulewood.policy.definition import FlowModel
from rulewood.rules.atoms import build_boxes
from rulewood.rules.ruleset import RuleSet, get_rule_set

_MAX_SCORE_RANGE = 20_000


def build_predictor_columns(
    query: StagedQuery, model: FlowModel, inputs: Sequence[str], gate: str = "1"
) -> dict[str, str]:
    """Add a column for each result of `model`, as `create_column_getter` gives it, and return them by name.

    The scorer computes every possible result, and the SQL selects one, or NULL unless `gate` is 1.

    Raises:
        ModelError: If `model` is not a rule set, or its scores have too wide a range.
    """
    dialect, schema, step_name = query.dialect, model.schema, query.step_name
    if (rule_set := get_rule_set(model.body)) is None:
        raise ModelError(
            f"SQL export requires rule sets, but {step_name!r} is a {model.provenance.algorithm} model."
        )
    features, rules = rule_set.get_input_features(schema), rule_set.rules
    builder = RuleSqlBuilder(features, [rule.conditions for rule in rules], dialect, encoded_columns=inputs)
    if rule_set.has_score:
        first_index, last_index = _compute_score_range(rule_set, features)
        if last_index - first_index > _MAX_SCORE_RANGE:
            raise ModelError(
                f"SQL takes scores that span at most {_MAX_SCORE_RANGE:,} points, and {step_name!r} spans "
                f"{last_index - first_index:,}."
            )
        terms = [
            build_case_expression([(test, str(rule.points or 0))], "0")
            for test, rule in zip(builder.predicates, rules, strict=True)
        ]
        index_sql, scores = join_terms("+", terms), np.arange(first_index, last_index + 1, dtype=np.float64)
        result = rule_set.create_points_scorer(schema).build_result_from_scores(scores)
    else:
        first_index, index_sql = 0, builder.build_first_match(list(map(str, range(len(rules)))))
        result = rule_set.create_single_rule_scorer(schema).per_rule_result
    index = query.add_number_column(f"CASE WHEN {gate} = 1 THEN {index_sql} END", "match")
    columns = {}
    for column in list_predictor_columns(schema, model.body):
        literals = list(map(dialect.format_number, create_column_getter(column)(result).tolist()))
        sql = index if column == SCORE_COLUMN else build_lookup_expression(index, literals, first_index)
        columns[column.name] = query.add_number_column(sql, column.name[:12])
    return columns


def _compute_score_range(rule_set: RuleSet, features: Sequence[Feature]) -> tuple[int, int]:
    """Bound the score of a `sum` rule set. The bounds are exact if each rule tests one feature."""
    atoms, boxes = build_boxes(features, [rule.conditions for rule in rule_set.rules])
    points_by_feature: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    alternatives = []
    for box, rule in zip(boxes, rule_set.rules, strict=True):
        if len(box) == 1:
            ((input_index, mask),) = box.items()
            points_by_feature[input_index].append((mask, rule.points or 0))
        else:
            alternatives.append([rule.points or 0, *[0] * bool(box)])
    alternatives += (
        [
            sum(points for mask, points in items if mask >> bit & 1)
            for bit in range(atoms[index].atom_count + 1)
        ]
        for index, items in points_by_feature.items()
    )
    return sum(map(min, alternatives)), sum(map(max, alternatives))
