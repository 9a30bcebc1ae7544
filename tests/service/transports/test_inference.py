import gzip
import json
import random
import ssl
import struct
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

import rulewood
from rulewood_service import Server
from rulewood_service.security.access import SecuritySettings
from rulewood_service.transports.inference.inference_pb2 import ModelInferRequest, ModelMetadataRequest
from rulewood_service.transports.inference.tensors import (
    DATATYPES,
    NUMERIC_DTYPES,
    StringDictionary,
    StringTensor,
    decode_raw_tensor,
    encode_raw_tensor,
)
from tests.service.support import OWNER, build_cutoff_model, get_metric_values, with_limits
from tests.service.transports.inference_support import (
    AGES,
    HOMES,
    INFER,
    PREDICT,
    build_raw_request,
    call_grpc,
    get_output_columns,
    parse_raw_outputs,
    send_http,
)

TWO_AGES = struct.pack("<2d", 20, 35)
BAD_THEN_GOOD = b"\3\0\0\0bad\4\0\0\0good"
TENSORS = {"inputs": [AGES, HOMES]}
FUZZ_VALUES = [
    *(None, True, -1, 0, 2, 2**63, -(2**70), 10**400, 0.5, 1e300, float("nan"), float("inf")),
    *("", "\ud800", "\0", "pd_json", "x" * 5000, [], {}, [[1], [2]], [[1], 2], [None, 1], [True, None]),
    *([2**64, 1], [10**400, 1], ["\udc00", "a"], [{}, []], [2, 1], [2**62, 4], {"\ud800": 1}, *DATATYPES),
]


@given(st.lists(st.text() | st.just("x" * 255), min_size=1))
def test_raw_strings_are_length_prefixed(texts):
    encoded_values = [text.encode() for text in texts]
    raw = b"".join(struct.pack("<I", len(value)) + value for value in encoded_values)
    reversed_indexes = np.arange(-1, -1 - len(texts), -1, dtype=np.int32)
    assert encode_raw_tensor(StringTensor(StringDictionary(texts[::-1]), reversed_indexes)) == raw
    values, indexes = decode_raw_tensor("BYTES", raw, len(texts))
    assert [values[index] for index in indexes] == texts


@pytest.mark.parametrize(
    "encoded_values", [[b"a\xff", b"b"], [b"\xff" * 4, b""], [b"a", b"\xff" * 4], [b"\xc3", b""]]
)
def test_raw_strings_with_invalid_utf8_are_rejected(encoded_values):
    with pytest.raises(UnicodeError):
        decode_raw_tensor(
            "BYTES", b"".join(struct.pack("<I", len(value)) + value for value in encoded_values), 2
        )


def test_every_numeric_datatype_is_decoded(server):
    for datatype in NUMERIC_DTYPES.keys() - {"BOOL"}:
        ages = np.array([20, 35], NUMERIC_DTYPES[datatype]).tobytes()
        _, response = call_grpc(server, "ModelInfer", build_raw_request(ages, datatype))
        assert parse_raw_outputs(response)["prediction"] == BAD_THEN_GOOD
        for data in ([20, 35], [[None], [35]]):
            tensors = {"inputs": [AGES | {"datatype": datatype, "data": data}, HOMES]}
            assert get_output_columns(send_http(server, INFER, tensors)[1])["prediction"] == ["bad", "good"]


def test_mlserver_pd_json_values_are_decoded(server):
    homes = HOMES | {"data": ['"rent"', "3"], "parameters": {"content_type": "pd_json"}}
    actual = get_output_columns(send_http(server, INFER, {"inputs": [AGES | {"data": [35, 35]}, homes]})[1])
    assert (actual["rule"], actual["unseen"]) == ([2, 3], ["", "home"])


def test_fp32_is_widened_exactly_and_version_is_selectable(server, store):
    store.publish("credit", build_cutoff_model(0.7))
    request = build_raw_request(struct.pack("<2f", 0.7, 0.71), "FP32", model_version="2")
    assert parse_raw_outputs(call_grpc(server, "ModelInfer", request)[1])["prediction"] == BAD_THEN_GOOD
    for datatype, expected in (("FP32", "bad"), ("FP64", "good")):
        tensors = {"inputs": [AGES | {"datatype": datatype, "data": [0.7, 1]}, HOMES]}
        _, response = send_http(server, "/v2/models/credit/versions/2/infer", tensors)
        assert (response["model_version"], get_output_columns(response)["prediction"][0]) == ("2", expected)


@pytest.mark.parametrize(("algorithm", "target"), [("tree", "amount"), ("scorecard", "y"), ("mbr", "y")])
def test_output_columns_match_predict_for_other_model_types(server, store, algorithm, target):
    x = np.random.default_rng(0).normal(size=400)
    frame = pl.DataFrame({"x": x, "amount": x * 3, "y": np.where(x > 0, "bad", "good")})
    model = rulewood.train(frame.select("x", target), target, algorithm)
    store.publish("other", model)
    expected = model.predict(frame).fill_null("").to_dict(as_series=False)
    inputs = [{"name": "x", "datatype": "FP64", "shape": [len(x)], "data": x.tolist()}]
    request = {"inputs": inputs, "outputs": [{"name": name} for name in expected]}
    assert get_output_columns(send_http(server, "/v2/models/other/infer", request)[1]) == expected


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"inputs": [AGES]}, "'home' is absent"),
        ({"inputs": [AGES, AGES, HOMES]}, "twice"),
        ({"inputs": [AGES | {"shape": [2, 2]}, HOMES]}, "[2] or [2, 1]"),
        ({"inputs": [AGES | {"data": [1]}, HOMES]}, "has 1 values"),
        ({"inputs": [AGES | {"data": [1, float("inf")]}, HOMES]}, "row 2"),
        ({"inputs": [AGES | {"data": [1, True]}, HOMES]}, "'age'"),
        (TENSORS | {"outputs": [{"name": "predictions"}]}, "'prediction'"),
    ],
)
def test_invalid_request_error_describes_cause(server, request_, message):
    status, response = send_http(server, INFER, request_)
    assert (status, message in response["error"]) == (400, True), response
    assert get_metric_values(server, "calls_total", method="HttpModelInfer", status="INVALID_ARGUMENT") == [1]


@with_limits(tensor_rows=2, record_fields=2, batch_records=1, message_bytes=1000)
def test_requests_over_size_limits_are_rejected(server):
    assert call_grpc(server, "ModelInfer", build_raw_request(TWO_AGES))[0] == "OK"
    assert call_grpc(server, "ModelInfer", build_raw_request(b"", row_count=2**60))[0] == "RESOURCE_EXHAUSTED"
    body, gzip_headers = json.dumps(TENSORS).encode(), {"Content-Encoding": "gzip"}
    assert send_http(server, INFER, gzip.compress(body), gzip_headers)[0] == 200
    for oversized_request in (
        (INFER, {"inputs": [AGES | {"shape": [3]}]}),
        (INFER, {"inputs": [AGES, HOMES, AGES | {"name": "other"}]}),
        (INFER, body + b" " * 1000),
        (INFER, iter([body, b" " * 1000])),
        (INFER, gzip.compress(body + b" " * 100_000), gzip_headers),
        (PREDICT, {"records": [OWNER, OWNER]}),
        (PREDICT, {"record": OWNER | {"other": 1}}),
    ):
        assert send_http(server, *oversized_request)[0] == 429


@with_limits(stream_idle_seconds=0.2)
def test_incomplete_body_is_rejected_after_idle_timeout(server):
    assert send_http(server, PREDICT, b"{", {"Content-Length": "100"})[0] == 400


def test_extreme_json_values_are_logged_or_rejected(server):
    def get_status(unused_value):
        return send_http(
            server, PREDICT, b'{"record": {"age": 35, "home": "own", "unused": %b}}' % unused_value
        )[0]

    accepted_values = b"9" * 30, b"-" + b"9" * 400, b"[" * 300 + b"]" * 300
    rejected_values = b"[" * 100_000 + b"]" * 100_000, b"9" * 9000, b'"\\ud800"'
    assert [get_status(value) for value in accepted_values] == [200] * 3
    assert [get_status(value) for value in rejected_values] == [400] * 3
    assert send_http(server, PREDICT, {"record": OWNER | {"age": 10**30}})[1]["prediction"] == "good"
    assert (
        "a list is not a number" in send_http(server, PREDICT, {"record": OWNER | {"age": [1]}})[1]["error"]
    )
    assert get_metric_values(server, "calls_total", method="HttpPredict", status="OK") == [4]


def test_tokens_are_enforced_on_every_method(store, monkeypatch):
    grants = {
        "reader": ("*", "schema"),
        "scorer": ("*", "predict"),
        "outsider": ("offer", 'schema", "predict'),
    }
    entries = (
        f'[{name}]\ntoken = "{name * 4}"\nmodels = ["{models}"]\ncalls = ["{calls}"]\n'
        for name, (models, calls) in grants.items()
    )
    monkeypatch.setenv("RULEWOOD_TOKENS", "".join(entries))
    metadata_request = ModelMetadataRequest(name="credit").SerializeToString()
    with Server(store, port=0, http_port=0) as server:
        assert {call_grpc(server, method)[0] for method in ("ServerLive", "ServerReady")} == {"OK"}
        assert (call_grpc(server, "ServerMetadata")[0], send_http(server, "/v2")[0]) == (
            "UNAUTHENTICATED",
            401,
        )
        for caller in ("unknown", *grants):
            error_statuses = ("UNAUTHENTICATED", 401) if caller == "unknown" else ("PERMISSION_DENIED", 403)
            for authorized_caller, method, data, path, body in (
                ("reader", "ModelMetadata", metadata_request, "/v2/models/credit", None),
                ("reader", "ModelReady", metadata_request, "/v2/models/credit/versions/1/ready", None),
                ("scorer", "ModelInfer", build_raw_request(TWO_AGES), INFER, TENSORS),
                (
                    "scorer",
                    "ModelInfer",
                    build_raw_request(TWO_AGES, model_version="1"),
                    PREDICT,
                    {"record": OWNER},
                ),
            ):
                http_status = send_http(server, path, body, {"Authorization": f"Bearer {caller * 4}"})[0]
                actual = call_grpc(server, method, data, caller * 4)[0], http_status
                assert actual == (("OK", 200) if caller == authorized_caller else error_statuses), (
                    caller,
                    method,
                    path,
                )


def test_mutual_tls_is_enforced_on_every_route(store, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls)
    authority.cert_pem.write_to_path(ca_path := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem_path := tmp_path / "server.pem"
    )
    requests = (INFER, TENSORS), (PREDICT, {"record": OWNER})
    with Server(
        store, port=0, http_port=0, security=SecuritySettings(str(pem_path), str(pem_path), str(ca_path))
    ) as server:
        assert call_grpc(server, "ModelInfer", build_raw_request(TWO_AGES))[0] == "UNAVAILABLE"
        for path, body in requests:
            for context in (None, tls):
                with pytest.raises((ssl.SSLError, ConnectionError)):
                    send_http(server, path, body, tls=context)
        authority.issue_cert("caller.example").configure_cert(tls)
        assert [send_http(server, path, body, tls=tls)[0] for path, body in requests] == [200, 200]


def test_client_import_does_not_load_inference_modules():
    code = "import sys; from rulewood_service import AsyncClient, Client; print(*sys.modules)"
    assert "inference" not in subprocess.check_output([sys.executable, "-c", code], text=True)


def corrupt_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        removed_count = rng.choice([0, 1, 1, 1, 4])
        data[start : start + removed_count] = rng.randbytes(rng.choice([removed_count, removed_count, 0, 2]))
    return bytes(data)


def mutate_json(value, rng):
    """Return a copy of `value` with one element, at any depth, replaced by one of `FUZZ_VALUES`."""
    if not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(FUZZ_VALUES)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = mutate_json(value[key], rng)
    return copy


def test_fuzzed_grpc_messages_never_cause_internal_errors(server):
    rng, codes = random.Random(0), set()
    typed_request = ModelInferRequest(model_name="credit")
    typed_request.parameters["routing_key"].string_param = "a"
    typed_request.inputs.add(name="age", datatype="FP64", shape=[2], contents={"fp64_contents": [20, 35]})
    typed_request.inputs.add(
        name="home", datatype="BYTES", shape=[2], contents={"bytes_contents": [b"own", b""]}
    )
    metadata_request = ModelMetadataRequest(name="credit", version="1").SerializeToString()
    other_methods = ("ServerLive", "ServerReady", "ServerMetadata", "ModelReady", "ModelMetadata")
    for _ in range(200):
        mutated_request = ModelInferRequest.FromString(typed_request.SerializeToString())
        tensor = rng.choice(mutated_request.inputs)
        tensor.datatype = rng.choice(DATATYPES)
        tensor.contents.int_contents.extend(rng.choice([[], [1, 2**20]]))
        tensor.parameters["content_type"].string_param = rng.choice(["pd_json", ""])
        datatype, row_count = rng.choice(DATATYPES), rng.choice([-1, 0, 2, 2, 2, 3])
        for method, data in (
            ("ModelInfer", corrupt_bytes(typed_request.SerializeToString(), rng)),
            ("ModelInfer", mutated_request.SerializeToString()),
            ("ModelInfer", corrupt_bytes(build_raw_request(TWO_AGES), rng)),
            (
                "ModelInfer",
                build_raw_request(rng.randbytes(rng.choice([2, 4, 8, 16])), datatype, row_count=row_count),
            ),
            (rng.choice(other_methods), corrupt_bytes(metadata_request, rng)),
        ):
            codes.add(call_grpc(server, method, data)[0])
    assert (
        {"OK", "INVALID_ARGUMENT"} <= codes <= {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED"}
    )


def test_fuzzed_http_bodies_never_cause_server_errors(server):
    rng, statuses = random.Random(0), set()
    homes = HOMES | {"data": ['"own"', "null"], "parameters": {"content_type": "pd_json"}}
    outputs = [{"name": "rule", "parameters": {"binary_data": True}}]
    tensors = {"id": "a", "parameters": {"routing_key": "k"}, "inputs": [AGES, homes], "outputs": outputs}
    binary_request = {"inputs": [AGES | {"data": None, "parameters": {"binary_data_size": 16}}, HOMES]}
    record_request = {
        "record": OWNER | {"unused": 1},
        "request_id": "a",
        "reasons": False,
        "suggest_change": False,
    }
    for _ in range(200):
        json_header = json.dumps(mutate_json(binary_request, rng)).encode()
        headers = {"Inference-Header-Content-Length": rng.choice([len(json_header)] * 5 + [-16, "x", 10**30])}
        name = rng.choice(["credit", "%00", "%ff", "a" * 500, "credit@1", "%C2%B2"])
        version = rng.choice(["1", "0", "9" * 30, "%C2%B2", "%D9%A1", "-1", "live"])
        for request in (
            (INFER, json.dumps(mutate_json(tensors, rng)).encode()),
            (INFER, corrupt_bytes(json.dumps(tensors).encode(), rng)),
            (INFER, json_header + TWO_AGES, headers),
            (
                PREDICT,
                json.dumps(mutate_json(rng.choice([record_request, {"records": [OWNER]}]), rng)).encode(),
            ),
            (PREDICT, corrupt_bytes(json.dumps(record_request).encode(), rng)),
            (f"/v2/models/{name}/versions/{version}{rng.choice(['', '/ready'])}",),
        ):
            status, _ = send_http(server, *request)
            assert status < 500, request
            statuses.add(status)
    assert {200, 400, 404} <= statuses
    assert send_http(server, INFER, b"[" * 100_000)[0] == 400
