"""Throughput and latency of a depth-8 tree's rules, against TL2cgen, ONNX Runtime and scikit-learn."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from benchmarks.growing import TREE_OPTIONS
from benchmarks.harness import (
    check_result,
    measure_latency,
    measure_min_seconds,
    run_in_peer_env,
    run_in_rulewood_env,
)
from benchmarks.measurements import Comparison, compare_with_fastest
from benchmarks.synthetic import FEATURE_NAMES, SMALL_ROW_COUNT, SyntheticDataset, get_datasets

ROUND_COUNT = 3
_TRAINING_ROW_COUNT = 100_000
_RECORD_COUNT = 500


class Engine(NamedTuple):
    """A peer's inference runtime."""

    predict: Callable[[Any], np.ndarray]
    convert_input: Callable[[np.ndarray], Any] = np.asarray
    """Converts a matrix to the engine's native input. For a batch, this is not timed."""


def run_benchmark() -> Iterator[Comparison]:
    """Yield the throughput on a large and a small batch, and the single-record latency, for each dataset."""
    for dataset in get_datasets(1_000_000):
        batches = [dataset, dataset.head(SMALL_ROW_COUNT)]
        leaf_count, throughputs, latency = run_in_rulewood_env(measure_rulewood, dataset, batches)
        peer_leaf_count, peer_throughputs, peer_latencies = run_in_peer_env(measure_peers, dataset, batches)
        note = f"{leaf_count} leaves vs {peer_leaf_count}"
        for batch, throughput, by_peer in zip(batches, throughputs, peer_throughputs, strict=True):
            yield compare_with_fastest(
                f"Rules throughput, {batch} rows", throughput, by_peer, "rows/s", 2.5, note
            )
        label = f"Rules latency, one {dataset.kind} record"
        yield compare_with_fastest(label, latency, peer_latencies, "µs", 2, note)


def measure_rulewood(
    dataset: SyntheticDataset, batches: list[SyntheticDataset]
) -> tuple[int, list[float], float]:
    """Return Rulewood's rule count, its rows per second for each batch and its microseconds per record."""
    import rulewood

    model = rulewood.train(dataset.head(_TRAINING_ROW_COUNT).to_frame(), prune="none", **TREE_OPTIONS)
    test_set = dataset.get_test_set(20_000)
    expected = _predict_by_brute_force(model.body.rules, test_set)
    records = test_set.head(_RECORD_COUNT).to_records()
    check_result(
        np.array_equal(model.predict(test_set.to_frame())["p_1"], expected),
        "batch predictions match the rules",
    )
    actual = [model.predict_one(record).probabilities["1"] for record in records]
    check_result(np.array_equal(actual, expected[:_RECORD_COUNT]), "record predictions match the rules")
    throughputs = [
        batch.row_count / measure_min_seconds(partial(model.predict, batch.to_frame())) for batch in batches
    ]
    return len(model.body.rules), throughputs, measure_latency(model.predict_one, records)


def measure_peers(
    dataset: SyntheticDataset, batches: list[SyntheticDataset]
) -> tuple[int, list[dict[str, float]], dict[str, float]]:
    """Return the leaf count, each peer's rows per second for each batch, and its microseconds per record."""
    import sklearn
    from sklearn.ensemble import RandomForestClassifier

    sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
    training_set, test_set = dataset.head(_TRAINING_ROW_COUNT), dataset.get_test_set(20_000)
    # Treelite imports only ensembles, so train a forest of one tree, without row or feature sampling.
    forest = RandomForestClassifier(1, max_depth=8, max_features=None, bootstrap=False, random_state=0)
    (tree,) = forest.fit(training_set.to_matrix(), training_set.read_column("y").astype(int)).estimators_
    engines = {
        "scikit-learn": Engine(partial(tree.predict_proba, check_input=False)),
        "ONNX Runtime": _create_onnx_engine(tree, test_set.to_matrix()),
        "TL2cgen": _create_tl2cgen_engine(forest, training_set.to_matrix()),
    }
    expected, records = tree.predict_proba(test_set.to_matrix()), test_set.head(_RECORD_COUNT).to_records()
    scorers = {name: _create_record_scorer(engine, dataset) for name, engine in engines.items()}
    for name, (predict, convert_input) in engines.items():
        batch_predictions = np.reshape(predict(convert_input(test_set.to_matrix())), (-1, 2))
        record_predictions = np.reshape([scorers[name](record) for record in records], (-1, 2))
        check_result(
            np.allclose(batch_predictions, expected, atol=1e-6), f"{name} batch predictions match the tree"
        )
        check_result(
            np.allclose(record_predictions, expected[:_RECORD_COUNT], atol=1e-6),
            f"{name} record predictions match the tree",
        )
    throughputs = [
        {
            name: len(matrix) / measure_min_seconds(partial(predict, convert_input(matrix)))
            for name, (predict, convert_input) in engines.items()
        }
        for matrix in map(SyntheticDataset.to_matrix, batches)
    ]
    latencies = {name: measure_latency(scorer, records) for name, scorer in scorers.items()}
    return tree.get_n_leaves(), throughputs, latencies


def _create_onnx_engine(tree: Any, matrix: np.ndarray) -> Engine:
    import onnxruntime
    from skl2onnx import to_onnx

    graph = to_onnx(tree, matrix[:1], options={"zipmap": False})
    # skl2onnx drops each split's direction for missing values, so restore it.
    attributes = {attribute.name: attribute for node in graph.graph.node for attribute in node.attribute}
    missing_goes_left = tree.tree_.missing_go_to_left[list(attributes["nodes_nodeids"].ints)]
    attributes["nodes_missing_value_tracks_true"].ints[:] = missing_goes_left.tolist()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
    return Engine(lambda rows: session.run(["probabilities"], {"X": rows})[0])


def _create_tl2cgen_engine(forest: Any, matrix: np.ndarray) -> Engine:
    """Compile `forest` to native code, with branch frequencies profiled on `matrix`."""
    import tl2cgen
    import treelite

    model = treelite.sklearn.import_model(forest)
    with TemporaryDirectory() as directory:
        annotation_path, library_path = Path(directory, "branches.json"), Path(directory, "tree.so")
        tl2cgen.annotate_branch(model, tl2cgen.DMatrix(matrix), annotation_path)
        parameters = {"annotate_in": str(annotation_path)}
        tl2cgen.export_lib(model, "gcc", library_path, parameters, options=["-march=native"])
        return Engine(tl2cgen.Predictor(library_path, nthread=1).predict, tl2cgen.DMatrix)


def _create_record_scorer(
    engine: Engine, dataset: SyntheticDataset
) -> Callable[[dict[str, Any]], np.ndarray]:
    """Create the minimal adapter that encodes one dict as a matrix row and scores it with `engine`."""
    predict, convert_input = engine
    row, get_values = np.empty((1, len(FEATURE_NAMES)), np.float32), itemgetter(*FEATURE_NAMES)
    encoders = [
        (FEATURE_NAMES.index(name), {category: code for code, category in enumerate(categories)}.get)
        for name, categories in dataset.categories.items()
    ]

    def score_record(record: dict[str, Any]) -> np.ndarray:
        values = list(get_values(record))
        for index, get_code in encoders:
            values[index] = get_code(values[index])
        row[0] = values
        return predict(convert_input(row))

    return score_record


def _predict_by_brute_force(rules: Any, test_set: SyntheticDataset) -> np.ndarray:
    """Compute each row's class-1 probability by evaluating every condition of every rule."""
    columns, categories = {name: test_set.read_column(name) for name in FEATURE_NAMES}, test_set.categories
    probabilities, match_counts = np.zeros(test_set.row_count), np.zeros(test_set.row_count)
    for rule in rules:
        rule_mask = np.ones(test_set.row_count, bool)
        for condition in rule.conditions:
            values = columns[condition.feature]
            if condition.feature in categories:
                codes = [categories[condition.feature].index(value) for value in condition.values]
                mask = np.isin(values, codes) != condition.negated
            else:
                mask = values >= condition.low if condition.low_closed else values > condition.low
                mask &= values <= condition.high if condition.high_closed else values < condition.high
            rule_mask &= np.where(np.isnan(values), condition.matches_missing, mask)
        probabilities[rule_mask] = rule.probabilities[1]
        match_counts += rule_mask
    check_result((match_counts == 1).all(), "exactly one rule matches each row")
    return probabilities
