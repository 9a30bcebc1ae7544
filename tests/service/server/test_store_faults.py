"""A server whose store is unloadable, restored, locked or hung."""

import os
import shutil
import signal
import sqlite3
import time
from contextlib import closing, contextmanager, suppress

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from rulewood.utils.database_timeouts import set_response_timeout
from rulewood_service import Client, ModelNotFoundError, Server, UnavailableError
from rulewood_service.runtime.limits import ServerLimits
from rulewood_store import Store, StoreUnavailableError
from tests.service.feature_lookup.test_lookup import (
    build_offer_model,
    create_customer_table,
    start_lookup_server,
)
from tests.service.support import OWNER, build_cutoff_model, fetch_http, get_metric_values, wait_until
from tests.support.databases import connect_autocommit


def get_readiness(server):
    with grpc.insecure_channel(server.address) as channel:
        grpc_status = HealthStub(channel).Check(HealthCheckRequest(), timeout=5).status
    return fetch_http(server.http_address, "/v2/health/ready")[0], grpc_status


@contextmanager
def suspend_processes(pids):
    try:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def list_backend_pids(url):
    query = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    with connect_autocommit(url) as connection:
        return connection.exec_driver_sql(query).scalars().all()


def test_server_is_not_ready_until_a_model_loads(store, url):
    with connect_autocommit(url) as connection:
        connection.exec_driver_sql("UPDATE rulewood_conditions SET high = 18")
    with Server(store, port=0, http_port=0) as server:
        assert get_readiness(server) == (503, HealthCheckResponse.NOT_SERVING)
        store.publish("other", build_cutoff_model(40))
        wait_until(lambda: get_readiness(server) == (200, HealthCheckResponse.SERVING))


def test_server_with_empty_store_is_ready(url):
    with Server(Store(url), port=0, http_port=0) as server:
        assert get_readiness(server) == (200, HealthCheckResponse.SERVING)


@pytest.mark.parametrize("reference", ["credit", "credit@2"])
def test_reused_version_number_is_reloaded_after_restore(store, client, tmp_path, reference):
    backup_path = shutil.copy(store.path, tmp_path / "backup.db")
    with Store(f"sqlite:///{backup_path}") as backup:
        backup.publish("credit", build_cutoff_model(20), promote=reference == "credit")
    store.publish("credit", build_cutoff_model(40), promote=reference == "credit")
    wait_until(lambda: client.predict(reference, OWNER).prediction == "bad")
    assert store.decisions.model("credit", 2).body == build_cutoff_model(40).body
    backup_path.replace(store.path)
    wait_until(lambda: client.predict(reference, OWNER).prediction == "good")
    assert client.predict(reference, OWNER).version == 2
    assert store.decisions.model("credit", 2).body == build_cutoff_model(20).body


def test_version_absent_from_restored_store_is_unloaded(store, server, client, tmp_path):
    backup_path = shutil.copy(store.path, tmp_path / "backup.db")
    store.publish("credit", build_cutoff_model(40))
    assert client.predict("credit@2", OWNER).version == 2
    backup_path.replace(store.path)
    wait_until(lambda: not get_metric_values(server, "loaded_version", version="2"))
    with pytest.raises(ModelNotFoundError):
        client.predict("credit@2", OWNER)


def test_list_models_answers_while_sqlite_reader_blocks_shipping(store, server):
    with closing(sqlite3.connect(store.path)) as reader, Client(server.address, timeout=2) as client:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM rulewood_versions").fetchall()
        client.predict("credit", OWNER)
        deadline = time.monotonic() + 1.5
        while time.monotonic() < deadline:
            assert len(client.models()) == 1
        assert store.decisions.count("credit") == 0
    wait_until(lambda: store.decisions.count("credit"))


def test_rollback_is_served_and_logged_while_backends_are_stopped(postgres):
    url, limits = postgres.create_database(), ServerLimits(store_timeout_seconds=1.5)
    with Store(url) as store, Store(url) as operator_store:
        for age in (30, 40):
            store.publish("credit", build_cutoff_model(age), promote=True)
        with (
            Server(store, port=0, http_port=0, limits=limits) as server,
            Client(server.address) as client,
            suspend_processes(list_backend_pids(url)),
        ):
            wait_until(lambda: get_metric_values(server, "store_up") == [0])
            operator_store.rollback("credit")
            wait_until(lambda: client.predict("credit", OWNER).version == 1)
            decision_id = client.predict("credit", OWNER).decision_id
            wait_until(lambda: operator_store.decisions.find(decision_id))
            wait_until(lambda: get_metric_values(server, "store_up") == [1])


def test_store_call_times_out_while_mariadb_is_stopped(mariadb):
    with Store(mariadb.create_database()) as store:
        store.publish("credit", build_cutoff_model(30))
        start_time = time.monotonic()
        with (
            suspend_processes([mariadb._process.pid]),
            set_response_timeout(0.2),
            pytest.raises(StoreUnavailableError),
        ):
            store.aliases()
        assert time.monotonic() - start_time < 3
        assert store.aliases() == {("credit", "live"): 1}


def test_lookup_reconnects_while_its_backend_is_stopped(store, postgres):
    def is_lookup_answered():
        with suppress(UnavailableError):
            return bool(client.lookup("offer", "7"))

    url = create_customer_table(postgres.create_database())
    store.publish("offer", build_offer_model(30))
    with start_lookup_server(store, url, customer_timeout=0.3, customer_connections=1) as (_, client):
        wait_until(is_lookup_answered)
        with suspend_processes(list_backend_pids(url)):
            assert not is_lookup_answered()
            wait_until(is_lookup_answered)
