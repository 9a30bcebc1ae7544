"""Tests of `check` and `diff` against exhaustive enumeration of a small input domain."""

import itertools
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import rulewood
from rulewood.audit.checks import check, compute_wilson_interval
from rulewood.audit.model_diff import diff
from rulewood.errors import ModelError
from rulewood.exchange.rule_file import from_rules
from rulewood.rules.conditions import CategorySet, Interval
from rulewood.rules.rule import Rule
from rulewood.rules.ruleset import HitPolicy
from rulewood.synthetic import loan_applications
from rulewood_store import Store
from tests.rules.test_matcher import COLORS, build_model, conjunctions
from tests.support.oracle import find_matching_rules

# Contains a value from every atom that the generated conditions can produce.
NUMBERS = [-10, -9, -5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3]
DOMAIN = [
    dict(zip(("x", "y", "colour"), values, strict=True))
    for values in itertools.product([None, *NUMBERS], [None, *NUMBERS], [*COLORS, None, "mauve"])
]
DEFAULT_RECORD = {"x": 0, "y": 0, "colour": "red"}
rule_lists = st.lists(st.tuples(conjunctions, st.sampled_from([0.05, 0.3, 0.8])), min_size=1, max_size=6)


def build_rule_model(rules, policy=HitPolicy.FIRST, include_default=True):
    rules = [*rules, *[((), 0.3)] * include_default]
    model = build_model(policy, [conditions for conditions, _ in rules])
    updated_rules = (
        replace(rule, probabilities=(probability, 1 - probability))
        for rule, (_, probability) in zip(model.body.rules, rules, strict=True)
    )
    return replace(model, body=replace(model.body, rules=tuple(updated_rules)))


def get_findings(build_rule_model, name, **options):
    return next(
        result.findings for result in check(build_rule_model, **options).checks if result.name == name
    )


def predict_domain(rules):
    return [
        next((rule.probabilities[0] > 0.5 for rule in find_matching_rules(rules, record)), None)
        for record in DOMAIN
    ]


@given(rule_lists)
def test_gaps_and_overlaps_match_enumeration(rules):
    model = build_rule_model(rules, HitPolicy.UNIQUE, include_default=False)
    matching_ids = [[rule.id for rule in find_matching_rules(model.body.rules, record)] for record in DOMAIN]
    gaps, overlaps = get_findings(model, "gaps"), get_findings(model, "overlaps")
    assert bool(gaps) == ([] in matching_ids)
    assert {overlap.rule_ids for overlap in overlaps} == {
        pair for ids in matching_ids for pair in itertools.combinations(ids, 2)
    }
    for finding in gaps + overlaps:
        witness_rule_ids = {
            rule.id for rule in find_matching_rules(model.body.rules, DEFAULT_RECORD | finding.witnesses[0])
        }
        assert witness_rule_ids >= set(finding.rule_ids) if finding.rule_ids else not witness_rule_ids


@given(rule_lists)
def test_unreachable_and_redundant_rules_match_enumeration(rules):
    model = build_rule_model(rules)
    all_rules = model.body.rules
    fired_ids = {find_matching_rules(all_rules, record)[0].id for record in DOMAIN}
    assert {finding.rule_ids[0] for finding in get_findings(model, "unreachable rules")} == {
        rule.id for rule in all_rules
    } - fired_ids
    baseline = predict_domain(all_rules)
    redundant_ids = {
        rule_id
        for rule_id in fired_ids
        if predict_domain([rule for rule in all_rules if rule.id != rule_id]) == baseline
    }
    assert {finding.rule_ids[0] for finding in get_findings(model, "redundant rules")} == redundant_ids


@given(rule_lists, st.sampled_from([HitPolicy.FIRST, HitPolicy.SUM]))
def test_monotonicity_violations_match_enumeration(rules, policy):
    model = (
        build_rule_model(rules)
        if policy is HitPolicy.FIRST
        else build_model(policy, [conditions for conditions, _ in rules])
    )

    def predict_risks(records):
        return [answer.probabilities["bad"] for answer in model.predict_many(records, reasons=False)]

    curves = [predict_risks([base | {"x": x} for x in NUMBERS]) for base in DOMAIN if base["x"] is None]
    findings = get_findings(model, "monotonicity", monotone="x=up")
    assert bool(findings) == any(curve != sorted(curve) for curve in curves)
    for finding in findings:
        lower, higher = finding.witnesses
        assert lower["x"] < higher["x"]
        assert higher | {"x": lower["x"]} == lower
        assert predict_risks([DEFAULT_RECORD | lower]) > predict_risks([DEFAULT_RECORD | higher])


POLICIES = [
    None,
    "CUTOFF probability 0.2",
    "IF x is missing AND y < 1 THEN approve\nIF colour = red THEN decline",
    "DOUBT ignore",
]


@given(rule_lists, rule_lists, st.sampled_from(POLICIES), st.sampled_from(POLICIES))
def test_diff_regions_match_enumeration(old_rules, new_rules, old_policy, new_policy):
    old, new = (
        build_rule_model(old_rules).with_policy(old_policy),
        build_rule_model(new_rules).with_policy(new_policy),
    )
    model_diff = diff(old, new, limit=None)
    regions = [Rule(index, region.conditions) for index, region in enumerate(model_diff.regions)]

    def predict_pairs(records):
        answers = zip(
            old.predict_many(records, reasons=False), new.predict_many(records, reasons=False), strict=True
        )
        return [tuple(getattr(answer, model_diff.compared_output) for answer in pair) for pair in answers]

    for record, (before, after) in zip(DOMAIN, predict_pairs(DOMAIN), strict=True):
        changes = [
            (model_diff.regions[rule.id].before, model_diff.regions[rule.id].after)
            for rule in find_matching_rules(regions, record)
        ]
        assert changes == [(before, after)] * (before != after)
    assert predict_pairs([DEFAULT_RECORD | region.example for region in model_diff.regions]) == [
        (region.before, region.after) for region in model_diff.regions
    ]


def test_changed_threshold_yields_one_region():
    old, new = (
        build_rule_model([((Interval("x", high=threshold), CategorySet("colour", ("red",))), 0.8)])
        for threshold in (30.0, 35.0)
    )
    assert [region.text for region in diff(old, new).regions] == [
        "IF 30 <= x < 35 AND colour = red THEN good → bad"
    ]


def test_exceeding_budget_is_undecided_and_does_not_pass():
    model = rulewood.train(loan_applications(2000), "default", holdout=0)
    audit = check(model, budget=3)
    assert (audit.passed, audit.checks[0].status) == (False, "undecided")
    assert check(model).passed
    other_model = rulewood.train(loan_applications(1000), "default", holdout=0)
    assert not diff(model, other_model, budget=3).is_complete


def test_long_overlapping_rule_list_is_checked_and_diffed_completely():
    rng = np.random.default_rng(0)

    def generate_interval(column):
        return f"{(low := rng.integers(90))} <= x{column} < {low + 9}"

    lines = [
        f"IF {' AND '.join(map(generate_interval, rng.choice(12, 4, replace=False)))} THEN y = c{index % 2}"
        for index in range(400)
    ]
    old = from_rules("\n".join([*lines, "ELSE y = c0"])).model
    assert "undecided" not in {result.status for result in check(old).checks}
    assert (diff(old, old).is_complete, diff(old, old).region_count) == (True, 0)
    edited = from_rules("\n".join([lines[0].replace("= c0", "= c1"), *lines[1:], "ELSE y = c0"])).model
    assert (diff(old, edited).is_complete, diff(old, edited).region_count) == (True, 1)


def test_model_with_gap_or_overlap_cannot_be_published(tmp_path):
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        for low, message in ((2.0, "No rule holds here: x = 1"), (0.0, "Rules 1 and 2 both hold")):
            rules = [
                ((Interval("x", high=1.0, matches_missing=True),), 0.8),
                ((Interval("x", low=low),), 0.3),
            ]
            with pytest.raises(ModelError, match=message):
                store.publish("credit", build_rule_model(rules, HitPolicy.UNIQUE, include_default=False))
        assert store.versions() == []


def test_wilson_interval_matches_scipy():
    assert compute_wilson_interval(3 / 11, 11) == pytest.approx(
        tuple(binomtest(3, 11).proportion_ci(method="wilson"))
    )


def test_fairness_report_gives_group_rates_and_proxy_features(shell):
    loans = loan_applications(4000).with_columns(
        sex=pl.when(pl.col("late_payments") > 1).then(pl.lit("m")).otherwise(pl.lit("f"))
    )
    loans.write_csv(shell.directory / "loans.csv")
    model = rulewood.train(loans, "default", positive="yes", protected="sex", cutoff=0.3, holdout=0)
    (report,) = check(model, loans).fairness
    decisions = loans.hstack(model.predict(loans)).with_columns(approved=pl.col("decision") == "approve")
    for group in report.groups:
        group_rows = decisions.filter(sex=group.name)
        assert group.approval_rate == pytest.approx(group_rows["approved"].mean())
        assert group.false_approval_rate == pytest.approx(group_rows.filter(default="yes")["approved"].mean())
    assert list(report.proxies) == ["late_payments"]

    with Store(f"sqlite:///{shell.directory}/rulewood.db") as store:
        store.publish("credit", model)
    assert "Fairness was not checked" in shell.run_command("check", "credit").stdout
    shell.run_failing("check", "credit", "--data", "loans.csv")
    shell.run_failing("check", "credit", "--protected", "amount")
