import pickle
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood import Model, RulewoodError
from rulewood.core.learner import ALGORITHMS
from rulewood.evaluation.folds import iter_bootstrap_folds, split_holdout, split_k_fold
from rulewood.model import Provenance
from rulewood.synthetic import loan_applications
from rulewood.training.job import TrainingJob

LOANS = loan_applications(400)
PERMUTATION = np.random.default_rng(0).permutation(400)
DAYS = [date(2021, 11, 1) + timedelta(int(day) // 3) for day in PERMUTATION]


def read_dataset(frame, **options):
    return TrainingJob.from_options("bayes", options).read_dataset(frame, "default")[0]


def test_folds_are_stratified_and_hold_out_each_row_once():
    dataset = read_dataset(LOANS)
    folds = list(split_k_fold(dataset, 7, 0))
    assert sorted(np.concatenate([fold.test.row_indexes for fold in folds])) == list(range(400))
    assert np.ptp([np.bincount(fold.test.class_indexes) for fold in folds], axis=0).max() <= 1
    assert all(
        sorted([*fold.training.row_indexes, *fold.test.row_indexes]) == list(range(400)) for fold in folds
    )
    holdout = split_holdout(dataset, 0.25, 0).test
    assert abs(np.bincount(holdout.class_indexes) - np.bincount(dataset.class_indexes) / 4).max() <= 1


def test_fold_is_picklable():
    original = (
        next(split_k_fold(read_dataset(LOANS), 3, 0)),
        TrainingJob.from_options("bayes", {"select": 3}).learner,
    )
    fold, learner = pickle.loads(pickle.dumps(original))
    assert np.array_equal(
        fold.evaluate_learner(learner).predictions, original[0].evaluate_learner(original[1]).predictions
    )


@pytest.mark.parametrize(
    "options", [{}, {"select": 4, "discretize": "income=equal-width:4"}], ids=["raw", "prepared"]
)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_held_out_row_does_not_affect_fold_model(algorithm, options):
    job, queries = TrainingJob.from_options(algorithm, options), loan_applications(300, seed=1)
    queries = queries.with_columns(
        queries["age"].scatter(0, None), queries["housing"].scatter([1, 2], ["boat", None])
    )

    def predict_with_first_fold(frame):
        fold = next(split_k_fold(job.read_dataset(frame, "default")[0], 4, 0))
        model = Model(fold.training.schema, job.learner.fit(fold.training), Provenance(algorithm))
        return int(fold.test.row_indexes[0]), model.predict(queries)["p_yes"].to_list()

    row_index, expected = predict_with_first_fold(LOANS)
    modified_loans = LOANS.clone()
    for name, value in {"income": 10**9, "housing": "boat", "age": None, "purpose": None}.items():
        modified_loans[row_index, name] = value
    assert predict_with_first_fold(modified_loans) == (row_index, pytest.approx(expected, abs=1e-12))


def test_group_is_not_split_and_is_not_a_feature():
    dataset = read_dataset(LOANS.with_columns(customer=PERMUTATION % 40), group="customer")
    assert "customer" not in dataset.schema
    for fold in [
        *split_k_fold(dataset, 5, 0),
        split_holdout(dataset, 0.3, 0),
        *iter_bootstrap_folds(dataset, 3, 0),
    ]:
        assert len(fold.test)
        assert not set(PERMUTATION[fold.test.row_indexes] % 40) & set(
            PERMUTATION[fold.training.row_indexes] % 40
        )
    assert len(set(dataset.hash_groups(1))) == 40


@pytest.mark.parametrize("repeat_count", [4, 6], ids=["folds", "holdout"])
def test_grouping_prevents_leakage_from_repeated_customers(repeat_count):
    noise = LOANS.with_columns(pl.col("default").shuffle(0), customer=PERMUTATION)
    repeated = pl.concat([noise] * repeat_count)
    assert (
        rulewood.train(repeated, "default", "mbr", k=1, ignore="customer").provenance.evaluation["auc"] > 0.9
    )
    assert (
        rulewood.train(repeated, "default", "mbr", k=1, group="customer").provenance.evaluation["auc"] < 0.6
    )


TIME_FORMATS = [
    "%Y-%m-%d",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%Y%m%d",
    "%Y年%-m月%-d日",
    "%d-%b-%Y",
    "%b %d, %Y",
]
TIME_FORMATS += [
    "%d-%m-%Y",
    "%d-%b-%y",
    "%Y-%m-%dT10:00:00Z",
    "%Y-%m-%d 10:00:00.250",
    "%Y/%-m/%-d 9:05",
    "%m/%d/%Y 01:05 PM",
]


@pytest.mark.parametrize("time_format", [None, *TIME_FORMATS])
def test_time_split_holds_out_only_later_rows(time_format):
    dataset = read_dataset(
        LOANS.with_columns(
            day=pl.Series([day.strftime(time_format) if time_format else day for day in DAYS])
        ),
        time="day",
    )
    assert "day" not in dataset.schema
    holdout_fold = split_holdout(dataset, 0.2, 0)
    assert abs(len(holdout_fold.test) - 80) <= 2
    for fold in [holdout_fold, *split_k_fold(dataset, 3, 0)]:
        assert max(DAYS[row] for row in fold.training.row_indexes) < min(
            DAYS[row] for row in fold.test.row_indexes
        )


def test_ambiguous_day_month_order_requires_time_format():
    frame = LOANS.with_columns(day=pl.Series(["01/02/2024", "02/01/2024"] * 200))
    with pytest.raises(RulewoodError, match="`time_format='%d/%m/%Y'`"):
        read_dataset(frame, time="day")
    assert (
        split_holdout(read_dataset(frame, time="day", time_format="%d/%m/%Y"), 0.5, 0).test.row_indexes[0]
        == 0
    )
    assert (
        split_holdout(read_dataset(frame, time="day", time_format="%m/%d/%Y"), 0.5, 0).test.row_indexes[0]
        == 1
    )


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["2024-01-01", None], {"time": "x"}, "row 2: `time` needs"),
        (["2024-01-01", "soon"], {"time": "x"}, "row 2: 'soon' is not a date"),
        (["early", "late"], {"time": "x"}, "`time_format`"),
        ([1, 1], {"time": "x"}, "same `time`"),
        ([1, 1], {"group": "x"}, "same `group`"),
        ([1, 2], {"time": "age", "group": "x"}, "no rows to learn"),
        ([1, 2], {"group": "default"}, "different columns"),
    ],
)
def test_invalid_time_or_group_column_is_rejected(values, options, message):
    with pytest.raises(RulewoodError, match=message):
        rulewood.train(LOANS.with_columns(x=pl.Series(values * 200)), "default", "bayes", **options)


@pytest.mark.parametrize("group_count", [2, 3])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_learner_supports_fewer_groups_than_internal_folds(algorithm, group_count):
    model = rulewood.train(
        LOANS.with_columns(branch=PERMUTATION % group_count), "default", algorithm, group="branch"
    )
    assert model.provenance.evaluation["method"] == f"{group_count}-fold cross-validation, by group"
    assert model.predict(LOANS).equals(rulewood.train(LOANS, "default", algorithm, holdout=0).predict(LOANS))
