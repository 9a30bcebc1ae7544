import pytest

from rulewood_store import Store
from tests.service.decision_log.support import train_lending_model


@pytest.fixture
def store(store_url):
    with Store(store_url) as store:
        store.publish("credit", train_lending_model())
        yield store


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"
