"""Store URLs, database drivers and schema migration."""

import socket
import subprocess
import sys
import traceback

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect

from rulewood_store import NotFoundError, Store, StoreError, StoreUnavailableError
from rulewood_store.database import tables
from rulewood_store.database.migrations import REVISION_TABLE
from tests.store.samples import SAMPLES, create_simple_model
from tests.support.databases import connect_autocommit

SECRET = "hunter2"


def test_migration_creates_declared_tables_and_preserves_user_tables(store, store_url):
    with connect_autocommit(store_url) as connection:
        connection.exec_driver_sql("CREATE TABLE alembic_version (version_num VARCHAR(32))")
        connection.exec_driver_sql("INSERT INTO alembic_version VALUES ('theirs')")
        assert store.versions() == []
        assert inspect(connection).get_table_names() == ["alembic_version"]
        store.publish("credit", create_simple_model())
        context = MigrationContext.configure(connection, opts={"version_table": REVISION_TABLE})
        differences = compare_metadata(context, tables.metadata)
        assert [(change, table.name) for change, table in differences] == [
            ("remove_table", "alembic_version")
        ]
        for name, table in tables.metadata.tables.items():
            assert name.startswith("rulewood_")
            primary_key = inspect(connection).get_pk_constraint(name)["constrained_columns"]
            assert primary_key == table.primary_key.columns.keys()
        connection.exec_driver_sql(f"UPDATE {REVISION_TABLE} SET version_num = '9999'")
    with Store(store_url) as older_store, pytest.raises(StoreError, match=r"9999.*Upgrade Rulewood"):
        older_store.load("credit")


def test_url_precedence_is_argument_then_environment_then_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RULEWOOD_STORE", "sqlite:///other.db")
    assert Store("sqlite:///given.db").location == "sqlite:///given.db"
    assert Store().location == "sqlite:///other.db"
    monkeypatch.delenv("RULEWOOD_STORE")
    with Store() as reader, Store() as writer:
        assert (reader.versions(), reader.aliases()) == ([], {})
        for operation in (reader.load, reader.promote, reader.rollback, reader.history):
            with pytest.raises(NotFoundError):
                operation("credit")
        assert list(tmp_path.iterdir()) == []
        writer.publish("credit", create_simple_model())
        assert reader.aliases() == {("credit", "live"): 1}
    assert list(tmp_path.iterdir()) == [tmp_path / "rulewood.db"]


def test_url_scheme_aliases_open_same_database(database_server):
    url = database_server.create_database()
    with (
        Store(url) as store,
        Store(url.replace("postgresql:", "postgres:").replace("mariadb:", "mysql:")) as alias_store,
    ):
        assert [store.publish("credit", create_simple_model())] == alias_store.versions()


def test_password_is_redacted_from_errors_and_repr(database_server):
    database_server.start()
    scheme, address = database_server.scheme, f"127.0.0.1:{database_server.port}"
    for url in [
        f"{scheme}://rulewood:{SECRET}@{address}/db",
        f"{scheme}://rulewood@{address}/db?password={SECRET}",
        f"{scheme}://rulewood:{SECRET}@{address}/db?no_such_option=1",
        f"{scheme}://rulewood:a@{SECRET}@{address}/db",
        f"{scheme}://rulewood:{SECRET}/db",
        f"{scheme}+nodriver://rulewood:{SECRET}@{address}/db",
        f"{scheme}:/rulewood:{SECRET}@{address}/db",
        f"oracle://rulewood:{SECRET}@{address}/db",
    ]:
        with pytest.raises(StoreError) as raised:
            Store(url).aliases()
        assert SECRET not in "".join(traceback.format_exception(raised.value))
    assert repr(Store(f"{scheme}://me:{SECRET}@{address}/db")) == f"<Store at {scheme}://me:***@{address}/db>"


@pytest.mark.parametrize(("scheme", "driver"), [("postgresql", "psycopg"), ("mysql", "pymysql")])
def test_connection_to_unresponsive_server_times_out(scheme, driver):
    pytest.importorskip(driver)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(StoreUnavailableError, match="time"),
    ):
        Store(f"{scheme}://me@127.0.0.1:{listener.getsockname()[1]}/db?connect_timeout=1").aliases()


@pytest.mark.parametrize(
    ("scheme", "driver", "extra"), [("postgres", "psycopg", "postgres"), ("mariadb", "pymysql", "mysql")]
)
def test_missing_driver_error_names_package_extra(scheme, driver, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, driver, None)
    with pytest.raises(StoreError, match=rf"rulewood\[{extra}\]"):
        Store(f"{scheme}://127.0.0.1/db")


def test_non_database_file_is_not_modified(tmp_path):
    path = tmp_path / "loans.csv"
    path.write_text("age,outcome\n" * 50)
    with pytest.raises(StoreError, match=r"loans\.csv.*not a database"):
        Store(f"sqlite:///{path}").publish("credit", create_simple_model())
    assert path.read_text() == "age,outcome\n" * 50


def test_loading_does_not_import_alembic_or_dataframe_libraries(tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    with Store(url) as store:
        for create_sample in SAMPLES:
            store.publish(create_sample.__name__, create_sample())
    script = (
        "import sys, rulewood_store; store = rulewood_store.Store(sys.argv[1]);"
        "print(len([store.load(str(version)) for version in store.versions()]));"
        "print({'alembic', 'polars', 'pandas', 'sklearn'} & set(sys.modules))"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script, url], text=True)
    assert stdout.split() == [str(len(SAMPLES)), "set()"]
