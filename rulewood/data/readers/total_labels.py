"""A vectorized search for the rows that have a label such as "Total" and no record values after it."""

import re
from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple, Self

import polars as pl

from rulewood.core.values import NUMERIC_MISSING_MARKERS
from rulewood.data.readers.total_rows import TOTAL_LABEL

FILLER = re.compile(r"[-–—=_ +]*|all|n/a", re.IGNORECASE)
"""The text of a cell that stands for no value in a total row."""

_MISSING_MARKER = "|".join(map(pl.escape_regex, sorted(NUMERIC_MISSING_MARKERS)))
_LABEL_OR_FILLER = rf"{TOTAL_LABEL}|^\s*(?:{FILLER.pattern}|{_MISSING_MARKER})\s*$"
_PROFILED_ROWS = 1_000
_MAX_COMPARED_VALUES = 6  # For more values, a hash lookup is faster than one comparison for each.


class LabelColumn(NamedTuple):
    """A column that can hold the label of a total row."""

    position: int
    constant: str | None
    """The value that nearly every record has, and that a total row can repeat."""
    frequent_values: pl.Series
    """Values that are neither labels nor fillers. Excluding them is faster than a regular expression."""

    @classmethod
    def from_batch(cls, batch: pl.DataFrame, position: int, constant: str | None) -> Self:
        """Profile the column at `position` from the first rows of `batch`."""
        distinct = batch.to_series(position).head(_PROFILED_ROWS).unique().cast(pl.String)
        if batch.height < _PROFILED_ROWS or 2 * len(distinct) > _PROFILED_ROWS:
            return cls(position, constant, distinct.clear())
        is_ordinary = [not re.search(_LABEL_OR_FILLER, value or "") for value in distinct]
        return cls(position, constant, distinct.filter(is_ordinary))


def find_labelled_rows(batch: pl.DataFrame, columns: Sequence[LabelColumn]) -> list[int]:
    """Return the indexes of the rows with a label in one of `columns`, and no record value in a later one.

    The search runs from the last column to the first, so the first step eliminates most rows.

    Args:
        batch: The rows. Columns that are not String are ignored.
        columns: The columns to search, in ascending order of position.
    """
    labelled_indexes, indexes = list[int](), None
    for position, constant, frequent_values in reversed(columns):
        if (values := batch.to_series(position)).dtype != pl.String:
            continue
        values = values if indexes is None else values.gather(indexes)
        offsets = _find_labels_and_fillers(values, frequent_values)
        if not offsets.is_empty():
            has_label = values.gather(offsets).str.contains(TOTAL_LABEL).fill_null(False)
            labelled_indexes.extend((offsets if indexes is None else indexes[offsets]).filter(has_label))
            offsets = offsets.filter(~has_label)
        if constant is not None:
            if (is_constant := values.eq_missing(constant)).all():
                continue
            offsets.append(is_constant.arg_true())
        if offsets.is_empty():
            break
        indexes = offsets if indexes is None else indexes[offsets]
    return labelled_indexes


def _find_labels_and_fillers(values: pl.Series, frequent_values: pl.Series) -> pl.Series:
    """Return the indexes of the `values` that are null, fillers or labels."""
    if frequent_values.is_empty():
        return values.str.contains(_LABEL_OR_FILLER).fill_null(True).arg_true()
    if len(frequent_values) > _MAX_COMPARED_VALUES:
        indexes = (~values.is_in(frequent_values.implode(), nulls_equal=True)).arg_true()
    else:
        indexes = reduce(and_, (values != value for value in frequent_values)).fill_null(True).arg_true()
    if indexes.is_empty():
        return indexes
    return indexes.filter(values.gather(indexes).str.contains(_LABEL_OR_FILLER).fill_null(True))
