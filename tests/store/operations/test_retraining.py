import polars as pl
import pytest

import rulewood
from rulewood.errors import FieldError, ModelError, OptionError
from rulewood_store import Store, operations

SCORE_BANDS = "BAND score >= 640 THEN approve\nBAND score < 640 THEN decline\n"
SCALE = {"algorithm": "scorecard", "max_rules": 6, "base_score": 800, "points_to_double": 40, "holdout": 0}
COLUMN_OPTIONS = {
    "ignore": "purpose",
    "category": "late_payments",
    "ordered": "housing=rent,family,mortgage,own",
    "missing": "amount=777",
    "special": "years_employed=-9",
    "monotone": "income=down",
}


@pytest.fixture
def bands_path(tmp_path):
    (tmp_path / "bands.txt").write_text(SCORE_BANDS)
    return tmp_path / "bands.txt"


def test_retraining_keeps_score_scale_and_decisions(train_credit, loans, bands_path):
    expected = train_credit(**SCALE, policy=bands_path).model.predict(loans)["decision"]
    result = train_credit(algorithm="scorecard", max_rules=6, holdout=0)
    assert set(expected) >= {"approve", "decline"}
    assert result.model.predict(loans)["decision"].equals(expected)
    assert "`base_score=800.0`, `points_to_double=40.0`" in result.notices[0]


def test_score_bands_are_not_inherited_across_change_of_scale(store, train_credit, bands_path):
    train_credit(**SCALE, policy=bands_path)
    with pytest.raises(ModelError, match="bands on score assume `base_score=800"):
        train_credit(**SCALE | {"base_score": 500})
    assert len(store.versions("credit")) == 1
    assert train_credit(**SCALE | {"base_score": 500}, cutoff=0.3).model.rule_set.scale.base_score == 500


def test_column_options_are_inherited_through_edit_and_retraining(store, train_credit, loans, tmp_path):
    expected = train_credit(**COLUMN_OPTIONS, max_rules=4).model
    operations.export_version(store, "credit", format="rules", output=tmp_path / "credit.rules")
    operations.import_version(store, tmp_path / "credit.rules", name="credit", data=loans, promote=True)
    for _ in range(2):
        result = train_credit(max_rules=4, promote=True)
        assert (result.model.schema, result.model.body) == (expected.schema, expected.body)
        assert all(f"`{name}=" in result.notices[0] for name in COLUMN_OPTIONS)


def test_option_overrides_only_the_columns_that_it_names(train_credit):
    train_credit(ignore=["purpose", "age"], special=["amount=-9", "income=-8"], category="late_payments")
    schema = train_credit(number=["AGE", "late_payments"], special="amount=-7").model.schema
    assert ("purpose" in schema, "age" in schema, schema["late_payments"].is_numeric) == (False, True, True)
    assert (schema["amount"].special_codes, schema["income"].special_codes) == ((-7,), (-8,))
    assert "purpose" in train_credit(no_inherit="ignore").model.schema
    with pytest.raises(OptionError, match="Did you mean 'ignore'"):
        train_credit(no_inherit="ignor")


def test_inherited_column_may_be_absent_but_explicit_one_may_not(store, loans):
    weighted = loans.with_columns(w=pl.col("age") % 3 + 1)
    options = {"target": "default", "name": "credit", "max_rules": 2, "holdout": 0}
    operations.train_version(store, weighted, ignore="purpose", weight="w", **options)
    assert "w" not in operations.train_version(store, weighted.drop("purpose"), **options).model.schema
    with pytest.raises(FieldError, match="purpose"):
        operations.train_version(store, loans.drop("purpose"), ignore="purpose", **options)


@pytest.mark.parametrize(("name", "value"), [*COLUMN_OPTIONS.items(), ("base_score", 800)])
def test_publish_rejects_model_trained_without_inherited_option(store, loans, name, value):
    def train_scorecard(**options):
        return rulewood.train(
            loans, "default", "scorecard", positive="yes", max_rules=2, holdout=0, **options
        )

    model = train_scorecard(**{name: value})
    store.publish("credit", model)
    with pytest.raises(ModelError) as raised:
        store.publish("credit", train_scorecard())
    assert raised.value.option_names == (name, "inherit")
    assert store.publish("credit", model).number == 2
    assert store.publish("credit", train_scorecard(), inherit=False).number == 3


@pytest.mark.parametrize("is_challenged_first", [True, False])
def test_rolled_back_version_is_no_longer_challenger(store, train_credit, is_challenged_first):
    train_credit(max_rules=2)
    train_credit(max_rules=2)
    steps = [lambda: store.start_challenge("credit@2", 0.5), lambda: store.promote("credit@2")]
    for step in steps if is_challenged_first else reversed(steps):
        step()
    store.rollback("credit")
    assert [version.aliases for version in store.versions("credit")] == [("live",), ()]


def test_rollback_keeps_another_versions_challenge(store, train_credit):
    for _ in range(3):
        train_credit(max_rules=2)
    store.promote("credit@2")
    store.start_challenge("credit@3", 0.5)
    store.rollback("credit")
    assert store.version("credit@challenger").number == 3


def test_parent_is_resolved_by_digest_in_another_store(store, train_credit, tmp_path):
    train_credit(max_rules=2)
    assert operations.revise_policy(store, "credit", cutoff=0.3).version.parent == "credit@1"
    with Store(f"sqlite:///{tmp_path / 'production.db'}") as production:
        assert production.publish("credit", store.load("credit@2"), inherit=False).parent is None
        production.publish("credit", store.load("credit@1"), inherit=False)
        assert production.version("credit@1").parent == "credit@2"
