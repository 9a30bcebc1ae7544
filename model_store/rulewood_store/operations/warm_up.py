"""Compile the kernels of an algorithm, or of flows, ahead of their first use."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from rulewood.core.learner import get_learner_class
from rulewood.exchange.flow_file import from_flow
from rulewood.model import Model
from rulewood.synthetic import loan_applications
from rulewood.training.pipeline import train
from rulewood_store.store import Store

_ROW_COUNT = 600
_FLOW_TEXT = """FLOW
FIELD purpose text
FIELD applied_on date
LET ratio = amount / income
MODEL risk = warm-up-risk WHEN applied_on.year > 2000
TABLE grade first
| ratio | upper case(purpose) || limit |
| < 0.5 | "CAR"               || 2000  |
| -     | -                   || 1000  |
IF ratio > 1 THEN decline REASON K01 "The amount is too high"
IF risk.p_yes > 0.3 THEN decline
ELSE approve WITH limit = grade.limit
OUTPUT ratio
"""


def warm_up_algorithm(store: Store, algorithm: str) -> None:
    """Compile and cache the kernels that train and serve an algorithm, by running it on synthetic rows.

    Args:
        store: A temporary store, which receives one model for each supported target type.
        algorithm: The learning algorithm.

    Raises:
        OptionError: If `algorithm` is unknown.
    """
    loans = loan_applications(_ROW_COUNT)
    for target, options in _iter_training_jobs(algorithm):
        version = store.publish(f"{algorithm}-{target}", train(loans, target, algorithm, **options))
        # A loaded model's arrays can be read-only, which Numba compiles as a different type.
        _run_scoring_paths(store.load(str(version)), loans)


def warm_up_flows(store: Store) -> None:
    """Compile and cache the kernels that all flows share, by running one on synthetic rows.

    Args:
        store: A temporary store, which receives the flow and its model.
    """
    loans = loan_applications(_ROW_COUNT)
    store.publish("warm-up-risk", train(loans, "default", positive="yes"))
    version = store.publish("warm-up-flow", from_flow(_FLOW_TEXT, store.create_model_resolver()))
    _run_scoring_paths(store.load(str(version)), loans.with_columns(applied_on=pl.lit("2020-01-31")))


def _iter_training_jobs(algorithm: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield a target and options for each supported task: binary, multiclass and regression."""
    learner = get_learner_class(algorithm)
    yield "default", {"positive": "yes", "cutoff": 0.3}
    if learner.supports_multiclass:
        yield "housing", {}
    if learner.supports_regression:
        yield "amount", {}


def _run_scoring_paths(model: Model, loans: pl.DataFrame) -> None:
    """Score single records, integer and float columns and, under a policy, records with reason codes."""
    model.warm_up()
    model.predict(loans)
    model.predict(loans.cast({pl.Int64: pl.Float64}))
    if model.policy:
        model.predict_many(loans.head(2).to_dicts(), reasons=True)
