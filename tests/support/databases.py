"""Temporary database servers on loopback, and fixtures that provide an empty database.

`store_url` runs a test once on each of `DATABASES`. A server starts on first use. A test that stops a server
need not restart it.
"""

import itertools
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from sqlalchemy import NullPool, create_engine
from sqlalchemy.exc import DBAPIError

DATABASES = ("sqlite", "postgres", "pgbouncer", "mariadb", "mysql")
_DRIVERS = {
    "postgresql": "postgresql+psycopg",
    "mariadb": "mysql+pymysql",
    "mysql": "mysql+pymysql",
    "sqlite": "sqlite",
}


@contextmanager
def connect_autocommit(url):
    """Open a connection to `url` that commits each statement."""
    scheme, _, rest = url.partition(":")
    options = {"prepare_threshold": None} if scheme == "postgresql" else {}  # For PgBouncer.
    engine = create_engine(
        f"{_DRIVERS[scheme]}:{rest}", poolclass=NullPool, isolation_level="AUTOCOMMIT", connect_args=options
    )
    with engine.connect() as connection:
        yield connection


class DatabaseServer:
    scheme: str
    driver: str
    admin_database: str
    stop_signal: signal.Signals

    def __init__(self):
        pytest.importorskip(self.driver)
        self.executables = {name: _find_executable(name) for name in self.required_executables}
        self.password = secrets.token_hex(12)
        self.port = find_free_port()
        self._process = None
        self._database_counter = itertools.count()
        # Not under pytest's temporary directory, which only its owner can access.
        self.directory = Path(tempfile.mkdtemp(prefix="rulewood-db-"))
        self._subprocess_options = {"cwd": self.directory}
        if os.geteuid() == 0:  # No server runs as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
            self._subprocess_options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        try:
            result = subprocess.run(
                self.prepare_init_command(), capture_output=True, text=True, **self._subprocess_options
            )
            assert result.returncode == 0, result.stdout + result.stderr
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def get_url(self, database):
        return f"{self.scheme}://rulewood:{self.password}@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """Create an empty database and return its URL."""
        self.start()
        name = f"test_{next(self._database_counter)}"
        with connect_autocommit(self.get_url(self.admin_database)) as connection:
            connection.exec_driver_sql(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def start(self):
        """Start the server with its existing port and data, and wait until it accepts connections."""
        if self._process:
            return
        log = self.directory / "log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                self.build_start_command(), stdout=output, stderr=output, **self._subprocess_options
            )
        deadline = time.monotonic() + 60
        while True:
            try:
                with connect_autocommit(self.get_url(self.admin_database)):
                    return
            except DBAPIError:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"{self.scheme} did not start:\n{log.read_text()}")
                time.sleep(0.05)

    def stop(self):
        if self._process:
            process, self._process = self._process, None
            process.send_signal(self.stop_signal)
            try:
                process.wait(60)
            finally:
                process.kill()

    def restart(self):
        self.stop()
        self.start()


class Postgres(DatabaseServer):
    scheme, driver, admin_database = "postgresql", "psycopg", "postgres"
    required_executables = ("initdb", "postgres")
    stop_signal = signal.SIGINT  # SIGTERM would wait for clients to disconnect.

    def prepare_init_command(self):
        (self.directory / "password").write_text(self.password)
        options = "-D data -U rulewood --pwfile=password --auth=scram-sha-256 -E UTF8 --no-locale --no-sync"
        return [self.executables["initdb"], *options.split()]

    def build_start_command(self):
        options = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync=off"
        return [self.executables["postgres"], *options.split()]


class MariaDB(DatabaseServer):
    """A MariaDB server that keeps the error-prone defaults: Latin-1 and a case-insensitive collation."""

    scheme, driver, admin_database = "mariadb", "pymysql", "mysql"
    required_executables = ("mariadb-install-db", "mariadbd")
    stop_signal = signal.SIGTERM

    def prepare_init_command(self):
        (self.directory / "users.sql").write_text(
            f"GRANT ALL ON *.* TO rulewood@'127.0.0.1' IDENTIFIED BY '{self.password}' WITH GRANT OPTION;\n"
        )
        return [self.executables["mariadb-install-db"], *self._build_options(), "--skip-test-db"]

    def build_start_command(self):
        return [
            self.executables["mariadbd"],
            *self._build_options(),
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            f"--socket={self.directory}/socket",
            f"--init-file={self.directory}/users.sql",
        ]

    def _build_options(self):
        return [
            "--no-defaults",
            f"--datadir={self.directory}/data",
            "--skip-name-resolve",
            "--innodb-log-file-size=32M",
            "--innodb-flush-log-at-trx-commit=2",
            "--innodb-file-per-table=0",
            "--debug-no-sync",
        ]


class MySQL(DatabaseServer):
    scheme, driver, admin_database = "mysql", "pymysql", "mysql"
    required_executables = ("mysqld",)
    stop_signal = signal.SIGTERM

    def __init__(self):
        super().__init__()
        # MariaDB installs a mysqld too. Root runs this one, whose directory may be closed to other users.
        if "MariaDB" in subprocess.check_output([self.executables["mysqld"], "--version"], text=True):
            shutil.rmtree(self.directory)
            pytest.skip("mysqld is MariaDB's, not MySQL's")
        self._subprocess_options = {"cwd": self.directory}

    def __exit__(self, *_):
        self.stop_signal = signal.SIGKILL  # A clean shutdown takes seconds, and the data is deleted next.
        super().__exit__()

    def prepare_init_command(self):
        (self.directory / "users.sql").write_text(
            f"CREATE USER IF NOT EXISTS rulewood@'127.0.0.1' IDENTIFIED BY '{self.password}';\n"
            "GRANT ALL ON *.* TO rulewood@'127.0.0.1' WITH GRANT OPTION;\n"
        )
        return [*self._build_command(), "--initialize"]

    def build_start_command(self):
        return [
            *self._build_command(),
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            f"--socket={self.directory}/socket",
            f"--init-file={self.directory}/users.sql",
            "--mysqlx=OFF",
        ]

    def _build_command(self):
        return [
            self.executables["mysqld"],
            "--no-defaults",
            f"--user={pwd.getpwuid(os.geteuid()).pw_name}",
            f"--datadir={self.directory}/data",
            "--skip-name-resolve",
            "--skip-log-bin",
            "--performance-schema=OFF",
            "--innodb-flush-log-at-trx-commit=2",
            "--innodb-flush-method=nosync",
            "--innodb-doublewrite=OFF",
            "--innodb-file-per-table=0",
        ]


class PgBouncer(DatabaseServer):
    """A transaction-mode pooler in front of `backend`, which rotates through its server connections."""

    scheme, driver, admin_database = "postgresql", "psycopg", "postgres"
    required_executables = ("pgbouncer",)
    stop_signal = signal.SIGKILL  # It has no state, and the other signals differ between its releases.

    def __init__(self, backend):
        super().__init__()
        self.backend, self.password = backend, backend.password
        self._database_counter = backend._database_counter

    def prepare_init_command(self):
        (self.directory / "users.txt").write_text(f'"rulewood" "{self.password}"\n')
        (self.directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.backend.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users.txt\npool_mode = transaction\n"
            "server_round_robin = 1\nserver_idle_timeout = 3\nserver_login_retry = 1\n"
        )
        return [self.executables["pgbouncer"], "--version"]

    def build_start_command(self):
        return [self.executables["pgbouncer"], "pgbouncer.ini"]

    def start(self):
        self.backend.start()
        super().start()


def _find_executable(name):
    # Debian installs the servers outside a non-root user's PATH.
    search_paths = [
        os.environ.get("PATH", ""),
        "/usr/sbin",
        *sorted(Path("/usr/lib/postgresql").glob("*/bin"))[::-1],
    ]
    return shutil.which(name, path=os.pathsep.join(map(str, search_paths))) or pytest.skip(
        f"{name} is not installed"
    )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def mysql():
    with MySQL() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with PgBouncer(postgres) as server:
        yield server


@pytest.fixture(params=DATABASES[1:])
def database_server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=DATABASES)
def store_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'store.db'}"
    return request.getfixturevalue(request.param).create_database()
