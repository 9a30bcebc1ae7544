from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss

import rulewood
from rulewood.core.tracing import use_trace_listener
from rulewood.prism.learner import PrismLearner
from rulewood.rules.language.formatting import format_rules
from rulewood.rules.ruleset import HitPolicy
from rulewood.synthetic import loan_applications
from rulewood.training.job import TrainingJob
from tests.support.encoded import MIXED, build_dataset, generate_mixed_block
from tests.support.public_data import require_public_data
from tests.support.textbook import COMPUTER, NOTEBOOK, parse_table

FEATURE_NAMES = "年齡", "婚姻", "收入"
CUTS = {"年齡": [30], "收入": [30, 50]}


def train_prism(data, target, **options):
    return rulewood.train(data, target, "prism", holdout=0, **options)


def format_rule_texts(model):
    return format_rules(model.body.rules, model.schema)


def is_perfect_fit(rules):
    return all(np.count_nonzero(rule.counts) == 1 for rule in rules[:-1]) and not any(rules[-1].counts)


def iter_reference_rules(rows, label):
    """Yield the rules that textbook PRISM learns for `label` from `rows` of (values, class) pairs."""
    while any(row_label == label for _, row_label in rows):
        covered, rule = rows, []
        while any(row_label != label for _, row_label in covered):
            scores = {}
            for index, value in sorted({pair for values, _ in covered for pair in enumerate(values)}):
                matches = [row_label == label for values, row_label in covered if values[index] == value]
                if len(matches) < len(covered):
                    scores[index, value] = sum(matches) / len(matches), sum(matches)
            index, value = max(scores, key=scores.get)
            rule.append((f"x{index}", (value,)))
            covered = [row for row in covered if row[0][index] == value]
        yield rule
        rows = [row for row in rows if row not in covered]


@pytest.mark.parametrize("seed", range(5))
def test_pure_rules_match_reference_prism(seed):
    rng = np.random.default_rng(seed)
    values = np.unique(rng.choice(["a", "b", "c"], (60, 4)), axis=0).tolist()
    classes = rng.choice(["p", "q", "r"], len(values)).tolist()
    frame = pl.DataFrame(values, [f"x{index}" for index in range(4)], orient="row").with_columns(
        y=pl.Series(classes)
    )
    rows = list(zip(values, classes, strict=True))
    expected = [
        rule for label in sorted("pqr", key=classes.count) for rule in iter_reference_rules(rows, label)
    ]
    rules = train_prism(frame, "y", stop="pure").body.rules
    assert [[(condition.feature, condition.values) for condition in rule.conditions] for rule in rules] == [
        *expected,
        [],
    ]


def test_contact_lenses_gives_nine_rules_that_fit_every_row():
    model = train_prism(require_public_data("classic/contact-lenses.arff"), "contact-lenses")
    assert model.body.hit_policy is HitPolicy.FIRST
    assert len(model.body.rules) == 9 + 1
    assert is_perfect_fit(model.body.rules)
    assert "IF tear-prod-rate = reduced THEN contact-lenses = none" in format_rule_texts(model)
    assert all(np.argmax(rule.counts) == np.argmax(rule.probabilities) for rule in model.body.rules[:-1])


def test_textbook_tables_are_fitted_with_rules_on_raw_values():
    assert is_perfect_fit(train_prism(parse_table(COMPUTER), "buys_computer").body.rules)
    model = train_prism(parse_table(NOTEBOOK), "購買筆記型電腦", discretize=CUTS)
    assert format_rule_texts(model)[:2] == [
        "IF 婚姻 = 單身 AND 年齡 >= 30 THEN 購買筆記型電腦 = 是",
        "IF 收入 >= 50 AND 婚姻 = 已婚 THEN 購買筆記型電腦 = 是",
    ]
    assert is_perfect_fit(model.body.rules)


def test_trace_matches_worked_example():
    steps = []
    job = TrainingJob.from_options("prism", {"discretize": CUTS})
    with use_trace_listener(steps.append):
        job.learner.fit(job.read_dataset(parse_table(NOTEBOOK), "購買筆記型電腦")[0])
    first_step = steps[0]
    assert (first_step.path, first_step.measure, first_step.counts) == ("", "log2 P(是)", {"否": 12, "是": 4})
    impurities = {
        name: [candidate.impurity for candidate in first_step.candidates if candidate.feature == name]
        for name in FEATURE_NAMES
    }
    assert impurities["年齡"] == pytest.approx([-2.5850, -1.7370], abs=5e-5)
    assert impurities["婚姻"] == pytest.approx([-1.2224, -3.1699], abs=5e-5)
    assert impurities["收入"] == pytest.approx([-2.5850, -1.8074, -1.5850], abs=5e-5)
    assert [candidate.branches for candidate in first_step.candidates if candidate.chosen] == [
        ("婚姻 = 單身",)
    ]
    assert (steps[1].path, steps[1].rows) == ("婚姻 = 單身", 7)


def test_special_codes_and_missing_are_distinct_values():
    values = [-9] * 30 + [np.nan] * 30 + list(range(-40, -10)) + list(range(30))
    dataset = build_dataset([values], [0] * 30 + [1] * 30 + [2] * 30 + [3] * 30, MIXED[1:2])
    rules = PrismLearner(stop="pure").fit(dataset).rules
    assert is_perfect_fit(rules)
    assert format_rules(rules[:2], dataset.schema) == [
        "IF coded = -9 THEN y = c0",
        "IF coded is missing THEN y = c1",
    ]


def test_significance_stop_prevents_overfitting_noise():
    train_table, test_table = loan_applications(3000), loan_applications(3000, 1)
    significant_model, pure_model = (
        train_prism(train_table, "default"),
        train_prism(train_table, "default", stop="pure"),
    )
    assert len(significant_model.body.rules) < len(pure_model.body.rules) / 10
    losses = [
        log_loss(test_table["default"], model.predict(test_table)["p_yes"])
        for model in (significant_model, pure_model)
    ]
    assert losses[0] < 0.9 * losses[1]
    assert (
        len(train_prism(train_table.with_columns(pl.col("default").shuffle(seed=0)), "default").body.rules)
        <= 2
    )


@pytest.mark.parametrize("stop", ["significant", "pure"])
@pytest.mark.parametrize("max_rules", [1, 3, 8])
def test_max_rules_includes_default_rule(max_rules, stop):
    rules = train_prism(loan_applications(3000), "default", max_rules=max_rules, stop=stop).body.rules
    assert len(rules) == max_rules
    assert not rules[-1].conditions
    assert sum(sum(rule.counts) for rule in rules) == 3000


@pytest.mark.parametrize("stop", ["significant", "pure"])
def test_integer_weights_equal_repeated_rows(stop):
    rng = np.random.default_rng(0)
    block, weights = generate_mixed_block(rng, 300, 0.1), rng.integers(1, 4, 300)
    classes = ((block[0] > 0) ^ (rng.random(300) < 0.2)).astype(int)
    weighted, learner = build_dataset(block, classes, MIXED, weights), PrismLearner(stop=stop)
    repeated = build_dataset(block.repeat(weights, axis=1), classes.repeat(weights), MIXED)
    assert learner.fit(weighted) == learner.fit(repeated)
    assert len(learner.fit(replace(weighted, table_weights=weights / 0.7)).rules) > 1


def test_conflicting_rows_predict_majority_class():
    model = train_prism(pl.DataFrame({"x": list("aaabbbbb"), "y": list("ppqqqqqq")}), "y")
    assert [model.predict_one({"x": x}).prediction for x in "ab"] == ["p", "q"]
