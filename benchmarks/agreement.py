"""Mean stratified 10-fold accuracy on public datasets, against Weka, with default options on both sides."""

import csv
import os
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from benchmarks.harness import REPOSITORY_ROOT, check_result, get_scale, run_in_rulewood_env
from benchmarks.measurements import Comparison
from benchmarks.weka import J48, run_weka

DATA_DIRECTORY = Path(os.environ.get("RULEWOOD_TEST_DATA") or REPOSITORY_ROOT.parent / "shared" / "data")
_SMALL_DATASETS = [
    "contact-lenses",
    "iris",
    "labor",
    "vote",
    "glass",
    "breast-w",
    "credit-a",
    "soybean",
    "credit-g",
]
_LARGE_DATASETS = ["car", "segment", "kr-vs-kp", "hypothyroid", "mushroom"]
_FOLD_COUNT = 10
_SMALL_DATASET_REPEAT_COUNT = 3
"""Accuracy on a small dataset varies by percentage points between shuffles. A large dataset runs once."""
_PEERS = {
    # Weka's classifier and options, and the allowed shortfall in percentage points.
    "c45": ([J48], 0.5),
    "bayes": (["weka.classifiers.bayes.NaiveBayes"], 0),
    "mbr": (["weka.classifiers.lazy.IBk", "--", "-K", "3"], 0),
}


def run_benchmark() -> Iterator[Comparison]:
    """Yield each algorithm's mean accuracy against that of the equivalent Weka classifier."""
    names = _SMALL_DATASETS + _LARGE_DATASETS
    names = names[: max(2, round(len(names) * get_scale()))]
    for algorithm, (classifier, tolerance) in _PEERS.items():
        accuracies = run_in_rulewood_env(evaluate_rulewood, algorithm, names)
        peer_accuracies = [
            accuracy
            for group in (_SMALL_DATASETS, _LARGE_DATASETS)
            for accuracy in _evaluate_weka(classifier, [name for name in group if name in names])
        ]
        min_difference, worst_dataset = min(
            (accuracy - peer_accuracy, name)
            for accuracy, peer_accuracy, name in zip(accuracies, peer_accuracies, names, strict=True)
        )
        mean, peer_mean = fmean(accuracies), fmean(peer_accuracies)
        yield Comparison(
            f"{algorithm}, mean 10-fold accuracy on {len(names)} datasets",
            mean,
            peer_mean,
            f"Weka {classifier[0].rpartition('.')[2]}",
            "%",
            round(1 - tolerance / peer_mean, 5),
            True,
            f"{mean - peer_mean:+.2f} points; minimum {min_difference:+.1f}, on {worst_dataset}",
        )


def evaluate_rulewood(algorithm: str, names: list[str]) -> list[float]:
    """Return the cross-validated accuracy of `algorithm` on each named dataset, in percent."""
    import numpy as np
    from sklearn.model_selection import StratifiedKFold

    from rulewood.evaluation.outcomes import score_rows
    from rulewood.training.job import TrainingJob

    job, accuracies = TrainingJob.from_options(algorithm, {}), []
    for name in names:
        path = _get_dataset_path(name)
        target = re.findall(r"(?im)^@attribute\s+'?([^'\s]+)", path.read_text())[-1]
        dataset, _ = job.read_dataset(path, target)
        correct_masks = []
        for seed in range(_get_repeat_count(name)):
            folds = StratifiedKFold(_FOLD_COUNT, shuffle=True, random_state=seed)
            for train_rows, test_rows in folds.split(dataset.class_indexes, dataset.class_indexes):
                scores = score_rows(
                    job.learner.fit(dataset.take_rows(train_rows)), dataset.take_rows(test_rows)
                )
                correct_masks.append(
                    np.argmax(scores.probabilities, axis=0) == dataset.class_indexes[test_rows]
                )
        accuracies.append(100 * float(np.concatenate(correct_masks).mean()))
    return accuracies


def _evaluate_weka(classifier: list[str], names: list[str]) -> list[float]:
    """Return the cross-validated accuracy of `classifier` on each named dataset, in percent.

    The datasets share one Weka experiment, because starting the JVM takes longer than most of them.
    """
    if not names:
        return []
    with TemporaryDirectory() as directory:
        output_path = Path(directory, "folds.csv")
        run_weka(
            *("weka.experiment.Experiment", "-r", "-L", 1, "-U", _get_repeat_count(names[0])),
            *(argument for name in names for argument in ("-T", _get_dataset_path(name))),
            *("-D", f"weka.experiment.CSVResultListener -O {output_path}"),
            *("-P", "weka.experiment.CrossValidationResultProducer", "--", "-X", _FOLD_COUNT),
            *("-W", "weka.experiment.ClassifierSplitEvaluator", "--", "-W", *classifier),
        )
        folds_by_dataset: dict[str, list[dict[str, str]]] = {}
        for fold in csv.DictReader(output_path.read_text().splitlines(), quotechar="'"):
            folds_by_dataset.setdefault(fold["Key_Dataset"], []).append(fold)
    expected_counts = [_FOLD_COUNT * _get_repeat_count(name) for name in names]
    check_result(
        list(map(len, folds_by_dataset.values())) == expected_counts, "Weka runs every fold of every dataset"
    )
    return [
        100
        * sum(float(fold["Number_correct"]) for fold in folds)
        / sum(float(fold["Number_of_testing_instances"]) for fold in folds)
        for folds in folds_by_dataset.values()
    ]


def _get_repeat_count(name: str) -> int:
    return _SMALL_DATASET_REPEAT_COUNT if name in _SMALL_DATASETS else 1


def _get_dataset_path(name: str) -> Path:
    return DATA_DIRECTORY / ("credit" if name.startswith("credit") else "classic") / f"{name}.arff"
