"""Batch scoring of tables, to a DataFrame, a file or a SQL table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, wraps
from itertools import count
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from rulewood import progress
from rulewood.core.block_scoring import score_in_blocks
from rulewood.core.column_view import AnyColumn, ColumnView
from rulewood.core.output_columns import (
    DECIDED_BY_COLUMN,
    DECISION_COLUMN,
    OUT_OF_RANGE_COLUMN,
    PREDICTION_COLUMN,
    UNSEEN_COLUMN,
    ColumnRole,
)
from rulewood.core.predictor import Scorer
from rulewood.core.ranges import RangeTracker, find_reading_rows
from rulewood.core.result import PolicyDecision, ScoringResult
from rulewood.data.encoding.columns import ColumnEncoder
from rulewood.data.encoding.date_formats import DateReader
from rulewood.data.encoding.number_formats import NumberReader
from rulewood.data.output import Output
from rulewood.data.overwrite_guard import validate_no_data_loss
from rulewood.data.passthrough import ColumnPassthrough
from rulewood.data.readers.pandas_frames import is_pandas, to_pandas
from rulewood.data.sources import DataSource, open_table, wrap_read_errors
from rulewood.data.table import FrameTable, ReadOptions, Table
from rulewood.derivation.columns import DerivedTable
from rulewood.flows.frame_inputs import FieldColumns
from rulewood.flows.frame_outputs import OutputColumnBuilder, gather_texts
from rulewood.flows.scorer import FlowScorer
from rulewood.model import Model
from rulewood.options import build_options, validate_option_names
from rulewood.utils.array_types import IntArray
from rulewood.utils.gather import gather_values

_NULL_UNSEEN_COLUMN = pl.Series(UNSEEN_COLUMN.name, [None], pl.String)
_NULL_OUT_OF_RANGE_COLUMN = pl.Series(OUT_OF_RANGE_COLUMN.name, [None], pl.String)
FLAG_DESCRIPTIONS = {
    UNSEEN_COLUMN.name: "a category that training did not see",
    OUT_OF_RANGE_COLUMN.name: "a number far outside its training range",
}
"""What a row holds if the output column of this name is not null."""
_T = TypeVar("_T")
_RULE_OUTPUT_CACHE: WeakKeyDictionary[Model, pl.DataFrame] = WeakKeyDictionary()


class ScoringSummary(NamedTuple):
    """The number of rows written by a scoring job, and its warnings."""

    row_count: int
    warnings: list[str]


@dataclass
class FlagSummary:
    """The unseen and out-of-range values in the scored rows of a table."""

    range_tracker: RangeTracker
    row_counts: dict[str, int]
    """The number of flagged rows, for each key of `FLAG_DESCRIPTIONS`."""

    def merge(self, other: "FlagSummary") -> None:
        """Add the summary of another part of the table."""
        self.range_tracker.merge(other.range_tracker)
        for name, row_count in other.row_counts.items():
            self.row_counts[name] += row_count

    def list_warnings(self) -> list[str]:
        """List a warning for each kind of flag that any row has."""
        return [
            f"{row_count:,} rows hold {FLAG_DESCRIPTIONS[name]}."
            for name, row_count in self.row_counts.items()
            if row_count
        ]


def iter_scoring_warnings(flagged_row_counts: Mapping[str, int], renamed: dict[str, str]) -> Iterator[str]:
    """Yield warnings about the flagged rows of each flag column, and about the `renamed` output columns."""
    for name, row_count in flagged_row_counts.items():
        if row_count:
            column = renamed.get(name, name)
            yield f"{row_count:,} rows hold {FLAG_DESCRIPTIONS[name]}; {column!r} names the column."
    for name, new_name in renamed.items():
        yield f"The input has a column {name!r}, so the model's is named {new_name!r}."


def predict_to_file(
    model: Model, data: DataSource, output: Output, reasons: bool | None = None, **options: object
) -> ScoringSummary:
    """Score a table in batches, and write each input row followed by the model's output columns.

    Args:
        model: The model to score with.
        data: The input table.
        output: The destination file or SQL table.
        reasons: As in `Model.predict`.
        **options: The fields of `ReadOptions`.

    Returns:
        The row count and the warnings.

    Raises:
        DataError: If `data` cannot be read or has an invalid value, or if `output` cannot be written.
        OptionError: If an option is invalid, or if `output` would destroy any part of `data`.
    """
    validate_option_names(options, [ReadOptions])
    read_options, warnings = build_options(ReadOptions, options), list[str]()
    with (
        open_table(data, read_options, expected_columns=list_required_columns(model)) as table,
        progress.track_task("Scoring") as advance,
    ):
        scorer = TableScorer(model, table, reasons)
        numeric_columns = [
            feature.name for feature in (*model.schema.features, *model.inputs) if feature.is_numeric
        ]
        passthrough = ColumnPassthrough(table, data, output, numeric_columns)
        validate_no_data_loss(output, data, read_options, table, passthrough)
        keeps_structs = output.path is not None and output.path.suffix.lower() == ".parquet"

        def iter_scored_batches() -> Iterator[pl.DataFrame]:
            """Yield each input batch with its predictions appended, then record the warnings."""
            renamed = {}
            with wrap_read_errors(data):  # Otherwise the writer would report read errors as write errors.
                for batch, stored_batch in table.iter_batches_with_structs():
                    predictions = scorer.score(batch)
                    inputs = (
                        stored_batch
                        if keeps_structs and stored_batch is not None
                        else passthrough.convert_batch(batch)
                    )
                    renamed = resolve_name_conflicts(predictions.columns, [*table.columns, *inputs.columns])
                    yield inputs.hstack(predictions.rename(renamed))
                    advance(batch.height)
            scorer.validate_ranges()
            warnings.extend(iter_scoring_warnings(scorer.flags.row_counts, renamed))

        row_count = output.write(iter_scored_batches(), passthrough.style)
        warnings += table.describe_skipped_rows()
        table.skipped_rows.clear()  # They are reported in the summary, and not as a Python warning.
        if (
            scorer.flags.row_counts[UNSEEN_COLUMN.name]
            and (encoding := table.metadata.get("encoding"))
            and not read_options.encoding
            and not all(category.isascii() for feature in model.inputs for category in feature.categories)
        ):
            warnings.append(f"The file was decoded as {encoding}. If that is wrong, set `encoding`.")
    return ScoringSummary(row_count, warnings)


def list_required_columns(model: Model) -> list[str]:
    """List the names of `model.inputs`, without those that only conditional models read."""
    optional_names = model.compiled_flow.optional_fields if model.compiled_flow else ()
    return [feature.name for feature in model.inputs if feature.name not in optional_names]


def resolve_name_conflicts(new_names: list[str], existing_names: list[str]) -> dict[str, str]:
    """Map each of `new_names` that is in `existing_names` to a unique name with a numeric suffix.

    The comparison is case-insensitive, as it is in databases.
    """
    existing_keys = {name.casefold() for name in existing_names}
    used_keys = existing_keys | {name.casefold() for name in new_names}
    return {
        name: next(
            candidate for suffix in count(1) if (candidate := f"{name}_{suffix}").casefold() not in used_keys
        )
        for name in new_names
        if name.casefold() in existing_keys
    }


def predict_table(model: Model, data: DataSource, reasons: bool | None, options: Mapping[str, object]) -> Any:
    """Score `data` and return the output columns as a DataFrame. See `Model.predict`."""
    validate_option_names(options, [ReadOptions])
    # A model with no inputs still needs at least one column, to determine the row count.
    input_names = [feature.name for feature in model.inputs] or None
    with open_table(
        data, build_options(ReadOptions, options), input_names, list_required_columns(model)
    ) as table:
        batches = [table.read_all()] if isinstance(table, FrameTable) else table.iter_batches()
        scorer = TableScorer(model, table, reasons)
        predictions = pl.concat(map(scorer.score, batches))
    scorer.validate_ranges()
    return to_pandas(predictions, like=data) if is_pandas(data) else predictions


class TableScorer:
    """A scorer for the batches of one table. Pass them in order, so that errors give the correct row."""

    def __init__(self, model: Model, table: Table, reasons: bool | None = False) -> None:
        self.model, self._table = model, table
        self._scorer = model.get_scorer(False if reasons is None and model.policy is None else reasons)
        field_names = [feature.name for feature in model.input_features]
        derivation, deriver = model.active_derivation, model.deriver
        self._derived_table = DerivedTable(table, derivation, deriver) if derivation and deriver else None
        self._field_columns = FieldColumns(self._derived_table or table, field_names, model.compiled_flow)
        self._date_reader = DateReader(table.iter_batches)
        self._number_reader = NumberReader(table.decimal_separator, table.default_decimal_separator)
        self.row_offset = 0
        self.flags = FlagSummary(
            RangeTracker(model.input_features, model.range_table, model.gates_by_input),
            dict.fromkeys(FLAG_DESCRIPTIONS, 0),
        )
        self._out_of_range_rows: list[tuple[int, IntArray]] = []

    def validate_ranges(self) -> None:
        """Raise FieldError if a column is entirely out of range. Call it after the last batch."""
        self.flags.range_tracker.validate_columns()

    def encode_and_score(
        self, batch: pl.DataFrame, scorer: Scorer | None = None
    ) -> tuple[Sequence[AnyColumn], ScoringResult]:
        """Encode and score the next batch, and advance `row_offset`.

        Args:
            batch: The next rows of the table.
            scorer: A scorer to use instead of the model's.

        Returns:
            The encoded input columns and the scoring result.

        Raises:
            FieldError: If a value is invalid. The message gives its location in the table.
        """
        scorer, texts = scorer or self._scorer, self.model.create_text_pool()
        with self._table.add_error_location(range(self.row_offset, self.row_offset + batch.height)):
            batch = self._derived_table.derive_batch(batch) if self._derived_table else batch
            encoder = ColumnEncoder(batch, self._number_reader, self._date_reader, texts)
            columns = [
                encoder.encode_as_view(feature, self._field_columns.get_series(batch, feature))
                for feature in self.model.input_features
            ]
            result = score_in_blocks(
                scorer if texts is None else scorer.bind_texts(texts),
                self.model.input_features,
                columns,
                batch.height,
                self.flags.range_tracker,
            )
            self._field_columns.validate_absent_fields(result.step_hits)
        self._out_of_range_rows = self.flags.range_tracker.finish_batch()
        self.row_offset += batch.height
        return columns, result

    def score(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Score the next batch and return its output columns. Raise FieldError for an invalid value."""
        model, scorer = self.model, self._scorer
        if rule_lookup := scorer.rule_lookup:
            columns, result = self.encode_and_score(batch, rule_lookup.matcher)
            assert result.fired_rules is not None
            outputs = _get_rule_outputs(model, rule_lookup.results)[
                pl.Series(result.fired_rules[0].view(np.uint32))
            ]
        else:
            columns, result = self.encode_and_score(batch)
            outputs = pl.DataFrame(build_result_columns(model, result))
        flag_columns = []
        if UNSEEN_COLUMN in model.output_columns:
            flag_columns.append(build_unseen_column(model, columns, batch.height, result.step_hits))
        if OUT_OF_RANGE_COLUMN in model.output_columns:
            flag_columns.append(build_out_of_range_column(model, self._out_of_range_rows, batch.height))
        for column in flag_columns:
            self.flags.row_counts[column.name] += len(column) - column.null_count()
        return outputs.hstack(flag_columns, in_place=True)


def _get_rule_outputs(model: Model, rule_results: ScoringResult) -> pl.DataFrame:
    """Return the output columns with one row per rule, cached for the lifetime of `model`."""
    if model not in _RULE_OUTPUT_CACHE:
        _RULE_OUTPUT_CACHE[model] = pl.DataFrame(build_result_columns(model, rule_results))
    return _RULE_OUTPUT_CACHE[model]


def build_result_columns(model: Model, result: ScoringResult) -> list[pl.Series]:
    """Convert `result` to the items of `model.output_columns` that it has data for."""
    decisions = (
        None if result.decision_indexes is None else _build_model_decisions(model)[result.decision_indexes]
    )
    outputs = []
    for name, role, row_index in model.output_columns:
        match role:
            case ColumnRole.PREDICTION if result.prediction is not None:
                outputs.append(
                    _build_label_series(model.schema.labels)[pl.Series(result.prediction.view(np.uint32))]
                )
            case ColumnRole.PROBABILITY if result.probabilities is not None:
                outputs.append(pl.Series(name, result.probabilities[row_index]))
            case ColumnRole.VALUE if result.value is not None:
                outputs.append(pl.Series(name, result.value))
            case ColumnRole.SCORE if result.score is not None:
                outputs.append(pl.Series(name, result.score))
            case ColumnRole.RULE if result.fired_rules is not None and model.rule_set:
                outputs.append(pl.Series(name, gather_values(model.rule_set.rule_ids, result.fired_rules[0])))
            case ColumnRole.POLICY_OUTPUT if result.outputs is not None:
                outputs.append(_create_output_builder(model).build_column(name, result))
            case ColumnRole.DECISION | ColumnRole.DECIDED_BY | ColumnRole.POLICY_OUTPUT if (
                decisions is not None
            ):
                outputs.append(decisions.get_column(name))
            case ColumnRole.REASON if result.reason_indexes is not None:
                outputs.append(
                    gather_texts(_build_reason_codes(model), result.reason_indexes[row_index]).alias(name)
                )
    return outputs


def _cache_by_model(build: Callable[[Model], _T]) -> Callable[[Model], _T]:
    """Cache the result of `build` for the lifetime of its model, which the result must not refer to."""
    cache: WeakKeyDictionary[Model, _T] = WeakKeyDictionary()

    @wraps(build)
    def get_cached(model: Model) -> _T:
        if model not in cache:
            cache[model] = build(model)
        return cache[model]

    return get_cached


@_cache_by_model
def _build_model_decisions(model: Model) -> pl.DataFrame:
    """Build the frame that decision indexes gather from. Computed outputs are not in it."""
    decisions = model.scorer.policy_decisions
    if model.policy and model.policy.is_computed:
        decisions = [decision._replace(outputs=()) for decision in decisions]
    return build_decision_frame(decisions)


@_cache_by_model
def _create_output_builder(model: Model) -> OutputColumnBuilder:
    """Create the builder of the outputs of a flow or a computed policy."""
    assert isinstance(model.scorer, FlowScorer)
    return OutputColumnBuilder(model.scorer)


@_cache_by_model
def _build_reason_codes(model: Model) -> pl.Series:
    """Return null, for no reason, followed by the code of each reason in `model.reason_templates`."""
    return pl.Series([None, *(reason.code for reason in model.reason_templates)], dtype=pl.String)


@lru_cache
def _build_label_series(labels: tuple[str, ...]) -> pl.Series:
    """Return `labels` as an Enum series, which class indexes gather from."""
    return pl.Series(PREDICTION_COLUMN.name, labels, pl.Enum(labels))


def build_decision_frame(decisions: Sequence[PolicyDecision]) -> pl.DataFrame:
    """Build a frame with one row per decision: `decision`, `decided_by` and the policy's outputs."""
    rows = [
        {
            DECISION_COLUMN.name: decision.decision,
            DECIDED_BY_COLUMN.name: decision.decided_by,
            **dict(decision.outputs),
        }
        for decision in decisions
    ]
    return pl.DataFrame(rows, infer_schema_length=None)


def build_unseen_column(
    model: Model, columns: Sequence[AnyColumn], row_count: int, step_hits: IntArray | None = None
) -> pl.Series:
    """Build the `unseen` column: each row's features with an unseen category, comma-separated, or null.

    The inputs of a model are not flagged in the rows where `step_hits` shows that it was skipped.
    """
    flagged_rows = []
    for input_index, (feature, column) in enumerate(zip(model.input_features, columns, strict=True)):
        if (
            feature.can_be_unseen
            and isinstance(column, ColumnView)
            and column.dictionary is not None
            and (is_unseen := column.dictionary == feature.unseen_code).any()
        ):
            mask = is_unseen[column.values]
            if step_hits is not None and (gates := model.gates_by_input.get(input_index)):
                mask &= find_reading_rows(step_hits, gates)
            flagged_rows.append((input_index, np.flatnonzero(mask)))
    return _join_flagged_names(_NULL_UNSEEN_COLUMN, model, flagged_rows, row_count)


def build_out_of_range_column(
    model: Model, flagged_rows: Sequence[tuple[int, IntArray]], row_count: int
) -> pl.Series:
    """Build the `out_of_range` column from (input index, row indexes) pairs, in the format of `unseen`."""
    return _join_flagged_names(_NULL_OUT_OF_RANGE_COLUMN, model, flagged_rows, row_count)


def _join_flagged_names(
    null_column: pl.Series, model: Model, flagged_rows: Sequence[tuple[int, IntArray]], row_count: int
) -> pl.Series:
    """Return the distinct names of each row's flagged inputs, comma-separated, or else `null_column`."""
    if not flagged_rows:
        return null_column.new_from_index(0, row_count)
    # Each row has an index into the distinct combinations of names, which are joined once.
    combinations: list[tuple[str, ...]] = [()]
    indexes = np.zeros(row_count, np.int32)
    for input_index, rows in sorted(flagged_rows, key=lambda pair: pair[0]):
        name = model.input_features[input_index].name
        old_indexes, positions = np.unique(indexes[rows], return_inverse=True)
        indexes[rows] = len(combinations) + positions
        combinations += [(*combinations[index], name) for index in old_indexes.tolist()]
    texts = [", ".join(dict.fromkeys(names)) or None for names in combinations]
    return gather_texts(pl.Series(null_column.name, texts, pl.String), indexes - 1)
