"""Naive Bayes scoring throughput, against scikit-learn."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness import check_result, measure_min_seconds, run_in_peer_env, run_in_rulewood_env
from benchmarks.measurements import Comparison, compare_with_fastest
from benchmarks.synthetic import SMALL_ROW_COUNT, SyntheticDataset, get_datasets

ROUND_COUNT = 3
_TRAINING_ROW_COUNT = 100_000


def run_benchmark() -> Iterator[Comparison]:
    """Yield the throughput on a large and on a small batch of each dataset."""
    for dataset in get_datasets(1_000_000):
        batches = [dataset, dataset.head(SMALL_ROW_COUNT)]
        accuracy, throughputs = run_in_rulewood_env(measure_rulewood, dataset, batches)
        peer_accuracy, peer_throughputs = run_in_peer_env(measure_sklearn, dataset, batches)
        note = f"accuracy {accuracy:.4f} vs {peer_accuracy:.4f}"
        check_result(accuracy > peer_accuracy - 0.01, f"accuracy is within 0.01 of the best peer's ({note})")
        for batch, throughput, by_peer in zip(batches, throughputs, peer_throughputs, strict=True):
            yield compare_with_fastest(
                f"Naive Bayes throughput, {batch} rows", throughput, by_peer, "rows/s", 5, note
            )


def measure_rulewood(dataset: SyntheticDataset, batches: list[SyntheticDataset]) -> tuple[float, list[float]]:
    """Return Rulewood's test accuracy, and its rows per second for each batch."""
    import rulewood

    model = rulewood.train(
        dataset.head(_TRAINING_ROW_COUNT).to_frame(), target="y", algorithm="bayes", holdout=0
    )
    test_set = dataset.get_test_set()
    predictions = model.predict(test_set.to_frame())
    check_result(np.allclose(predictions["p_0"] + predictions["p_1"], 1), "probabilities sum to 1")
    throughputs = [
        batch.row_count / measure_min_seconds(partial(model.predict, batch.to_frame())) for batch in batches
    ]
    return test_set.compute_accuracy(predictions["p_1"]), throughputs


def measure_sklearn(
    dataset: SyntheticDataset, batches: list[SyntheticDataset]
) -> tuple[float, list[dict[str, float]]]:
    """Return scikit-learn's best test accuracy, and each estimator's rows per second for each batch.

    Neither estimator accepts mixed feature types, so its input is imputed or binned outside the timing.
    """
    import sklearn
    from sklearn.naive_bayes import CategoricalNB, GaussianNB

    sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
    training_set, test_set = dataset.head(_TRAINING_ROW_COUNT), dataset.get_test_set()
    means = np.nanmean(training_set.to_matrix(), axis=0)
    edges = np.nanquantile(training_set.to_matrix(), np.linspace(0, 1, 41)[1:], axis=0)

    def impute_means(batch: SyntheticDataset) -> np.ndarray:
        matrix = batch.to_matrix(order="F")
        return np.asfortranarray(np.where(np.isnan(matrix), means, matrix))

    def bin_features(batch: SyntheticDataset) -> np.ndarray:
        return np.array(list(map(np.searchsorted, edges.T, batch.to_matrix(order="F").T))).T

    estimators = (GaussianNB(), impute_means), (CategoricalNB(min_categories=len(edges) + 1), bin_features)
    accuracies = []
    throughputs: list[dict[str, float]] = [{} for _ in batches]
    for model, preprocess in estimators:
        model.fit(preprocess(training_set), training_set.read_column("y"))
        accuracies.append(test_set.compute_accuracy(model.predict_proba(preprocess(test_set))[:, 1]))
        check_result(accuracies[-1] > 0.55, f"accuracy of {model} > 0.55 (got {accuracies[-1]})")
        for batch, by_peer in zip(batches, throughputs, strict=True):
            seconds = measure_min_seconds(partial(model.predict_proba, preprocess(batch)))
            by_peer[f"scikit-learn {type(model).__name__}"] = batch.row_count / seconds
    return max(accuracies), throughputs
