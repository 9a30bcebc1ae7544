"""Contract tests that run automatically for every algorithm in `ALGORITHMS`."""

import copy
import math
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import log_loss

import rulewood
from rulewood.core.learner import ALGORITHMS
from rulewood.errors import DataError, FieldError, OptionError
from rulewood.synthetic import loan_applications
from rulewood_service import Client, Server
from rulewood_store import Store
from tests.support.oracle import generate_boundary_records

pytestmark = pytest.mark.parametrize("algorithm", ALGORITHMS)

QUOTED_CATEGORY = 'O\'Neil, Jr "x"'
COLUMN_RENAMES = {"housing": "住房", "purpose": "loan purpose"}


def generate_loans(row_count, seed):
    table = loan_applications(row_count, seed).with_columns(
        pl.col("housing").replace("rent", QUOTED_CATEGORY)
    )
    return table.rename(COLUMN_RENAMES)


TRAIN_TABLE, TEST_TABLE = generate_loans(3000, 0), generate_loans(2000, 1)


def fit_model(table, algorithm, target="default", **options):
    return rulewood.train(table, target, algorithm, positive=table[target][0], holdout=0, **options)


@cache
def get_trained_model(algorithm):
    return rulewood.train(TRAIN_TABLE, "default", algorithm, positive="yes")


def list_boundary_records(model):
    return [
        record for base in TEST_TABLE.head(3).to_dicts() for record in generate_boundary_records(model, base)
    ]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Store(f"sqlite:///{tmp_path_factory.mktemp('contract')}/store.db") as store:
        yield store


@pytest.fixture(scope="module")
def client(store):
    with Server(store, port=0, http_port=0) as server, Client(server.address) as client:
        yield client


def test_model_copy_store_and_service_agree_on_boundary_records(algorithm, store, client):
    model = get_trained_model(algorithm)
    store.publish(algorithm, model)
    records = list_boundary_records(model)
    expected = [model.predict_one(record) for record in records]
    assert model.predict_many(records) == expected
    assert store.load(algorithm).predict_many(records) == expected
    assert copy.deepcopy(model).predict_many(records) == expected
    responses = [client.predict(algorithm, record) for record in records]
    assert [(answer.prediction, answer.probabilities) for answer in responses] == [
        (answer.prediction, answer.probabilities) for answer in expected
    ]
    frame = model.predict(pl.DataFrame(records, infer_schema_length=None))
    assert frame.select("prediction", "p_no", "p_yes").rows() == [
        (answer.prediction, *answer.probabilities.values()) for answer in expected
    ]


def test_probabilities_are_valid_and_beat_base_rate(algorithm):
    model = get_trained_model(algorithm)
    probabilities = model.predict(TEST_TABLE).select("p_no", "p_yes").to_numpy()
    assert probabilities.min() >= 0
    assert probabilities.sum(axis=1) == pytest.approx(1)
    base_rate = (TRAIN_TABLE["default"] == "yes").mean()
    assert log_loss(TEST_TABLE["default"], probabilities) < log_loss(
        TEST_TABLE["default"], np.full(len(TEST_TABLE), base_rate)
    )
    assert all(
        sum(answer.probabilities.values()) == pytest.approx(1)
        for answer in model.predict_many(list_boundary_records(model))
    )


def test_holdout_metrics_estimate_test_performance(algorithm):
    model = get_trained_model(algorithm)
    test_loss = log_loss(TEST_TABLE["default"], model.predict(TEST_TABLE)["p_yes"])
    assert model.provenance.evaluation["log_loss"] == pytest.approx(test_loss, abs=0.06)
    shuffled_table = TRAIN_TABLE.with_columns(pl.col("default").shuffle(seed=0))
    metrics = rulewood.train(shuffled_table, "default", algorithm, positive="yes").provenance.evaluation
    assert metrics["auc"] == pytest.approx(0.5, abs=0.08)


def test_predictions_ignore_column_order_batching_and_extra_columns(algorithm):
    model = get_trained_model(algorithm)
    expected = model.predict(TEST_TABLE)
    assert model.predict(TEST_TABLE.select(reversed(TEST_TABLE.columns)).with_columns(extra=1)).equals(
        expected
    )
    assert pl.concat(model.predict(batch) for batch in TEST_TABLE.iter_slices(333)).equals(expected)
    assert model.predict(pl.concat([TEST_TABLE] * 6)).tail(len(TEST_TABLE)).equals(expected)
    assert model.predict(TEST_TABLE.clear()).schema == expected.schema


def test_pandas_input_gives_pandas_output(algorithm):
    frame = pd.DataFrame(TEST_TABLE.head(50).to_dict(as_series=False), index=range(100, 150))
    predicted = get_trained_model(algorithm).predict(frame)
    assert predicted.index.equals(frame.index)
    assert (
        predicted["prediction"].tolist()
        == get_trained_model(algorithm).predict(TEST_TABLE.head(50))["prediction"].to_list()
    )


def test_training_is_independent_of_thread_count(algorithm, monkeypatch):
    table, predictions = generate_loans(12_000, 2), []
    for thread_count in "13":
        monkeypatch.setenv("RULEWOOD_THREADS", thread_count)
        monkeypatch.setattr("rulewood.utils.threads._MIN_PARALLEL_COST_NS", -math.inf)
        predictions.append(fit_model(table, algorithm).predict(TEST_TABLE))
    assert predictions[0].equals(predictions[1])


def test_absent_field_raises_and_null_is_missing(algorithm):
    model, record = get_trained_model(algorithm), TEST_TABLE.drop_nulls().row(0, named=True)
    assert model.predict_one(record | {"late_payments": None}).missing == ("late_payments",)
    assert model.predict_one(record | {"late_payments": math.nan}).missing == ("late_payments",)
    assert model.predict_one(record | {"late_payments": 0}).missing == ()
    del record["late_payments"]
    with pytest.raises(FieldError, match="late_payments"):
        model.predict_one(record)
    with pytest.raises(FieldError, match="late_payments"):
        model.predict(TEST_TABLE.drop("late_payments"))


@pytest.mark.parametrize("value", [math.inf, "many", True])
def test_value_of_wrong_type_raises_field_error(algorithm, value):
    valid_record = TEST_TABLE.row(0, named=True)
    invalid_record = valid_record | {"late_payments": value}
    with pytest.raises(FieldError, match="late_payments"):
        get_trained_model(algorithm).predict(pl.DataFrame([invalid_record]))
    error, answer = get_trained_model(algorithm).predict_many([invalid_record, valid_record])
    assert "late_payments" in str(error)
    assert answer == get_trained_model(algorithm).predict_one(valid_record)


def test_unseen_category_is_flagged_and_equivalent_spellings_merge(algorithm):
    table = pl.DataFrame({"member": ["TRUE", "FALSE", "FALSE"] * 30, "y": [1, 0, 0] * 30})
    model = fit_model(table, algorithm, "y")
    answers = [model.predict_one({"member": value}) for value in (True, "true", " TRUE ")]
    assert {(answer.prediction, answer.unseen) for answer in answers} == {("1", ())}
    assert answers[0].probabilities["1"] > 0.5
    assert model.predict_one({"member": "maybe"}).unseen == ("member",)
    assert model.predict(pl.DataFrame({"member": ["maybe", "true"]}))["unseen"].to_list() == ["member", None]


def test_missingness_is_predictive(algorithm):
    model = fit_model(pl.DataFrame({"x": [1, None] * 30, "y": ["no", "yes"] * 30}), algorithm, "y")
    assert [model.predict_one({"x": x}).prediction for x in (1, None)] == ["no", "yes"]


def test_single_class_or_misspelled_name_raises_descriptive_error(algorithm):
    with pytest.raises(DataError, match="only the class 'yes'"):
        rulewood.train(pl.DataFrame({"x": [1, 2], "y": ["yes", "yes"]}), "y", algorithm)
    with pytest.raises(DataError, match="Did you mean 'default'"):
        rulewood.train(TRAIN_TABLE, "defualt", algorithm)
    with pytest.raises(OptionError, match="Did you mean 'holdout'"):
        rulewood.train(TRAIN_TABLE, "default", algorithm, hold_out=0)
