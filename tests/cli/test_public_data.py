"""End-to-end tests on public credit data sets, from the data file to an independent gRPC client."""

import json
import shutil
import subprocess

import polars as pl
import pytest

from rulewood_service import Server
from rulewood_store import Store
from tests.support.public_data import require_public_data


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
@pytest.mark.parametrize("algorithm", ["tree", "bayes", "mbr"])
@pytest.mark.parametrize(
    ("name", "target", "separator"), [("credit-g.arff", "class", ","), ("bank-full.csv.gz", "y", ";")]
)
def test_grpcurl_responses_match_predict_command(shell, name, target, separator, algorithm):
    data_path = require_public_data(f"credit/{name}")
    training_result = shell.run_json(
        "train", data_path, "--target", target, "--name", "credit", "--algorithm", algorithm
    )
    assert training_result["evaluation"]["auc"] > 0.7
    shell.run_command("predict", "credit", data_path, "--output", "scored.csv")
    predictions = pl.read_csv(shell.directory / "scored.csv", separator=separator, infer_schema_length=None)
    predictions = predictions.sample(200, seed=0)
    request = {"model": "credit", "records": predictions.select(training_result["inputs"]).to_dicts()}

    with (
        Store(f"sqlite:///{shell.directory}/rulewood.db") as store,
        Server(store, port=0, http_port=0) as server,
    ):
        command = [
            "grpcurl",
            "-plaintext",
            "-d",
            "@",
            server.address,
            "rulewood.v1.PredictionService/PredictBatch",
        ]
        process = subprocess.run(
            command, input=json.dumps(request), capture_output=True, text=True, check=True
        )

    for outcome, row in zip(json.loads(process.stdout)["outcomes"], predictions.to_dicts(), strict=True):
        answer = outcome["answer"]
        assert answer["prediction"] == row["prediction"]
        assert answer["probabilities"] == {name[2:]: row[name] for name in row if name.startswith("p_")}
        assert [rule["id"] for rule in answer.get("rules", [])] == ([row["rule"]] if "rule" in row else [])
