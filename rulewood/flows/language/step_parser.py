"""Parsing of the statements that compute values: LET, MODEL, TABLE and OUTPUT."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

from rulewood.errors import RulewoodError, format_suggestion
from rulewood.expressions.parser import parse_unary_tests
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.flows.language.fragments import Fragment
from rulewood.policy.definition import ModelStep, PinnedModel
from rulewood.policy.steps import TableHitPolicy, TableOutput, TableRow, TableStep, ValueStep

ModelResolver: TypeAlias = Callable[[str], PinnedModel]
"""Takes a reference such as `credit` or `credit@3`. Raises RulewoodError if there is no such version."""

_RULER_CELL = re.compile(r":?-{3,}:?")
_MODEL_REFERENCE = re.compile(r"\S+")


def parse_value_step(statement: Fragment) -> ValueStep:
    """Parse the text after LET."""
    name, expression = statement.take_assignment("LET ratio = debt / income")
    return ValueStep(name, expression.parse_expression(), line=statement.line)


def parse_model_step(statement: Fragment, resolve_model: ModelResolver) -> tuple[ModelStep, Fragment]:
    """Parse the text after MODEL, and return the step and the reference as it is written."""
    name, rest = statement.take_assignment("MODEL risk = credit@3")
    if not (match := _MODEL_REFERENCE.match(rest.text)):
        raise rest.create_error("expected a model's name, as in MODEL risk = credit@3")
    reference, rest, condition = rest.slice(0, match.end()), rest.slice(match.end()), None
    if keyword := re.match(r"when\b", rest.text, re.IGNORECASE):
        condition = rest.slice(keyword.end()).parse_expression()
    else:
        rest.require_end()
    try:
        pinned = resolve_model(reference.text.strip('"'))
    except RulewoodError as error:
        raise reference.create_error(str(error)) from None
    return ModelStep(name, pinned, condition, line=statement.line), reference


def parse_outputs(statement: Fragment) -> list[tuple[str, Expression]]:
    """Parse the text after OUTPUT: names, or `name = expression`, separated by commas."""
    outputs = []
    for item in statement.split_items():
        if "=" in item.top_level_text:
            name, value = item.take_assignment("OUTPUT ratio = debt / income")
            outputs.append((name, value.parse_expression()))
        elif (node := item.parse_expression()).kind is NodeKind.NAME:
            outputs.append((".".join(node.names), node))
        else:
            raise item.create_error("an output needs a name, as in OUTPUT ratio = debt / income")
    return outputs


def parse_table_step(statement: Fragment, lines: Sequence[Fragment]) -> TableStep:
    """Parse the text after TABLE, and its `lines`: a header, its rows and an optional ELSE row."""
    name, rest = statement.take_word("a name")
    if (hit_policy := " ".join(re.split(r"[\s_-]+", rest.text.lower())) or "unique") not in list(
        TableHitPolicy
    ):
        raise rest.create_error(
            f"there is no hit policy {rest.text!r}. {format_suggestion(rest.text, map(str, TableHitPolicy))}"
        )
    rows = [
        row
        for row in map(_split_row, lines)
        if not all(_RULER_CELL.fullmatch(cell.text) for cell in row[0] + row[1])
    ]
    default_row = rows.pop() if rows and [cell.text.lower() for cell in rows[-1][0]] == ["else"] else None
    if len(rows) < 2:
        raise statement.create_error(
            "a table needs a header such as | income || limit |, and at least one row"
        )
    (input_cells, output_cells), *rows = rows
    outputs = list(map(_parse_output_header, output_cells))
    if len({output.name for output in outputs}) < len(outputs):
        raise output_cells[0].create_error("two outputs have the same name")
    for tests, results in [*rows, *([(input_cells, default_row[1])] if default_row else [])]:
        if (len(tests), len(results)) != (len(input_cells), len(output_cells)):
            raise results[0].create_error(
                f"the row has {len(tests)} inputs and {len(results)} outputs, but the header has "
                f"{len(input_cells)} and {len(output_cells)}"
            )
    if default_row:
        outputs = [
            replace(output, default=cell.parse_expression())
            for output, cell in zip(outputs, default_row[1], strict=True)
        ]
    tests_by_cell: dict[tuple[int, str], Expression] = {}  # The cells of a column repeat.
    for tests, _ in rows:
        for column, cell in enumerate(tests):
            if (column, cell.text) not in tests_by_cell:
                tests_by_cell[column, cell.text] = parse_unary_tests(cell.text, cell.line, cell.column)
    return TableStep(
        name,
        TableHitPolicy(hit_policy),
        tuple(cell.parse_expression() for cell in input_cells),
        tuple(outputs),
        tuple(
            TableRow(
                tuple(tests_by_cell[column, cell.text] for column, cell in enumerate(tests)),
                tuple(cell.parse_expression() for cell in results),
            )
            for tests, results in rows
        ),
        line=statement.line,
    )


def _split_row(line: Fragment) -> tuple[list[Fragment], list[Fragment]]:
    """Split a line of a table into its input cells and its output cells."""
    text = line.unquoted_text
    if text.count("||") != 1 or not text.endswith("|") or text.endswith("||"):
        raise line.create_error('a row has inputs, then ||, then outputs, as in | < 100 || "low" |')
    bars = [index for index, character in enumerate(text) if character == "|"]
    separator = bars.index(text.index("||"))
    cells = [line.slice(start + 1, stop) for start, stop in pairwise(bars)]
    inputs, outputs = cells[:separator], cells[separator + 1 :]
    for cell in (*inputs, *outputs):
        if not cell.text:
            raise cell.create_error("a cell is empty; write - for any input, or null for no output")
    for cell in outputs:
        if cell.text == "-":
            raise cell.create_error("- is a test of an input; write null for no output")
    return inputs, outputs


def _parse_output_header(cell: Fragment) -> TableOutput:
    """Parse an output's name, and its values in braces if it lists them."""
    name, rest = cell.take_word("an output's name")
    if not (rest.text.startswith("{") and rest.text.endswith("}")):
        rest.require_end()
        return TableOutput(name)
    return TableOutput(name, tuple(item.parse_expression() for item in rest.slice(1, -1).split_items()))
