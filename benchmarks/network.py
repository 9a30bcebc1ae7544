"""Neural network training time, against the time that scikit-learn's MLP needs for the same test loss."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness import check_result, measure_min_seconds, run_in_peer_env, run_in_rulewood_env
from benchmarks.measurements import Comparison, compare_with_fastest
from benchmarks.synthetic import FEATURE_NAMES, SMALL_ROW_COUNT, SyntheticDataset, get_datasets

_PEER_HYPERPARAMETERS = [(64, 256, 0.003), (64, 512, 0.01), (64, 2048, 0.02), (128, 1024, 0.01)]
"""Hidden units, batch size and learning rate."""
_PEER_TIMEOUT_SECONDS = 3.5
_LOSS_TOLERANCE_FACTOR = 1.01
"""A peer's loss up to 1% above Rulewood's counts as equal, which favours the peer."""


def run_benchmark() -> Iterator[Comparison]:
    """Yield the training time on each dataset.

    Rulewood uses early stopping. The peer stops at the first epoch that reaches Rulewood's test loss, and
    computing that loss is not timed.
    """
    for dataset in get_datasets(100_000):
        seconds, loss = run_in_rulewood_env(measure_rulewood, dataset)
        curves = run_in_peer_env(measure_sklearn, dataset, loss * _LOSS_TOLERANCE_FACTOR)
        min_peer_loss = min(epoch_loss for curve in curves.values() for _, epoch_loss in curve)
        check_result(min_peer_loss < 0.6, f"the peer's log-loss < 0.6 (got {min_peer_loss:.4f})")
        target_loss = max(loss * _LOSS_TOLERANCE_FACTOR, min_peer_loss)
        peer_seconds = {
            name: min(durations)
            for name, curve in curves.items()
            if (durations := [elapsed for elapsed, epoch_loss in curve if epoch_loss <= target_loss])
        }
        note = f"test log-loss {loss:.4f} vs {min_peer_loss:.4f}"
        if min_peer_loss > loss * _LOSS_TOLERANCE_FACTOR:
            note += ", the peer's minimum before its timeout"
        yield compare_with_fastest(f"Network training, {dataset} rows", seconds, peer_seconds, "s", 2, note)


def measure_rulewood(dataset: SyntheticDataset) -> tuple[float, float]:
    """Return Rulewood's seconds to train from a frame with default options, and its test log-loss."""
    import rulewood

    train_model = partial(rulewood.train, target="y", algorithm="network", holdout=0)
    train_model(dataset.head(SMALL_ROW_COUNT).to_frame())
    frame, test_set = dataset.to_frame(), dataset.get_test_set(50_000)
    loss = _compute_log_loss(test_set, train_model(frame).predict(test_set.to_frame())["p_1"].to_numpy())
    return measure_min_seconds(partial(train_model, frame)), loss


def measure_sklearn(dataset: SyntheticDataset, target_loss: float) -> dict[str, list[tuple[float, float]]]:
    """Return the elapsed seconds and test loss after each epoch, for each set of hyperparameters.

    Training stops at `target_loss`, at the timeout or after 60 epochs. Preprocessing is not timed.
    """
    import sklearn
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
    test_set = dataset.get_test_set(50_000)
    preprocessor = make_column_transformer(
        (
            OneHotEncoder(sparse_output=False, handle_unknown="ignore"),
            list(map(FEATURE_NAMES.index, dataset.categories)),
        ),
        remainder=make_pipeline(StandardScaler(), SimpleImputer(add_indicator=True)),
    ).fit(dataset.to_matrix())
    training_matrix, test_matrix = (
        np.ascontiguousarray(preprocessor.transform(split.to_matrix()), np.float32)
        for split in (dataset, test_set)
    )
    labels, curves = dataset.read_column("y").astype(int), {}
    for unit_count, batch_size, learning_rate in _PEER_HYPERPARAMETERS:
        model = MLPClassifier(
            (unit_count,),
            batch_size=min(batch_size, dataset.row_count),
            learning_rate_init=learning_rate,
            random_state=np.random.RandomState(0),
        )
        model.partial_fit(training_matrix[:batch_size], labels[:batch_size], classes=[0, 1])
        curve: list[tuple[float, float]] = []
        elapsed, loss = 0.0, np.inf
        while elapsed < _PEER_TIMEOUT_SECONDS and loss > target_loss and len(curve) < 60:
            # A single `fit` would validate its input once, so subtract each epoch's validation time.
            start = time.perf_counter()
            model._validate_input(training_matrix, labels, incremental=True, reset=False)
            fit_start = time.perf_counter()
            model._fit(training_matrix, labels, incremental=True)
            elapsed += time.perf_counter() - fit_start - (fit_start - start)
            loss = _compute_log_loss(test_set, model.predict_proba(test_matrix)[:, 1])
            curve.append((elapsed, loss))
        curves[f"scikit-learn MLP, {unit_count} units, batch {batch_size}, rate {learning_rate}"] = curve
    return curves


def _compute_log_loss(test_set: SyntheticDataset, probabilities: np.ndarray) -> float:
    likelihoods = np.where(test_set.read_column("y"), probabilities, 1 - probabilities)
    return float(-np.log(likelihoods.clip(1e-7)).mean())
