"""Shipping recovers from errors, and shutdown neither hangs nor loses a decision."""

import threading
from unittest.mock import Mock

import pytest

from rulewood_service.decision_log.shipper import JournalShipper
from rulewood_service.errors import UnavailableError
from tests.service.decision_log.support import on_sqlite, send_prediction, start_service
from tests.service.support import wait_until


@on_sqlite
def test_call_after_shutdown_is_rejected_and_opens_no_file(store, journal):
    with start_service(store, journal) as service:
        send_prediction(service)
    with pytest.raises(UnavailableError, match="stopping"):
        send_prediction(service)
    assert (store.decisions.count("credit"), list(journal.iterdir())) == (1, [])


@on_sqlite
def test_next_server_ships_decisions_after_store_hangs_at_shutdown(store, journal, monkeypatch, caplog):
    release = threading.Event()

    def block_append(*_):
        release.wait(60)
        raise ConnectionError

    with monkeypatch.context() as patch:
        patch.setattr("rulewood_service.decision_log.shipper._SHUTDOWN_STALL_TIMEOUT_SECONDS", 0.2)
        patch.setattr(type(store.decisions), "append_entries", block_append)
        with start_service(store, journal) as service:
            decision_id = send_prediction(service).decision_id
        assert "for the next server" in caplog.text
        release.set()
    with start_service(store, journal):
        wait_until(lambda: store.decisions.find(decision_id))


@on_sqlite
def test_shipping_resumes_after_file_descriptor_exhaustion(store, journal, monkeypatch, caplog):
    with start_service(store, journal) as service:
        with monkeypatch.context() as patch:
            patch.setattr(
                JournalShipper,
                "_list_candidate_files",
                list_files := Mock(side_effect=OSError(24, "Too many open files")),
            )
            wait_until(lambda: list_files.call_count > 1)
        decision_id = send_prediction(service).decision_id
        wait_until(lambda: store.decisions.find(decision_id))
    assert caplog.text.count("keeps trying") == 1
