"""No response is sent before its decision would survive a power cut."""

import errno
import fcntl
import json
import os
import sqlite3
import stat
import time
from contextlib import closing
from http.client import HTTPConnection

import grpc
import pytest
from sqlalchemy import event

from rulewood_service import Client, Server
from rulewood_service.decision_log.settings import LogSettings
from rulewood_service.decision_log.shipper import JournalShipper
from rulewood_service.errors import UnavailableError
from rulewood_service.feature_lookup.settings import CustomerSettings
from rulewood_service.transports.inference import inference_pb2 as messages
from tests.service.decision_log.support import APPLICANT, on_sqlite, send_prediction, start_service
from tests.service.support import fetch_http, get_metric_values, wait_until
from tests.support.databases import connect_autocommit

FLUSH_SECONDS = 0.03
TENSORS = [
    {"name": name, "datatype": "BYTES" if name == "home" else "FP64", "shape": [1], "data": [value]}
    for name, value in APPLICANT.items()
]


class SimulatedDisk:
    """Tracks which bytes and directory entries under `root` have been flushed. Each flush is slow."""

    def __init__(self, root, monkeypatch):
        self._root, self._sizes, self._entries = root, {}, {}
        write, fsync = os.write, os.fsync

        def track_write(descriptor, data):
            size = write(descriptor, data)
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DSYNC:
                self._mark_flushed(descriptor)
            return size

        def track_fsync(descriptor):
            fsync(descriptor)
            self._mark_flushed(descriptor)

        monkeypatch.setattr(os, "write", track_write)
        monkeypatch.setattr(os, "fsync", track_fsync)

    def _mark_flushed(self, descriptor):
        file_stat = os.fstat(descriptor)
        is_directory = stat.S_ISDIR(file_stat.st_mode)
        state = [entry.name for entry in os.scandir(descriptor)] if is_directory else file_stat.st_size
        time.sleep(FLUSH_SECONDS)
        (self._entries if is_directory else self._sizes)[file_stat.st_ino] = state

    def cut_power(self, output_directory):
        """Copy to `output_directory` only the flushed bytes of files that flushed entries lead to."""
        sizes, entries, paths = self._sizes.copy(), self._entries.copy(), [self._root]
        output_directory.mkdir()
        for path in paths:
            inode = path.stat().st_ino
            if path.is_dir():
                paths += [path / name for name in entries.get(inode, ())]
            else:
                (output_directory / path.name).write_bytes(path.read_bytes()[: sizes.get(inode, 0)])
        return output_directory


def post_json(server, path, body):
    with closing(HTTPConnection(server.http_address, timeout=10)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        return connection.getresponse().status


def send_each_call_type(server, client):
    """Send one record with each call type, and yield its name as soon as the response arrives."""
    client.predict("credit", APPLICANT)
    yield "unary"
    client.predict("credit", APPLICANT, reasons=True)
    yield "slow unary"
    for _ in client.predict_stream("credit", [APPLICANT]):
        yield "stream"
    client.predict_batch("credit", [APPLICANT])
    yield "batch"
    client.lookup("credit", "1")
    yield "lookup"
    send_grpc_tensors(server)
    yield "gRPC tensors"
    for path, body in [
        ("/v1/models/credit/predict", {"record": APPLICANT}),
        ("/v2/models/credit/infer", {"inputs": TENSORS}),
    ]:
        assert post_json(server, path, body) == 200
        yield path


def send_grpc_tensors(server):
    request = messages.ModelInferRequest(model_name="credit")
    for tensor in TENSORS:
        contents = request.inputs.add(name=tensor["name"], datatype=tensor["datatype"], shape=[1]).contents
        if tensor["datatype"] == "BYTES":
            contents.bytes_contents.append(tensor["data"][0].encode())
        else:
            contents.fp64_contents.extend(tensor["data"])
    with grpc.insecure_channel(server.address) as channel:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(request.SerializeToString(), 10)


@on_sqlite
@pytest.mark.parametrize("journal_sync", [True, False])
def test_answered_decisions_survive_power_cut_only_with_sync(store, tmp_path, monkeypatch, journal_sync):
    with closing(sqlite3.connect(tmp_path / "crm.db")) as connection:
        connection.executescript(
            "CREATE TABLE people (id INTEGER PRIMARY KEY, age REAL, debt REAL, home TEXT);"
            "INSERT INTO people VALUES (1, 25, 0.9, 'rent')"
        )
    customers = CustomerSettings(f"sqlite:///{tmp_path}/crm.db", "people", "id")
    (root := tmp_path / "disk").mkdir()
    disk, settings = SimulatedDisk(root, monkeypatch), LogSettings(str(root / "new/journal"), journal_sync)
    monkeypatch.setattr("rulewood_service.decision_log.recorder.SHIP_INTERVAL_SECONDS", 600)
    with (
        Server(store, port=0, http_port=0, log=settings, customers=customers) as server,
        Client(server.address) as client,
    ):
        for call_count, call_type in enumerate(send_each_call_type(server, client), start=1):
            JournalShipper(store, disk.cut_power(tmp_path / f"after-{call_count}")).ship_files()
            assert store.decisions.count("credit") == (call_count if journal_sync else 0), call_type
    assert (store.decisions.count("credit"), store.decisions.verify().errors) == (8, [])


def fail_write(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@on_sqlite
def test_server_is_not_ready_while_disk_is_full_and_recovers_without_calls(store, journal, monkeypatch):
    with (
        Server(store, port=0, http_port=0, log=LogSettings(str(journal))) as server,
        Client(server.address) as client,
    ):
        with monkeypatch.context() as patch:
            patch.setattr("rulewood_service.decision_log.journal._write_all", fail_write)
            patch.setattr("rulewood_service.decision_log.directories.TemporaryFile", fail_write)
            wait_until(lambda: fetch_http(server.http_address, "/v2/health/ready")[0] == 503)
            with pytest.raises(UnavailableError):
                client.predict("credit", APPLICANT)
            assert sum(get_metric_values(server, "predictions_total")) == 0
        wait_until(lambda: fetch_http(server.http_address, "/v2/health/ready")[0] == 200)
        client.predict("credit", APPLICANT)
        assert sum(get_metric_values(server, "predictions_total")) == 1
    assert (store.decisions.count("credit"), store.decisions.verify().errors) == (1, [])


@on_sqlite
@pytest.mark.parametrize("failing_function", ["_write_all", "fsync_path"])
def test_failed_flush_keeps_no_entry_and_no_file(store, journal, monkeypatch, failing_function):
    with start_service(store, journal) as service:
        with monkeypatch.context() as patch:
            patch.setattr(f"rulewood_service.decision_log.journal.{failing_function}", fail_write)
            for _ in range(20):
                with pytest.raises(UnavailableError):
                    send_prediction(service)
        assert list(journal.iterdir()) == []
        send_prediction(service)
    result = store.decisions.verify()
    assert (result.entry_count, len(result.heads), result.errors) == (1, 1, [])


@pytest.mark.parametrize(
    ("store_url", "query", "expected"),
    [("sqlite", "PRAGMA synchronous", 3), ("postgres", "SHOW synchronous_commit", "on")],
    indirect=["store_url"],
)
def test_shipping_commits_synchronously(store, journal, query, expected):
    if not store.path:
        with connect_autocommit(store.url) as connection:
            name = store.url.rpartition("/")[2]
            connection.exec_driver_sql(f"ALTER DATABASE {name} SET synchronous_commit = off")
        store.close()
    settings = []

    @event.listens_for(store._database.engine, "after_cursor_execute")
    def read_setting(connection, _cursor, statement, *_):
        if statement.startswith("UPDATE rulewood_writers"):
            settings.append(connection.exec_driver_sql(query).scalar())

    with start_service(store, journal) as service:
        send_prediction(service)
    assert settings == [expected]
