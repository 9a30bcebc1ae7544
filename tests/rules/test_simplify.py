import numpy as np
import pytest

from rulewood.core.dataset import Dataset
from rulewood.core.schema import Feature, Schema
from rulewood.errors import OptionError
from rulewood.evaluation.outcomes import score_rows
from rulewood.rules.conditions import Interval
from rulewood.rules.language.formatting import format_rules
from rulewood.rules.rule import Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet
from rulewood.rules.simplify import simplified
from rulewood.trees.histogram.learner import TreeLearner
from tests.support.encoded import MIXED, build_dataset, generate_mixed_block

NO, YES = (0.9, 0.1), (0.1, 0.9)


def build_rule_set(*rules):
    return RuleSet(HitPolicy.UNIQUE, tuple(Rule(rule_id, *rule) for rule_id, rule in enumerate(rules, 1)))


def compute_accuracy(rules, dataset):
    return np.mean(score_rows(rules, dataset).probabilities.argmax(axis=0) == dataset.class_indexes)


def test_redundant_conditions_bounds_and_rules_are_removed():
    columns = np.random.default_rng(0).random((2, 500))
    dataset = build_dataset(columns, (columns[0] >= 0.7).astype(int))
    rules = build_rule_set(
        ((Interval("x0", high=0.7),), NO),
        ((Interval("x0", 0.7, 0.9), Interval("x1", high=0.5)), YES),
        ((Interval("x0", 0.7, 0.9), Interval("x1", 0.5)), YES),
        ((Interval("x0", 0.9),), YES),
    )
    simplified_rules = simplified(rules, dataset)
    assert simplified_rules.hit_policy is HitPolicy.FIRST
    assert format_rules(simplified_rules.rules, dataset.schema) == [
        "IF x0 >= 0.7 THEN y = c1",
        "IF always THEN y = c0",
    ]
    assert [rule.counts for rule in simplified_rules.rules] == [
        (0, dataset.class_indexes.sum()),
        (500 - dataset.class_indexes.sum(), 0),
    ]


def test_overfitted_tree_becomes_smaller_and_more_accurate():
    def generate_noisy_dataset(seed):
        rng = np.random.default_rng(seed)
        block = generate_mixed_block(rng, 3000, 0.05)
        true_labels = (block[0] > 2) & (block[2] == 1) | (block[1] == -9) & (block[3] < 2)
        return build_dataset(block, (true_labels ^ (rng.random(3000) < 0.15)).astype(int), MIXED)

    tree = TreeLearner(prune="none", min_leaf=1).fit(generate_noisy_dataset(0))
    simplified_rules = simplified(tree, generate_noisy_dataset(0))
    assert len(simplified_rules.rules) < len(tree.rules) / 5
    assert (
        compute_accuracy(simplified_rules, generate_noisy_dataset(1))
        > compute_accuracy(tree, generate_noisy_dataset(1)) + 0.03
    )


def test_integer_weights_equal_repeated_rows():
    rng = np.random.default_rng(1)
    block, weights = generate_mixed_block(rng, 400, 0.1), rng.integers(1, 4, 400)
    classes = ((block[0] > 0) ^ (rng.random(400) < 0.2)).astype(int)
    weighted = build_dataset(block, classes, MIXED, weights)
    repeated = build_dataset(block.repeat(weights, axis=1), classes.repeat(weights), MIXED)
    tree = TreeLearner(prune="none").fit(weighted)
    assert simplified(tree, weighted) == simplified(tree, repeated)


def test_rules_that_differ_only_in_rare_class_probability_are_kept():
    dataset = build_dataset([[0] * 100 + [1] * 100], [1] * 2 + [0] * 98 + [1] * 30 + [0] * 70)
    rules = build_rule_set(((Interval("x0", high=1),), (0.98, 0.02)), ((Interval("x0", 1),), (0.7, 0.3)))
    risks = sorted(rule.probabilities[1] for rule in simplified(rules, dataset).rules)
    assert risks == pytest.approx([0.02, 0.3], abs=0.01)


def test_single_default_rule_is_kept_and_regression_is_rejected():
    dataset = build_dataset([[0, 1, 2]], [0, 0, 1])
    assert [rule.counts for rule in simplified(build_rule_set(((), NO)), dataset).rules] == [(2, 1)]
    regression_dataset = Dataset(
        Schema((Feature("x0"),), Feature("y")), dataset.table_columns, dataset.table_target
    )
    with pytest.raises(OptionError, match="predict a class"):
        simplified(build_rule_set(((), (), 1.0)), regression_dataset)
