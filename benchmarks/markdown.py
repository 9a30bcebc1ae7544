"""Markdown tables of measurements: with targets for the terminal, and without them for the docs."""

from collections.abc import Callable, Iterable, Sequence

from benchmarks.measurements import Comparison, GridCell, Measurement, format_number

_QUALITY_UNITS = ("fraction", "nats", "%", "AUC %")
_COMPARISON_HEADINGS = ["Benchmark", "Unit", "Rulewood", "Peer", "Ratio"]


def format_terminal_tables(measurements: Sequence[Measurement]) -> str:
    """Format `measurements` with their targets and notes, marking each missed target."""
    tables = _format_grids(measurements, lambda cell: _mark_if_missed(format_number(cell.value), cell))
    if rows := [_format_terminal_row(row) for row in measurements if isinstance(row, Comparison)]:
        tables.insert(0, format_table([*_COMPARISON_HEADINGS, "Target", "Note"], "llrlrrl", rows))
    return "\n\n".join(tables)


def format_page_tables(measurements: Sequence[Measurement]) -> str:
    """Format `measurements` without targets or limits, with each loss to a peer in bold.

    A comparison with a fixed limit shows only its value, and is omitted if a peer's row has the same label.
    """
    comparisons = [row for row in measurements if isinstance(row, Comparison)]
    peer_rows = [_format_page_row(row) for row in comparisons if row.peer_name]
    peer_labels = {row.label for row in comparisons if row.peer_name}
    standalone_rows = [_format_values(row)[:3] for row in comparisons if row.label not in peer_labels]
    tables = [
        format_table(_COMPARISON_HEADINGS[: len(rows[0])], "llrlr", rows)
        for rows in (peer_rows, standalone_rows)
        if rows
    ]
    return "\n\n".join(tables + _format_grids(measurements, lambda cell: format_number(cell.value)))


def format_table(headings: Sequence[str], alignments: str, rows: Iterable[Sequence[str]]) -> str:
    """Format a Markdown table. `alignments` has an `l` or an `r` for each column."""
    separators = ["--:" if alignment == "r" else "---" for alignment in alignments[: len(headings)]]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, separators, *rows))


def _format_values(comparison: Comparison) -> list[str]:
    """Format the label, unit, value and baseline columns."""
    format_value = "{:#.4g}".format if comparison.unit in _QUALITY_UNITS else format_number
    suffix = f", {comparison.peer_name}" if comparison.peer_name else " (limit)"
    baseline = format_value(comparison.baseline) + suffix
    return [comparison.label, comparison.unit, format_value(comparison.value), baseline]


def _format_ratio(comparison: Comparison, threshold: float) -> str:
    """Format the ratio to 2 decimals, or to 3 for a quality metric or if it would round to `threshold`."""
    needs_precision = comparison.unit in _QUALITY_UNITS or abs(comparison.ratio - threshold) < 0.005
    return f"{comparison.ratio:.{3 if needs_precision else 2}f}×"


def _format_page_row(comparison: Comparison) -> list[str]:
    ratio = _format_ratio(comparison, 1)
    return [*_format_values(comparison), f"**{ratio}**" if comparison.ratio < 1 else ratio]


def _format_terminal_row(comparison: Comparison) -> list[str]:
    ratio = _mark_if_missed(_format_ratio(comparison, comparison.target or 0), comparison)
    target = "" if comparison.target is None else f"{comparison.target:.3g}×"
    return [*_format_values(comparison), ratio, target, comparison.note]


def _format_grids(measurements: Sequence[Measurement], format_cell: Callable[[GridCell], str]) -> list[str]:
    """Format one table for each grid. Grids, rows and columns are in order of first appearance."""
    grids: dict[str, dict[tuple[str, str], str]] = {}
    for cell in measurements:
        if isinstance(cell, GridCell):
            grids.setdefault(cell.grid, {})[cell.row, cell.column] = format_cell(cell)
    tables = []
    for title, cell_texts in grids.items():
        columns = list(dict.fromkeys(column for _, column in cell_texts))
        row_labels = dict.fromkeys(row for row, _ in cell_texts)
        rows = [[row, *(cell_texts.get((row, column), "–") for column in columns)] for row in row_labels]
        tables.append(format_table([title, *columns], "l" + "r" * len(columns), rows))
    return tables


def _mark_if_missed(text: str, measurement: Measurement) -> str:
    return f"**{text}, missed**" if measurement.misses_target else text
