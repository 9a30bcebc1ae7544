"""Every algorithm with default options on tables of many shapes, with one LightGBM tree as a reference."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import NamedTuple

from benchmarks.harness import (
    check_result,
    measure_latency,
    measure_min_seconds,
    read_memory_mb,
    run_in_peer_env,
    run_in_rulewood_env,
    scale_count,
)
from benchmarks.measurements import GridCell
from benchmarks.shapes import TableShape

_MEDIUM_SHAPE = TableShape("500,000 rows", row_count=500_000)
_LARGE_SHAPE = TableShape("5,000,000 rows", row_count=5_000_000)
SHAPES = [
    TableShape("Baseline"),
    TableShape("500 rows", row_count=500),
    _MEDIUM_SHAPE,
    _LARGE_SHAPE,
    TableShape("5 columns", column_count=5),
    TableShape("500 columns", row_count=20_000, column_count=500),
    TableShape("50,000 categories", category_count=50_000),
    TableShape("26 classes", class_count=26),
    TableShape("60% missing", missing_fraction=0.6),
]
_WARM_UP_ROW_COUNT, _MBR_QUERY_COUNT, _RECORD_COUNT = 2_000, 1_000, 100


class Costs(NamedTuple):
    training_seconds: float
    nanoseconds_per_row: float
    latency_microseconds: float | None = None
    peak_mb: float = 0
    scoring_growth: float = 0
    """The time to score all rows divided by the time to score 10% of them, with the same model."""


_COST_GRIDS = ["Training time, s", "Batch scoring time, ns per row", "Single-record latency, µs"]
"""The grids for the first three fields of `Costs`."""
_GROWTH_GRID = "From 500,000 to 5,000,000 rows, ×"


def run_benchmark() -> Iterator[GridCell]:
    """Yield each algorithm's costs on each shape, then their growth from 500,000 to 5,000,000 rows."""
    from rulewood.core.learner import ALGORITHMS, get_learner_class

    results: dict[tuple[str, TableShape], Costs] = {}
    for shape in SHAPES:
        with TemporaryDirectory() as directory:
            path = Path(directory, "table.parquet")
            scaled_shape = replace(shape, row_count=scale_count(shape.row_count))
            scaled_shape.generate_frame().write_parquet(path, compression="uncompressed")
            for algorithm in ALGORITHMS:
                if shape.class_count == 2 or get_learner_class(algorithm).supports_multiclass:
                    results[algorithm, shape] = run_in_rulewood_env(measure_rulewood, path, algorithm)
            results["LightGBM, one tree", shape] = run_in_peer_env(measure_lightgbm, path)
    for (algorithm, shape), costs in results.items():
        for grid, cost in zip(_COST_GRIDS, costs, strict=False):
            if cost is not None:
                yield GridCell(grid, algorithm, shape.name, cost)
    table_mb = scale_count(_LARGE_SHAPE.row_count) * (_LARGE_SHAPE.column_count + 1) * 8 / 1e6
    for algorithm in ALGORITHMS:
        medium, large = results[algorithm, _MEDIUM_SHAPE], results[algorithm, _LARGE_SHAPE]
        retrained_growth = 10 * large.nanoseconds_per_row / medium.nanoseconds_per_row
        for column, value, limit in (
            ("Training time growth", large.training_seconds / medium.training_seconds, 12),
            ("Scoring time growth, same model", large.scoring_growth, 12),
            ("Scoring time growth, retrained model", retrained_growth, 12),
            ("Training peak memory growth", large.peak_mb / medium.peak_mb, 12),
            ("Peak memory / table size", large.peak_mb / table_mb, 2),
        ):
            yield GridCell(_GROWTH_GRID, algorithm, column, value, limit)


def measure_rulewood(path: Path, algorithm: str) -> Costs:
    """Train `algorithm` once on the Parquet file at `path`, score the same rows and return the costs."""
    import polars as pl

    import rulewood

    train_model = partial(rulewood.train, target="y", algorithm=algorithm, positive="a")
    warm_up_frame = pl.read_parquet(path, n_rows=_WARM_UP_ROW_COUNT)
    train_model(warm_up_frame).predict(warm_up_frame)
    baseline_mb, frame, models = read_memory_mb("VmRSS"), pl.read_parquet(path), []
    training_seconds = timeit(lambda: models.append(train_model(frame)), number=1)
    peak_mb, (model,) = read_memory_mb("VmHWM") - baseline_mb, models
    queries = frame.head(_MBR_QUERY_COUNT) if algorithm == "mbr" else frame
    is_correct = model.predict(queries)["prediction"].cast(pl.String) == queries["y"]
    check_result(
        is_correct.mean() > 0.9 / frame["y"].n_unique(), f"accuracy of {algorithm} > 0.9 / class count"
    )
    subset_seconds, total_seconds = (
        measure_min_seconds(partial(model.predict, queries[: len(queries) // divisor]), 2)
        for divisor in (10, 1)
    )
    latency = measure_latency(partial(model.predict_one, reasons=False), frame.head(_RECORD_COUNT).to_dicts())
    return Costs(
        training_seconds, total_seconds / len(queries) * 1e9, latency, peak_mb, total_seconds / subset_seconds
    )


def measure_lightgbm(path: Path) -> Costs:
    """Time one boosting round and batch scoring, from a pandas frame whose categories are already encoded.

    With more than two classes, LightGBM trains one tree per class.
    """
    import lightgbm
    import pandas as pd

    frame = pd.read_parquet(path)
    frame = frame.astype(dict.fromkeys(frame.select_dtypes(object), "category"))
    labels = frame.pop("y")
    tree = lightgbm.LGBMClassifier(n_estimators=1, learning_rate=1, n_jobs=1, verbosity=-1)
    training_seconds = measure_min_seconds(partial(tree.fit, frame, labels), 1)
    scoring_seconds = measure_min_seconds(partial(tree.predict_proba, frame), 1)
    return Costs(training_seconds, scoring_seconds / len(frame) * 1e9)
