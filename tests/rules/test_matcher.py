import itertools
import math
import tracemalloc

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rulewood.core.schema import Feature, FeatureKind, Schema
from rulewood.errors import ModelError
from rulewood.model import Model, Provenance
from rulewood.rules.conditions import CategorySet, Interval, intersect_conditions
from rulewood.rules.rule import PointScale, Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet
from tests.support.oracle import evaluate_condition, find_matching_rules

COLORS = ("blue", "green", "red")
TARGET = Feature("class", FeatureKind.CATEGORY, ("bad", "good"))
SCHEMA = Schema((Feature("x"), Feature("y"), Feature("colour", FeatureKind.CATEGORY, COLORS)), TARGET, "bad")
NUMBERS = [None, -1e308, -9.0, -1.0, 0.0, 5e-324, 0.5, 1.0, math.nextafter(1, 2), 2.0, 3.0]
RECORDS = [
    dict(zip(("x", "y", "colour"), values, strict=True))
    for values in itertools.product(NUMBERS, NUMBERS, [*COLORS, None, "mauve"])
]


def build_interval_strategy(name):
    bounds = st.sampled_from([-math.inf, -1.0, 0.0, 1.0, 2.0, math.inf])
    codes = st.sampled_from([(), (), (-9.0,), (-9.0, 1.0)])
    return st.builds(
        Interval, st.just(name), bounds, bounds, st.booleans(), st.booleans(), st.booleans(), codes
    )


subsets = st.sets(st.sampled_from(COLORS)).map(lambda colors: tuple(sorted(colors)))
categories = st.builds(CategorySet, st.just("colour"), subsets, st.booleans(), st.booleans())
conjunctions = st.lists(
    build_interval_strategy("x") | build_interval_strategy("y") | categories,
    max_size=3,
    unique_by=lambda condition: condition.feature,
).map(tuple)


def build_model(policy, conjunctions, schema=SCHEMA):
    if policy is HitPolicy.SUM:
        rules = [
            Rule(index + 1, conditions, points=7 * index - 20)
            for index, conditions in enumerate(conjunctions)
        ]
    else:
        rules = [
            Rule(index + 1, conditions, (1 / (index + 2), 1 - 1 / (index + 2)))
            for index, conditions in enumerate(conjunctions)
        ]
    return Model(schema, RuleSet(policy, tuple(rules), scale=PointScale()), Provenance("written"))


def get_fired_ids(answer):
    return [rule.id for rule in answer.rules]


@given(st.lists(conjunctions, max_size=14))
def test_first_matching_rule_fires(conjunctions):
    model = build_model(HitPolicy.FIRST, [*conjunctions, ()])
    for record, answer in zip(RECORDS, model.predict_many(RECORDS), strict=True):
        expected = find_matching_rules(model.body.rules, record)[0]
        assert get_fired_ids(answer) == [expected.id]
        assert tuple(answer.probabilities.values()) == expected.probabilities
        assert model.predict_one(record) == answer


@given(st.lists(conjunctions, min_size=1, max_size=8))
def test_every_matching_rule_adds_points(conjunctions):
    model = build_model(HitPolicy.SUM, conjunctions)
    for record, answer in zip(RECORDS, model.predict_many(RECORDS), strict=True):
        expected = find_matching_rules(model.body.rules, record)
        assert get_fired_ids(answer) == [rule.id for rule in expected]
        assert answer.score == sum(rule.points for rule in expected)


@pytest.mark.parametrize(("score", "odds"), [(600, 50), (620, 100), (580, 25)])
def test_score_converts_to_odds_by_point_scale(score, odds):
    rule_set = RuleSet(HitPolicy.SUM, (Rule(1, (), points=score),), scale=PointScale(600, 50, 20))
    answer = Model(SCHEMA, rule_set, Provenance("written")).predict_one({})
    assert answer.probabilities["bad"] == pytest.approx(1 / (1 + odds))


def test_pinwheel_partition_matches_oracle():
    def build_box(x_low, x_high, y_low, y_high, x_missing=False, y_missing=False):
        return Interval("x", x_low, x_high, matches_missing=x_missing), Interval(
            "y", y_low, y_high, matches_missing=y_missing
        )

    infinity = math.inf
    pinwheel = [
        build_box(-infinity, 2, -infinity, 1, True, True),
        build_box(2, infinity, -infinity, 2, False, True),
        build_box(1, infinity, 2, infinity),
        build_box(-infinity, 1, 1, infinity, True),
        build_box(1, 2, 1, 2),
    ]
    model = build_model(HitPolicy.UNIQUE, pinwheel)
    for record in RECORDS:
        assert get_fired_ids(model.predict_one(record)) == [
            rule.id for rule in find_matching_rules(model.body.rules, record)
        ]


def test_gap_raises_model_error():
    model = build_model(HitPolicy.UNIQUE, [(Interval("x", high=0),), (Interval("x", low=1),)])
    with pytest.raises(ModelError, match="gap"):
        model.predict_one({"x": 0.5})
    with pytest.raises(ModelError, match="gap"):
        model.predict_many([{"x": 0.5}])


def test_overlapping_rules_compile_to_bounded_size():
    rng = np.random.default_rng(0)
    names = [f"x{index}" for index in range(30)]
    rules = [
        tuple(
            Interval(str(name), low, low + 0.3)
            for name, low in zip(rule_features, rng.random(4), strict=True)
        )
        for rule_features in (rng.choice(names, 4, replace=False) for _ in range(1000))
    ]
    model = build_model(HitPolicy.FIRST, [*rules, ()], Schema(tuple(map(Feature, names)), TARGET))
    assert model.scorer.matcher.branch_count < 20 * 4 * len(rules)
    frame = pl.DataFrame(rng.random((3000, 30)), names)
    single_row_ids = [get_fired_ids(model.predict_one(record))[0] for record in frame.to_dicts()]
    assert single_row_ids[:50] == [
        find_matching_rules(model.body.rules, record)[0].id for record in frame[:50].to_dicts()
    ]
    assert model.predict(frame)["rule"].to_list() == single_row_ids


def test_large_scorecard_does_not_allocate_rule_by_row_matrix():
    model = build_model(HitPolicy.SUM, [(Interval("x", low=threshold),) for threshold in range(1000)])
    frame = pl.DataFrame({"x": np.arange(50_000) / 50})
    model.predict(frame.head(2))
    tracemalloc.start()
    scores = model.predict(frame)["score"]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scores.to_list() == np.cumsum(7 * np.arange(1000) - 20).repeat(50).tolist()
    assert peak_bytes < 1000 * len(frame) / 2


@given(
    st.tuples(build_interval_strategy("x"), build_interval_strategy("x")) | st.tuples(categories, categories)
)
def test_intersection_matches_when_both_conditions_match(pair):
    for value in NUMBERS if pair[0].feature == "x" else [*COLORS, None, "mauve"]:
        assert evaluate_condition(intersect_conditions(*pair), value) == all(
            evaluate_condition(condition, value) for condition in pair
        )
