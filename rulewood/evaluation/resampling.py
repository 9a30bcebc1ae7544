"""The resampling methods of `evaluate` and `compare`, and their options."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.errors import OptionError
from rulewood.evaluation.folds import (
    Fold,
    count_sampling_units,
    iter_bootstrap_folds,
    split_holdout,
    split_k_fold,
)
from rulewood.evaluation.holdout import HOLDOUT_SEED
from rulewood.evaluation.outcomes import LabeledPredictions
from rulewood.options import Seed, option
from rulewood.utils.array_types import IntArray

MAX_FOLD_COUNT = 2000
_DEFAULT_FOLD_COUNT, _DEFAULT_HOLDOUT_FRACTION = 10, 0.2
_OUT_OF_BAG_WEIGHT = 0.632

FoldCount = Annotated[int, msgspec.Meta(ge=2, le=MAX_FOLD_COUNT)]
RoundCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_FOLD_COUNT)]
HoldoutFraction = Annotated[float, msgspec.Meta(gt=0, lt=1)]


class EvaluationPlan(NamedTuple):
    """A resampling method's description, an upper bound on its fold count, and its folds."""

    method: str
    max_folds: int
    folds: Iterable[Fold]
    """May be lazy, so iterate over it only once."""


@dataclass(frozen=True)
class FoldOptions:
    """Method (default: 10 folds, or the latest 20% of rows with a time column)."""

    folds: FoldCount | None = option(None, "Stratified cross-validation with this many folds.")
    holdout: HoldoutFraction | None = option(None, "Hold out this fraction of the rows, once.")
    split_seed: Seed = option(HOLDOUT_SEED, "The seed that assigns rows to folds.")

    def __post_init__(self) -> None:
        methods = [f"`{name}`" for name, value in vars(self).items() if value and name != "split_seed"]
        if len(methods) > 1:
            raise OptionError(f"Choose one method, not {' and '.join(methods)}.")

    def build_plan(self, data: Dataset) -> EvaluationPlan:
        """Split `data` by the selected method. Raise OptionError if the method cannot apply to `data`."""
        has_times, group_suffix = data.times is not None, "" if data.groups is None else ", by group"
        if self.holdout or (has_times and not self.folds):
            fold = split_holdout(data, self.holdout or _DEFAULT_HOLDOUT_FRACTION, self.split_seed)
            return EvaluationPlan(("the latest rows" if has_times else "hold-out") + group_suffix, 1, [fold])
        unit_count = count_sampling_units(data)
        fold_count = self.folds or min(_DEFAULT_FOLD_COUNT, unit_count)
        if fold_count > unit_count:
            raise OptionError(
                f"`folds` cannot be {fold_count}: there are only {unit_count} {_get_unit_name(data)}."
            )
        method = "later periods in turn" if has_times else f"{fold_count}-fold cross-validation"
        return EvaluationPlan(
            method + group_suffix, fold_count, split_k_fold(data, fold_count, self.split_seed)
        )


@dataclass(frozen=True)
class MethodOptions(FoldOptions):
    __doc__ = FoldOptions.__doc__

    leave_one_out: bool = option(False, f"Hold out each row, or group, in turn: at most {MAX_FOLD_COUNT:,}.")
    bootstrap: RoundCount | None = option(None, "The .632 bootstrap, with this many rounds.")

    def build_plan(self, data: Dataset) -> EvaluationPlan:
        if not self.leave_one_out and not self.bootstrap:
            return super().build_plan(data)
        if data.times is not None:
            raise OptionError(
                "That method would learn from later rows. With `time`, give `holdout` or `folds`."
            )
        group_suffix = "" if data.groups is None else ", by group"
        if round_count := self.bootstrap:
            method = f".632 bootstrap of {round_count} rounds{group_suffix}"
            return EvaluationPlan(
                method, round_count, iter_bootstrap_folds(data, round_count, self.split_seed)
            )
        if (unit_count := count_sampling_units(data)) > MAX_FOLD_COUNT:
            raise OptionError(
                f"`leave_one_out` would train a model for each of {unit_count:,} {_get_unit_name(data)}, "
                f"and the limit is {MAX_FOLD_COUNT:,}. Give `folds=10`."
            )
        return EvaluationPlan(
            f"leave-one-out{group_suffix}", unit_count, split_k_fold(data, unit_count, self.split_seed)
        )


def blend_bootstrap_632(
    test_row_indexes: list[IntArray], out_of_bag: LabeledPredictions, on_training: LabeledPredictions
) -> LabeledPredictions:
    """Pool predictions with the weights of Efron's .632 estimator, so all metrics and charts use one set.

    The out-of-bag predictions get 63.2% of the weight, with each row's weight divided among its occurrences
    in `test_row_indexes`. The resubstitution predictions, `on_training`, get the rest.
    """
    rows = np.concatenate(test_row_indexes)
    split_weights = out_of_bag.weights / np.bincount(rows)[rows]
    scale = _OUT_OF_BAG_WEIGHT * on_training.weights.sum() / split_weights.sum()
    return LabeledPredictions.concatenate(
        [
            out_of_bag._replace(weights=split_weights * scale),
            on_training._replace(weights=on_training.weights * (1 - _OUT_OF_BAG_WEIGHT)),
        ]
    )


def _get_unit_name(data: Dataset) -> str:
    """Return the plural name of the sampling unit of `data`."""
    return "rows" if data.groups is None else "groups"
