"""Export of a decision policy as PMML output fields. Precedence is policy rules, fallback, then bands."""

from collections.abc import Iterator, Mapping
from copy import deepcopy

from rulewood.core.output_columns import DECIDED_BY_COLUMN, DECISION_COLUMN
from rulewood.errors import ModelError
from rulewood.exchange.pmml.category_writer import build_ambiguity_expression
from rulewood.exchange.pmml.elements import XmlElement
from rulewood.exchange.pmml.field_writer import (
    PmmlFieldWriter,
    build_apply,
    build_computed_output,
    build_constant,
    build_field_ref,
    build_map_values,
    join_expressions,
)
from rulewood.exchange.respellings import AMBIGUOUS_SOURCE, list_non_approvals, list_unguarded_inputs
from rulewood.model import Model
from rulewood.policy.bands import list_result_fields
from rulewood.policy.definition import REFER, Policy, PolicyClause
from rulewood.policy.fallback import FALLBACK_SOURCE, MISSING_VALUE, FallbackCheck, list_fallback_checks

_MAX_CLAUSES = 200
"""Each clause adds a nesting level, and XML parsers allow at most 256 levels."""


def iter_policy_outputs(
    model: Model,
    policy: Policy,
    field_writer: PmmlFieldWriter,
    output_names: Mapping[str, str],
    refer_ambiguous: bool,
) -> Iterator[XmlElement]:
    """Yield the OutputField elements for `decided_by`, the decision and the policy's outputs.

    Args:
        model: The model to export.
        policy: The model's policy.
        field_writer: The document's field writer.
        output_names: The name of the output field that holds each result column.
        refer_ambiguous: Whether to refer, instead of approving, a value that may respell a category.

    Raises:
        ModelError: If there are more than `_MAX_CLAUSES` clauses, or an output mixes numbers and text.
    """
    rules = {f"policy rule {number}": rule for number, rule in enumerate(policy.rules, start=1)}
    bands = {f"band {number}": band for number, band in enumerate(policy.bands, start=1)}
    if len(rules) + len(bands) > _MAX_CLAUSES:
        raise ModelError(f"PMML cannot hold a policy of more than {_MAX_CLAUSES} rules and bands.")
    checks = list_fallback_checks(policy, model.input_features)

    def build_check_expression(check: FallbackCheck) -> XmlElement:
        """Build the expression that is true if `check` triggers the fallback."""
        if check.trigger is MISSING_VALUE:
            return build_apply("isMissing", build_field_ref(check.feature.name))
        tests = [
            field_writer.build_expression(condition, check.feature, check.feature.name)
            for condition in check.conditions
        ]
        return join_expressions("or", tests)

    def apply_fallback(clause: XmlElement, rule_index: int | None = None) -> XmlElement:
        """Wrap `clause` in the fallback checks that apply after the policy rule at `rule_index`."""
        tests = [build_check_expression(check) for check in checks if check.applies_after(rule_index)]
        return (
            build_apply("if", join_expressions("or", tests), build_constant(FALLBACK_SOURCE), clause)
            if tests
            else clause
        )

    result_fields = {feature.name: feature for feature in list_result_fields(model)}
    *earlier_bands, last_band = bands
    source_expression = build_constant(last_band)
    for name in reversed(earlier_bands):
        (band,) = bands[name].conditions
        test = field_writer.build_expression(band, result_fields[band.feature], output_names[band.feature])
        source_expression = build_apply("if", test, build_constant(name), source_expression)
    source_expression = apply_fallback(source_expression)
    fields = {feature.name: feature for feature in policy.fields}
    for rule_index, (name, rule) in reversed(list(enumerate(rules.items()))):
        tests = [
            field_writer.build_expression(condition, fields[condition.feature], condition.feature)
            for condition in rule.conditions
        ]
        source_expression = build_apply(
            "if",
            join_expressions("and", tests),
            apply_fallback(build_constant(name), rule_index),
            source_expression,
        )
    clauses = (
        rules
        | bands
        | ({FALLBACK_SOURCE: PolicyClause((), policy.fallback_decision)} if policy.fallback_decision else {})
    )
    if refer_ambiguous and (indexes := list_unguarded_inputs(policy, model.input_features)):
        non_approvals = list_non_approvals(policy)
        approving_sources = [name for name, clause in clauses.items() if clause.decision not in non_approvals]
        if approving_sources:
            tests = [
                build_ambiguity_expression(model.input_features[index], field_writer) for index in indexes
            ]
            is_approval = build_apply(
                "isIn", deepcopy(source_expression), *map(build_constant, approving_sources)
            )
            is_referred = build_apply("and", join_expressions("or", tests), is_approval)
            source_expression = build_apply(
                "if", is_referred, build_constant(AMBIGUOUS_SOURCE), source_expression
            )
            clauses[AMBIGUOUS_SOURCE] = PolicyClause((), REFER)
    yield build_computed_output(
        decided_by := field_writer.allocate_name(DECIDED_BY_COLUMN.name), source_expression, is_number=False
    )

    columns: dict[str, dict[str, object]] = {}
    for name, clause in clauses.items():
        for column, value in ((DECISION_COLUMN.name, clause.decision), *clause.outputs):
            columns.setdefault(column, {})[name] = value
    for column, table in columns.items():
        if len(numeric_flags := {not isinstance(value, str) for value in table.values()}) > 1:
            raise ModelError(f"PMML cannot hold the policy's output {column!r}: it mixes numbers and text.")
        yield build_computed_output(
            field_writer.allocate_name(column),
            build_map_values(decided_by, table),
            is_number=numeric_flags.pop(),
        )
