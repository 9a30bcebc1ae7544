"""Column encoding. Each unique value goes through `Feature.encode`, as a record's values do."""

from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import polars as pl

from rulewood.core.column_view import ChunkedColumn, ColumnView, decode_column
from rulewood.core.dates import format_day_number
from rulewood.core.number_notation import NumberNotation
from rulewood.core.schema import Feature, FeatureKind
from rulewood.core.text_pool import TextPool
from rulewood.data.encoding.arrow import iter_chunk_buffers
from rulewood.data.encoding.date_formats import DateReader
from rulewood.data.encoding.factorize import FactorizedColumn
from rulewood.data.encoding.number_formats import NumberReader, infer_separator_from_frame
from rulewood.data.encoding.units import infer_units, validate_units
from rulewood.errors import CellError
from rulewood.utils.array_types import ColumnArray
from rulewood.utils.gather import gather_values

_MIN_VIEW_ROWS = 2000
_SAMPLE_ROWS = 2000
_NUMPY_DTYPES = {
    pl.Float64,
    pl.Float32,
    pl.Int64,
    pl.Int32,
    pl.Int16,
    pl.Int8,
    pl.UInt64,
    pl.UInt32,
    pl.UInt16,
    pl.UInt8,
}


class ColumnEncoder:
    """An encoder for the columns of one frame. Other columns can resolve an ambiguous decimal separator."""

    def __init__(
        self,
        frame: pl.DataFrame,
        number_reader: NumberReader,
        date_reader: DateReader | None = None,
        texts: TextPool | None = None,
    ) -> None:
        """Prepare to encode. A table's batches share the readers. Text fields are added to `texts`."""
        self._frame, self._date_reader, self._texts = frame, date_reader or DateReader(), texts
        self.number_reader = number_reader

    def encode_as_view(self, feature: Feature, series: pl.Series) -> ColumnView | ChunkedColumn:
        """Encode `series` as a view, deferring dictionary lookup and null filling to avoid a full copy."""
        if not feature.is_numeric and feature.kind is not FeatureKind.DATE:
            factorized = FactorizedColumn.from_series(series)
            return ColumnView(factorized.indexes, _encode_unique_values(feature, factorized, self._texts))
        if type(series.dtype) not in _NUMPY_DTYPES or not feature.is_plain_number or feature.is_percent:
            return ColumnView(self.encode(feature, series))
        return view_numbers(series) if requires_copy(series) else ColumnView(series.to_numpy())

    def encode(self, feature: Feature, series: pl.Series) -> ColumnArray:
        """Encode `series` as in `FeatureBlock`, except that infinities are kept.

        The caller rejects infinities when it has the values in the CPU cache.

        Raises:
            CellError: If a value is invalid for `feature`.
        """
        if feature.kind is FeatureKind.DATE:
            if feature.missing_markers:
                dates = series.dt.date() if isinstance(series.dtype, pl.Datetime) else series
                series = nullify_missing_markers(feature, dates.cast(pl.String))
            return _validate_bounds(feature, self._date_reader.parse_column(series))
        if feature.domain and feature.is_numeric:
            return _encode_declared_numbers(feature, series)
        dtype, formatted_texts = series.dtype, None
        if feature.is_numeric and dtype.is_numeric():
            numbers = to_numpy_array(series if type(dtype) in _NUMPY_DTYPES else series.cast(pl.Float64))
        elif feature.is_numeric and isinstance(dtype, pl.String | pl.Categorical | pl.Enum):
            texts = nullify_missing_markers(feature, series.cast(pl.String))
            if feature.is_boolean:
                texts = _replace_boolean_texts(texts)
            decimal_comma = feature.notation is not None and feature.notation.decimal_comma
            numbers = to_numpy_array(self.number_reader.parse_column(texts, self._frame, decimal_comma))
            formatted_texts = texts if series.name in self.number_reader.formatted_columns else None
        else:
            return encode_factorized(feature, FactorizedColumn.from_series(series), self._texts)
        if feature.missing_markers:
            markers = pl.Series(feature.missing_markers).cast(pl.Float64, strict=False).to_numpy()
            numbers = np.where(np.isin(numbers, markers), np.nan, numbers)
        if feature.notation:
            validate_units(feature, formatted_texts, numbers)
        return _validate_bounds(feature, numbers)

    def fit_notation(self, feature: Feature, series: pl.Series, numbers: ColumnArray) -> Feature:
        """Return `feature` with the notation of `series`, for which `encode` has returned `numbers`.

        Raises:
            NotationError: If the column mixes percentages with other numbers, or has two currencies.
        """
        notation = NumberNotation()
        if series.name in self.number_reader.formatted_columns:
            notation = infer_units(feature, series.cast(pl.String), numbers)
        separator = self.number_reader.get_separator(series.name) or self._frame_separator
        is_boolean = not (notation.is_percent or notation.currency) and all(
            ((part == 0) | (part == 1) | (part != part)).all() for part in (numbers[:100], numbers)
        )
        notation = replace(notation, decimal_comma=separator == ",")
        return replace(feature, notation=notation, is_boolean=is_boolean)

    @cached_property
    def _frame_separator(self) -> str | None:
        """The decimal separator that the frame's columns agree on. None if no text has a comma."""
        texts = (series.head(_SAMPLE_ROWS) for series in self._frame if series.dtype == pl.String)
        has_comma = any(series.str.contains("[0-9],[0-9]").any() for series in texts)
        return infer_separator_from_frame(self._frame) if has_comma else None


def _validate_bounds(feature: Feature, numbers: ColumnArray) -> ColumnArray:
    """Return the encoded `numbers`. Raise CellError for the first one outside `feature.bounds`."""
    if not feature.bounds:
        return numbers
    minimum, maximum = feature.bounds
    is_outside = numbers < np.float64(-np.inf if minimum is None else minimum)
    is_outside |= numbers > np.float64(np.inf if maximum is None else maximum)
    if feature.special_codes:
        is_outside &= ~np.isin(numbers, feature.special_codes)
    if is_outside.any():
        number = float(numbers[row := int(is_outside.argmax())])
        value = (
            (int(number) if number.is_integer() else number)
            if feature.is_numeric
            else format_day_number(number)
        )
        try:
            feature.check_bounds(number, value)
        except ValueError as error:
            raise CellError(feature.name, row, str(error)) from None
    return numbers


def _replace_boolean_texts(series: pl.Series) -> pl.Series:
    """Replace true and false, in any case, with 1 and 0."""
    if series.cast(pl.Float64, strict=False).null_count() == series.null_count():
        return series
    return series.str.replace(r"(?i)^\s*true\s*$", "1").str.replace(r"(?i)^\s*false\s*$", "0")


def _encode_declared_numbers(feature: Feature, series: pl.Series) -> ColumnArray:
    """Encode a numeric feature that has a `domain`. Only rows that are not valid numbers are factorized."""
    assert feature.domain is not None
    if not (series.dtype.is_numeric() or series.dtype == pl.String):
        return encode_factorized(feature, FactorizedColumn.from_series(series))
    numbers = series.cast(pl.Float64, strict=False).to_numpy().copy()
    markers = [marker for marker in feature.parsed_missing_markers if isinstance(marker, float)]
    with np.errstate(invalid="ignore"):
        rows = np.flatnonzero(~feature.domain.contains_numbers(numbers) | np.isin(numbers, markers))
    if len(rows):
        try:
            numbers[rows] = encode_factorized(feature, FactorizedColumn.from_series(series.gather(rows)))
        except CellError:  # Encoding the whole column raises the error with the right row index.
            return encode_factorized(feature, FactorizedColumn.from_series(series))
    return numbers


def nullify_missing_markers(feature: Feature, series: pl.Series) -> pl.Series:
    """Replace the strings that match `feature.missing_markers` with null."""
    if not feature.missing_markers or series.dtype != pl.String:
        return series
    markers = [marker.strip().lower() for marker in feature.missing_markers]
    return series.set(series.str.strip_chars().str.to_lowercase().is_in(markers).fill_null(False), None)


def requires_copy(series: pl.Series) -> bool:
    """Return whether a numeric `series` is long, and has nulls or chunks that prevent a NumPy view."""
    return len(series) >= _MIN_VIEW_ROWS and (series.has_nulls() or series.n_chunks() > 1)


def to_numpy_array(numbers: pl.Series) -> ColumnArray:
    """Convert a numeric series to a NumPy array, with NaN for null. The result may alias the series."""
    if not requires_copy(numbers):
        return numbers.to_numpy()
    if numbers.has_nulls():
        return decode_column(view_numbers(numbers))
    # Concatenation preserves the dtype, so large integers stay exact.
    return np.concatenate([chunk.values for chunk in iter_chunk_buffers(numbers)])


def view_numbers(numbers: pl.Series) -> ColumnView | ChunkedColumn:
    """Return a zero-copy view of a numeric series."""
    chunks = tuple(
        ColumnView(values, validity=validity) for values, validity, _ in iter_chunk_buffers(numbers)
    )
    return (
        ChunkedColumn(chunks, (0, *accumulate(chunk.row_count for chunk in chunks)))
        if chunks[1:]
        else chunks[0]
    )


def encode_factorized(
    feature: Feature, factorized: FactorizedColumn, texts: TextPool | None = None
) -> ColumnArray:
    """Encode each unique value once, and return the code of every row."""
    return gather_values(_encode_unique_values(feature, factorized, texts), factorized.indexes)


def _encode_unique_values(
    feature: Feature, factorized: FactorizedColumn, texts: TextPool | None
) -> ColumnArray:
    """Return the code of each unique value. Raise CellError for the first row with an invalid value."""
    canonical_codes, error_messages = feature.canonical_codes, dict[int, str]()

    def encode_noncanonical(index: int, value: object) -> float:
        """Encode `value`. If it is invalid, record the error under `index` and return NaN."""
        try:
            return np.nan if value is None and not feature.domain else feature.encode(value, texts)
        except ValueError as error:
            error_messages[index] = str(error)
            return np.nan

    codes = [
        canonical_codes[value] if value in canonical_codes else encode_noncanonical(index, value)
        for index, value in enumerate(factorized.unique_values)
    ]
    if error_messages and (is_invalid := np.isin(factorized.indexes, list(error_messages))).any():
        row = int(is_invalid.argmax())
        raise CellError(feature.name, row, error_messages[int(factorized.indexes[row])])
    return np.array(
        codes, np.float64 if feature.is_numeric or feature.kind is FeatureKind.TEXT else np.float32
    )
