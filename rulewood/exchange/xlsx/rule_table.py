"""Conversion between the rules of a rule set and the cells of a decision table.

A cell is a test of rule text without the field's name, with ranges and lists as in a flow's table.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from rulewood.core.output_columns import PROBABILITY_PREFIX
from rulewood.core.schema import Feature
from rulewood.core.values import format_exact_number
from rulewood.exchange.xlsx.cell_text import (
    NUMBER_PATTERN,
    is_any_value,
    is_quoted,
    normalize_symbols,
    split_text_tests,
)
from rulewood.exchange.xlsx.layout import (
    COUNT_PREFIX,
    ID_HEADER,
    INPUT_GROUP,
    OUTPUT_GROUP,
    STATISTICS_GROUP,
    WorkbookMetadata,
    round_to_cell_precision,
)
from rulewood.exchange.xlsx.sheets import Sheet
from rulewood.exchange.xlsx.table_sheets import Cell, SourceLine, is_else_row, read_table
from rulewood.rules.conditions import Condition
from rulewood.rules.language.formatting import format_condition, quote_name, quote_value

_RANGE = re.compile(rf"([\[(\]]) ?({NUMBER_PATTERN}) ?\.\. ?({NUMBER_PATTERN}) ?([\])\[])")
_COMPARISON = re.compile(rf"([<>!]=|[<>=])? ?({NUMBER_PATTERN})")
_STATES = {"missing": "missing", "null": "missing", "unseen": "unseen", "anything": "anything"}
_STATES |= {"not missing": "not missing", "not(null)": "not missing"}
_TRAILING_STATES = re.compile(r"(?:(?:\sor\s|,)\s*+(?:missing|unseen|null)){1,3}$", re.IGNORECASE)


def format_condition_cell(condition: Condition, feature: Feature) -> str:
    """Format `condition` as a cell, such as `[20..30) or missing` or `not(rent, own)`."""
    text = format_condition(condition, replace(feature, name="x"))
    text = text[1:-1] if text.startswith("(") else text
    if match := re.match(r"(\S+) (<=?) x (<=?) (\S+)", text):
        start, end = "[" if match[2] == "<=" else "(", "]" if match[3] == "<=" else ")"
        return f"{start}{match[1]}..{match[4]}{end}{text[match.end() :]}"
    if match := re.fullmatch(r"x (not )?in \{(.+)\}((?: or [\w.+\-]+)*)", text):
        return f"not({match[2]}){match[3]}" if match[1] else match[2] + match[3]
    return re.sub(r"^x (is |= )?", "", text)


def iter_rule_lines(
    sheet: Sheet,
    category_names: Collection[str],
    labels: Sequence[str],
    metadata: WorkbookMetadata,
    has_points: bool,
) -> Iterator[SourceLine]:
    """Yield the rule statement of each row of `sheet`. Raise DataError if a cell is invalid.

    Args:
        sheet: The decision table.
        category_names: The fields that are declared as categories.
        labels: The target's classes, in order.
        metadata: The workbook's metadata.
        has_points: Whether the hit policy is `sum`.
    """
    header, rows = read_table(sheet)
    if len(header[OUTPUT_GROUP]) > 1:
        raise header[OUTPUT_GROUP][1].location.create_error("a rule set has one output; put notes under NOTE")
    target = header[OUTPUT_GROUP][0]
    for row in rows:
        outcome = row[OUTPUT_GROUP][0]
        line: SourceLine = []
        statistics = dict(
            zip((cell.text for cell in header[STATISTICS_GROUP]), row[STATISTICS_GROUP], strict=True)
        )
        rule_id = statistics[ID_HEADER].text if ID_HEADER in statistics else ""
        numbers = metadata.exact_numbers.get(rule_id, {})
        ranks = {name: rank for rank, name in enumerate(metadata.condition_orders.get(rule_id, ()))}
        inputs = zip(header[INPUT_GROUP], row[INPUT_GROUP], strict=True)
        for name, cell in sorted(inputs, key=lambda pair: ranks.get(str(pair[0].value), len(ranks))):
            if not (is_any_value(cell.text) or is_else_row(row[INPUT_GROUP])):
                with cell.locate_errors():
                    test = _convert_test(str(name.value).strip(), cell.text, name.text in category_names)
                line.append((f"{'AND' if line else 'IF'} {test} ", cell.location))
        if not outcome.text:
            raise outcome.location.create_error(f"the rule has no {target.text}")
        if has_points:
            result = f"{_convert_number(outcome, None)} points"
        elif labels or (isinstance(outcome.value, str) and not re.fullmatch(NUMBER_PATTERN, outcome.text)):
            result = _quote_category(outcome.text)
        else:
            result = _convert_number(outcome, numbers.get(target.text))
        line.append((f"{'' if line else 'IF always '}THEN {result}", outcome.location))
        settings = (
            [(f"id = {_convert_number(statistics[ID_HEADER], None)}", statistics[ID_HEADER])]
            if rule_id
            else []
        )
        for setting, prefix in ("probabilities", PROBABILITY_PREFIX), ("counts", COUNT_PREFIX):
            names = [prefix + label for label in labels or ["rows"] if prefix + label in statistics]
            if any(statistics[name].text for name in names):
                items = ", ".join(_convert_number(statistics[name], numbers.get(name)) for name in names)
                settings.append((f"{setting} = {{{items}}}", statistics[names[0]]))
        yield line + [
            (f"{',' if index else ' WITH'} {text}", cell.location)
            for index, (text, cell) in enumerate(settings)
        ]


def _convert_number(cell: Cell, exact_number: float | None) -> str:
    """Return the number in `cell`, with the digits of `exact_number` if that is what it shows."""
    with cell.locate_errors():
        if not re.fullmatch(NUMBER_PATTERN, text := normalize_symbols(cell.text)):
            raise ValueError(f"expected a number, not {cell.text!r}")
    if exact_number is not None and round_to_cell_precision(exact_number) == float(text):
        return format_exact_number(exact_number)
    return text


def _convert_test(field_name: str, text: str, is_category: bool) -> str:
    """Convert the cell `text` to one test of rule text. Raise ValueError if it is invalid."""
    name, alternatives = quote_name(field_name), []
    if match := _TRAILING_STATES.search(text):
        alternatives = [_STATES[word] for word in re.findall("missing|unseen|null", match[0].lower())]
        text = text[: match.start()].strip()
    if state := _STATES.get(text.lower()):
        tests = [f"{name} is {state}"]
    elif text == "in {}":
        tests = [f"{name} {text}"]
    elif is_category or not re.match(r"(not ?\(|[^\w\"“])*+\d", text, re.IGNORECASE):
        tests = [_convert_category_test(name, text)]
    else:
        tests = _convert_number_tests(name, normalize_symbols(text))
    return f"({' or '.join([*tests, *alternatives])})"


def _convert_number_tests(name: str, text: str) -> list[str]:
    """Convert a comparison, a range or a list of numbers, with any exceptions and special codes."""
    negation = re.fullmatch(r"not ?\((.*)\)", text, re.IGNORECASE)
    if negation and all(re.fullmatch(NUMBER_PATTERN, item.strip()) for item in negation[1].split(",")):
        return [f"{name} not in {{{negation[1]}}}"]
    exceptions = re.search(rf" except \{{{NUMBER_PATTERN}(, {NUMBER_PATTERN})*\}}", text)
    first, *others = re.split(r" or |, ?", text.replace(exceptions[0], "") if exceptions else text)
    if all(re.fullmatch(NUMBER_PATTERN, item) for item in others):
        suffix = exceptions[0] if exceptions else ""
        if match := _RANGE.fullmatch(first):
            low, high = "<=" if match[1] == "[" else "<", "<=" if match[4] == "]" else "<"
            return [f"{match[2]} {low} {name} {high} {match[3]}{suffix}", *others]
        if (match := _COMPARISON.fullmatch(first)) and (match[1] or not suffix):
            is_list = not match[1]
            return (
                [f"{name} in {{{', '.join([first, *others])}}}"]
                if is_list
                else [f"{name} {first}{suffix}", *others]
            )
    raise ValueError(f"{text!r} is not a test of a number, such as < 30, [20..30), 5 or < 30 or missing")


def _convert_category_test(name: str, text: str) -> str:
    """Convert a list of categories, its negation, or a comparison with one category."""
    is_negated, tests = split_text_tests(text)
    if len(tests) == 1 and tests[0][0] and not is_negated:
        return f"{name} {tests[0][0]} {_quote_category(tests[0][1])}"
    if any(operator not in ("", "=") or not value for operator, value in tests):
        raise ValueError(f"{text!r} is not a list of categories, such as rent, own or not(rent, own)")
    categories = ", ".join(_quote_category(value) for _, value in tests)
    return f"{name} {'not in' if is_negated else 'in'} {{{categories}}}"


def _quote_category(text: str) -> str:
    """Quote a category for rule text, unless it is already quoted."""
    return text.replace("\n", "\\n") if is_quoted(text) else quote_value(text)
