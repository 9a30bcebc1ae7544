from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from rulewood_service import Client, ModelNotFoundError, Server, ServiceError, UnavailableError
from rulewood_store import Store
from tests.service.support import OWNER, build_cutoff_model, get_metric_values, wait_until, with_limits
from tests.support.databases import connect_autocommit


def test_promotion_is_served_within_two_seconds_without_failed_calls(store, client):
    def call_until_swapped():
        wait_until(lambda: client.predict("credit", OWNER).version == 2)

    store.publish("credit", build_cutoff_model(40))
    assert client.predict("credit", OWNER).prediction == "good"
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(call_until_swapped) for _ in range(4)]
        store.promote("credit@2")
        wait_until(lambda: client.predict("credit", OWNER).prediction == "bad", timeout_seconds=2)
        for future in futures:
            future.result()
    store.rollback("credit")
    wait_until(lambda: client.predict("credit@live", OWNER).version == 1, timeout_seconds=2)


def test_new_model_is_served_immediately_after_publish(url, client):
    with pytest.raises(ModelNotFoundError):
        client.predict("fresh", OWNER)
    with Store(url) as other_store:
        other_store.publish("fresh", build_cutoff_model(40))
    assert client.predict("fresh", OWNER).prediction == "bad"


def test_model_not_found_error_omits_store_path(tmp_path):
    with (
        Server(Store(f"sqlite:///{tmp_path}/secret.db"), port=0, http_port=0) as server,
        Client(server.address) as client,
        pytest.raises(ModelNotFoundError) as exc_info,
    ):
        client.predict("credit", OWNER)
    assert "secret" not in str(exc_info.value)


@with_limits(spare_versions=2)
def test_pinned_versions_are_evicted_in_lru_order(store, server, client):
    for age in (31, 32, 33):
        store.publish("credit", build_cutoff_model(age))
    assert [client.predict(f"credit@{version}", OWNER).version for version in (2, 3, 2, 4)] == [2, 3, 2, 4]
    assert [
        version for version in "1234" if get_metric_values(server, "loaded_version", version=version)
    ] == ["1", "2", "4"]
    assert client.predict("credit@3", OWNER).version == 3


def test_previous_version_is_served_when_live_version_is_tampered(url, store, server, client):
    store.publish("credit", build_cutoff_model(40))
    with connect_autocommit(url) as connection:
        version_id_query = "(SELECT id FROM rulewood_versions WHERE number = 2)"
        assert connection.exec_driver_sql(
            f"UPDATE rulewood_conditions SET high = 18 WHERE version_id = {version_id_query}"
        ).rowcount
        connection.exec_driver_sql("UPDATE rulewood_aliases SET number = 2")
    wait_until(lambda: get_metric_values(server, "reload_failures_total", model="credit") != [0])
    assert client.predict("credit", OWNER).version == 1
    assert get_metric_values(server, "serving_version", model="credit", alias="live") == [1]
    with pytest.raises(ServiceError, match="credit@2") as exc_info:
        client.predict("credit@2", OWNER)
    assert exc_info.value.code is grpc.StatusCode.DATA_LOSS
    store.publish("credit", build_cutoff_model(50), promote=True, force=True)
    wait_until(lambda: client.predict("credit", OWNER).version == 3)


def test_loaded_model_is_served_during_database_outage(postgres):
    with Store(postgres.create_database()) as store:
        for age in (30, 40):
            store.publish("credit", build_cutoff_model(age))
        with Server(store, port=0, http_port=0) as server, Client(server.address) as client:
            postgres.stop()
            wait_until(lambda: get_metric_values(server, "store_up") == [0])
            assert client.predict("credit", OWNER).version == 1
            with pytest.raises(UnavailableError) as exc_info:
                client.predict("credit@2", OWNER)
            assert str(postgres.port) not in str(exc_info.value)
            postgres.start()
            wait_until(lambda: get_metric_values(server, "store_up") == [1])
            store.promote("credit@2")
            wait_until(lambda: client.predict("credit", OWNER).version == 2)
