"""Mean test AUC and log-loss with at most 32 rules, over five stratified folds of public datasets."""

import json
import re
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.agreement import DATA_DIRECTORY
from benchmarks.harness import get_scale, run_in_peer_env, run_in_rulewood_env
from benchmarks.measurements import RESULTS_DIRECTORY, Comparison, GridCell, Measurement

MAX_RULES = 32
DATASETS = {
    # The file, its target column, and the columns that are unavailable at decision time.
    "credit-g": ("credit/credit-g.arff", "class", []),
    "credit-a": ("credit/credit-a.arff", "class", []),
    "adult": ("credit/adult.data.gz", "column_15", []),
    "bank": ("credit/bank-full.csv.gz", "y", ["duration"]),
    "taiwan": ("credit/taiwan-default.csv.gz", "Y", ["ID"]),
    "shoppers": ("credit/online_shoppers_intention.csv.gz", "Revenue", []),
    "audit": ("pmml/knime/Audit.csv", "Adjusted", []),
    **{
        name: (f"classic/{name}.arff", None, [])
        for name in ("breast-w", "vote", "labor", "kr-vs-kp", "mushroom")
    },
}
_DATASET_GROUPS = {"development datasets": list(DATASETS)[:6], "other datasets": list(DATASETS)[6:]}
_TARGET_AUCS = {"scorecard": 0.857, "tree": 0.839}
_PEERS_BY_ALGORITHM = {"scorecard": ["optbinning"], "tree": ["scikit-learn tree", "LightGBM, one tree"]}
_BOOSTED_PEER = "boosted LightGBM"
_GRID = "AUC %"

Columns = dict[str, np.ndarray]
"""Floats with NaN for missing, or integer category codes with -1 for missing."""
Metrics = tuple[float, float]
"""AUC and log-loss."""


def run_benchmark() -> Iterator[Measurement]:
    """Yield the AUC on each dataset, and each group's mean AUC and log-loss against the best peer."""
    for group, names in _DATASET_GROUPS.items():
        names = names[: max(1, round(len(names) * get_scale()))]
        peer_metrics = {peer: [get_peer_metrics(peer, name) for name in names] for peer in _PEER_TRAINERS}
        for algorithm, peers in _PEERS_BY_ALGORITHM.items():
            metrics = [run_in_rulewood_env(evaluate_rulewood, algorithm, name) for name in names]
            for index, name in enumerate(names):
                best_peer = max(peers, key=lambda peer: peer_metrics[peer][index])
                yield GridCell(_GRID, name, f"`{algorithm}`", 100 * metrics[index][0])
                yield GridCell(_GRID, name, f"Best peer {algorithm}", 100 * peer_metrics[best_peer][index][0])
            mean_auc, mean_loss = _average_metrics(metrics)
            peer_means = {peer: _average_metrics(peer_metrics[peer]) for peer in [*peers, _BOOSTED_PEER]}
            auc_label, loss_label = f"{algorithm}, mean AUC, {group}", f"{algorithm}, mean log-loss, {group}"
            yield _compare_auc(auc_label, (mean_auc, mean_loss), peer_means)
            peer_loss, best_peer = min((peer_means[peer][1], peer) for peer in peers)
            yield Comparison(loss_label, mean_loss, peer_loss, best_peer, "nats", 1, False)
            if names == _DATASET_GROUPS["development datasets"]:
                yield Comparison(
                    auc_label, 100 * mean_auc, 100 * _TARGET_AUCS[algorithm], None, "AUC %", 1, True
                )
        for name, (auc, _) in zip(names, peer_metrics[_BOOSTED_PEER], strict=True):
            yield GridCell(_GRID, name, "Boosted LightGBM", 100 * auc)


def _average_metrics(metrics: list[Metrics]) -> Metrics:
    return fmean(auc for auc, _ in metrics), fmean(loss for _, loss in metrics)


def _compare_auc(label: str, metrics: Metrics, peer_metrics: dict[str, Metrics]) -> Comparison:
    """Compare the AUC in `metrics` with that of the best peer other than the boosted ensemble."""
    best_peer = max(peer_metrics.keys() - {_BOOSTED_PEER}, key=lambda peer: (peer_metrics[peer], peer))
    all_metrics = {"Rulewood": metrics, **peer_metrics}
    note = "; ".join(f"{name} {auc:.4f}/{loss:.4f}" for name, (auc, loss) in all_metrics.items())
    return Comparison(
        label, 100 * metrics[0], 100 * peer_metrics[best_peer][0], best_peer, "AUC %", 1, True, note
    )


def load_dataset(name: str) -> Any:
    """Read the public dataset `name` as an encoded Rulewood dataset."""
    from rulewood.training.job import TrainingJob

    relative_path, target, ignored_columns = DATASETS[name]
    path = DATA_DIRECTORY / relative_path
    target = target or re.findall(r"(?im)^@attribute\s+'?([^'\s]+)", path.read_text())[-1]
    job = TrainingJob.from_options(
        "bayes", {"ignore": ignored_columns, "no_header": ".data" in relative_path}
    )
    return job.read_dataset(path, target)[0]


def load_columns(name: str) -> tuple[Columns, np.ndarray]:
    """Return the features and labels of dataset `name` for the peers, with Rulewood's rows and types."""
    dataset, columns = load_dataset(name), {}
    for index, feature in enumerate(dataset.schema.features):
        values = np.array(dataset.get_column(index))
        columns[f"x{index}"] = values if feature.is_numeric else np.nan_to_num(values, nan=-1).astype(int)
    return columns, dataset.class_indexes


def evaluate_rulewood(algorithm: str, name: str) -> Metrics:
    """Cross-validate `algorithm` on dataset `name`."""
    from rulewood.evaluation.outcomes import score_rows
    from rulewood.training.job import TrainingJob

    dataset, learner = (
        load_dataset(name),
        TrainingJob.from_options(algorithm, {"max_rules": MAX_RULES}).learner,
    )

    def predict_fold(train_rows: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        predictor = learner.fit(dataset.take_rows(train_rows))
        return score_rows(predictor, dataset.take_rows(test_rows)).probabilities[1]

    return _cross_validate(predict_fold, dataset.class_indexes)


def get_peer_metrics(peer: str, name: str) -> Metrics:
    """Cross-validate `peer` on dataset `name`, or read the cached result.

    The metrics do not depend on the hardware. Delete `results/accuracy` to recompute them.
    """
    path = RESULTS_DIRECTORY / "accuracy" / f"{peer}, {name}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(run_in_peer_env(_evaluate_peer, peer, *load_columns(name))))
    return tuple(json.loads(path.read_text()))


def _evaluate_peer(peer: str, columns: Columns, labels: np.ndarray) -> Metrics:
    frame = build_pandas_frame(columns)

    def predict_fold(train_rows: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        model = _PEER_TRAINERS[peer](frame.iloc[train_rows], labels[train_rows])
        return model.predict_proba(frame.iloc[test_rows])[:, 1]

    return _cross_validate(predict_fold, labels)


def _cross_validate(
    predict_fold: Callable[[np.ndarray, np.ndarray], np.ndarray], labels: np.ndarray
) -> Metrics:
    """Average the metrics of `predict_fold(train_rows, test_rows)` over five stratified folds."""
    from sklearn.metrics import log_loss, roc_auc_score
    from sklearn.model_selection import StratifiedKFold

    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(labels, labels)
    predictions = [
        (labels[test_rows], predict_fold(train_rows, test_rows)) for train_rows, test_rows in folds
    ]
    return _average_metrics([(roc_auc_score(*pair), log_loss(*pair)) for pair in predictions])


def build_pandas_frame(columns: Columns) -> Any:
    """Build a pandas frame in which the integer columns are categorical."""
    import pandas as pd

    def to_categorical(codes: np.ndarray) -> Any:
        return pd.Categorical.from_codes(codes, [f"c{code}" for code in range(codes.max() + 1)])

    return pd.DataFrame(
        {
            name: to_categorical(values) if values.dtype.kind == "i" else values
            for name, values in columns.items()
        }
    )


def train_optbinning(frame: Any, labels: np.ndarray) -> Any:
    """Fit optbinning's weight-of-evidence transform, followed by a logistic regression."""
    from optbinning import BinningProcess
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    binning = BinningProcess(list(frame), categorical_variables=list(frame.select_dtypes("category")))
    # By default, optbinning gives missing values no weight of evidence.
    binning.binning_transform_params = {name: {"metric_missing": "empirical"} for name in frame}
    return make_pipeline(binning, LogisticRegression(max_iter=1000)).fit(frame, labels)


def _train_sklearn_tree(frame: Any, labels: np.ndarray) -> Any:
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder
    from sklearn.tree import DecisionTreeClassifier

    one_hot = (
        OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        list(frame.select_dtypes("category")),
    )
    tree = DecisionTreeClassifier(
        criterion="log_loss", min_samples_leaf=_get_min_leaf_size(labels), random_state=0
    )
    encoder = make_column_transformer(one_hot, remainder="passthrough")
    return make_pipeline(encoder, _create_leaf_count_search(tree, "max_leaf_nodes")).fit(frame, labels)


def _train_lightgbm_tree(frame: Any, labels: np.ndarray) -> Any:
    tree = _create_lightgbm(labels, n_estimators=1, learning_rate=1)
    return _create_leaf_count_search(tree, "num_leaves").fit(frame, labels)


def _train_boosted_lightgbm(frame: Any, labels: np.ndarray) -> Any:
    """Fit a boosted ensemble, choosing the tree count by early stopping in 3-fold cross-validation."""
    import lightgbm

    parameters = {"learning_rate": 0.05, "num_leaves": 16, "colsample_bytree": 0.5}
    cv_parameters = {"objective": "binary", "verbosity": -1, "min_child_samples": _get_min_leaf_size(labels)}
    dataset, early_stopping = lightgbm.Dataset(frame, labels), lightgbm.early_stopping(30, verbose=False)
    losses = lightgbm.cv(parameters | cv_parameters, dataset, 1000, nfold=3, callbacks=[early_stopping])
    tree_count = len(losses["valid binary_logloss-mean"])
    return _create_lightgbm(labels, n_estimators=tree_count, **parameters).fit(frame, labels)


def _create_lightgbm(labels: np.ndarray, **parameters: float) -> Any:
    from lightgbm import LGBMClassifier

    return LGBMClassifier(n_jobs=1, verbosity=-1, min_child_samples=_get_min_leaf_size(labels), **parameters)


def _get_min_leaf_size(labels: np.ndarray) -> int:
    return min(20, len(labels) // 20)


def _create_leaf_count_search(tree: Any, parameter_name: str) -> Any:
    """Wrap `tree` in a 3-fold grid search over its maximum leaf count, `parameter_name`."""
    from sklearn.model_selection import GridSearchCV, StratifiedKFold

    folds = StratifiedKFold(3, shuffle=True, random_state=0)  # Some datasets are in chronological order.
    return GridSearchCV(tree, {parameter_name: [4, 8, 16, MAX_RULES]}, scoring="roc_auc", cv=folds)


_PEER_TRAINERS = {
    "optbinning": train_optbinning,
    "scikit-learn tree": _train_sklearn_tree,
    "LightGBM, one tree": _train_lightgbm_tree,
    _BOOSTED_PEER: _train_boosted_lightgbm,
}
