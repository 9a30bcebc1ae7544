"""Monitor a version from the decision log. This imports Polars, so a server never imports it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
import polars as pl

from rulewood.audit.flows.outcomes import get_outcome_schema
from rulewood.audit.monitoring import MonitoringReport, ObservationBatch, monitor_frames
from rulewood.core.output_columns import format_probability_column
from rulewood.core.schema import Feature
from rulewood.core.values import format_category, format_exact_number
from rulewood.data.encoding.columns import ColumnEncoder
from rulewood.data.encoding.number_formats import NumberReader
from rulewood.data.sources import DataSource, open_table
from rulewood.data.table import ReadOptions, Table
from rulewood.errors import CellError, OptionError, RulewoodError, format_list, truncate_repr
from rulewood.options import build_options, option, validate_option_names
from rulewood_store.references import Reference
from rulewood_store.store import Store

_MAX_EXAMPLES = 5


@dataclass(frozen=True)
class OutcomeOptions:
    """Outcomes."""

    id_column: str | None = option(None, "The id column. The default is decision_id, or else request_id.")
    outcome_column: str | None = option(None, "The outcome column. The default is the model's target.")


@dataclass(frozen=True)
class OutcomeLoadResult:
    """The row counts from loading outcomes."""

    matched_count: int
    """The number of rows whose outcome was stored."""
    blank_count: int
    """The number of rows that were skipped because their outcome is missing."""
    unmatched_count: int
    """The number of rows whose id does not identify exactly one decision."""
    unmatched_examples: tuple[str, ...]
    """The first five unmatched ids."""
    ambiguous_count: int = 0
    """The number of unmatched rows whose id names several different records."""
    ambiguous_examples: tuple[str, ...] = ()
    """The first five ambiguous ids."""


def monitor(
    store: Store,
    reference: str | Reference,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    most: int | None = None,
) -> MonitoringReport:
    """Report a version's drift, rule usage and calibration from its logged decisions.

    A retry with the same request id, record and answer counts once.

    Args:
        store: The model store.
        reference: A reference to the version.
        since: The start of the period, inclusive. A naive time is in UTC.
        until: The end of the period, exclusive.
        most: The maximum number of decisions to read. The latest are selected.

    Returns:
        The monitoring report.

    Raises:
        NotFoundError: If `reference` names no version.
        OptionError: If `most` is less than 1.
    """
    version = store.version(reference)
    name, number = version.name, version.number
    model = store.decisions.model(name, number)
    frames = store.decisions.frames(name, version=number, since=since, until=until, most=most)
    class_columns = ["prediction", *(format_probability_column(label) for label in model.schema.labels)]

    def iter_observations() -> Iterator[ObservationBatch]:
        """Yield each non-empty frame of decisions, joined with its observed outcomes."""
        for frame in frames:
            if frame.is_empty():
                continue
            times = frame[frames.named("time")]
            outcomes_by_id = store.decisions.get_outcomes(name, number, times[0], times[-1])
            ids = frame[frames.named("decision_id")]
            outcomes = pl.Series(
                list(map(outcomes_by_id.get, ids)) if outcomes_by_id else [None] * len(ids), dtype=pl.String
            )
            predictions = {
                column: frame[frames.named(column)]
                for column in (class_columns if model.schema.labels else [] if model.is_flow else ["value"])
            }
            yield ObservationBatch(times, frame, pl.DataFrame(predictions), outcomes)

    return monitor_frames(model, iter_observations())


def load_outcomes(
    store: Store, reference: str | Reference, data: DataSource, **options: object
) -> OutcomeLoadResult:
    """Store the observed outcomes of a model's decisions, whichever version made them.

    A new outcome replaces an earlier one for the same decision. If any row is invalid, nothing is stored.

    Args:
        store: The model store.
        reference: A reference to the version whose target defines the valid outcomes.
        data: A table with a column of decision ids or request ids, and a column of outcomes.
        **options: `id_column`, `outcome_column` and the options for reading `data`.

    Returns:
        The numbers of matched, blank and unmatched rows.

    Raises:
        NotFoundError: If `reference` names no version.
        OptionError: If an option is unknown, or there is no id column.
        DataError: If `data` cannot be read, or contains an invalid id or outcome.
    """
    validate_option_names(options, [OutcomeOptions, ReadOptions])
    version, outcome_options = store.version(reference), build_options(OutcomeOptions, options)
    target = get_outcome_schema(store.decisions.model(version.name, version.number)).target
    outcome_column = outcome_options.outcome_column or target.name
    with open_table(data, build_options(ReadOptions, options), expected_columns=[outcome_column]) as table:
        column_names = table.resolve_columns(
            [
                outcome_options.id_column or _find_id_column(table),
                outcome_column,
            ]
        )
        # The first pass validates every row before anything is written.
        outcome_count = sum(
            bool(outcome)
            for pairs in _iter_outcome_pairs(table, target, *column_names)
            for _, outcome in pairs
        )
        row_count, unmatched_count, examples = 0, 0, list[str]()
        ambiguous_count, ambiguous_examples = 0, list[str]()
        for pairs in _iter_outcome_pairs(table, target, *column_names):
            unmatched_ids = store.decisions.record_outcomes(version.name, [pair for pair in pairs if pair[1]])
            row_count, unmatched_count = row_count + len(pairs), unmatched_count + len(unmatched_ids)
            examples += [unmatched.id for unmatched in unmatched_ids[: _MAX_EXAMPLES - len(examples)]]
            ambiguous_ids = [unmatched.id for unmatched in unmatched_ids if unmatched.is_ambiguous]
            ambiguous_count += len(ambiguous_ids)
            ambiguous_examples = list(dict.fromkeys(ambiguous_examples + ambiguous_ids))[:_MAX_EXAMPLES]
    return OutcomeLoadResult(
        outcome_count - unmatched_count,
        row_count - outcome_count,
        unmatched_count,
        tuple(examples),
        ambiguous_count,
        tuple(ambiguous_examples),
    )


def _find_id_column(table: Table) -> str:
    """Return the column that matches decision_id or else request_id. Raise OptionError if there is none."""
    for name in ("decision_id", "request_id"):
        with suppress(RulewoodError):
            return table.resolve_columns([name])[0]
    raise OptionError(
        f"No column is named decision_id or request_id. "
        f"Set `id_column` to one of {format_list(table.columns)}."
    )


def _iter_outcome_pairs(
    table: Table, target: Feature, id_column: str, outcome_column: str
) -> Iterator[list[tuple[str, str]]]:
    """Yield batches of (id, outcome) pairs. Each outcome is in canonical form, or empty if it is missing."""
    number_reader, start = NumberReader(table.decimal_separator, table.default_decimal_separator), 0
    for batch in table.iter_batches():
        with table.add_error_location(range(start, start := start + batch.height)):
            values, labels = batch[outcome_column], target.categories
            encoder = ColumnEncoder(batch, number_reader)
            codes = np.asarray(encoder.encode(replace(target, name=outcome_column), values), np.float64)
            if (is_invalid := np.isinf(codes) if target.is_numeric else codes == target.unseen_code).any():
                row = int(is_invalid.argmax())
                expected = f"one of {format_list(labels)}" if labels else "a finite number"
                raise CellError(outcome_column, row, f"{truncate_repr(values[row])} is not {expected}")
            outcomes = [
                "" if math.isnan(code) else labels[int(code)] if labels else format_exact_number(code)
                for code in codes.tolist()
            ]
            pairs = [
                (_format_id(id_column, row, value), outcomes[row])
                for row, value in enumerate(batch[id_column])
            ]
        yield pairs


def _format_id(column: str, row_index: int, value: object) -> str:
    """Convert an id to text. Raise CellError if the value cannot represent an id exactly."""
    try:
        return value if isinstance(value, str) else format_category(value)
    except ValueError:
        raise CellError(
            column, row_index, f"{truncate_repr(value)} is not an exact id; give it as text"
        ) from None
