"""Drift metrics for Prometheus.

They are computed from the shipped decision log, so they cover every worker and add no latency to a call.
"""

import logging
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from time import monotonic, thread_time

import numpy as np

from rulewood.audit.drift import DriftAccumulator, encode_or_default
from rulewood.audit.flows.usage import FlowMonitor
from rulewood.core.output_columns import PROBABILITY_PREFIX, parse_probability_column
from rulewood_service.observability.metrics import DRIFT_RECORDS, FEATURE_PSI, SCORE_PSI, MetricSample
from rulewood_service.periodic_task import PeriodicTask
from rulewood_service.runtime.model_cache import ModelRegistry
from rulewood_service.runtime.served_model import ServedModel
from rulewood_store import Store, StoreUnavailableError
from rulewood_store.decision_log.entries import LoggedAnswer

DRIFT_WINDOW, MAX_WINDOW_RECORDS = timedelta(hours=1), 2000

_POLL_INTERVAL_SECONDS = 0.5
_COOLDOWN_PER_CPU_SECOND = 500
_BATCH_RECORD_COUNT = 250

_log = logging.getLogger(__name__)


class DriftMonitor(PeriodicTask):
    """Recomputes drift after a scrape, for the next one, with a cooldown proportional to its CPU time."""

    def __init__(self, store: Store, registry: ModelRegistry) -> None:
        super().__init__(self._refresh_drift, _POLL_INTERVAL_SECONDS)
        self._store, self._registry = store, registry
        self._samples: list[MetricSample] = []
        self._is_refresh_requested, self._cooldown_until = False, 0.0

    def collect_metrics(self) -> list[MetricSample]:
        """Return the last computed samples, and request a refresh."""
        self._is_refresh_requested = True
        return self._samples

    def _refresh_drift(self) -> None:
        """Recompute drift for every loaded version, if a refresh is requested and the cooldown has ended."""
        if not self._is_refresh_requested or monotonic() < self._cooldown_until:
            return
        self._is_refresh_requested, start_cpu_time, samples = False, thread_time(), list[MetricSample]()
        for served_model in self._registry.list_loaded_models():
            try:
                samples += compute_drift_metrics(self._store, served_model)
            except StoreUnavailableError:
                break  # The registry reports the outage.
            except Exception as error:  # Log only the type, because the message can contain record values.
                _log.warning("Cannot compute the drift of %s (%s).", served_model.name, type(error).__name__)
        self._samples = samples
        self._cooldown_until = monotonic() + (thread_time() - start_cpu_time) * _COOLDOWN_PER_CPU_SECOND


def compute_drift_metrics(store: Store, served_model: ServedModel) -> Iterator[MetricSample]:
    """Yield the PSI of a version's score and used features against training.

    The sample is the latest `MAX_WINDOW_RECORDS` logged records within `DRIFT_WINDOW`. The score and
    inputs of a MODEL step are features named `STEP.NAME`, and a flow's score PSI is its steps' largest.
    """
    model, labels = served_model.model, (served_model.name, str(served_model.version))
    score_accumulator = DriftAccumulator.create_for_score(model)
    flow_monitor = FlowMonitor(model) if model.policy and model.policy.model_steps else None
    if not (score_accumulator or flow_monitor):
        return
    feature_accumulators = [
        accumulator for accumulator in DriftAccumulator.create_for_features(model) if accumulator.is_used
    ]
    latest_records = store.decisions.iter_latest_records(
        model, served_model.name, served_model.version, datetime.now(UTC) - DRIFT_WINDOW, MAX_WINDOW_RECORDS
    )
    record_count = 0
    while batch := list(islice(latest_records, _BATCH_RECORD_COUNT)):
        records, record_count = [record.fields for record in batch], record_count + len(batch)
        if flow_monitor:
            flow_monitor.add_records(records, np.full(len(records), np.nan))
        if score_accumulator:
            scores = (_get_output_value(record.outcome, score_accumulator.name) for record in batch)
            score_accumulator.add(np.array(list(map(score_accumulator.feature.encode, scores))))
        if model.deriver:
            records = [{**record, **model.deriver.derive_record(record)} for record in records]
        for accumulator in feature_accumulators:
            values = (record.get(accumulator.name) for record in records)
            accumulator.add(np.array([encode_or_default(accumulator.feature, value) for value in values]))
    yield MetricSample(DRIFT_RECORDS, labels, record_count)
    if not record_count:
        return
    steps = usage.models if flow_monitor and (usage := flow_monitor.build_usage()) else ()
    score_drifts = (
        [score_accumulator.compute_drift()] if score_accumulator else [step.score for step in steps]
    )
    if score_psis := [drift.psi for drift in score_drifts if drift and drift.psi is not None]:
        yield MetricSample(SCORE_PSI, labels, max(score_psis))
    for accumulator in feature_accumulators:
        yield MetricSample(FEATURE_PSI, (*labels, accumulator.name), accumulator.compute_drift().psi or 0)
    for step in steps:
        for drift in (step.score, *step.features):
            if drift and drift.psi is not None:
                yield MetricSample(FEATURE_PSI, (*labels, f"{step.name}.{drift.name}"), drift.psi)


def _get_output_value(outcome: LoggedAnswer, output_name: str) -> object:
    """Return the output of a logged answer named `output_name`: `p_LABEL`, `value` or the prediction."""
    if output_name.startswith(PROBABILITY_PREFIX):
        return dict(outcome.probabilities)[parse_probability_column(output_name)]
    return outcome.value if output_name == "value" else outcome.prediction
