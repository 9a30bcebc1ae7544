"""Synthetic loans, and models of them for each hit policy."""

from dataclasses import replace

import rulewood
from rulewood.rules.conditions import CategorySet, Interval
from rulewood.rules.rule import PointScale, Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet
from rulewood.synthetic import loan_applications
from rulewood.training.background import ScoredSample, build_background
from rulewood.training.job import TrainingJob

LOANS = loan_applications(3000)


def train_model(algorithm="tree", table=LOANS, **options):
    return rulewood.train(table, "default", algorithm, **{"positive": "yes", "holdout": 0} | options)


def build_model(predictor, table=LOANS):
    dataset, _ = TrainingJob.from_options("tree", {"positive": "yes"}, []).read_dataset(table, "default")
    return replace(
        train_model(table=table),
        body=predictor,
        background=build_background(predictor, dataset, ScoredSample.from_predictor(predictor, dataset)),
    )


def build_scorecard():
    rules = [
        (540, []),
        (-35, [Interval("late_payments", 1)]),
        (-30, [Interval("amount", 15_000), Interval("income", high=40_000, matches_missing=True)]),
        (20, [CategorySet("housing", ("mortgage", "own"))]),
        (-25, [Interval("age", high=26), Interval("amount", 8000), CategorySet("housing", ("own",), True)]),
        (15, [Interval("income", 60_000)]),
    ]
    rules = (
        Rule(rule_id, tuple(conditions), points=points)
        for rule_id, (points, conditions) in enumerate(rules, start=1)
    )
    return build_model(RuleSet(HitPolicy.SUM, tuple(rules), scale=PointScale()))
