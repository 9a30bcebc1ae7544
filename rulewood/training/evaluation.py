"""`evaluate`: the out-of-sample performance of an algorithm or a fitted model."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rulewood import progress
from rulewood.cluster.connection import ClusterOptions
from rulewood.cluster.folds import FoldRunner, open_fold_runner
from rulewood.core.dataset import Dataset
from rulewood.core.learner import Learner
from rulewood.data.inference.column_options import ColumnOptions
from rulewood.data.inference.target import resolve_positive_class
from rulewood.data.sources import DataSource
from rulewood.data.table import ReadOptions
from rulewood.derivation.inference import get_derivation
from rulewood.errors import OptionError
from rulewood.evaluation.curves import compute_curves
from rulewood.evaluation.folds import Fold
from rulewood.evaluation.outcomes import LabeledPredictions, select_positive_class
from rulewood.evaluation.resampling import MethodOptions, blend_bootstrap_632
from rulewood.evaluation.test_set import evaluate_on_table
from rulewood.explain.decision_metrics import apply_decisions, list_adverse_labels
from rulewood.model import Model, Provenance
from rulewood.options import OptionGroup, build_options, get_option_names
from rulewood.reports.evaluation import render_evaluation_page
from rulewood.reports.rendering import open_page_writer
from rulewood.stats.metric_format import METRIC_FORMATS
from rulewood.training.job import JOB_OPTION_GROUPS, TrainingJob
from rulewood.utils.array_types import IntArray

EVALUATE_OPTIONS: tuple[type[OptionGroup], ...] = (MethodOptions, ClusterOptions, *JOB_OPTION_GROUPS)


def evaluate(
    data: DataSource,
    target: str | None = None,
    algorithm: str | None = None,
    *,
    model: Model | None = None,
    test: DataSource | None = None,
    report: str | os.PathLike[str] | None = None,
    **options: object,
) -> dict[str, Any]:
    """Measure the performance of an algorithm or a fitted model on labeled rows.

    With `model`, score that model on `data`. With `test`, train on `data` and score on `test`. Otherwise
    resample `data`: by default 10-fold cross-validation, or the latest 20% of rows with `time`.

    Args:
        data: The table: a data frame, a file or directory path, or a database URL.
        target: The name of the column to predict. With `model`, it defaults to the model's target.
        algorithm: The algorithm to train. Defaults to 'tree'.
        model: A fitted model to evaluate instead of training one. With a policy, the rates and the
            confusion matrix are at its decisions, which `decisions` in the result describes.
        test: A separate test table.
        report: The path of an HTML report to write.
        **options: One of `folds`, `holdout`, `leave_one_out` or `bootstrap`; `split_seed`; `scheduler`; and
            the reading, column, preprocessing and algorithm options of `train`. With `test`, the resampling
            options and `scheduler` do not apply. With `model`, only the reading options, `weight` and
            `positive` apply.

    Returns:
        A JSON-compatible dict with `target`, `algorithm`, `method`, `rows`, `warnings`, `curves`, and the
        classification or regression metrics. With several cross-validation folds, `spread` has the metrics'
        standard deviations across folds.

    Raises:
        OptionError: Neither `target` nor `model` is given, or an option is invalid or does not apply.
        DataError: A table cannot be read or split, or lacks a required column.
    """
    set_options = {name: value for name, value in options.items() if value is not None}
    with open_page_writer(report, [data, test]) as write_page:
        if model is not None:
            conflicting_names = {
                name for name, value in [("algorithm", algorithm), ("test", test)] if value is not None
            }
            _reject_options(
                conflicting_names
                | set_options.keys() - {*get_option_names(ReadOptions), "weight", "positive"},
                "model",
            )
            metrics = _evaluate_model(
                model,
                data,
                target,
                build_options(ReadOptions, set_options),
                build_options(ColumnOptions, set_options),
            )
        elif target is None:
            raise OptionError("Give `target`, the column to predict, or `model`, a stored model.")
        else:
            job = TrainingJob.from_options(algorithm or "tree", set_options, [MethodOptions, ClusterOptions])
            if test is None:
                method_options = build_options(MethodOptions, set_options)
                with open_fold_runner(build_options(ClusterOptions, set_options).scheduler) as runner:
                    metrics = _evaluate_by_resampling(job, data, target, method_options, runner)
            else:
                _reject_options(
                    set_options.keys()
                    & {*get_option_names(MethodOptions), *get_option_names(ClusterOptions)},
                    "test",
                )
                metrics = _evaluate_on_test_table(job, data, target, test)
        if write_page:
            write_page(render_evaluation_page(metrics))
    return metrics


def _reject_options(names: Iterable[str], mode_option: str) -> None:
    """Raise OptionError if there are any `names`, which are options that conflict with `mode_option`."""
    for name in sorted(names):
        raise OptionError(f"`{name}` does not apply with `{mode_option}`.")


def _evaluate_model(
    model: Model,
    data: DataSource,
    target: str | None,
    read_options: ReadOptions,
    column_options: ColumnOptions,
) -> dict[str, Any]:
    """Return the metrics of a fitted model on `data`."""
    positive = (
        None
        if column_options.positive is None
        else resolve_positive_class(model.schema.target, column_options.positive)
    )
    evaluation = evaluate_on_table(
        model, data, target or model.schema.target.name, read_options, column_options.weight
    )
    metadata = {
        "algorithm": model.provenance.algorithm,
        "method": "a stored model",
        "rows": len(evaluation.target_dataset),
    }
    outcomes, is_adverse = evaluation.outcomes, evaluation.is_adverse
    metrics = _build_result(
        metadata | {"warnings": evaluation.warnings}, outcomes, evaluation.target_dataset, positive
    )
    adverse_labels = list_adverse_labels(model.schema, model.body, model.policy) if model.policy else []
    if is_adverse is None or not adverse_labels:
        return metrics
    class_weights = outcomes.weights * (outcomes.targets == np.arange(len(outcomes.predictions))[:, None])
    basis = "bands" if evaluation.absent_policy_fields else "policy"
    return apply_decisions(metrics, adverse_labels, outcomes.predictions, class_weights, is_adverse, basis)


def _evaluate_on_test_table(
    job: TrainingJob, data: DataSource, target: str, test: DataSource
) -> dict[str, Any]:
    """Train on `data`, and return the metrics on `test`."""
    dataset, ingestion_report = job.read_dataset(data, target)
    predictor, derivation = job.learner.fit(dataset), get_derivation(ingestion_report)
    model = Model(dataset.schema, predictor, Provenance(job.algorithm), derivation=derivation)
    read_options = replace(job.read_options, table=None, query=None)
    column_options = replace(job.column_options, positive=select_positive_class(dataset), favorable=None)
    return _evaluate_model(model, test, None, read_options, column_options) | {"method": "a test table"}


def _evaluate_fold(learner: Learner, fold: Fold) -> tuple[LabeledPredictions, IntArray]:
    """Return the predictions for the fold's test rows, and those rows' indexes."""
    return fold.evaluate_learner(learner), fold.test.row_indexes


def _evaluate_by_resampling(
    job: TrainingJob, data: DataSource, target: str, method_options: MethodOptions, runner: FoldRunner
) -> dict[str, Any]:
    """Return the metrics of the pooled predictions of all folds."""
    learner = job.learner
    dataset, ingestion_report = job.read_dataset(data, target)
    plan = method_options.build_plan(dataset)
    fold_predictions, test_row_indexes = [], []
    with progress.track_task("Measuring on held-out rows", plan.max_folds) as advance:
        for predictions, row_indexes in runner.map_folds(partial(_evaluate_fold, learner), plan.folds):
            fold_predictions.append(predictions)
            test_row_indexes.append(row_indexes)
            advance(1)
    outcomes = LabeledPredictions.concatenate(fold_predictions)
    warnings = []
    if skipped_count := ingestion_report.missing_target_count:
        warnings.append(f"Skipped {skipped_count:,} rows with no {target}.")
    if method_options.leave_one_out and dataset.schema.labels:
        warnings.append("Leave-one-out understates AUC, KS and lift. For those, give `folds`.")
    metadata = {
        "algorithm": job.algorithm,
        "method": plan.method,
        "folds": len(fold_predictions),
        "rows": len(dataset) if method_options.bootstrap else len(outcomes.targets),
        "left_out": ingestion_report.excluded_columns,
        "warnings": warnings,
    }
    if method_options.bootstrap:
        outcomes = blend_bootstrap_632(
            test_row_indexes, outcomes, Fold(dataset, dataset).evaluate_learner(learner)
        )
    elif len(fold_predictions) > 1 and not method_options.leave_one_out:
        metadata["spread"] = _compute_metric_deviations(fold_predictions, dataset)
    return _build_result(metadata, outcomes, dataset)


def _build_result(
    metadata: Mapping[str, Any], outcomes: LabeledPredictions, data: Dataset, positive: str | None = None
) -> dict[str, Any]:
    """Combine `metadata` with the metrics and curves of `outcomes` into the result of `evaluate`."""
    labels, positive = data.schema.labels, positive or select_positive_class(data)
    metrics = outcomes.compute_metrics(labels, positive)
    return {
        "target": data.schema.target.name,
        **metadata,
        **metrics,
        "curves": compute_curves(outcomes, labels, positive),
    }


def _compute_metric_deviations(fold_predictions: list[LabeledPredictions], data: Dataset) -> dict[str, float]:
    """Return the sample standard deviation across folds of each metric that is defined in every fold."""
    positive = select_positive_class(data)
    fold_metrics = [
        predictions.compute_metrics(data.schema.labels, positive) for predictions in fold_predictions
    ]
    values_by_metric = {name: [metrics.get(name) for metrics in fold_metrics] for name in METRIC_FORMATS}
    return {
        name: float(np.std(np.array(values), ddof=1))
        for name, values in values_by_metric.items()
        if None not in values
    }
