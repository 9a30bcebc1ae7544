import itertools

import polars as pl
import pytest

import rulewood
from rulewood.errors import RulewoodError
from rulewood.exchange.dmn.reader import read_dmn
from tests.support.dmn_documents import create_decision, create_document, create_input

RECORDS = [{"s": s, "t": t} for s, t in itertools.product(["B", "a", "é", None], repeat=2)]


def create_written_flow(expression):
    return rulewood.from_flow(f"FLOW\nFIELD s text\nFIELD t text\nOUTPUT result = {expression}")


def create_dmn_flow(expression):
    inputs = create_input("s", "string"), create_input("t", "string")
    return read_dmn(create_document(*inputs, create_decision("result", expression)))[0]


@pytest.mark.parametrize("create_flow", [create_written_flow, create_dmn_flow])
@pytest.mark.parametrize(
    ("expression", "compute_expected"),
    [
        ('min(s, t, "b")', lambda s, t: min(s, t, "b") if s and t else None),
        ("max([s, t])", lambda s, t: max(s, t) if s and t else None),
        ("{a: s, b: {c: 1}} = {b: {c: 1}, a: t}", lambda s, t: s == t),
        ("{a: s} != {a: t}", lambda s, t: s != t),
        ("(if s = null then null else {a: t}) = {a: t}", lambda s, t: s is not None),
    ],
)
def test_results_match_python(create_flow, expression, compute_expected):
    flow, expected_results = create_flow(expression), [compute_expected(**record) for record in RECORDS]
    assert [flow.predict_one(record).outputs["result"] for record in RECORDS] == expected_results
    assert flow.predict(pl.DataFrame(RECORDS))["result"].to_list() == expected_results


@pytest.mark.parametrize("create_flow", [create_written_flow, create_dmn_flow])
@pytest.mark.parametrize("expression", ["{a: s} = {b: s}", "{a: [1]} = {a: [1]}", "{a: s} < {a: t}"])
def test_unsupported_structure_comparison_is_rejected(create_flow, expression):
    with pytest.raises(RulewoodError, match="structure"):
        create_flow(expression)
