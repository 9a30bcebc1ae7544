"""The names and markers that the writer and the reader of a workbook share."""

import msgspec

FLOW_SHEET, MODEL_SHEET, POLICY_SHEET, RULES_SHEET = "Flow", "Model", "Policy", "Rules"
METADATA_SHEET = "_rulewood"
STATEMENT_HEADER = "Statement"
SHEET_KEYWORD = "SHEET"
"""Starts the line after a TABLE statement, and is followed by the name of the sheet that has its rows."""
INPUT_GROUP, OUTPUT_GROUP, STATISTICS_GROUP, NOTE_GROUP = "IF", "THEN", "STATISTICS", "NOTE"
ID_HEADER, POINTS_HEADER, COUNT_PREFIX = "id", "points", "count_"


class WorkbookMetadata(msgspec.Struct):
    """What the cells do not preserve. It is stored in a hidden sheet, and never overrides an edit."""

    source: str = ""
    """The flow or policy with its original layout, which is used if it parses to the same statements."""
    text_columns: dict[str, list[str]] = {}
    """The headers of the columns that hold text, by sheet."""
    value_names: list[str] = []
    """The names that the tables read, which include those that only a model declares."""
    condition_orders: dict[str, list[str]] = {}
    """The features of each rule in the order of its conditions, by rule id."""
    exact_numbers: dict[str, dict[str, float]] = {}
    """The numbers that have more digits than a cell holds, by rule id and header."""


def round_to_cell_precision(number: float) -> float:
    """Round `number` to the 15 significant digits that a spreadsheet keeps."""
    return float(f"{number:.15g}")
