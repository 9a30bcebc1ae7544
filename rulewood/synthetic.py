"""Synthetic loan applications for the demo and for examples. No row describes a real person."""

import numpy as np
import polars as pl

_HOUSING_RISK = {"own": -0.5, "mortgage": -0.2, "rent": 0.4, "family": 0.2}
_PURPOSE_RISK = {"car": -0.2, "home": -0.3, "education": 0.0, "business": 0.5, "consolidation": 0.6}


def loan_applications(rows: int, seed: int = 0) -> pl.DataFrame:
    """Generate a table of synthetic loan applications.

    Args:
        rows: The number of rows.
        seed: The random seed. The same `rows` and `seed` give the same table.

    Returns:
        A Polars DataFrame with the features `age`, `income`, `amount`, `years_employed`, `late_payments`,
        `housing` and `purpose`, and the target `default`, which is "yes" in about 20% of rows. `income` is
        null in about 5%.
    """
    rng = np.random.default_rng(seed)
    age = (18 + rng.gamma(3, 7, rows)).clip(max=80).astype(int)
    income = (rng.lognormal(10.3, 0.45, rows) * (1 + age / 100)).round(-2)
    amount = rng.lognormal(9.2, 0.7, rows).round(-2)
    years_employed = (rng.random(rows) ** 2 * (age - 18)).round()
    late_payments = rng.negative_binomial(0.6, 0.5, rows)
    housing, purpose = (
        rng.integers(len(_HOUSING_RISK), size=rows),
        rng.integers(len(_PURPOSE_RISK), size=rows),
    )
    is_income_missing = rng.random(rows) < 0.05
    log_odds = (
        -3.1
        + 2.8 * (amount / income).clip(max=1.2)
        + 0.7 * late_payments.clip(max=4)
        + 0.9 * ((age < 26) & (years_employed < 2))
        + 0.9 * is_income_missing
        + np.take(list(_HOUSING_RISK.values()), housing)
        + np.take(list(_PURPOSE_RISK.values()), purpose)
    )
    return pl.DataFrame(
        {
            "age": age,
            "income": pl.Series(np.where(is_income_missing, np.nan, income), nan_to_null=True).cast(pl.Int64),
            "amount": amount.astype(int),
            "years_employed": years_employed.astype(int),
            "late_payments": late_payments,
            "housing": pl.Series(list(_HOUSING_RISK)).gather(housing),
            "purpose": pl.Series(list(_PURPOSE_RISK)).gather(purpose),
            "default": pl.Series(["no", "yes"]).gather((rng.logistic(size=rows) < log_odds).astype(int)),
        }
    )
