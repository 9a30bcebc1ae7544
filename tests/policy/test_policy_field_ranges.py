"""Training ranges of policy fields that are not features, on synthetic loans."""

import polars as pl
import pytest

import rulewood
from rulewood.exchange.pmml import from_pmml, to_pmml
from rulewood.exchange.rule_file import from_rules, to_rules
from rulewood_store import Store
from rulewood_store.operations import import_version, revise_policy, train_version
from tests.support.range_models import generate_loans

POLICY = "FIELD age number\nIF age < 18 THEN decline\nCUTOFF probability 0.5\nCHANGEABLE age\n"
RULES = (
    "TARGET bad category {no, yes} WITH positive = yes\nIF utilisation > 0.8 THEN bad = yes\nELSE bad = no\n"
)
LOANS = generate_loans()
AGES, EXPECTED_DECISIONS = [17, 50, 120, 121, 400], ["decline", "approve", "approve", "refer", "refer"]
RECORDS = [{"age": age, "utilisation": 0.1, "term": 12} for age in AGES]


@pytest.fixture
def options(tmp_path):
    (path := tmp_path / "policy.txt").write_text(POLICY)
    return {"positive": "yes", "ignore": "age", "policy": str(path), "holdout": 0}


@pytest.fixture
def store(tmp_path):
    return Store(f"sqlite:///{tmp_path}/store.db")


def list_decisions(model):
    return [answer.decision for answer in model.predict_many(RECORDS)]


@pytest.mark.parametrize("algorithm", ["tree", "scorecard", "bayes", "mbr"])
def test_ignored_column_has_training_range_in_store(algorithm, options, store):
    store.publish("credit", rulewood.train(LOANS, "bad", algorithm, **options))
    model = store.load("credit")
    assert list_decisions(model) == EXPECTED_DECISIONS
    assert "age" not in model.body.feature_names
    assert "safeguards" not in [check.name for check in rulewood.check(model, LOANS).checks]


def test_range_survives_exports_and_update(options):
    model = rulewood.train(LOANS, "bad", **options)
    assert list_decisions(from_rules(to_rules(model)).model) == EXPECTED_DECISIONS
    assert list_decisions(from_pmml(to_pmml(model).encode())) == EXPECTED_DECISIONS
    assert model.suggest_change(RECORDS[0]).values == {"age": 18}
    updated = rulewood.update(rulewood.train(LOANS, "bad", "bayes", **options), LOANS)
    assert list_decisions(updated) == EXPECTED_DECISIONS


def test_dropped_constant_column_has_training_range(options):
    model = rulewood.train(LOANS.with_columns(age=50), "bad", **options | {"ignore": None})
    assert list_decisions(model) == ["decline", "approve", "refer", "refer", "refer"]


def test_range_excludes_special_codes_and_other_ignored_columns(options):
    loans = LOANS.with_columns(age=pl.when(pl.col("age") == 40).then(999).otherwise("age"))
    model = rulewood.train(loans, "bad", **options | {"special": "age=999", "ignore": ["age", "term"]})
    assert list_decisions(model) == EXPECTED_DECISIONS
    assert model.predict_one(RECORDS[0] | {"age": 999}).decision == "approve"
    assert "term" not in model.schema


def test_inherited_policy_refits_or_keeps_range(options, store):
    train_version(store, LOANS, target="bad", name="credit", **options)
    assert list_decisions(revise_policy(store, "credit", cutoff=0.4).model) == EXPECTED_DECISIONS
    for loans, expected in (LOANS.with_columns(pl.col("age") + 5), (25, 75)), (LOANS.drop("age"), (20, 70)):
        model = train_version(store, loans, target="bad", name="credit", holdout=0).model
        assert [field.training_range for field in model.policy.fields] == [expected]


def test_import_with_data_fits_range_of_explicit_or_inherited_policy(store, tmp_path):
    text = RULES + "".join(f"POLICY {line}\n" for line in POLICY.splitlines())
    assert list_decisions(from_rules(text, LOANS).model) == EXPECTED_DECISIONS
    store.publish("credit", from_rules(text).model)
    (path := tmp_path / "rules.txt").write_text(RULES)
    assert list_decisions(import_version(store, path, name="credit", data=LOANS).model) == EXPECTED_DECISIONS


def test_check_reports_field_of_policy_attached_without_data(options):
    model = rulewood.train(LOANS, "bad", **options | {"policy": None}).with_policy(POLICY)
    (result,) = (check for check in rulewood.check(model).checks if check.name == "safeguards")
    assert "lacks the training range of 'age'" in str(result.findings[0])
