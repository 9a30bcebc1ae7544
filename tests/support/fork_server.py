"""A fork server that runs each CLI command in a new process, with third-party libraries already imported.

It reads one JSON request per line from stdin, and writes the command's exit code to stdout. It imports no
Rulewood module, so each command still runs its own imports.
"""

import gc
import json
import os
import runpy
import signal
import sys
from importlib import import_module

PRELOADED_MODULES = (
    "alembic.command",
    "clevercsv",
    "numba",
    "polars",
    "rich.console",
    "rich.progress",
    "rich.table",
    "sqlalchemy.dialects.mysql",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
    "typer",
)
TIMEOUT_SECONDS = 300


def preload_libraries():
    for name in PRELOADED_MODULES:
        import_module(name)
    # Numba otherwise imports its lowering registries when the first kernel loads.
    import_module("numba.core.registry").cpu_target.target_context.refresh()
    gc.freeze()


def run_cli(arguments, directory, environment, stdout_path, stderr_path):
    """Run `python -m rulewood_cli` in this process. SIGALRM ends it after `TIMEOUT_SECONDS`."""
    signal.alarm(TIMEOUT_SECONDS)
    for descriptor, path in enumerate((os.devnull, stdout_path, stderr_path)):
        with open(path, "r+b") as file:  # noqa: PTH123
            os.dup2(file.fileno(), descriptor)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    runpy.run_module("rulewood_cli", run_name="__main__", alter_sys=True)


def serve_requests():
    for line in sys.stdin:
        if not (process_id := os.fork()):
            run_cli(**json.loads(line))
            return
        print(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]), flush=True)


if __name__ == "__main__":
    preload_libraries()
    serve_requests()
