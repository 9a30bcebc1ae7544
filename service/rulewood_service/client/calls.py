"""Request builders and response parsers shared by the synchronous and asynchronous clients."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from decimal import Decimal
from itertools import repeat
from numbers import Real
from typing import Generic, NamedTuple, TypedDict, TypeVar

import grpc
from google.protobuf.struct_pb2 import NULL_VALUE, Struct, Value

from rulewood.core.values import is_null
from rulewood_service.client.responses import (
    ModelSchema,
    ModelVersion,
    Offer,
    OffersOrError,
    Prediction,
    PredictionOrError,
    Rule,
    parse_offers,
    parse_outcome,
)
from rulewood_service.errors import InvalidRequestError, ServiceError
from rulewood_service.v1 import models_pb2, prediction_pb2

Record = Mapping[str, object]
ResponseT = TypeVar("ResponseT")

_PREDICTION_SERVICE, _MODEL_SERVICE = "/rulewood.v1.PredictionService", "/rulewood.v1.ModelService"
PREDICT_STREAM_METHOD = f"{_PREDICTION_SERVICE}/PredictStream"
_EXACT_INTEGER_LIMIT = 2**53
_MAX_RECORD_DEPTH = 32


class RpcCall(NamedTuple, Generic[ResponseT]):
    """A unary call: its full method name, serialized request and response parser."""

    method: str
    request: bytes
    parse_response: Callable[[bytes], ResponseT]


class _CommonOptions(TypedDict, total=False):
    """The keyword options of both `predict` and `predict_batch`."""

    request_id: str
    """The caller's ID for the request, which is echoed in the response and stored in the decision log."""
    routing_key: str
    """Pins a customer to the champion or the challenger. Defaults to `request_id`."""
    reasons: bool
    """Whether to compute reason codes. By default an adverse prediction has them if they are cheap."""
    subject_id: str
    """The person whom the request describes, by which the decision log is searched and erased."""


class BatchOptions(_CommonOptions, total=False):
    """The keyword options of `predict_batch`."""

    subject_ids: Sequence[str]
    """One subject ID for each record, instead of `subject_id`."""


class RecordOptions(_CommonOptions, total=False):
    """The keyword options of `predict`."""

    suggest_change: bool
    """Whether to search for the smallest input change that reaches approval."""


class LookupOptions(TypedDict, total=False):
    """The keyword options of `lookup` and `lookup_many`. See `BatchOptions` for their meaning."""

    request_id: str
    reasons: bool


def build_predict_call(model: str, record: Record, options: RecordOptions) -> RpcCall[Prediction]:
    """Build a `Predict` call for one record."""
    request = prediction_pb2.PredictRequest(model=model, **options)
    _fill_struct(request.record, record)
    return RpcCall(
        f"{_PREDICTION_SERVICE}/Predict",
        request.SerializeToString(),
        lambda data: Prediction.from_proto(prediction_pb2.PredictResponse.FromString(data)),
    )


def build_predict_batch_call(
    model: str, records: Iterable[Record], options: BatchOptions
) -> RpcCall[list[PredictionOrError]]:
    """Build a `PredictBatch` call."""
    _reject_string(options.get("subject_ids"))
    request = prediction_pb2.PredictBatchRequest(model=model, **options)
    for record in records:
        _fill_struct(request.records.add(), record)
    return RpcCall(
        f"{_PREDICTION_SERVICE}/PredictBatch",
        request.SerializeToString(),
        lambda data: list(map(parse_outcome, prediction_pb2.PredictBatchResponse.FromString(data).outcomes)),
    )


def build_lookup_many_call(
    models: str | Iterable[str], keys: Iterable[str], fields: Record | None, options: LookupOptions
) -> RpcCall[list[OffersOrError]]:
    """Build a `Lookup` call for several keys. Raise InvalidRequestError unless they are all strings."""
    key_list = list(keys)
    if isinstance(keys, str) or not all(isinstance(key, str) for key in key_list):
        raise InvalidRequestError("A key is a string, such as '42'. Pass several keys as a list of strings.")
    request = prediction_pb2.LookupRequest(
        models=[models] if isinstance(models, str) else models, keys=key_list, **options
    )
    _fill_struct(request.fields, {} if fields is None else fields)
    return RpcCall(
        f"{_PREDICTION_SERVICE}/Lookup",
        request.SerializeToString(),
        lambda data: list(map(parse_offers, prediction_pb2.LookupResponse.FromString(data).customers)),
    )


def build_lookup_call(
    models: str | Iterable[str], key: str, fields: Record | None, options: LookupOptions
) -> RpcCall[list[Offer]]:
    """Build a `Lookup` call for one key, whose parser raises that key's error instead of returning it."""
    call = build_lookup_many_call(models, [key], fields, options)

    def parse_response(data: bytes) -> list[Offer]:
        if isinstance(offers := call.parse_response(data)[0], ServiceError):
            raise offers
        return offers

    return RpcCall(call.method, call.request, parse_response)


def iter_stream_subject_ids(subject_id: str, subject_ids: Iterable[str] | None) -> Iterator[str]:
    """Yield each stream record's subject ID. Raise InvalidRequestError if `subject_ids` is exhausted."""
    if subject_ids is None:
        yield from repeat(subject_id)
    elif subject_id:
        raise InvalidRequestError("Set `subject_id` or `subject_ids`, not both.")
    else:
        _reject_string(subject_ids)
        yield from subject_ids
    raise InvalidRequestError("`subject_ids` must have one ID for each record, but has fewer.")


def _reject_string(subject_ids: Iterable[str] | None) -> None:
    """Raise InvalidRequestError if `subject_ids` is a string, whose characters would be used as IDs."""
    if isinstance(subject_ids, str):
        raise InvalidRequestError("`subject_ids` must be a list of strings. Set `subject_id` for one ID.")


def serialize_stream_request(model: str, record: Record, subject_id: str = "") -> bytes:
    """Serialize `record` as a `PredictStreamRequest`."""
    request = prediction_pb2.PredictStreamRequest(model=model, subject_id=subject_id)
    _fill_struct(request.record, record)
    return request.SerializeToString()


def parse_stream_outcome(data: bytes) -> PredictionOrError:
    """Parse a serialized `PredictStreamResponse` into a prediction or an error."""
    return parse_outcome(prediction_pb2.PredictStreamResponse.FromString(data).outcome)


def build_list_models_call() -> RpcCall[list[ModelVersion]]:
    """Build a `ListModels` call."""
    return RpcCall(
        f"{_MODEL_SERVICE}/ListModels",
        models_pb2.ListModelsRequest().SerializeToString(),
        lambda data: list(
            map(ModelVersion.from_proto, models_pb2.ListModelsResponse.FromString(data).versions)
        ),
    )


def build_get_schema_call(model: str) -> RpcCall[ModelSchema]:
    """Build a `GetSchema` call."""
    return RpcCall(
        f"{_MODEL_SERVICE}/GetSchema",
        models_pb2.GetSchemaRequest(model=model).SerializeToString(),
        lambda data: ModelSchema.from_proto(models_pb2.GetSchemaResponse.FromString(data)),
    )


def build_list_rules_call(model: str) -> RpcCall[list[Rule]]:
    """Build a `ListRules` call."""
    return RpcCall(
        f"{_MODEL_SERVICE}/ListRules",
        models_pb2.ListRulesRequest(model=model).SerializeToString(),
        lambda data: list(map(Rule.from_proto, models_pb2.ListRulesResponse.FromString(data).rules)),
    )


@contextmanager
def translate_rpc_errors() -> Iterator[None]:
    """Re-raise a `grpc.RpcError` as the `ServiceError` subclass for its status code."""
    try:
        yield
    except grpc.RpcError as error:
        raise ServiceError.from_status(error.code(), error.details() or error.code().name) from None


def _fill_struct(message: Struct, record: Record, depth: int = 1) -> None:
    """Copy the fields of `record`, which is nested `depth` deep, into the protobuf Struct `message`."""
    if not hasattr(record, "items"):
        raise InvalidRequestError(
            f"A record must be a mapping from field names to values, got {type(record).__name__}."
        )
    fields = message.fields
    for name, value in record.items():
        _set_value(fields[str(name)], value, depth)


def _set_value(message: Value, value: object, depth: int) -> None:
    """Store `value`, a field of a record that is nested `depth` deep, in the protobuf Value `message`."""
    if isinstance(value, float):
        message.number_value = value
    elif isinstance(value, str):
        message.string_value = value
    elif is_null(value):
        message.null_value = NULL_VALUE
    elif isinstance(value, bool):
        message.bool_value = value
    elif isinstance(value, int) and abs(value) >= _EXACT_INTEGER_LIMIT:
        message.string_value = str(value)  # A double would round a long integer, such as an account number.
    elif isinstance(value, Decimal):
        message.string_value = "" if value.is_nan() else f"{value:f}"
    elif isinstance(value, date):
        message.string_value = value.isoformat()
    elif type(value).__name__ == "datetime64":  # The client does not import NumPy.
        _set_value(message, value.astype("datetime64[D]").item(), depth)  # type: ignore[attr-defined]
    elif getattr(value, "shape", None) == () and type(python_value := value.item()) is not type(value):  # type: ignore[attr-defined]
        _set_value(message, python_value, depth)  # A NumPy scalar.
    elif isinstance(value, int | Real):
        message.number_value = float(value)
    else:
        message.struct_value.SetInParent()  # The server rejects this only in a field that the model uses.
        # The server refuses the record at the first object past the limit, so its members are not needed.
        if isinstance(value, Mapping) and depth < _MAX_RECORD_DEPTH:
            _fill_struct(message.struct_value, value, depth + 1)
