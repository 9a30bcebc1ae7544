"""The prediction service. Each transport decodes a request, calls it, and encodes the result."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import compress
from time import time_ns
from typing import Any, NamedTuple, Self, cast

from rulewood.core.result import Answer, Change, ScoringResult
from rulewood.core.text_pool import TextPool
from rulewood.errors import FieldError
from rulewood.utils.array_types import BoolArray, FeatureBlock
from rulewood_service.decision_log.recorder import DecisionLog
from rulewood_service.decision_log.settings import LogSettings
from rulewood_service.errors import OverloadedError
from rulewood_service.feature_lookup.reader import CustomerReader
from rulewood_service.observability.metrics import CallMetrics, MetricSample, collect_process_metrics
from rulewood_service.runtime.column_encoding import (
    ColumnsByField,
    build_read_mask,
    encode_fields,
    extract_record,
    mark_null_values,
    require_read_fields,
)
from rulewood_service.runtime.drift_monitor import DriftMonitor
from rulewood_service.runtime.limits import ConcurrencyLimiter, ServerLimits, SlowCallError, check_request_id
from rulewood_service.runtime.model_cache import ModelRegistry
from rulewood_service.runtime.served_model import ServedModel
from rulewood_service.runtime.subject_ids import check_subject_id, list_row_subject_ids
from rulewood_service.runtime.traffic_split import ShadowScorer, is_same_outcome
from rulewood_service.security.access import UNRESTRICTED_GRANT, current_grant
from rulewood_store import Store, Version
from rulewood_store.decision_log.entries import (
    MAX_REQUEST_ID_LENGTH,
    MAX_SUBJECT_ID_LENGTH,
    LoggedOffer,
    SubjectIds,
)

Record = Mapping[str, object]


class LoggedPrediction(NamedTuple):
    """An answer and its ID in the decision log."""

    answer: Answer
    decision_id: str
    """Empty if the decision log is disabled."""
    change: Change | None = None
    """The suggested change, if one was requested and found."""


class ScoredBatch(NamedTuple):
    """The result of a columnar call, with its encoded inputs."""

    result: ScoringResult
    input_matrix: FeatureBlock
    batch_id: str
    """The decision ID of row `i` is `f"{batch_id}.{i}"`. Empty if the decision log is disabled."""
    texts: TextPool | None
    """The pool of the text fields in `input_matrix`."""
    is_read: BoolArray | None
    """Whether each element of `input_matrix` was read, if the policy is computed."""


class ModelRoute(NamedTuple):
    """The version that serves a request, and the version that scores it in shadow, if any."""

    served_model: ServedModel
    shadow_model: ServedModel | None = None


class RecordRequest(NamedTuple):
    """A request to score one record."""

    route: ModelRoute
    record: Record
    request_id: str = ""
    reasons: bool | None = None
    suggests_change: bool = False
    subject_id: str = ""


class PredictionService:
    """Routes, scores and logs requests. A `Dispatcher` flushes the log before any result is returned.

    As a context manager, it runs the background threads for log shipping, drift, shadows and lookups.
    """

    def __init__(
        self,
        store: Store,
        limits: ServerLimits,
        log_settings: LogSettings,
        customer_reader: CustomerReader | None = None,
    ) -> None:
        self.limits, self.customer_reader = limits, customer_reader
        self.is_ready = False
        self.batch_limiter = ConcurrencyLimiter("batches", limits.slow_calls, max_running=2)
        """A transport holds a permit for an entire batch, because decoding and encoding dominate its cost."""
        self.registry = ModelRegistry(store, limits, self.batch_limiter)
        self._store = store
        self.log = None if log_settings.no_log else DecisionLog(store, log_settings)
        self._drift_monitor = DriftMonitor(store, self.registry)
        self._shadow_scorer = ShadowScorer()
        self._expensive_call_limiter = ConcurrencyLimiter("calls to expensive models", limits.slow_calls)
        self._call_metrics: dict[str, CallMetrics] = {}
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        if self.log:
            self._exit_stack.enter_context(self.log)
            self._exit_stack.enter_context(self._drift_monitor)
        self._exit_stack.enter_context(self._shadow_scorer)
        if self.customer_reader:
            self._exit_stack.enter_context(self.customer_reader)
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def check_readiness(self) -> bool:
        """Return whether the service can answer calls. The server polls this to set `is_ready`."""
        return self.registry.is_ready and (not self.log or self.log.is_writable)

    def get_served_model(self, reference: str) -> ServedModel:
        """Return the version that `reference` names. Raise ForbiddenError if the caller may not use it."""
        if (grant := current_grant.get()) is not UNRESTRICTED_GRANT:
            grant.check_model_access(reference)
        return self.registry.get_model(reference)

    def resolve_route(self, reference: str, routing_key: str = "") -> ModelRoute:
        """Choose the serving and shadow versions for a request.

        Only `NAME` and `NAME@live` are subject to a traffic split or a shadow. Any other reference gets
        exactly the version that it names.
        """
        served_model = self.get_served_model(reference)
        if (split := self.registry.traffic_splits.get(reference)) and split.should_route(routing_key):
            return ModelRoute(split.challenger)
        return ModelRoute(served_model, self.registry.shadow_models.get(reference))

    def get_used_fields(self, route: ModelRoute) -> frozenset[str]:
        """Return the names of the fields that the serving version, the shadow or the log reads."""
        served_model, shadow = route
        fields = served_model.logged_fields if self.log else served_model.input_names
        return fields | shadow.input_names if shadow else fields

    def create_request(
        self,
        reference: str,
        routing_key: str,
        record: Record | Exception,
        request_id: str,
        reasons: bool | None,
        suggests_change: bool,
        subject_id: str = "",
    ) -> RecordRequest | Exception:
        """Route a request for `predict_records`, or return the error of its model, its ID or its `record`."""
        try:
            if len(request_id) > MAX_REQUEST_ID_LENGTH:  # This avoids a function call for each request.
                check_request_id(request_id)
            if subject_id and len(subject_id) > MAX_SUBJECT_ID_LENGTH:
                check_subject_id(subject_id)
            route = self.resolve_route(reference, routing_key or request_id)
        except Exception as error:
            return error
        if isinstance(record, Exception):
            return record
        return tuple.__new__(RecordRequest, (route, record, request_id, reasons, suggests_change, subject_id))

    def predict_records(
        self, requests: Sequence[RecordRequest | Exception]
    ) -> list[LoggedPrediction | Exception]:
        """Score, log and count independent requests, in one block for each route and set of options.

        Returns:
            For each request, its prediction or its error. An item that is already an error is returned as is.
        """
        results: list[Any] = list(requests)
        blocks: defaultdict[tuple[ModelRoute, bool | None, bool], list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            if type(request) is RecordRequest:
                blocks[request.route, request.reasons, request.suggests_change].append(index)
        for indexes in blocks.values():
            for index, result in zip(
                indexes, self._predict_block([results[index] for index in indexes]), strict=True
            ):
                results[index] = result
        return results

    def _predict_block(self, requests: Sequence[RecordRequest]) -> Sequence[LoggedPrediction | Exception]:
        """Handle `requests`, which differ only in their records and IDs."""
        (served_model, shadow), _, _, reasons, suggests_change, _ = requests[0]
        model, records = served_model.model, [request.record for request in requests]
        if served_model.dotted_fields:
            records = list(map(served_model.flatten_record, records))
        try:
            is_expensive = suggests_change or served_model.is_slow_to_score(reasons)
            with self._expensive_call_limiter if is_expensive else nullcontext():
                answers = model.predict_many(records, reasons=reasons)
                changes = [
                    model.suggest_change(record) if suggests_change and type(answer) is Answer else None
                    for record, answer in zip(records, answers, strict=True)
                ]
        except (SlowCallError, OverloadedError) as error:
            return [error.with_traceback(None)] * len(requests)
        except Exception as error:  # Find out which requests it belongs to.
            return (
                [error] if len(requests) == 1 else [self._predict_block([request])[0] for request in requests]
            )
        log, results = self.log, list[LoggedPrediction | Exception]()
        scored_records, predictions = [], []
        for request, record, answer, change in zip(requests, records, answers, changes, strict=True):
            if type(answer) is not Answer:
                results.append(cast(FieldError, answer))
                continue
            decision_id = (
                log.record_decision(
                    served_model, record, answer, request.request_id, change, None, request.subject_id
                )
                if log
                else ""
            )
            results.append(prediction := tuple.__new__(LoggedPrediction, (answer, decision_id, change)))
            scored_records.append(record)
            predictions.append(prediction)
        self._call_after_flush(
            served_model.counters.add_answers, [prediction.answer for prediction in predictions]
        )
        if shadow:
            subject_ids = [
                request.subject_id
                for request, answer in zip(requests, answers, strict=True)
                if type(answer) is Answer
            ]
            compare = partial(
                self._compare_records, shadow, scored_records, predictions, subject_ids, time_ns()
            )
            self._call_after_flush(self._shadow_scorer.submit, shadow, len(predictions), compare)
        return results

    def predict_batch(
        self,
        route: ModelRoute,
        records: Sequence[Record | FieldError],
        request_id: str = "",
        reasons: bool | None = None,
        subject_ids: SubjectIds = "",
    ) -> list[LoggedPrediction | FieldError]:
        """Score and log `records`, and return a prediction or a FieldError for each, in order.

        An item that is already a FieldError is its own outcome.
        """
        check_request_id(request_id)
        served_model = route.served_model
        parsed_records = [record for record in records if not isinstance(record, FieldError)]
        if served_model.dotted_fields:
            parsed_records = list(map(served_model.flatten_record, parsed_records))
        outcomes = served_model.model.predict_many(parsed_records, reasons=reasons)
        scored_records = [
            record
            for record, outcome in zip(parsed_records, outcomes, strict=True)
            if isinstance(outcome, Answer)
        ]
        answers = [outcome for outcome in outcomes if isinstance(outcome, Answer)]
        if not isinstance(subject_ids, str):
            parsed_ids = compress(subject_ids, [not isinstance(record, FieldError) for record in records])
            subject_ids = list(compress(parsed_ids, [isinstance(outcome, Answer) for outcome in outcomes]))
        predictions = iter(self.record_answers(route, scored_records, answers, request_id, (), subject_ids))
        results = (next(predictions) if isinstance(outcome, Answer) else outcome for outcome in outcomes)
        return [record if isinstance(record, FieldError) else next(results) for record in records]

    def score_valid_records(
        self, served_model: ServedModel, records: Sequence[Record], reasons: bool | None
    ) -> list[Answer]:
        """Score validated `records` without logging them. Call `record_answers` before responding."""
        is_limited = len(records) == 1 and served_model.is_slow_to_score(reasons)
        with self._expensive_call_limiter if is_limited else nullcontext():
            return cast(list[Answer], served_model.model.predict_many(records, reasons=reasons))

    def record_answers(
        self,
        route: ModelRoute,
        records: Sequence[Record],
        answers: Sequence[Answer],
        request_id: str,
        offers: Sequence[LoggedOffer] = (),
        subject_ids: SubjectIds = "",
    ) -> list[LoggedPrediction]:
        """Log and count `answers`, and queue `records` for shadow scoring. A lookup passes its `offers`."""
        served_model = route.served_model
        if not self.log:
            decision_ids = [""] * len(answers)
        elif len(offers) == 1:
            decision_ids = [
                self.log.record_decision(
                    served_model,
                    records[0],
                    answers[0],
                    request_id,
                    offer=offers[0],
                    subject_id=list_row_subject_ids(subject_ids, 1)[0],
                )
            ]
        else:
            decision_ids = self.log.record_batch(
                served_model, records, answers, request_id, offers, subject_ids
            )
        self._call_after_flush(served_model.counters.add_answers, answers)
        predictions = list(map(LoggedPrediction, answers, decision_ids))
        if route.shadow_model:
            self._call_after_flush(
                self._shadow_scorer.submit,
                route.shadow_model,
                len(records),
                partial(
                    self._compare_records, route.shadow_model, records, predictions, subject_ids, time_ns()
                ),
            )
        return predictions

    def predict_columns(
        self,
        route: ModelRoute,
        fields: ColumnsByField,
        row_count: int,
        request_id: str = "",
        are_reasons_requested: bool = False,
        subject_ids: SubjectIds = "",
    ) -> ScoredBatch:
        """Score and log a columnar batch. Any invalid value fails the entire batch with FieldError."""
        check_request_id(request_id)
        served_model = route.served_model
        model, is_read = served_model.model, None
        if served_model.is_computed or model.deriver:
            fields = mark_null_values(model, fields, row_count)
        block = encode_fields(model, fields, row_count, texts := model.create_text_pool())
        result = (model.scorer if texts is None else model.scorer.bind_texts(texts)).score(block)
        if result.step_hits is not None:
            require_read_fields(model, fields, result.step_hits)
            is_read = build_read_mask(model, result.step_hits)
        batch_id = (
            self.log.record_columns(
                served_model, fields, row_count, result, request_id, are_reasons_requested, subject_ids
            )
            if self.log
            else ""
        )
        self._call_after_flush(served_model.counters.add_columns, result, block, is_read)
        if route.shadow_model:
            compare = partial(
                self._compare_columns, route, fields, row_count, result, batch_id, subject_ids, time_ns()
            )
            self._call_after_flush(self._shadow_scorer.submit, route.shadow_model, row_count, compare)
        return ScoredBatch(result, block, batch_id, texts, is_read)

    def list_versions(self) -> Sequence[Version]:
        """Return the stored versions of the models that the caller may use."""
        with self.registry.limit_store_call():
            return [
                version
                for version in self._store.versions()
                if current_grant.get().allows_model(version.name)
            ]

    def get_call_metrics(self, method: str) -> CallMetrics:
        """Return the call metrics of `method`, creating them on first use."""
        return self._call_metrics.get(method) or self._call_metrics.setdefault(method, CallMetrics(method))

    def collect_metrics(self) -> Iterator[MetricSample]:
        """Yield every metric sample of this process."""
        for call_metrics in list(self._call_metrics.values()):
            yield from call_metrics.collect_metrics()
        yield from self.registry.collect_metrics()
        yield from self._shadow_scorer.collect_metrics()
        yield from self.log.collect_metrics() if self.log else ()
        yield from self._drift_monitor.collect_metrics()
        yield from collect_process_metrics()

    def _call_after_flush(self, function: Callable[..., object], *arguments: object) -> None:
        """Call `function` once the decisions of this thread are logged, and never if their flush fails."""
        if self.log:
            self.log.call_after_flush(partial(function, *arguments))
        else:
            function(*arguments)

    def _compare_records(
        self,
        shadow: ServedModel,
        records: Sequence[Record],
        predictions: Sequence[LoggedPrediction],
        subject_ids: SubjectIds,
        timestamp_ns: int,
    ) -> tuple[int, int]:
        """Score `records` with `shadow`, and log each disagreement with `predictions`.

        Return the counts of agreements and disagreements. A record that `shadow` rejects is in neither.
        """
        agreed_count = disagreed_count = 0
        for shadow_answer, (answer, decision_id, _), subject_id in zip(
            shadow.model.predict_many(records, reasons=False),
            predictions,
            list_row_subject_ids(subject_ids, len(records)),
            strict=True,
        ):
            if not isinstance(shadow_answer, Answer):
                continue
            if is_same_outcome(answer, shadow_answer):
                agreed_count += 1
                continue
            disagreed_count += 1
            if self.log:
                self.log.record_disagreement(
                    decision_id, shadow, shadow_answer, subject_id, timestamp_ns // 1000
                )
        if self.log:
            self.log.flush()
        return agreed_count, disagreed_count

    def _compare_columns(
        self,
        route: ModelRoute,
        fields: ColumnsByField,
        row_count: int,
        result: ScoringResult,
        batch_id: str,
        subject_ids: SubjectIds,
        timestamp_ns: int,
    ) -> tuple[int, int]:
        """Convert a columnar batch to records, and compare them with the route's shadow version."""
        assert route.shadow_model
        predictions = [
            LoggedPrediction(route.served_model.model.scorer.build_answer(result, row), f"{batch_id}.{row}")
            for row in range(row_count)
        ]
        return self._compare_records(
            route.shadow_model,
            [extract_record(fields, row) for row in range(row_count)],
            predictions,
            subject_ids,
            timestamp_ns,
        )
