"""Decision rates, hits by rule and table row, and the drift of each model, over batches of records.

Servers import this module, so it avoids Polars.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rulewood.audit.drift import DriftAccumulator, DriftReport
from rulewood.audit.flows.probe import FlowProbe, Record, list_predictor_calls
from rulewood.expressions.formatting import format_expression
from rulewood.expressions.instructions import Register
from rulewood.model import Model
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class HitRate:
    """The number of records that a decision, a rule or a table row applied to, and their bad rate."""

    label: str
    row_count: int
    fraction: float | None
    """Of all records. None if there are none."""
    outcome_count: int
    bad_rate: float | None
    """Of the records with a known outcome. None if there are none."""


@dataclass(frozen=True)
class TableUsage:
    """The hits of each row of a table, followed by the records for which no row gave the result."""

    name: str
    rows: tuple[HitRate, ...]


@dataclass(frozen=True)
class ModelUsage:
    """The drift of a MODEL step's predictor, over the records where it ran."""

    name: str
    reference: str
    row_count: int
    score: DriftReport | None
    """None if the model has no background distribution. `features` is then empty."""
    features: tuple[DriftReport, ...]


@dataclass(frozen=True)
class FlowUsage:
    """How a flow or a computed policy decided a set of records."""

    decisions: tuple[HitRate, ...]
    rules: tuple[HitRate, ...]
    """Each rule and band, then each fallback that decided, by the number of records that it decided."""
    tables: tuple[TableUsage, ...]
    models: tuple[ModelUsage, ...]


class HitCounter:
    """Counts the records of each decision and table row of a model that has a computed policy."""

    def __init__(self, model: Model) -> None:
        assert model.compiled_flow
        self._flow = flow = model.compiled_flow
        self._tables = {table.step_name: table.step for table in flow.context.tables}
        # Three sums for each item: records, known outcomes and bad outcomes.
        self._decision_sums, self._row_count = np.zeros((3, len(flow.decisions))), 0
        self._table_sums = {name: np.zeros((3, len(step.rows) + 1)) for name, step in self._tables.items()}

    def add_hits(self, decision_indexes: IntArray | None, step_hits: IntArray, outcomes: FloatArray) -> None:
        """Count the arrays of a `ScoringResult`. `outcomes` is 1 for bad, 0 for good and NaN if unknown."""
        terms = np.array([np.ones(len(outcomes)), ~np.isnan(outcomes), outcomes == 1])
        self._row_count += len(outcomes)

        def add_terms(sums: FloatArray, indexes: IntArray) -> None:
            sums += [np.bincount(indexes + 1, weights, sums.shape[1] + 1)[1:] for weights in terms]

        if decision_indexes is not None:
            add_terms(self._decision_sums, decision_indexes)
        hits = list(zip(self._flow.step_hits, step_hits, strict=True))
        for name, sums in self._table_sums.items():
            is_unmatched = np.ones(len(outcomes), np.bool_)
            for hit, indexes in hits:
                if hit.is_table and hit.step_name == name:
                    add_terms(sums, indexes)
                    is_unmatched &= indexes < 0
                elif not hit.is_table and name.startswith(f"{hit.step_name}."):
                    is_unmatched &= indexes >= 0
            sums[:, -1] += terms @ is_unmatched

    def build_usage(self, models: Sequence[ModelUsage] = ()) -> FlowUsage:
        """Return the rates of the records counted so far."""
        decisions, policy, sums = self._flow.decisions, self._flow.policy, self._decision_sums
        names = np.array([decision.decision for decision in decisions], object)
        decision_rates = [self._build_rate(name, sums @ (names == name)) for name in dict.fromkeys(names)]
        rule_rates = [
            self._build_rate(f"{decision.decided_by} → {decision.decision}", sums[:, index])
            for index, decision in enumerate(decisions)
            if index < len(policy.rules) + len(policy.bands) or sums[0, index]
        ]
        tables = []
        for name, step in self._tables.items():
            labels = [
                f"row {number}: {' | '.join(map(format_expression, row.tests))}"
                for number, row in enumerate(step.rows, 1)
            ]
            labels.append("ELSE" if any(output.default for output in step.outputs) else "no row")
            tables.append(TableUsage(name, tuple(map(self._build_rate, labels, self._table_sums[name].T))))
        return FlowUsage(tuple(decision_rates), tuple(rule_rates), tuple(tables), tuple(models))

    def _build_rate(self, label: str, sums: FloatArray) -> HitRate:
        row_count, outcome_count, bad_count = map(int, sums)
        fraction = row_count / self._row_count if self._row_count else None
        bad_rate = bad_count / outcome_count if outcome_count else None
        return HitRate(label, row_count, fraction, outcome_count, bad_rate)


class FlowMonitor:
    """Recomputes logged records, which is exact because a version is immutable and has no clock."""

    def __init__(self, model: Model) -> None:
        self._calls = list_predictor_calls(model)
        self._flow = model.compiled_flow if model.policy and model.policy.is_computed else None
        self._counter = HitCounter(model) if self._flow else None
        self._hit_registers: list[Register] = []
        if self._flow:
            self._hit_registers = [
                self._flow.root.decision_index,
                *(hit.register for hit in self._flow.step_hits),
            ]
        self._call_row_counts = [0] * len(self._calls)
        self._drifts: list[list[tuple[Register, DriftAccumulator]]] = []
        for call in self._calls:
            features = call.model.body.get_input_features(call.model.schema)
            registers = {
                feature.name: register for feature, register in zip(features, call.inputs, strict=True)
            }
            score_drift = DriftAccumulator.create_for_score(call.model)
            self._drifts.append([(call.columns[score_drift.name], score_drift)] if score_drift else [])
            self._drifts[-1] += (
                (registers[drift.name], drift)
                for drift in DriftAccumulator.create_for_features(call.model)
                if drift.name in registers
            )
        drift_registers = (register for drifts in self._drifts for register, _ in drifts)
        gates = (call.gate for call in self._calls)
        self._probe = FlowProbe(model, [*self._hit_registers, *gates, *drift_registers])

    def add_records(self, records: Sequence[Record], outcomes: FloatArray) -> tuple[FloatArray, BoolArray]:
        """Count `records`, whose `outcomes` are as in `HitCounter.add_hits`. Returns as `FlowProbe` does."""
        all_values, is_valid = self._probe.evaluate_records(records)
        values, rows = all_values[:, is_valid], self._probe.register_rows
        if self._flow and self._counter:
            hits = np.fmax(values[[rows[register] for register in self._hit_registers]], -1).astype(np.intp)
            self._counter.add_hits(hits[0] if self._flow.decisions else None, hits[1:], outcomes[is_valid])
        for index, call in enumerate(self._calls):
            has_run = values[rows[call.gate]] == 1
            self._call_row_counts[index] += int(has_run.sum())
            for register, drift in self._drifts[index]:
                drift.add(values[rows[register], has_run])
        return all_values, is_valid

    def build_usage(self) -> FlowUsage | None:
        """Return the usage of the records so far, or None if the policy is not computed."""
        models = []
        for call, row_count, drifts in zip(self._calls, self._call_row_counts, self._drifts, strict=True):
            reports = [drift.compute_drift() for _, drift in drifts]
            features = tuple(sorted(reports[1:], key=lambda report: -(report.psi or 0)))
            models.append(
                ModelUsage(call.step_name, call.reference, row_count, next(iter(reports), None), features)
            )
        return self._counter.build_usage(models) if self._counter else None
