"""Training ranges and out-of-range numbers, on synthetic loans."""

import math
import sqlite3
from contextlib import closing

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood.data.output import Output
from rulewood.errors import FieldError, RuleTextError
from rulewood.exchange.in_database import predict_in_database
from rulewood.exchange.pmml import from_pmml, to_pmml
from rulewood.exchange.rule_file import from_rules, to_rules
from rulewood.scoring import predict_to_file
from tests.support.range_models import (
    CASES,
    EXPECTED_DECISIONS,
    EXPECTED_FLAGS,
    POLICY,
    generate_loans,
    train_range_model,
)

UNIT_ERROR = r"'age' is out of range in all 6 rows.* 2000 to 7000, .* 20 to 70\."
WRONG_UNIT_TABLE = pl.DataFrame(
    {"age": [None, *range(2000, 8000, 1000)], "utilisation": [-9.0, *[0.5] * 6], "term": 12}
)


def get_ranges(model):
    return {field.name: field.training_range for field in (*model.schema.features, *model.schema.protected)}


def test_training_range_excludes_special_codes_and_survives_exports():
    model = train_range_model()
    expected = {"age": (20, 70), "utilisation": (0, 1), "term": (12, 36)}
    assert get_ranges(model) == expected
    assert get_ranges(from_rules(to_rules(model)).model) == expected
    assert get_ranges(from_pmml(to_pmml(model).encode())) == expected


def test_import_with_data_sets_only_undeclared_ranges():
    text = "FIELD age number\nFIELD term number WITH range = {1, 99}\nIF utilisation > 0.5 THEN bad = yes\n"
    text += "ELSE bad = no"
    model = from_rules(text, generate_loans()).model
    assert get_ranges(model) == {"age": (20, 70), "term": (1, 99), "utilisation": (-9, 1)}
    with pytest.raises(RuleTextError, match="range takes a minimum and a maximum"):
        from_rules(text.replace("{1, 99}", "{99, 1}"))


def test_new_model_lacks_no_safeguard():
    frame = generate_loans().with_columns(is_young=pl.col("age") < 25)
    model = rulewood.train(frame, "bad", "bayes", positive="yes", holdout=0).with_policy(POLICY)
    assert "safeguards" not in [check.name for check in rulewood.check(model).checks]


def test_update_widens_the_range():
    model = rulewood.train(generate_loans(), "bad", "bayes", holdout=0)
    updated = rulewood.update(model, generate_loans().with_columns(pl.col("age") + 15))
    assert updated.schema["age"].training_range == (20, 85)


@pytest.mark.parametrize("options", [{}, {"clip": "0.05"}, {"algorithm": "scorecard"}], ids=str)
def test_out_of_range_numbers_are_flagged_and_never_approved(options):
    model = train_range_model(**options)
    records, predictions = CASES.to_dicts(), model.predict(CASES)
    assert predictions["decision"].to_list() == EXPECTED_DECISIONS
    assert predictions["out_of_range"].to_list() == EXPECTED_FLAGS
    for answers in list(map(model.predict_one, records)), model.predict_many(records):
        assert [answer.decision for answer in answers] == EXPECTED_DECISIONS
        assert [", ".join(answer.out_of_range) or None for answer in answers] == EXPECTED_FLAGS
    answer = model.predict_one({"age": "400", "utilisation": 0.1, "term": 12})
    assert (answer.decided_by, answer.missing, answer.unseen) == ("doubt: age is out of range", (), ())
    assert answer.warnings == ["Field 'age' holds a number far outside its training range."]


def test_prediction_without_a_policy_is_that_of_the_nearest_value():
    model = train_range_model().with_policy(None)
    extreme, ordinary = (model.predict_one({"age": age, "utilisation": 0.1}) for age in (400, 70))
    assert extreme == ordinary._replace(out_of_range=("age",))


def test_pandas_flags_keep_a_duplicate_index():
    frame = CASES.to_pandas().set_axis([7] * len(CASES))
    assert train_range_model().predict(frame[:2])["out_of_range"].to_list() == [None, None]
    flags = train_range_model().predict(frame)["out_of_range"]
    assert flags.fillna("").to_list() == [flag or "" for flag in EXPECTED_FLAGS]


def test_redeclared_policy_field_keeps_its_range_and_special_codes():
    model = train_range_model().with_policy(f"FIELD utilisation number\nFIELD term number\n{POLICY}")
    assert model.predict(CASES)["decision"].to_list() == EXPECTED_DECISIONS


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [("18, 79", ["x", "x", None, None]), ("0, 79", ["x", "x", None, None]), ("-1, 79", [None] * 4)],
)
def test_negative_number_is_out_of_range_unless_training_had_one(bounds, expected):
    model = from_rules(
        f"FIELD x number WITH range = {{{bounds}}}\nIF x > 9 THEN bad = no\nELSE bad = yes"
    ).model
    table = pl.DataFrame({"x": [-3.0, -1e-300, -0.0, 0.0]})
    assert model.predict(table)["out_of_range"].to_list() == expected
    assert [", ".join(model.predict_one(row).out_of_range) or None for row in table.to_dicts()] == expected


def test_zero_width_range_flags_any_other_number_without_an_error():
    text = "FIELD x number WITH range = {1, 1}\nIF x > 0 THEN bad = no\nELSE bad = yes"
    model = from_rules(text).model
    assert model.predict(pl.DataFrame({"x": [1, 2]}))["out_of_range"].to_list() == [None, "x"]
    assert model.predict(pl.DataFrame({"x": [2] * 9}))["out_of_range"].to_list() == ["x"] * 9


def test_flags_keep_their_rows_across_blocks_and_chunks():
    table = pl.concat([CASES[:1]] * 3 + [CASES[np.zeros(100_000, int)], CASES], rechunk=False)
    flags = train_range_model().predict(table)["out_of_range"]
    assert flags.to_list() == [None] * 100_003 + EXPECTED_FLAGS


def test_column_entirely_out_of_range_is_an_error(tmp_path):
    model, output = train_range_model(), tmp_path / "out.csv"
    labeled = WRONG_UNIT_TABLE.with_columns(bad=pl.Series(["yes", *["no"] * 6]))
    for score_table in (
        lambda: model.predict(WRONG_UNIT_TABLE),
        lambda: predict_to_file(model, WRONG_UNIT_TABLE, Output(str(output))),
        lambda: rulewood.check(model, labeled),
        lambda: rulewood.choose_audience(model, WRONG_UNIT_TABLE, top=1),
    ):
        with pytest.raises(FieldError, match=UNIT_ERROR):
            score_table()
    assert not output.exists()
    assert model.predict(WRONG_UNIT_TABLE[1])["decision"].to_list() == ["refer"]


def test_special_codes_do_not_hide_a_column_that_is_out_of_range():
    table = pl.DataFrame({"age": 50, "utilisation": [-9, 10, 20, 30, 40, 50], "term": 12})
    with pytest.raises(FieldError, match="'utilisation' is out of range in all 5 rows"):
        train_range_model().predict(table)


def test_one_value_in_range_in_a_later_batch_prevents_the_error(tmp_path):
    table = pl.DataFrame({"age": [*[400] * 300_000, 50], "utilisation": 0.1, "term": 12})
    table.write_csv(tmp_path / "in.csv")
    summary = predict_to_file(train_range_model(), tmp_path / "in.csv", Output(str(tmp_path / "out.parquet")))
    assert summary.warnings == [
        "300,000 rows hold a number far outside its training range; 'out_of_range' names the column."
    ]


def test_in_database_scoring_flags_rows_and_rejects_columns(tmp_path):
    url, model = f"sqlite:///{tmp_path}/loans.db", train_range_model()
    with closing(sqlite3.connect(tmp_path / "loans.db", isolation_level=None)) as connection:
        for name, table in ("cases", CASES), ("wrong_unit", WRONG_UNIT_TABLE):
            connection.execute(f"CREATE TABLE {name} (age REAL, utilisation REAL, term REAL)")
            connection.executemany(f"INSERT INTO {name} VALUES (?, ?, ?)", table.rows())
        summary = predict_in_database(model, url, url, "scored", table="cases")
        rows = connection.execute("SELECT decision, out_of_range FROM scored").fetchall()
    assert rows == list(zip(EXPECTED_DECISIONS, EXPECTED_FLAGS, strict=True))
    assert summary.warnings[0].startswith("7 rows hold a number far outside")
    with pytest.raises(FieldError, match=UNIT_ERROR):
        predict_in_database(model, url, url, "rejected", table="wrong_unit")


def test_diff_reports_the_region_that_a_narrower_range_refers():
    old = train_range_model()
    new = from_rules(to_rules(old).replace("range = {20, 70}", "range = {20, 60}")).model
    regions = rulewood.diff(old, new).regions
    assert "approve" in {region.before for region in regions}
    for region in regions:
        assert 100 < region.example["age"] <= 120
        actual = [model.predict_one(region.example).decision for model in (old, new)]
        assert actual == [region.before, "refer"]


def test_suggested_change_is_never_out_of_range():
    text = "FIELD x number WITH range = {0, 10}\nTARGET bad category {no, yes} WITH positive = yes\n"
    text += "IF x >= LIMIT THEN bad = no\nELSE bad = yes\nPOLICY CHANGEABLE x\nPOLICY DOUBT ignore"
    assert from_rules(text.replace("LIMIT", "15")).model.suggest_change({"x": 1}).values == {"x": 15}
    assert from_rules(text.replace("LIMIT", "21")).model.suggest_change({"x": 1}) is None
    model = train_range_model().with_policy(f"{POLICY}CHANGEABLE age")
    assert model.suggest_change({"age": 400, "utilisation": 0.1, "term": 12}).values == {"age": 70}


def test_range_that_spans_all_floats_flags_nothing():
    text = "FIELD x number WITH range = {-1e308, 1e308}\nIF x > 0 THEN bad = no\nELSE bad = yes"
    model = from_rules(text).model
    assert not model.predict_one({"x": math.nextafter(math.inf, 0)}).out_of_range
    with pytest.raises(FieldError, match="not a finite number"):
        model.predict(pl.DataFrame({"x": [math.inf]}))
