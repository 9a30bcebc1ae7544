"""How the CPU time and peak memory of audience selection scale with a synthetic Parquet table."""

import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness import check_result, read_memory_mb, run_in_rulewood_env, scale_count
from benchmarks.measurements import Comparison, compare_with_limit

ROUND_COUNT = 3
_AUDIENCE_SIZE = 10_000


def run_benchmark() -> Iterator[Comparison]:
    """Yield the growth in CPU time and peak memory when the table has ten times the rows."""
    row_counts = small_count, large_count = scale_count(500_000), scale_count(5_000_000)
    with TemporaryDirectory() as directory:
        tables = [(_write_table(Path(directory), count), count) for count in row_counts]
        (small_seconds, small_peak), (large_seconds, large_peak) = (
            run_in_rulewood_env(_measure_selection, *table, False) for table in tables
        )
        (small_proportional, _), (large_proportional, _) = (
            run_in_rulewood_env(_measure_selection, *table, True) for table in tables
        )
    fixed_label = f"Audience of {scale_count(_AUDIENCE_SIZE):,}"
    for label, small, large, limit, unit in (
        (f"{fixed_label}, CPU time", small_seconds, large_seconds, 12, "s"),
        (f"{fixed_label}, peak memory", small_peak, large_peak, 2, "MB"),
        ("Audience of 20% with 20% suppressed, CPU time", small_proportional, large_proportional, 12, "s"),
    ):
        label += f" growth from {small_count:,} to {large_count:,} rows"
        yield compare_with_limit(label, large / small, limit, "×", f"{small:.2f} to {large:.2f} {unit}")


def _measure_selection(path: Path, row_count: int, is_proportional: bool) -> tuple[float, float]:
    """Select an audience from `path`, and return the CPU seconds and the process's peak memory in MB.

    If `is_proportional`, select 20% of the rows and suppress 20%. Otherwise both counts are fixed.
    """
    import polars as pl

    import rulewood

    training_frame = pl.read_parquet(path, n_rows=20_000)
    model = rulewood.train(training_frame, "default", positive="yes", max_rules=32, holdout=0)
    if is_proportional:
        audience_size = suppressed_count = row_count // 5
    else:
        audience_size, suppressed_count = min(scale_count(_AUDIENCE_SIZE), row_count // 5), 100
    suppressed = pl.read_parquet(path, columns=["customer"], n_rows=suppressed_count)
    options = {"output": path.with_suffix(".csv"), "suppress": suppressed, "key": "customer", "control": 0.1}
    rulewood.choose_audience(model, training_frame, top=100, **options)  # Warm-up.
    start = time.process_time()
    selected = rulewood.choose_audience(model, path, top=audience_size, **options).people
    cost = time.process_time() - start, read_memory_mb("VmHWM")
    probabilities = np.sort(model.predict(path)["p_yes"].to_numpy()[suppressed_count:])[::-1]
    check_result(
        np.array_equal(selected["propensity"], probabilities[:audience_size]),
        "the rows with the highest propensity are selected",
    )
    check_result(selected.join(suppressed, on="customer").is_empty(), "no suppressed key is selected")
    return cost


def _write_table(directory: Path, row_count: int) -> Path:
    """Write synthetic loan applications with unique, shuffled keys to Parquet, and return the path."""
    import polars as pl

    from rulewood.synthetic import loan_applications

    ids = pl.Series(np.random.default_rng(0).permutation(row_count)).cast(pl.String)
    frame = loan_applications(row_count).with_columns(customer="customer-" + ids.str.zfill(9))
    frame.write_parquet(path := directory / f"{row_count}.parquet")
    return path
