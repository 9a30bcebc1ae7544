"""A journal file is shipped to the store that it names, whatever the URL, and to no other."""

import gzip
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from rulewood_service.decision_log.directories import resolve_journal_directory
from rulewood_service.decision_log.shipper import JournalShipper
from rulewood_store import Store
from tests.service.decision_log.support import on_sqlite, send_prediction, start_service, train_lending_model
from tests.support.databases import connect_autocommit

RELEASE = Path(__file__).parents[2] / "store/frozen/0.1.0"


@pytest.fixture(autouse=True)
def state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("RULEWOOD_JOURNAL", raising=False)


@contextmanager
def start_without_shipping(store, journal):
    with start_service(store, journal, sync=False) as service:
        service.log._shipper.ship_files = lambda *_: None
        yield service


def leave_decision(store, journal):
    """Leave one decision of `store` unshipped in `journal`, and return its id."""
    with start_without_shipping(store, journal) as service:
        return send_prediction(service).decision_id


def ship_journal(url, journal):
    """Ship as a new server would, and return the store's decision count."""
    with Store(url) as store:
        JournalShipper(store, resolve_journal_directory(store, journal)).ship_files()
        return store.decisions.count("credit")


@pytest.mark.parametrize("store_url", ["sqlite", "postgres", "mariadb"], indirect=True)
@pytest.mark.parametrize("is_default", [True, False])
def test_changed_url_strands_nothing(store, journal, is_default):
    directory = None if is_default else journal
    leave_decision(store, directory)
    option = "timeout=10" if store.path else "connect_timeout=10"
    assert ship_journal(f"{store.url.replace('127.0.0.1', 'localhost')}?{option}", directory) == 1


@on_sqlite
def test_stores_that_share_a_directory_get_only_their_own_entries(store, journal, tmp_path):
    with Store(f"sqlite:///{tmp_path}/other.db") as other:
        other.publish("credit", train_lending_model())
        own_id, other_id = leave_decision(store, journal), leave_decision(other, journal)
        assert (ship_journal(store.url, journal), ship_journal(other.url, journal)) == (1, 1)
        assert store.decisions.find(own_id)
        assert other.decisions.find(other_id)


@on_sqlite
def test_copy_gets_entries_only_when_restored_in_place(store, journal, tmp_path):
    backup = shutil.copy(store.path, tmp_path / "backup.db")
    leave_decision(store, journal)
    assert ship_journal(f"sqlite:///{backup}", journal) == 0
    backup.replace(store.path)
    assert ship_journal(store.url, journal) == 1


@on_sqlite
def test_moved_file_gets_its_entries(store, journal, tmp_path):
    leave_decision(store, journal)
    assert ship_journal(f"sqlite:///{store.path.rename(tmp_path / 'moved.db')}", journal) == 1


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
def test_cloned_database_and_running_server_keep_their_entries(store, postgres):
    store.close()
    name = store.url.rpartition("/")[2]
    with connect_autocommit(postgres.get_url(postgres.admin_database)) as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}_clone TEMPLATE {name}")
    with start_without_shipping(store, None) as service:
        send_prediction(service)
        service.log._ship_journal()
        assert ship_journal(f"{store.url}?connect_timeout=10", None) == 0
    assert (ship_journal(f"{store.url}_clone", None), ship_journal(store.url, None)) == (0, 1)


@on_sqlite
def test_earlier_store_has_an_id_without_an_upgrade(store, journal, tmp_path):
    (path := tmp_path / "earlier.db").write_bytes(gzip.decompress((RELEASE / "store.db.gz").read_bytes()))
    original_bytes = path.read_bytes()
    with Store(f"sqlite:///{path}") as earlier:
        earlier.decisions.refresh_identity()
        store.decisions.refresh_identity()
        assert earlier.decisions.identity.store_id != store.decisions.identity.store_id
        initial_count = earlier.decisions.count("credit")
        leave_decision(store, journal)
        assert ship_journal(earlier.url, journal) == initial_count
        assert path.read_bytes() == original_bytes
        shutil.copytree(RELEASE / "journal", resolve_journal_directory(earlier, None))
        assert ship_journal(earlier.url, None) == 2 * initial_count


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
def test_file_without_id_in_another_default_directory_needs_a_known_writer(store):
    with start_without_shipping(store, None) as service:
        for _ in range(2):
            send_prediction(service)
            service.log._ship_journal()
    paths = sorted(resolve_journal_directory(store, None).iterdir())
    first, second = (path.rename(path.with_suffix("").with_suffix(".journal")) for path in paths)
    changed_url = f"{store.url}?connect_timeout=10"
    assert ship_journal(changed_url, None) == 0
    held_path = second.rename(second.with_suffix(".held"))
    assert (ship_journal(store.url, None), first.exists()) == (1, False)
    held_path.rename(second)
    assert ship_journal(changed_url, None) == 2
