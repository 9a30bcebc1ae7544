import asyncio

import pytest

from rulewood_service import AsyncClient, InvalidRequestError, OverloadedError
from tests.service.feature_lookup.test_lookup import create_customer_table, start_lookup_server
from tests.service.support import OWNER, YOUNG, wait_until
from tests.service.transports.inference_support import (
    AGES,
    HOMES,
    INFER,
    PREDICT,
    build_raw_request,
    call_grpc,
    send_http,
)

SUBJECT_TENSOR = {"name": "subject_id", "datatype": "BYTES", "shape": [2], "data": ["young", "owner"]}


def list_ages(store, subject_id):
    return [decision.record["age"] for decision in store.decisions.find_by_subject(subject_id)]


def test_every_route_logs_subject_ids(store, server, client):
    async def send_async_calls():
        async with AsyncClient(server.address) as async_client:
            await async_client.predict("credit", YOUNG, subject_id="young")
            return [item async for item in async_client.predict_stream("credit", [OWNER], subject_id="owner")]

    records, subject_ids = [YOUNG, {"age": "invalid"}, OWNER], ["young", "rejected", "owner"]
    asyncio.run(send_async_calls())
    client.predict_batch("credit", records, subject_ids=subject_ids)
    list(client.predict_stream("credit", records, subject_ids=subject_ids))
    send_http(server, PREDICT, {"records": records, "subject_ids": subject_ids})
    send_http(server, INFER, {"inputs": [AGES, HOMES, SUBJECT_TENSOR]})
    client.predict_batch("credit", records, subject_id="both")
    send_http(server, PREDICT, {"records": records, "subject_id": "both"})
    send_http(server, INFER, {"inputs": [AGES, HOMES], "parameters": {"subject_id": "both"}})
    parameters = {"subject_id": {"string_param": "both"}}
    call_grpc(server, "ModelInfer", build_raw_request(bytes([20, 35]), "UINT8", parameters=parameters))
    send_http(server, PREDICT, {"record": YOUNG, "subject_id": "7"})
    send_http(
        server, INFER, {"inputs": [AGES, HOMES, SUBJECT_TENSOR | {"datatype": "INT64", "data": [7, 8]}]}
    )
    wait_until(lambda: store.decisions.count("credit") == 21)
    expected = {"young": [20] * 5, "owner": [35] * 5, "both": [20, 35] * 4, "7": [20, 20], "rejected": []}
    assert {subject_id: list_ages(store, subject_id) for subject_id in expected} == expected


def test_invalid_subject_ids_are_rejected(server, client):
    with pytest.raises(OverloadedError, match="subject id has 513"):
        client.predict("credit", YOUNG, subject_id="x" * 513)
    with pytest.raises(OverloadedError, match="subject id has 513"):
        client.predict_batch("credit", [YOUNG], subject_ids=["x" * 513])
    for options in (
        {"subject_ids": ["a"]},
        {"subject_ids": "ab"},
        {"subject_id": "a", "subject_ids": ["a", "b"]},
    ):
        with pytest.raises(InvalidRequestError, match="subject_id"):
            client.predict_batch("credit", [YOUNG, OWNER], **options)
        with pytest.raises(InvalidRequestError, match="subject_id"):
            list(client.predict_stream("credit", [YOUNG, OWNER], **options))
    assert send_http(server, PREDICT, {"record": YOUNG, "subject_ids": ["a"]})[0] == 400
    for subject_id in (7, "\ud800"):
        assert (
            send_http(server, INFER, {"inputs": [AGES, HOMES], "parameters": {"subject_id": subject_id}})[0]
            == 400
        )


def test_lookup_key_is_subject_id(store, tmp_path):
    url = create_customer_table(f"sqlite:///{tmp_path}/people.db", rows="(7, '35', 'own'), (8, '20', 'own')")
    with start_lookup_server(store, url) as (_, client):
        client.lookup("credit", "7")
        client.lookup_many("credit", ["8", "7"])
    assert store.decisions.erase("7").decision_count == 2
    assert (list_ages(store, "7"), list_ages(store, "8")) == ([], ["20"])
