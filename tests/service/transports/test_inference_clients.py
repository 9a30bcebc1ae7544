"""Third-party clients receive the same outputs as `rulewood predict`, on a synthetic table."""

import json
import os
import subprocess
from base64 import b64decode, b64encode
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood_service import Server
from rulewood_store import Store
from tests.service.support import require_tool, run_grpcurl
from tests.service.transports.inference_support import get_output_columns, send_http
from tests.support.commands import Shell

CLIENTS_PYTHON = Path(__file__).parents[3] / ".venv-clients/bin/python"
NODE_MODULES = Path(__file__).parents[3] / ".venv-clients/node/node_modules"
POLICY = """
IF age < 21 THEN decline WITH note = "too young"
BAND p_bad < 0.4 THEN approve WITH limit = 5000
BAND p_bad >= 0.4 THEN decline
REASON age R1 "Age"
CHANGEABLE age
"""


def generate_table(row_count, homes):
    rng = np.random.default_rng(0)
    age, home = rng.uniform(18, 70, row_count).round(1), rng.choice(homes, row_count)
    is_bad = rng.random(row_count) < 0.1 + 0.4 * (age < 35) + 0.4 * (home == "租房")
    age[::17] = np.nan
    frame = pl.DataFrame({"age": age, "home": home, "risk": np.where(is_bad, "bad", "good")})
    return frame.with_columns(pl.col("age").fill_nan(None), pl.col("home").replace("", None))


INPUT_TABLE = generate_table(120, ["own", "租房", "boat", ""]).drop("risk")


@pytest.fixture(scope="module")
def server_and_expected(tmp_path_factory):
    """Yield a server, and the output columns of `rulewood predict` for `INPUT_TABLE`."""
    directory = tmp_path_factory.mktemp("clients")
    url = f"sqlite:///{directory}/store.db"
    model = rulewood.train(generate_table(2000, ["own", "租房", ""]), "risk", positive="bad").with_policy(
        POLICY
    )
    INPUT_TABLE.write_parquet(directory / "rows.parquet")
    with Store(url) as store:
        store.publish("credit", model)
        Shell(directory).run_command(
            "predict", "credit", "rows.parquet", "--output", "o.parquet", "--reasons", "--store", url
        )
        expected = pl.read_parquet(directory / "o.parquet").drop(INPUT_TABLE.columns).to_dict(as_series=False)
        assert all(any(expected[name]) for name in ("unseen", "limit", "note", "reason_2"))
        with Server(store, port=0, http_port=0) as server:
            yield server, expected


def assert_outputs_equal(actual, expected):
    for name, values in expected.items():
        assert [None if value == "" or value != value else value for value in actual[name]] == values, name
    batch_id = actual["decision_id"][0].removesuffix(".0")
    assert actual["decision_id"] == [f"{batch_id}.{row}" for row in range(INPUT_TABLE.height)]
    if "probabilities" in actual:
        assert np.reshape(actual["probabilities"], (-1, 2)).T.tolist() == [
            expected["p_bad"],
            expected["p_good"],
        ]


@pytest.mark.parametrize(
    "peer", ["triton_grpc", "triton_http", "mlserver_grpc", "mlserver_http", "kserve_grpc", "kserve_http"]
)
def test_third_party_client_outputs_match_predict_command(server_and_expected, peer):
    if not CLIENTS_PYTHON.exists():
        pytest.skip("tritonclient, MLServer and KServe are not installed: run `make clients`")
    server, expected = server_and_expected
    address = server.address if peer.endswith("grpc") else server.http_address
    command = [CLIENTS_PYTHON, "-P", Path(__file__).with_name("inference_peers.py"), peer, address, "credit"]
    input_json = json.dumps(INPUT_TABLE.to_dict(as_series=False))
    process = subprocess.run(command, input=input_json, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)
    assert results
    for actual in results:
        assert_outputs_equal(actual, expected)


def test_node_client_answers_match_predict_command(server_and_expected):
    if not NODE_MODULES.exists():
        pytest.skip("@grpc/grpc-js is not installed: run `make clients`")
    server, expected = server_and_expected
    process = subprocess.run(
        [require_tool("node"), Path(__file__).with_name("node_client.js"), server.address, "credit"],
        input=json.dumps(INPUT_TABLE.to_dicts()),
        env=os.environ | {"NODE_PATH": str(NODE_MODULES)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert (result["inputNames"], result["errorCode"]) == (["age", "home"], "NOT_FOUND")
    for method in ("unary", "batch", "stream"):
        rows = [
            {
                "prediction": answer["prediction"],
                "p_bad": answer["probabilities"]["bad"],
                "rule": answer["rules"][0]["id"],
                "decision": answer["decision"],
                "decided_by": answer["decidedBy"],
                "limit": answer["outputs"].get("limit", {}).get("numberValue"),
                "note": answer["outputs"].get("note", {}).get("stringValue"),
                "reason_1": answer["reasons"][0]["code"] if answer["reasons"] else None,
            }
            for answer in result["answers"][method]
        ]
        for name in rows[0]:
            assert [row[name] for row in rows] == expected[name], (method, name)


def test_grpcurl_outputs_match_predict_command(server_and_expected):
    server, expected = server_and_expected
    ages = ["NaN" if age is None else age for age in INPUT_TABLE["age"]]
    homes = [b64encode(home.encode()).decode() for home in INPUT_TABLE["home"].fill_null("")]
    inputs = [
        {
            "name": "age",
            "datatype": "FP64",
            "shape": [INPUT_TABLE.height],
            "contents": {"fp64_contents": ages},
        },
        {
            "name": "home",
            "datatype": "BYTES",
            "shape": [INPUT_TABLE.height],
            "contents": {"bytes_contents": homes},
        },
    ]
    outputs = [{"name": name} for name in (*expected, "probabilities", "decision_id")]
    request = {"model_name": "credit", "inputs": inputs, "outputs": outputs}
    response = json.loads(run_grpcurl(server, "inference.GRPCInferenceService/ModelInfer", request).stdout)
    decoders = {"BYTES": lambda value: b64decode(value).decode(), "FP64": float, "INT64": int}
    actual = {
        output["name"]: list(map(decoders[output["datatype"]], *output["contents"].values()))
        for output in response["outputs"]
    }
    assert_outputs_equal(actual, expected)


def test_json_route_outputs_match_predict_command(server_and_expected):
    server, expected = server_and_expected
    path, records = "/v1/models/credit/predict", INPUT_TABLE.to_dicts()
    *answers, error_outcome = send_http(server, path, {"records": [*records, {}], "reasons": True})[1][
        "outcomes"
    ]
    assert "absent" in error_outcome["error"]
    for name in ("prediction", "decision", "decided_by"):
        assert [answer[name] for answer in answers] == expected[name]
    assert [answer["probabilities"]["bad"] for answer in answers] == expected["p_bad"]
    assert [answer["outputs"].get("limit") for answer in answers] == expected["limit"]
    reason_codes = [answer["reasons"][0]["code"] if answer["reasons"] else None for answer in answers]
    assert reason_codes == expected["reason_1"]

    request = {"record": {"age": 25, "home": "own"}, "suggest_change": True, "request_id": "申请-1"}
    response = send_http(server, path, request)[1]
    assert (response["decision"], response["request_id"]) == ("decline", "申请-1")
    changed_record = request["record"] | response["suggested_change"]
    assert send_http(server, path, {"record": changed_record})[1]["decision"] == "approve"


def test_reasons_are_returned_only_when_requested(server_and_expected):
    server, expected = server_and_expected
    inputs = [
        {
            "name": name,
            "datatype": datatype,
            "shape": [INPUT_TABLE.height],
            "data": INPUT_TABLE[name].to_list(),
        }
        for name, datatype in (("age", "FP64"), ("home", "BYTES"))
    ]
    assert "reason_1" not in get_output_columns(
        send_http(server, "/v2/models/credit/infer", {"inputs": inputs})[1]
    )
    _, response = send_http(
        server, "/v2/models/credit/infer", {"inputs": inputs, "parameters": {"reasons": True}}
    )
    assert [code or None for code in get_output_columns(response)["reason_1"]] == expected["reason_1"]
