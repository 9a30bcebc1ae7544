"""CSV ingestion against `polars.read_csv`, and CSV-to-CSV scoring against pandas with scikit-learn."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.growing import TREE_OPTIONS
from benchmarks.harness import (
    PEERS_PYTHON,
    check_result,
    measure_min_seconds,
    run_in_peer_env,
    run_in_rulewood_env,
    run_pinned_command,
)
from benchmarks.measurements import Comparison, compare_with_limit
from benchmarks.synthetic import FEATURE_NAMES, SyntheticDataset, get_datasets

_TRAINING_ROW_COUNT = 50_000
_PEER_SCRIPT = """
import pickle, sys, pandas
tree, categories = pickle.load(open(sys.argv[1], "rb"))
table = pandas.read_csv(sys.argv[2])
codes = {name: pandas.Categorical(table[name], labels).codes for name, labels in categories.items()}
probabilities = tree.predict_proba(table.drop(columns="y").assign(**codes).to_numpy("float32"))
scored = table.assign(prediction=probabilities.argmax(1), p_0=probabilities[:, 0], p_1=probabilities[:, 1])
scored.to_csv(sys.argv[3], index=False)
"""
_RULEWOOD_SCRIPT = """
import atexit, runpy
atexit.register(lambda: print(open("/proc/self/status").read()))
runpy.run_module("rulewood_cli", run_name="__main__")
"""


def run_benchmark() -> Iterator[Comparison]:
    """Yield the time to read each dataset from CSV, and the time and peak memory to score it."""
    for dataset in get_datasets(1_000_000):
        with TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            run_in_rulewood_env(prepare_rulewood, dataset, directory)
            seconds, polars_seconds = run_in_rulewood_env(measure_ingestion, directory / "all.csv")
            label = f"CSV ingestion, {dataset} rows"
            yield Comparison(label, seconds, polars_seconds, "polars.read_csv", "s", 1 / 1.5, False)
            yield from _measure_scoring(dataset, directory)


def prepare_rulewood(dataset: SyntheticDataset, directory: Path) -> None:
    """Write `all.csv`, `half.csv` and a store that holds a trained tree to `directory`."""
    import rulewood
    from rulewood_store import Store

    frame = dataset.to_frame()
    frame.write_csv(directory / "all.csv", float_precision=6)
    frame.head(len(frame) // 2).write_csv(directory / "half.csv", float_precision=6)
    model = rulewood.train(frame.head(_TRAINING_ROW_COUNT), prune="none", **TREE_OPTIONS)
    Store(f"sqlite:///{directory}/store.db").publish("tree", model)


def prepare_peer(dataset: SyntheticDataset, directory: Path) -> None:
    """Write a trained scikit-learn tree and the category labels to `tree.pickle` in `directory`."""
    import pickle

    from sklearn.tree import DecisionTreeClassifier

    training_set = dataset.head(_TRAINING_ROW_COUNT)
    tree = DecisionTreeClassifier(max_depth=8).fit(training_set.to_matrix(), training_set.read_column("y"))
    (directory / "tree.pickle").write_bytes(pickle.dumps((tree, dataset.categories)))


def measure_ingestion(path: Path) -> tuple[float, float]:
    """Return Rulewood's seconds to read, type and encode a CSV file, and Polars' seconds to read it."""
    import polars as pl

    from rulewood.data.dataset_builder import build_dataset
    from rulewood.data.inference.column_options import ColumnOptions
    from rulewood.data.sources import open_table
    from rulewood.data.table import ReadOptions

    def ingest_file() -> None:
        with open_table(path, ReadOptions()) as table:
            dataset, _ = build_dataset(table, "y", ColumnOptions())
        feature_names = [feature.name for feature in dataset.schema.features]
        check_result(feature_names == FEATURE_NAMES, "every column is read")

    return measure_min_seconds(ingest_file), measure_min_seconds(lambda: pl.read_csv(path))


def _measure_scoring(dataset: SyntheticDataset, directory: Path) -> Iterator[Comparison]:
    """Time CSV-to-CSV scoring as whole processes. Limit peak memory to 110% of that for half the rows."""
    output_path, peaks_mb = directory / "scored.csv", {}

    def run_rulewood(file_name: str) -> None:
        store_flag = f"--store=sqlite:///{directory}/store.db"
        arguments = ["predict", "tree", directory / file_name, "--output", output_path, store_flag]
        status = run_pinned_command([sys.executable, "-c", _RULEWOOD_SCRIPT, *arguments])
        peaks_mb[file_name] = int(re.findall(rb"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6

    def run_peer() -> None:
        paths = directory / "tree.pickle", directory / "all.csv", output_path
        run_pinned_command([PEERS_PYTHON, "-c", _PEER_SCRIPT, *paths])

    run_in_peer_env(prepare_peer, dataset, directory)
    run_rulewood("half.csv")
    durations = []
    for score_file, min_runs in ((lambda: run_rulewood("all.csv"), 2), (run_peer, 1)):
        durations.append(measure_min_seconds(score_file, min_runs))
        check_result(output_path.read_bytes().count(b"\n") == dataset.row_count + 1, "every row is written")
    seconds, peer_seconds = durations
    label = f"CSV-to-CSV scoring, {dataset} rows"
    yield Comparison(label, seconds, peer_seconds, "pandas, scikit-learn", "s", 3, False)
    limit, note = 1.1 * peaks_mb["half.csv"], "the limit is 110% of the peak for half the rows"
    yield compare_with_limit(f"{label}, peak memory", peaks_mb["all.csv"], limit, "MB", note)
