"""The decision tables of a rule set, and the FEEL expression of each of its result columns."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rulewood.core.output_columns import ColumnRole, OutputColumn, list_predictor_columns
from rulewood.core.result import ScoringResult
from rulewood.core.schema import Schema
from rulewood.errors import ModelError
from rulewood.exchange.dmn.cells import convert_condition, create_equality_tests
from rulewood.exchange.dmn.document import DmnDocument, TypedExpression
from rulewood.exchange.dmn.vocabulary import NULL, TRUE, create_literal
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import ScalarType
from rulewood.flows.predictor_call import create_column_getter
from rulewood.policy.steps import TableHitPolicy
from rulewood.rules.conditions import Condition, intersect_conditions
from rulewood.rules.rule import Rule
from rulewood.rules.ruleset import RuleSet

MAX_SCORE_COUNT = 20_000


def convert_conditions(
    conditions: Sequence[Condition], read_feature: Callable[[str], TypedExpression]
) -> dict[Expression, Expression | None]:
    """Return the tests of `conditions` by input expression."""
    cells: dict[Expression, Expression | None] = {}
    for condition in conditions:
        node, scalar_type = read_feature(condition.feature)
        while node in cells:  # Two names can stand for one value, which then needs two columns.
            node = Expression(NodeKind.IF, (TRUE, node, NULL))
        cells[node] = convert_condition(condition, scalar_type)
    return cells


def write_rule_set(
    document: DmnDocument,
    prefix: str,
    rule_set: RuleSet,
    schema: Schema,
    features: Mapping[str, TypedExpression],
) -> dict[str, Expression]:
    """Add the tables of `rule_set`, whose names start with `prefix`, and return its result columns."""
    columns = list_predictor_columns(schema, rule_set)
    cells = [convert_conditions(rule.conditions, features.__getitem__) for rule in rule_set.rules]
    if not rule_set.has_score:
        outcomes = _list_outcomes(
            rule_set.create_single_rule_scorer(schema).per_rule_result, columns, rule_set, schema
        )
        names, hit_policy = [column.name for column in columns], TableHitPolicy(rule_set.hit_policy)
        results = document.add_sparse_table(
            f"{prefix}rules", hit_policy, names, list(zip(cells, outcomes, strict=True))
        )
        return dict(zip(names, results, strict=True))
    points = [float(rule.points or 0) for rule in rule_set.rules]
    rows = [(tests, [create_literal(number)]) for tests, number in zip(cells, points, strict=True)]
    rows += [({}, [create_literal(0.0)])] * all(cells)  # The sum of no rules would be null.
    (score,) = document.add_sparse_table(f"{prefix}points", TableHitPolicy.COLLECT_SUM, ["points"], rows)
    # A table, unlike the formula, gives the same last digit in every engine, which a threshold can depend on.
    scores = _list_possible_scores(rule_set)
    columns = [column for column in columns if column.role is not ColumnRole.SCORE]
    result = rule_set.create_points_scorer(schema).build_result_from_scores(np.array(scores))
    score_rows = [
        ({score: create_equality_tests([number])}, outcome)
        for number, outcome in zip(scores, _list_outcomes(result, columns, rule_set, schema), strict=True)
    ]
    names = [column.name for column in columns]
    results = document.add_sparse_table(f"{prefix}probabilities", TableHitPolicy.UNIQUE, names, score_rows)
    return dict(zip(names, results, strict=True)) | {"score": score}


def _list_possible_scores(rule_set: RuleSet) -> list[float]:
    """List every integer between a lower and an upper bound of the score."""
    low = high = 0
    for group in _group_exclusive_rules(rule_set):
        points = [rule.points or 0 for rule in group] + [0] * bool(group[0].conditions)
        low, high = low + min(points), high + max(points)
    if high - low >= MAX_SCORE_COUNT:
        raise ModelError(
            f"DMN export lists the probability of each score, but the scores range from {low:,} to {high:,}, "
            f"which is more than the limit of {MAX_SCORE_COUNT:,}."
        )
    return list(map(float, range(low, high + 1)))


def _group_exclusive_rules(rule_set: RuleSet) -> list[list[Rule]]:
    """Group consecutive rules, such as the bins of one feature, of which at most one can hold."""
    groups: list[list[Rule]] = []
    for rule in rule_set.rules:
        if groups and len(groups[-1]) < 100 and all(_are_exclusive(rule, other) for other in groups[-1]):
            groups[-1].append(rule)
        else:
            groups.append([rule])
    return groups


def _are_exclusive(first: Rule, second: Rule) -> bool:
    """Return whether two rules have disjoint conditions on some feature."""
    return any(
        convert_condition(intersect_conditions(condition, other), ScalarType.NUMBER) is None
        for condition in first.conditions
        for other in second.conditions
        if condition.feature == other.feature
    )


def _list_outcomes(
    result: ScoringResult, columns: Sequence[OutputColumn], rule_set: RuleSet, schema: Schema
) -> list[tuple[Expression, ...]]:
    """List the constants of `columns` for each row of `result`."""

    def create_constant(column: OutputColumn, number: float) -> Expression:
        if column.role is ColumnRole.PREDICTION:
            return create_literal(schema.labels[int(number)])
        return create_literal(
            float(rule_set.rules[int(number)].id if column.role is ColumnRole.RULE else number)
        )

    constants = (
        [create_constant(column, number) for number in create_column_getter(column)(result).tolist()]
        for column in columns
    )
    return list(zip(*constants, strict=True))
