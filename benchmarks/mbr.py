"""Exact k-nearest-neighbour (MBR) scoring with k = 5, against FAISS and scikit-learn."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness import (
    check_result,
    measure_latency,
    measure_min_seconds,
    run_in_peer_env,
    run_in_rulewood_env,
)
from benchmarks.measurements import Comparison, compare_with_fastest
from benchmarks.synthetic import FEATURE_NAMES, SMALL_ROW_COUNT, SyntheticDataset, get_datasets

K = 5
_QUERY_COUNT = 1_000
_CHECKED_QUERY_COUNT = 100


def run_benchmark() -> Iterator[Comparison]:
    """Yield the batch throughput and the single-query latency for each reference set."""
    for dataset in get_datasets(100_000, SMALL_ROW_COUNT):
        expected = _predict_by_brute_force(dataset)
        throughput, latency = run_in_rulewood_env(measure_rulewood, dataset, expected)
        peer_throughputs, peer_latencies = run_in_peer_env(measure_peers, dataset, expected)
        yield compare_with_fastest(
            f"kNN throughput, {dataset} references", throughput, peer_throughputs, "queries/s", 3
        )
        yield compare_with_fastest(f"kNN latency, {dataset} references", latency, peer_latencies, "µs", 3)


def measure_rulewood(dataset: SyntheticDataset, expected: np.ndarray) -> tuple[float, float]:
    """Return Rulewood's queries per second in a batch, and its microseconds per single query."""
    import rulewood

    model = rulewood.train(dataset.to_frame(), "y", "mbr", k=K, smoothing=0, weighting="equal", holdout=0)
    check_result(len(model.body.targets) == dataset.row_count, "every row is a reference")
    test_set = dataset.get_test_set(_QUERY_COUNT)
    frame, records = test_set.to_frame(), test_set.head(_CHECKED_QUERY_COUNT).to_records()
    check_result(
        np.allclose(model.predict(frame)["p_1"][:_CHECKED_QUERY_COUNT], expected),
        "batch predictions match brute force",
    )
    actual = [model.predict_one(record).probabilities["1"] for record in records]
    check_result(np.allclose(actual, expected), "single-query predictions match brute force")
    throughput = test_set.row_count / measure_min_seconds(partial(model.predict, frame))
    return throughput, measure_latency(model.predict_one, records)


def measure_peers(
    dataset: SyntheticDataset, expected: np.ndarray
) -> tuple[dict[str, float], dict[str, float]]:
    """Return each peer's queries per second in a batch, and its microseconds per single query.

    The queries are imputed, scaled and one-hot encoded outside the timing.
    """
    import faiss
    import sklearn
    from sklearn.neighbors import KNeighborsClassifier

    sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
    labels = dataset.read_column("y")
    references, queries = _encode_points(dataset, np.float32)
    flat_index = faiss.IndexFlatL2(references.shape[1])
    flat_index.add(references)
    classifier = KNeighborsClassifier(K, algorithm="brute").fit(references, labels)
    peers = {
        "FAISS flat": lambda rows: labels[flat_index.search(rows, K)[1]].sum(axis=1) / K,
        "scikit-learn": lambda rows: classifier.predict_proba(rows)[:, 1],
    }
    checked_queries = queries[:_CHECKED_QUERY_COUNT]
    for name, predict in peers.items():
        # float32 rounding can swap two neighbours at nearly the same distance.
        agreement = np.isclose(predict(checked_queries), expected).mean()
        check_result(agreement >= 0.98, f"agreement of {name} with brute force >= 0.98 (got {agreement})")
    throughputs = {
        name: len(queries) / measure_min_seconds(partial(predict, queries)) for name, predict in peers.items()
    }
    latencies = {
        name: measure_latency(predict, list(checked_queries[:, None])) for name, predict in peers.items()
    }
    return throughputs, latencies


def _predict_by_brute_force(dataset: SyntheticDataset) -> np.ndarray:
    """Return the fraction of the `K` nearest neighbours that are in class 1, for each checked query."""
    references, queries = _encode_points(dataset, np.float64)
    neighbour_indexes = [
        np.argpartition(np.square(references - query).sum(axis=1), K)[:K]
        for query in queries[:_CHECKED_QUERY_COUNT]
    ]
    return dataset.read_column("y")[neighbour_indexes].mean(axis=1)


def _encode_points(dataset: SyntheticDataset, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """Encode the references and queries as vectors whose Euclidean distances equal Rulewood's distances."""
    dimensions = []
    for name in FEATURE_NAMES:
        reference_values = dataset.read_column(name)
        values = np.concatenate([reference_values, dataset.get_test_set(_QUERY_COUNT).read_column(name)])
        is_missing = np.isnan(values)
        if name in dataset.categories:
            codes = np.where(is_missing, -1, values)
            dimensions += [(codes == code) / 2**0.5 for code in np.unique(codes)]
        else:
            median = np.nanquantile(reference_values, 0.5, method="inverted_cdf")
            value_range = np.nanmax(reference_values) - np.nanmin(reference_values)
            dimensions.append(np.nan_to_num((values - median) / value_range))
            if is_missing.any():
                dimensions.append(is_missing / 4)
    points = np.stack(dimensions, axis=1, dtype=dtype)
    return points[: dataset.row_count], points[dataset.row_count :]
