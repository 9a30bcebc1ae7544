"""The operations that store versions, export them and move their aliases."""

import pytest

from rulewood.errors import ModelError, OptionError
from rulewood_store import IncompatibleError, operations


@pytest.mark.parametrize("name", operations.__all__)
def test_exported_name_resolves(name):
    assert getattr(operations, name).__name__ == name


def test_training_inherits_from_live_version(store, train_credit):
    train_credit(max_rules=4, monotone={"income": "down"}, protected="age", cutoff=0.3)
    result = train_credit(max_rules=3, positive=None)
    model = store.load("credit@2")
    assert (str(result.version), result.version.aliases) == ("credit@2", ())
    assert model.provenance.options["monotone"] == ["income=down"]
    assert model.schema.positive == "yes"
    assert [feature.name for feature in model.schema.protected] == ["age"]
    assert model.policy.source == store.load("credit").policy.source
    (notice,) = result.notices
    assert "`no_inherit='monotone'`" in notice


def test_training_options_remove_inherited_settings(train_credit):
    train_credit(max_rules=4, monotone="income=down", protected="age", cutoff=0.3)
    model = train_credit(max_rules=3, monotone="none", unprotect="age", no_policy=True).model
    assert (model.provenance.options["monotone"], model.schema.protected, model.policy) == ([], (), None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"algorithm": "bayes"}, "bayes does not support"), ({"positive": "no"}, "the positive class changes")],
)
def test_unenforceable_constraint_is_an_error_until_dropped(store, train_credit, options, cause):
    train_credit(max_rules=2, monotone="income=down")
    with pytest.raises(OptionError, match=f"income=down.*{cause}.*`no_inherit='monotone'`"):
        train_credit(**options)
    assert len(store.versions("credit")) == 1
    assert not train_credit(**options, no_inherit="monotone").model.provenance.options.get("monotone")


def test_inherited_options_are_reported_even_if_promotion_fails(store, train_credit):
    train_credit(max_rules=2, special="income=-9")
    with pytest.raises(IncompatibleError) as raised:
        train_credit(algorithm="bayes", promote=True)
    (note,) = raised.value.__notes__
    assert note.startswith("Keeping the live version's `special=['income=-9']`")
    assert len(store.versions("credit")) == 2


def test_update_records_parent_and_adds_rows(store, train_credit, loans):
    train_credit(algorithm="bayes")
    result = operations.update_version(store, "credit", loans.head(100), promote=True, force=True)
    assert (str(result.parent), str(store.version("credit"))) == ("credit@1", "credit@2")
    assert store.load("credit").provenance.data["rows"] == 700


def test_policy_revision_stores_version_only_for_change(store, train_credit, tmp_path):
    train_credit(max_rules=3)
    assert not operations.revise_policy(store, "credit").is_new_version
    (tmp_path / "policy.txt").write_text("IF housing = rnet THEN decline")
    result = operations.revise_policy(store, "credit", policy=tmp_path / "policy.txt", cutoff=0.25)
    assert (result.is_new_version, str(result.version)) == (True, "credit@2")
    assert "CUTOFF probability 0.25" in store.load("credit@2").policy.source
    assert "Did you mean 'rent'" in result.policy_warnings[0]


@pytest.mark.parametrize(
    ("options", "message"), [({"positive": "no"}, "`positive`"), ({"cutof": 1}, "cutoff")]
)
def test_policy_revision_rejects_invalid_option(store, train_credit, options, message):
    train_credit(max_rules=3)
    with pytest.raises(OptionError, match=message):
        operations.revise_policy(store, "credit", **options)
    assert len(store.versions("credit")) == 1


@pytest.mark.parametrize("file_format", ["rules", "json", "pmml"])
def test_exported_version_imports_with_same_predictions(store, train_credit, loans, tmp_path, file_format):
    expected = train_credit(max_rules=4).model.predict(loans)["prediction"]
    operations.export_version(store, "credit", format=file_format, output=tmp_path / "model")
    result = operations.import_version(store, tmp_path / "model", name="copy")
    assert store.load(str(result.version)).predict(loans)["prediction"].to_list() == expected.to_list()


def test_decision_table_export_warns_of_omitted_policy(store, train_credit, tmp_path):
    train_credit(max_rules=3, cutoff=0.3)
    result = operations.export_version(store, "credit", format="csv", output=tmp_path / "table.csv")
    assert len(result.output.read_text().splitlines()) == 1 + 3
    assert "policy" in result.warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "onnx"}, "got 'onnx'"),
        ({"format": "json", "dialect": "mysql"}, "`dialect`"),
        ({"format": "json"}, "the store itself"),
    ],
)
def test_export_rejects_invalid_option(store, train_credit, options, message):
    train_credit(max_rules=3)
    with pytest.raises(OptionError, match=message):
        operations.export_version(store, "credit", output=store.path, **options)


def test_rules_are_listed_only_for_rule_sets(store, train_credit):
    train_credit(max_rules=3)
    train_credit(algorithm="bayes")
    assert [rule.id for rule in operations.list_version_rules(store, "credit").rules] == [1, 2, 3]
    with pytest.raises(ModelError, match="no rules"):
        operations.list_version_rules(store, "credit@2")


def test_promotion_requires_explicit_version(store, train_credit):
    train_credit(max_rules=3)
    train_credit(max_rules=3)
    with pytest.raises(OptionError, match="The latest is credit@2"):
        operations.promote_version(store, "credit")
    operations.promote_version(store, "credit@2")
    assert store.aliases() == {("credit", "live"): 2}


def test_challenge_starts_and_stops(store, train_credit):
    train_credit(max_rules=3)
    train_credit(max_rules=3)
    with pytest.raises(OptionError, match="exactly one"):
        operations.challenge_version(store, "credit@2", share=0.1, shadow=True)
    operations.challenge_version(store, "credit@2", share=0.1)
    operations.challenge_version(store, "credit@2", shadow=True)
    assert {alias for _, alias in store.aliases()} == {"live", "challenger", "shadow"}
    operations.challenge_version(store, "credit", stop=True)
    assert store.aliases() == {("credit", "live"): 1}
