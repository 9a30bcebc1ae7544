import itertools
import json
import random
import warnings

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood.audit.drift import compute_psi
from rulewood.audit.swap_analysis import compute_swaps
from rulewood.errors import ModelError
from rulewood.explain.background import compute_bin_fractions
from rulewood_store import Store
from rulewood_store.monitoring import load_outcomes, monitor
from tests.support.audited_flows import APPLICATIONS, STRATEGY, create_flow, publish_strategy, train_models
from tests.support.logged import log_decisions

GRID = [{"x": x, "y": y} for x in np.arange(-1, 6, 0.5).tolist() for y in ("a", "b", "c", "other")]
NUMBER_TESTS = ["-", "< 1", "<= 2", "> 2", ">= 4", "[1..3)", "(2..4]", "3", "not(2)", "< 1, > 3"]
TEXT_TESTS = ["-", "-", '"a"', '"b", "c"', 'not("a")']


def run_checks(model, data=None, **options):
    return {result.name: result for result in rulewood.check(model, data, **options).checks}


def create_table_flow(rows, hit_policy, header="FLOW"):
    body = "".join(f"| {x} | {y} || {output} |\n" for x, y, output in rows)
    fields = "FIELD x number\nFIELD y text\nLET v = x * 2 / 2"
    return create_flow(f"{header}\n{fields}\nTABLE t {hit_policy}\n| v | y || z |\n{body}OUTPUT t")


def draw_rows(generator):
    return [
        (generator.choice(NUMBER_TESTS), generator.choice(TEXT_TESTS), generator.randrange(3))
        for _ in range(generator.randint(1, 6))
    ]


def get_table_rows(flow, record, name="t"):
    return next(step.table_rows for step in flow.trace_record(record).steps if step.name == name)


@pytest.mark.parametrize("seed", range(12))
def test_table_checks_match_brute_force(seed):
    rows = draw_rows(random.Random(seed))
    first, every = create_table_flow(rows, "first"), create_table_flow(rows, "collect")
    hits = [get_table_rows(every, record) for record in GRID]
    null_records = [{**record, name: None} for record in GRID for name in "xy"] + [{"x": None, "y": None}]
    all_hits = hits + [get_table_rows(every, record) for record in null_records]
    checks = run_checks(first)
    assert checks["gaps"].status == ("failed" if () in hits else "passed")
    for name in "gaps", "gaps for nulls":
        for finding in checks[name].findings:
            assert not get_table_rows(first, finding.witnesses[0])
    assert bool(checks["gaps for nulls"].findings) == (() in all_hits[len(hits) :])
    expected_rows = set(range(1, len(rows) + 1)) - {min(hit) for hit in all_hits if hit}
    assert {finding.rule_ids[0] for finding in checks["unreachable rows"].findings} == expected_rows
    assert checks["unreachable rows"].status != "undecided"
    assert not any(item.message.startswith("Undecided") for item in checks["unreachable rows"].findings)
    overlaps = run_checks(create_table_flow(rows, "unique", "FLOW WITH nulls = dmn"))["overlaps"].findings
    assert {item.rule_ids for item in overlaps} == {
        pair for hit in all_hits for pair in itertools.combinations(hit, 2)
    }
    assert all(set(item.rule_ids) <= set(get_table_rows(every, item.witnesses[0])) for item in overlaps)


def matches_condition(condition, value):
    if isinstance(value, str):
        return (value in condition.values) != condition.negated
    return condition.matches_value(value)


@pytest.mark.parametrize("seed", range(10))
def test_table_regions_match_brute_force(seed):
    generator = random.Random(seed)
    old, new = (create_table_flow(draw_rows(generator), "first") for _ in range(2))
    result = rulewood.diff(old, new, limit=None)
    assert result.is_complete
    for record in GRID:
        values = {"v": record["x"], "y": record["y"]}
        region_count = sum(
            all(matches_condition(item, values[item.feature]) for item in region.conditions)
            for region in result.regions
        )
        assert region_count == (old.predict_one(record).outputs != new.predict_one(record).outputs)
    for region in result.regions:
        assert old.predict_one(region.example).outputs != new.predict_one(region.example).outputs


def create_ratio_flow(values, rows):
    fields = "FIELD income number WITH min = 0\nFIELD debt number WITH min = 0\nFIELD born date"
    return create_flow(f"FLOW\n{fields}\n{values}\nTABLE t first\n| a || z |\n{rows}\nOUTPUT t")


def test_a_gap_at_one_ratio_has_an_exact_witness():
    flow = create_ratio_flow("LET a = debt / income", "| [0..0.4321) || 1 |\n| > 0.4321 || 2 |")
    (finding,) = run_checks(flow)["gaps"].findings
    assert flow.trace_record(finding.witnesses[0]).steps[0].value == 0.4321


@pytest.mark.parametrize(
    ("expression", "rows", "expected_status"),
    [
        ('years_between(born, date("2027-01-01"))', "| <= 17 || 1 |\n| >= 18 || 2 |", "passed"),
        ('years_between(born, date("2027-01-01"))', "| <= 17 || 1 |\n| >= 19 || 2 |", "failed"),
        ("born", '| <= date("2000-01-01") || 1 |\n| >= date("2000-01-02") || 2 |', "passed"),
        ("born", '| <= date("2000-01-01") || 1 |\n| >= date("2000-01-03") || 2 |', "failed"),
        ("debt", "| < income || 1 |\n| >= income || 2 |", "passed"),
        ("debt", "| < income || 1 |\n| > income || 2 |", "failed"),
        ("debt / (debt + income)", "| <= 1 || 1 |", "undecided"),
        ("debt / income", "| <= 1 || 1 |\n| ELSE || 2 |", "passed"),
    ],
)
def test_gaps_in_computed_values(expression, rows, expected_status):
    assert run_checks(create_ratio_flow(f"LET a = {expression}", rows))["gaps"].status == expected_status


def test_rules_on_dependent_values():
    checks = run_checks(
        create_flow(
            "FLOW\nFIELD a number\nFIELD b number\nFIELD c number\nLET r = a / b\nLET unused = b + 1\n"
            "IF r > 0.4 THEN decline\nIF a / b > 0.5 THEN decline\nIF 2 * r > 1 THEN decline\nELSE approve"
        )
    )
    findings = checks["unreachable rules"].findings
    assert [(item.rule_ids, item.message.startswith("Undecided")) for item in findings] == [
        ((2,), False),
        ((3,), True),
    ]
    assert [item.message.split()[-1] for item in checks["unused values"].findings] == ["c.", "unused."]


def test_undecided_reachability_is_a_warning():
    flow = create_flow("FLOW\nFIELD a number\nIF a > 1 THEN decline\nIF 2 * a > 3 THEN refer\nELSE approve")
    assert run_checks(flow)["unreachable rules"].status == "warning"
    assert rulewood.check(flow).passed


def test_a_strategy_passes_with_the_checks_of_its_models_and_data():
    report = rulewood.check(create_flow(STRATEGY), APPLICATIONS, protected=["region"])
    checks = {result.name: result for result in report.checks}
    assert report.passed, [result for result in report.checks if result.status in ("failed", "undecided")]
    assert checks["thin: gaps"].status == checks["gaps"].status == "passed"
    assert checks["coverage"].note == "Measured on 2,000 rows."
    is_approved = create_flow(STRATEGY).predict(APPLICATIONS)["decision"] == "approve"
    for group in report.fairness[0].groups:
        assert group.approval_rate == pytest.approx(
            is_approved.filter(APPLICATIONS["region"] == group.name).mean()
        )


def test_a_protected_field_is_followed_into_a_model():
    flow = create_flow(STRATEGY.replace("LET dti", "LET age = years\nLET dti"))
    result = run_checks(flow, protected=["applicant.birth_date"])["protected features"]
    assert result.status == "failed"
    assert "The model thick uses applicant.birth_date, through age." in [
        item.message for item in result.findings
    ]
    assert (
        run_checks(create_flow(STRATEGY), protected=["birth_date"])["protected features"].status == "warning"
    )


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ("debt / income", "debt / (income + 1)", "value"),
        ("thin_file@1", "thick_file@1", "model"),
        ("tradelines < 3", "tradelines < 2", "model"),
        ("0.3 * income", "0.4 * income", "rule"),
        ("dti > 0.43", "dti > 0.4", "rule"),
        ("0.119", "0.12", "table row"),
        ("OUTPUT dti, pd", "OUTPUT dti", "output"),
        ("min = 0", "min = 1", "field"),
    ],
)
def test_every_edit_is_a_change_and_swaps_match_records(before, after, kind):
    old, new = create_flow(STRATEGY), create_flow(STRATEGY.replace(before, after))
    result = rulewood.diff(old, new)
    assert {change.kind for change in result.changes} >= {kind}
    assert result.region_count or not result.is_complete
    assert bool(result.regions) == (kind in ("rule", "table row"))
    assert all(region.is_confirmed for region in result.regions)
    rows = APPLICATIONS.head(300)
    pairs = list(zip(old.predict_many(rows.to_dicts()), new.predict_many(rows.to_dicts()), strict=True))
    swaps = compute_swaps(old, new, [rows])
    assert swaps.changed_count == sum((a.decision, a.outputs) != (b.decision, b.outputs) for a, b in pairs)
    assert swaps.swap_out_count == sum(a.decision == "approve" != b.decision for a, b in pairs)


def test_equal_flows_have_no_changes_and_a_model_is_comparable():
    flow, tree = create_flow(STRATEGY), train_models()["thin_file@1"]
    result = rulewood.diff(flow, create_flow(f"{STRATEGY}\n# A comment"))
    assert (result.changes, result.is_complete) == ((), True)
    for model in tree, tree.with_policy("CUTOFF probability 0.2"):
        assert not rulewood.diff(model, flow).is_complete
    approvals = zip(
        tree.predict(APPLICATIONS)["prediction"], flow.predict(APPLICATIONS)["decision"], strict=True
    )
    expected_count = sum((label == "no") != (decision == "approve") for label, decision in approvals)
    assert compute_swaps(tree, flow, [APPLICATIONS]).changed_count == expected_count


def train_derived_model(expression, **options):
    with warnings.catch_warnings(action="ignore"):
        data = APPLICATIONS.select("amount", "income", "late_payments", "default")
        return rulewood.train(
            data, "default", positive="yes", holdout=0, derive=[f"r = {expression}"], **options
        )


def test_derived_features_in_check_and_diff():
    old, new = (train_derived_model("amount / income", max_rules=count, cutoff=0.2) for count in (3, 8))
    assert "r" in new.body.feature_names
    findings = run_checks(new, protected=["amount"])["protected features"].findings
    assert "The model uses amount, through r." in [finding.message for finding in findings]
    regions = [region for region in rulewood.diff(old, new).regions if region.is_confirmed]
    assert regions
    for region in regions:
        assert [item.predict_one(region.example).decision for item in (old, new)] == [
            region.before,
            region.after,
        ]
    result = rulewood.diff(new, train_derived_model("amount / income * 2", max_rules=8, cutoff=0.2))
    assert ("value", "r") in [(change.kind, change.name) for change in result.changes]


def test_a_flow_refuses_counterfactuals():
    with pytest.raises(ModelError, match="flow"):
        create_flow(STRATEGY).suggest_change(APPLICATIONS.row(0, named=True))


def test_monitoring_matches_scoring(tmp_path):
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        flow = publish_strategy(store)
        log_decisions(store, "strategy", APPLICATIONS)
        ids = pl.Series("request_id", [f"r{number}" for number in range(1, 2001)])
        load_outcomes(store, "strategy", APPLICATIONS.select(ids, "default"))
        report = monitor(store, "strategy")
        store.publish("derived", derived := train_derived_model("amount / income"))
        log_decisions(store, "derived", APPLICATIONS)
        derived_report = monitor(store, "derived")
    assert {drift.name: drift.psi for drift in derived_report.features}["r"] < 0.01
    assert [rule.fired_count for rule in derived_report.rules] == [
        sum(r.counts) for r in derived.rule_set.rules
    ]
    decisions = flow.predict(APPLICATIONS)["decision"]
    for rate in report.flow.decisions:
        outcomes = APPLICATIONS["default"].filter(decisions == rate.label)
        assert (rate.row_count, rate.bad_rate) == (len(outcomes), pytest.approx((outcomes == "yes").mean()))
    hits = [get_table_rows(flow, record, "price") for record in APPLICATIONS.to_dicts()]
    expected_counts = [hits.count(rows) for rows in [(1,), (2,), (3,), (4,), ()]]
    assert [row.row_count for row in report.flow.tables[0].rows] == expected_counts
    thin = next(model for model in report.flow.models if model.name == "thin")
    thin_rows, model = APPLICATIONS.filter(pl.col("tradelines") < 3), train_models()["thin_file@1"]
    histogram, scores = model.background.score_histogram, model.predict(thin_rows)["p_yes"].to_numpy()
    fractions = compute_bin_fractions(histogram, model.schema["income"], scores, np.ones(len(scores)))
    assert thin.row_count == thin_rows.height
    assert thin.score.psi == pytest.approx(compute_psi(np.array([*histogram.fractions, 0]), fractions))
    json.dumps([month.predicted_rate for month in report.months], allow_nan=False)
