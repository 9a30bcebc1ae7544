"""Number notations and booleans give the same result on every route. The data is synthetic."""

import math
import random
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood.core.number_notation import NumberNotation
from rulewood.core.records import RecordEncoder
from rulewood.core.schema import Feature
from rulewood.data.encoding.columns import ColumnEncoder
from rulewood.data.encoding.number_formats import NumberReader
from rulewood.errors import FieldError, RulewoodError
from rulewood.exchange.pmml import from_pmml, to_pmml
from rulewood.exchange.rule_file import from_rules, to_rules
from rulewood_service.runtime.column_encoding import DictionaryColumn, encode_fields
from rulewood_store import Store

RATES = [5 + index / 4 for index in range(81)]
PERCENTAGES = [f"{rate}%" for rate in RATES]
DOLLARS = [f"${rate * 100:,.2f}" for rate in RATES]
EUROS = [f"{rate * 100:,.2f} €".translate(str.maketrans(",.", ".,")) for rate in RATES]


def build_frame(values):
    """Return a frame whose target is `bad` for the second half of `values`."""
    return pl.DataFrame(
        {"x": values, "y": ["good" if 2 * row < len(values) else "bad" for row in range(len(values))]}
    )


def train_model(values, algorithm="cart", **options):
    return rulewood.train(build_frame(values), "y", algorithm=algorithm, holdout=0, **options)


def encode_record(model, value):
    return RecordEncoder(model.input_features).encode({"x": value})[0][0]


def encode_tensor(model, value):
    column = DictionaryColumn([value], np.zeros(1, int)) if isinstance(value, str) else np.array([value])
    return encode_fields(model, {"x": column}, 1).item()


def encode_frame(model, value):
    frame = pl.DataFrame({"x": [value]})
    model.predict(frame)
    return ColumnEncoder(frame, NumberReader(None, ".")).encode(model.schema["x"], frame["x"]).item()


@pytest.fixture(params=[encode_record, encode_tensor, encode_frame])
def encode_value(request):
    return request.param


@pytest.mark.parametrize(
    ("training_values", "expected_numbers"),
    [
        (PERCENTAGES, {"12.42%": 0.1242, 0.1242: 0.1242, "0.1242": 0.1242, "12,5 %": 0.125, 0: 0, 0.4: 0.4}),
        (DOLLARS, {"$1,200": 1200, "1,200": 1200, "(3)": -3, "USD 900": 900, "1.234,5": 1234.5, 700: 700}),
        (EUROS, {"1.200": 1200, "1.200 EUR": 1200, "1.234,5": 1234.5, "950.25": 950.25, 1.234: 1.234}),
        (RATES, {"$12": 12, "1.200": 1.2, "7,5": 7.5}),
        ([0] * 20 + [1] * 20, {True: 1, "FALSE": 0, " true ": 1, "1.0": 1}),
    ],
)
def test_value_is_parsed_in_training_notation(encode_value, training_values, expected_numbers):
    model = train_model(training_values)
    assert {value: encode_value(model, value) for value in expected_numbers} == expected_numbers


@pytest.mark.parametrize(
    ("training_values", "value", "message"),
    [
        (PERCENTAGES, 12.42, "write 12.42% or the fraction 0.1242"),
        (PERCENTAGES, 12, "no percent sign"),
        (PERCENTAGES, "12,42", "no percent sign"),
        ([f"{rate / 50}%" for rate in RATES], 0.3, "no percent sign"),
        ([f"-{text}" for text in PERCENTAGES], -12.0, "no percent sign"),
        (PERCENTAGES, "$0.12", "has a currency"),
        (RATES, "19.90%", "has a percent sign"),
        (RATES, "１９％", "has a percent sign"),
        (DOLLARS, "€900", r"is in €, and the training values were in \$"),
        (RATES, True, "not a number"),
        (RATES, "1万2", "not a number"),
        (RATES, "1€20", "not a number"),
    ],
)
def test_value_in_other_notation_raises_with_field_name(encode_value, training_values, value, message):
    with pytest.raises(FieldError, match=f"'x'.*{message}"):
        encode_value(train_model(training_values), value)


def test_special_codes_and_missing_markers_need_no_percent_sign(encode_value):
    model = train_model(["0", "9", "11", *PERCENTAGES], special="x=9", missing="x=11")
    assert encode_value(model, 9) == 9
    assert math.isnan(encode_value(model, 11))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*PERCENTAGES, "12.5"], "row 82: '12.5' has no percent sign"),
        ([*map(str, RATES), "12%"], "row 1: '5.0' has no percent sign, unlike '12%'"),
        ([*DOLLARS, "£5"], r"row 82: '£5' is not in \$"),
        ([*DOLLARS, "1.234,5"], "row 82: .* with the decimal separator '.'"),
    ],
)
def test_training_column_with_mixed_notations_raises(values, message):
    with pytest.raises(FieldError, match=f"'x', {message}"):
        train_model(values)


@pytest.mark.parametrize(("training_values", "new_values"), [(PERCENTAGES, RATES), (RATES, PERCENTAGES)])
def test_update_and_evaluate_reject_other_notation(training_values, new_values):
    model = train_model(training_values, "bayes")
    with pytest.raises(FieldError, match=r"'x'.*percent sign"):
        rulewood.update(model, build_frame(new_values))
    with pytest.raises(FieldError, match=r"'x'.*percent sign"):
        rulewood.evaluate(build_frame(new_values), "y", model=model)
    assert rulewood.update(model, build_frame(training_values)).schema == model.schema


def test_integer_column_takes_decimal_comma_from_other_columns(tmp_path):
    rows = (f"{row * 50};{row % 2},5;{'good' if row < 20 else 'bad'}\n" for row in range(40))
    (path := tmp_path / "table.csv").write_text("x;z;y\n" + "".join(rows))
    model = rulewood.train(path, "y", algorithm="cart", holdout=0)
    path.write_text("x;z\n1.525;1\n")
    assert model.predict_one({"x": "1.525"}).prediction == model.predict(path)["prediction"].item() == "bad"
    path.write_text("x,z\n1.525,1\n")
    with pytest.raises(FieldError, match=r"'x'.*could be 1.525 or 1525"):
        model.predict(path)


@pytest.mark.parametrize("decimal_comma", [False, True])
def test_scalar_and_column_parsers_agree_on_random_text(decimal_comma):
    generator = random.Random(1)
    tokens = ["1", "20", "300", "0", ",", ".", " ", "-", "(", ")", "$", "€", "kr", "%", "万", "'", "e", "５"]
    feature = Feature("x", notation=NumberNotation(decimal_comma=True) if decimal_comma else None)
    number_count = 0
    for _ in range(600):
        text = "".join(generator.choices(tokens, [6] * 6 + [1] * 12, k=generator.randint(1, 5)))
        frame = pl.DataFrame({"x": [text]})
        encoder = ColumnEncoder(frame, NumberReader(None, None if decimal_comma else "."))
        try:
            expected = feature.encode(text)
        except ValueError:
            with pytest.raises(RulewoodError):
                encoder.encode(feature, frame["x"])
        else:
            np.testing.assert_equal(encoder.encode(feature, frame["x"]).item(), expected, text)
            number_count += 1
    assert number_count > 200


@pytest.mark.parametrize("values", [PERCENTAGES, EUROS, DOLLARS, ["TRUE", "1"] * 9 + ["FALSE"] * 18])
def test_notation_is_preserved_by_store_rule_file_and_pmml(values, tmp_path):
    model = train_model(values)
    assert from_rules(to_rules(model)).model.schema == model.schema
    assert from_pmml(to_pmml(model).encode()).schema == model.schema
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish("m", model)
        assert store.load("m@1").schema == model.schema


@pytest.mark.parametrize("options", [{}, {"category": "x"}])
@pytest.mark.parametrize(
    "training_values", [["FALSE", "TRUE"], [False, True], [0, 1], ["0", "TRUE"]], ids=str
)
def test_booleans_and_binary_numbers_are_equivalent(training_values, options):
    if training_values == ["0", "TRUE"]:
        options = {"category": "x"}
    model = train_model([training_values[0]] * 20 + [training_values[1]] * 20, **options)
    for pair in [0, 1], [0.0, 1.0], [False, True], ["0", "1"], ["False", "TRUE"]:
        assert model.predict(pl.DataFrame({"x": pair}))["prediction"].to_list() == ["good", "bad"]
        assert [model.predict_one({"x": value}).prediction for value in pair] == ["good", "bad"]


def test_boolean_spellings_are_merged_in_training_and_update():
    model = train_model(["FALSE", "0"] * 10 + ["TRUE", "1"] * 10, "bayes")
    assert model.schema["x"].categories == ("FALSE", "TRUE")
    assert rulewood.update(model, build_frame([0.0, 1.0] * 5)).schema["x"].categories == ("FALSE", "TRUE")


@pytest.mark.parametrize(("labels", "test_labels"), [([False, True], [0, 1]), ([0, 1], ["FALSE", "TRUE"])])
def test_evaluate_matches_boolean_and_binary_target_labels(labels, test_labels):
    frame = pl.DataFrame({"x": [1, 5] * 20, "y": labels * 20})
    model = rulewood.train(frame, "y", holdout=0)
    test_frame = frame.with_columns(y=pl.Series(test_labels * 20))
    assert rulewood.evaluate(test_frame, "y", model=model)["accuracy"] == 1


def test_written_rules_and_policy_fields_match_binary_numbers():
    model = from_rules("IF x = true THEN y = bad\nELSE y = good").model.with_policy(
        "FIELD staff category {true, false}\nIF staff = true THEN review\nCUTOFF probability 0.5"
    )
    answer = model.predict_one({"x": 1, "staff": 1})
    assert (answer.prediction, answer.decision, answer.unseen) == ("bad", "review", ())


def test_feature_without_stored_settings_keeps_its_encoding():
    boolean_feature = replace(train_model([False] * 9 + [True] * 9).schema["x"], is_boolean=False)
    assert boolean_feature.encode(1) == boolean_feature.unseen_code
    assert Feature("x").encode("1.200") == 1.2


def test_true_is_unseen_in_numeric_codes():
    feature = train_model([0, 1, 2] * 9, "bayes", category="x").schema["x"]
    assert feature.encode(True) == feature.unseen_code


@pytest.mark.parametrize("code", [".a", ".Z", "._"])
def test_sas_and_stata_missing_codes_are_missing(encode_value, code):
    model = train_model([code, *map(str, RATES)])
    assert model.schema["x"].had_missing
    assert math.isnan(encode_value(model, code))
