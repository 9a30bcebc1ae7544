"""Synthetic loans with edge-case names and values for export tests."""

from functools import cache

import numpy as np
import polars as pl

import rulewood

HOSTILE_NAME = "o'dd\" `name` %s"
HOMES = ["own", "Own", "rent", "rént", "it's", "back\\slash", "x'); DROP TABLE t; --", "自有", "=1+1", "1"]
POLICY = """
FIELD channel category
IF age < 21 THEN decline WITH limit = 0
IF (income >= 90 or missing) AND home = own THEN approve WITH limit = 0.1, note = "it's \\\\ fine"
IF channel = staff THEN approve
BAND p_bad < 0.3 THEN approve WITH limit = 5000
BAND 0.3 <= p_bad <= 0.6 THEN refer
BAND p_bad > 0.6 THEN decline
"""


@cache
def generate_loans(row_count=1500):
    rng = np.random.default_rng(0)
    age, income = rng.integers(18, 70, row_count), rng.uniform(0, 100, row_count)
    home, coded_values = (
        rng.integers(0, len(HOMES), row_count),
        rng.choice([-9, -999, 0.1, 0.7, 3.3, 8], row_count),
    )
    is_missing = rng.random(row_count) < 0.1
    risk = (
        (35 - age) / 12
        + (50 - income) / 30
        + 2 * (home % 3 - 1)
        + 2 * (coded_values == -9)
        - (coded_values > 1)
        + is_missing
    )
    return pl.DataFrame(
        {
            "age": age.astype(float),
            "income": pl.Series(np.where(is_missing, np.nan, income)).fill_nan(None),
            "home": [HOMES[home_index] for home_index in home],
            HOSTILE_NAME: coded_values,
            "risk": np.where(risk + rng.normal(size=row_count) > 0, "bad", "good"),
        }
    )


@cache
def train_model(algorithm, target="risk", **options):
    default_options = {"special": [f"{HOSTILE_NAME}=-9"], "missing": ["-999", "unknown"], "holdout": 0}
    return rulewood.train(generate_loans(), target, algorithm, **default_options, **options)
