"""Metric definitions and samples. Plain counters are converted to Prometheus format only on a scrape."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Literal, NamedTuple

from prometheus_client import ProcessCollector
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_LATENCY_BUCKETS = (
    *(float(f"{step}e{power}") for power in range(-5, 1) for step in (1, 2.5, 5)),
    float("inf"),
)


class MetricDefinition(NamedTuple):
    """A Prometheus metric. `name` omits the `rulewood_` prefix. `aggregation` combines workers' values."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    label_names: tuple[str, ...]
    help: str
    aggregation: Literal["sum", "max", "min"] = "sum"


class MetricSample(NamedTuple):
    """One value of a time series. `merge_samples` combines the samples of several processes."""

    metric: MetricDefinition
    label_values: tuple[str, ...]
    value: float
    suffix: str = ""
    """The histogram component: "_bucket", "_count" or "_sum". A bucket's upper bound is its last label."""

    @property
    def model_name(self) -> str | None:
        """Return the value of the `model` label, or None if the metric has no such label."""
        return self.label_values[0] if self.metric.label_names[:1] == ("model",) else None


_VERSION_LABELS = ("model", "version")
CALLS = MetricDefinition("calls", "counter", ("method", "status"), "Calls, by gRPC status.")
LATENCY = MetricDefinition(
    "call_seconds", "histogram", ("method", "le"), "Time in the handler; for streams, per message."
)
PREDICTIONS = MetricDefinition(
    "predictions", "counter", (*_VERSION_LABELS, "class"), "Records scored, by predicted class."
)
DECISIONS = MetricDefinition(
    "decisions", "counter", (*_VERSION_LABELS, "decision"), "Records scored, by decision."
)
EXCLUDED_OFFERS = MetricDefinition(
    "excluded_offers", "counter", _VERSION_LABELS, "Offers that Lookup omitted because of a policy exclusion."
)
RULE_HITS = MetricDefinition(
    "rule_hits", "counter", (*_VERSION_LABELS, "rule"), "Records that each rule fired for."
)
POLICY_RULE_HITS = MetricDefinition(
    "policy_rule_hits",
    "counter",
    (*_VERSION_LABELS, "decided_by"),
    "Records that each policy rule, band or fallback decided.",
)
TABLE_ROW_HITS = MetricDefinition(
    "table_row_hits",
    "counter",
    (*_VERSION_LABELS, "table", "row"),
    "Records whose result each row of a decision table gave.",
)
MODEL_RUNS = MetricDefinition(
    "model_runs", "counter", (*_VERSION_LABELS, "step"), "Records that each MODEL step of a flow ran for."
)
MISSING_VALUES = MetricDefinition(
    "missing_values", "counter", (*_VERSION_LABELS, "feature"), "Missing values in scored records."
)
UNSEEN_VALUES = MetricDefinition(
    "unseen_values", "counter", (*_VERSION_LABELS, "feature"), "Values of categories not seen in training."
)
OUT_OF_RANGE_VALUES = MetricDefinition(
    "out_of_range_values", "counter", (*_VERSION_LABELS, "feature"), "Numbers far outside the training range."
)
FEATURE_PSI = MetricDefinition(
    "feature_psi", "gauge", (*_VERSION_LABELS, "feature"), "PSI of an input against the training data.", "max"
)
SCORE_PSI = MetricDefinition(
    "score_psi", "gauge", _VERSION_LABELS, "PSI of the score against the training data.", "max"
)
DRIFT_RECORDS = MetricDefinition(
    "drift_records", "gauge", _VERSION_LABELS, "Records that drift is measured on.", "min"
)
LOADED_VERSION = MetricDefinition(
    "loaded_version", "gauge", _VERSION_LABELS, "1 for each version in memory.", "max"
)
SERVING_VERSION = MetricDefinition(
    "serving_version", "gauge", ("model", "alias"), "The version that an alias serves.", "min"
)
RELOAD_FAILURES = MetricDefinition(
    "reload_failures", "counter", ("model",), "Failed attempts to load a version."
)
STORE_UP = MetricDefinition(
    "store_up", "gauge", (), "1 if the last poll of the model store succeeded, otherwise 0.", "min"
)
SHADOW_RECORDS = MetricDefinition(
    "shadow_records",
    "counter",
    (*_VERSION_LABELS, "outcome"),
    "Records submitted for shadow scoring, by outcome.",
)
JOURNAL_BYTES = MetricDefinition(
    "journal_bytes", "gauge", (), "Total size of unshipped journal files.", "max"
)
JOURNAL_AGE = MetricDefinition(
    "journal_age_seconds", "gauge", (), "Time since the oldest unshipped journal file was written.", "max"
)
JOURNAL_FAILURES = MetricDefinition(
    "journal_failures", "counter", (), "Calls that failed because the journal could not be written."
)
JOURNAL_DAMAGED_FILES = MetricDefinition(
    "journal_damaged_files", "gauge", (), "Damaged files that are kept in the journal directory.", "max"
)
JOURNAL_LOST_ENTRIES = MetricDefinition(
    "journal_lost_entries", "counter", (), "Entries of damaged journal files that could not be shipped."
)
SHIPPING_FAILURES = MetricDefinition(
    "shipping_failures", "counter", (), "Failed attempts to ship a journal to the store."
)
WORKERS = MetricDefinition("workers", "gauge", (), "Worker processes that are ready.")
WORKER_RESTARTS = MetricDefinition(
    "worker_restarts", "counter", (), "Workers started to replace ones that exited."
)

_AGGREGATORS: dict[str, Callable[[list[float]], float]] = {"sum": sum, "max": max, "min": min}
_PROCESS_COLLECTOR = ProcessCollector(registry=None)


def merge_samples(samples: Iterable[MetricSample]) -> list[MetricSample]:
    """Combine the samples of each time series into one, using its metric's `aggregation`."""
    series = defaultdict(list)
    for metric, labels, value, suffix in samples:
        series[metric, labels, suffix].append(value)
    return [
        MetricSample(metric, labels, _AGGREGATORS[metric.aggregation](values), suffix)
        for (metric, labels, suffix), values in series.items()
    ]


def collect_process_metrics() -> Iterator[MetricSample]:
    """Yield the standard process metrics, such as CPU time, memory and open file descriptors."""
    for family in _PROCESS_COLLECTOR.collect():
        kind: Literal["counter", "gauge"] = "counter" if family.type == "counter" else "gauge"
        is_additive = not family.name.endswith(("start_time_seconds", "max_fds"))
        metric = MetricDefinition(
            family.name, kind, (), family.documentation, "sum" if is_additive else "min"
        )
        yield MetricSample(metric, (), family.samples[0].value)


class CallMetrics:
    """Thread-safe status counts and a latency histogram for one method."""

    def __init__(self, method: str) -> None:
        self._method = method
        self._lock = threading.Lock()
        self._status_counts: defaultdict[str, int] = defaultdict(int, OK=0)
        self._bucket_counts = [0] * len(_LATENCY_BUCKETS)
        self._total_seconds = 0.0

    def record_call(self, status: str, seconds: float) -> None:
        """Count one call with the gRPC status name `status` and a duration of `seconds`."""
        bucket = bisect_left(_LATENCY_BUCKETS, seconds)
        with self._lock:
            self._status_counts[status] += 1
            self._bucket_counts[bucket] += 1
            self._total_seconds += seconds

    def collect_metrics(self) -> Iterator[MetricSample]:
        """Yield the status counts and the cumulative latency histogram."""
        with self._lock:
            statuses, cumulative_counts, seconds = (
                dict(self._status_counts),
                list(accumulate(self._bucket_counts)),
                self._total_seconds,
            )
        for status, count in statuses.items():
            yield MetricSample(CALLS, (self._method, status), count)
        for bound, total in zip(_LATENCY_BUCKETS, cumulative_counts, strict=True):
            yield MetricSample(LATENCY, (self._method, floatToGoString(bound)), total, "_bucket")  # type: ignore[no-untyped-call]
        yield MetricSample(LATENCY, (self._method,), cumulative_counts[-1], "_count")
        yield MetricSample(LATENCY, (self._method,), seconds, "_sum")


class SampleCollector(Collector):
    """A Prometheus collector that exports the samples returned by `collect_samples`."""

    def __init__(self, collect_samples: Callable[[], Iterable[MetricSample]]) -> None:
        self._collect_samples = collect_samples

    def collect(self) -> Iterable[Family]:
        """Group the current samples into metric families."""
        families: dict[MetricDefinition, Family] = {}
        for metric, labels, value, suffix in self._collect_samples():
            name = f"rulewood_{metric.name}"
            if metric not in families:
                families[metric] = Family(name, metric.help, metric.kind)
            sample_name = name + ("_total" if metric.kind == "counter" else suffix)
            families[metric].add_sample(
                sample_name, dict(zip(metric.label_names, labels, strict=False)), value
            )
        return families.values()
