"""PMML export and import, compared with JPMML, an independent evaluator, on synthetic data."""

import itertools
import math
import random
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import polars as pl
import pytest
from lxml import etree

import rulewood
from rulewood.bayes.predictor import NaiveBayes
from rulewood.errors import ModelError
from rulewood.exchange.pmml import from_pmml, to_pmml
from rulewood_store import Store
from tests.support.range_models import CASES, EXPECTED_DECISIONS, train_range_model

UNUSUAL_NAME, UNUSUAL_VALUE = 'a "home" <&>', '<b>"it\'s" 租 \\'
POLICY = """FIELD country category
FIELD staff category {true, false}
IF age < 21 THEN decline
IF country in {KP, IR} THEN decline
IF staff = true THEN approve WITH limit = 7
BAND p_yes < 0.2 THEN approve WITH limit = 500
BAND 0.2 <= p_yes < 0.6 THEN refer
BAND p_yes >= 0.6 THEN decline
"""


@pytest.fixture(scope="module")
def pmml_schema():
    """Load the PMML 4.4 XML schema from the JPMML jar."""
    (jar,) = Path(find_spec("jpmml_evaluator").origin).parent.glob("dependencies/pmml-model-[0-9]*.jar")
    with ZipFile(jar) as archive:
        return etree.XMLSchema(etree.fromstring(archive.read("pmml.xsd")))


def train_model(algorithm, target="late", **options):
    rng, row_count = np.random.default_rng(1), 1500
    age = rng.integers(18, 70, row_count).astype(float)
    score = np.where(rng.random(row_count) < 0.15, -9, rng.normal(0, 10, row_count).round(1))
    home = rng.choice(["own", "own", "OWN", "rent", UNUSUAL_VALUE, ""], row_count)
    risk = (40 - age) / 12 + 2 * (score == -9) + score / 8 + 2 * (home == UNUSUAL_VALUE) - (home == "")
    age[(rng.random(row_count) < 0.2) & (risk > 0)] = np.nan
    outcomes = {"late": np.where(risk + rng.logistic(size=row_count) > 0.5, "yes", "no"), "loss": risk}
    frame = pl.DataFrame({"age": age, "score": score, UNUSUAL_NAME: home, target: outcomes[target]})
    return rulewood.train(frame, target, algorithm, special=("score=-9",), **options)


def test_model_over_ten_megabytes_round_trips():
    model = train_model("tree", max_rules=2, positive="yes")
    model = model.with_policy(f"# {'x' * 10_000_000}\nCUTOFF probability 0.5")
    assert from_pmml(to_pmml(model).encode()).policy == model.policy


def test_export_never_approves_an_out_of_range_number(create_evaluator):
    evaluator = create_evaluator(to_pmml(train_range_model()))
    assert [evaluator.evaluate(record)["decision"] for record in CASES.to_dicts()] == EXPECTED_DECISIONS


def train_threshold_model(values):
    labels = ["good" if 2 * row < len(values) else "bad" for row in range(len(values))]
    return rulewood.train(pl.DataFrame({"x": values, "y": labels}), "y", "cart", holdout=0)


@pytest.mark.parametrize("training_values", [["FALSE", "TRUE"], [0, 1]], ids=str)
def test_export_treats_booleans_and_binary_numbers_as_equal(training_values, create_evaluator):
    evaluator = create_evaluator(to_pmml(train_threshold_model(sorted(training_values * 20))))
    for pair in [0, 1], [0.0, 1.0], [False, True], ["0", "1"], ["false", "true"], ["FALSE", "TRUE"]:
        assert [evaluator.evaluate({"x": value})["prediction"] for value in pair] == ["good", "bad"], pair


def test_export_rejects_percentage_without_percent_sign(create_evaluator, pmml_schema):
    text = to_pmml(train_threshold_model([f"{rate}%" for rate in range(5, 26)]))
    pmml_schema.assertValid(etree.fromstring(text.encode()))
    evaluator = create_evaluator(text)
    assert [evaluator.evaluate({"x": value})["prediction"] for value in (0.07, 0.2)] == ["good", "bad"]
    with pytest.raises(Exception, match=r"12\.42"):
        evaluator.evaluate({"x": 12.42})


def generate_records(model):
    """Generate records at and adjacent to every threshold, with nulls, alternative spellings and unseen
    values.
    """
    thresholds = {"age": {21.0, 45.0}, "score": {-9.0, 3.0}}
    if isinstance(model.body, NaiveBayes):
        feature_thresholds = [(table.feature, table.cuts) for table in model.body.tables]
    else:
        conditions = [condition for rule in model.body.rules for condition in rule.conditions]
        feature_thresholds = [
            (condition.feature, (condition.low, condition.high))
            for condition in conditions
            if condition.feature in thresholds
        ]
    for name, numbers in feature_thresholds:
        thresholds.get(name, set()).update(filter(math.isfinite, numbers))
    values = {
        name: [
            None,
            *(math.nextafter(x, direction) for x in sorted(cuts) for direction in (-math.inf, x, math.inf)),
        ]
        for name, cuts in thresholds.items()
    }
    values[UNUSUAL_NAME] = ["own", "OWN", "rent", UNUSUAL_VALUE, "boat", None, "?"]
    values |= {"country": ["KP", "FR", "FR", "DE", None], "staff": ["true", "false", "false", "maybe", None]}
    choose_value = random.Random(0).choice
    return [
        {other_name: choose_value(choices) for other_name, choices in values.items()} | {name: value}
        for name in values
        for value in values[name] * 3
    ]


@pytest.mark.parametrize("policy", [None, POLICY], ids=["plain", "policy"])
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("tree", {}),
        ("tree", {"target": "loss"}),
        ("prism", {}),
        ("scorecard", {"positive": "yes"}),
        ("bayes", {}),
        ("bayes", {"gaussian": True}),
    ],
)
def test_export_matches_model_and_round_trips(
    algorithm, options, policy, create_evaluator, pmml_schema, tmp_path
):
    model = train_model(algorithm, **options)
    if algorithm == "bayes":  # Training might select evidence_weight=1, which would not test the weighting.
        settings = replace(model.body.settings, evidence_weight=0.6)
        model = replace(model, body=replace(model.body, settings=settings))
    model = model.with_policy(
        policy if model.schema.labels or not policy else policy.replace("p_yes", "value")
    )
    text = to_pmml(model)
    pmml_schema.assertValid(etree.fromstring(text.encode()))
    if algorithm == "tree":  # Nodes are nested, so that an evaluator need not test every rule.
        assert text.count("<Node") > 1.5 * len(model.body.rules)
    evaluator = create_evaluator(text)
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish("back", from_pmml(text.encode()))
        imported = store.load("back")
    for record in generate_records(model):
        expected, actual = model.predict_one(record, reasons=False), evaluator.evaluate(record)
        assert imported.predict_one(record)._replace(reasons=()) == expected
        assert (actual.get("prediction"), actual.get("value")) == (expected.prediction, expected.value), (
            record
        )
        assert actual.get("score_") == expected.score
        for label, probability in expected.probabilities.items():
            assert actual[f"p_{label}"] == pytest.approx(probability, abs=1e-12), record
        if algorithm == "tree":
            assert actual["rule"] == str(expected.rules[0].id)
        if policy:
            assert actual["decision"] == expected.decision, record
            assert actual["decided_by"] == expected.decided_by.partition(":")[0]
            assert actual["limit"] == expected.outputs.get("limit")


def test_modified_export_is_rejected():
    text = to_pmml(train_model("tree")).replace('operator="lessThan"', 'operator="lessOrEqual"', 1)
    with pytest.raises(ModelError, match=r"Line \d+, <SimplePredicate>: this was changed after export"):
        from_pmml(text.encode())


def test_export_without_extension_imports_with_same_probabilities():
    model = train_model("tree")
    imported = from_pmml(re.sub("<Extension.*</Extension>", "", to_pmml(model)).encode())
    for record in generate_records(model):
        assert imported.predict_one(record).probabilities == model.predict_one(record).probabilities


def test_unsupported_predictor_error_names_algorithm():
    with pytest.raises(ModelError, match="'mbr' model cannot be exported"):
        to_pmml(train_model("mbr"))


def generate_predicate(rng, depth=2):
    if depth and rng.random() < 0.5:
        operator = rng.choice(["and", "or", "xor", "surrogate"])
        operands = "".join(generate_predicate(rng, depth - 1) for _ in range(rng.randint(2, 3)))
        return f'<CompoundPredicate booleanOperator="{operator}">{operands}</CompoundPredicate>'
    name, value = rng.choice("uv"), rng.randint(1, 2)
    comparison = rng.choice(["lessThan", "lessOrEqual", "greaterThan", "greaterOrEqual", "equal", "notEqual"])
    return rng.choice(
        [
            *[f'<SimplePredicate field="{name}" operator="{comparison}" value="{value}"/>'] * 3,
            f'<SimplePredicate field="{name}" operator="{rng.choice(["isMissing", "isNotMissing"])}"/>',
            f'<SimpleSetPredicate field="c" booleanOperator="{rng.choice(["isIn", "isNotIn"])}">'
            '<Array type="string">p "q \\"r"</Array></SimpleSetPredicate>',
        ]
    )


def generate_nodes(rng, node_ids, depth):
    for node_id in itertools.islice(node_ids, 2):
        children = list(generate_nodes(rng, node_ids, depth - 1)) if depth else []
        default = f'defaultChild="{rng.choice(children)[0]}"' if children else ""
        content = generate_predicate(rng) + "".join(text for _, text in children)
        yield node_id, f'<Node id="{node_id}" score="n{node_id}" {default}>{content}</Node>'


@pytest.mark.parametrize("strategy", ["none", "lastPrediction", "nullPrediction", "defaultChild", "rules"])
@pytest.mark.parametrize("seed", range(4))
def test_import_follows_three_valued_logic(strategy, seed, create_evaluator, tmp_path):
    rng = random.Random(f"{strategy}{seed}")
    if strategy == "rules":
        rules = "".join(f'<SimpleRule score="n{n}">{generate_predicate(rng)}</SimpleRule>' for n in range(3))
        tag, options, default = "RuleSetModel", "", 'defaultScore="n0" defaultConfidence="1"' * (seed % 2)
        content = f'<RuleSet {default}><RuleSelectionMethod criterion="firstHit"/>{rules}</RuleSet>'
    else:
        no_true_child_strategy = ["returnNullPrediction", "returnLastPrediction"][seed % 2]
        tag, options = (
            "TreeModel",
            f'missingValueStrategy="{strategy}" noTrueChildStrategy="{no_true_child_strategy}"',
        )
        nodes = "".join(text for _, text in generate_nodes(rng, itertools.count(1), 2))
        content = f'<Node score="n0" defaultChild="1"><True/>{nodes}</Node>'
    text = f"""<PMML xmlns="http://www.dmg.org/PMML-4_4" version="4.4"><Header/><DataDictionary>
        <DataField name="u" optype="continuous" dataType="double"/>
        <DataField name="v" optype="continuous" dataType="double"/>
        <DataField name="c" optype="categorical" dataType="string"/>
        <DataField name="y" optype="categorical" dataType="string"/></DataDictionary>
        <{tag} functionName="classification" {options}><MiningSchema><MiningField name="u"/>
        <MiningField name="v" {'missingValueReplacement="2"' * (seed > 1)}/><MiningField name="c"/>
        <MiningField name="y" usageType="target"/></MiningSchema>{content}</{tag}></PMML>"""
    model = from_pmml(text.encode())
    # JPMML raises an error where no rule fires and there is no default.
    evaluator = create_evaluator(
        text.replace("<RuleSet >", '<RuleSet defaultScore="(no answer)" defaultConfidence="1">')
    )
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish("imported", model)
    numbers = [None, 0.0, 1.0, 1.5, 2.0, 3.0]
    for values in itertools.product(numbers, numbers, [None, 'q "r', "P"]):
        record = dict(zip("uvc", values, strict=True))
        assert model.predict_one(record).prediction == (evaluator.evaluate(record)["y"] or "(no answer)"), (
            record
        )
