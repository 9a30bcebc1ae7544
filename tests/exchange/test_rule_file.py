import csv
from contextlib import suppress

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rulewood.audit.checks import check
from rulewood.errors import RuleTextError, RulewoodError
from rulewood.exchange.rule_file import ParentVersion, from_rules, to_rules
from tests.exchange.loans import POLICY, generate_loans, train_model

PARENT = ParentVersion("credit@1", "0abc")
RULE_TEXT = "IF age < 30 THEN risk = bad\nIF home = rent THEN risk = good\nELSE risk = good\n"


@pytest.mark.parametrize("algorithm", ["tree", "c45", "prism", "scorecard"])
def test_rule_text_round_trips(algorithm):
    model = train_model(algorithm, positive="bad").with_policy(POLICY)
    text = to_rules(model, PARENT)
    imported, warnings = from_rules(text, find_parent=lambda _: model)
    assert not warnings
    assert (imported.schema, imported.body, imported.policy, imported.background) == (
        model.schema,
        model.body,
        model.policy,
        model.background,
    )
    standalone, frame = from_rules(text).model, generate_loans().with_columns(channel=pl.lit("web"))
    assert to_rules(standalone, PARENT) == text
    assert standalone.predict(frame, reasons=False).equals(model.predict(frame, reasons=False))
    assert standalone.predict_one(frame.row(0, named=True) | {"age": 18}).decision == "decline"
    assert standalone.predict(frame)["decision"].equals(model.predict(frame)["decision"])


def test_regression_rule_text_round_trips():
    model = train_model("tree", "age")
    assert from_rules(to_rules(model)).model.body == model.body


def test_only_rules_with_changed_coverage_get_new_probabilities():
    parent = from_rules("IF age >= 60 THEN risk = good\n" + RULE_TEXT, generate_loans().head(700)).model
    text = to_rules(parent, PARENT).replace("age < 30", "age < 25")
    unchanged_rule, changed_rule, *_ = from_rules(text, generate_loans(), lambda _: parent).model.body.rules
    young_labels = generate_loans().filter(pl.col("age") < 25)["risk"]
    assert changed_rule.counts == ((young_labels == "bad").sum(), (young_labels == "good").sum())
    assert changed_rule.probabilities[0] == pytest.approx((young_labels == "bad").mean(), abs=0.005)
    assert unchanged_rule.probabilities == parent.body.rules[0].probabilities
    assert sum(unchanged_rule.counts) == (generate_loans()["age"] >= 60).sum()


def test_low_coverage_exception_preserves_other_probabilities():
    parent = train_model("tree", positive="bad", max_rules=12)
    exception = "RULES first\nIF age > 68 AND income > 95 THEN risk = bad #"
    text = to_rules(parent, PARENT).replace("RULES unique", exception)
    _, *other_rules = from_rules(text, generate_loans(), lambda _: parent).model.body.rules
    assert [rule.probabilities for rule in other_rules] == [rule.probabilities for rule in parent.body.rules]


def test_rule_covering_rows_of_deleted_rule_is_reestimated():
    parent = from_rules("IF age < 30 THEN risk = bad\nELSE risk = good", generate_loans()).model
    text = to_rules(parent, PARENT).replace("IF age < 30", "#")
    (default,) = from_rules(text, generate_loans(), lambda _: parent).model.body.rules
    assert default.probabilities[0] == pytest.approx((generate_loans()["risk"] == "bad").mean(), abs=0.005)


@pytest.mark.parametrize("data", [None, generate_loans()])
def test_written_outcome_overrides_probabilities_with_warning(data):
    parent = from_rules(RULE_TEXT, generate_loans()).model
    model, warnings = from_rules(
        to_rules(parent, PARENT).replace("risk = bad", "risk = good"), data, lambda _: parent
    )
    assert model.predict_one({"age": 20, "home": "own"}).prediction == "good"
    assert "favour another class" in warnings[0]


def test_feature_types_are_inferred_from_conditions():
    model = from_rules(RULE_TEXT).model
    assert [(feature.name, feature.kind) for feature in model.inputs] == [
        ("age", "number"),
        ("home", "category"),
    ]
    assert model.predict_one({"age": 29.9, "home": "boat"}).probabilities == {"bad": 1, "good": 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rule"),
        ("IF a < 1 THEN y = p\nIF a > THEN y = q", "Line 2"),
        ("TARGET y category {p, q}\nELSE y = r", "Line 2, column 10: 'r' is not a class"),
        ("ELSE y = p\nIF a < 1 THEN y = q", "ELSE is the last"),
        ("IF a < 1 THEN y = p WITH probabilities = {0.5, 0.6}\nELSE y = q", "add up to 1"),
        ("PROTECTED sex category\nIF Sex = f THEN y = p\nELSE y = q", "protected"),
        ("PARENT a b\nFIELD age number\nIF agee < 1 THEN y = p\nELSE y = q", "Did you mean 'age'"),
        (RULE_TEXT + "POLICY IF nobody = 1 THEN decline", "Line 4, column 11"),
    ],
)
def test_invalid_rule_text_error_names_location(text, message):
    with pytest.raises(RuleTextError, match=message):
        from_rules(text)


@given(st.data())
def test_mutated_text_round_trips_or_is_rejected(data):
    tokens = to_rules(from_rules(RULE_TEXT, generate_loans().head(50)).model).split(" ")
    for _ in range(data.draw(st.integers(1, 3))):
        tokens[data.draw(st.integers(0, len(tokens) - 1))] = data.draw(
            st.sampled_from(tokens) | st.text(max_size=3)
        )
    with suppress(RulewoodError):
        model = from_rules(" ".join(tokens)).model
        assert to_rules(from_rules(to_rules(model)).model) == to_rules(model)


def test_cli_edits_imports_and_exports_model(shell):
    generate_loans().write_csv(shell.directory / "loans.csv")
    shell.run_command(
        "train",
        "loans.csv",
        "--target",
        "risk",
        "--name",
        "credit",
        "--approval-rate",
        "0.6",
        "--max-rules",
        "8",
    )
    shell.run_command("export", "credit", "--format", "rules", "--output", "credit.rules")
    path = shell.directory / "credit.rules"
    path.write_text(path.read_text().replace("RULES unique", "RULES first\nIF age < 20 THEN risk = bad #"))
    assert "--data" in shell.run_failing("import", path, "--name", "credit")
    edited = shell.run_json("import", path, "--name", "credit", "--data", "loans.csv")
    assert (edited["version"], edited["parent"], edited["aliases"]) == (2, "credit@1", [])

    shell.run_command("export", "credit@2", "--format", "json", "--output", "credit.json")
    assert (
        shell.run_json("import", "credit.json", "--name", "moved", "--store", "sqlite:///b.db")["digest"]
        == edited["digest"]
    )
    shell.run_command("export", "credit@2", "--format", "csv", "--output", "table.csv")
    first_row = next(csv.DictReader((shell.directory / "table.csv").read_text("utf-8-sig").splitlines()))
    assert (first_row["if age"], first_row["if home"], first_row["prediction"]) == ("age < 20", "", "bad")
    shell.run_command(
        "export", "credit", "--format", "sql", "--dialect", "mysql", "--table", "a.b", "--output", "q.sql"
    )
    assert "\nFROM `a`.`b` AS `t`\n" in (shell.directory / "q.sql").read_text()


def test_edited_model_is_checked_against_parent_monotone_constraints():
    parent = train_model("tree", positive="bad", monotone="age=down")
    text = to_rules(parent, PARENT).replace("RULES unique", "RULES first")
    edited = text.replace("\nIF", "\nIF age >= 60 THEN risk = bad\nIF", 1)
    checks = check(from_rules(edited, find_parent=lambda _: parent).model).checks
    assert next(result.status for result in checks if result.name == "monotonicity") == "failed"
    renamed, warnings = from_rules(
        text.replace(" age ", " years ").replace("(age ", "(years "), None, lambda _: parent
    )
    assert "monotone" not in renamed.provenance.options
    assert any("age=down" in warning for warning in warnings)
