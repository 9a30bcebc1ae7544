import pytest

from rulewood_store import Store
from tests.service.support import build_cutoff_model


@pytest.fixture
def store(request, tmp_path):
    """Yield a store with one model, in PostgreSQL if the test requests `postgres` and otherwise in SQLite."""
    uses_postgres = "postgres" in request.fixturenames
    url = (
        request.getfixturevalue("postgres").create_database()
        if uses_postgres
        else f"sqlite:///{tmp_path}/store.db"
    )
    with Store(url) as store:
        store.publish("credit", build_cutoff_model(30))
        yield store


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"
