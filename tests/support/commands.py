import atexit
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

COMMAND = [sys.executable, "-m", "rulewood_cli"]


@cache
def _start_fork_server():
    """Start this worker's fork server, which exits when its stdin closes."""
    command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py")]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.communicate)
    return server


class Shell:
    """Runs each CLI command in a forked process in `directory`, which also contains the default store.

    To test start-up, or a variable that a third-party library reads on import, run `COMMAND` instead.
    """

    def __init__(self, directory):
        self.directory = directory

    def _run_process(self, arguments):
        server = _start_fork_server()
        with NamedTemporaryFile("r") as stdout, NamedTemporaryFile("r") as stderr:
            request = {
                "arguments": list(map(str, arguments)),
                "directory": str(self.directory),
                "environment": dict(os.environ),
                "stdout_path": stdout.name,
                "stderr_path": stderr.name,
            }
            print(json.dumps(request), file=server.stdin, flush=True)
            exit_code = int(server.stdout.readline())
            return subprocess.CompletedProcess(arguments, exit_code, stdout.read(), stderr.read())

    def run_command(self, *arguments):
        result = self._run_process(arguments)
        assert result.returncode == 0, result.stderr
        return result

    def run_json(self, *arguments):
        return json.loads(self.run_command(*arguments, "--json").stdout)

    def run_failing(self, *arguments):
        """Run a command that must fail without a traceback, and return its stderr."""
        result = self._run_process(arguments)
        assert result.returncode > 0
        assert "Traceback" not in result.stderr
        return result.stderr
