"""Scorecard training time, internal validation included, against optbinning with a logistic regression."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.accuracy import MAX_RULES, Columns, build_pandas_frame, load_columns, train_optbinning
from benchmarks.harness import (
    check_result,
    measure_min_seconds,
    run_in_peer_env,
    run_in_rulewood_env,
    scale_count,
)
from benchmarks.measurements import Comparison
from benchmarks.synthetic import FEATURE_NAMES, SyntheticDataset, get_datasets


class TrainingResult(NamedTuple):
    milliseconds: float
    auc: float


def run_benchmark() -> Iterator[Comparison]:
    """Yield the training time on three public and four synthetic datasets."""
    tables = {name: load_columns(name) for name in ("taiwan", "adult", "bank")}
    tables |= {f"synthetic {dataset}": _read_columns(dataset) for dataset in get_datasets(30_000, 300_000)}
    for name, (columns, labels) in tables.items():
        row_indexes = np.linspace(0, len(labels) - 1, scale_count(len(labels))).astype(int)
        table = {column: values[row_indexes] for column, values in columns.items()}, labels[row_indexes]
        result = run_in_rulewood_env(measure_rulewood, *table)
        peer = run_in_peer_env(measure_optbinning, *table)
        label, note = f"Scorecard training, {name}", f"training AUC {result.auc:.4f} vs {peer.auc:.4f}"
        yield Comparison(label, result.milliseconds, peer.milliseconds, "optbinning", "ms", 2, False, note)


def measure_rulewood(columns: Columns, labels: np.ndarray) -> TrainingResult:
    """Time Rulewood's scorecard training from a pandas frame."""
    import rulewood

    frame = build_pandas_frame(columns).assign(y=labels)
    train_model = partial(rulewood.train, frame, "y", "scorecard", max_rules=MAX_RULES, holdout=0)
    auc = _check_auc(labels, train_model().predict(frame)["p_1"])
    return TrainingResult(measure_min_seconds(train_model) * 1e3, auc)


def measure_optbinning(columns: Columns, labels: np.ndarray) -> TrainingResult:
    """Time optbinning and a logistic regression, from a pandas frame."""
    frame = build_pandas_frame(columns)
    train_model = partial(train_optbinning, frame, labels)
    auc = _check_auc(labels, train_model().predict_proba(frame)[:, 1])
    return TrainingResult(measure_min_seconds(train_model, min_runs=2) * 1e3, auc)


def _read_columns(dataset: SyntheticDataset) -> tuple[Columns, np.ndarray]:
    columns = {name: dataset.read_column(name) for name in FEATURE_NAMES}
    columns |= {name: np.nan_to_num(columns[name], nan=-1).astype(int) for name in dataset.categories}
    return columns, dataset.read_column("y").astype(int)


def _check_auc(labels: np.ndarray, probabilities: Any) -> float:
    """Check that the AUC of `probabilities` exceeds 0.7, and return it."""
    from sklearn.metrics import roc_auc_score

    auc = float(roc_auc_score(labels, probabilities))
    check_result(auc > 0.7, f"AUC > 0.7 (got {auc})")
    return auc
