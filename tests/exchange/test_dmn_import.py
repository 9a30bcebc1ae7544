import re

import polars as pl
import pytest

from rulewood.errors import FieldError, ModelError, PolicyWarning
from rulewood.exchange.dmn import from_dmn
from rulewood.exchange.dmn.reader import read_dmn
from rulewood_store import Store
from rulewood_store.operations import import_version
from tests.support.dmn_documents import (
    create_decision,
    create_document,
    create_input,
    create_knowledge,
    create_table,
)


def evaluate_elements(record, *elements):
    return dict(read_dmn(create_document(*elements))[0].predict_one(record).outputs)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + /* two */ 2 // the sum\n * 3", 7),
        (r'"a\"b\n\u00e9\U01F40E\d // c"', 'a"b\né\U0001f40e\\d // c'),
        ('{foo bar: 1, "a+b": foo bar + 1, c: {d: a+b}}', {"foo bar": 1, "a+b": 2, "c": {"d": 2}}),
        ('{"": 1}', {"": 1}),
        ("{a b: 1}.a b", 1),
        ("{a: 1}.b", None),
        ("[]", []),
        ("{codes: [1, 1 + 1], found: [2 in codes, 3 in codes]}.found", [True, False]),
        ("[1 in ]1..2], 2 in [1..2[, 2 in (1, >= 2), 1 between 1 and 2]", [False, False, True, True]),
        ("[false and 123, true and 123, true or 0, not(1)]", [False, None, True, None]),
        ('[1 = "1", true < false, "a" ** 2, null = null, 1 / 0]', [None, None, None, True, None]),
        ('[modulo(dividend: -10, divisor: 4), modulo(4), modulo("1", 4), abs(x: 1)]', [2, None, None, None]),
        ("[-3 ** 2, 2 ** 3 ** 2]", [9, 64]),
        ("[round up(-5.51, 1), round down(-5.59, 1), round half up(2.5, 0)]", [-5.6, -5.5, 3]),
        ("[round half down(1.125, 2), round half down(-1.126, 2), decimal(2.5, 0)]", [1.12, -1.13, 2]),
        ("[round up(5.5, 6176), round up(5.5, 6177), round up(n: 5.5)]", [5.5, None, None]),
        ("[even(2), odd(-3), odd(2), even(null)]", [True, True, False, None]),
        ('[substring before("a b", " "), substring after("ab", "c"), string(1.50)]', ["a", "", "1.5"]),
        ('substring(string: "foobar", start position: -2, length: 1)', "a"),
        ('[date("2027/01/31"), date("2027-02-30"), @"2027-01-31"]', [None, None, "2027-01-31"]),
        ('(date("2027-03-01") - date("2027-02-01")).days', 28),
        ('years and months duration(date("2020-03-31"), date("2027-02-28")).months', 10),
        ('if "text" then 1 else 2', 2),
    ],
)
def test_constant_expression(text, expected):
    assert evaluate_elements({}, create_decision("result", text)) == {"result": expected}


def test_names_resolve_to_the_longest_match_and_keep_their_case():
    inputs = {"a": 1, "b": 2, "a-b": 10, "A": 100, "Years in  job": 1000, "Person's age": 5}
    decisions = (
        create_decision("score", "a-b + (a - b) + A + Years in\n job"),
        create_decision("decision", "score+Person's age"),
    )
    assert evaluate_elements(inputs, *map(create_input, inputs), *decisions) == {
        "score": 1109,
        "decision": 1114,
    }


def test_decision_can_have_the_name_of_any_result_column():
    names = ["prediction", "decided_by", "reason_1", "unseen", "out_of_range"]
    model = from_dmn(create_document(create_input("x"), *(create_decision(name, "x + 1") for name in names)))
    assert model.predict_one({"x": 1}).outputs == dict.fromkeys(names, 2)
    assert model.predict(pl.DataFrame({"x": [1]})).select(names).row(0) == (2,) * len(names)


def test_knowledge_models_are_inlined_without_capturing_names():
    outputs = evaluate_elements(
        {"a": 7, "b": 2},
        create_input("a"),
        create_input("b"),
        create_knowledge("make pair", {"a": "number", "b": "number"}, "{a: a - b, c: b}"),
        create_knowledge("grade", {"b": None}, create_table(["b"], [["< 5", '"low"'], [">= 5", '"high"']])),
        create_decision("positional", "make pair(b, a)"),
        create_decision("named", "make pair(b: 1, a: a * 2).a"),
        create_decision("grades", "grade(a) + grade(b)"),
    )
    assert outputs == {"positional": {"a": -5, "c": 7}, "named": 13, "grades": "highlow"}


def test_types_of_untyped_inputs_are_inferred_from_their_uses():
    outputs = evaluate_elements(
        {"x": 1, "y": 2, "tier": "gold", "loan": {"amount": 5}},
        *(create_input(name, None) for name in ("x", "y", "tier", "loan", "unused")),
        create_decision("total", "x + y", "number"),
        create_decision("limit", create_table(["tier"], [['"gold"', "loan.amount * 2"]])),
    )
    assert outputs == {"total": 3, "limit": 10}


def test_decisions_that_read_a_disallowed_input_are_null():
    elements = (
        '<itemDefinition name="tTier"><typeRef>feel:string</typeRef>',
        '<allowedValues><text>"gold"</text></allowedValues></itemDefinition>',
        create_input("tier", "tTier"),
        create_decision("result", create_table(["tier"], [["-", '"approve"']])),
    )
    results = [evaluate_elements({"tier": tier}, *elements)["result"] for tier in ("gold", "GOLD", None)]
    assert results == ["approve", None, "approve"]
    with pytest.raises(FieldError, match="tier"):
        evaluate_elements({}, *elements)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ("", [None, 5, None]),
        ('hitPolicy="ANY"', [None, 5, 5]),
        ('hitPolicy="COLLECT"', [None, [5], [5, 5]]),
        ('hitPolicy="COLLECT" aggregation="SUM"', [None, 5, 10]),
        ('hitPolicy="COLLECT" aggregation="COUNT"', [0, 1, 2]),
    ],
)
def test_table_with_no_hit_one_hit_and_two_hits(attributes, expected):
    table = create_table(["x"], [["> 0", "5"], ["? * ? > 3", "5"]], attributes)
    model = from_dmn(create_document(create_input("x"), create_decision("result", table)))
    assert [model.predict_one({"x": x}).outputs["result"] for x in (0, 1, 2)] == expected


def test_ill_typed_constant_gives_a_warning():
    with pytest.warns(PolicyWarning, match="Line 2, <decision> 'result': this is always null"):
        from_dmn(create_document(create_decision("result", '1 + "a"')))


@pytest.mark.parametrize(
    ("logic", "message"),
    [
        ("for i in [1] return i", "iteration with 'for' is outside"),
        ("some i in [1] satisfies i > x", "iteration with 'some' is outside"),
        ("[1, 2][item > x]", "a filter"),
        ("x instance of number", "'instance of' is outside"),
        ('duration("P1D")', "the function 'duration' is outside"),
        ('date and time("2027-01-01T00:00:00")', "the function 'date and time'"),
        ('date("2027-01-02") - date("2027-01-01")', "the duration between two dates"),
        ("coalesce(x, 0)", "the function 'coalesce'"),
        ("Abs(x)", "the function 'Abs'"),
        ("TRUE", "there is no name 'TRUE'"),
        ("X + 1", "there is no name 'X' in scope. Did you mean 'x'?"),
        ("x == 1", "'==' is not valid FEEL"),
        ('x + "a"', "expected a number, but this is text"),
        ("x +", "the expression is incomplete"),
        ("items", "the input 'items', which has a collection type,"),
        ("untyped", "the input 'untyped' has no typeRef"),
        ("result + 1", "recursion (result → result)"),
        ("(" * 200 + "-x" + " + 1)" * 200, "nests more than"),
        ("<filter/>", "a boxed filter"),
        (create_table(["x"], [["1", "2"]], 'hitPolicy="PRIORITY"'), "priority needs an output that lists"),
        (create_table(["x"], [["1", "x"], ["-", "1"]], 'hitPolicy="ANY"'), "different computed outputs"),
    ],
    ids=lambda value: value[:20],
)
def test_refusal_names_the_construct_the_line_and_the_element(logic, message):
    inputs = create_input("x"), create_input("items", "list"), create_input("untyped", None)
    with pytest.raises(ModelError, match=f"^Line 5, <decision> 'result': .*{re.escape(message)}"):
        from_dmn(create_document(*inputs, create_decision("result", logic)))


def test_error_gives_the_line_inside_a_multi_line_text():
    with pytest.raises(ModelError, match=r"^Line 4, .*no name 'missing value'"):
        from_dmn(create_document(create_decision("result", "1 +\n2 +\nmissing value")))


def test_flow_parser_error_is_mapped_to_the_dmn_line():
    with pytest.raises(ModelError, match=r"^Line 3, <decision> 'result': .*longer than"):
        from_dmn(create_document(create_input("x"), create_decision("result", '"' + "\\t\t" * 30_000 + '"')))


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        ([create_knowledge("f", {"n": None}, "if n < 1 then 1 else f(n - 1)")], r"recursion \(f → f\)"),
        (['<import name="other" namespace="other"/>'], "Line 2, <import> 'other': an import is outside"),
        (
            ['<decision name="f"><literalExpression expressionLanguage="juel"/></decision>'],
            "Line 2, <literalExpression>: the expression language 'juel'",
        ),
        (
            [
                create_knowledge(
                    "f" + "x" * index, {"n": None}, "{0}(n + 1) + {0}(n * 2)".format("f" + "x" * (index + 1))
                )
                for index in range(25)
            ]
            + [create_knowledge("f" + "x" * 25, {"n": None}, "n")],
            "expands to more than",
        ),
    ],
)
def test_document_is_refused(elements, message):
    with pytest.raises(ModelError, match=message):
        from_dmn(create_document(*elements, create_decision("result", "f(1)")))


def test_entities_are_not_expanded():
    content = create_document(create_decision("result", '"ENTITY"')).replace(b"ENTITY", b"&text;")
    with pytest.raises(ModelError, match="entities are never expanded"):
        from_dmn(b'<!DOCTYPE definitions [<!ENTITY text "expanded">]>' + content)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_import_detects_dmn_by_its_content(tmp_path, encoding):
    text = create_document(create_decision("résultat", "1 + 1")).decode()
    (path := tmp_path / "model.xml").write_text(f"<!-- <PMML> -->\n{text}", encoding)
    with Store(f"sqlite:///{tmp_path / 'store.db'}") as store:
        assert import_version(store, path, name="model").model.predict_one({}).outputs == {"résultat": 2}
