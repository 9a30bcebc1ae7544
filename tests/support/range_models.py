"""A model of synthetic loans with known training ranges, and records at and beyond their limits."""

import math
from functools import cache

import numpy as np
import polars as pl

import rulewood

POLICY = "IF age < 18 THEN decline\nIF age >= 60 AND term >= 12 THEN approve\nCUTOFF probability 0.5\n"
_CASES = [  # The allowed ranges are 0 to 120 for age, 0 to 2 for utilisation, and 0 to 60 for term.
    ((50, 0.1, 12), "approve", None),
    ((120, 0.1, 12), "approve", None),
    ((math.nextafter(120, math.inf), 0.1, 12), "refer", "age"),
    ((400, 0.1, 12), "refer", "age"),
    ((50, 0, 0), "approve", None),
    ((50, -0.01, 12), "refer", "utilisation"),
    ((50, -3, 12), "refer", "utilisation"),
    ((50, -9, 12), "approve", None),
    ((50, 0.1, 61), "refer", "term"),
    ((400, -3, 12), "refer", "age, utilisation"),
    ((-31, 0.1, 12), "decline", "age"),
]
CASES = pl.DataFrame(
    [case[0] for case in _CASES], dict.fromkeys(["age", "utilisation", "term"], pl.Float64), orient="row"
)
EXPECTED_DECISIONS, EXPECTED_FLAGS = [case[1] for case in _CASES], [case[2] for case in _CASES]


def generate_loans():
    rng, row_count = np.random.default_rng(0), 2000
    age, utilisation = rng.integers(20, 71, row_count), rng.integers(0, 21, row_count) / 20
    utilisation[::10] = -9
    bad = np.where((age < 30) | (utilisation > 0.8), "yes", "no")
    term = rng.choice([12, 24, 36], row_count)
    return pl.DataFrame({"age": age, "utilisation": utilisation, "term": term, "bad": bad})


@cache
def train_range_model(algorithm="tree", **options):
    """Train a model whose policy also tests `term`, a protected column."""
    options |= {"positive": "yes", "special": "utilisation=-9", "protected": "term", "holdout": 0}
    return rulewood.train(generate_loans(), "bad", algorithm, **options).with_policy(POLICY)
