"""Wall-clock time of CLI commands on a small file, process startup included."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit

from benchmarks.harness import check_result, measure_min_seconds, run_pinned_command
from benchmarks.measurements import Comparison, compare_with_limit
from benchmarks.synthetic import SMALL_ROW_COUNT, get_datasets


def run_benchmark() -> Iterator[Comparison]:
    """Yield the time of `--help`, of `train` with an empty and a full kernel cache, and of `predict`."""
    import polars as pl

    _, dataset = get_datasets(SMALL_ROW_COUNT)
    with TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "table.csv"), Path(directory, "scored.csv")
        dataset.to_frame().write_csv(input_path)

        def create_runner(*arguments: object) -> partial[bytes]:
            command = [Path(sys.executable).with_name("rulewood"), *arguments]
            store_url = f"sqlite:///{directory}/db"
            return partial(run_pinned_command, command, RULEWOOD_STORE=store_url, NUMBA_CACHE_DIR=directory)

        run_help = create_runner("--help")
        run_train = create_runner("train", input_path, "--target", "y", "--name", "small")
        run_predict = create_runner("predict", "small", input_path, "--output", output_path)
        check_result(b"train" in run_help(), "the help lists the commands")
        yield compare_with_limit("rulewood --help", measure_min_seconds(run_help, 5), 0.3, "s")
        label = "First rulewood train, including JIT compilation"
        yield compare_with_limit(label, timeit(run_train, number=1), 30, "s")
        run_predict()
        accuracy = dataset.compute_accuracy(pl.read_csv(output_path)["p_1"])
        check_result(accuracy > 0.6, f"the stored model's training accuracy > 0.6 (got {accuracy})")
        yield compare_with_limit(f"rulewood train, {dataset} rows", measure_min_seconds(run_train), 2.5, "s")
        yield compare_with_limit(
            f"rulewood predict, {dataset} rows", measure_min_seconds(run_predict), 2.5, "s"
        )
