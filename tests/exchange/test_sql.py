import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import rulewood
from rulewood.errors import ModelError
from rulewood.exchange.rule_file import from_rules
from rulewood.exchange.sql import to_sql
from tests.exchange.loans import HOMES, HOSTILE_NAME, POLICY, generate_loans, train_model
from tests.exchange.sql_runner import execute_export
from tests.support.oracle import generate_boundary_records
from tests.support.range_models import CASES, train_range_model


def assert_sql_matches_predict(database, model, frame):
    cursor, frame = database[1], frame.with_row_index("n")
    execute_export(database, model, frame)
    result_rows = cursor.fetchall()
    expected = model.predict(frame, reasons=False)
    expected = expected.with_columns(pl.selectors.enum().cast(pl.String))
    assert [column[0] for column in cursor.description] == frame.columns + expected.columns
    actual = pl.DataFrame([row[frame.width :] for row in result_rows], expected.schema, orient="row")
    assert_frame_equal(actual, expected, check_exact="score" not in expected, rel_tol=1e-12, abs_tol=1e-15)


def test_out_of_range_numbers_match_predict(database):
    assert_sql_matches_predict(database, train_range_model(), CASES)


def generate_edge_case_rows(model):
    frame = generate_loans().drop("risk").with_columns(channel=pl.lit("web"))
    base_records = frame.head(4).to_dicts()
    records = [record for base in base_records for record in generate_boundary_records(model, base)]
    homes = [*HOMES, " RENT\t", "ren", "rènt", "?", "", "NULL", "Unknown", "\\N", "1.0", None]
    overrides = [
        {"income": math.nan},
        {HOSTILE_NAME: -999.0},
        {"age": None},
        {"age": 20.0},
        {"channel": "staff"},
        {"income": 95.0},
    ]
    records += [
        base_records[0] | {"home": home} | override for home in homes for override in [{}, *overrides]
    ]
    return pl.concat([frame.head(150), pl.DataFrame(records, frame.schema)])


@pytest.mark.parametrize("algorithm", ["tree", "prism", "scorecard"])
def test_sql_predictions_and_decisions_match_predict(database, algorithm):
    model = train_model(algorithm, positive="bad").with_policy(POLICY)
    assert_sql_matches_predict(database, model, generate_edge_case_rows(model))


def test_sql_regression_values_and_bands_match_predict(database):
    model = train_model("tree", "age", ignore=("risk",)).with_policy(
        "BAND value < 44 THEN approve\nBAND value >= 44 THEN no"
    )
    assert_sql_matches_predict(database, model, generate_edge_case_rows(model))


def test_sql_parses_numbers_in_text_column(database):
    model = from_rules("IF x is missing THEN y = a\nIF x <= 0.1 THEN y = b\nELSE y = c").model
    assert_sql_matches_predict(
        database,
        model,
        pl.DataFrame({"x": ["", "NA", "NaN", "—", "?", "#DIV/0!", "0.1", " 0.2 ", "-3", "1e3", None]}),
    )


def test_sql_query_fails_on_non_numeric_text(database):
    model = from_rules("IF x is missing THEN y = a\nIF x <= 0.1 THEN y = b\nELSE y = c").model
    for value in "$614.64", "1,234.50", "abc", "1-2", "Infinity":
        with pytest.raises(Exception, match="Not a plain number in x: "):
            assert_sql_matches_predict(database, model, pl.DataFrame({"x": ["1", None, value]}))


def train_threshold_model(values, **options):
    labels = ["good" if 2 * row < len(values) else "bad" for row in range(len(values))]
    return rulewood.train(
        pl.DataFrame({"x": values, "y": labels}), "y", algorithm="cart", holdout=0, **options
    )


def test_sql_query_fails_on_percentage_without_percent_sign(database):
    model = train_threshold_model([f"{rate}%" for rate in range(5, 26)], special="x=9")
    assert_sql_matches_predict(database, model, pl.DataFrame({"x": ["0.07", "0.2", "9", ".a", None]}))
    with pytest.raises(Exception, match="Not a fraction in x"):
        assert_sql_matches_predict(database, model, pl.DataFrame({"x": [0.07, 12.42]}))


def test_sql_query_fails_on_ambiguous_text_after_training_with_decimal_comma(database):
    model = train_threshold_model([f"{amount},5" for amount in range(0, 2000, 50)])
    assert_sql_matches_predict(database, model, pl.DataFrame({"x": [1.525, 1525.0]}))
    assert_sql_matches_predict(database, model, pl.DataFrame({"x": ["1.5", "0.525", "1525.125", "7"]}))
    with pytest.raises(Exception, match="Ambiguous number in x"):
        assert_sql_matches_predict(database, model, pl.DataFrame({"x": ["1.500"]}))


@pytest.mark.parametrize("training_values", [["FALSE", "TRUE"], [0, 1]], ids=str)
@pytest.mark.parametrize(
    ("column_type", "rows"),
    [
        ("BOOLEAN", "(FALSE), (TRUE)"),
        ("INTEGER", "(0), (1)"),
        ("DOUBLE PRECISION", "(0), (1)"),
        ("VARCHAR(9)", "('False'), ('TRUE')"),
    ],
)
def test_sql_treats_booleans_and_binary_numbers_as_equal(database, training_values, column_type, rows):
    dialect, cursor = database
    model = train_threshold_model(sorted(training_values * 20))
    cursor.execute("DROP TABLE IF EXISTS flags")
    cursor.execute(f"CREATE TABLE flags (x {column_type})")
    cursor.execute(f"INSERT INTO flags VALUES {rows}")
    cursor.execute(to_sql(model, dialect, "flags") + " ORDER BY 1")
    assert [row[1] for row in cursor.fetchall()] == ["good", "bad"]


def test_sql_thresholds_are_exact_at_every_magnitude(database):
    rng = np.random.default_rng(1)
    cuts = sorted([0.0, 2.0**70, *(rng.normal(size=60) * 10.0 ** rng.integers(-200, 200, 60)).tolist()])
    rules = [f"IF x {'<=' if index % 2 else '<'} {cut!r} THEN y = {cut!r}" for index, cut in enumerate(cuts)]
    boundary_values = [
        math.nextafter(cut, direction) for cut in cuts if cut for direction in (-math.inf, cut, math.inf)
    ]
    assert_sql_matches_predict(
        database,
        from_rules("\n".join([*rules, "ELSE y = 7"])).model,
        pl.DataFrame({"x": [*boundary_values, 0.0]}),
    )


@pytest.mark.parametrize("shape", ["sequential", "overlapping", "points"])
def test_sql_supports_two_thousand_rules(database, shape):
    rng = np.random.default_rng(2)
    bounds = rng.integers(0, 2000, (2000, 2))
    lines = {
        "sequential": [*(f"IF a < {n} THEN y = c{n % 2}" for n in range(2000)), "ELSE y = c0"],
        "overlapping": [
            *(f"IF {a} <= a < {a + 50} AND b > {b} THEN y = c{a % 2}" for a, b in bounds),
            "ELSE y = c0",
        ],
        "points": [
            "TARGET y category {bad, good}",
            *(f"IF a < {a} THEN {b % 5 - 1} points" for a, b in bounds),
        ],
    }[shape]
    rows = pl.DataFrame(rng.integers(0, 2100, (40, 2)).astype(float), ["a", "b"])
    assert_sql_matches_predict(database, from_rules("\n".join(lines)).model, rows)


def test_unsupported_model_error_names_algorithm_or_feature():
    with pytest.raises(ModelError, match="bayes"):
        to_sql(train_model("bayes"), "sqlite", "t")
    model = train_model("tree", positive="bad")
    strict_features = tuple(
        replace(feature, refuse_unseen=feature.name == "home") for feature in model.schema.features
    )
    with pytest.raises(ModelError, match="unseen value of 'home'"):
        to_sql(replace(model, schema=replace(model.schema, features=strict_features)), "sqlite", "t")
