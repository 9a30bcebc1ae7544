"""The decisions, reasons and outputs of flows and computed policies, on synthetic loans."""

from functools import cache

import polars as pl
import pytest
from numba.core import event

import rulewood
from rulewood.errors import FieldError, PolicyWarning, RuleTextError
from rulewood.synthetic import loan_applications

LOANS = loan_applications(1_500)
LOW_RISK = {
    "age": 60,
    "income": 60_000,
    "amount": 2_000,
    "years_employed": 13,
    "late_payments": 0,
    "housing": "mortgage",
    "purpose": "home",
}
MEDIUM_RISK = LOW_RISK | {"late_payments": 1, "housing": "rent"}
HIGH_RISK = MEDIUM_RISK | {"late_payments": 4, "income": 20_000, "amount": 25_000, "years_employed": 0}
BANDS = "BAND p_yes < 0.3 THEN approve WITH limit = income / 2\nBAND p_yes >= 0.3 THEN decline"


@cache
def get_models():
    card = rulewood.train(LOANS, "default", "scorecard", positive="yes", holdout=0)
    renamed_loans = LOANS.select(pl.col("late_payments").alias("arrears"), "default")
    models = {
        "card": card,
        "bureau": rulewood.train(renamed_loans, "default", "scorecard", positive="yes", holdout=0),
        "gated": card.with_policy(f'IF age < 21 THEN decline REASON A1 "Too young"\n{BANDS}'),
    }
    inner = "FLOW\nMODEL risk = card\nLET pd = risk.p_yes\nOUTPUT pd, risk.score"
    return models | {"inner": rulewood.from_flow(inner, models)}


def create_flow(text):
    return rulewood.from_flow(f"FLOW\n{text}", get_models())


def decide_record(flow, record):
    answer = flow.predict_one(record)
    assert flow.predict_many([record]) == [answer]
    return answer.decision, [reason.code for reason in answer.reasons]


def list_model_reasons(record, name="card"):
    codes = [reason.code for reason in get_models()[name].predict_one(record, reasons=True).reasons]
    assert codes
    return codes


def test_the_sample_records_span_the_thresholds():
    answers = get_models()["card"].predict_many([LOW_RISK, MEDIUM_RISK, HIGH_RISK])
    low, medium, high = (answer.probabilities["yes"] for answer in answers)
    assert low < 0.05 < medium < 0.3 < 0.5 < high


@pytest.mark.parametrize(
    "rules",
    [
        "IF pd > 0.3 THEN decline\nELSE approve",
        "IF pd * amount > 5000 THEN decline\nELSE approve",
        "IF log(pd / (1 - pd)) < -1 THEN approve\nELSE decline",
        "IF risk.score < 480 THEN decline\nELSE approve",
        "IF risk.prediction = yes THEN decline\nELSE approve",
        "IF pd > 0.3 OR age < 18 THEN decline\nELSE approve",
        "IF age > 100 THEN approve\nIF pd < 0.05 THEN approve\nIF 0.05 <= pd < 0.3 THEN approve\n"
        "ELSE decline",
        'TABLE t first\n| pd || grade |\n| < 0.3 || "A" |\n| - || "D" |\n'
        "IF t.grade = D THEN decline\nELSE approve",
        'TABLE t\n| pd || grade |\n| < 0.3 || "A" |\n| ELSE || "D" |\n'
        "IF t.grade = A THEN approve\nELSE decline",
        "MODEL nested = inner\nIF nested.pd > 0.3 THEN decline\nELSE approve",
        "MODEL nested = inner\nIF nested.risk.score < 480 THEN decline\nELSE approve",
        "MODEL nested = gated\nIF nested.decision = decline THEN decline\nELSE approve",
    ],
)
def test_a_model_that_decides_gives_its_reasons_and_its_doubt(rules):
    flow = create_flow(f"MODEL risk = card\nLET pd = risk.p_yes\n{rules}")
    assert decide_record(flow, HIGH_RISK) == ("decline", list_model_reasons(HIGH_RISK))
    assert decide_record(flow, LOW_RISK) == ("approve", [])
    for record in (LOW_RISK, HIGH_RISK):
        assert decide_record(flow, record | {"purpose": "boat"}) == ("refer", ["purpose"])
        assert decide_record(flow, record | {"age": 99, "income": 1e12}) == ("refer", ["income"])


@pytest.mark.parametrize(
    ("rules", "expected_code"),
    [
        ("LET risky = pd > 0.3 or dti > 0.5\nIF risky THEN decline", "risky"),
        ("LET loss = if dti > 0.5 then 1 else pd\nIF loss > 0.3 THEN decline", "loss"),
        ("LET worst = max(dti, pd)\nIF worst > 0.3 THEN decline", "worst"),
        ("IF pd < 0.3 THEN decline", "pd"),
        (
            'TABLE t\n| pd | dti || grade |\n| < 0.05 | <= 0.5 || "A" |\n| >= 0.05 | <= 0.5 || "B" |\n'
            '| < 0.05 | > 0.5 || "D" |\n| >= 0.05 | > 0.5 || "D" |\nIF t.grade = D THEN decline',
            "t.grade",
        ),
    ],
)
def test_a_model_that_does_not_decide_gives_no_reason(rules, expected_code):
    flow = create_flow(f"FIELD dti number\nMODEL risk = card\nLET pd = risk.p_yes\n{rules}\nELSE approve")
    assert list_model_reasons(MEDIUM_RISK)
    assert decide_record(flow, MEDIUM_RISK | {"dti": 0.6}) == ("decline", [expected_code])


def test_a_matrix_of_two_scores_names_the_models_that_decided():
    flow = create_flow(
        "MODEL a = card\nMODEL b = bureau\nTABLE t first\n| a.p_yes | b.p_yes || ok |\n"
        "| < 0.3 | < 0.4 || true |\n| - | - || false |\nIF t.ok THEN approve\nELSE decline"
    )
    assert decide_record(flow, MEDIUM_RISK | {"arrears": 4}) == ("decline", ["arrears"])
    assert decide_record(flow, HIGH_RISK | {"arrears": 0}) == ("decline", list_model_reasons(HIGH_RISK))
    expected_codes = [*list_model_reasons(HIGH_RISK)[:3], "arrears"]
    assert decide_record(flow, HIGH_RISK | {"arrears": 4}) == ("decline", expected_codes)


def test_model_reasons_do_not_displace_the_reason_of_a_later_rule():
    flow = create_flow(
        "MODEL risk = card\nIF risk.p_yes > 0.3 THEN decline\n"
        'IF age > 50 THEN decline REASON K "Age"\nELSE approve'
    )
    assert decide_record(flow, HIGH_RISK) == ("decline", [*list_model_reasons(HIGH_RISK)[:3], "K"])


def test_a_skipped_model_needs_no_fields_and_gives_no_reason_or_doubt():
    flow = create_flow(
        "FIELD tradelines number\nMODEL thin = bureau WHEN tradelines < 3\n"
        "MODEL thick = card WHEN tradelines >= 3\n"
        "IF tradelines < 3 AND thin.p_yes < 0.3 THEN approve\n"
        "IF tradelines >= 3 AND thick.p_yes < 0.3 THEN approve\nELSE decline"
    )
    assert decide_record(flow, {"tradelines": 1, "arrears": 0, "purpose": "boat"}) == ("approve", [])
    assert decide_record(flow, {"tradelines": 1, "arrears": 4}) == ("decline", ["arrears"])
    assert decide_record(flow, HIGH_RISK | {"tradelines": 5}) == ("decline", list_model_reasons(HIGH_RISK))
    assert decide_record(flow, {"tradelines": None}) == ("refer", ["tradelines"])
    with pytest.raises(FieldError, match="'arrears' is absent"):
        flow.predict_one({"tradelines": 1})


def test_a_knock_out_on_a_field_precedes_the_doubt_of_a_model():
    flow = create_flow("MODEL risk = gated\nIF risk.decision != approve THEN decline\nELSE approve")
    assert decide_record(flow, LOW_RISK | {"age": 19, "purpose": "boat"}) == ("decline", ["A1"])


def test_a_model_step_gives_the_columns_of_predict():
    model = get_models()["gated"]
    records = [
        LOW_RISK,
        HIGH_RISK,
        LOW_RISK | {"housing": "boat", "purpose": "boat"},
        LOW_RISK | {"age": 900},
    ]
    expected = model.predict(pl.DataFrame(records))
    outputs = ", ".join(f"risk.{name}" for name in expected.columns)
    flow = create_flow(f"FIELD runs boolean\nMODEL risk = gated WHEN runs\nOUTPUT {outputs}")
    *answers, skipped = flow.predict_many([*(record | {"runs": True} for record in records), {"runs": False}])
    assert {"reason_1", "unseen", "out_of_range", "limit"} <= {*expected.columns}
    assert [tuple(answer.outputs.values()) for answer in answers] == expected.rows()
    assert set(skipped.outputs.values()) == {None}


def test_a_reason_on_a_computed_input_names_that_input():
    flow = create_flow(
        "FIELD missed number\nLET arrears = missed * 2\nMODEL risk = bureau\n"
        'IF risk.p_yes > 0.3 THEN decline\nELSE approve\nREASON arrears R7 "Arrears"'
    )
    assert [feature.name for feature in flow.inputs] == ["missed"]
    assert decide_record(flow, {"missed": 2}) == ("decline", ["R7"])


def test_a_null_output_refers_only_an_approval():
    flow = create_flow(
        "FIELD a number\nFIELD b number\nIF a > 1 THEN decline WITH limit = 1 / b\n"
        "ELSE approve WITH limit = 1 / b, note = null"
    )
    assert decide_record(flow, {"a": 0, "b": 0}) == ("refer", ["limit"])
    assert decide_record(flow, {"a": 2, "b": 0}) == ("decline", ["a"])
    assert flow.predict_one({"a": 0, "b": 2}).outputs == {"limit": 0.5, "note": None}


@pytest.mark.parametrize(
    ("condition", "matching_value", "other_value", "kind"),
    [
        ("x.year = 2020", "2020-12-31", "2021-01-01", "date"),
        ('x < date("2020-03-01")', "2020-02-29", "2020-03-01", "date"),
        ('x = "NA"', "NA", "na", "text"),
        ('x = ""', "", " ", "text"),
        ('x = "True"', "True", "true", "text"),
        ('x > "b"', "c", "b", "text"),
        ("x = US", " us", "GB", "category"),
        ('upper case(x) in ("US", "GB")', "gb", "fr", "category"),
        ("x >= mid", "high", "low", "ordered {low, mid, high}"),
        ("not(x)", "false", 1, "boolean"),
        ("1 >= x / 2 > 0", 2, 0, "number"),
    ],
)
def test_rules_test_every_type_of_field(condition, matching_value, other_value, kind):
    flow = create_flow(f"FIELD x {kind}\nIF {condition} THEN decline\nELSE approve")
    answers = flow.predict_many([{"x": value} for value in (matching_value, other_value, None)])
    assert [answer.decision for answer in answers] == ["decline", "approve", "refer"]


def test_a_negated_test_of_text_is_described_as_written():
    flow = create_flow("FIELD x text\nIF x != US THEN decline\nELSE approve")
    assert flow.predict_one({"x": "GB"}).decided_by == "policy rule 1: x != US"


def test_line_endings_case_comments_and_non_ascii_names_are_accepted():
    text = (
        "\ufeff# 策略\r\nflow\r\n\tfield 收入 number # monthly\r\nfield `dette €` number\r\n"
        "let\t比率 = `dette €` / 收入\r\ntable t FIRST\r\n"
        '| 比率 || 等级 | # header\r\n| < 0.5 || "好 # |" |\r\n| - || "差" |\r\n'
        'if(t.等级 = 差)then decline reason K1 "“太高”"\r\nelse approve with 等级 = t.等级\r\n'
    )
    low, high = rulewood.from_flow(text).predict_many([{"收入": 10, "dette €": debt} for debt in (1, 9)])
    assert (low.outputs, high.reasons[0].text) == ({"等级": "好 # |"}, "“太高”")


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("income", 60_000),
        ("income-amount", 58_000),
        ("gold", "gold"),
        ("A+", "A+"),
        ("low-income", "low-income"),
        ("true", "true"),
        ('"income"', "income"),
        ("5.", 5),
    ],
)
def test_a_bare_word_in_a_policy_is_a_value_or_else_text(word, expected):
    model = get_models()["card"].with_policy(f"IF age > 30 THEN approve WITH x = {word}")
    assert model.predict_one(LOW_RISK).outputs == {"x": expected}


@pytest.mark.parametrize("word", ["incme", "Income", "aeg", "income-amont", "2027-01-31"])
def test_a_bare_word_that_is_probably_a_mistake_is_refused(word):
    with pytest.raises(RuleTextError, match="double quotes"):
        get_models()["card"].with_policy(f"IF age > 30 THEN approve WITH x = {word}")


@pytest.mark.parametrize(
    ("policy", "matching_fields", "other_fields"),
    [
        ("FIELD state category\nIF state = OR AND age > 30 THEN decline", {"state": "or"}, {"state": "IN"}),
        ("FIELD between number\nIF between > 1 AND age > 30 THEN decline", {"between": 2}, {"between": 1}),
        ('IF(housing = "own")THEN decline WITH with = 1', {"housing": "own"}, {}),
        ("IF (age < 25 OR missing) THEN decision = decline", {"age": None}, {}),
        ("IF 25 <= age < 40 except {30} THEN decline", {"age": 31}, {"age": 30}),
    ],
)
def test_rule_syntax_in_a_policy_is_not_read_as_an_expression(policy, matching_fields, other_fields):
    model = get_models()["card"].with_policy(policy)
    answers = model.predict_many([LOW_RISK | matching_fields, LOW_RISK | other_fields])
    assert [answer.decision for answer in answers] == ["decline", "approve"]
    assert not model.policy.is_computed


def test_a_category_that_spells_a_field_is_text_in_a_policy_and_the_field_in_a_flow():
    text = "FIELD goal category\nFIELD housing category\nIF goal = housing THEN decline"
    with pytest.warns(PolicyWarning, match="backticks"):
        policy = get_models()["card"].with_policy(text)
    quoted_policy = get_models()["card"].with_policy(text.replace("= housing", "= `housing`"))
    records = [LOW_RISK | {"goal": goal} for goal in ("housing", "mortgage")]
    assert [answer.decision for answer in policy.predict_many(records)] == ["decline", "approve"]
    for model in (quoted_policy, create_flow(f"{text}\nELSE approve")):
        assert [answer.decision for answer in model.predict_many(records)] == ["approve", "decline"]


def test_a_category_that_no_model_of_a_flow_has_seen_gives_a_warning():
    with pytest.warns(PolicyWarning, match="Did you mean 'rent'"):
        create_flow("MODEL risk = card\nIF housing = rnet THEN decline\nELSE approve")


def test_a_new_flow_compiles_no_kernel():
    create_flow("MODEL risk = card\nIF risk.p_yes > 0.3 THEN decline\nELSE approve").warm_up()
    with event.install_recorder("numba:compiler_lock") as recorder:
        flow = create_flow(
            "FIELD day date\nFIELD name text\nMODEL risk = gated WHEN day.year > 2000\n"
            "TABLE t collect sum\n| sqrt(age) | upper case(name) || points |\n"
            '| > 5 | "A" || 1 |\n| - | - || 2 |\n'
            "IF risk.decision = decline THEN decline\nELSE approve WITH points = round(t.points / 7, 2)"
        )
        records = [record | {"day": "2020-01-01", "name": "a"} for record in (LOW_RISK, HIGH_RISK)]
        answers = [*flow.predict_many(records), *map(flow.predict_one, records)]
        flow.trace_record(records[0])
    assert [answer.outputs for answer in answers] == [{"points": 0.43}, {}] * 2
    assert not recorder.buffer
