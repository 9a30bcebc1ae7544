"""The plain JSON route: `POST /v1/models/{model}/predict`."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.routing import Route

from rulewood.errors import FieldError
from rulewood_service.errors import InvalidRequestError
from rulewood_service.runtime.dispatcher import handle_separately
from rulewood_service.runtime.limits import MAX_SMALL_REQUEST_BYTES, check_size
from rulewood_service.runtime.prediction_service import LoggedPrediction, PredictionService, RecordRequest
from rulewood_service.runtime.served_model import ServedModel
from rulewood_service.runtime.subject_ids import resolve_subject_ids
from rulewood_service.transports.http.endpoints import (
    HttpEndpointFactory,
    HttpRequest,
    create_json_response,
    translate_json_errors,
)
from rulewood_service.transports.records import normalize_record, require_batch_records
from rulewood_service.transports.status import get_error_status


class PredictRequestBody(msgspec.Struct, forbid_unknown_fields=True):
    """The JSON request body. Exactly one of `record` and `records` must be set."""

    record: dict[str, Any] | None = None
    records: list[dict[str, Any]] | None = None
    request_id: str = ""
    routing_key: str = ""
    reasons: bool | None = None
    suggest_change: bool = False
    subject_id: str = ""
    subject_ids: list[str] = []


_decode_request = msgspec.json.Decoder(PredictRequestBody).decode


def create_predict_route(service: PredictionService, endpoint_factory: HttpEndpointFactory) -> Route:
    """Return the route that scores one JSON record or a batch."""

    def parse_call(call: HttpRequest) -> RecordRequest | Response | Exception:
        """Convert a call with one record to a request for the block, and answer a batch or a large call."""
        body = endpoint_factory.get_body(call)
        is_large, reference = len(body) > MAX_SMALL_REQUEST_BYTES, call.request.path_params["model"]
        with service.batch_limiter if is_large else nullcontext():
            with translate_json_errors():
                payload = _decode_request(body)
            if (payload.record is None) == (payload.records is None):
                raise InvalidRequestError("Send either 'record', an object, or 'records', a list of objects.")
            if payload.record is not None:
                if payload.subject_ids:
                    raise InvalidRequestError("'subject_ids' is supported with 'records'. Send 'subject_id'.")
                record = normalize_record(payload.record, service.limits.record_fields)
                return service.create_request(
                    reference,
                    payload.routing_key,
                    record,
                    payload.request_id,
                    payload.reasons,
                    payload.suggest_change,
                    payload.subject_id,
                )
            with nullcontext() if is_large else service.batch_limiter:
                return create_json_response(_score_batch(service, reference, payload))

    parse_calls = handle_separately(parse_call)

    def predict(calls: Sequence[HttpRequest]) -> list[Response | Exception]:
        """Handle a block of calls."""
        items = parse_calls(calls)
        requests = [item for item in items if isinstance(item, RecordRequest)]
        responses = map(_build_response, requests, service.predict_records(requests))
        return [next(responses) if isinstance(item, RecordRequest) else item for item in items]

    return Route(
        "/v1/models/{model}/predict",
        endpoint_factory.create_block_endpoint("HttpPredict", predict),
        methods=["POST"],
    )


def _build_response(request: RecordRequest, prediction: LoggedPrediction | Exception) -> Response | Exception:
    """Build the response to a call with one record, or return its error."""
    if isinstance(prediction, Exception):
        return prediction
    fields = _build_answer_fields(request.route.served_model, prediction)
    if prediction.change:
        fields["suggested_change"] = prediction.change.values
    fields["request_id"] = request.request_id
    return create_json_response(fields)


def _score_batch(
    service: PredictionService, reference: str, payload: PredictRequestBody
) -> dict[str, object]:
    """Score the records in `payload`, and return the response content."""
    raw_records = payload.records or []
    check_size("The batch", len(raw_records), "records", service.limits.batch_records)
    route = service.resolve_route(reference, payload.routing_key or payload.request_id)
    if payload.suggest_change:
        raise InvalidRequestError("'suggest_change' is supported with 'record', but not with 'records'.")
    subject_ids = resolve_subject_ids(payload.subject_id, payload.subject_ids, len(raw_records))
    records = require_batch_records(
        [normalize_record(record, service.limits.record_fields) for record in raw_records]
    )
    outcomes = [
        {"error": get_error_status(outcome)[1]}
        if isinstance(outcome, FieldError)
        else _build_answer_fields(route.served_model, outcome)
        for outcome in service.predict_batch(route, records, payload.request_id, payload.reasons, subject_ids)
    ]
    return {"outcomes": outcomes, "request_id": payload.request_id}


def _build_answer_fields(served_model: ServedModel, prediction: LoggedPrediction) -> dict[str, object]:
    """Return the fields of `PredictResponse`, omitting those that do not apply to the model."""
    answer = prediction.answer
    fields = {
        "model": served_model.name,
        "version": served_model.version,
        "prediction": answer.prediction,
        "probabilities": answer.probabilities or None,
        "value": answer.value,
        "score": answer.score,
        "decision": answer.decision,
        "decided_by": answer.decided_by,
        "outputs": answer.outputs if served_model.model.policy else None,
        "rules": [{"id": rule.id, "text": rule.text} for rule in answer.rules],
        "reasons": [
            {
                "code": reason.code,
                "text": reason.text,
                "feature": reason.feature,
                "contribution": reason.contribution,
            }
            for reason in answer.reasons
        ],
        "warnings": answer.warnings,
        "decision_id": prediction.decision_id or None,
    }
    return {name: value for name, value in fields.items() if value is not None}
