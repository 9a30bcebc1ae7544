import random
from functools import cache

import pytest
from lxml import etree

import rulewood
from rulewood.errors import ModelError
from rulewood.exchange.dmn import to_dmn
from rulewood.exchange.dmn.reader import read_dmn
from rulewood.rules.conditions import Interval
from rulewood.synthetic import loan_applications
from tests.support.public_data import require_public_data

pytestmark = pytest.mark.filterwarnings("ignore::rulewood.errors.PolicyWarning")

APPLICATIONS = loan_applications(1500)
PLAIN_POLICY = """
FIELD country category
IF country in {KP, IR} THEN decline
IF age < 21 THEN review WITH queue = young
IF income is missing THEN approve WITH limit = 100
BAND p_yes < 0.15 THEN approve WITH limit = 5000
BAND p_yes >= 0.15 THEN decline
"""
COMPUTED_POLICY = """
LET ratio = amount / income
IF ratio > 0.5 THEN decline
IF p_yes > 0.4 THEN decline
BAND p_yes < 0.2 THEN approve WITH limit = round(income * 0.3, -2), income_band = "low"
BAND p_yes >= 0.2 THEN review
OUTPUT ratio, income
"""
STRATEGY = """FLOW
FIELD applied_on date
FIELD applicant.birth_date date
FIELD income number
FIELD "debt ($)" number
FIELD tradelines number
FIELD country category
FIELD tier ordered {bronze, silver, gold}
FIELD is_verified boolean
FIELD note text
LET age = years_between(applicant.birth_date, applied_on)
LET dti = `debt ($)` / income
MODEL thin = scorecard@1 WHEN tradelines < 3
MODEL thick = decided@1 WHEN tradelines >= 3
LET pd = coalesce(thin.p_yes, thick.p_yes)
TABLE price unique
| pd          | tier      || grade | apr   |
| < 0.05      | -         || "A"   | 0.079 |
| [0.05..0.2) | >= "silver" || "B" | 0.119 |
| [0.05..0.2) | "BRONZE"  || "C"   | 0.169 |
| >= 0.2      | -         || "D"   | null  |
TABLE flags output order
| country     | is_verified || flag {"high", "low"} |
| not("us")   | -           || "low"  |
| -           | false, null || "high" |
TABLE fees collect sum
| tier                  || fee | bonus |
| not(< "gold")         || 10  | 1     |
| "silver", "gold"      || 5   | dti   |
TABLE channel priority
| note      || name {"web", "other"} |
| -         || "other" |
| "web", "" || "web"   |
IF age < 18 THEN decline
IF dti > 0.43 THEN decline
IF country in {KP, IR} AND tier < gold THEN decline
IF thick.decision = review OR note = "check" THEN review
IF price.grade = D THEN decline
ELSE approve WITH limit = min(50000, floor(0.3 * income)), apr = price.apr, label = upper case(country) + tier
OUTPUT dti, pd, price, price.apr, flags, fees, channel, applicant, thin, names = flags.flag
OUTPUT months = months_between(applicant.birth_date, applied_on)
OUTPUT days = days_between(applied_on, date("2027/3/1"))
OUTPUT nested = {dti: 1, `a b?`: dti, pd: {x: pd}}, is_low = tier <= "silver", is_us = "US" = country
"""
EXTRA_VALUES = {
    "applied_on": ["2027-01-01", "2027-02-28"],
    "applicant": [
        {"birth_date": day} for day in ("2009-01-01", "2009-01-02", "1990-05-31", "1980-02-29", None)
    ],
    "tradelines": [0, 2, 3, 9],
    "country": ["us", "US", "FR", " kp", "IR", "?"],
    "tier": ["bronze", "Silver", "gold", "gold", "silver ", "tin"],
    "is_verified": [True, False],
    "note": ["web", "", "Web", "check"],
}


@cache
def train_model(algorithm, policy=None, **options):
    model = rulewood.train(APPLICATIONS, "default", algorithm, positive="yes", holdout=0, **options)
    return model.with_policy(policy) if policy else model


def create_strategy():
    models = {"scorecard@1": train_model("scorecard"), "decided@1": train_model("cart", COMPUTED_POLICY)}
    return rulewood.from_flow(STRATEGY, models)


def generate_records(count):
    """Generate applications with thresholds, nulls, unseen categories and out-of-range numbers."""
    generator, records = random.Random(15), []
    thresholds = [
        (condition.feature, bound)
        for algorithm in ("cart", "scorecard")
        for rule in train_model(algorithm).body.rules
        for condition in rule.conditions
        if isinstance(condition, Interval)
        for bound in (condition.low, condition.high)
        if abs(bound) < 1e300
    ]
    for record in APPLICATIONS.drop("default").head(count).to_dicts():
        record |= {name: generator.choice(values) for name, values in EXTRA_VALUES.items()}
        record |= dict(generator.sample(thresholds, 2))
        record["debt ($)"] = round((record["income"] or 0) * generator.choice([0.1, 0.2, 0.43, 0.44]), 4)
        name = generator.choice(list(record))
        if generator.random() < 0.3:
            record[name] = None
        elif name in APPLICATIONS.columns and generator.random() < 0.5:
            record[name] = (
                generator.choice([record[name].upper(), "boat"]) if isinstance(record[name], str) else 1e9
            )
        records.append(record)
    return records


def list_expected_outputs(model, answer):
    expected = dict.fromkeys(model.policy.output_names if model.policy else ()) | dict(answer.outputs or {})
    if model.policy and model.policy.has_decisions:
        expected |= {"decision": answer.decision, "decided_by": answer.decided_by}
    if not model.is_flow:
        expected |= {f"p_{label}": probability for label, probability in answer.label_probabilities}
        expected |= {"prediction": answer.prediction} if model.schema.labels else {"value": answer.value}
        expected |= {"score": answer.score} if model.body.has_score else {"rule": answer.rules[0].id}
    return expected


MODEL_FACTORIES = {
    "tree": lambda: train_model("cart"),
    "regression tree": lambda: rulewood.train(APPLICATIONS.drop("default"), "amount", "cart", holdout=0),
    "tree with a plain policy": lambda: train_model("cart", PLAIN_POLICY),
    "scorecard with a computed policy": lambda: train_model("scorecard", COMPUTED_POLICY),
    "derived feature": lambda: train_model(
        "scorecard", "CUTOFF probability 0.2", derive=("burden = amount / income",)
    ),
    "strategy": create_strategy,
    "nested flow": lambda: rulewood.from_flow(
        "FLOW\nMODEL inner = strategy@1 WHEN tradelines > 0\nIF inner.decision = decline THEN decline\n"
        "IF tradelines = 0 THEN decline\nELSE approve WITH limit = inner.limit\nOUTPUT inner.price",
        {"strategy@1": create_strategy()},
    ),
}


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_export_reads_back_to_the_same_answers(name):
    model, records = MODEL_FACTORIES[name](), generate_records(400)
    restored_model, warnings = read_dmn(to_dmn(model).encode())
    assert not warnings
    answers = model.predict_many(records)
    for record, answer, restored in zip(records, answers, restored_model.predict_many(records), strict=True):
        assert dict(restored.outputs) == list_expected_outputs(model, answer), record
    if model.policy:
        assert {answer.decision for answer in answers} >= {"approve", "decline", "refer"}


@pytest.mark.parametrize("name", ["tree with a plain policy", "strategy"])
def test_export_is_valid_dmn_in_standard_feel(name):
    schema = etree.XMLSchema(etree.parse(require_public_data("dmn/schema/DMN15.xsd")))
    document = etree.fromstring(to_dmn(MODEL_FACTORIES[name]()).encode())
    schema.assertValid(document)
    source = "\n".join(element.text for element in document.iter("{*}text"))
    assert not [word for word in ("`", "coalesce", "_between", "round(") if word in source]


def test_export_refuses_a_model_that_is_not_a_rule_set():
    model = train_model("bayes")
    with pytest.raises(ModelError, match="requires a rule set or a flow, but the model is"):
        to_dmn(model)
    with pytest.raises(ModelError, match="MODEL risk = bayes@1 is"):
        to_dmn(rulewood.from_flow("FLOW\nMODEL risk = bayes@1\nOUTPUT risk.p_yes", {"bayes@1": model}))
