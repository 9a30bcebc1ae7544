import shutil

import pytest

from rulewood.exchange.sql import DIALECTS
from tests.support.databases import connect_autocommit


@pytest.fixture(scope="session")
def create_evaluator():
    if not shutil.which("java"):
        pytest.skip("JPMML needs Java")
    from jpmml_evaluator import make_backend, make_evaluator

    with pytest.MonkeyPatch.context() as monkeypatch:
        # The JVM is too short-lived to benefit from the C2 compiler or a parallel garbage collector.
        monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
        backend = make_backend("py4j")  # Py4J runs the JVM in a subprocess, not in the test process.
    yield lambda text: make_evaluator(text.encode(), backend=backend)
    backend.gateway.shutdown()


@pytest.fixture(params=list(DIALECTS))
def database(request):
    """Provide the dialect name and a cursor on an empty database."""
    if request.param == "duckdb":
        with pytest.importorskip("duckdb").connect() as connection:
            yield request.param, connection
        return
    server = {"postgresql": "postgres", "mysql": "mariadb"}.get(request.param)
    with connect_autocommit(
        request.getfixturevalue(server).create_database() if server else "sqlite://"
    ) as connection:
        yield request.param, connection.connection.cursor()
