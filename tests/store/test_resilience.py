"""Concurrent access, process crashes and database outages."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest
from sqlalchemy import select

from rulewood_store import Store, StoreUnavailableError
from rulewood_store.database import tables
from tests.store.samples import create_simple_model
from tests.support.databases import connect_autocommit

SCRIPT_PRELUDE = """
import os, signal, sys
from sqlalchemy import Engine, event
from rulewood_store import Store
from tests.store.samples import create_mbr_model, create_simple_model
store = Store(sys.argv[1])
"""
PUBLISH_SCRIPT = """
import rulewood_store.database.migrations.upgrade
print(flush=True)
sys.stdin.read()
for _ in range(3):
    store.publish("credit", create_simple_model())
"""
CRASH_SCRIPT = """
@event.listens_for(Engine, "after_cursor_execute")
def kill_process(connection, cursor, statement, *_):
    if sys.argv[2] in statement:
        os.kill(os.getpid(), signal.SIGKILL)
store.publish("credit", create_mbr_model(), promote=True, force=True)
"""


def spawn_script(script, *arguments):
    command = [sys.executable, "-c", SCRIPT_PRELUDE + script, *arguments]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
    )


def test_concurrent_processes_create_store_and_publish(store, store_url):
    processes = [spawn_script(PUBLISH_SCRIPT, store_url) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait(60) for process in processes] == [0, 0, 0]
    assert [version.number for version in store.versions()] == list(range(1, 10))
    assert [change.number for change in store.history("credit")] == [1]


def test_store_is_thread_safe(store):
    def publish_and_promote(threshold):
        version = store.publish("credit", create_simple_model(float(threshold)))
        store.promote(str(version))
        assert store.load(str(version)).body == create_simple_model(float(threshold)).body
        return version.number

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(publish_and_promote, range(18))) == list(range(1, 19))
    history = store.history("credit")
    assert len(history) == 19
    assert all(later.previous == earlier.number for earlier, later in pairwise(history))


def test_killed_publisher_leaves_store_unchanged(store, store_url):
    def fetch_all_rows():
        with connect_autocommit(store_url) as connection:
            return {
                name: connection.execute(select(table)).all()
                for name, table in tables.metadata.tables.items()
            }

    # Kill the process between the CREATE TABLE statements.
    assert spawn_script(CRASH_SCRIPT, store_url, "rulewood_rule_classes").wait(60) == -signal.SIGKILL
    assert store.versions() == []
    store.publish("credit", create_simple_model())
    original_rows = fetch_all_rows()
    assert spawn_script(CRASH_SCRIPT, store_url, "INSERT INTO rulewood_moves").wait(60) == -signal.SIGKILL
    assert fetch_all_rows() == original_rows
    assert store.publish("credit", create_simple_model()).number == 2


def test_store_reconnects_after_server_restart(database_server):
    with (
        Store(database_server.create_database()) as store,
        Store(database_server.create_database()) as idle_store,
    ):
        store.publish("credit", create_simple_model())
        idle_store.publish("credit", create_simple_model())
        database_server.stop()
        for operation in (
            store.aliases,
            lambda: store.load("credit"),
            lambda: store.publish("credit", create_simple_model()),
        ):
            with pytest.raises(StoreUnavailableError, match=str(database_server.port)) as raised:
                operation()
            assert database_server.password not in str(raised.value)
        database_server.start()
        assert store.aliases() == idle_store.aliases() == {("credit", "live"): 1}


def test_removed_sqlite_file_raises_unavailable_error(tmp_path):
    path = tmp_path / "store.db"
    with Store(f"sqlite:///{path}") as store:
        store.publish("credit", create_simple_model())
        path.rename(tmp_path / "away")
        with pytest.raises(StoreUnavailableError, match="file is gone"):
            store.aliases()
        (tmp_path / "away").rename(path)
        assert store.aliases() == {("credit", "live"): 1}
