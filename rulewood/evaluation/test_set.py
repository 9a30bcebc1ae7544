"""Evaluates a fitted model on a labeled test table."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from rulewood.core.dataset import Dataset
from rulewood.core.output_columns import format_probability_column
from rulewood.core.result import ScoringResult
from rulewood.core.schema import Feature, FeatureKind
from rulewood.data.dataset_builder import read_weights
from rulewood.data.encoding.columns import ColumnEncoder
from rulewood.data.encoding.number_formats import NumberReader
from rulewood.data.inference.column_types import fit_categorical_feature, fit_numeric_feature
from rulewood.data.inference.target import MAX_CLASSES
from rulewood.data.sources import DataSource, format_source, open_table
from rulewood.data.table import ReadOptions, Table, select_columns
from rulewood.errors import DataError, FieldError, ModelError, format_list
from rulewood.evaluation.outcomes import LabeledPredictions
from rulewood.model import Model
from rulewood.scoring import TableScorer, list_required_columns
from rulewood.utils.array_types import BoolArray, FloatArray


class TableEvaluation(NamedTuple):
    """A model's predictions for the labeled rows of a test table."""

    target_dataset: Dataset
    """A dataset with only the target. Its labels are the model's, followed by any others in the table."""
    outcomes: LabeledPredictions
    warnings: list[str]
    is_adverse: BoolArray | None
    """Whether each row's decision is adverse, or None without a policy or for a numeric target."""
    absent_policy_fields: list[str]
    """The policy's fields that the table lacks. If there are any, only the bands decide, if it has any."""


def evaluate_on_table(
    model: Model, data: DataSource, target: str, read_options: ReadOptions, weight: str | None
) -> TableEvaluation:
    """Score the rows that have a target value and a positive weight.

    Args:
        model: The fitted model.
        data: The test table.
        target: The name of the column of actual values.
        read_options: How to read `data`.
        weight: The name of the weight column, or None for equal weights.

    Returns:
        The targets, the predictions, and warnings about skipped rows and flagged values.

    Raises:
        DataError: A column is missing, no row has a target value, or the classes do not match the model's.
        ModelError: `model` is a flow.
    """
    if model.is_flow and model.policy:
        references = list(dict.fromkeys(step.pinned.reference for step in model.policy.model_steps))
        remedy = f"Evaluate one of its models, {format_list(references)}, or score" if references else "Score"
        raise ModelError(f"A flow has no prediction of its own to evaluate. {remedy} the table with predict.")
    policy = model.policy if model.schema.labels and model.policy and model.policy.has_decisions else None
    model, absent_fields = replace(model, policy=policy), []
    role_columns, inputs = [target, *([weight] if weight else [])], [feature.name for feature in model.inputs]
    with open_table(data, read_options, None if policy else [*role_columns, *inputs]) as table:
        if policy and (
            absent_fields := [name for name in list_required_columns(model) if not _has_column(table, name)]
        ):
            model = replace(model, policy=(policy := policy.keep_only_bands() if policy.bands else None))
        role_columns, scorer = table.resolve_columns(role_columns), TableScorer(model, table)
        inputs = [feature.name for feature in model.inputs if _has_column(table, feature.name)]
        frame = select_columns(
            table.read_all(set(table.columns)), dict.fromkeys([*role_columns, *table.resolve_columns(inputs)])
        )
        encoder = ColumnEncoder(frame, NumberReader(table.decimal_separator, table.default_decimal_separator))
        with table.add_error_location(range(frame.height)):
            feature, targets = _encode_targets(model.schema.target, frame.to_series(), encoder)
        rows = np.flatnonzero(~np.isnan(targets))
        if not len(rows):
            raise DataError(f"No row of {format_source(data)} has a value for {target!r}.")
        with table.add_error_location(rows):
            weights = (
                read_weights(frame.get_column(role_columns[1]).gather(rows), encoder) if weight else None
            )
        # Unlabeled rows are often totals or notes. Null them instead of dropping them, to keep line numbers.
        masked_frame = frame.select(pl.when(pl.Series(~np.isnan(targets))).then(pl.all()).name.keep())
        predictions = scorer.score(masked_frame)[rows]
        scorer.validate_ranges()

    target_dataset = Dataset(replace(model.schema, features=(), target=feature), (), targets[rows], weights)
    has_weight = np.ones(len(rows), bool) if weights is None else weights > 0
    target_dataset, predictions = target_dataset.take_rows(has_weight), predictions.filter(has_weight)
    model_labels, labels = model.schema.labels, feature.categories
    if model_labels:
        probabilities = np.zeros((len(labels), len(target_dataset)))
        probabilities[: len(model_labels)] = [
            predictions.get_column(format_probability_column(label)).to_numpy() for label in model_labels
        ]
        result = ScoringResult(probabilities=probabilities)
    else:
        result = ScoringResult(value=predictions["value"].to_numpy())

    warnings = []
    if skipped_count := frame.height - len(rows):
        warnings.append(f"Skipped {skipped_count:,} rows with no {target}.")
    if new_labels := labels[len(model_labels) :]:
        warnings.append(
            f"Training did not see the classes {format_list(new_labels)}, so their rows count as errors."
        )
    warnings += scorer.flags.list_warnings()
    if absent_fields:
        effect = "only its bands apply" if policy else "its decisions are not measured"
        warnings.append(f"The table lacks the policy's fields {format_list(absent_fields)}, so {effect}.")
    is_adverse = (~predictions["decision"].is_in(policy.approvals)).to_numpy() if policy else None
    outcomes = LabeledPredictions.from_result(result, target_dataset)
    return TableEvaluation(target_dataset, outcomes, warnings, is_adverse, absent_fields)


def _has_column(table: Table, name: str) -> bool:
    """Return whether `name` resolves to a column of `table`."""
    try:
        table.resolve_columns([name])
    except FieldError:
        return False
    return True


def _encode_targets(target: Feature, series: pl.Series, encoder: ColumnEncoder) -> tuple[Feature, FloatArray]:
    """Return `target` extended with any new classes, and each row's encoded value (NaN if missing)."""
    if target.is_numeric:
        return target, fit_numeric_feature(replace(target, name=series.name), series, encoder)[1].astype(
            np.float64
        )
    observed, codes = fit_categorical_feature(
        replace(target, name=series.name, kind=FeatureKind.CATEGORY, categories=()),
        series,
        fold_quotes=target.fold_quotes,
    )
    model_keys = set(map(target.get_category_key, target.categories))
    new_labels = [label for label in observed.categories if target.get_category_key(label) not in model_keys]
    if new_labels and (len(new_labels) == len(observed.categories) or len(new_labels) > MAX_CLASSES):
        raise DataError(
            f"Column {series.name!r} holds {format_list(new_labels, 5)}, "
            f"and the model's classes are {format_list(target.categories)}."
        )
    target = replace(target, categories=(*target.categories, *new_labels))
    code_map = np.array([*map(target.encode, observed.categories), np.nan])
    return target, code_map[np.nan_to_num(codes, nan=-1).astype(np.intp)]
