import json
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection

import grpc

from rulewood_service.transports.inference.inference_pb2 import ModelInferRequest, ModelInferResponse

INFER, PREDICT = "/v2/models/credit/infer", "/v1/models/credit/predict"
AGES = {"name": "age", "datatype": "FP64", "shape": [2], "data": [20, 35]}
HOMES = {"name": "home", "datatype": "BYTES", "shape": [2], "data": ["own", "own"]}


def send_http(server, path, body=None, headers=None, tls=None):
    """Send a POST, or a GET if `body` is None. Return the status and the body, parsed if it is JSON."""
    connection_class, options = (HTTPSConnection, {"context": tls}) if tls else (HTTPConnection, {})
    with closing(connection_class(server.http_address, timeout=60, **options)) as connection:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        response = connection.getresponse()
        content = response.read()
    if header_length := response.getheader("Inference-Header-Content-Length"):
        content = content[: int(header_length)]
    return response.status, json.loads(content) if content.startswith(b"{") else content


def call_grpc(server, method, data=b"", token=None):
    """Call an inference method. Return the status code's name, and the response bytes or error details."""
    metadata = [("authorization", f"Bearer {token}")] if token else None
    with grpc.insecure_channel(server.address) as channel:
        try:
            stub = channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
            return "OK", stub(data, timeout=60, metadata=metadata)
        except grpc.RpcError as error:
            return error.code().name, error.details()


def build_raw_request(ages, datatype="FP64", homes=b"\3\0\0\0own" * 2, row_count=2, **fields):
    inputs = [
        {"name": "age", "datatype": datatype, "shape": [row_count, 1]},
        {"name": "home", "datatype": "BYTES", "shape": [row_count]},
    ]
    fields = {"model_name": "credit"} | fields
    return ModelInferRequest(inputs=inputs, raw_input_contents=[ages, homes], **fields).SerializeToString()


def parse_raw_outputs(data):
    response = ModelInferResponse.FromString(data)
    return {
        output.name: raw for output, raw in zip(response.outputs, response.raw_output_contents, strict=True)
    }


def get_output_columns(response):
    return {output["name"]: output["data"] for output in response["outputs"]}
