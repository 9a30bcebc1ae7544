"""`train`: read a table, evaluate on held-out rows, and fit the final model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

from rulewood import progress
from rulewood.cluster.connection import ClusterOptions
from rulewood.core.dataset import Dataset
from rulewood.core.learner import ALGORITHMS, get_learner_class
from rulewood.core.tracing import TraceListener, use_trace_listener
from rulewood.data.dataset_builder import IngestionReport
from rulewood.data.sources import DataSource, open_table
from rulewood.derivation.inference import get_derivation
from rulewood.errors import OptionError
from rulewood.evaluation.holdout import HoldoutPredictions, predict_holdout, summarize_holdout
from rulewood.evaluation.leakage import find_dominant_feature
from rulewood.flows.language.step_parser import ModelResolver
from rulewood.model import Model, Provenance
from rulewood.options import OptionGroup, Proportion, build_options, option
from rulewood.training.background import BACKGROUND_SAMPLE_ROWS, ScoredSample, build_background
from rulewood.training.inheritance import PolicyOptions, list_policy_columns, resolve_policy
from rulewood.training.job import JOB_OPTION_GROUPS, InheritanceOptions, TrainingJob
from rulewood.training.policy_metrics import add_override_metrics

_CLUSTER_ALGORITHMS = ("tree", "bayes")
_LOCAL_ONLY_OPTIONS = ("weight", "time", "group", "gaussian")


@dataclass(frozen=True)
class TrainingOptions:
    """Held-out metrics."""

    holdout: Proportion = option(0.2, "The fraction of rows held out for the reported metrics; 0 skips them.")


COMMON_OPTION_GROUPS: tuple[type[OptionGroup], ...] = (
    *JOB_OPTION_GROUPS,
    TrainingOptions,
    PolicyOptions,
    ClusterOptions,
)


def train(
    data: DataSource,
    target: str,
    algorithm: str = "tree",
    *,
    trace: TraceListener | None = None,
    **options: object,
) -> Model:
    """Train a model to predict the column `target`.

    The model is fitted on all rows that have a target value. Its `provenance.evaluation` comes from separate
    fits that hold rows out.

    Args:
        data: The table: a Polars or pandas data frame, a file or directory path, or a database URL.
        target: The name of the column to predict.
        algorithm: The name of the learning algorithm, such as 'tree', 'bayes' or 'mbr'.
        trace: A function to call with each training step, such as a node's split candidates. Only ID3,
            C4.5, CART and PRISM support it.
        **options: The reading, column, preprocessing, policy and algorithm options, `holdout` (0 skips
            evaluation) and `scheduler`. Each is named as its command-line flag, with underscores:
            `max_rules=20`, or `derive=["ltv = loan / value"]`. None means the default.

    Returns:
        The fitted model, with its schema, provenance, background distribution and any policy.

    Raises:
        OptionError: The algorithm or an option is unknown, invalid or does not apply.
        DataError: `data` cannot be read or learned from.
        RuleTextError: The policy file is invalid.
        ClusterError: With `scheduler`, the cluster is unreachable or a task failed.
    """
    return train_successor(None, data, target, algorithm, trace, options)


def train_successor(
    live: Model | None,
    data: DataSource,
    target: str,
    algorithm: str,
    trace: TraceListener | None,
    options: Mapping[str, object],
    resolve_model: ModelResolver | None = None,
) -> Model:
    """Train a model as `train` does, and inherit from `live`, unless it is None, as `resolve_policy` does."""
    job, training_options = (
        TrainingJob.from_options(
            algorithm, options, [TrainingOptions, PolicyOptions, ClusterOptions, InheritanceOptions]
        ),
        build_options(TrainingOptions, options),
    )
    policy_options = build_options(PolicyOptions, options)
    if trace is not None and not job.base_learner.supports_tracing:
        tracing_algorithms = ", ".join(
            name for name in ALGORITHMS if get_learner_class(name).supports_tracing
        )
        raise OptionError(f"`trace` does not apply to {algorithm}, only to {tracing_algorithms}.")
    if trace is not None and not callable(trace):
        raise OptionError(
            "trace must be a function to call with each step, such as print or a list's append."
        )
    names, numeric_names = list_policy_columns(policy_options, live, resolve_model)
    job = replace(
        job,
        column_options=replace(
            job.column_options, policy_columns=names, numeric_policy_columns=numeric_names
        ),
    )
    with _open_dataset(job, data, target, build_options(ClusterOptions, options).scheduler) as (
        dataset,
        ingestion_report,
    ):
        model, holdout = _fit_model(job, training_options, dataset, ingestion_report, trace)
        model = resolve_policy(model, live, policy_options, resolve_model)
        columns = ingestion_report.policy_columns
        return add_override_metrics(model, holdout, columns) if holdout and columns else model


@contextmanager
def _open_dataset(
    job: TrainingJob, data: DataSource, target: str, scheduler: str | None
) -> Iterator[tuple[Dataset, IngestionReport]]:
    """Yield the dataset and its ingestion report, read locally or on the cluster at `scheduler`."""
    if scheduler is None:
        yield job.read_dataset(data, target)
        return
    from rulewood.cluster.dataset_builder import read_on_cluster

    _validate_cluster_job(job)
    if job.inherited_entries:
        with open_table(data, job.read_options) as table:
            job = replace(job, column_options=job.resolve_column_options(table))
    with read_on_cluster(
        data,
        str(target),
        scheduler,
        job.read_options,
        job.column_options,
        job.learner.supports_regression,
        job.read_dataset,
    ) as dataset_and_report:
        yield dataset_and_report


def _validate_cluster_job(job: TrainingJob) -> None:
    """Raise OptionError if distributed training does not support the algorithm or an option of `job`."""
    if job.algorithm not in _CLUSTER_ALGORITHMS:
        raise OptionError(
            f"`scheduler` does not apply to {job.algorithm}, only to {', '.join(_CLUSTER_ALGORITHMS)}."
        )
    settings = job.serialize_settings()
    for name in (*_LOCAL_ONLY_OPTIONS, *asdict(job.preparation_options)):
        if settings.get(name):
            raise OptionError(f"`{name}` does not apply with `scheduler`.")


def _fit_model(
    job: TrainingJob,
    training_options: TrainingOptions,
    dataset: Dataset,
    ingestion_report: IngestionReport,
    trace: TraceListener | None,
) -> tuple[Model, HoldoutPredictions | None]:
    """Compute held-out metrics, fit on all of `dataset`, and attach the provenance and background."""
    evaluation, holdout = {}, None
    if training_options.holdout:
        with progress.track_task("Measuring on held-out rows"):
            holdout = predict_holdout(job.learner, dataset, training_options.holdout)
            evaluation = summarize_holdout(holdout, dataset)
            if dominant := find_dominant_feature(job.learner, dataset, training_options.holdout, evaluation):
                evaluation["dominant"] = dominant
    settings = job.serialize_settings() | asdict(training_options)
    # Compute these before fitting: they need working memory, and the model may be as large as the table.
    fingerprint, sample = dataset.compute_fingerprint(), dataset.sample_rows(BACKGROUND_SAMPLE_ROWS)
    max_surrogate_rows = job.learner.max_holdout_training_rows
    # Score the sample with a smaller surrogate first, so that both models are never in memory together.
    # Rule learners need no surrogate: rules are fast to score, and a surrogate's rules would differ.
    uses_surrogate = len(dataset) > max_surrogate_rows and not job.learner.produces_rules
    scored_sample = (
        ScoredSample.from_predictor(job.learner.fit(dataset.sample_rows(max_surrogate_rows)), dataset)
        if uses_surrogate
        else None
    )
    with use_trace_listener(trace):
        predictor = job.learner.fit(dataset)
    scored_sample = scored_sample or ScoredSample.from_predictor(predictor, dataset)
    data_summary = ingestion_report.to_dict() | {"cut_offs": scored_sample.compute_cut_offs()}
    provenance = Provenance(job.algorithm, settings, fingerprint, data_summary, evaluation)
    schema = replace(dataset.schema, features=dataset.schema.features + ingestion_report.policy_features)
    background = build_background(predictor, dataset, scored_sample, sample)
    derivation = get_derivation(ingestion_report)
    return Model(schema, predictor, provenance, background=background, derivation=derivation), holdout
