"""The methods of `rulewood.v1`, from request bytes to response bytes."""

from collections.abc import Sequence

from grpc import StatusCode

from rulewood.errors import ModelError
from rulewood.rules.ruleset import HitPolicy
from rulewood_service.errors import ServiceError
from rulewood_service.runtime.dispatcher import handle_separately
from rulewood_service.runtime.limits import check_size, require_slow_call_thread
from rulewood_service.runtime.lookup import LookupService
from rulewood_service.runtime.prediction_service import (
    LoggedPrediction,
    PredictionService,
    Record,
    RecordRequest,
)
from rulewood_service.runtime.subject_ids import resolve_subject_ids
from rulewood_service.transports.grpc.model_messages import (
    build_field_message,
    iter_flow_rule_messages,
    iter_output_messages,
    iter_rule_messages,
)
from rulewood_service.transports.records import parse_records, require_batch_records
from rulewood_service.transports.status import get_error_status
from rulewood_service.transports.wire import (
    serialize_answer,
    serialize_answer_outcome,
    serialize_error,
    serialize_error_outcome,
    serialize_stream_answer,
)
from rulewood_service.v1 import models_pb2
from rulewood_service.v1.wire_pb2 import (
    WireBatchRequest,
    WireLookupRequest,
    WireLookupResponse,
    WireOutcomes,
    WireRequest,
)

_parse_requests = handle_separately(WireRequest.FromString)


class PredictionMethods:
    """The handlers of `rulewood.v1.PredictionService`."""

    def __init__(self, service: PredictionService) -> None:
        self._service = service
        self._max_fields = service.limits.record_fields
        self._lookup_service = LookupService(service)

    def predict(self, messages: Sequence[bytes], is_stream: bool = False) -> list[bytes | Exception]:
        """Handle a block of `Predict` calls, or of `PredictStream` requests."""
        envelopes = _parse_requests(messages)
        records = parse_records(
            [getattr(envelope, "record", b"") for envelope in envelopes], self._max_fields
        )
        requests = list(map(self._build_request, envelopes, records))
        responses: list[bytes | Exception] = []
        for request, prediction in zip(requests, self._service.predict_records(requests), strict=True):
            if isinstance(prediction, Exception):
                responses.append(prediction)
                continue
            assert type(request) is RecordRequest
            response = serialize_answer(request.route.served_model, prediction, request.request_id)
            responses.append(serialize_stream_answer(response, request.request_id) if is_stream else response)
        return responses

    def _build_request(
        self, envelope: WireRequest | Exception, record: Record | Exception
    ) -> RecordRequest | Exception:
        """Route one parsed request, or return its error."""
        if isinstance(envelope, Exception):
            return envelope
        request_id = envelope.request_id
        return self._service.create_request(
            envelope.model,
            envelope.routing_key,
            record,
            request_id,
            _get_reasons_option(envelope),
            envelope.suggest_change,
            envelope.subject_id,
        )

    def predict_batch(self, data: bytes) -> bytes:
        """Handle `PredictBatch`. An invalid record gets an error outcome."""
        service = self._service
        with service.batch_limiter:
            request = WireBatchRequest.FromString(data)
            check_size("The batch", len(request.records), "records", service.limits.batch_records)
            subject_ids = resolve_subject_ids(
                request.subject_id, request.subject_ids[:], len(request.records)
            )
            route = service.resolve_route(request.model, request.routing_key or request.request_id)
            records = require_batch_records(parse_records(request.records[:], self._max_fields))
            outcomes = [
                serialize_answer_outcome(serialize_answer(route.served_model, outcome))
                if isinstance(outcome, LoggedPrediction)
                else serialize_error_outcome(*get_error_status(outcome))
                for outcome in service.predict_batch(
                    route, records, request.request_id, _get_reasons_option(request), subject_ids
                )
            ]
            return WireOutcomes(outcomes=outcomes, request_id=request.request_id).SerializeToString()

    def lookup(self, data: bytes) -> bytes:
        """Handle `Lookup`, with one `Customer` per requested key, in order."""
        with self._lookup_service.limiter:
            request = WireLookupRequest.FromString(data)
            keys, (fields,) = request.keys[:], parse_records([request.fields], self._max_fields)
            if isinstance(fields, Exception):
                raise fields
            offers_by_key = self._lookup_service.rank_offers(
                request.models[:], keys, fields, request.request_id, _get_reasons_option(request)
            )
            response = WireLookupResponse(request_id=request.request_id)
            for key in keys:
                customer = response.customers.add(key=key)
                if isinstance(outcome := offers_by_key[key], ServiceError):
                    customer.error = serialize_error(*get_error_status(outcome))
                    continue
                for served_model, prediction, propensity in outcome:
                    customer.offers.add(
                        propensity=propensity, answer=serialize_answer(served_model, prediction)
                    )
            return response.SerializeToString()


class ModelMethods:
    """The handlers of `rulewood.v1.ModelService`."""

    def __init__(self, service: PredictionService) -> None:
        self._service = service

    def list_models(self, _: bytes) -> bytes:
        """Handle `ListModels`."""
        versions = [
            models_pb2.ModelVersion(
                name=version.name,
                version=version.number,
                algorithm=version.algorithm,
                size=version.size,
                digest=version.digest,
                created_at=version.created_at.isoformat(),
                aliases=version.aliases,
            )
            for version in self._service.list_versions()
        ]
        return models_pb2.ListModelsResponse(versions=versions).SerializeToString()

    def get_schema(self, data: bytes) -> bytes:
        """Handle `GetSchema`."""
        require_slow_call_thread()
        served_model = self._service.get_served_model(models_pb2.GetSchemaRequest.FromString(data).model)
        model = served_model.model
        return models_pb2.GetSchemaResponse(
            model=served_model.name,
            version=served_model.version,
            inputs=[
                build_field_message(feature, feature.name in served_model.optional_fields)
                for feature in model.inputs
            ],
            target=None if model.is_flow else build_field_message(model.schema.target),
            positive=model.schema.positive,
            outputs=iter_output_messages(model),
        ).SerializeToString()

    def list_rules(self, data: bytes) -> bytes:
        """Handle `ListRules`. Raise ModelError if a trained model has no rules."""
        served_model = self._service.get_served_model(models_pb2.ListRulesRequest.FromString(data).model)
        model = served_model.model
        if model.is_flow and model.compiled_flow:
            hit_policy, rules = HitPolicy.FIRST, iter_flow_rule_messages(model.compiled_flow)
        elif (rule_set := model.rule_set) is not None:
            hit_policy, rules = rule_set.hit_policy, iter_rule_messages(rule_set, model.schema)
        else:
            algorithm = model.provenance.algorithm
            raise ModelError(
                f"{served_model.name}@{served_model.version} is a {algorithm} model, which has no rules."
            )
        with self._service.batch_limiter:
            return models_pb2.ListRulesResponse(
                model=served_model.name,
                version=served_model.version,
                hit_policy=hit_policy.value,
                rules=rules,
            ).SerializeToString()


def serialize_stream_error(data: bytes, code: StatusCode, message: str) -> bytes:
    """Serialize the `PredictStreamResponse` for the failed request `data`. It does not end the stream."""
    request_id = getattr(_parse_requests([data])[0], "request_id", "")
    return WireOutcomes(
        outcomes=[serialize_error_outcome(code, message)], request_id=request_id
    ).SerializeToString()


def _get_reasons_option(request: WireRequest | WireBatchRequest | WireLookupRequest) -> bool | None:
    """Return `request.reasons`, or None if it is unset."""
    return request.reasons if request.HasField("reasons") else None
