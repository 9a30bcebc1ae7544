"""Out-of-range numbers through each transport, in the metrics and in the decision log."""

import polars as pl

from rulewood_service import Client, Server
from rulewood_store.operations.replay import DecisionReplay
from tests.service.support import get_metric_values
from tests.service.transports.inference_support import get_output_columns, send_http
from tests.support.range_models import CASES, EXPECTED_DECISIONS, EXPECTED_FLAGS, train_range_model


def test_every_transport_flags_counts_and_logs_out_of_range_numbers(store):
    store.publish("loans", train_range_model())
    record, expected_warning = (
        CASES.row(3, named=True),
        "Field 'age' holds a number far outside its training range.",
    )
    inputs = [
        {"name": column.name, "datatype": "FP64", "shape": [len(column)], "data": column.to_list()}
        for column in CASES
    ]
    with Server(store, port=0, http_port=0) as server, Client(server.address) as client:
        response = client.predict("loans", record)
        assert (response.decision, response.warnings) == ("refer", (expected_warning,))
        _, body = send_http(server, "/v1/models/loans/predict", {"record": record})
        assert (body["decision"], body["warnings"]) == ("refer", [expected_warning])
        outputs = get_output_columns(send_http(server, "/v2/models/loans/infer", {"inputs": inputs})[1])
        assert outputs["decision"] == EXPECTED_DECISIONS
        assert outputs["out_of_range"] == [flag or "" for flag in EXPECTED_FLAGS]
        for feature, expected_count in {"age": 6, "utilisation": 3, "term": 1}.items():
            assert get_metric_values(server, "out_of_range_values_total", feature=feature) == [expected_count]

    logged = pl.concat(store.decisions.frames("loans"))
    assert logged["out_of_range"].to_list() == ["age", "age", *EXPECTED_FLAGS]
    assert logged["decision"].to_list() == ["refer", "refer", *EXPECTED_DECISIONS]
    assert DecisionReplay(store, "loans").run().reproduced_count == 13
