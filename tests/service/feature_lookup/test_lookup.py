import asyncio
import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest

import rulewood
from rulewood.data.output import Output
from rulewood.errors import OptionError
from rulewood_service import (
    AsyncClient,
    Client,
    ForbiddenError,
    InvalidRequestError,
    KeyNotFoundError,
    OverloadedError,
    PreconditionError,
    Server,
    UnavailableError,
)
from rulewood_service.feature_lookup.settings import CustomerSettings
from rulewood_service.runtime.limits import ServerLimits
from tests.service.process import run_server
from tests.service.support import OWNER, build_cutoff_model, get_metric_values, wait_until
from tests.support.databases import connect_autocommit
from tests.support.public_data import require_public_data


def build_offer_model(age, positive="good"):
    model = build_cutoff_model(age)
    return replace(model, schema=replace(model.schema, positive=positive))


def create_customer_table(url, key_type="INTEGER", rows="(7, '35', 'own')"):
    with connect_autocommit(url) as connection:
        connection.exec_driver_sql(f"CREATE TABLE people (id {key_type}, age VARCHAR(20), home VARCHAR(9))")
        connection.exec_driver_sql(f"INSERT INTO people VALUES {rows}")
    return url


@contextmanager
def start_lookup_server(store, url, limits=None, **settings):
    """Yield a server that reads the `people` table at `url`, and a client of it."""
    customers = CustomerSettings(url, "people", "id", **settings)
    with (
        Server(store, port=0, http_port=0, limits=limits, customers=customers) as server,
        Client(server.address) as client,
    ):
        yield server, client


@pytest.fixture
def customer_url(tmp_path):
    rows = ", ".join(f"({key}, '35', 'own')" for key in range(40))
    return create_customer_table(
        f"sqlite:///{tmp_path}/people 100%25.db", rows=f"{rows}, (99, 'secret', 'own')"
    )


def look_up_rule_ids(client, keys):
    """Return the ID of the matching rule for each key, or the error type if its lookup fails."""
    return [
        result[0].answer.rules[0].id if isinstance(result, list) else type(result)
        for result in client.lookup_many("credit", keys)
    ]


def test_offer_is_omitted_if_a_policy_rule_excludes_the_customer(store, tmp_path):
    rows = "(1, '20', 'own'), (2, '35', 'own'), (3, NULL, 'own')"
    url = create_customer_table(f"sqlite:///{tmp_path}/people.db", rows=rows)
    store.publish("card", build_offer_model(30).with_policy("IF age < 25 THEN decline"))
    store.publish("deposit", build_offer_model(30).with_policy("CUTOFF probability 0.01"))
    with start_lookup_server(store, url) as (server, client):
        results = client.lookup_many(["card", "deposit"], ["1", "2", "3"])
        assert client.lookup("card", "1") == []
        for model_name, expected_count in ("card", 3), ("deposit", 0):
            assert get_metric_values(server, "excluded_offers_total", model=model_name) == [expected_count]
    model_names = [[offer.answer.model for offer in offers] for offers in results]
    assert model_names == [["deposit"], ["card", "deposit"], ["deposit"]]


def test_lookup_matches_predict_on_bank_data_in_postgresql(store, postgres):
    path, url = require_public_data("credit/bank-full.csv.gz"), postgres.create_database()
    bank_table = pl.read_csv(path, separator=";" if pl.read_csv(path, n_rows=0).width == 1 else ",")
    columns = ", ".join(
        f'"{name}" {"TEXT" if dtype == pl.String else "INT"}' for name, dtype in bank_table.schema.items()
    )
    with connect_autocommit(url) as connection:
        connection.exec_driver_sql(f"CREATE TABLE people (id INT PRIMARY KEY, {columns})")
        with connection.connection.cursor().copy("COPY people FROM STDIN CSV") as copy:
            copy.write(bank_table.with_row_index().write_csv(include_header=False))
    keys, expected = range(0, len(bank_table), 46), {}
    for name in ("tree", "bayes"):
        store.publish(name, model := rulewood.train(bank_table, "y", algorithm=name, positive="yes"))
        predictions = model.predict(bank_table[list(keys)])
        expected[name] = predictions[next(column for column in predictions.columns if column.endswith("yes"))]
    with start_lookup_server(store, url) as (_, client):
        results = client.lookup_many(["tree", "bayes"], map(str, keys))
    for row, offers in enumerate(results):
        assert {offer.answer.model: offer.propensity for offer in offers} == pytest.approx(
            {name: probabilities[row] for name, probabilities in expected.items()}, abs=1e-12
        )
        assert offers[0].propensity >= offers[1].propensity
    assert {offers[0].answer.model for offers in results} == {"tree", "bayes"}


def test_integer_key_matches_only_in_canonical_form(store, store_url, tmp_path):
    url = store_url.replace("store.db", "people.db")
    create_customer_table(
        url,
        "BIGINT",
        "(7, '35', 'own'), (0, '20', 'own'), (-7, '35', 'rent'), (8, '1', 'own'), (8, '2', 'own')",
    )
    unmatched_keys = ["007", "7 ", " 7", "7.0", "+7", "7x", "٧", "-0", "", "x", "9" * 20, "7 OR 1=1", "7\n"]
    with start_lookup_server(store, url) as (_, client):
        assert look_up_rule_ids(client, ["7", "0", "8", "-7", "7"]) == [3, 1, PreconditionError, 2, 3]
        assert look_up_rule_ids(client, unmatched_keys) == [KeyNotFoundError] * len(unmatched_keys)


@pytest.mark.parametrize("key_type", ["VARCHAR(9)", "CHAR(9)"])
def test_text_key_matches_exactly_and_rows_are_not_cached(store, store_url, key_type):
    url = store_url.replace("store.db", "people.db")
    create_customer_table(
        url,
        key_type,
        "('7', '35', 'own'), ('007', '20', 'own'), ('ab', '35', 'rent'), ('AB', '20', 'own'), ('?', '1', '')",
    )
    unmatched_keys = ["07", "7 ", "Ab", "áb", "😀", "7\0", "a%", "' OR ''='", ""]
    with start_lookup_server(store, url, customer_connections=1) as (_, client):
        rule_ids = look_up_rule_ids(client, ["7", "007", "ab", "AB", *unmatched_keys])
        assert rule_ids == [3, 1, 2, 1] + [KeyNotFoundError] * len(unmatched_keys)
        with connect_autocommit(url) as connection:
            connection.exec_driver_sql("UPDATE people SET age = '20'")
        assert look_up_rule_ids(client, ["7"]) == [1]


def test_lookup_ranks_offers_applies_overrides_and_rejects_invalid_requests(store, customer_url):
    store.publish("loan", build_offer_model(40))
    store.publish("card", build_offer_model(30))
    frame = pl.DataFrame({"age": range(60), "y": ["no"] * 45 + ["yes"] * 15})
    store.publish(
        "near", rulewood.train(frame, "y", algorithm="mbr", references="balanced", positive="yes", k=3)
    )
    with start_lookup_server(store, customer_url, ServerLimits(lookup_keys=3)) as (server, client):
        offers = client.lookup(["loan", "card"], "7")
        assert [(offer.answer.model, offer.propensity) for offer in offers] == [
            ("card", 0.875),
            ("loan", 0.25),
        ]
        assert len({offer.answer.decision_id for offer in offers} - {None}) == 2
        assert sum(get_metric_values(server, "predictions_total", model="card")) == 1
        assert client.lookup("card", "99", {"age": 20})[0].propensity == 0.25
        assert client.lookup("near", "7")[0].propensity is None
        for error_type, message, arguments in [
            (PreconditionError, "no declared positive", (["card", "credit"], "7")),
            (PreconditionError, "base rate", (["card", "near"], "7")),
            (
                PreconditionError,
                "^card cannot read this customer's stored 'age'. It must be[a-z: ]*.$",
                ("card", "99"),
            ),
            (InvalidRequestError, "'old' is not a number", ("card", "7", {"age": "old"})),
            (InvalidRequestError, "at least one", ([], "7")),
            (InvalidRequestError, "is a string", ("card", 7)),
            (KeyNotFoundError, "'50'", ("card", "50")),
        ]:
            with pytest.raises(error_type, match=message):
                client.lookup(*arguments)
        with pytest.raises(OverloadedError, match="4 keys"):
            client.lookup_many("card", list("1234"))

        async def look_up_async():
            async with AsyncClient(server.address) as async_client:
                return await async_client.lookup(["loan", "card"], "7"), await async_client.lookup_many(
                    ["loan", "card"], ["7"]
                )

        assert asyncio.run(look_up_async()) == (offers, [offers])


def test_documented_node_client_matches_python_client(store, tmp_path):
    if not all(map(shutil.which, ("grpcurl", "npm", "node"))):
        pytest.skip("grpcurl or Node.js is not installed")
    balances = pl.DataFrame({"balance": range(0, 4000, 10)})
    for name, is_buyer in (("deposit", pl.col("balance") > 2000), ("card", pl.col("balance") < 2000)):
        store.publish(name, rulewood.train(balances.with_columns(y=is_buyer), "y", positive="true"))
    Output(url := f"sqlite:///{tmp_path}/crm.db", "people").write([pl.DataFrame({"id": 1042, "balance": 5})])
    page = (Path(__file__).parents[3] / "docs/operations/lookup.md").read_text("utf-8")
    with start_lookup_server(store, url) as (server, client):
        code_blocks = dict(
            re.findall(r"```(js|sh)\n(.*?)```", page.replace("127.0.0.1:50051", server.address), re.S)
        )
        (tmp_path / "lookup.js").write_text(code_blocks["js"])
        (tmp_path / "package.json").write_text("{}")  # Otherwise npm may install into a parent directory.
        stdout = subprocess.check_output(
            ["bash", "-ec", code_blocks["sh"]], cwd=tmp_path, text=True, timeout=120
        )
        best_offer = client.lookup(["deposit", "card"], "1042", {"balance": 2500})[0]
    offer_line, error_line = stdout.splitlines()
    assert offer_line.split()[:2] == ["1042", "deposit"]
    assert float(offer_line.split()[2]) == best_offer.propensity
    assert error_line == "1043 No customer has the key '1043'."


def test_customer_key_is_used_as_routing_key(store, customer_url):
    store.publish("credit", build_cutoff_model(40))
    store.start_challenge("credit@2", 0.5)
    keys = list(map(str, range(40)))
    with start_lookup_server(store, customer_url) as (_, client):
        versions = [offers[0].answer.version for offers in client.lookup_many("credit", keys)]
        assert versions == [client.predict("credit", OWNER, routing_key=key).version for key in keys]
        assert set(versions) == {1, 2}


def test_invalid_customer_settings_fail_startup(store, customer_url, tmp_path):
    for settings, message in [
        ((customer_url, "peple", "id"), "Did you mean 'people'"),
        ((customer_url, "people", "ID"), "Did you mean 'id'"),
        ((customer_url, "people"), "needs all of"),
        ((f"sqlite:///{tmp_path}/absent.db", "people", "id"), "cannot be read"),
    ]:
        with pytest.raises(OptionError, match=message):
            Server(store, port=0, http_port=0, customers=CustomerSettings(*settings)).__enter__()
    assert not (tmp_path / "absent.db").exists()


def test_slow_or_unavailable_customer_database_does_not_block_predict(store, postgres):
    url = create_customer_table(postgres.create_database())
    with start_lookup_server(store, url, ServerLimits(slow_calls=4), customer_timeout=4) as (_, client):
        assert look_up_rule_ids(client, ["7"]) == [3]
        with connect_autocommit(url) as connection, ThreadPoolExecutor(12) as pool:
            connection.exec_driver_sql("BEGIN; LOCK TABLE people")
            start_time = time.monotonic()
            futures = [pool.submit(client.lookup, "credit", "7") for _ in range(12)]
            wait_until(lambda: sum(future.done() for future in futures) >= 8)
            assert client.predict("credit", OWNER).prediction == "good"
            assert not all(future.done() for future in futures)
            error_types = [type(future.exception()) for future in futures]
            assert (error_types.count(UnavailableError), error_types.count(OverloadedError)) == (4, 8)
            assert time.monotonic() - start_time < 12
        assert look_up_rule_ids(client, ["7"]) == [3]
        postgres.stop()
        with pytest.raises(UnavailableError, match="customer database"):
            client.lookup("credit", "7")
        assert client.predict("credit", OWNER).prediction == "good"
        postgres.start()
        assert [look_up_rule_ids(client, ["7"]) for _ in range(8)] == [[3]] * 8


def test_workers_read_customer_url_and_tokens_from_environment(store, url, customer_url, tmp_path):
    tokens = "".join(
        f'[{permission}]\ntoken = "{permission * 4}"\nmodels = ["*"]\ncalls = ["{permission}"]\n'
        for permission in ("lookup", "predict")
    )
    environment = os.environ | {"RULEWOOD_CUSTOMERS": customer_url, "RULEWOOD_TOKENS": tokens}
    flags = "--workers", 1, "--customer-table", "people", "--customer-key", "id"
    with run_server(url, tmp_path, *flags, env=environment) as server:
        with Client(server.address, token="lookup" * 4) as client:
            assert look_up_rule_ids(client, ["7"]) == [3]
        with Client(server.address, token="predict" * 4) as client, pytest.raises(ForbiddenError):
            client.lookup("credit", "7")
        if (maps_path := Path(f"/proc/{server.get_worker_pids()[0]}/maps")).exists():
            assert "polars" not in maps_path.read_text()
