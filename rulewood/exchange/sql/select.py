"""SQL for the output columns of `predict`.

A rule set has few possible results: one per rule, or one per score. The model's scorer precomputes each
result and its band, and the SQL only selects among them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from rulewood.core.output_columns import (
    OUT_OF_RANGE_COLUMN,
    SCORE_COLUMN,
    UNSEEN_COLUMN,
    ColumnRole,
    format_probability_column,
)
from rulewood.core.result import PolicyDecision
from rulewood.errors import ModelError
from rulewood.exchange.computed_steps import has_computed_steps, reject_computed_steps
from rulewood.exchange.respellings import AMBIGUOUS_SOURCE, list_non_approvals, list_unguarded_inputs
from rulewood.exchange.sql.case_expressions import RuleSqlBuilder, build_case_expression, build_name_list
from rulewood.exchange.sql.dialects import SqlDialect, get_dialect, join_terms
from rulewood.exchange.sql.field_encoding import build_number_check
from rulewood.exchange.sql.flow_query import build_flow_query
from rulewood.exchange.sql.predicates import ColumnPredicateBuilder
from rulewood.model import Model
from rulewood.policy.bands import list_result_fields
from rulewood.policy.decisions import list_policy_decisions
from rulewood.policy.definition import REFER, Policy
from rulewood.policy.fallback import (
    MISSING_VALUE,
    OUT_OF_RANGE,
    UNSEEN_CATEGORY,
    FallbackTrigger,
    list_fallback_checks,
)
from rulewood.rules.matcher import RuleMatcher
from rulewood.rules.ruleset import RuleSet
from rulewood.scoring import build_decision_frame, build_result_columns, resolve_name_conflicts

_MAX_SCORE_RANGE = 5_000_000
_FALLBACK_PREDICATES: dict[FallbackTrigger, Callable[[ColumnPredicateBuilder], str]] = {
    MISSING_VALUE: lambda column: column.missing_predicate,
    UNSEEN_CATEGORY: lambda column: column.unseen_predicate,
    OUT_OF_RANGE: lambda column: column.out_of_range_predicate,
}


class _ResultTable(NamedTuple):
    """All possible results of a rule set, and the SQL that selects among them."""

    rows: pl.DataFrame
    build_selection: Callable[[Sequence[str]], str]
    """Takes one SQL value per row of `rows`, and returns SQL that selects the value for an input row."""
    formulas: dict[str, str]
    """SQL for the columns that are computed rather than selected."""


def to_sql(model: Model, dialect: str, table: str) -> str:
    """Export a rule set model, or a flow whose models are rule sets, as a SELECT statement.

    Args:
        model: The model or flow.
        dialect: "sqlite", "postgresql", "mysql" or "duckdb".
        table: The input table or view, optionally qualified by a schema.

    Returns:
        A query for the columns of `table`, followed by those of `predict` without reasons.

    Raises:
        OptionError: If `dialect` is unknown.
        ModelError: If a model is not a rule set, or SQL cannot express a step or an output.
    """
    schema = model.schema
    features = (*schema.features, *schema.protected, *model.inputs, *[schema.target] * (not model.is_flow))
    input_names = [*(feature.name for feature in features), *model.provenance.data.get("left_out", ())]
    return build_query(model, get_dialect(dialect), table, input_names)[0]


def build_query(
    model: Model, dialect: SqlDialect, table: str, input_names: list[str]
) -> tuple[str, dict[str, str]]:
    """Return the query of `to_sql`, and the new name of each output that is in `input_names`."""
    alias = dialect.quote_identifier("t")
    from_clause = f"FROM {dialect.quote_table(table)} AS {alias}"
    if has_computed_steps(model):
        with_clause, columns, last_clause = build_flow_query(model, dialect, from_clause)
    else:
        with_clause, columns = "", _build_column_expressions(model, dialect, "t")
        last_clause = f"WHERE {build_number_check(model.inputs, dialect, 't')}"
    renamed = resolve_name_conflicts(list(columns), input_names)
    select_items = (
        f"{sql} AS {dialect.quote_identifier(renamed.get(name, name))}" for name, sql in columns.items()
    )
    setup_comment = (
        f"/* For many rules, first run {dialect.setup_statement} */ " if dialect.setup_statement else ""
    )
    select_clause = ",\n  ".join([f"SELECT {setup_comment}{alias}.*", *select_items])
    return f"{with_clause}{select_clause}\n{from_clause}\n{last_clause}\n", renamed


def number_check(model: Model, dialect: str, alias: str = "t") -> str:
    """Build a WHERE condition that aborts the query at an invalid number, and is otherwise true.

    Without it, the expressions from `column_expressions` treat an invalid number as missing.

    Args:
        model: The model whose numeric inputs are checked.
        dialect: A key of `DIALECTS`.
        alias: The alias of the input table in the query.

    Raises:
        OptionError: If `dialect` is unknown.
    """
    return build_number_check(model.inputs, get_dialect(dialect), alias)


def column_expressions(model: Model, dialect: str, alias: str = "t") -> dict[str, str]:
    """Build a SQL expression for each output column of `predict`, except the reasons.

    Args:
        model: A rule set model without derived features or a computed policy.
        dialect: A key of `DIALECTS`.
        alias: The alias of the input table in the query.

    Returns:
        The expressions by column name. Each depends only on the current row of `alias`.

    Raises:
        OptionError: If `dialect` is unknown.
        ModelError: If the model is not a rule set, or SQL cannot express it.
    """
    reject_computed_steps(model, "One SQL expression per column")
    return _build_column_expressions(model, get_dialect(dialect), alias)


def _build_column_expressions(model: Model, sql_dialect: SqlDialect, alias: str) -> dict[str, str]:
    """Build the result of `column_expressions` for a model that has no computed steps."""
    rule_set = model.require_rule_set("SQL export")
    rule_builder = RuleSqlBuilder(
        rule_set.get_input_features(model.schema),
        [rule.conditions for rule in rule_set.rules],
        sql_dialect,
        alias,
    )
    if rule_set.has_score:
        result_table = _build_score_table(model, rule_set, rule_builder, sql_dialect)
    else:
        result = rule_set.create_single_rule_scorer(model.schema).per_rule_result
        result_table = _ResultTable(
            pl.DataFrame(build_result_columns(model, result)), rule_builder.build_first_match, {}
        )
    columns = {
        series.name: result_table.formulas.get(series.name)
        or _build_column_expression(series, result_table.build_selection, sql_dialect)
        for series in result_table.rows
    }
    column_builders = rule_builder.column_builders
    if policy := model.policy:
        policy_builder = RuleSqlBuilder(
            policy.fields, [rule.conditions for rule in policy.rules], sql_dialect, alias
        )
        column_builders = [*column_builders, *policy_builder.column_builders]
        build_decision = _create_decision_selector(
            model, policy, result_table, policy_builder.predicates, column_builders
        )
        columns |= _build_decision_columns(model, policy, build_decision, column_builders, sql_dialect)
    for column, trigger in (UNSEEN_COLUMN, UNSEEN_CATEGORY), (OUT_OF_RANGE_COLUMN, OUT_OF_RANGE):
        if column in model.output_columns:
            columns[column.name] = _build_flag_expression(trigger, column_builders, sql_dialect)
    return {name: columns[name] for name, role, _ in model.output_columns if role is not ColumnRole.REASON}


def _build_decision_columns(
    model: Model,
    policy: Policy,
    build_decision: Callable[[Sequence[str]], str],
    column_builders: Sequence[ColumnPredicateBuilder],
    dialect: SqlDialect,
) -> dict[str, str]:
    """Build SQL for the policy's columns. An approval of a row with an ambiguous spelling is referred."""
    decisions = list_policy_decisions(policy, model.input_features, model.schema.labels)
    referral_predicates = []
    if indexes := list_unguarded_inputs(policy, model.input_features):
        non_approvals = list_non_approvals(policy)
        approval_flag = build_decision([str(int(item.decision not in non_approvals)) for item in decisions])
        is_ambiguous = join_terms("OR", [column_builders[index].ambiguous_predicate for index in indexes])
        referral_predicates.append(f"{is_ambiguous} AND {approval_flag} = 1")

    def build_selection(values: Sequence[str]) -> str:
        """Select the last of `values` for a referral, and otherwise that of the policy's decision."""
        branches = [(predicate, values[-1]) for predicate in referral_predicates]
        return build_case_expression(branches, build_decision(values[:-1]))

    frame = build_decision_frame([*decisions, PolicyDecision(REFER, AMBIGUOUS_SOURCE, (), True, ())])
    return {series.name: _build_column_expression(series, build_selection, dialect) for series in frame}


def _build_column_expression(
    values: pl.Series, build_selection: Callable[[Sequence[str]], str], dialect: SqlDialect
) -> str:
    """Build SQL that selects one of `values`, cast to a double if they are floats."""
    value_list = values.to_list()
    literals = {value: dialect.format_literal(value) for value in set(value_list)}
    expression = build_selection([literals[value] for value in value_list])
    return f"CAST({expression} AS {dialect.double_type})" if values.dtype.is_float() else expression


def _build_score_table(
    model: Model, rule_set: RuleSet, rule_builder: RuleSqlBuilder, dialect: SqlDialect
) -> _ResultTable:
    """Build the result table of a `sum` rule set, with one row per integer score in its range."""
    scorer, scale, format_number = (
        rule_set.create_points_scorer(model.schema),
        rule_set.scale,
        dialect.format_number,
    )
    assert scale is not None
    points = [rule.points or 0 for rule in rule_set.rules]
    min_score, max_score = (
        sum(min(rule_points, 0) for rule_points in points),
        sum(max(rule_points, 0) for rule_points in points),
    )
    if max_score - min_score > _MAX_SCORE_RANGE:
        raise ModelError(f"SQL takes scores that span at most {_MAX_SCORE_RANGE:,} points.")
    terms = [
        build_case_expression([(test, str(rule_points))], "0")
        for test, rule_points in zip(rule_builder.predicates, points, strict=True)
    ]
    score = f"CAST({join_terms('+', terms)} AS {dialect.double_type})"

    def build_selection(values: Sequence[str]) -> str:
        """Build a CASE expression on the score, with one branch per run of equal `values`."""
        change_indexes = (index for index in range(1, len(values)) if values[index] != values[index - 1])
        return build_case_expression(
            ((f"{score} < {min_score + index}", values[index - 1]) for index in change_indexes), values[-1]
        )

    log2_odds = (
        f"({score} - {format_number(scale.base_score)}) / {format_number(scale.points_to_double)}"
        f" + {format_number(math.log2(scale.base_odds))}"
    )
    adverse_probability = (
        f"1 / (1 + POWER(2e0, {dialect.max_function}(-1000, {dialect.min_function}(1000, {log2_odds}))))"
    )
    adverse = scale.get_adverse_class(model.schema)
    formulas = {
        format_probability_column(label): f"({adverse_probability})"
        if label == adverse
        else f"(1 - {adverse_probability})"
        for label in scorer.labels
    }
    result = scorer.build_result_from_scores(np.arange(min_score, max_score + 1, dtype=np.float64))
    return _ResultTable(
        pl.DataFrame(build_result_columns(model, result)),
        build_selection,
        formulas | {SCORE_COLUMN.name: score},
    )


def _create_decision_selector(
    model: Model,
    policy: Policy,
    result_table: _ResultTable,
    rule_predicates: Sequence[str],
    column_builders: Sequence[ColumnPredicateBuilder],
) -> Callable[[Sequence[str]], str]:
    """Create a function that takes one SQL value per policy decision and returns SQL that selects one."""
    (band_field,) = (
        field for field in list_result_fields(model) if field.name == policy.bands[0].conditions[0].feature
    )
    matcher = RuleMatcher(
        [band_field], [band.conditions for band in policy.bands], [range(len(policy.bands))]
    )
    band_values = np.array(result_table.rows[band_field.name].to_physical(), np.float64, ndmin=2)
    band_decision_indexes = (matcher.match_block(band_values)[0] + len(rule_predicates)).tolist()
    checks = list_fallback_checks(policy, model.input_features)

    def build_decision(values: Sequence[str]) -> str:
        """Select among `values`, in order of precedence: policy rules, fallback, then bands."""

        def apply_fallback(value: str, rule_index: int | None) -> str:
            """Wrap `value` in the fallback checks that apply after the policy rule at `rule_index`."""
            fallback_branches = (
                (
                    _FALLBACK_PREDICATES[check.trigger](column_builders[check.input_index]),
                    values[check.decision_index],
                )
                for check in checks
                if check.applies_after(rule_index)
            )
            return build_case_expression(fallback_branches, value)

        band_expression = apply_fallback(
            result_table.build_selection([values[band] for band in band_decision_indexes]), None
        )
        return build_case_expression(
            (
                (predicate, apply_fallback(values[index], index))
                for index, predicate in enumerate(rule_predicates)
            ),
            band_expression,
        )

    return build_decision


def _build_flag_expression(
    trigger: FallbackTrigger, column_builders: Sequence[ColumnPredicateBuilder], dialect: SqlDialect
) -> str:
    """Build SQL for the comma-separated names of the features that match `trigger`, or NULL if none."""
    predicates_by_name: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for builder in column_builders:
        if trigger.applies_to(builder.feature, False):
            predicates_by_name[builder.feature.name][_FALLBACK_PREDICATES[trigger](builder)] = None
    return build_name_list(predicates_by_name, dialect)
