import itertools
import math

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood.rules.rule_statistics import list_rules
from rulewood.synthetic import loan_applications
from tests.support.oracle import find_matching_rules, generate_boundary_records


def train_tree(columns, **options):
    return rulewood.train(pl.DataFrame(columns), "y", holdout=0, **options)


def format_rule_texts(model):
    return [rule.text for rule in list_rules(model.body, model.schema)]


def compute_partition_loss(*groups):
    counts = [np.unique(group, return_counts=True)[1] for group in groups if len(group)]
    return -sum((group_counts * np.log(group_counts / group_counts.sum())).sum() for group_counts in counts)


def compute_model_loss(model):
    return -sum(
        count * math.log(count / sum(rule.counts))
        for rule in model.body.rules
        for count in rule.counts
        if count
    )


@pytest.mark.parametrize("seed", range(15))
def test_numeric_split_is_optimal(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, 12, 60).astype(float), rng.integers(0, 2 + seed % 3, 60)
    x[rng.random(60) < 0.2] = np.nan
    left_masks = [
        (x < cut) | (np.isnan(x) & with_missing) for cut in range(13) for with_missing in (True, False)
    ]
    model = train_tree({"x": x, "y": y}, max_depth=1, min_leaf=1, prune="none")
    assert compute_model_loss(model) == pytest.approx(
        min(compute_partition_loss(y[mask], y[~mask]) for mask in left_masks)
    )


@pytest.mark.parametrize("seed", range(15))
def test_category_split_is_optimal_over_all_subsets(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.choice([*"abcdef", "?"], 80), rng.integers(0, 2, 80)
    left_masks = [
        np.isin(x, subset) for size in range(1, 4) for subset in itertools.combinations("abcdef?", size)
    ]
    model = train_tree({"x": x, "y": y}, max_depth=1, min_leaf=1, prune="none")
    assert compute_model_loss(model) == pytest.approx(
        min(compute_partition_loss(y[mask], y[~mask]) for mask in left_masks)
    )


def test_exactly_one_rule_matches_and_counts_are_correct():
    loans = loan_applications(3000)
    model = rulewood.train(loans, "default", max_rules=60, prune="none", holdout=0)
    expected_counts = {rule.id: [0, 0] for rule in model.body.rules}
    for record in loans.to_dicts():
        (rule,) = find_matching_rules(model.body.rules, record)
        expected_counts[rule.id][record["default"] == "yes"] += 1
    assert expected_counts == {rule.id: list(rule.counts) for rule in model.body.rules}
    for base in loans.head(5).to_dicts():
        for record in generate_boundary_records(model, base):
            (rule,) = find_matching_rules(model.body.rules, record)
            assert model.predict_one(record).rules[0].id == rule.id
    assert model.scorer.matcher.branch_count == len(model.body.rules) - 1


@pytest.mark.parametrize(
    "pair", [(16777216.0, 16777217.0), (1e308, 1.7e308), (1.0, math.nextafter(1, 2)), (-1.7e308, 1.7e308)]
)
def test_close_and_extreme_numbers_are_separated(pair):
    model = train_tree({"x": pair, "y": ["a", "b"]})
    assert [model.predict_one({"x": x}).prediction for x in pair] == ["a", "b"]


def test_printed_threshold_equals_split_threshold():
    model = train_tree({"x": [1e-6, 2e-6, 3e-6, 4e-6], "y": list("aabb")})
    assert format_rule_texts(model) == ["IF (x < 3e-06 or missing) THEN y = a", "IF x >= 3e-06 THEN y = b"]


def test_missing_value_direction_is_learned():
    model = train_tree({"x": [1, 2, 3, 4, 8, None], "y": list("aaaabb")})
    assert format_rule_texts(model) == ["IF x < 6 THEN y = a", "IF (x >= 6 or missing) THEN y = b"]


def test_missingness_alone_can_split():
    model = train_tree({"x": [1, 1, None, None], "y": ["no", "no", "yes", "yes"]})
    assert sorted(format_rule_texts(model)) == [
        "IF x is missing THEN y = yes",
        "IF x is not missing THEN y = no",
    ]


def test_unseen_category_follows_largest_nonmissing_branch():
    model = train_tree({"home": ["own", "own", "own", "rent", *[None] * 6], "y": list("aaabbbbbbb")})
    assert model.predict_one({"home": None}).prediction == "b"
    answer = model.predict_one({"home": "boat"})
    assert (answer.prediction, answer.unseen) == ("a", ("home",))


def test_first_of_identical_columns_is_used():
    x, y = [1, 2, 3, 4], list("aabb")
    assert train_tree({"b": x, "a": x, "y": y}).body.feature_names == {"b"}


def test_split_that_changes_only_probabilities_is_kept():
    y = [1] * 150 + [0] * 350 + [1] * 10 + [0] * 490
    model = train_tree({"segment": ["a"] * 500 + ["b"] * 500, "y": y})
    rates = [model.predict_one({"segment": segment}).probabilities["1"] for segment in "ab"]
    assert rates == pytest.approx([0.3, 0.02], abs=0.01)


def test_integer_weights_equal_repeated_rows():
    loans = loan_applications(2000)
    weighted = loans.with_columns(w=1 + (pl.int_range(pl.len()) < 700).cast(int))
    options = {"max_rules": 20, "prune": "none", "holdout": 0}
    repeated = rulewood.train(pl.concat([loans, loans.head(700)]), "default", **options)
    assert rulewood.train(weighted, "default", weight="w", **options).body == repeated.body


@pytest.mark.parametrize("max_rules", [1, 2, 3, 32])
@pytest.mark.parametrize("prune", ["none", "validation"])
def test_max_rules_is_never_exceeded(max_rules, prune):
    model = rulewood.train(loan_applications(2000), "default", max_rules=max_rules, prune=prune, holdout=0)
    assert min(max_rules, 3) <= len(model.body.rules) <= max_rules


def test_validation_pruning_keeps_few_rules_on_noise():
    rng = np.random.default_rng(0)
    columns = {f"x{index}": rng.random(3000) for index in range(8)} | {"y": rng.integers(0, 2, 3000)}
    assert len(train_tree(columns).body.rules) <= 4


def test_70_000_categories_split_into_two_rules():
    shops = np.arange(420_000) % 70_000
    model = train_tree({"shop": pl.Series(shops).cast(str) + "s", "y": shops % 3 == 0}, prune="none")
    assert len(model.body.rules) == 2
    assert [model.predict_one({"shop": f"{shop}s"}).prediction for shop in (69_999, 69_998)] == [
        "true",
        "false",
    ]
