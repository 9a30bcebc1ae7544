"""The route `GET /openapi.json`, whose document describes the versions that are served now."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.responses import Response
from starlette.routing import Route

from rulewood_service.runtime.prediction_service import PredictionService
from rulewood_service.runtime.served_model import ServedModel
from rulewood_service.security.access import current_grant
from rulewood_service.transports.http.endpoints import HttpEndpointFactory, create_json_response
from rulewood_service.transports.http.json_routes import PredictRequestBody
from rulewood_service.transports.http.openapi.model_schemas import (
    STRING,
    JsonSchema,
    build_answer_schema,
    build_array_schema,
    build_object_schema,
    build_record_schema,
    combine_schemas,
)
from rulewood_service.transports.http.openapi.operations import (
    build_error_responses,
    build_inference_paths,
    build_operation,
    build_path_parameters,
    build_reference,
    build_shared_schemas,
)
from rulewood_service.transports.inference.service import SERVER_METADATA
from rulewood_store import LIVE
from rulewood_store.decision_log.entries import MAX_REQUEST_ID_LENGTH, MAX_SUBJECT_ID_LENGTH

_PREDICT_PATH = "/v1/models/{model}/predict"


def create_openapi_route(
    service: PredictionService, endpoint_factory: HttpEndpointFactory, requires_token: bool
) -> Route:
    """Return the route that builds the caller's document, as a batch call and so off the loop."""

    def get_document(*_: object) -> Response:
        with service.batch_limiter:
            return create_json_response(_build_document(service, requires_token))

    return Route("/openapi.json", endpoint_factory.create_endpoint("HttpOpenApi", get_document))


def _build_document(service: PredictionService, requires_token: bool) -> dict[str, Any]:
    """Build the OpenAPI document, with a path for each alias of the models that the caller may use."""
    schemas, paths = build_shared_schemas(), {}
    request = _build_request_template(service.limits.batch_records)

    def add_operation(prefix: str, summary: str, record: JsonSchema, answer: JsonSchema) -> dict[str, Any]:
        """Add the component schemas whose names start with `prefix`, and return their path item."""
        schemas.update(_build_predict_schemas(prefix, request, record, answer))
        response = {"oneOf": [build_reference(f"{prefix}Answer"), build_reference(f"{prefix}BatchResponse")]}
        operation = build_operation(
            f"{prefix}predict", summary, response, build_reference(f"{prefix}Request")
        )
        return {"post": operation}

    for reference, versions in _iter_references(service):
        paths[_PREDICT_PATH.format(model=quote(reference, safe="@"))] = add_operation(
            _format_component_prefix(reference),
            "Score with " + " or ".join(f"{version.name}@{version.version}" for version in versions),
            combine_schemas("allOf", list(map(build_record_schema, versions))),
            combine_schemas("anyOf", list(map(build_answer_schema, versions))),
        )
    paths[_PREDICT_PATH] = {
        "parameters": build_path_parameters(_PREDICT_PATH),
        **add_operation("", "Score with any version", {"type": "object"}, build_answer_schema(None)),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Rulewood", "version": SERVER_METADATA["version"]},
        "security": [{"bearer": []}] if requires_token else [],
        "paths": paths | build_inference_paths(),
        "components": {
            "schemas": schemas,
            "responses": build_error_responses(),
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _iter_references(service: PredictionService) -> Iterator[tuple[str, list[ServedModel]]]:
    """Yield each reference to an alias that the caller may use, and the versions that can answer it."""
    grant, registry = current_grant.get(), service.registry
    for (name, alias), served_model in sorted(registry.get_aliased_models().items()):
        if grant.allows_model(name):
            reference = name if alias == LIVE else f"{name}@{alias}"
            split = registry.traffic_splits.get(reference)
            yield (
                reference,
                [served_model, split.challenger] if split and split.traffic_fraction else [served_model],
            )


def _format_component_prefix(reference: str) -> str:
    """Return `reference` and a period, with the characters that a component name cannot have escaped."""
    parts = (
        re.sub(r"[^A-Za-z0-9_-]", lambda match: f".{ord(match[0]):x}.", part) for part in reference.split("@")
    )
    return ".".join(parts) + "."


def _build_request_template(max_records: int) -> JsonSchema:
    """Derive the schema of a request for any model from the struct that decodes it."""
    schema: JsonSchema = msgspec.json.schema(PredictRequestBody)["$defs"][PredictRequestBody.__name__]
    del schema["title"]
    schema["properties"]["request_id"]["maxLength"] = MAX_REQUEST_ID_LENGTH
    schema["properties"]["subject_id"]["maxLength"] = MAX_SUBJECT_ID_LENGTH
    schema["properties"]["subject_ids"]["items"]["maxLength"] = MAX_SUBJECT_ID_LENGTH
    schema["properties"]["records"] = {"type": "array", "maxItems": max_records}
    return schema | {"oneOf": [{"required": ["record"]}, {"required": ["records"]}]}


def _build_predict_schemas(
    prefix: str, request: JsonSchema, record: JsonSchema, answer: JsonSchema
) -> dict[str, JsonSchema]:
    """Build the component schemas of one predict path, with `prefix` before each name."""
    properties, record_reference = request["properties"], build_reference(f"{prefix}Record")
    records = properties["records"] | {"items": record_reference}
    outcome = {"oneOf": [build_reference(f"{prefix}Answer"), build_reference("Error")]}
    return {
        f"{prefix}Record": record,
        f"{prefix}Request": request
        | {"properties": properties | {"record": record_reference, "records": records}},
        f"{prefix}Answer": answer,
        f"{prefix}BatchResponse": build_object_schema(
            {"outcomes": build_array_schema(outcome), "request_id": STRING}
        ),
    }
