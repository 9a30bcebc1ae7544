import re
import signal
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from tests.service.support import wait_until
from tests.support.commands import COMMAND


@contextmanager
def run_server(store_url, directory, *flags, **popen_options):
    """Run `rulewood serve` in a subprocess, on free ports unless `flags` sets them."""
    log = directory / f"serve-{len(list(directory.glob('serve-*.log')))}.log"
    command = [*COMMAND, "serve", "--store", store_url, "--port", "0", "--http-port", "0", *map(str, flags)]
    with (
        log.open("w") as log_file,
        subprocess.Popen(command, stderr=log_file, cwd=directory, **popen_options) as process,
    ):
        try:
            wait_until(lambda: "Serving gRPC" in log.read_text() or process.poll() is not None, 120)
            address_match = re.search(r"gRPC on (\S+), .*://(\S+)/metrics", log.read_text())
            assert address_match, log.read_text()
            yield SimpleNamespace(
                process=process,
                address=address_match[1],
                http_address=address_match[2],
                log=log,
                get_worker_pids=lambda: list(map(int, re.findall(r"Started worker (\d+)", log.read_text()))),
            )
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(40)
            finally:
                process.kill()
