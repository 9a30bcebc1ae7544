"""Export of a flow or a rule set as a workbook, with one sheet for each decision table."""

import io
import json
import re
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import msgspec
import xlsxwriter

from rulewood.core.output_columns import format_probability_column
from rulewood.core.values import format_exact_number
from rulewood.data.writers.workbook import MAX_SHEET_CELL_LENGTH
from rulewood.errors import ModelError, truncate_repr
from rulewood.exchange.rule_file import ParentVersion, to_rules
from rulewood.exchange.xlsx import layout
from rulewood.exchange.xlsx.cell_text import NUMBER_PATTERN, is_quoted
from rulewood.exchange.xlsx.flow_tables import SUBTRACTION, is_quoted_text
from rulewood.exchange.xlsx.rule_table import format_condition_cell
from rulewood.expressions.formatting import format_expression
from rulewood.expressions.syntax import iter_name_nodes
from rulewood.flows.language.fragments import Fragment
from rulewood.flows.scope import iter_step_expressions
from rulewood.model import Model
from rulewood.policy.definition import Policy
from rulewood.policy.steps import TableStep
from rulewood.rules.language.formatting import quote_name, quote_value

_MAX_SHEET_NAME_LENGTH, _MIN_COLUMN_WIDTH, _MAX_COLUMN_WIDTH, _MAX_STATEMENT_WIDTH = 31, 11, 45, 140
_GROUP_COLORS = {
    layout.INPUT_GROUP: "#DDEBF7",
    layout.OUTPUT_GROUP: "#E2EFDA",
    layout.STATISTICS_GROUP: "#EDEDED",
    layout.NOTE_GROUP: "#FFF2CC",
}
_RESERVED_SHEET_NAMES = (
    layout.FLOW_SHEET,
    layout.MODEL_SHEET,
    layout.POLICY_SHEET,
    layout.RULES_SHEET,
    layout.METADATA_SHEET,
    "History",  # Excel reserves it.
)


class _Column(NamedTuple):
    """A column of a decision table."""

    group: str
    header: str
    values: Sequence[str | float | None]


def to_xlsx(model: Model, parent: ParentVersion | None = None) -> bytes:
    """Export a flow, or a rule set with its policy, as a workbook that `from_xlsx` reads back.

    Args:
        model: A flow or a rule set model.
        parent: The stored version of a rule set, as in `to_rules`.

    Returns:
        The content of the xlsx file. It has no formula.

    Raises:
        ModelError: If the model is neither, or a statement is longer than a cell.
    """
    writer = _WorkbookWriter()
    if not model.is_flow:
        writer.write_rule_table(model)
    if model.policy:
        writer.write_policy(model.policy, layout.FLOW_SHEET if model.is_flow else layout.POLICY_SHEET)
    if not model.is_flow:
        lines = (
            line for line in to_rules(model, parent).split("\n") if not line.startswith(("IF ", "POLICY "))
        )
        writer.write_statements(layout.MODEL_SHEET, "\n".join(lines).rstrip().split("\n"))
    return writer.close()


class _WorkbookWriter:
    """Writes the sheets in the order of its calls."""

    def __init__(self) -> None:
        self._buffer, self._metadata = io.BytesIO(), layout.WorkbookMetadata()
        self._workbook = xlsxwriter.Workbook(self._buffer, {"in_memory": True})
        self._formats: dict[str, Any] = {}
        self._sheet_keys = {name.casefold() for name in _RESERVED_SHEET_NAMES}

    def close(self) -> bytes:
        """Write the metadata, and return the file's content."""
        sheet = self._workbook.add_worksheet(layout.METADATA_SHEET)
        text = json.dumps(msgspec.to_builtins(self._metadata)).replace(
            "_x", r"\u005fx"
        )  # _x0041_ is an escape.
        size = MAX_SHEET_CELL_LENGTH - 2
        for row, start in enumerate(range(0, len(text), size)):
            sheet.write_string(row, 0, f"[{text[start : start + size]}]")
        sheet.hide()
        self._workbook.close()
        return self._buffer.getvalue()

    def write_rule_table(self, model: Model) -> None:
        """Write the rule set of `model` as a decision table."""
        rule_set, schema = model.require_rule_set("xlsx export"), model.schema
        rules, labels = rule_set.rules, schema.labels
        conditions = [{condition.feature: condition for condition in rule.conditions} for rule in rules]
        self._metadata.condition_orders = {
            str(rule.id): list(items) for rule, items in zip(rules, conditions, strict=True)
        }
        columns = []
        for feature in rule_set.get_input_features(schema):
            texts = [
                format_condition_cell(items[feature.name], feature) if feature.name in items else "-"
                for items in conditions
            ]
            values = list(map(_convert_number_text, texts)) if feature.is_numeric else texts
            columns.append(_Column(layout.INPUT_GROUP, feature.name, values))
        outcomes: list[str | float | None]
        if rule_set.has_score:
            header, outcomes = layout.POINTS_HEADER, [rule.points for rule in rules]
        elif labels:
            classes = (labels[rule.probabilities.index(max(rule.probabilities))] for rule in rules)
            header, outcomes = schema.target.name, [_format_label(label) for label in classes]
        else:
            header, outcomes = schema.target.name, [rule.value for rule in rules]
        columns.append(_Column(layout.OUTPUT_GROUP, header, outcomes))
        columns.append(_Column(layout.STATISTICS_GROUP, layout.ID_HEADER, [rule.id for rule in rules]))
        for headers, rows in (
            (map(format_probability_column, labels), [rule.probabilities for rule in rules]),
            ((layout.COUNT_PREFIX + label for label in labels or ["rows"]), [rule.counts for rule in rules]),
        ):
            columns += (
                _Column(layout.STATISTICS_GROUP, header, [row[index] if row else None for row in rows])
                for index, header in enumerate(headers if any(rows) else ())
            )
        for column in columns:
            for rule, value in zip(rules, column.values, strict=True):
                if isinstance(value, float) and layout.round_to_cell_precision(value) != value:
                    self._metadata.exact_numbers.setdefault(str(rule.id), {})[column.header] = value
        self._write_table(layout.RULES_SHEET, columns)

    def write_policy(self, policy: Policy, sheet_name: str) -> None:
        """Write each table of `policy` to its own sheet, and the other statements to `sheet_name`."""
        tables = iter([step for step in policy.steps if isinstance(step, TableStep)])
        blocks: list[list[Fragment]] = [[]]  # Each starts with a statement, and has its rows and comments.
        for text in policy.source.removeprefix("\ufeff").rstrip().split("\n"):
            if (line := Fragment(text.strip(), 1)).text[:1] not in "|#":
                blocks.append([])
            blocks[-1].append(line)
        statements = []
        for block in blocks:
            end = max((index + 1 for index, line in enumerate(block) if line.text.startswith("|")), default=0)
            if end:
                table_sheet_name = self._write_flow_table(next(tables), block[1:end])
                statements += [block[0].text, f"{layout.SHEET_KEYWORD} {table_sheet_name}"]
            statements += (line.text for line in block[end:])
        self._metadata.source = policy.source
        self.write_statements(sheet_name, statements)

    def _write_flow_table(self, step: TableStep, lines: Sequence[Fragment]) -> str:
        """Write the table `step`, whose source is `lines`, and return the name of its sheet."""
        sheet_name = self._allocate_sheet_name(step.name)
        has_defaults = step.outputs[0].default is not None
        columns = []
        for index, expression in enumerate(step.inputs):
            texts = [format_expression(row.tests[index]) for row in step.rows]
            texts = [f"({text})" if SUBTRACTION.fullmatch(text) else text for text in texts]
            texts += ["" if index else "ELSE"] * has_defaults
            columns.append(_Column(layout.INPUT_GROUP, format_expression(expression), texts))
        for index, output in enumerate(step.outputs):
            cells = [*(row.outputs[index] for row in step.rows), *filter(None, [output.default])]
            priorities = ", ".join(map(format_expression, output.priorities))
            header = quote_name(output.name) + f" {{{priorities}}}" * bool(priorities)
            columns.append(_Column(layout.OUTPUT_GROUP, header, list(map(format_expression, cells))))
        self._metadata.text_columns[sheet_name] = [
            column.header for column in columns if any(is_quoted_text(str(text)) for text in column.values)
        ]
        names = {node.names[0] for cell in iter_step_expressions(step) for node in iter_name_nodes(cell)}
        self._metadata.value_names = sorted(names.union(self._metadata.value_names))
        columns = [
            item._replace(values=[_convert_number_text(str(text)) for text in item.values])
            for item in columns
        ]
        self._write_table(sheet_name, [*columns, _Column(layout.NOTE_GROUP, "note", _list_notes(lines))])
        return sheet_name

    def _allocate_sheet_name(self, table_name: str) -> str:
        """Return a valid and unused sheet name that resembles `table_name`."""
        stem = re.sub(r"[^\w .-]", "_", table_name)[:_MAX_SHEET_NAME_LENGTH].strip() or "table"
        candidates = (f"{stem[:25]} ({number})" if number > 1 else stem for number in count(1))
        name = next(candidate for candidate in candidates if candidate.casefold() not in self._sheet_keys)
        self._sheet_keys.add(name.casefold())
        return name

    def _write_table(self, sheet_name: str, columns: Sequence[_Column]) -> None:
        """Write a row of column groups, a row of headers, and then the values."""
        sheet = self._workbook.add_worksheet(sheet_name)
        sheet.freeze_panes(2, 0)
        for index, (group, header, values) in enumerate(columns):
            is_first = not index or columns[index - 1].group != group
            style: dict[str, object] = {
                "align": "left",
                "valign": "top",
                "text_wrap": True,
                "left": int(is_first),
            }
            if group == layout.STATISTICS_GROUP:
                style |= {
                    "font_color": "#595959",
                    "num_format": "0.0000" if header.startswith("p_") else "General",
                }
            texts = [header, *(value for value in values if isinstance(value, str))]
            width = min(max(_MIN_COLUMN_WIDTH, *map(len, texts)), _MAX_COLUMN_WIDTH) + 2
            sheet.set_column(
                index, index, 30 if group == layout.NOTE_GROUP else width, self._get_format(style)
            )
            header_style = style | {"bold": True, "bg_color": _GROUP_COLORS[group]}
            self._write_cell(sheet, 0, index, group if is_first else None, header_style)
            self._write_cell(sheet, 1, index, header, header_style | {"bottom": 1})
            for row, value in enumerate(values, start=2):
                self._write_cell(sheet, row, index, value, style)

    def write_statements(self, sheet_name: str, lines: Sequence[str]) -> None:
        """Write a sheet with one of `lines` in each row."""
        sheet, style = self._workbook.add_worksheet(sheet_name), {"text_wrap": True, "valign": "top"}
        sheet.freeze_panes(1, 0)
        sheet.set_column(
            0, 0, min(max(60, *map(len, lines)) + 2, _MAX_STATEMENT_WIDTH), self._get_format(style)
        )
        header_style = {"bold": True, "bg_color": _GROUP_COLORS[layout.STATISTICS_GROUP], "bottom": 1}
        self._write_cell(sheet, 0, 0, layout.STATEMENT_HEADER, header_style)
        for row, line in enumerate(lines, start=1):
            self._write_cell(sheet, row, 0, line, style)

    def _write_cell(
        self, sheet: Any, row: int, column: int, value: str | float | None, style: dict[str, Any]
    ) -> None:
        """Write a number, or text that stays text when it is edited."""
        if value is None or value == "":
            sheet.write_blank(row, column, None, self._get_format(style))
        elif not isinstance(value, str):
            sheet.write_number(row, column, layout.round_to_cell_precision(value), self._get_format(style))
        elif len(value) > MAX_SHEET_CELL_LENGTH:
            raise ModelError(
                f"A cell holds {MAX_SHEET_CELL_LENGTH:,} characters, and {truncate_repr(value)} has more."
            )
        else:
            text = f" {value}" if value.startswith("<r>") else value  # XlsxWriter would treat it as markup.
            sheet.write_string(
                row, column, text, self._get_format(style | {"quote_prefix": value[0] in "=+-@"})
            )

    def _get_format(self, style: dict[str, Any]) -> Any:
        """Return the workbook's format for `style`."""
        if (key := repr(style)) not in self._formats:
            self._formats[key] = self._workbook.add_format(style)
        return self._formats[key]


def _convert_number_text(text: str) -> str | float:
    """Return the number that `text` spells if a cell can hold it exactly, and otherwise `text`."""
    is_number = re.fullmatch(NUMBER_PATTERN, text) is not None
    is_exact = is_number and format_exact_number(layout.round_to_cell_precision(float(text))) == text
    return float(text) if is_exact else text


def _format_label(label: str) -> str:
    """Quote a class only if the reader would otherwise change it."""
    return quote_value(label) if is_quoted(label) or re.search('["“”„]', label) else label


def _list_notes(lines: Sequence[Fragment]) -> list[str]:
    """Return the comments on and above each row of a table's `lines`."""
    notes, comments, row_count = [], [], 0
    for line in lines:
        cells = line.unquoted_text.partition("#")[0]
        comments.append(line.text[len(cells) + 1 :].strip())
        if (
            cells
            and not re.fullmatch(r"(\|+\s*:?-{3,}:?\s*)+\|\s*", cells)
            and (row_count := row_count + 1) > 1
        ):
            notes.append(" ".join(filter(None, comments)))
            comments = []
    return notes
