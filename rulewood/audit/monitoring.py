"""Drift, rule usage and monthly performance from a stream of decisions, in bounded memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
import polars as pl

from rulewood.audit.drift import DriftAccumulator, DriftReport, encode_or_default
from rulewood.audit.flows.outcomes import get_outcome_schema
from rulewood.audit.flows.probe import is_computed
from rulewood.audit.flows.usage import FlowMonitor, FlowUsage
from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.output_columns import format_probability_column, parse_probability_column
from rulewood.core.schema import Feature
from rulewood.data.encoding.factorize import FactorizedColumn
from rulewood.explain.background import get_score_column
from rulewood.model import Model
from rulewood.stats.metrics import RankingCurve
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray

_BINS_PER_LOG_ODDS, _MAX_LOG_ODDS = 1000, 40
_MATCH_BATCH_ROWS = 1024
"""Limits memory, because a scorecard's result has one element per rule and row."""


class ObservationBatch(NamedTuple):
    """A batch of logged decisions. All fields have the same rows in the same order."""

    times: pl.Series
    fields: pl.DataFrame
    """Every feature and input of the model."""
    answers: pl.DataFrame
    """The predictions, with the columns that `predict` returns."""
    outcomes: pl.Series
    """The actual target values, null where unknown."""


@dataclass(frozen=True)
class RuleUsage:
    """How often one rule fired, and its predicted and observed rates."""

    id: int
    text: str
    fired_count: int
    live_fraction: float | None
    training_fraction: float | None
    outcome_count: int
    """The number of the rule's decisions with a known outcome. Both rates are computed over these."""
    predicted_rate: float | None
    observed_rate: float | None


@dataclass(frozen=True)
class MonthlyMetrics:
    """The predicted and observed performance of one month's decisions."""

    month: str
    """The month of the decisions in UTC, such as `2026-03`."""
    decision_count: int
    outcome_count: int
    predicted_rate: float | None
    observed_rate: float | None
    auc: float | None
    """None for a numeric target, or if all outcomes are of one class."""


@dataclass(frozen=True)
class MonitoringReport:
    """Drift, rule usage and monthly performance over a set of decisions."""

    decision_count: int
    first_decision_time: datetime | None
    last_decision_time: datetime | None
    score: DriftReport | None
    """The score's drift. None if the model has no background distribution; `features` is then empty."""
    features: tuple[DriftReport, ...]
    """Each feature's drift, by descending PSI."""
    rules: tuple[RuleUsage, ...]
    never_fired: tuple[int, ...]
    """The ids of the rules that never fired. Empty if there are no decisions."""
    outcome_count: int
    rate_description: str
    """A description of what `predicted_rate` and `observed_rate` measure."""
    months: tuple[MonthlyMetrics, ...]
    flow: FlowUsage | None = None
    """The decision rates, hits and model drift of a flow or a computed policy, and otherwise None."""


def monitor_frames(model: Model, frames: Iterable[ObservationBatch]) -> MonitoringReport:
    """Compute drift, rule usage and monthly performance from batches of decisions.

    Args:
        model: The model that made the decisions.
        frames: The decisions, consumed one batch at a time.

    Returns:
        The report over all batches.
    """
    accumulator = _MonitoringAccumulator(model)
    for batch in frames:
        if len(batch.times):
            accumulator.add(batch)
    return accumulator.build_report()


class _AucAccumulator:
    """Counts rows by class and rounded log-odds, which is a bounded-size summary for computing AUC."""

    def __init__(self) -> None:
        self._keys: IntArray = np.empty(0, np.int64)
        self._counts: FloatArray = np.empty(0)

    def add(self, probabilities: FloatArray, is_positive: BoolArray) -> None:
        """Count rows by their predicted probability and actual class."""
        with np.errstate(divide="ignore"):
            log_odds = (np.log(probabilities) - np.log1p(-probabilities.clip(max=1))).clip(
                -_MAX_LOG_ODDS, _MAX_LOG_ODDS
            )
        keys = np.rint(log_odds * _BINS_PER_LOG_ODDS).astype(np.int64) * 2 + is_positive
        self._keys, indexes = np.unique(np.concatenate([self._keys, keys]), return_inverse=True)
        self._counts = np.bincount(indexes, np.concatenate([self._counts, np.ones(len(keys))])).astype(float)

    def compute_auc(self) -> float | None:
        """Return the AUC, or None unless both classes occur."""
        ranking = RankingCurve.from_scores(self._keys % 2 == 1, (self._keys // 2).astype(float), self._counts)
        return float(np.trapezoid(ranking.tpr, ranking.fpr)) if ranking else None


class _MonitoringAccumulator:
    """Accumulates the sums and histograms that a `MonitoringReport` is built from."""

    def __init__(self, model: Model) -> None:
        self._model, self._score_column = model, get_score_column(model.schema)
        self._feature_drifts, self._score_drift = (
            DriftAccumulator.create_for_features(model),
            DriftAccumulator.create_for_score(model),
        )
        self._outcome_schema = get_outcome_schema(model)
        self._adverse_class = infer_adverse_class(self._outcome_schema)
        self._flow_monitor = FlowMonitor(model) if is_computed(model) or model.derivation else None
        derived_names = {feature.name for feature in model.derived_features}
        self._derived_rows = {
            feature.name: row
            for row, feature in reversed(list(enumerate(model.input_features)))
            if feature.name in derived_names
        }
        self._feature_drifts = [
            drift
            for drift in self._feature_drifts
            if drift.name in self._derived_rows or drift.name not in derived_names
        ]
        self._rules = model.rule_set.rules if model.rule_set else ()
        self._auc_labels = {
            code: label
            for code, label in enumerate(model.schema.labels)
            if self._score_column in ("prediction", format_probability_column(label))
        }
        self._time_range: list[datetime] = []
        # Four sums per rule and per month: decisions, known outcomes, predicted values, observed values.
        self._rule_sums = np.zeros((4, len(self._rules)))
        self._month_sums: defaultdict[str, FloatArray] = defaultdict(lambda: np.zeros(4))
        self._auc_accumulators: defaultdict[tuple[str, int], _AucAccumulator] = defaultdict(_AucAccumulator)

    def add(self, batch: ObservationBatch) -> None:
        """Add a non-empty batch of decisions."""
        model, times = self._model, batch.times
        targets = _encode_column(self._outcome_schema.target, batch.outcomes)
        has_outcome = targets < (len(self._outcome_schema.labels) or np.inf)
        is_bad, block = np.full(len(targets), np.nan), None
        if self._adverse_class is not None:
            is_bad[has_outcome] = targets[has_outcome] == self._outcome_schema.labels.index(
                self._adverse_class
            )
        if self._flow_monitor:
            fields = pl.DataFrame([batch.fields[feature.name] for feature in model.inputs])
            block = self._flow_monitor.add_records(fields.to_dicts() or [{}] * len(times), is_bad)[0]
        for accumulator in self._feature_drifts:
            if block is not None and accumulator.name in self._derived_rows:
                accumulator.add(block[self._derived_rows[accumulator.name]])
            else:
                accumulator.add(_encode_column(accumulator.feature, batch.fields[accumulator.name]))
        if self._score_drift:
            self._score_drift.add(
                _encode_column(self._score_drift.feature, batch.answers[self._score_column])
            )
        time_bounds = [*self._time_range, times[times.arg_min() or 0], times[times.arg_max() or 0]]
        self._time_range = [min(time_bounds), max(time_bounds)]
        rates = (
            np.array([np.full(len(targets), np.nan), is_bad])
            if model.is_flow
            else self._compute_row_rates(batch, targets)
        )
        row_terms = np.vstack(
            [
                np.ones(len(targets)),
                has_outcome,
                np.where(has_outcome, rates, 0),
            ]
        )
        for rule_indexes, rows in self._iter_fired_rules(batch, block) if self._rules else ():
            self._rule_sums += [
                np.bincount(rule_indexes, terms[rows], len(self._rules)) for terms in row_terms
            ]
        months = times.to_numpy().astype("datetime64[M]")
        for month in np.unique(months):
            in_month = months == month
            self._month_sums[str(month)] += row_terms @ in_month
            for code, label in self._auc_labels.items() if (in_month := in_month & has_outcome).any() else ():
                probabilities = batch.answers[format_probability_column(label)].to_numpy()
                self._auc_accumulators[str(month), code].add(
                    probabilities[in_month], targets[in_month] == code
                )

    def build_report(self) -> MonitoringReport:
        """Return the report for the decisions added so far."""
        months = tuple(
            MonthlyMetrics(month, int(sums[0]), *_compute_mean_rates(sums), self._compute_monthly_auc(month))
            for month, sums in sorted(self._month_sums.items())
        )
        decision_count = sum(month.decision_count for month in months)
        rule_set, texts = self._model.rule_set, dict(self._model.scorer.rules)
        training_row_count = sum(rule_set.class_totals) if rule_set else 0
        rules = tuple(
            RuleUsage(
                rule.id,
                texts[rule.id],
                int(sums[0]),
                float(sums[0] / decision_count) if decision_count else None,
                sum(rule.counts) / training_row_count if training_row_count else None,
                *_compute_mean_rates(sums),
            )
            for rule, sums in zip(self._rules, self._rule_sums.T, strict=True)
        )
        rate_descriptions = {
            "value": f"mean {self._model.schema.target.name}",
            "prediction": "share predicted rightly",
        }
        return MonitoringReport(
            decision_count,
            min(self._time_range, default=None),
            max(self._time_range, default=None),
            self._score_drift.compute_drift() if self._score_drift else None,
            tuple(
                sorted(
                    (drift.compute_drift() for drift in self._feature_drifts),
                    key=lambda drift: -(drift.psi or 0),
                )
            ),
            rules,
            tuple(rule.id for rule in rules if decision_count and not rule.fired_count),
            sum(month.outcome_count for month in months),
            f"share with {self._outcome_schema.target.name} = {self._adverse_class}"
            if self._model.is_flow
            else rate_descriptions.get(
                self._score_column, f"share of {parse_probability_column(self._score_column)}"
            ),
            months,
            self._flow_monitor.build_usage() if self._flow_monitor else None,
        )

    def _compute_row_rates(self, batch: ObservationBatch, targets: FloatArray) -> FloatArray:
        """Return each row's predicted and observed value, with shape (2, rows)."""
        if self._score_column == "prediction":
            probabilities = np.array(
                [
                    batch.answers[format_probability_column(label)].to_numpy()
                    for label in self._auc_labels.values()
                ]
            )
            return np.array([probabilities.max(axis=0), targets == probabilities.argmax(axis=0)])
        observed = np.isin(targets, list(self._auc_labels)) if self._auc_labels else targets
        return np.array([batch.answers[self._score_column].to_numpy(), observed])

    def _iter_fired_rules(
        self, batch: ObservationBatch, block: FloatArray | None
    ) -> Iterator[tuple[IntArray, IntArray]]:
        """Yield parallel arrays of fired rule indexes and their row indexes.

        The rules are matched again, because a scorecard's predictions do not list them. `block` has
        the encoded inputs, or is None if they are the logged fields.
        """
        features = self._model.body.get_input_features(self._model.schema)
        if block is None:
            block = np.empty((len(features), len(batch.times)))
            for input_index, feature in enumerate(features):
                block[input_index] = _encode_column(feature, batch.fields[feature.name])
        for start in range(0, len(batch.times), _MATCH_BATCH_ROWS):
            fired_rules = self._model.predictor_scorer.score(
                block[: len(features), start : start + _MATCH_BATCH_ROWS].copy()
            ).fired_rules
            assert fired_rules is not None
            groups, rows = np.nonzero(fired_rules >= 0)
            yield fired_rules[groups, rows], start + rows

    def _compute_monthly_auc(self, month: str) -> float | None:
        """Return the month's mean one-vs-rest AUC over the classes that have one."""
        aucs = [
            auc
            for code in self._auc_labels
            if (auc := self._auc_accumulators[month, code].compute_auc()) is not None
        ]
        return sum(aucs) / len(aucs) if aucs else None


def _compute_mean_rates(sums: FloatArray) -> tuple[int, float | None, float | None]:
    """Convert the four sums to (outcome count, predicted rate, observed rate). A flow predicts NaN."""
    _, outcome_count, predicted, observed = sums.tolist()
    return (
        (
            int(outcome_count),
            predicted / outcome_count if predicted == predicted else None,
            observed / outcome_count,
        )
        if outcome_count
        else (0, None, None)
    )


def _encode_column(feature: Feature, column: pl.Series) -> FloatArray:
    """Encode `column` as `feature`, mapping invalid values to NaN or the unseen code."""
    if feature.is_numeric and column.dtype.is_numeric() and not feature.missing_markers:
        return column.cast(pl.Float64).to_numpy()
    distinct_values, indexes = FactorizedColumn.from_series(column)
    codes: FloatArray = np.array(
        [encode_or_default(feature, value) for value in distinct_values], np.float64
    )[indexes]
    return codes
