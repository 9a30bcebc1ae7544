import pytest

from rulewood_service import Client, PreconditionError, Server, UnavailableError
from rulewood_service.feature_lookup.settings import CustomerSettings
from tests.support.databases import connect_autocommit

_FAILING_AGE = {
    "sqlite": "CASE WHEN id = 2 THEN json_extract('1', age) ELSE age END",
    "postgresql": "CAST(age AS INTEGER)",
    "mariadb": "IF(id = 2, ~0 + LENGTH(age), age)",
    "mysql": "CAST(CAST(age AS JSON) AS SIGNED)",
}


def create_failing_view(url):
    with connect_autocommit(url) as connection:
        connection.exec_driver_sql("CREATE TABLE raw (id INTEGER, age VARCHAR(20), home VARCHAR(9))")
        connection.exec_driver_sql(
            "INSERT INTO raw VALUES (1, '20', 'own'), (2, 'secret', 'own'), (3, '40', 'own')"
        )
        age_sql = _FAILING_AGE[url.partition(":")[0]]
        connection.exec_driver_sql(f"CREATE VIEW people AS SELECT id, {age_sql} AS age, home FROM raw")


def test_row_that_view_cannot_compute_fails_alone_and_is_not_logged(store, store_url, caplog):
    create_failing_view(store_url)
    with (
        Server(store, port=0, http_port=0, customers=CustomerSettings(store_url, "people", "id")) as server,
        Client(server.address) as client,
    ):
        first, second, third = client.lookup_many("credit", ["1", "2", "3"])
    assert (first[0].answer.prediction, third[0].answer.prediction) == ("bad", "good")
    assert isinstance(second, PreconditionError)
    assert "secret" not in caplog.text + str(second)


def test_other_database_error_is_logged_without_its_message(store, postgres, caplog):
    url = postgres.create_database()
    with connect_autocommit(url) as connection:
        connection.exec_driver_sql("CREATE TABLE raw AS SELECT 1 AS id, 'secret'::text AS age, 'own' AS home")
        connection.exec_driver_sql("CREATE VIEW people AS SELECT id, age::regclass AS age, home FROM raw")
    with (
        Server(store, port=0, http_port=0, customers=CustomerSettings(url, "people", "id")) as server,
        Client(server.address) as client,
        pytest.raises(UnavailableError) as raised,
    ):
        client.lookup("credit", "1")
    assert "42P01" in caplog.text
    assert "secret" not in caplog.text + str(raised.value)
