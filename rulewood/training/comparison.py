"""`compare`: several algorithms on the same folds, by accuracy, speed, size, robustness and scaling."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import mean
from timeit import repeat
from typing import Any, NamedTuple

import numpy as np

from rulewood import progress
from rulewood.cluster.connection import ClusterOptions
from rulewood.cluster.folds import FoldRunner, open_fold_runner
from rulewood.core.block_scoring import score_in_blocks
from rulewood.core.dataset import Dataset
from rulewood.core.learner import ALGORITHMS, Learner, get_learner_class
from rulewood.core.predictor import Predictor
from rulewood.data.sources import DataSource
from rulewood.errors import OptionError, RulewoodError
from rulewood.evaluation.folds import Fold
from rulewood.evaluation.outcomes import LabeledPredictions, score_rows, select_positive_class
from rulewood.evaluation.resampling import FoldOptions, HoldoutFraction
from rulewood.options import OptionGroup, build_options, get_option_names, option
from rulewood.rules.ruleset import get_rule_set
from rulewood.stats.metric_format import METRIC_FORMATS
from rulewood.training.job import JOB_OPTION_GROUPS, TrainingJob

_TIMING_ROW_COUNT = 10_000
_MIN_ROWS_FOR_GROWTH = 200


@dataclass(frozen=True)
class CompareOptions:
    """Robustness."""

    damage: HoldoutFraction = option(
        0.1, "The fraction of held-out values to corrupt in the noise and missing-value tests."
    )


COMPARE_OPTIONS: tuple[type[OptionGroup], ...] = (
    FoldOptions,
    CompareOptions,
    ClusterOptions,
    *JOB_OPTION_GROUPS,
)


class RobustnessTrial(NamedTuple):
    """One fold's predictions on the original test rows, with noise added, and with values set to missing."""

    clean: LabeledPredictions
    noisy: LabeledPredictions
    masked: LabeledPredictions


def compare(
    data: DataSource, target: str, algorithms: str | Iterable[str] = (), **options: object
) -> dict[str, Any]:
    """Evaluate several algorithms on the same folds.

    Args:
        data: The table: a data frame, a file or directory path, or a database URL.
        target: The name of the column to predict.
        algorithms: Algorithm names, as an iterable or a comma-separated string. Empty compares all.
        **options: `folds` or `holdout`, `split_seed`, `damage`, `scheduler`, and the reading, column,
            preprocessing and algorithm options of `train`. An algorithm's option is passed only to the
            algorithms that accept it.

    Returns:
        A JSON-compatible dict with `target`, `method`, `rows`, `damage`, `algorithms` and `skipped`.
        `algorithms` has each one's metrics, timings, size and robustness, by ascending log loss or RMSE.
        `skipped` maps each algorithm that could not run to the reason.

    Raises:
        OptionError: An algorithm or option is invalid, or no algorithm could run.
        DataError: `data` cannot be read or split.
    """
    algorithm_texts = [algorithms] if isinstance(algorithms, str) else algorithms
    names = [name.strip() for text in algorithm_texts for name in text.split(",")]
    jobs = _create_jobs(list(dict.fromkeys(names or ALGORITHMS)), options)
    fold_options, damage = build_options(FoldOptions, options), build_options(CompareOptions, options).damage
    with open_fold_runner(build_options(ClusterOptions, options).scheduler) as runner:
        dataset, _ = max(jobs, key=lambda job: job.base_learner.supports_regression).read_dataset(
            data, target
        )
        plan = fold_options.build_plan(dataset)
        entries, skipped = [], {}
        for job in jobs:
            if not dataset.schema.labels and not job.base_learner.supports_regression:
                skipped[job.algorithm] = "It predicts classes, and the target is a number."
                continue
            try:
                entries.append(_evaluate_job(job, dataset, fold_options, damage, runner))
            except RulewoodError as error:
                skipped[job.algorithm] = str(error)
    if not entries:
        raise OptionError(" ".join(dict.fromkeys(skipped.values())))
    loss_name = "log_loss" if dataset.schema.labels else "rmse"
    return {
        "target": dataset.schema.target.name,
        "method": plan.method,
        "rows": len(dataset),
        "damage": damage,
        "algorithms": sorted(entries, key=lambda entry: entry[loss_name]),
        "skipped": skipped,
    }


def run_trial(learner: Learner, fold: Fold, damage: float) -> RobustnessTrial:
    """Fit on one fold, and score its test rows unchanged, with noise, and with missing values.

    A fraction `damage` of values is corrupted. The seed depends only on the fold, so every algorithm gets the
    same corruption.
    """
    predictor, test = learner.fit(fold.training), fold.test
    rng = np.random.default_rng(int(test.row_indexes[0]))
    noisy, masked = [], []
    for index in range(len(test.schema.features)):
        is_corrupted = rng.random(len(test)) < damage
        replacements = rng.choice(fold.training.get_column(index), len(test))
        noisy.append(np.where(is_corrupted, replacements, test.get_column(index)))
        masked.append(np.where(is_corrupted, np.nan, test.get_column(index)))
    corrupted_datasets = (Dataset(test.schema, tuple(columns), test.target) for columns in (noisy, masked))
    return RobustnessTrial._make(
        LabeledPredictions.from_result(score_rows(predictor, dataset), test)
        for dataset in (test, *corrupted_datasets)
    )


def _create_jobs(algorithms: list[str], options: Mapping[str, object]) -> list[TrainingJob]:
    """Create a job for each algorithm, omitting the options that only the other algorithms accept."""
    names_by_algorithm = {
        algorithm: set(get_option_names(get_learner_class(algorithm))) for algorithm in algorithms
    }
    algorithm_option_names = set[str]().union(*names_by_algorithm.values())
    return [
        TrainingJob.from_options(
            algorithm,
            {
                name: value
                for name, value in options.items()
                if name in names or name not in algorithm_option_names
            },
            COMPARE_OPTIONS,
        )
        for algorithm, names in names_by_algorithm.items()
    ]


def _evaluate_job(
    job: TrainingJob, data: Dataset, fold_options: FoldOptions, damage: float, runner: FoldRunner
) -> dict[str, Any]:
    """Return one algorithm's metrics, costs and losses under corruption."""
    learner, plan, trials = job.learner, fold_options.build_plan(data), []
    with progress.track_task(f"Comparing {job.algorithm}", plan.max_folds + 1) as advance:
        for trial in runner.map_folds(partial(run_trial, learner, damage=damage), plan.folds):
            trials.append(trial)
            advance(1)
        costs = _measure_costs(learner, data)
    labels, positive = data.schema.labels, select_positive_class(data)
    clean, noisy, masked = (
        LabeledPredictions.concatenate(predictions).compute_metrics(labels, positive)
        for predictions in zip(*trials, strict=True)
    )
    metric_names = [name for name in ("accuracy", "auc", "r2") if clean.get(name) is not None]
    return {
        "algorithm": job.algorithm,
        **{name: clean[name] for name in METRIC_FORMATS if name in clean},
        **costs,
        "loss_with_noise": {name: clean[name] - noisy[name] for name in metric_names},
        "loss_with_missing": {name: clean[name] - masked[name] for name in metric_names},
    }


def _measure_costs(learner: Learner, data: Dataset) -> dict[str, Any]:
    """Measure the training time, scoring throughput and size of a model fitted on all of `data`.

    `growth` is the exponent of training time in the row count, estimated from a quarter of the rows.
    """
    predictors: list[Predictor] = []
    training_seconds = _measure_min_seconds(lambda: predictors.append(learner.fit(data)))
    predictor, growth = predictors[0], None
    if len(data) >= _MIN_ROWS_FOR_GROWTH:
        quarter_sample = data.sample_rows(len(data) // 4)
        growth = math.log(
            training_seconds / _measure_min_seconds(lambda: learner.fit(quarter_sample)),
            len(data) / len(quarter_sample),
        )
    inputs, scorer = predictor.get_input_features(data.schema), predictor.compile(data.schema)
    columns = list(
        data.take_rows(np.arange(_TIMING_ROW_COUNT) % len(data)).build_block(
            [feature.name for feature in inputs]
        )
    )
    rules = rule_set.rules if (rule_set := get_rule_set(predictor)) else ()
    return {
        "training_seconds": training_seconds,
        "rows_per_second": _TIMING_ROW_COUNT
        / _measure_min_seconds(lambda: score_in_blocks(scorer, inputs, columns, _TIMING_ROW_COUNT)),
        "growth": growth,
        "size": predictor.size_description,
        "features": len(inputs),
        "conditions_per_rule": mean(len(rule.conditions) for rule in rules) if rules else None,
    }


def _measure_min_seconds(function: Callable[[], object]) -> float:
    """Return the shorter duration of two calls to `function`, which excludes kernel compilation."""
    return min(repeat(function, number=1, repeat=2))
