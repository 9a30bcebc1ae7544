"""The OpenAPI operations that do not depend on a model, and their shared components."""

import re
from typing import Any

import msgspec

from rulewood_service.transports.http.inference_routes import InferRequestBody
from rulewood_service.transports.http.openapi.model_schemas import (
    STRING,
    JsonSchema,
    build_array_schema,
    build_object_schema,
)
from rulewood_service.transports.inference.tensors import DATATYPES

_ERROR_DESCRIPTIONS = {
    "400": "The request is malformed, or a field is absent or invalid.",
    "401": "The bearer token is missing or invalid.",
    "403": "The token lacks the permission or the model, or the Host or Origin header is not allowed.",
    "404": "The model, version or alias does not exist.",
    "409": "The version cannot be loaded, or does not support the request.",
    "429": "The request exceeds a size or concurrency limit.",
    "500": "The version's stored rows were modified, or the server failed.",
    "503": "The store or the journal is unavailable. A retry may succeed.",
}
_PARAMETER_DESCRIPTIONS = {
    "model": "`NAME`, `NAME@VERSION` or `NAME@ALIAS`.",
    "version": "A version number or an alias.",
}
_BINARY_CONTENT: dict[str, Any] = {"application/octet-stream": {}}
_BOOLEAN: JsonSchema = {"type": "boolean"}


def build_reference(name: str) -> JsonSchema:
    """Build a reference to the component schema `name`."""
    return {"$ref": f"#/components/schemas/{name}"}


def build_operation(
    operation_id: str, summary: str, response: JsonSchema, request: JsonSchema | None = None
) -> dict[str, Any]:
    """Build an operation with the JSON bodies `request` and `response`, and every error response."""
    errors = {status: {"$ref": f"#/components/responses/Error{status}"} for status in _ERROR_DESCRIPTIONS}
    operation: dict[str, Any] = {"operationId": operation_id, "summary": summary}
    if request is not None:
        operation["requestBody"] = {"required": True, "content": _build_json_content(request)}
    return operation | {"responses": {"200": _build_response("Success.", response), **errors}}


def build_path_parameters(path: str) -> list[dict[str, Any]]:
    """Build a parameter for each `{name}` in `path`."""
    return [
        {"name": name, "in": "path", "required": True, "schema": STRING, "description": description}
        for name, description in _PARAMETER_DESCRIPTIONS.items()
        if f"{{{name}}}" in path
    ]


def build_error_responses() -> dict[str, Any]:
    """Build the component responses that `build_operation` refers to."""
    return {
        f"Error{status}": _build_response(description, build_reference("Error"))
        for status, description in _ERROR_DESCRIPTIONS.items()
    }


def build_shared_schemas() -> dict[str, JsonSchema]:
    """Build the component schemas of errors and of the Open Inference Protocol."""
    _, request_schemas = msgspec.json.schema_components(
        [InferRequestBody], ref_template="#/components/schemas/{name}"
    )
    # The structs that the request contains are private, so their names start with an underscore.
    request_json = re.sub(rb'(?<=["/])_(?=[A-Z])', b"", msgspec.json.encode(request_schemas))
    tensor = {
        "name": STRING,
        "datatype": STRING | {"enum": list(DATATYPES)},
        "shape": build_array_schema({"type": "integer"}),
        "parameters": {"type": "object"},
    }
    data = build_array_schema({"type": ["number", "string", "boolean", "null"]})
    tensors = build_array_schema(build_object_schema(tensor, ["parameters"]))
    strings = build_array_schema(STRING)
    return {
        "Error": build_object_schema({"error": STRING}),
        **msgspec.json.decode(request_json),
        "InferResponseBody": build_object_schema(
            {
                "model_name": STRING,
                "model_version": STRING,
                "id": STRING,
                "parameters": {"type": "object", "additionalProperties": STRING},
                "outputs": build_array_schema(
                    build_object_schema(tensor | {"data": data}, ["parameters", "data"])
                ),
            }
        ),
        "ModelMetadata": build_object_schema(
            {"name": STRING, "versions": strings, "platform": STRING, "inputs": tensors, "outputs": tensors}
        ),
        "ServerMetadata": build_object_schema({"name": STRING, "version": STRING, "extensions": strings}),
    }


def build_inference_paths() -> dict[str, Any]:
    """Build the path items of the Open Inference Protocol."""
    metadata = build_operation("getServerMetadata", "Describe the server", build_reference("ServerMetadata"))
    paths: dict[str, Any] = {"/v2": {"get": metadata}}
    for probe in ("live", "ready"):
        body = build_object_schema({probe: _BOOLEAN})
        responses = {"200": _build_response(f"The server is {probe}.", body)}
        if probe == "ready":
            responses["503"] = _build_response("The server is not ready.", body)
        operation = {"operationId": f"checkServer{probe.title()}", "security": [], "responses": responses}
        paths[f"/v2/health/{probe}"] = {"get": operation | {"summary": f"Check that the server is {probe}"}}
    readiness = build_object_schema({"name": STRING, "ready": _BOOLEAN})
    for noun, path in (("Model", "/v2/models/{model}"), ("Version", "/v2/models/{model}/versions/{version}")):
        infer = build_operation(
            f"infer{noun}",
            "Score tensors",
            build_reference("InferResponseBody"),
            build_reference("InferRequestBody"),
        )
        infer["description"] = (
            "With the binary tensor data extension, a body is `application/octet-stream`, and the header "
            "`Inference-Header-Content-Length` gives the length of the JSON that precedes the tensors."
        )
        infer["requestBody"]["content"] |= _BINARY_CONTENT
        infer["responses"]["200"]["content"] |= _BINARY_CONTENT
        describe = build_operation(f"get{noun}Metadata", "List the tensors", build_reference("ModelMetadata"))
        check = build_operation(f"check{noun}Ready", "Check that the version can be served", readiness)
        for suffix, item in (
            ("", {"get": describe}),
            ("/ready", {"get": check}),
            ("/infer", {"post": infer}),
        ):
            paths[path + suffix] = {"parameters": build_path_parameters(path), **item}
    return paths


def _build_response(description: str, schema: JsonSchema) -> dict[str, Any]:
    """Build a response whose JSON body has `schema`."""
    return {"description": description, "content": _build_json_content(schema)}


def _build_json_content(schema: JsonSchema) -> dict[str, Any]:
    """Build the content map of a JSON body that has `schema`."""
    return {"application/json": {"schema": schema}}
