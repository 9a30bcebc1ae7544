"""Peak memory of training relative to the table size, and how training time scales with the row count."""

from collections.abc import Iterator
from functools import partial
from timeit import timeit

from benchmarks.harness import read_memory_mb, run_in_rulewood_env
from benchmarks.measurements import GridCell
from benchmarks.synthetic import FEATURE_NAMES, SMALL_ROW_COUNT, SyntheticDataset, get_datasets

_GRID = "Training on 1,000,000 rows, ×"


def run_benchmark() -> Iterator[GridCell]:
    """Yield each algorithm's relative peak memory and growth in training time, for each dataset."""
    from rulewood.core.learner import ALGORITHMS

    for dataset in get_datasets(1_000_000):
        table_mb = dataset.row_count * (len(FEATURE_NAMES) + 1) * 8 / 1e6
        for algorithm in ALGORITHMS:
            peak_mb, growth = run_in_rulewood_env(measure_training, dataset, algorithm)
            yield GridCell(
                _GRID, algorithm, f"Peak memory / table size, {dataset.kind}", peak_mb / table_mb, 2
            )
            yield GridCell(_GRID, algorithm, f"Time growth, {dataset.kind}", growth, 12)


def measure_training(dataset: SyntheticDataset, algorithm: str) -> tuple[float, float]:
    """Return the peak MB above a warmed-up process, and the training time relative to 10% of the rows."""
    import rulewood

    train_model = partial(rulewood.train, target="y", algorithm=algorithm, positive=1)
    train_model(dataset.head(SMALL_ROW_COUNT).to_frame())
    baseline_mb = read_memory_mb("VmRSS")
    frame = dataset.to_frame()
    seconds = timeit(partial(train_model, frame), number=1)
    peak_mb = read_memory_mb("VmHWM") - baseline_mb
    return peak_mb, seconds / timeit(partial(train_model, frame.head(dataset.row_count // 10)), number=1)
