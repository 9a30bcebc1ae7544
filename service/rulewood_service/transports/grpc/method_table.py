"""The gRPC methods: Rulewood's services, the Open Inference Protocol, health and reflection."""

from collections.abc import Callable
from functools import partial

from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from rulewood_service.runtime.dispatcher import handle_separately, isolate_large_requests
from rulewood_service.runtime.prediction_service import PredictionService
from rulewood_service.security.access import Permission
from rulewood_service.transports.grpc.calls import Method
from rulewood_service.transports.grpc.health import HealthService
from rulewood_service.transports.grpc.inference_methods import InferenceMethods
from rulewood_service.transports.grpc.methods import ModelMethods, PredictionMethods, serialize_stream_error

_PREDICTION_SERVICE, _MODEL_SERVICE = "rulewood.v1.PredictionService", "rulewood.v1.ModelService"
_INFERENCE_SERVICE, _HEALTH_SERVICE = "inference.GRPCInferenceService", "grpc.health.v1.Health"
SERVICE_NAMES = _PREDICTION_SERVICE, _MODEL_SERVICE, _INFERENCE_SERVICE
WATCH_PATH = f"/{_HEALTH_SERVICE}/Watch"

_REFLECTION_SERVICES = (
    "grpc.reflection.v1.ServerReflection",
    reflection.SERVICE_NAME,
)  # Their messages are equal.
_MAX_REFLECTION_STREAMS = 16


def build_method_table(service: PredictionService, health: HealthService) -> dict[str, Method]:
    """Return every method by its path."""
    predictions, models, inference = (
        PredictionMethods(service),
        ModelMethods(service),
        InferenceMethods(service),
    )
    reflection_servicer = reflection.ReflectionServicer(
        [*SERVICE_NAMES, _HEALTH_SERVICE, reflection.SERVICE_NAME]
    )

    def build_unary_methods(
        service_name: str, permission: Permission | None, **handlers: Callable[[bytes], bytes]
    ) -> dict[str, Method]:
        """Build a method that requires `permission` for each of `handlers`, which are keyed by RPC name."""
        return {
            f"/{service_name}/{name}": Method(
                handle_separately(handler), permission, service.get_call_metrics(name).record_call
            )
            for name, handler in handlers.items()
        }

    def handle_reflection(data: bytes) -> bytes:
        """Adapt the reflection servicer to one serialized message."""
        requests = iter([ServerReflectionRequest.FromString(data)])
        (response,) = reflection_servicer.ServerReflectionInfo(requests, None)  # type: ignore[arg-type]
        return bytes(response.SerializeToString())

    reflection_method = Method(
        handle_separately(handle_reflection), None, _ignore_call, _MAX_REFLECTION_STREAMS
    )
    check_method = Method(handle_separately(health.check_status), None, _ignore_call)
    return {
        f"/{_PREDICTION_SERVICE}/Predict": Method(
            isolate_large_requests(service, predictions.predict, len),
            "predict",
            service.get_call_metrics("Predict").record_call,
        ),
        f"/{_PREDICTION_SERVICE}/PredictStream": Method(
            isolate_large_requests(service, partial(predictions.predict, is_stream=True), len),
            "predict",
            service.get_call_metrics("PredictStream").record_call,
            service.limits.streams,
            serialize_stream_error,
        ),
        **build_unary_methods(_PREDICTION_SERVICE, "predict", PredictBatch=predictions.predict_batch),
        **build_unary_methods(_PREDICTION_SERVICE, "lookup", Lookup=predictions.lookup),
        **build_unary_methods(
            _MODEL_SERVICE, "schema", ListModels=models.list_models, GetSchema=models.get_schema
        ),
        **build_unary_methods(_MODEL_SERVICE, "rules", ListRules=models.list_rules),
        **build_unary_methods(
            _INFERENCE_SERVICE,
            None,
            ServerLive=inference.check_server_live,
            ServerReady=inference.check_server_ready,
        ),
        **build_unary_methods(
            _INFERENCE_SERVICE,
            "schema",
            ServerMetadata=inference.get_server_metadata,
            ModelReady=inference.check_model_ready,
            ModelMetadata=inference.get_model_metadata,
        ),
        **build_unary_methods(_INFERENCE_SERVICE, "predict", ModelInfer=inference.infer),
        f"/{_HEALTH_SERVICE}/Check": check_method,
        f"/{_HEALTH_SERVICE}/List": Method(handle_separately(health.list_statuses), None, _ignore_call),
        WATCH_PATH: check_method,
        **{f"/{name}/ServerReflectionInfo": reflection_method for name in _REFLECTION_SERVICES},
    }


def _ignore_call(_status: str, _seconds: float) -> None:
    """Record no metrics, for health checks and reflection."""
