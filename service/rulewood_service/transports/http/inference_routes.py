"""The REST routes of the Open Inference Protocol, with the binary tensor data extension."""

import json
from functools import partial
from itertools import accumulate, chain
from typing import Annotated, Any

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rulewood.core.values import format_category
from rulewood.utils.array_types import ColumnArray
from rulewood_service.errors import InvalidRequestError
from rulewood_service.runtime.column_encoding import DictionaryColumn
from rulewood_service.runtime.prediction_service import PredictionService
from rulewood_service.transports.http.endpoints import (
    HttpEndpointFactory,
    create_json_response,
    translate_json_errors,
)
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

_JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_DATA_TYPES_BY_KIND = {"b": list[bool | None], "f": list[float | None]} | dict.fromkeys(
    "iu", list[int | None]
)


class _TensorParameters(msgspec.Struct):
    """The tensor parameters that the server reads."""

    binary_data_size: Annotated[int, msgspec.Meta(ge=0)] | None = None
    binary_data: bool | None = None
    content_type: str | None = None


class _Tensor(msgspec.Struct, kw_only=True):
    """A requested output, and the base class of an input."""

    name: str
    parameters: _TensorParameters | None = None

    @property
    def options(self) -> _TensorParameters:
        """Return `parameters`, or the defaults if the request has none."""
        return self.parameters or _TensorParameters()


class _InputTensor(_Tensor):
    """An input tensor. `data` is absent if the contents are sent as binary data."""

    datatype: str
    shape: list[int]
    data: list[Any] | None = None


class InferRequestBody(msgspec.Struct):
    """The JSON part of an inference request."""

    inputs: list[_InputTensor]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[_Tensor] | None = None


def create_inference_routes(service: PredictionService, endpoint_factory: HttpEndpointFactory) -> list[Route]:
    """Return the `/v2` routes for metadata, model readiness and inference."""
    inference = InferenceService(service)

    def get_server_metadata(*_: object) -> Response:
        return create_json_response(SERVER_METADATA)

    def get_model_metadata(request: Request, _: bytes) -> Response:
        return create_json_response(inference.get_model_metadata(_get_model_reference(request)))

    def check_model_ready(request: Request, _: bytes) -> Response:
        return create_json_response(
            {"name": service.get_served_model(_get_model_reference(request)).name, "ready": True}
        )

    def infer(request: Request, body: bytes) -> Response:
        return inference.infer(len(body), partial(_parse_request, request, body), _build_response)

    metadata_endpoint = endpoint_factory.create_endpoint("HttpServerMetadata", get_server_metadata)
    routes = [Route("/v2", metadata_endpoint), Route("/v2/", metadata_endpoint)]
    for model_path in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        routes += [
            Route(model_path, endpoint_factory.create_endpoint("HttpModelMetadata", get_model_metadata)),
            Route(
                f"{model_path}/ready", endpoint_factory.create_endpoint("HttpModelReady", check_model_ready)
            ),
            Route(
                f"{model_path}/infer",
                endpoint_factory.create_endpoint("HttpModelInfer", infer),
                methods=["POST"],
            ),
        ]
    return routes


def _get_model_reference(request: Request) -> str:
    """Return the model reference in the path of `request`."""
    return format_model_reference(request.path_params["model"], request.path_params.get("version", ""))


def _parse_request(request: Request, body: bytes) -> InferenceRequest:
    """Parse an inference request, deferring the decoding of tensor contents."""
    with translate_json_errors():
        json_length = int(request.headers.get(_JSON_LENGTH_HEADER, len(body)))
        # Use `json`, because msgspec's parser rejects the NaN literal that tritonclient writes.
        parsed = msgspec.convert(json.loads(body[:json_length]), InferRequestBody)
        request_id = _validate_text(parsed.id)
    sizes = [tensor.options.binary_data_size for tensor in parsed.inputs]
    offsets = list(accumulate((size or 0 for size in sizes), initial=json_length))
    if json_length < 0 or offsets[-1] != len(body):
        raise InvalidRequestError(
            f"{_JSON_LENGTH_HEADER} and each binary_data_size must add up to the body's length."
        )

    def read_input(input_index: int, tensor: _InputTensor, row_count: int) -> ColumnArray | DictionaryColumn:
        """Decode one input tensor from its JSON or binary data."""
        if sizes[input_index] is None:
            column = _decode_json_tensor(tensor.datatype, tensor.data or [], row_count)
        else:
            column = decode_raw_tensor(
                tensor.datatype, body[offsets[input_index] : offsets[input_index + 1]], row_count
            )
        is_json = tensor.options.content_type == "pd_json"
        return from_pandas_json(column) if is_json and isinstance(column, DictionaryColumn) else column

    parameters = parsed.parameters or {}
    binary_data_by_output = {output.name: output.options.binary_data for output in parsed.outputs or ()}

    def is_raw(name: str) -> bool:
        return bool(
            parameters.get("binary_data_output")
            if binary_data_by_output.get(name) is None
            else binary_data_by_output[name]
        )

    return InferenceRequest(
        _get_model_reference(request),
        request_id,
        parameters,
        parsed.inputs,
        read_input,
        list(binary_data_by_output),
        is_raw,
    )


def _decode_json_tensor(datatype: str, data: list[Any], row_count: int) -> ColumnArray | DictionaryColumn:
    """Decode JSON tensor `data`, either flat or nested as [row_count, 1]. A null is a missing value."""
    check_element_count(len(data), row_count)
    if isinstance(data[0], list):
        data = list(chain.from_iterable(msgspec.convert(data, list[tuple[Any]])))
    if datatype == "BYTES":
        return build_dictionary_column(msgspec.convert(data, list[str | None]), _validate_text)
    dtype = NUMERIC_DTYPES[datatype]
    values = msgspec.convert(data, _DATA_TYPES_BY_KIND[dtype.kind])
    if dtype.kind != "f" and None in values:
        return build_dictionary_column(values, format_category)
    with np.errstate(over="ignore"):  # `encode_fields` rejects an infinity, and reports its row.
        return np.array(values, dtype)


def _validate_text(text: str | None) -> str:
    """Return `text`, or "" for None. Raise UnicodeError for a lone surrogate, which JSON allows."""
    return (text or "").encode().decode()


def _build_response(request: InferenceRequest, result: InferenceResult) -> Response:
    """Encode `result` as JSON, followed by the binary data of any outputs requested in raw form."""
    outputs, raw_tensors = [], []
    for output, values in result.outputs:
        shape = [result.row_count, *output.row_shape]
        tensor: dict[str, object] = {"name": output.name, "datatype": output.datatype, "shape": shape}
        if request.is_raw(output.name):
            raw_tensors.append(encode_raw_tensor(values))
            tensor["parameters"] = {"binary_data_size": len(raw_tensors[-1])}
        else:
            tensor["data"] = (
                list(map(bytes.decode, values.to_list()))
                if isinstance(values, StringTensor)
                else values.ravel().tolist()
            )
        outputs.append(tensor)
    content = {
        "model_name": result.served_model.name,
        "model_version": str(result.served_model.version),
        "id": request.request_id,
        "parameters": result.parameters,
        "outputs": outputs,
    }
    if not raw_tensors:
        return create_json_response(content)
    json_header = msgspec.json.encode(content)
    return Response(
        b"".join([json_header, *raw_tensors]),
        200,
        {_JSON_LENGTH_HEADER: str(len(json_header))},
        "application/octet-stream",
    )
