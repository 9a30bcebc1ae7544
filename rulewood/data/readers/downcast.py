"""Downcasting of text batches to compact columns, as text uses several times the memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import TypeAlias

import numpy as np
import polars as pl

from rulewood.data.encoding.columns import view_numbers
from rulewood.data.encoding.factorize import FactorizedColumn
from rulewood.data.encoding.number_formats import (
    DecimalCandidates,
    contains_numeric_codes,
    may_contain_numbers,
    parse_plain_numbers,
)
from rulewood.utils.array_types import FloatArray

BatchReader: TypeAlias = Callable[[set[str]], Iterable[pl.DataFrame]]
"""Reads the table's batches, parsing as floats the columns that are in the set when each batch is read."""


def downcast_batches(
    read_batches: BatchReader, numeric_candidates: set[str], default_separator: str | None, expected_rows: int
) -> pl.DataFrame:
    """Read all batches, and downcast text columns to Float64 or Categorical.

    Types are chosen from the first batch. A column reverts to text if later batches contradict its type, so
    type inference loses no information.

    Args:
        read_batches: Reads the table. It is called again if a numeric column must be reread as text.
        numeric_candidates: The columns that may be converted to Float64.
        default_separator: The default decimal separator, or None if it is unknown.
        expected_rows: The estimated row count, which sizes the buffers.
    """
    float_columns: set[str] = set()
    batches = iter(read_batches(float_columns))
    first_batch = next(batches)
    if expected_rows <= 2 * first_batch.height or not first_batch.height:  # A small table gains nothing.
        return pl.concat([first_batch, *batches])
    categorical_dtypes = {
        series.name: pl.Categorical(pl.Categories.random())
        for series in first_batch
        if _is_low_cardinality_text(series)
    }
    numeric_buffers = {
        series.name: np.empty(expected_rows + expected_rows // 4)
        for series in first_batch
        if series.name in numeric_candidates
        and series.name not in categorical_dtypes
        and _try_parse_numbers(series, default_separator) is not None
    }
    # A column with fractions cannot hold codes such as 007, so the reader can parse it directly as floats.
    float_columns |= {name for name in numeric_buffers if _contains_fractions(first_batch.get_column(name))}

    text_chunks: defaultdict[str, list[pl.Series]] = defaultdict(list)
    reread_columns, row_count = set(), 0
    for batch in chain([first_batch], batches):
        for series in batch:
            if (name := series.name) not in numeric_buffers:
                text_chunks[name].append(
                    _cast_to_categorical(series, categorical_dtypes[name])
                    if name in categorical_dtypes
                    else series
                )
            elif (parsed := _try_parse_numbers(series, default_separator)) is None:
                del numeric_buffers[name]
                reread_columns.add(name)
            else:
                numeric_buffers[name] = _append_numbers(numeric_buffers[name], row_count, parsed)
        row_count += batch.height

    for name in reread_columns:
        text_chunks[name].clear()
    for batch in read_batches(set()) if reread_columns else ():
        for name in reread_columns:
            text_chunks[name].append(batch.get_column(name))
    columns = {name: pl.Series(name, values[:row_count]) for name, values in numeric_buffers.items()}
    for name, chunks in text_chunks.items():
        columns[name] = series = pl.concat(chunks)
        if name in categorical_dtypes and _contains_numbers(series.unique().cast(pl.String)):
            columns[name] = series.cast(pl.String)
    return pl.DataFrame([columns[name] for name in first_batch.columns])


def _is_low_cardinality_text(series: pl.Series) -> bool:
    """Return whether no value is a number and fewer than 10% of the values are unique."""
    return not series.cast(pl.Float64, strict=False).count() and 0 < 10 * series.n_unique() < len(series)


def _cast_to_categorical(series: pl.Series, dtype: pl.Categorical) -> pl.Series:
    """Return `series.cast(dtype)`, with one category lookup per unique value."""
    unique_values, indexes = FactorizedColumn.from_series(series)
    return pl.Series(series.name, unique_values, dtype)[pl.Series(indexes)]


def _contains_numbers(series: pl.Series) -> bool:
    """Return whether any string parses as a number with either decimal separator."""
    return may_contain_numbers(series) and any(
        parsed.count() for parsed in DecimalCandidates.from_series(series)
    )


def _contains_fractions(series: pl.Series) -> bool:
    """Return whether every non-null value is a number and at least one is not an integer."""
    numbers = series.cast(pl.Float64, strict=False)
    return numbers.count() == series.count() and bool((numbers % 1 > 0).any())


def _try_parse_numbers(series: pl.Series, default_separator: str | None) -> pl.Series | None:
    """Parse `series` as plain numbers. Return None if it has other text, or codes such as 007."""
    numbers = parse_plain_numbers(series, default_separator)
    return None if numbers is None or contains_numeric_codes(series) else numbers


def _append_numbers(buffer: FloatArray, start: int, numbers: pl.Series) -> FloatArray:
    """Write `numbers` to `buffer` at index `start`, and return the buffer, reallocated if it was too small.

    Overallocation is free, because pages that are never written use no physical memory.
    """
    if (stop := start + len(numbers)) > len(buffer):
        buffer, old_buffer = np.empty(2 * stop), buffer
        buffer[:start] = old_buffer[:start]
    if stop > start:
        view_numbers(numbers).copy_to(buffer[start:stop])
    return buffer
