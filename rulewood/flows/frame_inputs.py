"""Binding of a model's fields to the columns of a table, where a flow lets some of them be absent."""

from collections.abc import Sequence

import polars as pl

from rulewood.core.column_names import normalize_name
from rulewood.core.ranges import find_reading_rows
from rulewood.core.schema import Feature, FeatureKind
from rulewood.data.table import Table
from rulewood.errors import CellError
from rulewood.flows.compiled_flow import CompiledFlow
from rulewood.utils.array_types import IntArray


class FieldColumns:
    """Finds the column of each field. A field without one is null where a record without it would be."""

    def __init__(self, table: Table, field_names: Sequence[str], flow: CompiledFlow | None) -> None:
        """Resolve `field_names`. Raise FieldError if one has no column and `flow` requires it."""
        self._flow, self._absent_optional_names = flow, list[str]()
        self._normalizes_text = "delimiter" in table.metadata or "sheet" in table.metadata
        present_names = list(dict.fromkeys(field_names))
        if not set(table.columns).issuperset(present_names):
            column_keys = set(map(normalize_name, table.columns))
            for name in [name for name in present_names if normalize_name(name) not in column_keys]:
                if _is_null_member(table, name, flow is not None and flow.policy.has_dmn_nulls):
                    present_names.remove(name)
                elif flow and name in flow.optional_fields:
                    present_names.remove(name)
                    self._absent_optional_names.append(name)
        self._columns_by_field = dict(zip(present_names, table.resolve_columns(present_names), strict=True))

    def get_series(self, batch: pl.DataFrame, feature: Feature) -> pl.Series:
        """Return the values of `feature` in `batch`. Text from a delimited file or sheet is trimmed NFC."""
        if (column_name := self._columns_by_field.get(feature.name)) is None:
            return pl.Series(feature.name, dtype=pl.Float64).clear(batch.height)
        series = batch.get_column(column_name)
        is_text = feature.kind is FeatureKind.TEXT and isinstance(series.dtype, pl.String | pl.Categorical)
        if self._normalizes_text and is_text:
            return series.cast(pl.String).str.strip_chars().str.normalize("NFC").replace("", None)
        return series

    def validate_absent_fields(self, step_hits: IntArray | None) -> None:
        """Raise CellError for the first row in which a model ran that reads a field without a column."""
        if not self._absent_optional_names or step_hits is None or self._flow is None:
            return
        violations = [
            (int(has_run.argmax()), name, self._flow.step_hits[gate].step_name)
            for name in self._absent_optional_names
            for gate in self._flow.optional_fields[name]
            if (has_run := find_reading_rows(step_hits, [gate])).any()
        ]
        if violations:
            row, name, step_name = min(violations)
            cause = f"there is no such column, and the model {step_name!r}, which reads it, runs for this row"
            raise CellError(name, row, cause)


def _is_null_member(table: Table, name: str, allows_absent_members: bool) -> bool:
    """Return whether the dotted `name`, which has no column, is null in every row. See `get_nested_value`."""
    root, *members = name.split(".")
    if members and allows_absent_members and any(column.startswith(f"{root}.") for column in table.columns):
        return True
    return any(
        name.startswith(f"{column}.") and not any(batch[column].count() for batch in table.iter_batches())
        for column in table.columns
    )
