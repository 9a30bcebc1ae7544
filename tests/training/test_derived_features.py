"""Tests of `derive` on synthetic loans, against models trained on columns that are computed in Python."""

import json
import pickle
from datetime import date, timedelta
from urllib.request import Request, urlopen

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood.errors import FieldError, ModelError, OptionError, RuleTextError, RulewoodError
from rulewood.exchange.rule_file import from_rules, to_rules
from rulewood_service import Client, Server
from rulewood_store import Store, operations

ROW_COUNT = 1500
DERIVE = [
    "ltv = loan / value",
    "age = years_between(born, applied_on)",
    "area = substring(postcode, 1, 1)",
    'is_secured = housing = "own" and insured',
]
OPTIONS = {"derive": DERIVE, "ignore": ["loan", "value", "housing", "insured"], "positive": "yes"}
SOURCE_NAMES = {"loan", "value", "born", "applied_on", "postcode", "housing", "insured"}


def compute_features(record):
    born, applied_on = date.fromisoformat(record["born"]), date.fromisoformat(record["applied_on"])
    return {
        "ltv": float(f"{record['loan'] / record['value']:.15g}") if record["value"] else None,
        "age": applied_on.year - born.year - ((applied_on.month, applied_on.day) < (born.month, born.day)),
        "area": record["postcode"][0],
        "is_secured": record["housing"].lower() == "own" and record["insured"],
    }


def generate_loans():
    rng, records = np.random.default_rng(0), []
    for _ in range(ROW_COUNT):
        record = {
            "loan": int(rng.integers(20, 200)) * 1000,
            "value": int(rng.integers(100, 400)) * 1000 * bool(rng.random() > 0.02),
            "born": str(date(1960, 1, 1) + timedelta(int(rng.integers(16_000)))),
            "applied_on": str(date(2026, 1, 1) + timedelta(int(rng.integers(365)))),
            "postcode": f"{rng.choice(list('ABC'))}{rng.integers(10**6)}",
            "housing": str(rng.choice(["own", "Own", "rent"])),
            "insured": bool(rng.random() < 0.7),
        }
        features = compute_features(record)
        log_odds = 5 * (features["ltv"] or 1) - features["age"] / 12 - 2 * features["is_secured"]
        is_bad = rng.random() < 1 / (1 + np.exp(-log_odds - 2 * (features["area"] == "A")))
        records.append(record | {"default": "yes" if is_bad else "no"})
    return records


RECORDS = generate_loans()
LOANS = pl.DataFrame(RECORDS)
PRECOMPUTED = pl.DataFrame([compute_features(record) | {"default": record["default"]} for record in RECORDS])


@pytest.fixture(scope="module")
def model():
    return rulewood.train(LOANS, "default", cutoff=0.4, **OPTIONS)


@pytest.fixture(scope="module")
def reference():
    return rulewood.train(PRECOMPUTED, "default", cutoff=0.4, positive="yes")


@pytest.fixture
def store(tmp_path):
    with Store(f"sqlite:///{tmp_path / 'store.db'}") as store:
        yield store


def test_model_equals_one_trained_on_precomputed_columns(model, reference):
    assert model.body == reference.body
    assert model.body.feature_names == {"ltv", "age", "area", "is_secured"}
    assert model.provenance.evaluation == reference.provenance.evaluation
    assert {feature.name for feature in model.inputs} == SOURCE_NAMES


def test_records_tables_and_flows_give_the_reference_answers(model, reference, tmp_path):
    expected = reference.predict_many(PRECOMPUTED.to_dicts())
    assert model.predict_many(RECORDS) == expected
    assert [model.predict_one(record) for record in RECORDS[:50]] == expected[:50]
    assert any(reason.feature == "ltv" for answer in expected for reason in answer.reasons)
    LOANS.write_csv(tmp_path / "loans.csv")
    for data in LOANS, tmp_path / "loans.csv", LOANS.with_columns(pl.col("born").str.to_date()).to_pandas():
        assert list(model.predict(data)["p_yes"]) == reference.predict(PRECOMPUTED)["p_yes"].to_list()
    flow = rulewood.from_flow("FLOW\nMODEL m = risk@1\nOUTPUT pd = m.p_yes", {"risk@1": model})
    assert flow.predict(LOANS)["pd"].to_list() == [answer.probabilities["yes"] for answer in expected]
    assert pickle.loads(pickle.dumps(model)).predict_many(RECORDS[:20]) == expected[:20]


def test_callers_column_of_a_derived_name_is_never_used(model):
    assert model.predict_one(RECORDS[0] | {"ltv": 99, "age": "x"}) == model.predict_one(RECORDS[0])
    spoofed = LOANS.with_columns(LTV=pl.lit(99), age=pl.lit("x"))
    assert model.predict(spoofed).equals(model.predict(LOANS))
    assert rulewood.train(spoofed, "default", **OPTIONS).body == model.body
    with pytest.raises(FieldError, match="'loan'"):
        model.predict(LOANS.drop("loan").with_columns(ltv=0.5))


def test_invalid_record_fails_alone_and_names_the_field(model):
    absent = {name: value for name, value in RECORDS[0].items() if name != "value"}
    answers = model.predict_many([RECORDS[0] | {"born": "soon"}, absent, RECORDS[0], 5])
    assert "'born'" in str(answers[0])
    assert "'value' is absent" in str(answers[1])
    assert answers[2] == model.predict_one(RECORDS[0])
    assert isinstance(answers[3], FieldError)


def test_derived_feature_is_flagged_and_referred(model):
    answer = model.predict_one(RECORDS[0] | {"loan": 1e9, "value": 1, "postcode": "Z1"})
    assert (answer.decision, answer.out_of_range, answer.unseen) == ("refer", ("ltv", "loan"), ("area",))


def test_only_the_fields_of_used_features_are_required():
    options = OPTIONS | {"derive": [*DERIVE, "noise = modulo(serial, 2)"], "max_rules": 3}
    table = LOANS.with_columns(serial=pl.int_range(ROW_COUNT))
    small_model = rulewood.train(table, "default", **options | {"ignore": [*OPTIONS["ignore"], "serial"]})
    flow = rulewood.from_flow("FLOW\nMODEL m = risk@1\nOUTPUT pd = m.p_yes", {"risk@1": small_model})
    assert "noise" in small_model.schema
    for item in small_model, flow:
        assert "serial" not in {feature.name for feature in item.inputs}
        item.predict_one(RECORDS[0])


def get_derived_values(model, record):
    return {step.name: step.value for step in model.trace_record(record).steps}


def test_notation_markers_and_special_codes_are_not_amounts(tmp_path):
    rows = [
        f'"${1000 + 10 * row:,}",{row % 20}%,{-9 if row % 7 == 0 else row % 12},{"ab"[row % 2]}'
        for row in range(200)
    ]
    path = tmp_path / "rates.csv"
    path.write_text("\n".join(["Annual Income,rate,months,y", *rows, "n/k,1%,3,a", "see note,,,"]))
    derive = ["interest = annual_income * rate", "shifted = months - 12"]
    model = rulewood.train(path, "y", "bayes", derive=derive, special="-9", missing="n/k", holdout=0)
    assert model.schema["shifted"].training_range == (-12, -1)
    assert model.schema["shifted"].special_codes == ()
    model = model.with_policy("IF interest > 1e6 THEN decline\nIF shifted > 5 THEN decline\nELSE approve")
    record = {"Annual Income": "$1,200", "rate": "12%", "months": 3}
    assert get_derived_values(model, record) == {"interest": 144, "shifted": -9}
    record |= {"Annual Income": "n/k", "months": -9}
    assert get_derived_values(model, record) == {"interest": None, "shifted": None}
    with pytest.raises(FieldError, match="percent sign"):
        model.predict_one(record | {"rate": 12})
    with pytest.raises(OptionError, match="-9 is a special code of 'months'"):
        rulewood.train(path, "y", derive="no_file = months = -9", special="-9", missing="n/k")


def test_missing_marker_of_a_date_is_null():
    table = LOANS.with_columns(
        born=pl.when(pl.int_range(ROW_COUNT) > 9).then("born").otherwise(pl.lit("1900-01-01"))
    )
    model = rulewood.train(table, "default", missing="born=1900-01-01", **OPTIONS)
    assert model.schema["age"].training_range[1] < 70
    assert get_derived_values(model, table.row(0, named=True))["age"] is None


def test_nested_records_and_intermediate_dates(tmp_path, reference):
    records = [
        {"applicant": {"born": record["born"]}, "on": record["applied_on"], "default": record["default"]}
        for record in RECORDS
    ]
    (path := tmp_path / "nested.jsonl").write_text("\n".join(map(json.dumps, records)))
    derive = {"age": "years_between(start, on)", "start": "coalesce(applicant.born, on)"}
    model = rulewood.train(path, "default", derive=derive)
    assert model.schema.features == (reference.schema["age"],)
    assert [answer.probabilities["yes"] for answer in model.predict_many(records)] == (
        model.predict(path)["p_yes"].to_list()
    )


@pytest.mark.parametrize(
    ("derive", "message"),
    [
        (
            "x = loan / valeu",
            "'x = loan / valeu', column 12: there is no column 'valeu'. Did you mean 'value'",
        ),
        ("x = loan / born", "column 12: expected a number, but this is a date"),
        ("x = loan /", "column 11: the expression is incomplete"),
        ("loan / value", "column 6: expected ="),
        ('x = Default = "yes"', "'default' is the target"),
        ('x = housing = "own"', "'housing' is protected"),
        ("housing = loan", "'housing' is protected, and so cannot be derived"),
        ("loan = loan / 2", "'loan' reads itself"),
        (["a = b", "b = a"], "cycle"),
        (["a = loan", "A = value"], "'A' is derived twice"),
        ("x = [loan]", "not a list"),
    ],
)
def test_invalid_expression_is_rejected_and_stores_nothing(store, derive, message):
    with pytest.raises(OptionError, match=message):
        operations.train_version(store, LOANS, target="default", name="a", derive=derive, protected="housing")
    with pytest.raises(RulewoodError):
        store.load("a")


def test_evaluate_compare_profile_and_estimators_take_derive():
    from rulewood.sklearn import TreeClassifier

    expected = rulewood.evaluate(PRECOMPUTED, "default", positive="yes", test=PRECOMPUTED)
    assert rulewood.evaluate(LOANS, "default", test=LOANS, **OPTIONS)["auc"] == expected["auc"]
    expected = rulewood.evaluate(PRECOMPUTED, "default", positive="yes", folds=2)
    assert (
        rulewood.compare(LOANS, "default", "tree", folds=2, **OPTIONS)["algorithms"][0]["auc"]
        == expected["auc"]
    )
    assert (
        rulewood.profile(LOANS, "default", **OPTIONS).columns
        == rulewood.profile(PRECOMPUTED, "default").columns
    )
    estimator = TreeClassifier(**OPTIONS).fit(LOANS.drop("default"), LOANS["default"])
    assert estimator.model_.body.feature_names == {"ltv", "age", "area", "is_secured"}
    assert estimator.score(LOANS.drop("default"), LOANS["default"]) > 0.7


def test_policy_reads_an_ignored_derived_feature_in_evaluation():
    options = OPTIONS | {"ignore": [*OPTIONS["ignore"], "age"]}
    model = rulewood.train(LOANS, "default", **options).with_policy("IF age < 30 THEN decline\nELSE approve")
    decisions = rulewood.evaluate(LOANS, model=model)["decisions"]
    assert decisions["basis"] == "policy"
    assert decisions["approval_rate"] == pytest.approx((PRECOMPUTED["age"] >= 30).mean())
    with pytest.raises(RuleTextError, match="reads 'age' as a number"):
        model.with_policy("FIELD age date")


def test_update_derives_the_new_rows():
    updated = rulewood.update(rulewood.train(LOANS[:800], "default", "bayes", **OPTIONS), LOANS[800:])
    expected = rulewood.update(rulewood.train(PRECOMPUTED[:800], "default", "bayes"), PRECOMPUTED[800:])
    assert updated.predict(LOANS)["p_yes"].equals(expected.predict(PRECOMPUTED)["p_yes"])


def test_retraining_inherits_each_expression_until_it_is_overridden(store, model):
    def train_version(data=LOANS, **options):
        return operations.train_version(store, data, target="default", name="a", **options).model

    train_version(**OPTIONS)
    assert store.load("a").derivation == model.derivation
    assert train_version().body == model.body
    assert train_version(derive="ltv = 100 * loan / value").schema["ltv"].training_range[1] > 100
    assert train_version(no_inherit=["derive", "ignore"]).derivation is None
    with pytest.raises(OptionError, match="there is no column 'born'"):
        train_version(LOANS.drop("born"))
    with pytest.raises(ModelError, match="'born', which is protected"):
        operations.revise_policy(store, "a", protected="born")


def test_rule_file_keeps_and_defines_derived_features(model):
    text = to_rules(model)
    assert "LET ltv = loan / value\n" in text
    for data in None, LOANS:
        imported = from_rules(text, data).model
        assert imported.derivation == model.derivation
        assert imported.predict(LOANS)["decision"].equals(model.predict(LOANS)["decision"])
    text = "LET age = years_between(born, applied_on)\nIF age < 30 THEN default = yes\nELSE default = no"
    written = from_rules(text, LOANS).model
    assert (written.predict(LOANS)["prediction"] == "yes").to_list() == (PRECOMPUTED["age"] < 30).to_list()
    with pytest.raises(RuleTextError, match="Line 1, column 9: 'default' is the target"):
        from_rules('LET x = default = "yes"\nIF x = true THEN default = yes\nELSE default = no', LOANS)


def test_suggested_change_is_approved_after_deriving_again(model):
    model = model.with_policy("CUTOFF probability 0.4\nCHANGEABLE loan")
    declined = [record for record in RECORDS[:60] if model.predict_one(record).decision == "decline"]
    changes = [(record, change) for record in declined if (change := model.suggest_change(record))]
    assert len(changes) > 5
    for record, change in changes:
        assert list(change.values) == ["loan"]
        assert model.predict_one(record | dict(change.values)).decision == "approve"
    for name in "ltv", "housing":
        with pytest.raises(ModelError, match=f"CHANGEABLE names '{name}'"):
            model.with_policy(f"CHANGEABLE {name}").suggest_change(declined[0])


def test_served_model_logs_raw_fields_and_monitors_derived_ones(store, model, tmp_path):
    store.publish("a", model)
    records = [record | {"loan": 199_000, "ltv": 0.1} for record in RECORDS[:300]]
    expected = [answer.decision for answer in model.predict_many(records)]
    datatypes = {int: "INT64", str: "BYTES", bool: "BOOL"}
    tensors = [
        {
            "name": name,
            "shape": [300],
            "datatype": datatypes[type(records[0][name])],
            "data": [row[name] for row in records],
        }
        for name in SOURCE_NAMES
    ]
    with Server(store, port=0, http_port=0) as server, Client(server.address) as client:
        assert {field.name for field in client.schema("a").inputs} == SOURCE_NAMES
        assert [answer.decision for answer in client.predict_batch("a", records)] == expected
        request = Request(
            f"http://{server.http_address}/v2/models/a/infer", json.dumps({"inputs": tensors}).encode()
        )
        with urlopen(request, timeout=10) as response:
            outputs = {output["name"]: output["data"] for output in json.load(response)["outputs"]}
        assert outputs["decision"] == expected
    operations.export_decisions(store, "a", output=tmp_path / "log.parquet")
    log = pl.read_parquet(tmp_path / "log.parquet")
    assert "ltv" not in log.columns
    assert model.predict(log)["decision"].to_list() == log["decision"].to_list() == expected * 2
    assert operations.replay_decisions(store, "a").summary.reproduced_count == 600
    drift = {report.name: report.psi for report in operations.monitor_version(store, "a").report.features}
    assert drift["ltv"] > 0.25 > drift["age"]
