"""The store and Lookup leave no session state behind a transaction-mode pooler."""

from contextlib import ExitStack

from rulewood_service import Client, Server
from rulewood_service.feature_lookup.settings import CustomerSettings
from rulewood_store import Store
from tests.service.support import build_cutoff_model
from tests.support.databases import connect_autocommit

_SESSION_STATE = """
SELECT (SELECT COUNT(*) FROM pg_prepared_statements),
       (SELECT string_agg(name, ', ') FROM pg_settings
        WHERE source = 'session' AND name !~ '^(client_encoding|application_name|transaction_)')
"""


def test_pooled_connections_keep_no_settings_or_prepared_statements(pgbouncer):
    url = pgbouncer.create_database()
    with connect_autocommit(url) as connection:
        connection.exec_driver_sql("CREATE TABLE customers AS SELECT 7 AS id, 20.5 AS age, 'own' AS home")
    with Store(url) as store, ExitStack() as stack:
        store.publish("credit", build_cutoff_model(30))
        server = stack.enter_context(
            Server(store, port=0, http_port=0, customers=CustomerSettings(url, "customers", "id"))
        )
        client = stack.enter_context(Client(server.address))
        # psycopg prepares a statement on its sixth use, by default.
        for _ in range(12):
            store.load("credit")
            assert client.lookup("credit", "7")[0].answer.prediction == "bad"
        with connect_autocommit(url) as connection:
            for _ in range(12):
                assert connection.exec_driver_sql(_SESSION_STATE).one() == (0, None)
                connection.exec_driver_sql("UPDATE customers SET age = age + 1")


def test_floats_are_exact_when_the_database_rounds_by_default(pgbouncer):
    url = pgbouncer.create_database()
    with connect_autocommit(pgbouncer.get_url("postgres")) as connection:
        connection.exec_driver_sql(f"ALTER DATABASE {url.rpartition('/')[2]} SET extra_float_digits = -5")
    model = build_cutoff_model(0.1 + 0.2)
    with Store(url) as store:
        store.publish("credit", model)
        assert store.load("credit").rule_set.rules == model.rule_set.rules
