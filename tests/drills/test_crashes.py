import os
import resource
import signal
import subprocess
from contextlib import contextmanager, suppress

import pytest
from grpc import StatusCode

from tests.drills.load import assert_logged_once, generate_load
from tests.service.process import run_server
from tests.service.support import get_metric_values, wait_until
from tests.support.databases import connect_autocommit


def test_killing_workers_loses_no_decisions(store, journal, tmp_path):
    with (
        run_server(store.url, tmp_path, "--workers", 2, "--journal", journal) as server,
        generate_load(server.address) as load,
    ):
        for pid in server.get_worker_pids():
            os.kill(pid, signal.SIGKILL)
            load.wait_for_answers()
        wait_until(lambda: get_metric_values(server, "worker_restarts_total") == [2], 30)
        wait_until(lambda: get_metric_values(server, "workers") == [2], 60)
        load.wait_for_answers()
    assert_logged_once(store, load, max_unanswered=len(load.failures))
    assert not list(journal.glob("*.journal"))


def test_next_server_ships_journals_of_killed_server(store, journal, tmp_path):
    flags = "--workers", 2, "--journal", journal
    with (
        run_server(store.url, tmp_path, *flags, process_group=0) as server,
        generate_load(server.address) as load,
    ):
        wait_until(lambda: store.decisions.count("credit"))
        # Hold the write lock, so that some entries are still unshipped when the server is killed.
        with connect_autocommit(store.url) as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            load.wait_for_answers(50)
            os.killpg(server.process.pid, signal.SIGKILL)
    assert store.decisions.count("credit") < len(load.answers)
    with run_server(store.url, tmp_path, "--journal", journal):
        wait_until(lambda: not list(journal.glob("*.journal")))
    assert_logged_once(store, load, max_unanswered=4)


def test_calls_succeed_during_postgresql_restart(postgres, store, journal, tmp_path):
    with (
        run_server(store.url, tmp_path, "--journal", journal) as server,
        generate_load(server.address) as load,
    ):
        wait_until(lambda: store.decisions.count("credit"))
        postgres.stop()
        wait_until(lambda: get_metric_values(server, "shipping_failures_total")[0] > 1)
        load.wait_for_answers()
        postgres.start()
        answer_count = len(load.answers)
        wait_until(lambda: store.decisions.count("credit") > answer_count, 30)
    assert load.failures == []
    assert_logged_once(store, load)


@pytest.fixture
def full_disk(journal):
    """Yield a context manager that makes journal writes fail.

    It fills a small tmpfs if one can be mounted, and otherwise lowers the server's RLIMIT_FSIZE.
    """

    @contextmanager
    def fill_file_system(_):
        with suppress(OSError), (journal / "filler").open("wb", buffering=0) as filler:
            for _ in range(1024):
                filler.write(bytes(4096))
        yield
        (journal / "filler").unlink()

    @contextmanager
    def limit_file_size(process):
        original_limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100, original_limits[1]))
        yield
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, original_limits)

    journal.mkdir()
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", journal]
    if os.geteuid() == 0 and subprocess.run(mount_command, capture_output=True).returncode == 0:
        yield fill_file_system
        subprocess.run(["umount", journal], check=True)
    else:
        yield limit_file_size


def test_full_disk_fails_calls_instead_of_answering_unlogged(postgres, store, journal, tmp_path, full_disk):
    with (
        run_server(store.url, tmp_path, "--journal", journal) as server,
        generate_load(server.address) as load,
    ):
        postgres.stop()  # Otherwise shipping would free disk space.
        with full_disk(server.process):
            wait_until(lambda: len(load.failures) > 20, 30)
            assert get_metric_values(server, "journal_failures_total")[0] > 20
        postgres.start()
        load.wait_for_answers()
    assert set(load.failures) == {StatusCode.UNAVAILABLE}
    assert_logged_once(store, load)
