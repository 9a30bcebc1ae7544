"""The transport-independent implementation of the Open Inference Protocol."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from importlib.metadata import version
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import msgspec

from rulewood.core.schema import FeatureKind
from rulewood.core.values import format_category
from rulewood.errors import format_list, truncate_repr
from rulewood.utils.array_types import ColumnArray
from rulewood_service.errors import InvalidRequestError
from rulewood_service.runtime.column_encoding import ColumnsByField, DictionaryColumn
from rulewood_service.runtime.limits import (
    MAX_SMALL_REQUEST_BYTES,
    ConcurrencyLimiter,
    check_size,
    require_slow_call_thread,
)
from rulewood_service.runtime.prediction_service import ModelRoute, PredictionService
from rulewood_service.runtime.served_model import ServedModel
from rulewood_service.runtime.subject_ids import resolve_subject_ids
from rulewood_service.transports.inference import tensors
from rulewood_service.transports.inference.outputs import ModelOutputs, OutputSpec
from rulewood_store.decision_log.entries import SubjectIds

_SUBJECT_ID_NAME = "subject_id"

_ResponseT = TypeVar("_ResponseT")

SERVER_METADATA: dict[str, Any] = {
    "name": "rulewood",
    "version": version("rulewood"),
    "extensions": ["binary_tensor_data"],
}

_INPUT_DATATYPES = {FeatureKind.NUMBER: "FP64", FeatureKind.BOOLEAN: "BOOL"}
_decode_json_value = msgspec.json.Decoder(str | bool | int | float | None).decode


class InferenceRequest(NamedTuple):
    """A parsed inference request whose tensor contents have not been decoded yet."""

    reference: str
    request_id: str
    parameters: Mapping[str, object]
    inputs: Sequence[Any]
    """The input tensors, each with a `name`, a `datatype` and a `shape`."""
    read_input: Callable[[int, Any, int], ColumnArray | DictionaryColumn]
    """Decodes an input, given its index, the tensor and the row count. Raises ValueError if it is invalid."""
    output_names: Sequence[str]
    is_raw: Callable[[str], bool]
    """Returns whether the output with the given name is requested in raw form."""


class InferenceResult(NamedTuple):
    """The output tensors and response parameters of an inference call."""

    served_model: ServedModel
    row_count: int
    parameters: dict[str, str]
    outputs: list[tuple[OutputSpec, tensors.TensorValues]]


def format_model_reference(name: str, version: str) -> str:
    """Return `name@version`, or `name` if `version` is empty."""
    return f"{name}@{version}" if version else name


def from_pandas_json(column: DictionaryColumn) -> DictionaryColumn:
    """Decode a column of JSON scalars, which MLServer's pandas codec writes for mixed-type object columns."""
    values = map(_decode_json_value, column.values)
    return DictionaryColumn(
        [value if isinstance(value, str) else format_category(value) for value in values], column.indexes
    )


def _read_subject_ids(request: InferenceRequest, fields: ColumnsByField, row_count: int) -> SubjectIds:
    """Return the request's `subject_id` parameter, or the elements of its `subject_id` tensor as text."""
    subject_id = request.parameters.get(_SUBJECT_ID_NAME, "")
    if not isinstance(subject_id, str) or subject_id.encode(errors="replace").decode() != subject_id:
        raise InvalidRequestError("The parameter 'subject_id' must be a string of valid Unicode.")
    row_ids: list[str] = []
    if isinstance(column := fields.get(_SUBJECT_ID_NAME), DictionaryColumn):
        row_ids = [column.values[index] for index in column.indexes.tolist()]
    elif column is not None:
        if column.dtype.kind not in "iu":
            raise InvalidRequestError("Tensor 'subject_id': its datatype must be BYTES or an integer type.")
        row_ids = list(map(str, column.tolist()))
    return resolve_subject_ids(subject_id, row_ids, row_count)


class InferenceService:
    """Model metadata and inference for both the gRPC and the REST transport."""

    def __init__(self, service: PredictionService) -> None:
        tensors.warm_up()
        self._service = service
        self._outputs: WeakKeyDictionary[ServedModel, ModelOutputs] = WeakKeyDictionary()
        self._expensive_call_limiter = ConcurrencyLimiter(
            "tensor calls to expensive models", service.limits.slow_calls
        )

    def get_model_metadata(self, reference: str) -> dict[str, Any]:
        """Return the protocol's metadata for the version that `reference` names."""
        require_slow_call_thread()
        served_model = self._service.get_served_model(reference)
        model_outputs = self._get_model_outputs(served_model)
        inputs = [
            {"name": feature.name, "datatype": _INPUT_DATATYPES.get(feature.kind, "BYTES"), "shape": [-1]}
            for feature in served_model.model.inputs
        ]
        outputs = [
            {"name": output.name, "datatype": output.datatype, "shape": [-1, *output.row_shape]}
            | ({"parameters": {"classes": model_outputs.classes_json}} if output.row_shape else {})
            for output in model_outputs.by_name.values()
        ]
        metadata = {
            "name": served_model.name,
            "versions": [str(served_model.version)],
            "platform": "rulewood",
        }
        return metadata | {"inputs": inputs, "outputs": outputs}

    def infer(
        self,
        request_bytes: int,
        parse_request: Callable[[], InferenceRequest],
        build_response: Callable[[InferenceRequest, InferenceResult], _ResponseT],
    ) -> _ResponseT:
        """Parse a request, score it, and return the result of `build_response`.

        Decoding and encoding dominate the cost, so a request larger than `MAX_SMALL_REQUEST_BYTES` holds a
        batch permit for all three steps.
        """
        with self._service.batch_limiter if request_bytes > MAX_SMALL_REQUEST_BYTES else nullcontext():
            request = parse_request()
            return build_response(request, self._score_request(request))

    def _score_request(self, request: InferenceRequest) -> InferenceResult:
        """Validate, score and log `request`, and extract the selected outputs."""
        routing_key, reasons = (
            request.parameters.get("routing_key", ""),
            request.parameters.get("reasons", False),
        )
        if not (isinstance(routing_key, str) and isinstance(reasons, bool)):
            raise InvalidRequestError(
                "The parameter 'routing_key' must be a string, and 'reasons' a boolean."
            )
        route = self._service.resolve_route(request.reference, routing_key or request.request_id)
        served_model, model_outputs = route.served_model, self._get_model_outputs(route.served_model)
        selected_outputs = model_outputs.select_outputs(request.output_names, reasons)
        # Run every check that can reject the request before it is logged.
        reasons = reasons or any(output.is_reason for output in selected_outputs)
        if reasons:
            require_slow_call_thread()  # The first use builds the scorer and the explainer.
        reason_scorer = served_model.model.get_scorer(True) if reasons else None
        if reason_scorer and not served_model.is_computed:
            _ = served_model.model.explainer
        fields, row_count = self._decode_inputs(request, route)
        subject_ids = _read_subject_ids(request, fields, row_count)
        with self._expensive_call_limiter if reason_scorer or served_model.is_expensive else nullcontext():
            batch = self._service.predict_columns(
                route, fields, row_count, request.request_id, reasons, subject_ids
            )
            if reason_scorer:
                if batch.texts is not None:
                    reason_scorer = reason_scorer.bind_texts(batch.texts)
                batch = batch._replace(result=reason_scorer.score(batch.input_matrix))
        optional_parameters = {"classes": model_outputs.classes_json, "decision_id": batch.batch_id}
        parameters = {name: value for name, value in optional_parameters.items() if value}
        return InferenceResult(
            served_model,
            row_count,
            parameters,
            [(output, output.extract_values(batch)) for output in selected_outputs],
        )

    def _decode_inputs(self, request: InferenceRequest, route: ModelRoute) -> tuple[ColumnsByField, int]:
        """Validate the input shapes, and return the decoded columns and the row count.

        Only the tensors that a model or the log uses are decoded.
        """
        limits, inputs = self._service.limits, request.inputs
        check_size("The call", len(inputs), "tensors", limits.record_fields)
        row_count = inputs[0].shape[0] if inputs and inputs[0].shape else 0
        check_size("The call", row_count, "rows", limits.tensor_rows)
        if row_count < 1:
            raise InvalidRequestError("The call has no rows. Send a tensor for each feature, shaped [rows].")
        used_fields = self._service.get_used_fields(route)
        valid_shapes = [row_count], [row_count, 1]
        fields: dict[str, ColumnArray | DictionaryColumn] = {}
        for input_index, tensor in enumerate(inputs[:]):
            name = tensor.name
            try:
                if tensor.shape[:3] not in valid_shapes:
                    raise ValueError(
                        f"its shape must be [{row_count}] or [{row_count}, 1], as it is one feature's column"
                    )
                if name not in used_fields and name != _SUBJECT_ID_NAME:
                    continue
                if name in fields:
                    raise ValueError("it is sent twice")
                if tensor.datatype not in tensors.DATATYPES:
                    raise ValueError(f"its datatype must be one of {format_list(tensors.DATATYPES)}")
                fields[name] = request.read_input(input_index, tensor, row_count)
            except UnicodeError:
                raise InvalidRequestError(f"Tensor {truncate_repr(name)}: its text is not UTF-8.") from None
            except (ValueError, OverflowError, msgspec.DecodeError) as error:
                raise InvalidRequestError(f"Tensor {truncate_repr(name)}: {error}.") from None
        return fields, row_count

    def _get_model_outputs(self, served_model: ServedModel) -> ModelOutputs:
        """Return the outputs of `served_model`, building them on first use."""
        if (model_outputs := self._outputs.get(served_model)) is None:
            require_slow_call_thread()
            model_outputs = self._outputs.setdefault(served_model, ModelOutputs(served_model.model))
        return model_outputs
