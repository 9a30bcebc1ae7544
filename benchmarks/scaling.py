"""How training and scoring scale with synthetic Parquet data, on two Dask workers of 2 GB each."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import check_result, read_memory_mb, scale_count
from benchmarks.measurements import RESULTS_DIRECTORY, Comparison, compare_with_limit
from benchmarks.synthetic import FEATURE_NAMES, SMALL_ROW_COUNT

_SMALL_PARTITION_COUNT, _LARGE_PARTITION_COUNT = 5, 50
_ROWS_PER_PARTITION = 1_000_000
_WORKER_MEMORY_MB = 2_000
_SINGLE_THREAD_VARIABLES = {"POLARS_MAX_THREADS": "1", "NUMBA_NUM_THREADS": "1"}


def run_benchmark() -> Iterator[Comparison]:
    """Yield the growth in training and scoring time from 5 to 50 partitions, and the workers' peak memory."""
    from distributed import Client, LocalCluster

    row_count = scale_count(_ROWS_PER_PARTITION)
    tables = (
        _generate_table(4, 20 * SMALL_ROW_COUNT),  # Warm-up.
        _generate_table(_SMALL_PARTITION_COUNT, row_count),
        _generate_table(_LARGE_PARTITION_COUNT, row_count),
    )
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=_WORKER_MEMORY_MB * 10**6,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        env=_SINGLE_THREAD_VARIABLES,
    )
    with cluster, Client(cluster) as client:
        worker_pids = client.run(os.getpid)
        _, small_seconds, large_seconds = (
            _measure_stages(table, cluster.scheduler_address) for table in tables
        )
        check_result(
            client.run(os.getpid) == worker_pids, "no worker is restarted for exceeding its memory limit"
        )
        peaks_mb = client.run(read_memory_mb, "VmHWM")
    sizes = f"{_SMALL_PARTITION_COUNT * row_count:,} to {_LARGE_PARTITION_COUNT * row_count:,} rows"
    for stage in large_seconds:
        growth = large_seconds[stage] / small_seconds[stage]
        note = f"{small_seconds[stage]:.1f} to {large_seconds[stage]:.1f} s"
        yield compare_with_limit(f"Dask {stage}, time growth from {sizes}", growth, 12, "×", note)
    for number, peak_mb in enumerate(peaks_mb.values(), start=1):
        yield compare_with_limit(f"Dask worker {number}, peak memory", peak_mb, _WORKER_MEMORY_MB, "MB")


def _measure_stages(input_directory: Path, scheduler: str) -> dict[str, float]:
    """Train a tree on `input_directory` and score it on the cluster, and return each stage's seconds."""
    import polars as pl

    import rulewood
    from rulewood.cluster.scoring import predict_to_folder

    with tempfile.TemporaryDirectory(dir=RESULTS_DIRECTORY) as output_directory:
        start = time.perf_counter()
        model = rulewood.train(input_directory, "y", scheduler=scheduler, max_rules=64)
        training_end = time.perf_counter()
        predict_to_folder(model, input_directory, output_directory, scheduler)
        scoring_end = time.perf_counter()
        inputs, outputs = pl.scan_parquet(input_directory), pl.scan_parquet(output_directory)
        is_correct = pl.col("prediction").cast(pl.String) == pl.col("y").cast(pl.String)
        row_count, accuracy = outputs.select(pl.len(), is_correct.mean()).collect(engine="streaming").row(0)
        check_result(row_count == inputs.select(pl.len()).collect().item(), "every row is scored")
        check_result(accuracy > 0.7, f"accuracy > 0.7 (got {accuracy})")
        expected = model.predict(inputs.tail(SMALL_ROW_COUNT))
        actual = outputs.tail(SMALL_ROW_COUNT).select(expected.columns).collect()
        check_result(actual.equals(expected), "distributed predictions match local predictions")
    return {"tree training": training_end - start, "scoring": scoring_end - training_end}


def _generate_table(partition_count: int, row_count: int) -> Path:
    """Write Parquet partitions of `row_count` rows each, unless they are cached, and return their directory.

    There are 20 float32 features. The label depends on five of them and on noise.
    """
    import polars as pl

    directory = RESULTS_DIRECTORY / "tables" / f"partitioned-{partition_count}x{row_count}"
    if not directory.exists():
        staging_directory = directory.with_suffix(".part")
        staging_directory.mkdir(parents=True, exist_ok=True)
        for index in range(partition_count):
            rng = np.random.default_rng(index)
            x = rng.random((len(FEATURE_NAMES), row_count), np.float32) * 2 - 1
            y = x[0] + x[1] * x[2] + abs(x[3]) - x[4] / 2 + rng.normal(0, 0.3, row_count) > 0.5
            frame = pl.DataFrame(dict(zip(FEATURE_NAMES, x, strict=True)) | {"y": y.astype(np.int8)})
            frame.write_parquet(staging_directory / f"part-{index:02}.parquet", compression="uncompressed")
        staging_directory.rename(directory)
    return directory
