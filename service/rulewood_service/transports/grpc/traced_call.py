"""A gRPC call with a server span."""

from functools import partial
from typing import TYPE_CHECKING

from grpc import StatusCode

from rulewood_service.observability.tracing import MAX_INSPECTED_RESPONSE_BYTES
from rulewood_service.transports.grpc.completion_queue import Callback, Event, ServerCall, was_cancelled
from rulewood_service.transports.inference.inference_pb2 import ModelInferResponse
from rulewood_service.v1.prediction_pb2 import PredictBatchResponse, PredictResponse

if TYPE_CHECKING:
    from rulewood_service.observability.spans import ServerTracer

# OpenTelemetry's conventions attribute every other status to the client.
_SERVER_ERROR_CODES = frozenset(
    StatusCode[name]
    for name in ("UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")
)


class TracedServerCall(ServerCall):
    """A `ServerCall` whose span lasts from its acceptance until it closes."""

    __slots__ = ("_code", "_method_name", "_span")

    def __init__(self, accept_event: Event, path: str, tracer: "ServerTracer") -> None:
        super().__init__(accept_event)
        _, service_name, self._method_name = path.split("/")
        attributes = {"rpc.system": "grpc", "rpc.service": service_name, "rpc.method": self._method_name}
        self._span = tracer.start_span(path[1:], self.get_metadata, attributes)
        self._code = StatusCode.CANCELLED

    def watch_close(self, callback: Callback) -> None:
        super().watch_close(partial(self._end_span, callback))

    def finish(
        self,
        callback: Callback,
        message: bytes | None = None,
        code: StatusCode | None = None,
        details: str = "",
    ) -> None:
        self._code = code or StatusCode.OK
        if message and len(message) <= MAX_INSPECTED_RESPONSE_BYTES and self._span.is_recording:
            self._record_model(message)
        super().finish(
            callback if self._is_watched else partial(self._end_span, callback), message, code, details
        )

    def _record_model(self, message: bytes) -> None:
        """Copy the model, version and decision ID of the response `message` to the span."""
        if self._method_name == "Predict":
            answer = PredictResponse.FromString(message)
            self._span.set_model(answer.model, answer.version, answer.decision_id)
        elif self._method_name == "PredictBatch":
            for outcome in PredictBatchResponse.FromString(message).outcomes:
                if outcome.HasField("answer"):
                    self._span.set_model(
                        outcome.answer.model, outcome.answer.version, outcome.answer.decision_id
                    )
                    break
        elif self._method_name == "ModelInfer":
            response = ModelInferResponse.FromString(message)
            batch_id = response.parameters["decision_id"].string_param
            self._span.set_model(response.model_name, int(response.model_version), batch_id)

    def _end_span(self, callback: Callback, event: Event) -> None:
        """Pass the `event` that closes the call to `callback`, and end the span."""
        callback(event)
        code = StatusCode.CANCELLED if self._code is StatusCode.OK and was_cancelled(event) else self._code
        self._span.end(
            {"rpc.grpc.status_code": code.value[0]}, code.name if code in _SERVER_ERROR_CODES else None
        )
