"""Parsing and validation of a flow, or of a policy against its model."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from lark import Token

from rulewood.core.output_columns import RESERVED_COLUMN_NAMES, list_predictor_columns
from rulewood.core.schema import NO_PREDICTION_LABEL, Feature
from rulewood.core.values import format_category
from rulewood.errors import OptionError, PolicyWarning, RuleTextError, format_list
from rulewood.expressions.builder import ProgramSizeError
from rulewood.expressions.formatting import format_literal
from rulewood.expressions.syntax import Expression
from rulewood.flows.compiled_flow import CompiledFlow
from rulewood.flows.context import BoundTable, FlowContext, InputSlot
from rulewood.flows.language.bare_words import quote_bare_words
from rulewood.flows.language.clause_parser import ParsedOutcome, build_clauses, parse_outcome, split_rule
from rulewood.flows.language.condition_parser import ConditionParser
from rulewood.flows.language.field_parser import complete_field, create_field_binder, list_range_only_fields
from rulewood.flows.language.fragments import Fragment, split_lines
from rulewood.flows.language.step_parser import (
    ModelResolver,
    parse_model_step,
    parse_outputs,
    parse_table_step,
    parse_value_step,
)
from rulewood.flows.model_compiler import ModelCompiler
from rulewood.flows.table_binding import iter_conflicting_rows
from rulewood.policy.bands import build_cut_off_bands, list_result_fields, validate_bands
from rulewood.policy.definition import (
    APPROVE,
    REFER,
    FlowModel,
    ModelStep,
    Policy,
    PolicyClause,
    ReasonText,
    Step,
)
from rulewood.policy.lint import lint_policy
from rulewood.policy.steps import ValueStep
from rulewood.rules.conditions import Condition
from rulewood.rules.language.binding import ConditionBinder
from rulewood.rules.language.syntax import (
    SyntaxNode,
    create_syntax_error,
    get_child_nodes,
    get_child_tokens,
    get_token_text,
    parse_statements,
    parse_tests,
)
from rulewood.utils.gc import raise_gc_threshold

MAX_STEP_COUNT = 5_000
MAX_RULE_COUNT = 10_000
MAX_TABLE_CELLS = 300_000

_DISABLE_FALLBACK_KEYWORD = "ignore"
_STATEMENT_KEYWORD = re.compile(r"(flow|let|model|table|output|if|else|band)(?![\w.+\-])", re.IGNORECASE)
_DMN_NULLS_SETTING = re.compile(r"with\s+nulls\s*=\s*dmn", re.IGNORECASE)


def is_flow_text(text: str) -> bool:
    """Return whether the first statement of `text` is FLOW."""
    return re.match(r"\ufeff?(?:\s++|#[^\n]*+)*+flow(?![\w.+\-])", text, re.IGNORECASE) is not None


@raise_gc_threshold()
def parse_policy(text: str, model: FlowModel, resolve_model: ModelResolver) -> Policy:
    """Parse a policy or a flow and bind it to `model`, issuing a PolicyWarning for each probable mistake.

    Args:
        text: The source text. It starts with FLOW if and only if `model` has no predictor.
        model: The model whose features and result columns the policy tests.
        resolve_model: Returns the version that a MODEL statement names.

    Returns:
        The policy, with any CUTOFF statement converted to bands, and each model's version in its `source`.

    Raises:
        RuleTextError: If `text` is invalid.
        OptionError: If the bands cannot be applied to the model's result.
    """
    try:
        policy = _PolicyParser(text, model, resolve_model).parse()
        flow = CompiledFlow(model, policy)
        if policy.is_computed:
            flow.reason_templates  # noqa: B018  The reasons count toward the size limit.
    except ProgramSizeError as error:
        raise RuleTextError(1, 1, str(error)) from None
    for message in lint_policy(policy, model):
        warnings.warn(message, PolicyWarning, stacklevel=4)
    return policy


class _PolicyParser:
    """Parses the statements in dependency order: steps, fields, rules and bands, and then reasons."""

    def __init__(self, text: str, model: FlowModel, resolve_model: ModelResolver) -> None:
        self._model, self._resolve_model, self._is_standalone = (
            model,
            resolve_model,
            not model.body.has_prediction,
        )
        self._source_lines = text.split("\n")
        self._fragments: defaultdict[str, list[Fragment]] = defaultdict(list)
        self._table_lines: dict[int, list[Fragment]] = {}
        self._rules: list[tuple[Fragment | None, Fragment]] = []
        self._statements: defaultdict[str, list[SyntaxNode]] = defaultdict(list)
        self._classify_lines(split_lines(text))

    def _classify_lines(self, lines: Sequence[Fragment]) -> None:
        """Group `lines` by their keyword. The rule grammar parses those that contain no expression."""
        _validate_size(lines)
        table_lines, other_lines = None, [""] * len(self._source_lines)
        for line in lines:
            if line.text.startswith("|") and table_lines is not None:
                table_lines.append(line)
                continue
            table_lines = None
            if line.text.startswith("|"):
                raise line.create_error("the rows of a table follow a line such as TABLE price unique")
            if not (match := _STATEMENT_KEYWORD.match(line.text)):
                other_lines[line.line - 1] = self._source_lines[line.line - 1]
                continue
            keyword, rest = match[1].lower(), line.slice(match.end())
            self._fragments[keyword].append(rest)
            if keyword == "flow" and (line is not lines[0] or not self._is_standalone):
                raise line.create_error(
                    "FLOW is the first statement of a flow, and a model's policy has none"
                )
            if keyword in ("if", "else"):
                if self._fragments["else"][: -1 if keyword == "else" else None]:
                    raise line.create_error("ELSE is the last rule")
                self._rules.append(split_rule(rest) if keyword == "if" else (None, rest))
            if keyword == "table":
                table_lines = self._table_lines[line.line] = []
        if self._is_standalone and not self._fragments["flow"]:
            raise RuleTextError(1, 1, "a flow starts with the statement FLOW")
        for statement in parse_statements("\n".join(other_lines)):
            self._statements[str(statement.data)].append(statement)
        for kind in ("cutoff", "doubt"):
            if len(self._statements[kind]) > 1:
                raise create_syntax_error(self._statements[kind][1], f"a policy has one {kind.upper()}")

    def parse(self) -> Policy:
        """Build the policy."""
        model, statements = self._model, self._statements
        has_dmn_nulls = self._parse_flow_settings()
        steps = self._parse_steps()
        model_steps = [step for step in steps if isinstance(step, ModelStep)]
        binder, declared_names = create_field_binder(
            statements["field"], model, model_steps, {step.name for step in steps}
        )
        steps = self._validate_steps(steps, binder.features)
        context = FlowContext()
        compiler = ModelCompiler(
            context,
            model,
            binder.features,
            lambda feature, gate_index: context.emit_input(InputSlot(feature, gate_index)),
            lambda name, literal: _add_category(binder, name, literal),
        )
        compiler.compile_predictor((), Policy("", has_dmn_nulls=has_dmn_nulls))
        compiler.compile_steps(steps)
        own_steps = set(map(id, steps))
        for table in () if has_dmn_nulls else context.tables:
            if id(table.step) in own_steps:
                _reject_overlap(table)
        scope, condition_parser = compiler.scope, ConditionParser(compiler.scope, binder, self._is_standalone)
        rules, bands = self._parse_clauses(condition_parser, compiler)
        outputs = self._parse_outputs((*rules, *bands))
        for _, node in outputs:
            scope.compiler.compile_expression(node)
        tested_names = {condition.feature for rule in rules for condition in rule.conditions}
        field_names = {*declared_names, *tested_names, *scope.read_fields}
        fields = tuple(
            complete_field(field, model) for name, field in binder.features.items() if name in field_names
        )
        tested_values = tuple(
            value for name, value in condition_parser.value_binder.features.items() if name in tested_names
        )
        name_binder = ConditionBinder(
            [
                *(Feature(step.name) for step in steps if isinstance(step, ValueStep)),
                *self._iter_nameable_features(binder, tested_values, model_steps),
            ]
        )
        fallback = (
            get_token_text(get_child_tokens(statements["doubt"][0])[0]) if statements["doubt"] else REFER
        )
        reasons = statements["reason"]
        return Policy(
            source="\n".join(self._source_lines),
            fields=(*fields, *list_range_only_fields(model, field_names, model_steps)),
            rules=rules,
            bands=bands,
            approvals=self._parse_approvals({clause.decision for clause in (*rules, *bands)}),
            fallback_decision=None if fallback.casefold() == _DISABLE_FALLBACK_KEYWORD else fallback,
            reason_texts=dict(
                _parse_reason(item, name_binder) for item in reasons if not get_child_nodes(item)
            ),
            conditional_reason_texts=tuple(
                _parse_conditional_reason(item, name_binder) for item in reasons if get_child_nodes(item)
            ),
            has_specific_reasons=True,
            changeable_fields=tuple(
                name_binder.resolve_field(name).name
                for statement in statements["changeable"]
                for name in get_child_tokens(statement)
            ),
            steps=(*steps, *condition_parser.implicit_steps.values()),
            tested_values=tested_values,
            outputs=outputs,
            has_dmn_nulls=has_dmn_nulls,
        )

    def _parse_flow_settings(self) -> bool:
        """Return whether the FLOW statement has `WITH nulls = dmn`."""
        settings = self._fragments["flow"][:1]
        if settings and settings[0].text and not _DMN_NULLS_SETTING.fullmatch(settings[0].text):
            raise settings[0].create_error("FLOW is followed by nothing, or by WITH nulls = dmn")
        return bool(settings and settings[0].text)

    def _parse_steps(self) -> list[Step]:
        """Parse the LET, MODEL and TABLE statements in file order, and pin each model in the source."""
        fragments = self._fragments
        steps: list[Step] = [*map(parse_value_step, fragments["let"])]
        steps += (parse_table_step(table, self._table_lines[table.line]) for table in fragments["table"])
        for statement in fragments["model"]:
            step, reference = parse_model_step(statement, self._resolve_model)
            line = self._source_lines[step.line - 1]
            start = reference.column - 1 + line.startswith("\ufeff")
            self._source_lines[step.line - 1] = (
                line[:start] + step.pinned.reference + line[start + len(reference.text) :]
            )
            steps.append(step)
        return sorted(steps, key=lambda step: step.line)

    def _validate_steps(self, steps: Sequence[Step], field_names: Collection[str]) -> list[Step]:
        """Check that every name is defined once, and convert the bare words in each WHEN."""
        names = set(field_names)
        for step in steps:
            if step.name in names:
                raise step.create_error(f"{step.name!r} is already the name of a field or a step")
            names.add(step.name)
        names.update(column.name for column in list_predictor_columns(self._model.schema, self._model.body))
        return [
            replace(step, condition=quote_bare_words(step.condition, names))
            if isinstance(step, ModelStep) and step.condition
            else step
            for step in steps
        ]

    def _list_reserved_names(self) -> Collection[str]:
        """List the names that an output cannot have, because a result column has them or may have."""
        predictor_columns = list_predictor_columns(self._model.schema, self._model.body)
        if not self._is_standalone:
            return RESERVED_COLUMN_NAMES | {column.name for column in predictor_columns}
        field_kinds = {
            get_token_text(get_child_tokens(item)[1]).lower() for item in self._statements["field"]
        }
        has_other_columns = self._rules or self._fragments["model"] or field_kinds & {"category", "ordered"}
        if self._parse_flow_settings() and not has_other_columns:  # A DMN decision can have any name.
            return ()
        unused_names = {"prediction", "value", "score", "rule"}
        return RESERVED_COLUMN_NAMES - unused_names - (set() if self._rules else {"decision", "decided_by"})

    def _parse_clauses(
        self, condition_parser: ConditionParser, compiler: ModelCompiler
    ) -> tuple[tuple[PolicyClause, ...], tuple[PolicyClause, ...]]:
        """Parse the rules, and the bands or the cut-off."""
        model, reserved_names = self._model, self._list_reserved_names()
        band_lines, cut_offs = self._fragments["band"], self._statements["cutoff"]
        has_else = bool(self._fragments["else"])
        if self._is_standalone or has_else:
            subject = (
                "a flow has no implicit model"
                if self._is_standalone
                else "with ELSE, the rules decide every case"
            )
            if band_lines:
                raise band_lines[0].create_error(f"{subject}, so it has no BAND; write IF rules")
            if cut_offs:
                raise create_syntax_error(cut_offs[0], f"{subject}, so it has no CUTOFF; write IF rules")
        if cut_offs and band_lines:
            raise create_syntax_error(cut_offs[0], "a policy has a CUTOFF or bands, not both")
        parsed_rules = [
            (
                condition_parser.parse_conditions(condition) if condition else (),
                parse_outcome(outcome, reserved_names),
            )
            for condition, outcome in self._rules
        ]
        if self._is_standalone and parsed_rules and all(conditions for conditions, _ in parsed_rules):
            raise self._rules[-1][1].create_error("add a last rule for all other cases, such as ELSE approve")
        result_binder = ConditionBinder(list_result_fields(model), closed_fields=["prediction"])
        parsed_bands = [
            (_parse_band_conditions(condition, result_binder), parse_outcome(outcome, reserved_names))
            for condition, outcome in map(split_rule, band_lines)
        ]
        self._reject_excluded_outputs([outcome for _, outcome in (*parsed_rules, *parsed_bands)], compiler)
        clauses = build_clauses([*parsed_rules, *parsed_bands], compiler.scope, self._is_standalone)
        rules = tuple(clauses[: len(parsed_rules)])
        if self._is_standalone or has_else:
            return rules, ()
        if band_lines:
            locations = [Token("WORD", "BAND", line=band.line, column=1) for band in band_lines]
            bands = validate_bands(clauses[len(rules) :], locations, model)
        else:
            bands = build_cut_off_bands(cut_offs[0] if cut_offs else None, model)
        if NO_PREDICTION_LABEL in model.schema.labels and bands[0].conditions[0].feature != "prediction":
            raise OptionError(
                f"This model can predict {NO_PREDICTION_LABEL}, where every real class has probability 0, "
                "so a probability band could approve it. Write bands on 'prediction'."
            )
        return rules, bands

    def _reject_excluded_outputs(self, outcomes: Sequence[ParsedOutcome], compiler: ModelCompiler) -> None:
        """Raise RuleTextError if an output is the bare name of an excluded column, which would be text."""
        names = set(self._model.provenance.data.get("left_out", ())).difference(compiler.scope.list_names())
        for value in (value for outcome in outcomes for value in outcome.outputs.values()):
            if value.text in names:
                raise value.create_error(
                    f"the column {value.text!r} was left out of the model; to read it, declare it with "
                    "FIELD. For text, put it in double quotes"
                )

    def _parse_outputs(self, clauses: Sequence[PolicyClause]) -> tuple[tuple[str, Expression], ...]:
        """Parse the OUTPUT statements."""
        used_names = {
            *self._list_reserved_names(),
            *(name for clause in clauses for name in clause.output_names),
        }
        outputs = [output for statement in self._fragments["output"] for output in parse_outputs(statement)]
        for name, node in outputs:
            if name in used_names:
                raise node.create_error(
                    f"the answer already has a column {name!r}; write OUTPUT other_name = {name}"
                )
            used_names.add(name)
        if not (clauses or outputs):
            raise RuleTextError(1, 1, "a flow needs IF and ELSE rules, or an OUTPUT statement")
        return tuple(outputs)

    def _parse_approvals(self, decisions: set[str]) -> tuple[str, ...]:
        """Return the `decisions` that count as approvals. Raise RuleTextError if there are none."""
        tokens = [
            token for statement in self._statements["approval"] for token in get_child_tokens(statement)
        ]
        for token in tokens:
            if get_token_text(token) not in decisions:
                raise create_syntax_error(token, f"no band or rule decides {get_token_text(token)!r}")
        # Always include `approve`. Otherwise a rule that returns it would be adverse and bypass the fallback.
        implicit_approvals = (decision for decision in sorted(decisions) if decision.casefold() == APPROVE)
        approvals = tuple(dict.fromkeys([*map(get_token_text, tokens), *implicit_approvals]))
        if decisions and not approvals:
            statement = (self._fragments["band"] or [outcome for _, outcome in self._rules])[0]
            raise RuleTextError(
                statement.line, 1, f"say which of {format_list(sorted(decisions))} approve, with APPROVAL"
            )
        return approvals

    def _iter_nameable_features(
        self, binder: ConditionBinder, tested_values: Sequence[Feature], model_steps: Sequence[ModelStep]
    ) -> Iterator[Feature]:
        """Yield the features that REASON and CHANGEABLE can name, including excluded columns."""
        yield from map(Feature, self._model.provenance.data.get("left_out", ()))
        yield from (feature for step in model_steps for feature in step.pinned.model.schema.features)
        yield from binder.features.values()
        yield from tested_values


def _validate_size(lines: Sequence[Fragment]) -> None:
    """Raise RuleTextError at the first of `lines` that exceeds the limit of steps, rules or table cells."""
    limits = {"steps": MAX_STEP_COUNT, "rules": MAX_RULE_COUNT, "table cells": MAX_TABLE_CELLS}
    units = {"let": "steps", "model": "steps", "table": "steps", "if": "rules", "band": "rules"}
    counts = dict.fromkeys(limits, 0)
    for line in lines:
        if line.text.startswith("|"):
            counts[unit := "table cells"] += line.unquoted_text.count("|") - 2
        elif (match := _STATEMENT_KEYWORD.match(line.text)) and (unit := units.get(match[1].lower(), "")):
            counts[unit] += 1
        else:
            continue
        if counts[unit] > limits[unit]:
            raise line.create_error(f"a flow has at most {limits[unit]:,} {unit}")


def _add_category(binder: ConditionBinder, name: str, literal: Expression) -> None:
    """Add the value of `literal` to the categories of the field `name`, as a test in rule syntax does."""
    try:
        text = format_category(literal.value)
    except ValueError as error:
        raise literal.create_error(str(error)) from None
    binder.resolve_category(name, Token("WORD", text, line=literal.line, column=literal.column))


def _parse_band_conditions(text: Fragment, binder: ConditionBinder) -> tuple[Condition, ...]:
    """Bind the tests of a band, which are in rule syntax."""
    with text.relocate_errors():
        return binder.bind_conditions(parse_tests(text.text))


def _reject_overlap(table: BoundTable) -> None:
    """Raise RuleTextError if two rows of a `unique` or `any` table conflict."""
    for first_row, second_row, example in iter_conflicting_rows(table):
        first, second = (table.step.rows[index].outputs[0] for index in (first_row, second_row))
        values = ", ".join(f"{name} = {format_literal(value)}" for name, value in example.items())
        raise RuleTextError(
            second.line,
            1,
            f"row {second_row + 1} of the {table.step.hit_policy} table {table.step.name!r} overlaps row "
            f"{first_row + 1}, on line {first.line}{f', for example where {values}' * bool(values)}",
        )


def _parse_conditional_reason(statement: SyntaxNode, binder: ConditionBinder) -> tuple[Condition, ReasonText]:
    """Parse a REASON statement that has a condition into the condition and its reason text."""
    condition, *other_conditions = binder.bind_conditions(get_child_nodes(statement)[0])
    if other_conditions:
        raise create_syntax_error(statement, "the condition of a REASON tests one field")
    *code, text = map(get_token_text, get_child_tokens(statement))
    return condition, ReasonText(text, code[0] if code else None)


def _parse_reason(statement: SyntaxNode, binder: ConditionBinder) -> tuple[str, ReasonText]:
    """Parse a REASON statement into a feature name and its reason text."""
    name, *code, text = get_child_tokens(statement)
    return binder.resolve_field(name).name, ReasonText(
        get_token_text(text), get_token_text(code[0]) if code else None
    )
