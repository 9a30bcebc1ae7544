"""Vectorized encoding of raw input columns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rulewood.core.nested_records import get_nested_value
from rulewood.core.percent_scale import validate_percent_scale
from rulewood.core.ranges import find_reading_rows
from rulewood.core.records import create_absent_fields_error
from rulewood.core.schema import Feature, FeatureKind
from rulewood.core.text_pool import TextPool
from rulewood.derivation.compiled import DerivedDictionary
from rulewood.errors import CellError
from rulewood.model import Model
from rulewood.utils.array_types import BoolArray, ColumnArray, FeatureBlock, IntArray


class DictionaryColumn(NamedTuple):
    """A dictionary-encoded column: its distinct values, and each row's index into them."""

    values: list[Any]
    indexes: IntArray


ColumnsByField: TypeAlias = Mapping[str, ColumnArray | DictionaryColumn]
"""Raw columns by field name: numbers of any dtype, booleans or text. NaN and empty text are missing."""


def get_optional_fields(model: Model) -> frozenset[str]:
    """Return the names of the fields that only conditional models read."""
    names = frozenset(model.compiled_flow.optional_fields if model.compiled_flow else ())
    derivation = model.active_derivation
    return names.difference(field.name for field in derivation.fields) if derivation else names


def mark_null_values(model: Model, fields: ColumnsByField, row_count: int) -> ColumnsByField:
    """Return `fields` with explicit nulls, which mean the same in a record.

    They replace empty text in a field of the kind TEXT, and the absent members of a DMN structure.
    """
    has_dmn_nulls, null_columns = bool(model.policy and model.policy.has_dmn_nulls), {}
    for feature in model.inputs:
        if (column := fields.get(feature.name)) is None:
            if has_dmn_nulls and get_nested_value(fields, feature.name, allows_absent_members=True) is None:
                null_columns[feature.name] = DictionaryColumn([None], np.zeros(row_count, np.int32))
        elif feature.kind is FeatureKind.TEXT and isinstance(column, DictionaryColumn):
            null_columns[feature.name] = column._replace(values=[text or None for text in column.values])
    return {**fields, **null_columns}


def encode_fields(
    model: Model, fields: ColumnsByField, row_count: int, texts: TextPool | None = None
) -> FeatureBlock:
    """Encode `fields` as an array of shape (len(model.input_features), row_count).

    Text fields are added to `texts`. An absent optional field is null: see `require_read_fields`.

    Raises:
        FieldError: If a required field is absent, or a value is invalid or infinite.
    """
    block = np.empty((len(model.input_features), row_count))
    optional_names = model.compiled_flow.optional_fields if model.compiled_flow else {}
    try:
        columns = {**fields, **_derive_columns(model, fields, row_count)} if model.deriver else fields
        for input_index, feature in enumerate(model.input_features):
            if feature.name in optional_names and feature.name not in columns:
                block[input_index] = np.nan
            else:
                block[input_index] = _encode_column(feature, columns[feature.name], texts)
    except KeyError:
        optional_fields = get_optional_fields(model)
        required_names = [feature.name for feature in model.inputs if feature.name not in optional_fields]
        raise create_absent_fields_error(required_names, fields) from None
    if np.isinf(block).any():
        row, input_index = np.argwhere(np.isinf(block.T))[0].tolist()
        raise CellError(
            model.input_features[input_index].name, row, f"{block[input_index, row]} is not a finite number"
        )
    return block


def require_read_fields(model: Model, fields: ColumnsByField, step_hits: IntArray) -> None:
    """Raise FieldError if `fields` lacks an optional field of a model that ran in any row of `step_hits`."""
    gates_by_name = model.compiled_flow.optional_fields if model.compiled_flow else {}
    if absent_names := [
        feature.name
        for feature in model.inputs
        if feature.name not in fields
        and find_reading_rows(step_hits, gates_by_name.get(feature.name, ())).any()
    ]:
        raise create_absent_fields_error(absent_names, fields)


def build_read_mask(model: Model, step_hits: IntArray) -> BoolArray:
    """Return whether each row reads each input, shaped (inputs, rows). A skipped model reads none."""
    is_read = np.ones((len(model.input_features), step_hits.shape[1]), np.bool_)
    for input_index, gates in model.gates_by_input.items():
        is_read[input_index] = find_reading_rows(step_hits, gates)
    return is_read


def extract_record(fields: ColumnsByField, row: int) -> dict[str, object]:
    """Return the row at index `row` as a record."""
    return {
        name: column.values[column.indexes[row]] if isinstance(column, DictionaryColumn) else column.item(row)
        for name, column in fields.items()
    }


def _derive_columns(model: Model, fields: ColumnsByField, row_count: int) -> ColumnsByField:
    """Compute the derived features of `model`. Raise KeyError for a field that `fields` lacks."""
    assert model.deriver
    columns = model.deriver.derive_columns(
        lambda feature, texts: _encode_column(feature, fields[feature.name], texts), row_count
    )
    return {
        name: DictionaryColumn(column.values, column.indexes)
        if isinstance(column, DerivedDictionary)
        else column
        for name, column in columns.items()
    }


def _encode_column(
    feature: Feature, column: ColumnArray | DictionaryColumn, texts: TextPool | None
) -> ColumnArray:
    """Encode `column` for `feature`, converting each distinct value once. Plain numbers pass through."""
    if isinstance(column, DictionaryColumn):
        values, indexes = column
    elif feature.is_plain_number and column.dtype.kind != "b":
        if feature.is_percent:
            validate_percent_scale(feature, column)
        return column
    elif feature.bounds and _is_within_bounds(feature, column):
        return column
    else:
        unique_values, indexes = np.unique(column, return_inverse=True)
        values = unique_values.tolist()
    codes = np.empty(len(values))
    for index, value in enumerate(values):
        try:
            codes[index] = feature.encode(value, texts)
        except ValueError as error:
            raise CellError(feature.name, int(np.argmax(indexes == index)), str(error)) from None
    return codes[indexes]


def _is_within_bounds(feature: Feature, column: ColumnArray) -> bool:
    """Return whether `column` holds only numbers that the bounded `feature` encodes as themselves."""
    if column.dtype.kind == "b" or feature.is_percent or not replace(feature, bounds=None).is_plain_number:
        return False
    (low, high), numbers = feature.bounds or (None, None), column.astype(np.float64, copy=False)
    return not ((low is not None and (numbers < low).any()) or (high is not None and (numbers > high).any()))
