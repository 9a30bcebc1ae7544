"""Subprocess isolation, CPU pinning, timing and correctness checks.

Both virtual environments import a topic's module, so each side imports its libraries inside its functions.
"""

import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

REPOSITORY_ROOT = Path(__file__).parent.parent
PEERS_PYTHON = REPOSITORY_ROOT / ".venv-peers/bin/python"
SCALE_VARIABLE = "RULEWOOD_BENCH_SCALE"

_Result = TypeVar("_Result")


class CorrectnessError(Exception):
    """A correctness check failed, which invalidates the timing."""


def run_in_rulewood_env(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Call a module-level function in a new process of Rulewood's virtual environment."""
    return _call_in_subprocess(sys.executable, partial(function, *arguments))


def run_in_peer_env(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Call a module-level function in a new process of the peers' virtual environment."""
    return _call_in_subprocess(PEERS_PYTHON, partial(function, *arguments))


def run_pinned_command(command: Sequence[object], stdin: bytes = b"", **variables: str) -> bytes:
    """Run `command` on the highest-numbered core, with extra environment `variables`, and return stdout."""
    # Without overrides, OpenBLAS selects the best kernels for the processor.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    pinned_command = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0))), *map(str, command)]
    process = subprocess.run(
        pinned_command, input=stdin, capture_output=True, cwd=REPOSITORY_ROOT, env=environment | variables
    )
    if process.returncode:
        raise ChildProcessError(
            f"{command[0]} exited with status {process.returncode}:\n{process.stderr.decode()}"
        )
    return process.stdout


def measure_min_seconds(function: Callable[[], object], min_runs: int = 3) -> float:
    """Call `function` at least `min_runs` times and for at least 1/3 s, and return the shortest duration."""
    durations: list[float] = []
    deadline = time.perf_counter() + 1 / 3
    while len(durations) < min_runs or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_latency(score_record: Callable[[Any], object], records: Sequence[Any]) -> float:
    """Return the mean microseconds per `score_record` call in the fastest pass over `records`."""
    return measure_min_seconds(lambda: list(map(score_record, records))) / len(records) * 1e6


def read_memory_mb(field: str, pid: int | str = "self") -> float:
    """Read a process's memory in MB from `/proc`. `field` is `VmRSS` (current) or `VmHWM` (peak)."""
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def check_result(condition: object, expectation: str) -> None:
    """Raise `CorrectnessError`, quoting `expectation`, if `condition` is false."""
    if not condition:
        raise CorrectnessError(f"Correctness check failed. Expected: {expectation}.")


def get_scale() -> float:
    """Return the `--scale` factor, which is 1 in a full run."""
    return float(os.environ.get(SCALE_VARIABLE, 1))


def scale_count(count: int) -> int:
    """Multiply `count` by the `--scale` factor, without reducing it below 1,000."""
    return max(min(count, 1_000), round(count * get_scale()))


def _call_in_subprocess(python: object, function: Callable[[], Any]) -> Any:
    return pickle.loads(run_pinned_command([python, "-m", __name__], pickle.dumps(function)))


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as result_stream:
        os.dup2(2, 1)  # Redirect stdout to stderr, so that library output cannot corrupt the pickle.
        pickle.dump(pickle.load(sys.stdin.buffer)(), result_stream)
