import gc
import os

import pytest
from hypothesis import settings

from tests.support.commands import Shell
from tests.support.databases import database_server, mariadb, mysql, pgbouncer, postgres, store_url  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SLOWEST_FILES = {"test_guides.py", "test_sql.py"}

# Imports and Numba's compiler allocate millions of long-lived objects, which each full collection traverses.
gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    """Run `SLOWEST_FILES` first, so that both xdist workers finish at about the same time."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


def pytest_collection_finish():
    """Exclude the imported modules and the collected tests from garbage collection."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Report a skipped test as failed in CI, where every server, tool and data set is installed."""
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"Skipped in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True, scope="session")
def _temporary_state_directory(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.delenv("RULEWOOD_STORE", raising=False)
    return Shell(tmp_path)
