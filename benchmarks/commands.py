"""How CLI commands and console pages scale with the rule count, and the slowest command on a small model."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit
from urllib.request import ProxyHandler, build_opener

from benchmarks.harness import (
    check_result,
    measure_min_seconds,
    run_in_rulewood_env,
    run_pinned_command,
    scale_count,
)
from benchmarks.measurements import GridCell, Measurement, compare_with_limit
from benchmarks.synthetic import SMALL_ROW_COUNT, SyntheticDataset, get_datasets

ROUND_COUNT = 3
_COMMANDS = {
    "rules": "rules m",
    "check": "check m",
    "diff after an edit": "diff m m@2",
    "diff after retraining (stops at its search budget)": "diff m m@3",
    "report": "report m --output m.html",
    "monitor": "monitor m",
    "decisions replay": "decisions replay m",
    **{
        f"export as {file_format}": f"export m --format {file_format} --output m.{file_format}"
        for file_format in ("rules", "json", "csv", "sql", "pmml")
    },
    **{
        f"import of {file_format}": f"import m.{file_format} --name {file_format}"
        for file_format in ("rules", "json", "pmml")
    },
}
_PAGES = "m/overview", "m/rules", "m/tree", "m/check", "m@2/diff", "m/monitoring"
_GRID = "Run time on a tree, excluding Python imports, s"
_MODEL_SIZE_LABEL = "Model size, thousands of conditions"
_LOGGED_DECISION_COUNT = 2_000


def run_benchmark() -> Iterator[Measurement]:
    """Yield in-process times at 1,000 and 10,000 rules, then the slowest command's time as a new process."""
    _, dataset = get_datasets(200_000)
    rule_counts = scale_count(10_000) // 10, scale_count(10_000)
    small_timings, large_timings = run_in_rulewood_env(measure_model_sizes, dataset, rule_counts)
    for label in small_timings:
        yield GridCell(_GRID, label, "1,000 rules", small_timings[label])
        yield GridCell(_GRID, label, "10,000 rules", large_timings[label])
        limit = None if label == _MODEL_SIZE_LABEL else 12
        yield GridCell(_GRID, label, "Growth, ×", large_timings[label] / small_timings[label], limit)
    with TemporaryDirectory() as directory:
        run_in_rulewood_env(populate_store, directory, dataset.head(SMALL_ROW_COUNT), 10)
        prefix = ["env", "--chdir", directory, Path(sys.executable).with_name("rulewood")]
        runners = {
            label: partial(run_pinned_command, [*prefix, *command.split()], RULEWOOD_STORE="")
            for label, command in _COMMANDS.items()
        }
        slowest = max(runners, key=lambda label: timeit(runners[label], number=1))
        seconds = measure_min_seconds(runners[slowest], 2)
    yield compare_with_limit(f"Slowest command on 10 rules, including startup: {slowest}", seconds, 2.5, "s")


def populate_store(directory: str, dataset: SyntheticDataset, rule_count: int) -> int:
    """Publish three versions of a tree to a SQLite store, and return the first one's condition count.

    Version 1 has logged decisions, version 2 reverses one rule's probabilities, and version 3 is retrained on
    75% of the rows. The condition count grows faster than `rule_count`, because a larger tree is deeper.
    """
    from dataclasses import replace

    import rulewood
    from rulewood_store import Store
    from tests.support.logged import log_decisions

    frame = dataset.to_frame()
    train_tree = partial(
        rulewood.train, target="y", max_rules=rule_count, prune="none", positive=1, holdout=0, cutoff=0.5
    )
    model = train_tree(frame)
    first_rule, *other_rules = model.body.rules
    check_result(len(other_rules) + 1 == rule_count, f"the tree has {rule_count} rules")
    edited_rule = replace(first_rule, probabilities=first_rule.probabilities[::-1])
    edited_body = replace(model.body, rules=(edited_rule, *other_rules))
    with Store(f"sqlite:///{directory}/rulewood.db") as store:
        for version in model, replace(model, body=edited_body), train_tree(frame.tail(len(frame) * 3 // 4)):
            store.publish("m", version)
        log_decisions(store, "m", frame, _LOGGED_DECISION_COUNT)
    return sum(len(rule.conditions) for rule in model.body.rules)


def measure_model_sizes(dataset: SyntheticDataset, rule_counts: tuple[int, ...]) -> list[dict[str, float]]:
    """Time the commands and pages at each rule count, after a warm-up that loads modules and kernels."""
    os.environ.pop("RULEWOOD_STORE", None)
    return [_measure_commands_and_pages(dataset, rule_count) for rule_count in (10, *rule_counts)][1:]


def _measure_commands_and_pages(dataset: SyntheticDataset, rule_count: int) -> dict[str, float]:
    """Return the model size and the seconds for each command and each page's first request, by label."""
    from rulewood_cli.main import build_app, reduce_gc_frequency
    from rulewood_service.console.app import create_console_app
    from rulewood_service.security.access import Authenticator, SecuritySettings
    from rulewood_service.transports.http.server import run_http_server
    from rulewood_service.transports.ports import create_listener
    from rulewood_store import Store

    def run_command(arguments: list[str]) -> None:
        exit_status = build_app(arguments[0])(arguments, standalone_mode=False)
        check_result(not exit_status, f"`{' '.join(arguments)}` succeeds")

    def measure_first_request(page: str) -> float:
        gc.collect()  # Keep the collection of earlier commands' garbage out of this page's timing.
        app = create_console_app(store, Authenticator(SecuritySettings(), allow_basic_auth=True), "127.0.0.1")
        with create_listener("127.0.0.1", 0) as listener, run_http_server(app, listener, SecuritySettings()):
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/models/{page}"
            return timeit(lambda: build_opener(ProxyHandler({})).open(url).read(), "gc.enable()", number=1)

    reduce_gc_frequency()
    with (
        TemporaryDirectory() as directory,
        chdir(directory),
        Path("out").open("w") as output,
        redirect_stdout(output),
    ):
        results = {_MODEL_SIZE_LABEL: populate_store(directory, dataset, rule_count) / 1000}
        for label, command in _COMMANDS.items():
            results[label] = measure_min_seconds(partial(run_command, command.split()), 1)
        with Store() as store:
            return results | {
                f"Console {page.split('/')[1]} page": measure_first_request(page) for page in _PAGES
            }
