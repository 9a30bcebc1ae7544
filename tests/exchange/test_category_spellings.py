"""Respelled categories in PMML and SQL exports, evaluated by JPMML and by each database."""

import re

import polars as pl
import pytest

import rulewood
from rulewood.exchange.pmml import from_pmml, to_pmml
from rulewood.exchange.sql import to_sql
from tests.exchange.test_sql import assert_sql_matches_predict

BANDS = "BAND p_bad < 0.5 THEN approve\nBAND p_bad >= 0.5 THEN decline\n"
OPEN_FIELD_POLICY = "FIELD country category\nIF country in {KP, Éire} THEN decline\n" + BANDS
SPELLINGS = [
    " RENT\t",
    "rEnt",
    "\u00a0Own",
    "OWN ",
    "7.000",
    "7.",
    "70",
    "1.5",
    "1.500",
    "1.05",
    " Null ",
    "x",
    None,
]
# The home, the country, the model's decision and the export's decision.
DECISIONS = [
    ("own", " kp ", "decline", "decline"),
    ("own", "\uff2b\uff30", "decline", "refer"),
    ("own", "E\u0301ire", "decline", "refer"),
    ("Rent", "\uff2b\uff30", "decline", "decline"),
    ("own", "Côte", "approve", "approve"),
    ("own", "中国", "approve", "approve"),
    ("own", "uk", "approve", "approve"),
    ("\uff32ent", "uk", "decline", "refer"),
]
RECORDS = pl.DataFrame([row[:2] for row in DECISIONS], ["home", "country"], orient="row")


def train_model(policy, algorithm="tree"):
    frame = pl.DataFrame(
        {"home": ["Rent", "own", "7", "1.50", "own"] * 40, "y": ["bad", "good", "good", "bad", "good"] * 40}
    )
    model = rulewood.train(frame, "y", algorithm, holdout=0, positive="bad")
    return model.with_policy(policy) if policy else model


@pytest.mark.parametrize("algorithm", ["tree", "scorecard", "bayes"])
def test_pmml_matches_respelled_categories(create_evaluator, algorithm):
    model = train_model(BANDS, algorithm)
    text = to_pmml(model)
    assert from_pmml(text.encode()).policy == model.policy
    evaluator, expected = create_evaluator(text), model.predict(pl.DataFrame({"home": SPELLINGS}))
    results = [evaluator.evaluate({"home": home}) for home in SPELLINGS]
    assert [result["decision"] for result in results] == expected["decision"].to_list()
    assert [result["p_bad"] for result in results] == pytest.approx(expected["p_bad"].to_list())


def test_pmml_without_extension_imports_its_normalization():
    model, frame = train_model(BANDS), pl.DataFrame({"home": SPELLINGS})
    text = to_pmml(train_model(None))
    text = re.sub("<Extension.*</Extension>", "", text, flags=re.DOTALL)
    assert from_pmml(text.encode()).predict(frame)["p_bad"].equals(model.predict(frame)["p_bad"])
    with pytest.raises(rulewood.RulewoodError, match="derived field 'home category'"):
        from_pmml(text.replace("lowercase", "uppercase").encode())


def test_sql_matches_respelled_categories(database):
    assert_sql_matches_predict(database, train_model(BANDS), pl.DataFrame({"home": SPELLINGS}))


@pytest.mark.parametrize("fallback", ["", "DOUBT ignore"])
def test_pmml_refers_ambiguous_spellings(create_evaluator, fallback):
    model = train_model(OPEN_FIELD_POLICY + fallback)
    assert model.predict(RECORDS)["decision"].to_list() == [row[2] for row in DECISIONS]
    evaluator = create_evaluator(to_pmml(model))
    decisions = [evaluator.evaluate(record)["decision"] for record in RECORDS.to_dicts()]
    assert decisions == [row[3] for row in DECISIONS]


@pytest.mark.parametrize("fallback", ["", "DOUBT ignore"])
def test_sql_refers_ambiguous_spellings(database, fallback):
    dialect, cursor = database
    model = train_model(OPEN_FIELD_POLICY + fallback)
    text_type = "VARCHAR(99) CHARACTER SET utf8mb4" if dialect == "mysql" else "TEXT"
    cursor.execute(f"CREATE TABLE applicants (n INTEGER, home {text_type}, country {text_type})")
    rows = (f"({index}, '{home}', '{country}')" for index, (home, country) in enumerate(RECORDS.rows()))
    cursor.execute(f"INSERT INTO applicants VALUES {', '.join(rows)}")
    cursor.execute(f"SELECT decision FROM ({to_sql(model, dialect, 'applicants')}) AS scored ORDER BY n")
    assert [row[0] for row in cursor.fetchall()] == [row[3] for row in DECISIONS]
