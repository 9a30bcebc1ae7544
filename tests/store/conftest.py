import pytest

from rulewood_store import Store


@pytest.fixture
def store(store_url):
    with Store(store_url) as empty_store:
        yield empty_store
