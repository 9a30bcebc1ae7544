import csv

import pytest

from rulewood.errors import ModelError
from rulewood.exchange.pmml import elements, from_pmml
from rulewood_store import Store
from tests.support.public_data import require_public_data

THIRD_PARTY_MODELS = [
    *(("knime", kind, data) for kind in ("DecisionTree", "RuleSet") for data in ("Audit", "Iris")),
    *(("rattle", kind, data) for kind in ("DecisionTree", "NaiveBayes") for data in ("Audit", "Iris")),
    ("rattle", "DecisionTree", "Auto"),
]

TREE = """<PMML xmlns="http://www.dmg.org/PMML-4_4" version="4.4"><DataDictionary>
<DataField name="x" optype="continuous" dataType="double"/>
<DataField name="y" optype="categorical" dataType="string"/></DataDictionary>
<TreeModel functionName="classification">
<MiningSchema><MiningField name="x"/><MiningField name="y" usageType="target"/></MiningSchema>
<Node><True/>
<Node score="b"><SimplePredicate field="x" operator="lessThan" value="1"/>
<ScoreDistribution value="a" recordCount="2"/><ScoreDistribution value="b" recordCount="2"/></Node>
</Node></TreeModel></PMML>"""


def read_csv_rows(name):
    return list(csv.DictReader(require_public_data(f"pmml/{name}").read_text().splitlines()))


@pytest.mark.parametrize(("tool", "kind", "dataset_name"), THIRD_PARTY_MODELS)
def test_imported_model_matches_exporting_tool(tool, kind, dataset_name, tmp_path):
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish(
            "imported", from_pmml(require_public_data(f"pmml/{tool}/{kind}{dataset_name}.pmml").read_bytes())
        )
        model = store.load("imported")
    target = model.schema.target.name
    answers = model.predict_many(read_csv_rows(f"{tool}/{dataset_name}.csv"))
    for answer, expected in zip(
        answers, read_csv_rows(f"{tool}/{kind}{dataset_name}.expected.csv"), strict=True
    ):
        if not model.schema.labels:
            assert answer.value == float(expected[target])
            continue
        assert answer.prediction == expected[target]
        for column in expected.keys() - {target, f"Predicted_{target}"}:
            label = column.removeprefix("Probability_").removeprefix(f"P ({target}=").rstrip(")")
            assert answer.probabilities[label] == pytest.approx(float(expected[column]), abs=1e-11)


def test_import_preserves_tie_break_and_null_prediction():
    model = from_pmml(TREE.encode())
    assert [model.predict_one({"x": x}).prediction for x in (0, 1, None)] == ["b", *["(no answer)"] * 2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</Node></Tree", "</Tree", r"Line 9, column \d+: the XML cannot be read"),
        (TREE, "", "Line 1, .*cannot be read"),
        ("<True/>", "<Node>" * 300, "Line 6, .*cannot be read"),
        ("<PMML", '<!DOCTYPE PMML [<!ENTITY a "b">]><PMML', "entities are never expanded"),
        ("TreeModel", "MiningModel", "Line 4, .*a MiningModel"),
        ("<TreeModel", '<TreeModel missingValueStrategy="aggregateNodes"', "aggregateNodes"),
        ('"double"', '"date"', "Line 2, .*dataType='date'"),
        ('field="x"', 'field="z"', "Line 7, .*'z', a derived or undeclared field"),
        ('value="1"', 'value="NaN"', "Line 7, .*not a finite number"),
        ('"a" recordCount="2"', '"a" recordCount="3"', "not the likeliest class"),
        ('<MiningField name="x"', '<MiningField outliers="asExtremeValues" name="x"', "outliers"),
        ("<True/>", "", "Line 6, .*needs a predicate"),
        ("</PMML>", '<Extension name="rulewood-model">{}</Extension></PMML>', "Line 9, .*damaged"),
    ],
)
def test_invalid_document_error_names_location(old, new, message):
    with pytest.raises(ModelError, match=message):
        from_pmml(TREE.replace(old, new).encode())


def test_oversized_document_is_rejected():
    with pytest.raises(ModelError, match="the limit is 64 MiB"):
        from_pmml(bytes(elements.MAX_DOCUMENT_BYTES + 1))
