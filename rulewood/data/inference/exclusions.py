"""Detection of columns to exclude from training: identifiers, constants and dates stored as numbers."""

import json

import numpy as np

from rulewood.core.schema import Feature
from rulewood.data.inference.column_options import ColumnSpec
from rulewood.data.inference.dates import contains_numeric_dates, find_date_evidence_rows
from rulewood.data.inference.name_hints import NameHint, get_key_hint
from rulewood.data.inference.value_counts import Cardinality
from rulewood.utils.array_types import ColumnArray

NESTED_VALUES_REASON = "holds lists or objects"

_MIN_ROWS = 10
# A column that is named as a key and has more distinct values is a key, however often they repeat.
_MAX_NUMERIC_KEY_VALUES, _MAX_TEXT_KEY_VALUES = 100, 1000
_MIN_EXPECTED_DUPLICATES = 7
# Scores and counts rarely have five digits. Unlike a duplicate rate, this does not depend on the row count.
_MIN_KEY_MAGNITUDE = 10_000


def format_date_reason(name: str) -> str:
    """Return the exclusion reason of the column `name`, which holds dates stored as numbers."""
    return f"dates; derive a number, such as an age in days, or set `number={name!r}`"


def get_numeric_exclusion_reason(feature: Feature, column: ColumnArray, spec: ColumnSpec) -> str | None:
    """Return why a numeric column is excluded, or None. A user-declared one must only be non-constant."""
    min_value, max_value = float(np.fmin.reduce(column)), float(np.fmax.reduce(column))
    if np.isnan(min_value):
        return "empty"
    if min_value == max_value and not feature.had_missing:
        return "constant"
    if spec.is_user_declared:
        return None
    if contains_numeric_dates(feature, column):
        return format_date_reason(feature.name)
    if (hint := get_key_hint(feature.name)) is NameHint.NONE or _find_fraction_rows(column):
        return None
    cardinality = spec.counter.compute_cardinality(feature, column)
    if hint is NameHint.WEAK or (hint is NameHint.MODERATE and max_value < _MIN_KEY_MAGNITUDE):
        is_key = _is_improbably_distinct(cardinality, max_value - min_value + 1)
    else:
        is_key = cardinality.distinct_count > _MAX_NUMERIC_KEY_VALUES or _is_mostly_distinct(cardinality, 0.5)
    description = "a row number" if feature.name.startswith("column_") else "an identifier"
    return f"{description}; to use it, set `number={feature.name!r}`" if is_key else None


def find_exclusion_evidence_rows(feature: Feature, column: ColumnArray) -> list[int]:
    """Return the rows, other than extremes, on which `get_numeric_exclusion_reason` depends for `column`."""
    may_be_key = get_key_hint(feature.name) is not NameHint.NONE
    return find_date_evidence_rows(feature, column) + (_find_fraction_rows(column) if may_be_key else [])


def get_categorical_exclusion_reason(feature: Feature, column: ColumnArray, spec: ColumnSpec) -> str | None:
    """Return why a categorical column is excluded, or None. A user-declared one must only be non-constant."""
    if not spec.is_user_declared and feature.categories and all(map(_is_nested_json, feature.categories)):
        return NESTED_VALUES_REASON
    if len(feature.categories) + feature.had_missing < 2:
        return "constant" if feature.categories else "empty"
    if spec.is_user_declared:
        return None
    cardinality = spec.counter.compute_cardinality(feature, column)
    if _is_mostly_distinct(cardinality, 0.9) or (
        cardinality.distinct_count > _MAX_TEXT_KEY_VALUES
        and get_key_hint(feature.name) in (NameHint.MODERATE, NameHint.STRONG)
    ):
        return f"an identifier or free text; to use it, set `category={feature.name!r}`"
    return None


def _is_nested_json(text: str) -> bool:
    """Return whether `text` is a JSON array or object, which is how text and SQL sources hold them."""
    try:
        return text.startswith(("[", "{")) and json.loads(text) is not None
    except (ValueError, RecursionError):
        return False


def _find_fraction_rows(column: ColumnArray) -> list[int]:
    """Return the first row whose value is not an integer, or an empty list."""
    is_fraction = np.floor(column) < column
    return [int(is_fraction.argmax())] if is_fraction.any() else []


def _is_mostly_distinct(cardinality: Cardinality, min_fraction: float) -> bool:
    """Return whether there are at least `_MIN_ROWS` values, and over `min_fraction` of them are distinct."""
    distinct_count, value_count = cardinality
    return value_count >= _MIN_ROWS and distinct_count > min_fraction * value_count


def _is_improbably_distinct(cardinality: Cardinality, range_width: float) -> bool:
    """Return whether integers have under 1% of the duplicates of random draws from `range_width` values."""
    distinct_count, value_count = cardinality
    expected_duplicates = min(value_count**2 / (2 * range_width), value_count)
    return (
        expected_duplicates >= _MIN_EXPECTED_DUPLICATES
        and value_count - distinct_count < expected_duplicates / 100
    )
