"""Training time of a depth-8 tree, binning included, against a single LightGBM tree."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.harness import check_result, measure_min_seconds, run_in_peer_env, run_in_rulewood_env
from benchmarks.measurements import Comparison
from benchmarks.synthetic import FEATURE_NAMES, SMALL_ROW_COUNT, SyntheticDataset, get_datasets

ROUND_COUNT = 3
TREE_OPTIONS = {"target": "y", "algorithm": "tree", "max_depth": 8, "max_rules": 256, "holdout": 0}


class TrainingResult(NamedTuple):
    milliseconds: float
    accuracy: float
    leaf_count: int


def run_benchmark() -> Iterator[Comparison]:
    """Yield the training time, the test accuracy and the training time with pruning for each dataset."""
    for dataset in get_datasets(1_000_000, SMALL_ROW_COUNT):
        unpruned, pruned = run_in_rulewood_env(measure_rulewood, dataset)
        peer = run_in_peer_env(measure_lightgbm, dataset)
        yield _compare_time(f"Tree training, {dataset} rows", unpruned, peer, target=4)
        label = f"Tree test accuracy, {dataset} rows"
        yield Comparison(label, unpruned.accuracy, peer.accuracy, "LightGBM", "fraction", 1, True)
        yield _compare_time(
            f"Tree training with validation pruning, {dataset} rows", pruned, peer, target=None
        )


def measure_rulewood(dataset: SyntheticDataset) -> list[TrainingResult]:
    """Time Rulewood's tree training without pruning, then with validation pruning."""
    import rulewood

    frame, test_set = dataset.to_frame(), dataset.get_test_set()

    def measure_training(prune: str) -> TrainingResult:
        train_tree = partial(rulewood.train, frame, prune=prune, **TREE_OPTIONS)
        model = train_tree()
        accuracy = _check_accuracy(test_set, model.predict(test_set.to_frame())["p_1"])
        return TrainingResult(measure_min_seconds(train_tree) * 1e3, accuracy, len(model.body.rules))

    return [measure_training("none"), measure_training("validation")]


def measure_lightgbm(dataset: SyntheticDataset) -> TrainingResult:
    """Time LightGBM's dataset construction and one boosting round, on one thread."""
    import lightgbm

    matrix, labels = dataset.to_matrix(order="F"), dataset.read_column("y").astype("f4")
    test_set = dataset.get_test_set()
    categorical_indexes = [FEATURE_NAMES.index(name) for name in dataset.categories]
    tree_parameters = {"objective": "binary", "max_depth": 8, "num_leaves": 256, "learning_rate": 1}
    runtime_parameters = {"num_threads": 1, "force_col_wise": True, "verbosity": -1}

    def train_tree() -> lightgbm.Booster:
        training_set = lightgbm.Dataset(matrix, labels, categorical_feature=categorical_indexes)
        parameters = tree_parameters | runtime_parameters
        return lightgbm.train(parameters, training_set, num_boost_round=1, keep_training_booster=True)

    booster = train_tree()
    accuracy = _check_accuracy(test_set, booster.predict(test_set.to_matrix()))
    milliseconds = measure_min_seconds(train_tree) * 1e3
    return TrainingResult(milliseconds, accuracy, booster.dump_model()["tree_info"][0]["num_leaves"])


def _check_accuracy(test_set: SyntheticDataset, probabilities: object) -> float:
    """Check that the accuracy of `probabilities` on `test_set` exceeds 0.6, and return it."""
    accuracy = test_set.compute_accuracy(probabilities)
    check_result(accuracy > 0.6, f"test accuracy > 0.6 (got {accuracy})")
    return accuracy


def _compare_time(
    label: str, result: TrainingResult, peer: TrainingResult, target: float | None
) -> Comparison:
    note = f"{result.leaf_count} leaves vs {peer.leaf_count}"
    note += f"; accuracy {result.accuracy:.4f} vs {peer.accuracy:.4f}"
    return Comparison(label, result.milliseconds, peer.milliseconds, "LightGBM", "ms", target, False, note)
