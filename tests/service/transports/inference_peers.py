"""Call the server with third-party clients. This script runs in the clients' virtual environment.

Usage: `inference_peers.py PEER ADDRESS MODEL`, with a table's columns as JSON on stdin. It prints a JSON list
with the output columns for each request encoding that the client supports.
"""

import asyncio
import json
import sys
from urllib.request import Request, urlopen

import numpy as np
import pandas as pd


def infer_with_triton(module, client, model, frame, binary=None):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready(model, "1")
    assert not client.is_model_ready("absent")
    json_options = {"as_json": True} if binary is None else {}
    assert client.get_server_metadata(**json_options)["name"] == "rulewood"
    metadata = client.get_model_metadata(model, **json_options)
    encoding_options = {} if binary is None else {"binary_data": binary}
    inputs = []
    for tensor in metadata["inputs"]:
        column = frame[tensor["name"]]
        values = (
            column.fillna("").to_numpy(object) if tensor["datatype"] == "BYTES" else column.to_numpy(float)
        )
        inputs.append(module.InferInput(tensor["name"], [len(frame)], tensor["datatype"]))
        inputs[-1].set_data_from_numpy(values, **encoding_options)
    output_names = [tensor["name"] for tensor in metadata["outputs"]]
    default_result = client.infer(model, inputs)
    explicit_result = client.infer(
        model, inputs, "1", [module.InferRequestedOutput(name, **encoding_options) for name in output_names]
    )
    np.testing.assert_array_equal(
        default_result.as_numpy("probabilities"), explicit_result.as_numpy("probabilities")
    )
    return {name: explicit_result.as_numpy(name).tolist() for name in output_names}


def call_triton_grpc(address, model, frame):
    import tritonclient.grpc as module

    yield infer_with_triton(module, module.InferenceServerClient(address), model, frame)


def call_triton_http(address, model, frame):
    import tritonclient.http as module

    for binary in (True, False):
        yield infer_with_triton(module, module.InferenceServerClient(address), model, frame, binary)


def build_mlserver_request(frame, metadata, use_bytes):
    from mlserver.codecs import PandasCodec
    from mlserver.types import RequestOutput

    # PandasCodec cannot encode a null in a string column.
    request = PandasCodec.encode_request(frame.fillna({"home": ""}), use_bytes=use_bytes)
    request.outputs = [
        RequestOutput(name=tensor.name) for tensor in metadata.outputs if len(tensor.shape) == 1
    ]
    return request


def call_mlserver_grpc(address, model, frame):
    import grpc
    from mlserver.codecs import PandasCodec
    from mlserver.grpc import converters, dataplane_pb2, dataplane_pb2_grpc

    stub = dataplane_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(address))
    metadata = stub.ModelMetadata(dataplane_pb2.ModelMetadataRequest(name=model))
    assert json.loads(metadata.outputs[1].parameters["classes"].string_param) == ["bad", "good"]
    for use_raw in (False, True):
        request = build_mlserver_request(frame, metadata, use_bytes=True)
        # MLServer converts NaN to None, which its gRPC converter rejects.
        for tensor in request.inputs:
            tensor.data.root = [np.nan if value is None else value for value in tensor.data.root]
        response_message = stub.ModelInfer(
            converters.ModelInferRequestConverter.from_types(request, model, use_raw=use_raw)
        )
        response = converters.ModelInferResponseConverter.to_types(response_message)
        yield PandasCodec.decode_response(response).to_dict("list")


def call_mlserver_http(address, model, frame):
    from mlserver.codecs import PandasCodec
    from mlserver.types import InferenceResponse, MetadataModelResponse

    url = f"http://{address}/v2/models/{model}"
    metadata = MetadataModelResponse.model_validate_json(urlopen(url).read())
    body = build_mlserver_request(frame, metadata, use_bytes=False).model_dump_json().encode()
    response = InferenceResponse.model_validate_json(urlopen(Request(f"{url}/infer", body)).read())
    yield PandasCodec.decode_response(response).to_dict("list")


def build_kserve_request(model, frame, binary):
    from kserve import InferInput, InferRequest

    inputs = [InferInput("age", [len(frame)], "FP64"), InferInput("home", [len(frame)], "BYTES")]
    inputs[0].set_data_from_numpy(frame["age"].to_numpy(float), binary_data=binary)
    inputs[1].set_data_from_numpy(frame["home"].fillna("").to_numpy(object), binary_data=binary)
    parameters = {"reasons": True, "binary_data_output": binary}
    return InferRequest(model, inputs, request_id="kserve-1", parameters=parameters)


async def infer_with_kserve(create_client, model, frame, binary, base_url=None):
    arguments, options = ([base_url], {"model_name": model}) if base_url else ([], {})
    async with create_client() as client:
        assert await client.is_server_live(*arguments)
        assert await client.is_server_ready(*arguments)
        assert await client.is_model_ready(*arguments, model)
        assert not await client.is_model_ready(*arguments, "absent")
        response = await client.infer(*arguments, build_kserve_request(model, frame, binary), **options)
    assert (response.id, response.model_name) == ("kserve-1", model)
    outputs = {output.name: output.as_numpy().tolist() for output in response.outputs}
    labels, probabilities = ["p_bad", "p_good"], np.transpose(outputs["probabilities"]).tolist()
    return outputs | dict(zip(labels, probabilities, strict=True))


def call_kserve_grpc(address, model, frame):
    from kserve import InferenceGRPCClient

    for binary in (True, False):
        yield asyncio.run(infer_with_kserve(lambda: InferenceGRPCClient(address), model, frame, binary))


def call_kserve_http(address, model, frame):
    from kserve import InferenceRESTClient, RESTConfig

    def create_client():
        return InferenceRESTClient(RESTConfig(protocol="v2"))

    for binary in (True, False):
        yield asyncio.run(infer_with_kserve(create_client, model, frame, binary, f"http://{address}"))


if __name__ == "__main__":
    peer, address, model = sys.argv[1:]
    answers = globals()[f"call_{peer}"](address, model, pd.DataFrame(json.load(sys.stdin)))
    json.dump(list(answers), sys.stdout, default=bytes.decode)
