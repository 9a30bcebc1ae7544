import math

import pytest

from rulewood.core.schema import Feature, FeatureKind, Schema
from rulewood.rules.conditions import CategorySet, Interval
from rulewood.rules.language.formatting import format_condition
from rulewood.rules.rule import Rule
from rulewood.rules.rule_statistics import list_rules
from rulewood.rules.ruleset import HitPolicy, RuleSet

FEATURES = {
    "age": Feature("age"),
    "年齡": Feature("年齡"),
    "loan amount": Feature("loan amount"),
    "home": Feature("home", FeatureKind.CATEGORY, ("<=30", 'O\'Neil, Jr "x"', "missing", "own", "rent")),
}


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (Interval("age", 30.0, 40.0), "30 <= age < 40"),
        (Interval("age", 30.0, 40.0, False, True), "30 < age <= 40"),
        (Interval("年齡", high=2e-6, matches_missing=True), "(年齡 < 2e-06 or missing)"),
        (Interval("loan amount", low=0.1 + 0.2), '"loan amount" >= 0.30000000000000004'),
        (Interval("age"), "age is not missing"),
        (Interval("age", math.inf, -math.inf, matches_missing=True), "age is missing"),
        (Interval("age", high=30.0, special_codes=(-9.0, 99.0)), "(age < 30 except {-9} or 99)"),
        (Interval("age", math.inf, -math.inf, special_codes=(-9.0,)), "age = -9"),
        (CategorySet("home", ("own", "rent")), "home in {own, rent}"),
        (CategorySet("home", ("own",), negated=True), "home != own"),
        (CategorySet("home", ("<=30", "missing")), 'home in {"<=30", "missing"}'),
        (CategorySet("home", ('O\'Neil, Jr "x"',)), 'home = "O\'Neil, Jr \\"x\\""'),
        (
            CategorySet("home", FEATURES["home"].categories[:4], True, True),
            "(home = rent or unseen or missing)",
        ),
    ],
)
def test_format_condition_gives_expected_text(condition, expected):
    assert format_condition(condition, FEATURES[condition.feature]) == expected


def test_list_rules_computes_support_confidence_and_lift():
    schema = Schema((FEATURES["age"],), Feature("class", FeatureKind.CATEGORY, ("bad", "good")))
    rule = Rule(1, (Interval("age", high=25.0),), (0.7, 0.3), counts=(15, 5))
    (statistics,) = list_rules(RuleSet(HitPolicy.FIRST, (rule,), (30, 70)), schema)
    assert statistics.text == "IF age < 25 THEN class = bad"
    assert (statistics.support, statistics.confidence, statistics.lift) == pytest.approx((0.2, 0.75, 2.5))
