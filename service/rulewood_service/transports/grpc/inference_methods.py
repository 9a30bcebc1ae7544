"""The methods of `inference.GRPCInferenceService`, from request bytes to response bytes."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from rulewood.errors import ModelError
from rulewood.utils.array_types import ColumnArray
from rulewood_service.errors import InvalidRequestError
from rulewood_service.runtime.column_encoding import DictionaryColumn
from rulewood_service.runtime.prediction_service import PredictionService
from rulewood_service.transports.inference import inference_pb2 as messages
from rulewood_service.transports.inference.service import (
    SERVER_METADATA,
    InferenceRequest,
    InferenceResult,
    InferenceService,
    format_model_reference,
    from_pandas_json,
)
from rulewood_service.transports.inference.tensors import (
    NUMERIC_DTYPES,
    StringTensor,
    build_dictionary_column,
    check_element_count,
    decode_raw_tensor,
    encode_raw_tensor,
)
from rulewood_store import StoreError

_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


class InferenceMethods:
    """The gRPC handlers of the Open Inference Protocol. Each takes and returns a serialized message."""

    def __init__(self, service: PredictionService) -> None:
        self._service, self._inference = service, InferenceService(service)

    def check_server_live(self, _: bytes) -> bytes:
        """Handle `ServerLive`, which always reports true."""
        return messages.ServerLiveResponse(live=True).SerializeToString()

    def check_server_ready(self, _: bytes) -> bytes:
        """Handle `ServerReady`."""
        return messages.ServerReadyResponse(ready=self._service.is_ready).SerializeToString()

    def get_server_metadata(self, _: bytes) -> bytes:
        """Handle `ServerMetadata`."""
        return messages.ServerMetadataResponse(**SERVER_METADATA).SerializeToString()

    def check_model_ready(self, data: bytes) -> bytes:
        """Handle `ModelReady`, loading the version if necessary. Report false if it cannot be loaded."""
        request = messages.ModelReadyRequest.FromString(data)
        try:
            self._service.get_served_model(format_model_reference(request.name, request.version))
        except (StoreError, ModelError):
            return messages.ModelReadyResponse(ready=False).SerializeToString()
        return messages.ModelReadyResponse(ready=True).SerializeToString()

    def get_model_metadata(self, data: bytes) -> bytes:
        """Handle `ModelMetadata`."""
        request = messages.ModelMetadataRequest.FromString(data)
        metadata = self._inference.get_model_metadata(format_model_reference(request.name, request.version))
        for output in metadata["outputs"]:
            output["parameters"] = _build_parameters(output.get("parameters", {}))
        return messages.ModelMetadataResponse(**metadata).SerializeToString()

    def infer(self, data: bytes) -> bytes:
        """Handle `ModelInfer`."""
        return self._inference.infer(len(data), partial(_parse_request, data), _serialize_response)


def _parse_request(data: bytes) -> InferenceRequest:
    """Parse a `ModelInferRequest`, deferring the decoding of tensor contents."""
    request = messages.ModelInferRequest.FromString(data)
    raw_contents, inputs = request.raw_input_contents, request.inputs
    is_raw = bool(raw_contents)
    if is_raw and len(raw_contents) != len(inputs):
        raise InvalidRequestError(
            f"The call has {len(inputs):,} inputs, but {len(raw_contents):,} raw contents."
        )

    def read_input(input_index: int, tensor: Any, row_count: int) -> ColumnArray | DictionaryColumn:
        """Decode one input tensor from its raw or typed contents."""
        datatype = tensor.datatype
        column = (
            decode_raw_tensor(datatype, raw_contents[input_index], row_count)
            if is_raw
            else _decode_typed_contents(datatype, tensor.contents, row_count)
        )
        if (
            isinstance(column, DictionaryColumn)
            and _get_parameter_value(tensor.parameters.get("content_type")) == "pd_json"
        ):
            return from_pandas_json(column)
        return column

    request_parameters = request.parameters
    parameters = {
        name: _get_parameter_value(request_parameters[name])
        for name in ("routing_key", "reasons", "subject_id")
        if name in request_parameters
    }
    reference = format_model_reference(request.model_name, request.model_version)
    outputs = [output.name for output in request.outputs[:]]
    return InferenceRequest(reference, request.id, parameters, inputs, read_input, outputs, lambda _: is_raw)


def _decode_typed_contents(
    datatype: str, contents: messages.InferTensorContents, row_count: int
) -> ColumnArray | DictionaryColumn:
    """Decode the field of `contents` for `datatype`. Raise ValueError if it is invalid."""
    if datatype not in _CONTENTS_FIELDS:
        raise ValueError(f"{datatype} can only be sent raw")
    values = getattr(contents, _CONTENTS_FIELDS[datatype])
    check_element_count(len(values), row_count)
    if datatype == "BYTES":
        return build_dictionary_column(values[:], bytes.decode)
    dtype = NUMERIC_DTYPES[datatype]
    if dtype.kind != "f":
        return np.fromiter(values[:], dtype, row_count)
    # Floats are packed, so this field alone serializes to a short header and then the raw array.
    contents.DiscardUnknownFields()
    if len(contents.ListFields()) > 1:
        raise ValueError("it has contents of more than one type")
    return np.frombuffer(contents.SerializeToString()[-row_count * dtype.itemsize :], dtype)


def _serialize_response(request: InferenceRequest, result: InferenceResult) -> bytes:
    """Serialize `result` as a `ModelInferResponse`."""
    response = messages.ModelInferResponse(
        model_name=result.served_model.name,
        model_version=str(result.served_model.version),
        id=request.request_id,
    )
    for name, value in result.parameters.items():
        response.parameters[name].string_param = value
    for output, tensor_values in result.outputs:
        shape = result.row_count, *output.row_shape
        tensor = response.outputs.add(name=output.name, datatype=output.datatype, shape=shape)
        if request.is_raw(output.name):
            response.raw_output_contents.append(encode_raw_tensor(tensor_values))
        else:
            values = (
                tensor_values.to_list()
                if isinstance(tensor_values, StringTensor)
                else tensor_values.ravel().tolist()
            )
            getattr(tensor.contents, _CONTENTS_FIELDS[output.datatype]).extend(values)
    return response.SerializeToString()


def _get_parameter_value(parameter: messages.InferParameter | None) -> object:
    """Return the value of `parameter`, or None if it is absent or unset."""
    kind = parameter.WhichOneof("parameter_choice") if parameter else None
    return getattr(parameter, kind) if kind else None


def _build_parameters(values: Mapping[str, str]) -> dict[str, messages.InferParameter]:
    """Wrap each string in `values` in an `InferParameter`."""
    return {name: messages.InferParameter(string_param=value) for name, value in values.items()}
