"""Invalid flows: the location and text of errors, the limits, and fuzzing of both parsers."""

import copy
import pickle
import re
import time
from contextlib import suppress
from random import Random

import pytest

import rulewood
from rulewood.errors import RuleTextError
from rulewood.expressions.formatting import format_expression
from rulewood.expressions.parser import parse_expression, parse_unary_tests
from tests.support import expression_oracle as oracle

HEADER = "FLOW\nFIELD income number\nFIELD name text\n"
VALID_FLOW = f"""FLOW
{oracle.FIELD_STATEMENTS}FIELD p.q number WITH min = 0
FIELD k ordered {{low, high}}
FIELD m category
LET r = a / b
LET z = {{x: years_between(d, e), y: [s, "x"]}}
MODEL inner = inner WHEN m = US
TABLE u priority
| r | m | k || grade {{"A", "B"}} | rate |
| < 0.05 | "x", "y" | > "low" || "A" | inner.v |
| [0.05..c) | not("x") | - || "B" | null |
| ELSE || "B" | 1 |
IF 1 < a <= 2 AND (m = x OR missing) THEN decline REASON K1 "Text"
IF u.grade = B OR d.year > p.q THEN refer WITH note = gold
IF s in {{x, y}} AND a / c is missing AND inner.v > 1 THEN approve
ELSE approve WITH limit = min(5, floor(0.3 * a)), note = if f then t else "x"
REASON a > 1 R1 "Text"
OUTPUT z, w = u.rate
"""
TOKEN = re.compile(r'"[^"\n]*"|\w+|\.\.|[<>!|]=?|\s|.')
EXTRA_TOKENS = [
    *"\"`\\#'“\r\t\0\ud800٣²İ_@",
    *["1e999", "1e308", "-0", '""', '"\\ud800"', "null", "true", "[]", "{}", "always", "unseen", "anything"],
    *[
        "DOUBT",
        "APPROVAL",
        "CHANGEABLE",
        "BAND",
        "CUTOFF",
        "collect",
        "unique",
        "any",
        "reason_1",
        "between",
        "**",
    ],
]


@pytest.mark.parametrize(
    ("statements", "line", "column", "message"),
    [
        ("LET x = income +", 4, 17, "the expression is incomplete"),
        ("LET x = (income 2)", 4, 17, "'2' is not allowed"),
        ("LET x = “a”", 4, 9, "straight double quotes"),
        ("LET x = 2 * incme", 4, 13, "Did you mean 'income'?"),
        ("LET x = flor(income)", 4, 9, "Did you mean 'floor'?"),
        ("LET x = income + name", 4, 18, "expected a number, but this is text"),
        ("LET x = if income > 1 then 1 else name", 4, 35, "its alternative is a number"),
        ("LET x = y\nLET y = x", 4, 1, "cycle: x → y → x"),
        ("LET income = 1", 4, 1, "already the name"),
        ("MODEL m = credit@3", 4, 11, "There is no model 'credit@3'"),
        ("TABLE t frist\n| income || x |\n| - || 1 |", 4, 9, "Did you mean 'first'?"),
        (
            "TABLE t\n| income || x |\n| <= 1 || 1 |\n| >= 1 || 2 |",
            7,
            1,
            "on line 6, for example where income = 1",
        ),
        ("LET cap = 1\nTABLE t\n| income || x |\n| <= cap || 1 |\n| >= 1 || 2 |", 8, 1, "overlaps row 1"),
        ('TABLE t\n| income || x |\n| "a" || 1 |', 6, 3, "cannot compare a number with text"),
        ("TABLE t\n| income || x |\n| - || Gold |", 6, 8, "put it in double quotes"),
        ("TABLE t\n| income || x |\n| - || - |", 6, 8, "write null"),
        ("IF  incme > 1 THEN decline\nELSE approve", 4, 5, "Did you mean 'income'?"),
        ("IF income THEN decline\nELSE approve", 4, 4, "this is a number"),
        ("IF income > 1 THEN decline REASON K1 “Text”\nELSE approve", 4, 38, "straight double quotes"),
        ("IF income > 1 THEN decline", 4, 20, "such as ELSE approve"),
        ("ELSE approve WITH limit = incone", 4, 27, "Did you mean 'income'?"),
        (
            "IF income > 1 THEN approve WITH x = 1\nELSE approve WITH x = none",
            5,
            23,
            "is a number in one place",
        ),
        ("  OUPUT income", 4, 3, "not 'OUPUT'"),
    ],
)
def test_an_error_gives_its_line_and_column(statements, line, column, message):
    with pytest.raises(RuleTextError, match=re.escape(message)) as raised:
        rulewood.from_flow(f"{HEADER}{statements}\nOUTPUT name")
    assert (raised.value.line, raised.value.column) == (line, column)


OVERSIZED_STATEMENTS = {
    "expression length": (lambda: "LET x = " + "1 + " * 30_000 + "1", "100,000 characters"),
    "expression depth": (
        lambda: "LET x = " + "abs(" * 10_000 + "1" + ")" * 10_000,
        "more than 150 operations",
    ),
    "condition depth": (
        lambda: "IF " + "not(" * 1_000 + "true" + ")" * 1_000 + " THEN a\nELSE approve",
        "150",
    ),
    "structure depth": (lambda: "LET x = " + "[" * 40 + "]" * 40, "more than 32 deep"),
    "structure size": (
        lambda: "LET x0 = 1\n" + "".join(f"LET x{index + 1} = [x{index}, x{index}]\n" for index in range(30)),
        "500,000 operations",
    ),
    "steps": (lambda: "LET x = 1\n" * 5_001, "5,000 steps"),
    "rules": (lambda: "IF income > 1 THEN decline\n" * 10_001, "10,000 rules"),
    "cells": (lambda: "TABLE t\n" + ("| - " * 99 + "|| 1 |\n") * 3_001, "300,000 table cells"),
    "lines": (lambda: "LET x = 1\n" * 1_000_000, "100,000 lines"),
    "line length": (lambda: "IF " + "income > 1 AND " * 100_000, "1,000,000 characters"),
    "text length": (lambda: " " * 20_000_000, "20,000,000 characters"),
    "digits": (lambda: "IF income > " + "1" * 200_000 + "x THEN decline\nELSE approve", "is not a number"),
    "dots": (lambda: "IF " + "a." * 200_000 + "a > 1 THEN decline\nELSE approve", "there is no field"),
}


@pytest.mark.parametrize("name", OVERSIZED_STATEMENTS)
def test_input_past_a_limit_is_refused_quickly(name):
    create_statements, message = OVERSIZED_STATEMENTS[name]
    text, start_time = f"{HEADER}{create_statements()}\nOUTPUT name", time.thread_time()
    with pytest.raises(RuleTextError, match=message):
        rulewood.from_flow(text)
    assert time.thread_time() - start_time < 5


def test_the_deepest_expression_can_be_scored_and_copied():
    flow = rulewood.from_flow(f"{HEADER}OUTPUT x = {' + '.join(['income'] * 150)}")
    for model in (flow, copy.deepcopy(flow), pickle.loads(pickle.dumps(flow))):
        assert model.predict_one({"income": 2, "name": ""}).outputs == {"x": 300}


def test_models_nest_at_most_eight_deep():
    flow = rulewood.from_flow("FLOW\nOUTPUT x = 1")
    text = "FLOW\nMODEL m = inner\nOUTPUT x = m.x + 1"
    for _ in range(8):
        flow = rulewood.from_flow(text, {"inner": flow})
    assert flow.predict_one({}).outputs == {"x": 9}
    with pytest.raises(RuleTextError, match="nested at most 8 deep"):
        rulewood.from_flow(text, {"inner": flow})


def mutate_text(random, text):
    """Delete, replace or insert up to three tokens."""
    tokens, vocabulary = TOKEN.findall(text), [*TOKEN.findall(VALID_FLOW), *EXTRA_TOKENS * 3]
    for _ in range(random.choice([1, 1, 2, 3])):
        index = random.randrange(len(tokens) + 1)
        tokens[index : index + random.randint(0, 2)] = random.choices(vocabulary, k=random.randint(0, 2))
    return "".join(tokens)


def fuzz_flows(seed, case_count):
    """Score each mutated flow that is accepted, and return their number. Only RuleTextError is tolerated."""
    random, accepted_count = Random(seed), 0
    models = {
        "inner": rulewood.from_flow("FLOW\nFIELD a number\nIF a > 1 THEN decline\nELSE approve WITH v = a")
    }
    for _ in range(case_count):
        with suppress(RuleTextError):
            flow = rulewood.from_flow(mutate_text(random, VALID_FLOW), models)
            record = oracle.convert_record(oracle.create_record(random)) | {"p.q": 1, "k": "high", "m": "us"}
            (answer,) = flow.predict_many([record])
            if not isinstance(answer, Exception):
                assert answer == flow.predict_one(record)
                accepted_count += bool(flow.trace_record(record))
    return accepted_count


def fuzz_expressions(seed, case_count):
    """Round-trip and score each mutated expression that is accepted, and return their number."""
    random, accepted_count = Random(seed), 0
    for _ in range(case_count):
        text = mutate_text(
            random, oracle.create_expression(random, random.choice([*oracle.FIELD_NAMES]), 2)[0]
        )
        for parse in (parse_unary_tests, parse_expression):
            try:
                node = parse(text)
            except RuleTextError:
                node = None
            assert node is None or parse(format_expression(node)) == node, text
        with suppress(RuleTextError):
            if node:
                flow = rulewood.from_flow(
                    f"FLOW\n{oracle.FIELD_STATEMENTS}OUTPUT x = {format_expression(node)}"
                )
                accepted_count += bool(flow.predict_one(oracle.convert_record(oracle.create_record(random))))
    return accepted_count


def test_mutated_flows_are_scored_or_refused():
    assert 5 < fuzz_flows(seed=0, case_count=250) < 250


def test_mutated_expressions_are_scored_or_refused():
    assert 50 < fuzz_expressions(seed=0, case_count=1_500) < 1_500
