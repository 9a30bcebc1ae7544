"""Prediction counters for one model version."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from rulewood.core.ranges import build_out_of_range_mask, count_out_of_range
from rulewood.core.result import Answer, ScoringResult
from rulewood.model import Model
from rulewood.utils.array_types import BoolArray, FeatureBlock, FloatArray, IntArray
from rulewood.utils.jit import kernel
from rulewood_service.observability.metrics import (
    DECISIONS,
    EXCLUDED_OFFERS,
    MISSING_VALUES,
    MODEL_RUNS,
    OUT_OF_RANGE_VALUES,
    POLICY_RULE_HITS,
    PREDICTIONS,
    RULE_HITS,
    TABLE_ROW_HITS,
    UNSEEN_VALUES,
    MetricSample,
)

_COUNTER_METRICS = (
    PREDICTIONS,
    RULE_HITS,
    POLICY_RULE_HITS,
    MISSING_VALUES,
    UNSEEN_VALUES,
    OUT_OF_RANGE_VALUES,
)
_NO_INDEXES = np.empty(0, np.int32)


class PredictionCounters:
    """Thread-safe counts of a version's classes, rules, decisions, steps, exclusions and flagged inputs."""

    def __init__(self, name: str, version: int, model: Model) -> None:
        self._labels, self._scorer = (name, str(version)), model.scorer
        self._input_indexes = {
            feature.name: input_index for input_index, feature in enumerate(model.input_features)
        }
        self._unseen_codes = np.array(
            [feature.unseen_code if feature.can_be_unseen else np.nan for feature in model.input_features]
        )
        self._range_table = model.range_table
        self._indexes_by_name: dict[str, list[int]] = {}
        for input_index, feature in enumerate(model.input_features):
            self._indexes_by_name.setdefault(feature.name, []).append(input_index)
        self._step_hits = model.compiled_flow.step_hits if model.compiled_flow else []
        self._step_counts = [defaultdict[int, int](int) for _ in self._step_hits]
        self._lock = threading.Lock()
        self._class_counts = dict.fromkeys(model.schema.labels or ("",), 0)
        self._rule_counts: defaultdict[int, int] = defaultdict(int)
        self._decision_counts: defaultdict[str, int] = defaultdict(int)
        self._missing_counts: defaultdict[str, int] = defaultdict(int)
        self._unseen_counts: defaultdict[str, int] = defaultdict(int)
        self._out_of_range_counts: defaultdict[str, int] = defaultdict(int)
        self._excluded_offer_count = 0
        # Columnar calls are counted by index, and mapped to labels only on a scrape. The extra rule
        # element counts index -1, which means that no rule fired.
        label_sets = (
            self._class_counts,
            [*model.scorer.rules, None],
            model.scorer.policy_decisions,
            *[model.input_features] * 3,
        )
        self._count_arrays = [np.zeros(len(labels), np.int64) for labels in label_sets]
        # Compile the kernels before the first call.
        self.add_columns(ScoringResult(), block := np.empty((len(model.input_features), 0)))
        build_out_of_range_mask(block, self._range_table)

    def add_answers(self, answers: Iterable[Answer]) -> None:
        """Count scored records."""
        with self._lock:
            for answer in answers:
                self._class_counts[answer.prediction or ""] += 1
                if answer.policy_decision:
                    self._decision_counts[answer.policy_decision.decided_by] += 1
                if answer.step_hits:
                    for counts, hit in zip(self._step_counts, answer.step_hits, strict=True):
                        counts[hit] += 1
                for rule in answer.rules:
                    self._rule_counts[rule.id] += 1
                for feature in answer.missing:
                    self._missing_counts[feature] += 1
                for feature in answer.unseen:
                    self._unseen_counts[feature] += 1
                for feature in answer.out_of_range:
                    self._out_of_range_counts[feature] += 1

    def add_excluded_offers(self, offer_count: int) -> None:
        """Count `offer_count` offers that a lookup omitted."""
        with self._lock:
            self._excluded_offer_count += offer_count

    def add_columns(
        self, result: ScoringResult, block: FeatureBlock, is_read: BoolArray | None = None
    ) -> None:
        """Count a columnar batch, given its `result` and its encoded inputs `block`.

        `is_read` marks the elements of `block` that were read. It is None unless the policy is computed.
        """
        if is_read is not None and result.step_hits is not None:
            self._add_flow_columns(result.step_hits, block, is_read)
            block = block[:0]
        class_indexes = np.zeros(block.shape[1], np.int32) if result.prediction is None else result.prediction
        rule_indexes = _NO_INDEXES if result.fired_rules is None else result.fired_rules.ravel()
        decision_indexes = _NO_INDEXES if result.decision_indexes is None else result.decision_indexes
        with self._lock:
            _accumulate_counts(
                class_indexes,
                rule_indexes,
                decision_indexes,
                block,
                self._unseen_codes,
                self._range_table,
                *self._count_arrays,
            )

    def _add_flow_columns(self, step_hits: IntArray, block: FeatureBlock, is_read: BoolArray) -> None:
        """Count the step hits and the flagged fields of a batch. Each field counts once per row."""
        flag_masks = (
            (self._missing_counts, np.isnan(block) & is_read),
            (self._unseen_counts, (block == self._unseen_codes[:, np.newaxis]) & is_read),
            (self._out_of_range_counts, build_out_of_range_mask(block, self._range_table) & is_read),
        )
        with self._lock:
            for step_counts, hits in zip(self._step_counts, step_hits, strict=True):
                for hit in np.flatnonzero(hit_counts := np.bincount(hits + 1)).tolist():
                    step_counts[hit - 1] += hit_counts.item(hit)
            for counts, mask in flag_masks:
                for name, input_indexes in self._indexes_by_name.items() if mask.any() else ():
                    if row_count := int(mask[input_indexes].any(axis=0).sum()):
                        counts[name] += row_count

    def _collect_step_metrics(self) -> Iterator[MetricSample]:
        """Yield the run count of each model, and the hit count of each table row that has any."""
        with self._lock:
            step_counts = [Counter(counts) for counts in self._step_counts]
        row_counts: Counter[tuple[str, str]] = Counter()
        for step, counts in zip(self._step_hits, step_counts, strict=True):
            if step.is_table:
                row_counts.update({(step.step_name, str(row + 1)): counts[row] for row in counts if row >= 0})
            else:
                yield MetricSample(MODEL_RUNS, (*self._labels, step.step_name), counts[0])
        for labels, count in row_counts.items():
            yield MetricSample(TABLE_ROW_HITS, (*self._labels, *labels), count)

    def collect_metrics(self) -> Iterator[MetricSample]:
        """Yield the sum of the per-record and columnar counts for each label."""
        yield MetricSample(EXCLUDED_OFFERS, self._labels, self._excluded_offer_count)
        scorer = self._scorer
        with self._lock:
            counts_by_label = (
                self._class_counts,
                self._rule_counts,
                self._decision_counts,
                self._missing_counts,
                self._unseen_counts,
                self._out_of_range_counts,
            )
            totals: list[Counter[object]] = [Counter(counts) for counts in counts_by_label]
            classes, rules, decisions, *flag_counts = (counts.tolist() for counts in self._count_arrays)
        indexed_counts = (
            zip(self._class_counts, classes, strict=True),
            zip((rule.id for rule in scorer.rules), rules, strict=False),
            zip((decision.decided_by for decision in scorer.policy_decisions), decisions, strict=True),
            *(
                [(name, counts[index]) for name, index in self._input_indexes.items()]
                for counts in flag_counts
            ),
        )
        for metric, total, pairs in zip(_COUNTER_METRICS, totals, indexed_counts, strict=True):
            for label, count in pairs:
                if count:
                    total[label] += count
            for label, count in total.items():
                yield MetricSample(metric, (*self._labels, str(label)), count)
        decisions_by_source = {decision.decided_by: decision.decision for decision in scorer.policy_decisions}
        decision_totals: Counter[str] = Counter()
        for decided_by, count in totals[_COUNTER_METRICS.index(POLICY_RULE_HITS)].items():
            decision_totals[decisions_by_source[str(decided_by)]] += count
        for decision_name, count in decision_totals.items():
            yield MetricSample(DECISIONS, (*self._labels, decision_name), count)
        yield from self._collect_step_metrics()


@kernel
def _accumulate_counts(
    class_indexes: IntArray,
    rule_indexes: IntArray,
    decision_indexes: IntArray,
    block: FeatureBlock,
    unseen_codes: FloatArray,
    range_table: FloatArray,
    class_counts: IntArray,
    rule_counts: IntArray,
    decision_counts: IntArray,
    missing_counts: IntArray,
    unseen_counts: IntArray,
    out_of_range_counts: IntArray,
) -> None:
    """Add a batch to the six count arrays in place.

    The index arrays are flat, and index the corresponding count arrays. `block` has shape (inputs, rows),
    with NaN for a missing value. `unseen_codes`, `range_table` and the last three arrays are per input.
    """
    for index in class_indexes:
        class_counts[index] += 1
    for index in rule_indexes:
        rule_counts[index] += 1
    for index in decision_indexes:
        decision_counts[index] += 1
    for input_index in range(len(block)):
        missing_count, unseen_count, unseen_code = 0, 0, unseen_codes[input_index]
        for row in range(block.shape[1]):
            missing_count += block[input_index, row] != block[input_index, row]
            unseen_count += block[input_index, row] == unseen_code
        missing_counts[input_index] += missing_count
        unseen_counts[input_index] += unseen_count
        out_of_range_counts[input_index] += count_out_of_range(block, range_table, input_index)
