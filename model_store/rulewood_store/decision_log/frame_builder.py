"""Convert one version's log entries to Polars data frames."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rulewood.core import values
from rulewood.core.column_view import ColumnView, decode_column
from rulewood.core.nested_records import ABSENT, get_nested_value
from rulewood.core.output_columns import (
    DECIDED_BY_COLUMN,
    DECISION_COLUMN,
    OUT_OF_RANGE_COLUMN,
    PREDICTION_COLUMN,
    REASON_COLUMNS,
    RULE_COLUMN,
    SCORE_COLUMN,
    UNSEEN_COLUMN,
    VALUE_COLUMN,
    format_probability_column,
)
from rulewood.core.ranges import find_out_of_range_rows
from rulewood.core.result import Answer, ScoringResult
from rulewood.core.schema import Feature, FeatureKind
from rulewood.data.encoding.factorize import FactorizedColumn
from rulewood.expressions.typed_values import Scalar, ScalarType, Value
from rulewood.flows.output_values import format_json_output
from rulewood.model import Model
from rulewood.scoring import build_out_of_range_column, build_result_columns, build_unseen_column
from rulewood.utils.array_types import FloatArray
from rulewood_store.decision_log.entries import (
    COLUMNS_ENTRY_DECODER,
    RECORD_ENTRY_DECODER,
    RECORDS_ENTRY_DECODER,
    EntryKind,
    LoggedAnswer,
    LoggedColumns,
    LoggedRecord,
    SerializedArray,
    get_logged_features,
)
from rulewood_store.decision_log.pagination import EntryRow
from rulewood_store.decision_log.unpacking import unpack_entry

METADATA_SCHEMA = pl.Schema(
    {
        "decision_id": pl.String(),
        "time": pl.Datetime("us", "UTC"),
        "request_id": pl.String(),
        "version": pl.Int32(),
    }
)


class FramePart(NamedTuple):
    """The metadata, request fields and answers of a group of decisions, with one row for each decision."""

    entry_indexes: pl.Series
    """For each row, the index of its entry in the page."""
    metadata: pl.DataFrame
    fields: pl.DataFrame
    outcomes: pl.DataFrame
    has_required_fields: pl.Series | bool


class EntryFrameBuilder:
    """Converts the log entries of one version to `FramePart` objects."""

    def __init__(
        self, model: Model, extra_features: Mapping[str, Feature], required_fields: Set[str] = frozenset()
    ) -> None:
        """Determine the output columns of `model`.

        Args:
            model: The version that made the decisions.
            extra_features: Additional fields to extract, such as those logged for a challenger or shadow.
            required_fields: The fields that a row must contain for `has_required_fields` to be true.
        """
        self._model, self._features, self._required_fields = (
            model,
            {**extra_features, **get_logged_features(model)},
            required_fields,
        )
        sample_result = model.get_scorer(None).score(np.full((len(model.input_features), 1), np.nan))
        self._outcome_schema = _build_result_frame(model, sample_result).schema
        self._has_reasons = sample_result.reason_indexes is not None
        self._has_computed_values = bool(model.derivation or (model.policy and model.policy.is_computed))

    def build_empty_part(self) -> FramePart:
        """Return a part with no rows, which provides the schema."""
        return self.build_record_part({})

    def build_record_part(self, rows: Mapping[int, EntryRow]) -> FramePart:
        """Convert entries, keyed by their index in the page, to one part, record by record."""
        logged_records: list[LoggedRecord] = []
        request_ids = []
        for row in rows.values():
            if row.kind == EntryKind.RECORD:
                logged_records.append((record_entry := row.decode_payload(RECORD_ENTRY_DECODER)).body)
                request_ids.append(record_entry.request_id)
            elif row.kind == EntryKind.COLUMNS:
                decisions = list(unpack_entry(self._model, row, row.batch_indexes))
                logged_records += (decision.logged_record for decision in decisions)
                request_ids.append(decisions[0].request_id)
            else:
                logged_records += (batch_entry := row.decode_payload(RECORDS_ENTRY_DECODER)).body
                request_ids.append(batch_entry.request_id)
        records = [logged.fields for logged in logged_records]
        fields = pl.DataFrame(
            [
                _convert_field_values(feature, [record.get(name) for record in records])
                for name, feature in self._features.items()
            ]
        )
        if self._has_computed_values:
            is_tensor = any(row.kind == EntryKind.COLUMNS for row in rows.values())
            outcomes = self._build_rescored_frame(logged_records, is_tensor)
        else:
            outcomes = self._build_outcome_frame([logged.outcome for logged in logged_records])
            outcomes = self._add_flag_columns(outcomes, fields)
        has_required_fields = (
            pl.Series([record.keys() >= self._required_fields for record in records], dtype=pl.Boolean)
            if self._required_fields
            else True
        )
        return FramePart(
            *_build_metadata(rows, request_ids),
            fields,
            outcomes,
            has_required_fields,
        )

    def iter_tensor_parts(self, rows: Mapping[int, EntryRow]) -> Iterator[FramePart]:
        """Yield one part for each group of `COLUMNS` entries that have the same field types and result
        columns.

        Grouping amortizes the conversion cost over many small requests.
        """
        if self._has_computed_values:
            yield self.build_record_part(rows)
            return
        entries_by_types = defaultdict(list)
        for entry_index, row in rows.items():
            entry = row.decode_payload(COLUMNS_ENTRY_DECODER)
            field_types = [
                (name, array.dtype, array.dictionary is None) for name, array in entry.body.fields.items()
            ]
            entries_by_types[frozenset(field_types), tuple(entry.body.result)].append((entry_index, entry))
        for group in entries_by_types.values():
            metadata = _build_metadata(
                {entry_index: rows[entry_index] for entry_index, _ in group},
                [entry.request_id for _, entry in group],
            )
            bodies = [entry.body for _, entry in group]
            yield FramePart(
                *metadata,
                *self._convert_tensor_bodies(bodies),
                bodies[0].fields.keys() >= self._required_fields,
            )

    def _convert_tensor_bodies(self, bodies: Sequence[LoggedColumns]) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the field and answer frames of `bodies`, recomputing the unlogged reason codes."""
        fields = pl.DataFrame(
            [
                _convert_field_arrays(feature, [body.fields[name] for body in bodies])
                for name, feature in self._features.items()
                if name in bodies[0].fields
            ]
        )
        columns = zip(*(body.to_result() for body in bodies), strict=True)
        result = ScoringResult._make(
            None if arrays[0] is None else np.concatenate(arrays, -1) for arrays in columns
        )
        if self._has_reasons and result.reason_indexes is None:
            row_count = next(column for column in result if column is not None).shape[-1]
            encoded = [
                _encode_column(feature, fields[feature.name]) for feature in self._model.input_features
            ]
            result = result._replace(
                reason_indexes=self._model.score(encoded, row_count, None).reason_indexes
            )
        return fields, self._add_flag_columns(_build_result_frame(self._model, result), fields)

    def _build_rescored_frame(self, logged_records: Sequence[LoggedRecord], is_tensor: bool) -> pl.DataFrame:
        """Convert logged answers to a frame, rescoring the records for what the log omits.

        That is the flag columns, and the reason codes of a tensor request.
        """
        model, records = self._model, [logged.fields for logged in logged_records]
        flag_names = [
            column.name for column in (UNSEEN_COLUMN, OUT_OF_RANGE_COLUMN) if column in model.output_columns
        ]
        needs_reasons = is_tensor and self._has_reasons
        answers = [
            answer if isinstance(answer, Answer) else Answer()
            for answer in model.predict_many(
                records if flag_names or needs_reasons else [], reasons=None if needs_reasons else False
            )
        ]
        for logged, answer in zip(logged_records, answers if needs_reasons else (), strict=False):
            logged.outcome.reasons = answer.reasons
        return self._build_outcome_frame([logged.outcome for logged in logged_records]).with_columns(
            pl.Series(name, [", ".join(getattr(answer, name)) or None for answer in answers], pl.String)
            for name in flag_names
        )

    def _build_outcome_frame(self, outcomes: Sequence[LoggedAnswer]) -> pl.DataFrame:
        """Convert logged answers to a frame with the model's output columns."""
        schema = self._outcome_schema
        columns: dict[str, list[Any]] = {
            PREDICTION_COLUMN.name: [outcome.prediction for outcome in outcomes],
            VALUE_COLUMN.name: [outcome.value for outcome in outcomes],
            SCORE_COLUMN.name: [outcome.score for outcome in outcomes],
            RULE_COLUMN.name: [outcome.rule_ids[0] if outcome.rule_ids else None for outcome in outcomes],
            DECISION_COLUMN.name: [outcome.decision for outcome in outcomes],
            DECIDED_BY_COLUMN.name: [outcome.decided_by for outcome in outcomes],
        }
        for index, label in enumerate(self._model.schema.labels):
            columns[format_probability_column(label)] = [
                outcome.probabilities[index][1] for outcome in outcomes
            ]
        reasons = [outcome.reasons for outcome in outcomes]
        for index, column in enumerate(REASON_COLUMNS):
            columns[column.name] = [
                row_reasons[index].code if len(row_reasons) > index else None for row_reasons in reasons
            ]
        if (flow := self._model.compiled_flow) and flow.policy.is_computed:
            outputs = [dict(outcome.outputs) for outcome in outcomes]
            columns |= {
                name: _list_output_values(name, value, outputs) for name, value in flow.output_columns.items()
            }
        elif output_names := {
            name for decision in self._model.scorer.policy_decisions for name, _ in decision.outputs
        }:
            outputs = [dict(outcome.outputs) for outcome in outcomes]
            columns |= {name: [row_outputs.get(name) for row_outputs in outputs] for name in output_names}
        return pl.DataFrame(
            [pl.Series(name, columns[name], dtype, strict=False) for name, dtype in schema.items()]
        )

    def _add_flag_columns(self, outcomes: pl.DataFrame, fields: pl.DataFrame) -> pl.DataFrame:
        """Add the `unseen` and `out_of_range` columns, if the model has them."""
        model, outcomes = self._model, self._add_unseen_column(outcomes, fields)
        if not any(feature.can_be_out_of_range for feature in model.input_features):
            return outcomes
        flagged_rows = []
        for input_index, feature in enumerate(model.input_features):
            if feature.can_be_out_of_range:
                block = decode_column(_encode_column(feature, fields[feature.name]))[np.newaxis]
                if len(rows := find_out_of_range_rows(block, model.range_table[input_index:], 0)):
                    flagged_rows.append((input_index, rows))
        return outcomes.with_columns(build_out_of_range_column(model, flagged_rows, outcomes.height))

    def _add_unseen_column(self, outcomes: pl.DataFrame, fields: pl.DataFrame) -> pl.DataFrame:
        """Add the column that reports unseen categories, if any input feature can have them."""
        model = self._model
        if not any(feature.can_be_unseen for feature in model.input_features):
            return outcomes
        placeholder = ColumnView(np.empty(0))
        encoded = [
            _encode_column(feature, fields[feature.name]) if feature.can_be_unseen else placeholder
            for feature in model.input_features
        ]
        return outcomes.with_columns(build_unseen_column(model, encoded, outcomes.height))


def _list_output_values(name: str, value: Value, outputs: Sequence[Mapping[str, Any]]) -> list[Any]:
    """List the output column `name`, whose type is that of `value`, from each decision's `outputs`."""
    items = [None if (item := get_nested_value(row, name)) is ABSENT else item for row in outputs]
    if not isinstance(value, Scalar):
        return list(map(format_json_output, items))
    return [item and date.fromisoformat(item) for item in items] if value.type is ScalarType.DATE else items


def _build_result_frame(model: Model, result: ScoringResult) -> pl.DataFrame:
    """Convert `result` to a frame. Enum columns become strings, since labels can differ between versions."""
    return pl.DataFrame(
        [
            column.cast(pl.String) if column.dtype == pl.Enum else column
            for column in build_result_columns(model, result)
        ]
    )


def _build_metadata(
    rows: Mapping[int, EntryRow], request_ids: Sequence[str]
) -> tuple[pl.Series, pl.DataFrame]:
    """Return the entry index and the `METADATA_SCHEMA` columns of every decision in `rows`."""
    entry_rows = rows.values()
    row_counts = np.array([row.row_count for row in entry_rows], np.int64)
    entry_indexes = np.repeat(np.arange(len(row_counts)), row_counts)
    entry_frame = pl.DataFrame(
        [
            pl.Series("entry_index", list(rows), pl.Int32),
            pl.Series("writer", [row.writer for row in entry_rows], pl.String),
            pl.Series("sequence", [row.sequence for row in entry_rows], pl.Int64),
            pl.Series("is_batch", [row.kind != EntryKind.RECORD for row in entry_rows], pl.Boolean),
            pl.Series("time", [row.microseconds for row in entry_rows], pl.Int64).cast(
                METADATA_SCHEMA["time"]
            ),
            pl.Series("request_id", [request_id or None for request_id in request_ids], pl.String),
            pl.Series("version", [row.version for row in entry_rows], pl.Int32),
        ]
    )
    offsets = row_counts.cumsum() - row_counts
    batch_indexes = np.arange(len(entry_indexes)) - offsets[entry_indexes]
    for row, offset in zip(entry_rows, offsets.tolist(), strict=True):
        if row.kind != EntryKind.RECORD and isinstance(remaining_indexes := row.batch_indexes, list):
            batch_indexes[offset : offset + row.row_count] = remaining_indexes
    row_frame = entry_frame[entry_indexes].with_columns(row=batch_indexes)
    entry_id = pl.concat_str("writer", "sequence", separator="-")
    row_id = pl.concat_str(entry_id, pl.when("is_batch").then("row"), separator=".", ignore_nulls=True)
    metadata = row_frame.with_columns(decision_id=row_id).select(METADATA_SCHEMA.names())
    return row_frame["entry_index"], metadata


def _convert_field_values(feature: Feature, field_values: list[Any]) -> pl.Series:
    """Convert logged values to the feature's type: Float64, Date, Boolean or text. Invalid ones are null."""
    if feature.kind in (FeatureKind.DATE, FeatureKind.BOOLEAN):
        codes = pl.Series(feature.name, _encode_typed_values(feature, field_values), nan_to_null=True)
        return codes.cast(pl.Int32).cast(pl.Date) if feature.kind is FeatureKind.DATE else codes == 1
    if feature.kind is FeatureKind.TEXT:
        strings = [None if value is None or value != value else _format_text(value) for value in field_values]
        return pl.Series(feature.name, strings, pl.String)
    value_types = set(map(type, field_values)) - {type(None)}
    if feature.is_numeric:
        numbers = (
            field_values
            if value_types <= {float, int}
            else [_parse_optional_number(feature, value) for value in field_values]
        )
        return pl.Series(feature.name, np.array(numbers, np.float64), nan_to_null=True)
    texts = field_values if value_types <= {str} else [_format_text(value) for value in field_values]
    return pl.Series(feature.name, texts, pl.String).replace("", None)


def _encode_typed_values(feature: Feature, field_values: list[Any]) -> FloatArray:
    """Encode the logged values of a date or boolean field, with NaN for an invalid one."""
    feature, codes = replace(feature, bounds=None), dict.fromkeys(field_values, np.nan)
    for value in codes:
        with suppress(ValueError):
            codes[value] = feature.encode(value)
    return np.array([codes[value] for value in field_values], np.float64)


def _convert_field_arrays(feature: Feature, arrays: Sequence[SerializedArray]) -> pl.Series:
    """Concatenate one field's logged tensors into a series of the same type as `_convert_field_values`."""
    parts = [array.to_numpy() for array in arrays]
    numbers = np.concatenate(parts)
    if arrays[0].dictionary is not None:
        offsets = np.cumsum([0, *(len(array.dictionary or ()) for array in arrays[:-1])])
        indexes = numbers.astype(np.int64) + np.repeat(offsets, list(map(len, parts)))
        return _convert_field_values(
            feature, [text for array in arrays for text in array.dictionary or ()]
        ).gather(indexes)
    if feature.is_numeric and numbers.dtype.kind != "b":
        return pl.Series(feature.name, numbers.astype(np.float64), nan_to_null=True)
    unique_values, indexes = np.unique(numbers, return_inverse=True)
    return _convert_field_values(feature, unique_values.tolist())[indexes]


def _parse_optional_number(feature: Feature, value: object) -> float | None:
    """Return `value` as a float, or None if it is not a number."""
    with suppress(ValueError):
        if isinstance(value, float):
            return value
        return feature.encode(value) if feature.domain else feature.parse_number(value)
    return None


def _format_text(value: object) -> str:
    """Return `value` as category text, or `str(value)` if it is not a valid category."""
    with suppress(ValueError):
        return value if isinstance(value, str) else values.format_category(value)
    return str(value)


def _encode_column(feature: Feature, column: pl.Series) -> ColumnView:
    """Encode a field's column as the model input for `feature`."""
    if feature.is_plain_number:
        return ColumnView(column.to_numpy())
    if column.is_empty():
        return ColumnView(np.empty(0))
    feature = replace(feature, notation=None)  # The numbers in `column` are already parsed.
    unique_values, indexes = FactorizedColumn.from_series(column)
    return ColumnView(
        indexes, np.array([np.nan if value is None else feature.encode(value) for value in unique_values])
    )
