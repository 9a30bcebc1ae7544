"""`python -m benchmarks [topic...]`. Exits with status 1 if a topic fails or misses a target."""

import os
import pkgutil
import platform
import re
import sys
import time
import traceback
from argparse import ArgumentParser
from importlib import import_module
from importlib.metadata import distributions, version
from pathlib import Path
from types import ModuleType

from rich.console import Console
from rich.markdown import Markdown

from benchmarks.harness import PEERS_PYTHON, SCALE_VARIABLE
from benchmarks.markdown import format_terminal_tables
from benchmarks.measurements import save_results, select_median_rounds

PACKAGE_DIRECTORY = Path(__file__).parent


def discover_topics() -> dict[str, ModuleType]:
    """Import this package's modules and return those that define `run_benchmark`, by name."""
    names = [module.name for module in pkgutil.iter_modules([str(PACKAGE_DIRECTORY)])]
    modules = {name: import_module(f"benchmarks.{name}") for name in names if not name.startswith("_")}
    return {name: module for name, module in modules.items() if hasattr(module, "run_benchmark")}


def describe_environment() -> dict[str, str]:
    """Return the hardware, operating system and library versions, by label."""
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    core_count = len(os.sched_getaffinity(0))
    dependencies = [f"{name} {version(name)}" for name in ("numba", "numpy", "polars", "grpcio")]
    peer_requirements = (PACKAGE_DIRECTORY / "peers.txt").read_text().split("\n\n")[0]
    peer_names = re.findall(r"^[\w-]+", peer_requirements, re.MULTILINE)
    packages = distributions(path=list(map(str, PEERS_PYTHON.parent.parent.glob("lib/*/site-packages"))))
    peers = [
        f"{package.name} {package.version}" for package in packages if package.name.lower() in peer_names
    ]
    return {
        "Hardware": f"{processor[1] if processor else platform.machine()}, {core_count} cores",
        "System": f"{platform.system()}, Python {platform.python_version()}",
        "Rulewood": ", ".join(dependencies),
        "Peers": ", ".join(sorted(peers)),
    }


def main() -> int:
    """Run the topics named on the command line, print their tables and return the exit status."""
    topics = discover_topics()
    topic_list = ", ".join(topics)
    parser = ArgumentParser("python -m benchmarks", description="Benchmark Rulewood against peer libraries.")
    parser.add_argument("topics", nargs="*", metavar="topic", help=f"any of {topic_list} (default: all)")
    parser.add_argument("--scale", type=float, default=1, help="fraction of the rows, for a smoke test")
    options = parser.parse_args()
    if unknown_topics := set(options.topics) - set(topics):
        parser.error(f"unknown topic {min(unknown_topics)!r}; choose from {topic_list}")
    if not 0 < options.scale <= 1:
        parser.error(f"--scale must be above 0 and at most 1, got {options.scale:g}")
    os.environ[SCALE_VARIABLE] = str(options.scale)

    console, environment, passed = Console(), describe_environment(), True
    for name in options.topics or topics:
        start = time.perf_counter()
        try:
            round_count = getattr(topics[name], "ROUND_COUNT", 1) if options.scale == 1 else 1
            rounds = [list(topics[name].run_benchmark()) for _ in range(round_count)]
            measurements = select_median_rounds(rounds)
        except Exception:  # Continue with the remaining topics.
            traceback.print_exc()
            passed = False
            continue
        heading = f"**{name}**, in {time.perf_counter() - start:.0f} s"
        text = f"{heading}\n\n{format_terminal_tables(measurements)}\n"
        console.print(Markdown(text)) if console.is_terminal else print(text, flush=True)
        passed &= not any(measurement.misses_target for measurement in measurements)
        if options.scale == 1:
            save_results(name, measurements, environment)
    print(*(f"{label}: {value}" for label, value in environment.items()), sep="\n")
    if options.scale < 1:
        print(f"SMOKE TEST ONLY: the datasets were scaled to {options.scale:g} of their size.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
