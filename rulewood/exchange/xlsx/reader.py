"""Import of a workbook, by translating it to a flow's text or to a rule file."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import msgspec

from rulewood.data.sources import DataSource, wrap_read_errors
from rulewood.errors import (
    DataError,
    OptionError,
    PolicyWarning,
    RuleTextError,
    RulewoodError,
    format_suggestion,
)
from rulewood.exchange.flow_file import from_flow
from rulewood.exchange.rule_file import ParentVersion, from_rules
from rulewood.exchange.rule_file.importer import ImportResult
from rulewood.exchange.rule_file.statements import find_child_node
from rulewood.exchange.xlsx.cell_text import format_cell_value
from rulewood.exchange.xlsx.flow_tables import iter_table_lines
from rulewood.exchange.xlsx.layout import (
    FLOW_SHEET,
    METADATA_SHEET,
    MODEL_SHEET,
    POLICY_SHEET,
    RULES_SHEET,
    SHEET_KEYWORD,
    STATEMENT_HEADER,
    WorkbookMetadata,
)
from rulewood.exchange.xlsx.rule_table import iter_rule_lines
from rulewood.exchange.xlsx.sheets import CellLocation, Sheet, read_sheets
from rulewood.exchange.xlsx.table_sheets import SourceLine
from rulewood.flows.language.fragments import Fragment
from rulewood.flows.language.step_parser import ModelResolver
from rulewood.model import Model
from rulewood.rules.language.syntax import get_child_tokens, get_token_text, parse_statements

_DECLARATION = re.compile(r"(?:field|let|model|table)\s+[\"`]?([^\s.=\"`]+)\S*\s*(\w*)", re.IGNORECASE)
_TEXT_KINDS = ("category", "ordered", "text")


def from_xlsx(
    file: str | os.PathLike[str],
    data: DataSource | None = None,
    find_parent: Callable[[ParentVersion], Model | None] = lambda _: None,
    live: Model | None = None,
    resolve_model: ModelResolver | None = None,
    **read_options: object,
) -> ImportResult:
    """Import a workbook that `to_xlsx` wrote, with any edits.

    Args:
        file: The path of the workbook.
        data: For a rule set, as in `from_rules`.
        find_parent: As in `from_rules`.
        live: As in `from_rules`.
        resolve_model: Returns the version that a MODEL statement names.
        **read_options: Options for reading `data`.

    Returns:
        The flow or the rule set model, and any warnings.

    Raises:
        DataError: If the workbook is unreadable, or a cell is invalid. The message names the sheet and cell.
        ModelError: If the rules do not satisfy their hit policy.
        OptionError: If `data` is given for a flow.
    """
    with wrap_read_errors(path := Path(file)):
        workbook = _WorkbookReader(read_sheets(path))
    is_flow = workbook.has_sheet(FLOW_SHEET)
    if not (is_flow or workbook.has_sheet(MODEL_SHEET)):
        raise DataError(
            f"{path} has no sheet {FLOW_SHEET!r} or {MODEL_SHEET!r}. Start from a workbook that was exported "
            "with `format='xlsx'`."
        )
    if is_flow and data is not None:
        raise OptionError(f"`data` applies only to a rule set, but {path} is a flow.")
    lines = workbook.read_policy(FLOW_SHEET) if is_flow else workbook.read_rule_file()
    with _locate_errors(lines):
        if is_flow:
            model, messages = ImportResult(from_flow(_join_lines(lines), resolve_model), [])
        else:
            model, messages = from_rules(
                _join_lines(lines), data, find_parent, live, resolve_model, **read_options
            )
    messages += (f"The sheet {name!r} is not part of the model." for name in workbook.list_unread_sheets())
    return ImportResult(_restore_layout(model, workbook.metadata.source), messages)


class _WorkbookReader:
    """Converts sheets to lines of source text."""

    def __init__(self, sheets: Sequence[Sheet]) -> None:
        self._sheets = {sheet.name.casefold(): sheet for sheet in sheets}
        self._read_keys = {METADATA_SHEET}
        self.metadata = WorkbookMetadata()
        if sheet := self._sheets.get(METADATA_SHEET):
            with suppress(msgspec.DecodeError):
                text = "".join(str(value)[1:-1] for value in sheet.values.values())
                self.metadata = msgspec.json.decode(text, type=WorkbookMetadata)

    def has_sheet(self, name: str) -> bool:
        """Return whether there is a sheet called `name`, in any case."""
        return name.casefold() in self._sheets

    def list_unread_sheets(self) -> list[str]:
        """List the names of the sheets that have cells and have not been read."""
        return [
            sheet.name for key, sheet in self._sheets.items() if sheet.values and key not in self._read_keys
        ]

    def _get_sheet(self, name: str, reference: CellLocation) -> Sheet:
        """Return the sheet `name`. Raise DataError at the cell `reference` if there is none."""
        if not self.has_sheet(name):
            suggestion = format_suggestion(
                name, [sheet.name for sheet in self._sheets.values() if sheet.is_visible]
            )
            raise reference.create_error(f"there is no sheet {name!r}. {suggestion}")
        self._read_keys.add(name.casefold())
        return self._sheets[name.casefold()]

    def _read_statements(self, name: str) -> list[SourceLine]:
        """Read the lines below the header of a sheet of statements."""
        sheet = self._get_sheet(name, first_cell := CellLocation(name, 0, 0))
        positions = sheet.list_positions()
        header = next((item for item in positions if sheet.values.get(item) == STATEMENT_HEADER), None)
        if header is None:
            raise first_cell.create_error(f"the statements need the header {STATEMENT_HEADER!r}")
        lines: list[SourceLine] = []
        previous_row = header[0]
        for row, column in positions:
            if row > header[0] and column == header[1]:
                texts = [
                    *[""] * (row > previous_row + 1),
                    *format_cell_value(sheet.get_value(row, column)).split("\n"),
                ]
                lines += ([(text, CellLocation(sheet.name, row, column))] for text in texts)
                previous_row = row
        return lines

    def read_policy(self, name: str, declarations: Sequence[SourceLine] = ()) -> list[SourceLine]:
        """Read a flow or a policy from the sheet `name`, with the rows of its tables in place."""
        statements = self._read_statements(name)
        lines: list[SourceLine] = []
        matches = (_DECLARATION.match(line[0][0]) for line in (*declarations, *statements))
        kinds = {match[1]: match[2].lower() for match in matches if match}
        value_names = {*kinds, *self.metadata.value_names}
        text_fields = [field for field, kind in kinds.items() if kind in _TEXT_KINDS]
        for line in statements:
            text, location = line[0]
            keyword, _, sheet_name = text.partition(" ")
            if keyword.upper() == SHEET_KEYWORD:
                sheet = self._get_sheet(sheet_name.strip(), location)
                text_headers = [*text_fields, *self.metadata.text_columns.get(sheet.name, ())]
                lines += iter_table_lines(sheet, value_names, text_headers)
            else:
                lines.append(line)
        return lines or [[("", CellLocation(name, 1, 0))]] * (name == FLOW_SHEET)

    def read_rule_file(self) -> list[SourceLine]:
        """Read the declarations, the rules and the policy of a rule set."""
        lines, first_cell = self._read_statements(MODEL_SHEET), CellLocation(MODEL_SHEET, 0, 0)
        category_names, labels, has_points = set(), [], False
        with _locate_errors(lines):
            for statement in parse_statements(_join_lines(lines), "rule_file"):
                words = list(map(get_token_text, get_child_tokens(statement)))
                if statement.data == "declared" and words[1].lower() in _TEXT_KINDS:
                    category_names.add(words[0])
                elif statement.data == "target" and (classes := find_child_node(statement, "words")):
                    labels = list(map(get_token_text, get_child_tokens(classes)))
                has_points |= statement.data == "rules" and words[0].lower() == "sum"
        policy = self.read_policy(POLICY_SHEET, lines) if self.has_sheet(POLICY_SHEET) else []
        sheet = self._get_sheet(RULES_SHEET, first_cell)
        lines += iter_rule_lines(sheet, category_names, labels, self.metadata, has_points)
        return lines + [[("POLICY ", line[0][1]), *line] for line in policy] or [[("", first_cell)]]


def _join_lines(lines: Sequence[SourceLine]) -> str:
    """Return the text of `lines`."""
    return "".join("".join(text for text, _ in line) + "\n" for line in lines)


@contextmanager
def _locate_errors(lines: Sequence[SourceLine]) -> Iterator[None]:
    """Convert a RuleTextError in the text of `lines` to a DataError that names the sheet and the cell."""
    try:
        yield
    except RuleTextError as error:

        def get_line(number: int) -> SourceLine:
            return lines[min(number, len(lines)) - 1]

        line = get_line(error.line)
        index = sum(end < error.column for end in accumulate(len(text) for text, _ in line))
        cause = re.sub(
            r"(?<=, )on line (\d+)",
            lambda match: f"in sheet row {get_line(int(match[1]))[0][1].row + 1}",
            error.cause,
        )
        raise line[min(index, len(line) - 1)][1].create_error(cause) from None


def _restore_layout(model: Model, source: str) -> Model:
    """Give the policy its exported text, and so its digest, if that has the same statements and comments."""
    if not (source and (policy := model.policy)):
        return model
    with suppress(RulewoodError), warnings.catch_warnings(action="ignore", category=PolicyWarning):
        original = model.with_policy(source).policy
        has_same_comments = _list_comments(source) == _list_comments(policy.source)
        if original and has_same_comments and replace(original, source=policy.source) == policy:
            return replace(model, policy=original)
    return model


def _list_comments(source: str) -> list[str]:
    """List the sorted words of the comments in `source`."""
    lines = (Fragment(line, 1) for line in source.split("\n"))
    comments = (line.text[len(line.unquoted_text.partition("#")[0]) :] for line in lines)
    return sorted(re.findall(r"\w+", " ".join(comments)))
