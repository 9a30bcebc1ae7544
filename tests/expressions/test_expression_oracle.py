"""Expressions against an independent interpreter, at exact thresholds too."""

import math
from decimal import ROUND_HALF_EVEN, ROUND_HALF_UP, Decimal
from random import Random

import polars as pl
import pytest

import rulewood
from rulewood.expressions.formatting import format_expression
from rulewood.expressions.parser import parse_expression, parse_unary_tests
from tests.support import expression_oracle as oracle

CENT = Decimal("0.01")
THRESHOLD_EXPRESSIONS = {
    "(a + b) / (c + d) > r": lambda a, b, c, d, r, t: (a + b) / (c + d) > r,
    "(a + b) / (c + d) < r": lambda a, b, c, d, r, t: (a + b) / (c + d) < r,
    "a + b = r * (c + d)": lambda a, b, c, d, r, t: a + b == r * (c + d),
    "a <= r * c + r * d - b": lambda a, b, c, d, r, t: a <= r * c + r * d - b,
    "a - b > t": lambda a, b, c, d, r, t: a - b > t,
    "a - t < b": lambda a, b, c, d, r, t: a - t < b,
    "a - b - t": lambda a, b, c, d, r, t: a - b - t,
    "floor(a + b)": lambda a, b, c, d, r, t: math.floor(a + b),
    "floor(a - b - t)": lambda a, b, c, d, r, t: math.floor(a - b - t),
    "floor(r * (c + d))": lambda a, b, c, d, r, t: math.floor(r * (c + d)),
    "ceiling(r * (c + d))": lambda a, b, c, d, r, t: math.ceil(r * (c + d)),
    "floor((a + b) / r)": lambda a, b, c, d, r, t: math.floor((a + b) / r),
    "floor((a + b) / (c + d) * 10000)": lambda a, b, c, d, r, t: math.floor((a + b) / (c + d) * 10000),
    "round(r * (c + d), 2)": lambda a, b, c, d, r, t: (r * (c + d)).quantize(CENT, ROUND_HALF_UP),
    "round(r * (a - b), 2)": lambda a, b, c, d, r, t: (r * (a - b)).quantize(CENT, ROUND_HALF_UP),
    "round(c * (1 + r), 2)": lambda a, b, c, d, r, t: (c * (1 + r)).quantize(CENT, ROUND_HALF_UP),
    "round(a - b, 1)": lambda a, b, c, d, r, t: (a - b).quantize(Decimal("0.1"), ROUND_HALF_UP),
    "round((a + b) / (c + d), 3)": lambda a, b, c, d, r, t: ((a + b) / (c + d)).quantize(
        CENT / 10, ROUND_HALF_UP
    ),
    "decimal(r * (c + d), 2)": lambda a, b, c, d, r, t: (r * (c + d)).quantize(CENT, ROUND_HALF_EVEN),
}


def create_threshold_case(random):
    """Return amounts for which (a + b) / (c + d) is `r`, and a - b is `t`, exactly or within a cent."""
    rate_step, cent_step = random.choice(
        [(1, 10_000), (1, 5_000), (100, 100), (100, 50), (1_000, 1_000), (1, 1)]
    )
    rate = Decimal(random.randrange(rate_step, 10_000, rate_step)) / 10_000
    denominator = random.randrange(cent_step, 10 ** random.randint(5, 9), cent_step)
    numerator = max(int(denominator * rate) + random.choice([-1, 0, 0, 1]), 0)
    a, c = random.randint(0, numerator), random.randint(0, denominator)
    difference = 2 * a - numerator + random.choice([-1, 0, 0, 1])
    amounts = {"a": a, "b": numerator - a, "c": c, "d": denominator - c, "t": difference}
    return {"r": rate} | {name: cents * CENT for name, cents in amounts.items()}


def list_threshold_mismatches(seed, case_count):
    random = Random(seed)
    cases = [create_threshold_case(random) for _ in range(case_count)]
    fields = "".join(f"FIELD {name} number\n" for name in cases[0])
    outputs = "".join(f"OUTPUT `{text}` = {text}\n" for text in THRESHOLD_EXPRESSIONS)
    answers = rulewood.from_flow(f"FLOW\n{fields}{outputs}").predict_many(
        list(map(oracle.convert_record, cases))
    )
    return [
        (text, case)
        for case, answer in zip(cases, answers, strict=True)
        for text, actual in answer.outputs.items()
        if actual != float(THRESHOLD_EXPRESSIONS[text](**case))
    ]


def test_money_matches_decimal_at_and_beside_thresholds():
    assert list_threshold_mismatches(seed=0, case_count=5_000) == []


def test_threshold_cases_include_errors_of_float64():
    random = Random(0)
    cases = [create_threshold_case(random) for _ in range(1_000)]
    exceeds_rate = THRESHOLD_EXPRESSIONS["(a + b) / (c + d) > r"]
    assert sum(exceeds_rate(**case) != exceeds_rate(**oracle.convert_record(case)) for case in cases) > 20


def test_rules_and_tables_accept_a_ratio_that_is_exactly_on_the_limit():
    flow = rulewood.from_flow(
        "FLOW\nFIELD debt number\nFIELD income number\n"
        "TABLE t\n| debt / income || within |\n| <= 0.43 || true |\n| > 0.43 || false |\n"
        "IF debt / income > 0.43 THEN decline\nELSE approve\nOUTPUT t.within"
    )
    for excess_cents, expected in [(0, ("approve", True)), (1, ("decline", False))]:
        records = [
            {"debt": (43 * income + excess_cents) / 100, "income": income} for income in range(1000, 3000)
        ]
        answers = flow.predict_many(records)
        assert {(answer.decision, answer.outputs["t.within"]) for answer in answers} == {expected}


@pytest.mark.parametrize("seed", range(5))
def test_random_expressions_match_the_oracle_for_records_batches_and_frames(seed):
    random = Random(seed)
    kinds = random.choices(list(oracle.FIELD_NAMES), [4, 4, 1, 1], k=60)
    expressions = [oracle.create_expression(random, kind, 3) for kind in kinds]
    outputs = "".join(f"OUTPUT x{index} = {text}\n" for index, (text, _) in enumerate(expressions))
    flow = rulewood.from_flow(f"FLOW\n{oracle.FIELD_STATEMENTS}{outputs}")
    records = [oracle.create_record(random) for _ in range(60)]
    requests = list(map(oracle.convert_record, records))
    answers = flow.predict_many(requests)
    assert answers == list(map(flow.predict_one, requests))
    for record, answer in zip(records, answers, strict=True):
        for (text, evaluate), actual in zip(expressions, answer.outputs.values(), strict=True):
            expected = oracle.convert_to_answer_value(evaluate(record))
            assert (actual, type(actual)) == (expected, type(expected)), (text, record)
    frame = flow.predict(pl.DataFrame(requests))
    assert list(map(oracle.convert_record, frame.to_dicts())) == [answer.outputs for answer in answers]


def test_formatting_round_trips():
    random = Random(0)
    for kind in list(oracle.FIELD_NAMES) * 100:
        expression = parse_expression(oracle.create_expression(random, kind, 3)[0])
        assert parse_expression(format_expression(expression)) == expression


@pytest.mark.parametrize(
    "text", ["-", "not(1, [2..3))", '"a", null', "]1..2[", "= not(f)", "!= -1", "< a + `b c`"]
)
def test_formatting_round_trips_unary_tests(text):
    tests = parse_unary_tests(text)
    assert parse_unary_tests(format_expression(tests)) == tests


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + 2 * 3 ** 2", 19),
        ("10 - 3 - 2", 5),
        ("-2 ** 2", 4),
        ("2 ** 3 ** 2", 64),
        ("true or true and false", True),
        ("if null then 1 else 2 + 3", 5),
        ("1 / 0", None),
        ("10 ** 400", None),
        ("null + 1", None),
        ("date(2027, 2, 29)", None),
        ("[1, null]", [1, None]),
    ],
)
def test_precedence_and_undefined_results_follow_feel(text, expected):
    assert rulewood.from_flow(f"FLOW\nOUTPUT x = {text}").predict_one({}).outputs == {"x": expected}
