"""Fairness metrics and proxy detection for the groups of a protected column."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rulewood.audit.findings import Finding
from rulewood.audit.flows.outcomes import get_outcome_schema
from rulewood.audit.flows.probe import is_computed
from rulewood.core.adverse_class import require_adverse_class
from rulewood.core.column_names import normalize_name
from rulewood.core.column_view import decode_column
from rulewood.core.dataset import Dataset
from rulewood.core.result import ScoringResult
from rulewood.core.schema import LEARNABLE_KINDS, Feature, FeatureKind, Schema
from rulewood.data.encoding.columns import ColumnEncoder
from rulewood.data.encoding.number_formats import NumberReader
from rulewood.data.inference.column_types import (
    fit_categorical_feature,
    fit_numeric_feature,
    infer_column_type,
)
from rulewood.data.table import Table
from rulewood.errors import DataError
from rulewood.model import Model
from rulewood.preprocessing.steps import format_range_labels
from rulewood.scoring import TableScorer
from rulewood.stats.feature_scores import compute_entropy, compute_relevance
from rulewood.stats.thresholds import compute_quantile_cuts
from rulewood.utils.array_types import BoolArray, ColumnArray, FloatArray

MIN_IMPACT_RATIO = 0.8
MIN_GROUP_ROWS = 30
_MIN_PROXY_FRACTION = 0.1
_MAX_UNBINNED_VALUES, _QUANTILE_BIN_COUNT = 10, 4
_MAX_GROUPS = 1000


@dataclass(frozen=True)
class GroupMetrics:
    """The approval and error rates of one group."""

    name: str
    row_count: int
    approval_rate: float
    impact_ratio: float | None
    """The approval rate divided by the highest group's. None below `MIN_GROUP_ROWS` or with no approvals."""
    false_rejection_rate: float | None
    """The fraction of the group's good cases that were not approved. None without outcomes."""
    false_approval_rate: float | None
    """The fraction of the group's bad cases that were approved. None without outcomes."""


@dataclass(frozen=True)
class FairnessReport:
    """The group metrics and proxy features of one protected column."""

    column: str
    groups: list[GroupMetrics]
    proxies: dict[str, float]
    """The fraction of the column's entropy that each proxy feature explains, in descending order."""

    def find_adverse_impacts(self) -> Iterator[Finding]:
        """Yield a finding for each group whose impact ratio is below `MIN_IMPACT_RATIO`."""
        for group in self.groups:
            if group.impact_ratio is not None and group.impact_ratio < MIN_IMPACT_RATIO:
                yield Finding(
                    f"{self.column} {group.name} is approved at {group.impact_ratio:.0%} of the highest "
                    f"group's rate, which is under {MIN_IMPACT_RATIO:.0%}."
                )

    def find_proxy_features(self) -> Iterator[Finding]:
        """Yield a finding for each proxy feature."""
        return (
            Finding(f"{name} explains {fraction:.0%} of {self.column}.")
            for name, fraction in self.proxies.items()
        )


def compute_fairness_reports(model: Model, table: Table, protected: list[str]) -> list[FairnessReport]:
    """Score `table`, and return a report for each column in `protected`.

    Error rates are computed only if the table has the target column.

    Raises:
        DataError: The table is empty, lacks a column, or a protected column has too many groups.
    """
    frame = table.read_all(set(table.columns))
    if not frame.height:
        raise DataError("The table has no rows.")
    encoder = ColumnEncoder(frame, NumberReader(table.decimal_separator, table.default_decimal_separator))
    schema, scorer = get_outcome_schema(model), TableScorer(model, table)
    target, (columns, result) = schema.target, scorer.encode_and_score(frame)
    scorer.validate_ranges()
    approved = _compute_approval_mask(model, result)
    with table.add_error_location(range(frame.height)):
        outcomes = np.full(frame.height, np.nan)
        if schema.labels and normalize_name(target.name) in map(normalize_name, table.columns):
            codes = encoder.encode(target, frame.get_column(table.resolve_columns([target.name])[0]))
            is_bad = codes == target.categories.index(require_adverse_class(schema))
            outcomes = np.where(codes < target.unseen_code, is_bad, np.nan)
        groupings = [
            _encode_groups(frame.get_column(name), encoder) for name in table.resolve_columns(protected)
        ]
    # A field that several models read has one column for each. The one with the most categories is used.
    proxy_features = (
        model.input_features if is_computed(model) else model.body.get_input_features(model.schema)
    )
    proxy_columns: dict[str, tuple[Feature, ColumnArray]] = {}
    for feature, column in zip(proxy_features, columns, strict=False):
        category_count = (
            len(proxy_columns[feature.name][0].categories) if feature.name in proxy_columns else -1
        )
        if feature.kind in LEARNABLE_KINDS and len(feature.categories) > category_count:
            proxy_columns[feature.name] = feature, decode_column(column)
    inputs = tuple(feature for feature, _ in proxy_columns.values())
    input_columns = tuple(column for _, column in proxy_columns.values())
    return [
        FairnessReport(
            group_feature.name,
            _compute_group_metrics(group_feature, group_indexes, approved, outcomes),
            _compute_proxy_fractions(Dataset(Schema(inputs, group_feature), input_columns, group_indexes)),
        )
        for group_feature, group_indexes in groupings
    ]


def _compute_approval_mask(model: Model, result: ScoringResult) -> BoolArray:
    """Return whether each row's policy decision, or else its predicted class, is non-adverse."""
    if result.decision_indexes is not None:
        return np.array([not decision.is_adverse for decision in model.scorer.policy_decisions])[
            result.decision_indexes
        ]
    adverse = require_adverse_class(model.schema)
    is_approval_class: BoolArray = np.array([label != adverse for label in model.schema.labels], np.bool_)
    assert result.prediction is not None
    return is_approval_class[result.prediction]


def _encode_groups(series: pl.Series, encoder: ColumnEncoder) -> tuple[Feature, FloatArray]:
    """Return a categorical feature of the groups, and each row's group index.

    A numeric column with many distinct values is binned into quartiles. Missing values form the last group.
    """
    if (
        infer_column_type(series, encoder).kind is FeatureKind.NUMBER
        and series.n_unique() > _MAX_UNBINNED_VALUES
    ):
        numeric_values = fit_numeric_feature(Feature(series.name), series, encoder)[1].astype(np.float64)
        cuts = compute_quantile_cuts(numeric_values, None, _QUANTILE_BIN_COUNT)
        names = format_range_labels(tuple(cuts.tolist()))
        group_indexes = np.where(
            np.isnan(numeric_values), np.nan, np.searchsorted(cuts, numeric_values, "right")
        )
    else:
        feature, codes = fit_categorical_feature(Feature(series.name, FeatureKind.CATEGORY), series)
        names, group_indexes = feature.categories, codes.astype(np.float64)
    if len(names) > _MAX_GROUPS:
        raise DataError(f"{series.name!r} has {len(names):,} groups, and the limit is {_MAX_GROUPS:,}.")
    return Feature(series.name, FeatureKind.CATEGORY, (*names, "(missing)")), np.fmin(
        group_indexes, len(names)
    )


def _compute_group_metrics(
    group_feature: Feature, group_indexes: FloatArray, approved: BoolArray, outcomes: FloatArray
) -> list[GroupMetrics]:
    """Return the metrics of each non-empty group. `outcomes` is 1 for bad, 0 for good and NaN for unknown."""

    def compute_rates(condition: BoolArray, population: BoolArray) -> list[float | None]:
        """Return, per group, the fraction of the `population` rows that meet `condition`."""
        match_counts, row_counts = (
            np.bincount(group_indexes.astype(np.intp), mask, len(group_feature.categories))
            for mask in (condition & population, population)
        )
        return [
            float(match_count / count) if count else None
            for match_count, count in zip(match_counts, row_counts, strict=True)
        ]

    sizes = np.bincount(group_indexes.astype(np.intp), minlength=len(group_feature.categories)).tolist()
    rates = compute_rates(approved, np.ones(len(group_indexes), np.bool_))
    max_rate = max(
        (rate or 0 for rate, row_count in zip(rates, sizes, strict=True) if row_count >= MIN_GROUP_ROWS),
        default=0,
    )
    error_rates = zip(
        compute_rates(~approved, outcomes == 0), compute_rates(approved, outcomes == 1), strict=True
    )
    return [
        GroupMetrics(
            name,
            row_count,
            rate,
            rate / max_rate if max_rate and row_count >= MIN_GROUP_ROWS else None,
            *group_error_rates,
        )
        for name, row_count, rate, group_error_rates in zip(
            group_feature.categories, sizes, rates, error_rates, strict=True
        )
        if rate is not None
    ]


def _compute_proxy_fractions(data: Dataset) -> dict[str, float]:
    """Return the fraction of the target's entropy that each proxy feature explains.

    The target of `data` is the group. Unseen categories count as missing.
    """
    features = data.schema.features
    columns = tuple(
        column
        if feature.is_numeric
        else np.where((codes := decode_column(column)) == feature.unseen_code, np.nan, codes)
        for feature, column in zip(features, data.table_columns, strict=True)
    )
    data, group_entropy = (
        replace(data, table_columns=columns),
        compute_entropy(np.bincount(data.class_indexes)) or 1,
    )
    fractions = {
        feature.name: compute_relevance(data, index).bias_corrected_gain / group_entropy
        for index, feature in enumerate(features)
    }
    ranked_names = sorted(fractions, key=fractions.__getitem__, reverse=True)
    return {
        name: fractions[name]
        for name in ranked_names
        if fractions[name] >= _MIN_PROXY_FRACTION and name != data.schema.target.name
    }
