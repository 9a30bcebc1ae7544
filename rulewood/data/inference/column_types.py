"""Column type inference, from all values of a column."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import polars as pl

from rulewood.core import values
from rulewood.core.column_view import AnyColumn, ColumnView
from rulewood.core.schema import Feature, FeatureKind
from rulewood.data.encoding.booleans import fit_boolean_feature
from rulewood.data.encoding.columns import (
    ColumnEncoder,
    encode_factorized,
    nullify_missing_markers,
    requires_copy,
)
from rulewood.data.encoding.factorize import FactorizedColumn
from rulewood.data.encoding.number_formats import (
    DecimalCandidates,
    contains_numeric_codes,
    is_missing,
    may_contain_numbers,
)
from rulewood.data.inference.column_options import ColumnSpec
from rulewood.data.inference.dates import contains_dates, contains_numeric_dates
from rulewood.data.inference.exclusions import (
    NESTED_VALUES_REASON,
    format_date_reason,
    get_categorical_exclusion_reason,
    get_numeric_exclusion_reason,
)
from rulewood.data.inference.value_counts import LOCAL_COUNTER, ValueCounter
from rulewood.errors import CellError, NotationError
from rulewood.utils.array_types import ColumnArray

_MAX_LOW_CARDINALITY = 12
_MAX_INVALID_STRINGS = 20
_MIN_INTEGER_CODE = 10**15


class InferredFeature(NamedTuple):
    """A feature, its encoded column, and an optional note for the user about how it was parsed."""

    feature: Feature
    column: AnyColumn
    note: str = ""


class InferredType(NamedTuple):
    """A column's inferred kind, and an optional note for the user."""

    kind: FeatureKind
    note: str = ""
    factorized: FactorizedColumn | None = None
    """The factorized column, if inference computed it, for reuse in encoding."""


def infer_feature(spec: ColumnSpec, series: pl.Series, encoder: ColumnEncoder) -> InferredFeature | str:
    """Infer a column's feature and encode its values.

    Returns:
        The feature and its encoded column, or the exclusion reason if the column is unusable.

    Raises:
        CellError: If a value is invalid for the declared or inferred kind.
    """
    feature, note, factorized = spec.feature, "", None
    if series.dtype.is_nested() or series.dtype in (pl.Object, pl.Binary):
        return NESTED_VALUES_REASON
    if spec.is_derived and series.dtype.is_temporal():
        return "a derived date, which only expressions can read"
    if not spec.is_user_declared and contains_dates(feature, series, spec.counter):
        return "dates; derive a number, such as an age in days, to use them"
    if spec.is_derived and not spec.has_declared_kind:
        feature = replace(
            feature, kind=FeatureKind.NUMBER if series.dtype.is_float() else FeatureKind.CATEGORY
        )
    elif not spec.has_declared_kind:
        kind, note, factorized = infer_column_type(
            nullify_missing_markers(feature, series), encoder, spec.counter
        )
        feature = replace(feature, kind=kind)
        # Unix times in microseconds or nanoseconds have as many digits as codes.
        if note and contains_numeric_dates(feature, series.cast(pl.Float64, strict=False).to_numpy()):
            return format_date_reason(feature.name)
    if feature.is_numeric:
        try:
            feature, column = fit_numeric_feature(feature, series, encoder)
            feature = encoder.fit_notation(feature, series, column)
        except NotationError:
            raise
        except CellError as error:
            remedy = f"; correct it, or set `missing=VALUE` or `category={series.name!r}`"
            raise CellError(error.column, error.row_index, error.cause + remedy) from None
        reason = get_numeric_exclusion_reason(feature, column, spec)
        if feature.is_percent:
            note = "percentages, read as shares: send 0.12 for 12%"
        if not reason and series.dtype.is_numeric() and requires_copy(series):
            # A view avoids retaining the NaN-filled copy.
            return InferredFeature(feature, encoder.encode_as_view(feature, series), note)
        return reason or InferredFeature(feature, column, note)
    feature, column = fit_categorical_feature(
        replace(feature, special_codes=()), series, factorized, spec.counter
    )
    feature, column = fit_boolean_feature(feature, column)
    return get_categorical_exclusion_reason(feature, column, spec) or InferredFeature(
        feature, _downcast_codes(feature, column), note
    )


def _downcast_codes(feature: Feature, codes: ColumnArray) -> ColumnArray | ColumnView:
    """Store `codes` in the smallest integer dtype, with a dictionary if NaN must be represented."""
    missing_code = feature.unseen_code + 1
    narrow_codes = np.fmin(codes, missing_code).astype(np.min_scalar_type(missing_code))
    return (
        ColumnView(narrow_codes, np.append(np.arange(missing_code), np.nan))
        if feature.had_missing
        else narrow_codes
    )


def fit_numeric_feature(
    feature: Feature, series: pl.Series, encoder: ColumnEncoder
) -> tuple[Feature, ColumnArray]:
    """Encode a numeric column, and return the updated `feature` and the values.

    `had_missing` is set if a value is missing, and `training_range` is widened to include the values.

    Raises:
        CellError: If a value is not a number or is infinite.
    """
    column = encoder.encode(feature, series)
    if not len(column):
        return feature, column
    if np.isnan(low := column.min()):
        feature, low = replace(feature, had_missing=True), np.fmin.reduce(column)
    high = np.fmax.reduce(column)
    if np.isinf(low) or np.isinf(high):
        row = int(np.isinf(column).argmax())
        raise CellError(feature.name, row, f"{column[row]} is not a finite number")
    if float(low) in feature.special_codes or float(high) in feature.special_codes:
        ordinary_values = np.where(np.isin(column, feature.special_codes), np.nan, column)
        low, high = np.fmin.reduce(ordinary_values), np.fmax.reduce(ordinary_values)
    if np.isnan(low):
        return feature, column
    # Adding 0.0 converts -0.0, so that the digest does not depend on the row order.
    bounds = (float(low) + 0.0, float(high) + 0.0, *(feature.training_range or ()))
    return replace(feature, training_range=(min(bounds), max(bounds))), column


def fit_categorical_feature(
    feature: Feature,
    series: pl.Series,
    factorized: FactorizedColumn | None = None,
    counter: ValueCounter = LOCAL_COUNTER,
    fold_quotes: bool = True,
) -> tuple[Feature, ColumnArray]:
    """Collect a column's categories, and return the updated `feature` and each row's code.

    A category's canonical spelling is the declared one, or else the most frequent. Pass
    `fold_quotes=False` to extend a feature that distinguishes typographic from ASCII quotes.

    Raises:
        CellError: If a value is not a valid category, or is absent from the declared order.
    """
    factorized = factorized or FactorizedColumn.from_series(series)
    counts = counter.count_occurrences(factorized).tolist()
    feature = feature.enable_quote_folding() if fold_quotes else feature
    order = {
        values.normalize_category(text, feature.keep_case, feature.fold_quotes): text
        for text in feature.categories
    }
    spelling_counts: defaultdict[str, dict[str, int]] = defaultdict(dict)
    had_missing = False
    for index, (value, count) in enumerate(zip(factorized.unique_values, counts, strict=True)):
        if not count:
            continue
        try:
            key = feature.get_category_key(text := values.format_category(value))
            if key not in order and feature.is_missing_marker(text):
                had_missing = True
                continue
            if feature.kind is FeatureKind.ORDERED and key not in order:
                raise ValueError(f"{text!r} is not in the order that `ordered` gives")
        except ValueError as error:
            raise CellError(feature.name, int(np.argmax(factorized.indexes == index)), str(error)) from None
        spelling_counts[key][text] = spelling_counts[key].get(text, 0) + count
    canonical = order or {
        key: _choose_canonical_spelling(key, spelling_counts[key]) for key in sorted(spelling_counts)
    }
    alternatives = ((text, spelling_counts[key].keys() - {text}) for key, text in canonical.items())
    feature = replace(
        feature,
        categories=tuple(canonical.values()),
        spellings={text: tuple(sorted(spellings)) for text, spellings in alternatives if spellings},
        had_missing=had_missing,
    )
    feature = feature.mark_quotes() if feature.fold_quotes else feature
    return feature, encode_factorized(feature, factorized)


def _choose_canonical_spelling(key: str, spelling_counts: dict[str, int]) -> str:
    """Return the most frequent spelling of the category `key`, or `key` if that spelling starts with it."""
    _, most_frequent = min([(-count, text) for text, count in spelling_counts.items()])
    return key if most_frequent.startswith(key) else most_frequent  # So "1.0" becomes "1".


def contains_integer_codes(series: pl.Series) -> bool:
    """Return whether `series` has an integer dtype and a value of 16 or more digits, as codes do."""
    dtype = series.dtype
    is_wide_integer = dtype in (pl.Int64, pl.UInt64, pl.Int128) or (
        isinstance(dtype, pl.Decimal) and not dtype.scale
    )
    return is_wide_integer and cast(int, series.max() or 0) >= _MIN_INTEGER_CODE


def infer_column_type(
    series: pl.Series, encoder: ColumnEncoder, counter: ValueCounter = LOCAL_COUNTER
) -> InferredType:
    """Infer whether `series` is numeric or categorical.

    A mostly numeric column with a few other strings is numeric, so that encoding reports them as errors.
    """
    if series.dtype != pl.String and not series.dtype.is_numeric():
        return InferredType(FeatureKind.CATEGORY)
    factorized = None
    if series.dtype == pl.String and (
        encoder.number_reader.parse_plain(series.head(100)) is None
        or encoder.number_reader.parse_plain(series) is None
    ):
        factorized = FactorizedColumn.from_series(series)
        if not may_contain_numbers(texts := pl.Series(factorized.unique_values, dtype=pl.String)):
            return InferredType(FeatureKind.CATEGORY, factorized=factorized)
        counts = pl.Series(counter.count_occurrences(factorized))
        candidates = DecimalCandidates.from_series(texts)
        is_number = candidates.point_values.is_not_null() | candidates.comma_values.is_not_null()
        number_counts, text_counts = counts.filter(is_number), counts.filter(~is_number & ~is_missing(texts))
        text_fraction = float(text_counts.sum()) / max(
            float(text_counts.sum()) + float(number_counts.sum()), 1
        )
        if len(number_counts) > _MAX_LOW_CARDINALITY:
            is_mostly_numeric = (
                len(text_counts) <= min(_MAX_INVALID_STRINGS, len(number_counts) / 2) or text_fraction < 0.05
            )
        else:  # Such as 2, 3, 4 and 5more.
            is_mostly_numeric = len(number_counts) > 1 and (
                text_fraction < 0.01 or (text_counts.sum() == 1 and text_fraction < 0.1)
            )
        if not len(number_counts) or (len(text_counts) and not is_mostly_numeric):
            return InferredType(FeatureKind.CATEGORY, factorized=factorized)
    if contains_numeric_codes(series) or contains_integer_codes(series):
        note = f"codes, kept as text; for numbers, set `number={series.name!r}`"
        return InferredType(FeatureKind.CATEGORY, note, factorized)
    return InferredType(FeatureKind.NUMBER)
