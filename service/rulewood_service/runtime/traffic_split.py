"""Champion/challenger testing: traffic splitting and shadow scoring."""

import hashlib
import queue
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rulewood.core.result import Answer
from rulewood_service.observability.metrics import SHADOW_RECORDS, MetricSample
from rulewood_service.runtime.served_model import ServedModel

ShadowComparison = Callable[[], tuple[int, int]]
"""Scores records with a shadow version, and returns the counts of agreements and disagreements."""

_MAX_PENDING_RECORDS = 50_000


class TrafficSplit(NamedTuple):
    """A challenger version and the fraction of live traffic that it serves."""

    challenger: ServedModel
    traffic_fraction: float

    def should_route(self, routing_key: str) -> bool:
        """Return whether the challenger serves `routing_key`. An empty key is assigned at random.

        A key has the same assignment on every replica, and stays with the challenger as `traffic_fraction`
        increases.
        """
        if not routing_key:
            return random.random() < self.traffic_fraction
        digest = hashlib.blake2b(
            f"{self.challenger.name}\0{routing_key}".encode(errors="replace"), digest_size=8
        )
        return int.from_bytes(digest.digest()) < self.traffic_fraction * 2**64


def is_same_outcome(first: Answer, second: Answer) -> bool:
    """Compare the decision and outputs if `first` has a decision, and otherwise the prediction and value.

    Without a decision, computed outputs are compared too.
    """
    if first.decision is not None:
        return (first.decision, first.outputs) == (second.decision, second.outputs)
    return (first.prediction, first.value) == (second.prediction, second.value) and (
        first.computed_outputs is None or first.outputs == second.outputs
    )


class ShadowScorer:
    """Runs shadow comparisons on a background thread, off the request path."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[ServedModel, int, ShadowComparison] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._pending_record_count = 0
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._thread = threading.Thread(target=self._process_jobs, name="rulewood-shadow", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._jobs.put(None)
        self._thread.join(timeout=5)

    def submit(self, shadow: ServedModel, record_count: int, compare: ShadowComparison) -> None:
        """Queue `compare`. If `_MAX_PENDING_RECORDS` are already pending, count its records as dropped."""
        with self._lock:
            if self._pending_record_count >= _MAX_PENDING_RECORDS:
                self._counts[shadow.name, str(shadow.version), "dropped"] += record_count
                return
            self._pending_record_count += record_count
        self._jobs.put((shadow, record_count, compare))

    def collect_metrics(self) -> Iterator[MetricSample]:
        """Return the record counts by shadow version and outcome."""
        with self._lock:
            counts = self._counts.copy()
        return (MetricSample(SHADOW_RECORDS, labels, count) for labels, count in counts.items())

    def _process_jobs(self) -> None:
        """Run queued comparisons and count their outcomes until a None sentinel arrives."""
        for shadow, record_count, compare in iter(self._jobs.get, None):
            try:
                agreed_count, disagreed_count = compare()
            except Exception:  # A shadow's error must not affect serving. Its records count as failed.
                agreed_count = disagreed_count = 0
            outcomes = {
                "agreed": agreed_count,
                "disagreed": disagreed_count,
                "failed": record_count - agreed_count - disagreed_count,
            }
            with self._lock:
                self._pending_record_count -= record_count
                for outcome, count in outcomes.items():
                    self._counts[shadow.name, str(shadow.version), outcome] += count
