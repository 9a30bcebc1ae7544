"""The rules and table rows that the rows of a table of data reach."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rulewood.audit.findings import CheckResult, CheckStatus, Finding
from rulewood.audit.flows.probe import Record
from rulewood.audit.flows.usage import FlowUsage, HitCounter
from rulewood.data.table import Table
from rulewood.errors import DataError, RulewoodError
from rulewood.model import Model
from rulewood.scoring import TableScorer

_MAX_WITNESS_RECORDS = 10_000


class Coverage(NamedTuple):
    """The result of the coverage check, and the first records of the data, which can serve as witnesses."""

    result: CheckResult
    records: list[Record]


def measure_coverage(model: Model, table: Table) -> Coverage:
    """Score `table` with a flow or a computed policy. Raise DataError if it has no rows."""
    scorer, counter, records = TableScorer(model, table), HitCounter(model), list[Record]()
    absent_fields, column_names = dict.fromkeys(feature.name for feature in model.inputs), {}
    for name in absent_fields:
        with suppress(RulewoodError):  # The fields of a conditional model can be absent.
            column_names[name] = table.resolve_columns([name])[0]
    for batch in table.iter_batches():
        scored = scorer.encode_and_score(batch)[1]
        assert scored.step_hits is not None
        counter.add_hits(scored.decision_indexes, scored.step_hits, np.full(batch.height, np.nan))
        for row in batch.head(_MAX_WITNESS_RECORDS - len(records)).iter_rows(named=True):
            records.append(
                absent_fields | {name: _to_json_value(row[column]) for name, column in column_names.items()}
            )
    if not scorer.row_offset:
        raise DataError("The table has no rows.")
    result = CheckResult.from_findings("coverage", _iter_findings(counter.build_usage()), CheckStatus.WARNING)
    return Coverage(replace(result, note=result.note or f"Measured on {scorer.row_offset:,} rows."), records)


def _to_json_value(value: object) -> object:
    """Convert a cell that JSON cannot represent, such as a date or a decimal, to text."""
    return value if value is None or isinstance(value, float | int | str) else str(value)


def _iter_findings(usage: FlowUsage) -> Iterator[Finding]:
    """Yield the rows of the data that fall in a table's gap, then the rules and table rows without a hit."""
    for table in usage.tables:
        if (unmatched := table.rows[-1]).row_count and unmatched.label != "ELSE":
            yield Finding(f"Table {table.name} has no result for {unmatched.row_count:,} of the data's rows.")
    yield from (
        Finding(f"No row of the data is decided by {rule.label}.")
        for rule in usage.rules
        if not rule.row_count
    )
    for table in usage.tables:
        for number, row in enumerate(table.rows[:-1], 1):
            if not row.row_count:
                yield Finding(f"No row of the data reaches row {number} of table {table.name}.", (number,))
