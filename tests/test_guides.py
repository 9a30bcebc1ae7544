"""Run the code blocks in the README and the guides, and check the output that they quote."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.commands import COMMAND
from tests.support.databases import find_free_port

ROOT = Path(__file__).parents[1]
GUIDES = [ROOT / "README.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(
    r"(?P<preceding_text>.*?)^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.DOTALL | re.MULTILINE
)
SERVE_COMMAND = "rulewood serve\n"


def normalize_whitespace(text):
    return " ".join(text.split())


def run_command(command, working_directory):
    """Run `command`, assert that it succeeds, and return its standard output with normalized whitespace."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(
        command, cwd=working_directory, env=environment, capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr
    return normalize_whitespace(process.stdout)


@contextmanager
def start_server(working_directory, port):
    command = [*COMMAND, "serve", "--port", port, "--http-port", "0"]
    with subprocess.Popen(command, cwd=working_directory, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Serving gRPC" in line for line in server.stderr)
            yield
        finally:
            server.terminate()


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.name)
def test_guide_runs_and_prints_quoted_output(guide, tmp_path, monkeypatch):
    """Run the `sh` and `python` blocks of `guide`, and match each `text` block against the last output.

    A block that follows "Save ... as `NAME`" is written to that file instead of being run. A trailing
    `rulewood serve` runs until the end of the guide. `make` targets run with `--dry-run`.
    """
    monkeypatch.delenv("RULEWOOD_STORE", raising=False)
    last_output, grpc_port = None, str(find_free_port())
    markdown = guide.read_text("utf-8").replace("50051", grpc_port).replace("8080", str(find_free_port()))
    with ExitStack() as servers:
        for preceding_text, language, code in CODE_BLOCK_PATTERN.findall(markdown):
            if file_names := re.findall(r"Save\s.*?as\s+`([^`]+)`", preceding_text):
                (tmp_path / file_names[-1]).write_text(code, "utf-8")
            elif code.startswith("make "):
                run_command(["make", "--dry-run", *re.findall(r"^make (\w+)", code, re.MULTILINE)], ROOT)
            elif language == "sh":
                script = code.removesuffix(SERVE_COMMAND)
                last_output = run_command(["bash", "-euo", "pipefail", "-c", script], tmp_path)
                if code.endswith(SERVE_COMMAND):
                    servers.enter_context(start_server(tmp_path, grpc_port))
            elif language == "python":
                last_output = run_command([sys.executable, "-c", code], tmp_path)
            elif language == "text":
                for expected_line in code.splitlines():
                    assert normalize_whitespace(expected_line) in last_output
    assert last_output is not None
