"""Serializes answers. See proto/rulewood/v1/wire.proto."""

from struct import Struct

from grpc import StatusCode

from rulewood.core.result import Answer, FiredRule, OutputValue, Reason
from rulewood_service.runtime.prediction_service import LoggedPrediction
from rulewood_service.runtime.served_model import ServedModel
from rulewood_service.v1 import prediction_pb2
from rulewood_service.v1.prediction_pb2 import Error, Outcome, PredictResponse

_DECISION_ID_TAG = 0x42  # A decision ID is short ASCII, so its varint length takes one byte.
_REQUEST_ID_TAG, _OUTPUTS_TAG = 0x6A, 0x72
_FIRST_FIELD_TAG, _SECOND_FIELD_TAG = 0x0A, 0x12  # A map entry's key and value, and a container's items.
_STRING_TAG, _STRUCT_TAG, _LIST_TAG = 0x1A, 0x2A, 0x32  # The kinds of `Value` that have a length.
_NUMBER_PREFIX, _NULL_VALUE, _BOOLEAN_VALUES = b"\x11", b"\x08\x00", (b"\x20\x00", b"\x20\x01")
_pack_number = Struct("<d").pack


def serialize_answer(served_model: ServedModel, prediction: LoggedPrediction, request_id: str = "") -> bytes:
    """Serialize `prediction` as a `PredictResponse`.

    Concatenating serialized messages merges them, so recurring fragments are serialized once and cached.
    """
    cache, (answer, decision_id, change) = served_model.response_part_cache, prediction
    if served_model.is_determined_by_rule:
        rule_id = answer.rules[0].id
        message = cache.get(rule_id) or cache.setdefault(
            rule_id, _serialize_prediction(served_model, answer) + _serialize_rule(answer.rules[0])
        )
    elif served_model.is_flow:
        message = cache.get(None) or cache.setdefault(None, _serialize_prediction(served_model, answer))
    else:
        message = _serialize_prediction(served_model, answer)
        for rule in answer.rules:
            message += cache.get(rule.id) or cache.setdefault(rule.id, _serialize_rule(rule))
    if decision := answer.policy_decision:
        message += cache.get(decision.decided_by) or cache.setdefault(
            decision.decided_by, _serialize_decision(answer)
        )
    if answer.computed_outputs:
        for name, value in answer.computed_outputs:
            if type(value) is float:
                prefix = cache.get((name,)) or cache.setdefault(
                    (name,), _serialize_map_entry(_OUTPUTS_TAG, name, 0.0)[:-8]
                )
                message += prefix + _pack_number(value)
            else:
                message += _serialize_map_entry(_OUTPUTS_TAG, name, value)
    for reason in answer.reasons:
        prefix = cache.get(reason[:3]) or cache.setdefault(reason[:3], _serialize_reason_prefix(reason))
        message += prefix + _pack_number(reason.contribution)
    if decision_id:
        message += b"%c%c%b" % (_DECISION_ID_TAG, len(decision_id), decision_id.encode())
    if request_id:
        message += _serialize_field(_REQUEST_ID_TAG, request_id.encode())
    if answer.unseen or answer.out_of_range or change:
        response = PredictResponse(warnings=answer.warnings)
        if change:
            response.suggested_change.update(change.values)
        message += response.SerializeToString()
    return message


def _serialize_prediction(served_model: ServedModel, answer: Answer) -> bytes:
    """Serialize the model, version, prediction, probabilities, value and score as a response fragment."""
    return PredictResponse(
        model=served_model.name,
        version=served_model.version,
        prediction=answer.prediction or "",
        probabilities=answer.probabilities,
        value=answer.value,
        score=answer.score,
    ).SerializeToString()


def _serialize_rule(rule: FiredRule) -> bytes:
    """Serialize one fired rule as a response fragment."""
    return PredictResponse(rules=[prediction_pb2.FiredRule(id=rule.id, text=rule.text)]).SerializeToString()


def _serialize_decision(answer: Answer) -> bytes:
    """Serialize the policy decision of `answer`, and its outputs if they are constants, as a fragment."""
    message = PredictResponse(decision=answer.decision or "", decided_by=answer.decided_by or "")
    outputs = answer.outputs if answer.computed_outputs is None else {}
    return message.SerializeToString() + b"".join(
        _serialize_map_entry(_OUTPUTS_TAG, name, value) for name, value in outputs.items()
    )


def _serialize_map_entry(tag: int, name: str, value: OutputValue) -> bytes:
    """Serialize one entry of the `map<string, Value>` field whose tag is `tag`."""
    key = _serialize_field(_FIRST_FIELD_TAG, name.encode())
    return _serialize_field(tag, key + _serialize_field(_SECOND_FIELD_TAG, _serialize_value(value)))


def _serialize_value(value: OutputValue) -> bytes:
    """Serialize `value` as a protobuf Value, without the cost of creating messages."""
    if isinstance(value, str):
        return _serialize_field(_STRING_TAG, value.encode())
    if value is None:
        return _NULL_VALUE
    if isinstance(value, bool):
        return _BOOLEAN_VALUES[value]
    if isinstance(value, dict):
        entries = [_serialize_map_entry(_FIRST_FIELD_TAG, name, member) for name, member in value.items()]
        return _serialize_field(_STRUCT_TAG, b"".join(entries))
    if isinstance(value, list):
        items = [_serialize_field(_FIRST_FIELD_TAG, _serialize_value(item)) for item in value]
        return _serialize_field(_LIST_TAG, b"".join(items))
    return _NUMBER_PREFIX + _pack_number(value)


def _serialize_field(tag: int, payload: bytes) -> bytes:
    """Serialize a length-delimited field: its one-byte `tag`, a varint length and `payload`."""
    if (length := len(payload)) < 0x4000:
        return (
            b"%c%c%b" % (tag, length, payload)
            if length < 0x80
            else b"%c%c%c%b" % (tag, length & 0x7F | 0x80, length >> 7, payload)
        )
    length_prefix = b""
    while length > 0x7F:
        length, length_prefix = length >> 7, b"%b%c" % (length_prefix, length & 0x7F | 0x80)
    return b"%c%b%c%b" % (tag, length_prefix, length, payload)


def _serialize_reason_prefix(reason: Reason) -> bytes:
    """Serialize a reason as a response fragment, without the final 8 bytes that hold its `contribution`."""
    message = prediction_pb2.Reason(
        code=reason.code, text=reason.text, feature=reason.feature, contribution=1
    )
    return PredictResponse(reasons=[message]).SerializeToString()[:-8]


def serialize_answer_outcome(response: bytes) -> bytes:
    """Wrap a serialized `PredictResponse` in a serialized `Outcome`."""
    return _serialize_field(_FIRST_FIELD_TAG, response)


def serialize_stream_answer(response: bytes, request_id: str) -> bytes:
    """Wrap a serialized `PredictResponse` in a serialized `PredictStreamResponse`."""
    outcome = _serialize_field(_FIRST_FIELD_TAG, serialize_answer_outcome(response))
    return outcome + _serialize_field(_SECOND_FIELD_TAG, request_id.encode()) if request_id else outcome


def serialize_error_outcome(code: StatusCode, message: str) -> bytes:
    """Serialize an `Outcome` that holds an error."""
    return Outcome(error=Error(code=code.value[0], message=message)).SerializeToString()


def serialize_error(code: StatusCode, message: str) -> bytes:
    """Serialize an `Error` message."""
    return Error(code=code.value[0], message=message).SerializeToString()
