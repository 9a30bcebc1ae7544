"""Declared values, float32 casts and confidences of imported PMML, compared with JPMML."""

import math
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from rulewood.audit.safeguards import find_missing_safeguards
from rulewood.errors import ModelError, RulewoodError
from rulewood.exchange.pmml import from_pmml, to_pmml
from rulewood.exchange.rule_file import from_rules, to_rules
from rulewood.exchange.sql import to_sql
from rulewood_store import Store

INTERVAL = '<Interval closure="openClosed" leftMargin="0" rightMargin="2"/>'
INVALID, MISSING = '<Value value="{}" property="invalid"/>', '<Value value="{}" property="missing"/>'
NUMBERS = [None, -9.0, 0.0, 1.0, 1.5, 2.0, 5.0, 3e9, "1", "-9.0", "?", "null", "NA", "$1", True]
TEXTS = [None, "p", " p", "P", "q", "z", "?", "null", "NA", "na"]
FIELDS = {
    "double": ("continuous", "double", "", "1", NUMBERS),
    "integer": ("continuous", "integer", "", "1", NUMBERS),
    "interval": ("continuous", "double", INTERVAL + INVALID.format(1.5) + MISSING.format(-9), "1", NUMBERS),
    "values": ("continuous", "double", INTERVAL + '<Value value="5"/>' + MISSING.format("NA"), "1", NUMBERS),
    "float": (
        "continuous",
        "float",
        INTERVAL.replace('"2"', '"0.1"'),
        "0.05",
        [0.1, 0.09999999, 1e-60, 0.01],
    ),
    "closed": (
        "categorical",
        "string",
        '<Value value="p"/><Value value="q"/>' + MISSING.format("NA"),
        "p",
        TEXTS,
    ),
    "open": ("categorical", "string", INVALID.format("z"), "p", TEXTS),
    "boolean": ("categorical", "boolean", "", "1", [None, True, False, 1, 0.0, "1", "0", "TRUE", "yes", 2]),
    "codes": ("categorical", "integer", "", "1", [None, 1, 1.0, "01", "1.0", 2, 1.5, "q", "?", True]),
}


def build_document(field, content, treatment="", tag="TreeModel", attributes="", target_type="string"):
    optype, function = (
        ("categorical", "classification") if target_type == "string" else ("continuous", "regression")
    )
    return f"""<PMML xmlns="http://www.dmg.org/PMML-4_4" version="4.4"><Header/><DataDictionary>
        <DataField name="x" optype="{field[0]}" dataType="{field[1]}">{field[2]}</DataField>
        <DataField name="y" optype="{optype}" dataType="{target_type}"/></DataDictionary>
        <{tag} functionName="{function}" {attributes}><MiningSchema><MiningField name="x" {treatment}/>
        <MiningField name="y" usageType="target"/></MiningSchema>{content}</{tag}></PMML>"""


def build_nodes(operator, value, name="x"):
    return f"""<Node><True/><Node score="absent"><SimplePredicate field="x" operator="isMissing"/></Node>
        <Node score="a"><SimplePredicate field="{name}" operator="{operator}" value="{value}"/></Node>
        <Node score="b"><True/></Node></Node>"""


def build_field_document(field_name, treatment):
    field = FIELDS[field_name]
    return build_document(
        field, build_nodes("lessOrEqual" if field[0] == "continuous" else "equal", field[3]), treatment
    )


def evaluate_or_refuse(evaluator, value, output_name="y"):
    from jpmml_evaluator import JavaError

    try:
        return evaluator.evaluate({"x": value})[output_name]
    except JavaError:
        return "refused"


def predict_or_refuse(model, value, as_frame=False):
    try:
        if as_frame:
            return model.predict(pl.DataFrame({"x": [value]}))["prediction"][0]
        return model.predict_one({"x": value}).prediction
    except RulewoodError as error:
        return "refused" if "'x'" in str(error) else str(error)


@pytest.mark.parametrize(
    "treatment",
    [
        "",
        'invalidValueTreatment="asIs"',
        'invalidValueTreatment="asMissing"',
        'missingValueTreatment="returnInvalid"',
    ],
)
@pytest.mark.parametrize("field_name", FIELDS)
def test_value_treatment_matches_jpmml(field_name, treatment, create_evaluator):
    text = build_field_document(field_name, treatment)
    model, evaluator = from_pmml(text.encode()), create_evaluator(text)
    export_evaluator = create_evaluator(to_pmml(model))
    for value in FIELDS[field_name][4]:
        expected = evaluate_or_refuse(evaluator, value)
        assert predict_or_refuse(model, value) == expected, value
        assert predict_or_refuse(model, value, as_frame=True) == expected, value
        assert evaluate_or_refuse(export_evaluator, value, "prediction") == expected, value


@pytest.mark.parametrize("field_name", ["interval", "open", "boolean"])
def test_domain_round_trips(field_name, tmp_path):
    treatment = 'invalidValueTreatment="asMissing" missingValueTreatment="returnInvalid"'
    model = from_pmml(build_field_document(field_name, treatment).encode())
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish("imported", model)
        copies = [store.load("imported"), from_pmml(to_pmml(model).encode())]
    copies.append(from_rules(to_rules(model)).model)
    assert [copy.schema["x"] for copy in copies] == [model.schema["x"]] * 3


def test_check_reports_import_stored_without_domain():
    model = from_pmml(build_field_document("interval", "").encode())
    legacy = replace(model, schema=replace(model.schema, features=(replace(model.schema["x"], domain=None),)))
    native = from_pmml(to_pmml(from_rules("IF x > 1 THEN y = a\nELSE y = b").model).encode())
    current_texts, native_texts, (legacy_text,) = (
        [str(finding) for finding in find_missing_safeguards(candidate) if "value domain" in str(finding)]
        for candidate in (model, native, legacy)
    )
    assert current_texts == native_texts == []
    assert "value domain of 'x'" in legacy_text
    assert "import the PMML file again" in legacy_text


@pytest.mark.parametrize("treatment", ["", 'missingValueTreatment="returnInvalid"'])
@pytest.mark.parametrize("field_name", ["integer", "interval"])
def test_sql_export_refuses_invalid_numbers(field_name, treatment):
    model = from_pmml(build_field_document(field_name, treatment).encode())
    for value in NUMBERS[:-1]:
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.row_factory = sqlite3.Row
            connection.execute("CREATE TABLE inputs AS SELECT ? AS x", (value,))
            try:
                actual = connection.execute(to_sql(model, "sqlite", "inputs")).fetchone()["prediction"]
            except sqlite3.OperationalError:
                actual = "refused"
        assert actual == predict_or_refuse(model, value), value


def test_csv_file_has_only_declared_missing_markers(tmp_path):
    model = from_pmml(build_field_document("open", "").encode())
    (path := tmp_path / "inputs.csv").write_text("id,x\n1,p\n2,?\n3,null\n4,\n")
    assert model.predict(path)["prediction"].to_list() == ["a", "b", "b", "absent"]


def test_number_that_rounds_to_float32_missing_marker_is_not_scored():
    text = build_document(("continuous", "float", MISSING.format(-9.9)), build_nodes("lessThan", 1))
    model, values = from_pmml(text.encode()), (-9.9, float(np.float32(-9.9)), -9.90000001, -9.91)
    assert [predict_or_refuse(model, value) for value in values] == ["absent", "absent", "refused", "a"]


def build_casts(data_types):
    names = ["x", *(f"{data_type}({index})" for index, data_type in enumerate(data_types))]
    fields = "".join(
        f'<DerivedField name="{name}" optype="continuous" dataType="{data_type}">'
        f'<FieldRef field="{source}"/></DerivedField>'
        for source, name, data_type in zip(names, names[1:], data_types, strict=False)
    )
    return f"<LocalTransformations>{fields}</LocalTransformations>", names[-1]


@pytest.mark.parametrize("operator", ["lessThan", "lessOrEqual", "greaterThan", "greaterOrEqual"])
@pytest.mark.parametrize("data_types", ["float", "float double", "double float", "double float double"])
def test_float32_threshold_matches_jpmml(data_types, operator, create_evaluator):
    input_type, *cast_types = data_types.split()
    casts, name = build_casts(cast_types)
    for threshold in (0.1, -2450.5, 0.0):
        text = build_document(("continuous", input_type, ""), casts + build_nodes(operator, threshold, name))
        model, evaluator = from_pmml(text.encode()), create_evaluator(text)
        neighbors = (np.nextafter(np.float32(threshold), np.float32(limit)) for limit in (-np.inf, np.inf))
        midpoints = [(float(np.float32(threshold)) + float(neighbor)) / 2 for neighbor in neighbors]
        for point in (threshold, *midpoints):
            for value in (math.nextafter(point, -math.inf), point, math.nextafter(point, math.inf)):
                assert predict_or_refuse(model, value) == evaluate_or_refuse(evaluator, value), value


def test_integer_classes_and_infinite_threshold_match_jpmml(create_evaluator):
    nodes = """<Node><True/>
        <Node score="0"><SimplePredicate field="x" operator="greaterThan" value="INF"/></Node>
        <Node score="1"><SimplePredicate field="x" operator="lessOrEqual" value="INF"/></Node></Node>"""
    text = build_document(("continuous", "float", ""), nodes).replace('"string"', '"integer"')
    model, evaluator = from_pmml(text.encode()), create_evaluator(text)
    assert [evaluate_or_refuse(evaluator, value) for value in (-1.0, 1e30, None)] == [1, 1, None]
    assert [predict_or_refuse(model, value) for value in (-1.0, 1e30, None)] == ["1", "1", "(no answer)"]


def test_regression_refuses_missing_value_without_prediction(create_evaluator, tmp_path):
    casts, name = build_casts(["double"])
    nodes = f"""<Node score="7.5"><True/><Node score="0.1">
        <SimplePredicate field="{name}" operator="lessOrEqual" value="2.5"/></Node></Node>"""
    attributes = 'missingValueStrategy="nullPrediction" noTrueChildStrategy="returnLastPrediction"'
    text = build_document(
        ("continuous", "float", ""), casts + nodes, attributes=attributes, target_type="double"
    )
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish("imported", from_pmml(text.encode()))
        model = store.load("imported")
    evaluator = create_evaluator(text)
    for value in (2.5, 2.5000001, 2.5000002):
        assert model.predict_one({"x": value}).value == evaluate_or_refuse(evaluator, value)
    assert evaluate_or_refuse(evaluator, None) is None
    assert predict_or_refuse(model, None) == predict_or_refuse(model, None, as_frame=True) == "refused"


RULES = build_document(
    FIELDS["double"],
    """<Output>
    <OutputField name="confidence" feature="confidence" dataType="double" optype="continuous"/></Output>
    <RuleSet defaultScore="b" defaultConfidence="0.7"><RuleSelectionMethod criterion="firstHit"/>
    <SimpleRule score="a" confidence="0.8"><SimplePredicate field="x" operator="lessThan" value="1"/>
    </SimpleRule></RuleSet>""",
    tag="RuleSetModel",
)
TREE = build_document(
    ("continuous", "float", ""),
    build_casts(["double"])[0]
    + """<Node><True/><Node score="a"><SimplePredicate field="double(0)" operator="lessThan" value="1"/>
    <ScoreDistribution value="a" recordCount="3" confidence="0.6"/>
    <ScoreDistribution value="b" recordCount="1"/></Node></Node>""",
)


@pytest.mark.parametrize("value", [0.0, 5.0])
def test_rule_confidence_is_probability_of_prediction(value, create_evaluator):
    answer = from_pmml(RULES.encode()).predict_one({"x": value})
    expected = create_evaluator(RULES).evaluate({"x": value})
    assert (answer.prediction, answer.probabilities[answer.prediction]) == (
        expected["y"],
        expected["confidence"],
    )
    assert sum(answer.probabilities.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (RULES, '"0.8"', '"0.3"', "confidence=0.3"),
        (TREE, 'confidence="0.6"', 'probability="0.6"', "probability on only some"),
        (
            TREE,
            "<Local",
            '<Output><OutputField name="c" feature="confidence"/></Output><Local',
            "confidence=0.6",
        ),
        (TREE, "<FieldRef", '<FieldRef mapMissingTo="0"', "mapMissingTo"),
        (TREE, "<FieldRef", "<NormDiscrete", "not a cast"),
        (TREE, '<FieldRef field="x"', '<FieldRef field="double(0)"', "not a cast"),
        (TREE, '"lessThan"', '"equal"', "equality test on the float field 'x'"),
        (TREE, "<TreeModel", '<TreeModel x-mathContext="float"', "mathContext"),
    ],
    ids=lambda value: value[:20],
)
def test_unsupported_attribute_is_refused_by_name(text, old, new, message):
    with pytest.raises(ModelError, match=message):
        from_pmml(text.replace(old, new).encode())
