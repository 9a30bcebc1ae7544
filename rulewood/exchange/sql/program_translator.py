"""Translation of a compiled program's instructions to the columns of a `StagedQuery`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rulewood.core.schema import Feature, FeatureKind
from rulewood.core.values import normalize_category
from rulewood.errors import ModelError
from rulewood.exchange.sql.arithmetic import (
    EXACT_TEMPLATES,
    INTEGER_OPERATORS,
    build_day_number,
    build_exact_operation,
    build_snapped_operation,
)
from rulewood.exchange.sql.case_expressions import (
    RuleSqlBuilder,
    build_case_expression,
    build_lookup_expression,
)
from rulewood.exchange.sql.dialects import join_terms
from rulewood.exchange.sql.field_encoding import build_category_code, create_column_builder
from rulewood.exchange.sql.predictor_columns import build_predictor_columns
from rulewood.exchange.sql.staged_query import StagedQuery
from rulewood.exchange.sql.text_functions import TEXT_RESULT_FUNCTIONS, build_text_function
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.instructions import (
    HostFunction,
    Instruction,
    MatchTable,
    Opcode,
    RangeChecks,
    Register,
)
from rulewood.expressions.program import Program

_EXACT_INTEGER_LIMIT, _MAX_YEAR = 2**53, 9999
_NUMBER_OPERAND_FUNCTIONS = ("suffix", "substring")


class SqlValue(NamedTuple):
    """The SQL for a register. It is short enough to repeat."""

    sql: str
    is_text: bool = False
    """Whether it is a string. Text that is always a constant is otherwise a number, its code."""
    constants: frozenset[float] | None = None
    """Every number that it can be, if they are known."""
    integer_bound: float = math.inf
    """The largest magnitude if it is always an integer, and otherwise infinity."""


class ProgramTranslator:
    """Translates the instructions of `builder`.

    Attributes:
        values: The SQL of each translated register.
        ambiguous_predicates: Predicates that are true where computed text may be a respelled category.
    """

    def __init__(
        self,
        query: StagedQuery,
        builder: ProgramBuilder,
        load_value: Callable[[Instruction], SqlValue],
        input_values: Sequence[SqlValue] = (),
    ) -> None:
        """Create a translator. `load_value` translates INPUT and PARAMETER. `input_values` is the block."""
        self._query, self._dialect, self._builder = query, query.dialect, builder
        self._load_value, self._input_values = load_value, input_values
        self.values: dict[Register, SqlValue] = {}
        self.ambiguous_predicates: list[str] = []

    def translate_registers(self, results: Sequence[Register], names: Mapping[Register, str]) -> None:
        """Add `results` to `values`. The registers in `names` become columns with those names."""
        instructions = [
            item for item in self._builder.list_live_instructions(results) if item.result not in self.values
        ]
        self._fold_constants(instructions)
        step_names = dict(names)
        for instruction in reversed(instructions):  # An unnamed register takes the name of its reader.
            registers = range(instruction.result, instruction.result + instruction.result_count)
            name = next(filter(None, map(step_names.get, registers)), "value")
            step_names[instruction.result] = name
            for operand in instruction.operands:
                if operand not in names:
                    step_names[operand] = name
        for instruction in instructions:
            if instruction.result in self.values:
                continue
            self._query.step_name = step_names[instruction.result]
            for register, value in enumerate(self._translate_instruction(instruction), instruction.result):
                if value.is_text:
                    sql = self._query.add_column(value.sql)
                elif register in names or instruction.opcode in (Opcode.MATCH, Opcode.HOST_CALL):
                    sql = self._query.add_number_column(value.sql)
                else:
                    sql = self._query.shorten_number(value.sql)
                self.values[register] = value._replace(sql=sql)

    def build_text(self, value: SqlValue) -> str:
        """Build the string of `value`, which is text or the code of a text constant."""
        if value.is_text:
            return value.sql
        texts = self._builder.texts
        codes = sorted(range(len(texts)) if value.constants is None else value.constants)
        literals = {int(code): self._dialect.format_literal(texts.get_text(code)) for code in codes}
        if not literals:
            return self._dialect.cast_to_exact_text("NULL")
        if value.sql == self._format_constant(codes[0]):
            return literals[int(codes[0])]
        branches = " ".join(f"WHEN {code} THEN {literal}" for code, literal in literals.items())
        return self._query.add_column(f"CASE {value.sql} {branches} END", "text")

    def _fold_constants(self, instructions: Sequence[Instruction]) -> None:
        """Compute the instructions that read no input. A planner may evaluate them outside their guards."""
        registers: dict[Register, bool] = {}
        for opcode, result, result_count, operands, argument in instructions:
            is_call = opcode is Opcode.HOST_CALL
            reads_row = opcode in (Opcode.INPUT, Opcode.PARAMETER, Opcode.FIND_VIOLATION, Opcode.MATCH)
            if not reads_row and all(operand in registers for operand in operands):
                is_text = is_call and argument.name in TEXT_RESULT_FUNCTIONS
                if opcode in (Opcode.SELECT, Opcode.COALESCE, Opcode.PICK):
                    is_text = any(map(registers.__getitem__, operands))
                registers |= dict.fromkeys(range(result, result + result_count), is_text)
        numbers, texts = Program(self._builder, list(registers), {}).run(np.empty((0, 1)))
        for (register, is_text), number in zip(registers.items(), numbers[:, 0].tolist(), strict=True):
            if is_text and (text := texts.get_text(number)) is not None:
                self.values[register] = SqlValue(self._dialect.quote_string(text), is_text=True)
            else:
                self.values[register] = _create_choice(self._format_constant(number), [number])

    def _format_constant(self, number: float) -> str:
        """Format `number`, or NaN as NULL, as an operand of the type double."""
        literal = self._format_number(number)
        is_double = self._dialect.has_double_literals and number >= 0
        return literal if is_double else f"CAST({literal} AS {self._dialect.double_type})"

    def _format_number(self, number: float) -> str:
        """Format `number`, or NaN as NULL."""
        return self._dialect.format_number(number) if number == number else "NULL"

    def _translate_instruction(self, instruction: Instruction) -> list[SqlValue]:
        """Build the value of each result of `instruction`."""
        opcode, argument = instruction.opcode, instruction.argument
        operands = [self.values[operand] for operand in instruction.operands]
        match opcode:
            case Opcode.INPUT | Opcode.PARAMETER:
                return [self._load_value(instruction)]
            case Opcode.MATCH:
                return self._translate_match(argument, operands)
            case Opcode.HOST_CALL:
                return self._translate_call(argument, operands)
            case Opcode.FIND_VIOLATION:
                return [self._translate_checks(argument, operands)]
            case Opcode.LOOKUP:
                return [self._translate_lookup(operands[0], argument)]
            case Opcode.SELECT | Opcode.COALESCE | Opcode.PICK:
                return [self._translate_selection(opcode, operands)]
        return [self._translate_operation(opcode, operands)]

    def _translate_operation(self, opcode: Opcode, operands: Sequence[SqlValue]) -> SqlValue:
        """Translate arithmetic, logic or a date operation."""
        sqls, bounds = [item.sql for item in operands], [item.integer_bound for item in operands]
        if opcode is Opcode.EQUAL and any(item.is_text for item in operands):
            sqls = [self._dialect.apply_binary_collation(self.build_text(item)) for item in operands]
        if opcode in EXACT_TEMPLATES:
            bound = 1 if opcode >= Opcode.LESS else max(bounds)
            return SqlValue(build_exact_operation(self._dialect, opcode, sqls), integer_bound=bound)
        if opcode is Opcode.DATE:
            return SqlValue(build_day_number(self._dialect, *sqls), integer_bound=366 * _MAX_YEAR)
        if opcode in (Opcode.YEAR, Opcode.MONTH, Opcode.DAY):
            return SqlValue(self._dialect.extract_date_part(opcode.name, *sqls), integer_bound=_MAX_YEAR)
        bound = math.prod(bounds) if opcode is Opcode.MULTIPLY else sum(bounds)
        if opcode in INTEGER_OPERATORS and bound < _EXACT_INTEGER_LIMIT:
            return SqlValue(f" {INTEGER_OPERATORS[opcode]} ".join(sqls) + " + 0e0", integer_bound=bound)
        return SqlValue(build_snapped_operation(self._query, opcode, sqls))

    def _translate_selection(self, opcode: Opcode, operands: Sequence[SqlValue]) -> SqlValue:
        """Translate an instruction whose result is one of its operands."""
        choices = operands if opcode is Opcode.COALESCE else operands[1:]
        is_text = any(choice.is_text for choice in choices)
        sqls = [self.build_text(choice) if is_text else choice.sql for choice in choices]
        if opcode is Opcode.COALESCE:
            sql = f"COALESCE({', '.join(sqls)})"
        elif opcode is Opcode.SELECT:
            sql = f"CASE WHEN {operands[0].sql} = 1 THEN {sqls[0]} ELSE {sqls[1]} END"
        else:
            sql = build_lookup_expression(operands[0].sql, [*sqls, "NULL"])
        constant_sets = [choice.constants for choice in choices]
        constants = None if None in constant_sets else frozenset().union(*filter(None, constant_sets))
        return SqlValue(sql, is_text, constants, max(choice.integer_bound for choice in choices))

    def _translate_lookup(self, index: SqlValue, items: Sequence[float]) -> SqlValue:
        """Translate LOOKUP, whose index can be the code of a string."""
        literals, dialect = list(map(self._format_number, items)), self._dialect
        if not index.is_text:
            return _create_choice(self._build_number_lookup(index.sql, literals), items)
        text = dialect.apply_binary_collation(index.sql)
        branches = [
            (f"{text} = {dialect.format_literal(self._builder.texts.get_text(code))}", literal)
            for code, literal in enumerate(literals)
            if literal != literals[-1]
        ]
        sql = build_case_expression([(f"{index.sql} IS NULL", "NULL"), *branches], literals[-1])
        return _create_choice(sql, items)

    def _build_number_lookup(self, index: str, literals: Sequence[str]) -> str:
        """Build a lookup. PostgreSQL would give a CASE of only NULLs the type text."""
        return "NULL" if set(literals) == {"NULL"} else build_lookup_expression(index, literals)

    def _translate_match(self, table: MatchTable, operands: Sequence[SqlValue]) -> list[SqlValue]:
        """Translate MATCH to one CASE expression per group."""
        columns, results = [operand.sql for operand in operands], []
        for group in table.groups:
            rules = [table.rules[index] for index in group]
            builder = RuleSqlBuilder(table.features, rules, self._dialect, encoded_columns=columns)
            results.append(_create_choice(builder.build_first_match(list(map(str, group))), group))
        return results

    def _translate_checks(self, range_checks: RangeChecks, operands: Sequence[SqlValue]) -> SqlValue:
        """Translate FIND_VIOLATION."""
        sources, branches = self._input_values if range_checks.reads_input_block else operands, []
        for check, exemptions in zip(range_checks.checks, range_checks.exemptions.T, strict=True):
            value = sources[check.source].sql
            violations = [f"{value} IS NULL"] * check.rejects_null + [
                f"{value} {operator} {self._format_number(bound)}"
                for operator, bound in (("<", check.low), (">", check.high))
                if math.isfinite(bound)
            ]
            if not violations:
                continue
            tests = [join_terms("OR", violations)]
            if codes := ", ".join(map(self._format_number, check.special_codes)):
                tests.append(f"({value} IN ({codes})) IS NOT TRUE")
            if selectors := ", ".join(map(str, exemptions.nonzero()[0].tolist())):
                tests.append(f"({operands[0].sql} IN ({selectors})) IS NOT TRUE")
            branches.append((" AND ".join(tests), str(check.result)))
        return _create_choice(
            build_case_expression(branches, "NULL"), [check.result for check in range_checks.checks]
        )

    def _translate_call(self, function: HostFunction, operands: Sequence[SqlValue]) -> list[SqlValue]:
        """Translate a model, an encoding or a text function."""
        query, name, argument = self._query, function.name, function.argument
        if name == "predict":
            gate, *inputs = (operand.sql for operand in operands)
            columns = build_predictor_columns(query, argument, inputs, gate)  # type: ignore[arg-type]
            return list(map(SqlValue, columns.values()))
        if isinstance(argument, Feature):
            if name == "encode":
                return [SqlValue(self._build_encoding(argument, operands[0]))]
            return [SqlValue(self._build_category_text(argument, self.build_text(operands[0])), is_text=True)]
        sqls = [
            operand.sql if index and name in _NUMBER_OPERAND_FUNCTIONS else self.build_text(operand)
            for index, operand in enumerate(operands)
        ]
        if (sql := build_text_function(query, name, sqls)) is None:
            raise ModelError(f"SQL cannot compute the function {name!r} in {query.step_name!r}.")
        return [SqlValue(sql, name in TEXT_RESULT_FUNCTIONS)]

    def _build_encoding(self, feature: Feature, value: SqlValue) -> str:
        """Encode a computed number or string as an input of `feature`. An invalid value becomes NULL."""
        feature, dialect = replace(feature, refuse_unseen=False, notation=None), self._dialect
        if feature.domain:
            raise ModelError(f"SQL cannot check the computed value {feature.name!r} against a PMML domain.")
        if feature.is_numeric:
            builder = create_column_builder(feature, dialect, self._query.add_number_column(value.sql))
            branches = [(test, "NULL") for test, _ in builder.iter_notation_checks()]
            return build_case_expression(branches, builder.number_expression)
        if value.is_text:
            builder = create_column_builder(feature, dialect, self._query.add_column(value.sql))
            self.ambiguous_predicates.append(builder.ambiguous_predicate)
            return build_category_code(builder)
        branches = [(f"{value.sql} IS NULL OR ABS({value.sql}) >= {_EXACT_INTEGER_LIMIT}", "NULL")]
        for text in (*feature.categories, *feature.missing_markers, "0", "1"):
            with suppress(ValueError):
                code = self._format_number(feature.encode(number := float(text)))
                branches.append((f"{value.sql} = {self._format_number(number)}", code))
        return build_case_expression(branches, str(feature.unseen_code))

    def _build_category_text(self, field: Feature, text: str) -> str:
        """Trim an unlisted category of `field`, and respell it as the text constant that it matches."""
        texts, dialect = self._builder.texts, self._dialect
        constants = (texts.get_text(code) or "" for code in range(len(texts)))
        by_key = {normalize_category(constant, field.keep_case): constant for constant in constants}
        feature = Feature(field.name, FeatureKind.CATEGORY, tuple(by_key.values()), keep_case=field.keep_case)
        builder = create_column_builder(feature, dialect, text)
        branches = [
            (builder.build_predicate(2 << code), dialect.quote_string(category))
            for code, category in enumerate(feature.categories)
        ]
        self.ambiguous_predicates.append(builder.ambiguous_predicate)
        return build_case_expression([(f"{text} IS NULL", "NULL"), *branches], dialect.cast_to_text(text))


def _create_choice(sql: str, numbers: Iterable[float]) -> SqlValue:
    """Create a value that is NULL or one of `numbers`."""
    constants = frozenset(float(number) for number in numbers if number == number)
    bound = max((abs(number) if number.is_integer() else math.inf for number in constants), default=0)
    return SqlValue(sql, constants=constants, integer_bound=bound)
