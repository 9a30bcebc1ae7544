import pytest

from rulewood_service import Client, Server
from rulewood_service.runtime.limits import ServerLimits
from rulewood_store import Store
from tests.service.support import build_cutoff_model


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path / 'store.db'}"


@pytest.fixture
def store(url):
    with Store(url) as store:
        store.publish("credit", build_cutoff_model(30))
        yield store


@pytest.fixture
def server(store, request):
    """Yield an in-process server. A test sets its limits with `@with_limits(...)`."""
    with Server(store, port=0, http_port=0, limits=getattr(request, "param", ServerLimits())) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client
