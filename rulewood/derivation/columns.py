"""Derived columns of frames and tables."""

from collections.abc import Iterable, Iterator, Sequence, Set

import polars as pl

from rulewood.core.column_names import normalize_name
from rulewood.core.schema import Feature
from rulewood.core.text_pool import TextPool
from rulewood.data.encoding.columns import ColumnEncoder
from rulewood.data.encoding.date_formats import DateReader
from rulewood.data.encoding.number_formats import NumberReader
from rulewood.data.table import Table
from rulewood.derivation.compiled import CompiledDerivation, DerivedDictionary
from rulewood.expressions.typed_values import ScalarType
from rulewood.flows.frame_inputs import FieldColumns
from rulewood.policy.steps import Derivation
from rulewood.utils.array_types import ColumnArray, FloatArray


def list_visible_columns(columns: Iterable[str], derived_names: Iterable[str]) -> list[str]:
    """List the `columns` that none of `derived_names` hides."""
    derived_keys = set(map(normalize_name, derived_names))
    return [name for name in columns if normalize_name(name) not in derived_keys]


class BatchDeriver:
    """Adds derived columns to the batches of one table."""

    def __init__(self, table: Table, derivation: Derivation, deriver: CompiledDerivation) -> None:
        """Prepare to run `deriver`, the compiled `derivation`. Raise FieldError if `table` lacks a field."""
        self._field_columns = FieldColumns(table, [field.name for field in derivation.fields], None)
        self._deriver, self._date_reader = deriver, DateReader(table.iter_batches)
        self._number_reader = NumberReader(table.decimal_separator, table.default_decimal_separator)

    def derive_batch(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Return `batch` with the derived columns, in place of any columns of their names.

        Raises:
            CellError: If a value is invalid.
        """

        def encode_column(feature: Feature, texts: TextPool) -> ColumnArray:
            encoder = ColumnEncoder(batch, self._number_reader, self._date_reader, texts)
            return encoder.encode(feature, self._field_columns.get_series(batch, feature))

        columns = self._deriver.derive_columns(encode_column, batch.height)
        kept_columns = map(batch.get_column, list_visible_columns(batch.columns, columns))
        return pl.DataFrame([*kept_columns, *map(_build_series, columns, columns.values())])


def _build_series(name: str, column: FloatArray | DerivedDictionary) -> pl.Series:
    """Convert a derived column to a series. Text is categorical, so that it is never inferred as numbers."""
    if not isinstance(column, DerivedDictionary):
        return pl.Series(name, column)
    values = pl.Series(name, column.values, pl.Boolean if column.type is ScalarType.BOOLEAN else pl.String)
    if column.type is ScalarType.DATE:
        values = values.str.to_date("%Y-%m-%d")
    elif column.type is ScalarType.TEXT:
        values = values.cast(pl.Enum(values.drop_nulls()))
    return values.gather(column.indexes)


class ExtendedTable(Table):
    """The base of the tables that have the columns of `source`, and then the columns `derived_names`."""

    def __init__(self, source: Table, derived_names: Sequence[str]) -> None:
        super().__init__([*list_visible_columns(source.columns, derived_names), *derived_names], {})
        self.source, self.metadata, self.skipped_rows = source, source.metadata, source.skipped_rows
        self.decimal_separator = source.decimal_separator
        self.default_decimal_separator = source.default_decimal_separator
        declared_names = list_visible_columns(source.declared_features, derived_names)
        self.declared_features = {name: source.declared_features[name] for name in declared_names}

    def format_row_location(self, row_index: int) -> str:
        return self.source.format_row_location(row_index)


class DerivedTable(ExtendedTable):
    """A table with the derived features of a model."""

    def __init__(self, source: Table, derivation: Derivation, deriver: CompiledDerivation) -> None:
        """Wrap `source`. See `BatchDeriver`."""
        super().__init__(source, [step.name for step in derivation.steps])
        self.derive_batch = BatchDeriver(source, derivation, deriver).derive_batch
        field_keys = {normalize_name(field.name) for field in derivation.fields}
        self._field_columns = [name for name in source.columns if normalize_name(name) in field_keys]

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        row_offset = 0
        for batch in self.source.iter_batches():
            with self.add_error_location(range(row_offset, row_offset + batch.height)):
                derived_batch = self.derive_batch(batch)
            row_offset += batch.height
            yield derived_batch

    def read_all(self, text_columns: Set[str] = frozenset()) -> pl.DataFrame:
        frame = self.source.read_all({*text_columns, *self._field_columns})
        with self.add_error_location(range(frame.height)):
            return self.derive_batch(frame)


def add_derived_columns(table: Table, derivation: Derivation | None) -> Table:
    """Return `table` with the columns of `derivation`, or `table` itself for None.

    Raises:
        FieldError: If `table` lacks a field of `derivation`.
    """
    if derivation is None:
        return table
    return DerivedTable(table, derivation, CompiledDerivation.from_derivation(derivation))
