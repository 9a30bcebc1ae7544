"""A lending strategy over two models, and synthetic applications for it."""

from functools import cache

import polars as pl

import rulewood
from rulewood.synthetic import loan_applications

_ROW = pl.int_range(2000)
APPLICATIONS = loan_applications(2000).with_columns(
    (1950 + _ROW % 62).cast(pl.String).add("-05-01").alias("applicant.birth_date"),
    applied_on=pl.lit("2027-01-15"),
    debt=(_ROW * 37 % 200) * 100.0,
    tradelines=_ROW % 7,
    is_verified=_ROW % 50 > 0,
    employer=pl.lit("Acme"),
    region=pl.when(_ROW % 3 == 0).then(pl.lit("north")).otherwise(pl.lit("south")),
)
STRATEGY = """FLOW
FIELD applied_on date
FIELD applicant.birth_date date
FIELD income number WITH min = 0
FIELD debt number
FIELD tradelines number
FIELD is_verified boolean
FIELD employer text

LET years = years_between(applicant.birth_date, applied_on)
LET dti = debt / income

MODEL thin = thin_file@1 WHEN tradelines < 3
MODEL thick = thick_file@1 WHEN tradelines >= 3
LET pd = coalesce(thin.p_yes, thick.p_yes)

TABLE price unique
| pd          | income   || grade | apr   |
| [0..0.05)   | -        || "A"   | 0.079 |
| [0.05..0.2) | >= 40000 || "B"   | 0.119 |
| [0.05..0.2) | < 40000  || "C"   | 0.169 |
| [0.2..1]    | -        || "D"   | null  |

IF years < 18 THEN decline REASON K01 "Under the minimum age"
IF dti > 0.43 THEN decline REASON K02 "Debt is too high for income"
IF is_verified = false AND starts with(employer, "Ac") THEN refer
IF price.grade = D THEN decline
ELSE approve WITH limit = min(50000, floor(0.3 * income)), apr = price.apr

OUTPUT dti, pd
"""


@cache
def train_models():
    loans, options = loan_applications(3000), {"positive": "yes", "holdout": 0}
    return {
        "thin_file@1": rulewood.train(loans, "default", **options),
        "thick_file@1": rulewood.train(loans, "default", "scorecard", **options),
    }


def create_flow(text):
    return rulewood.from_flow(text, train_models() if "MODEL" in text else None)


def publish_strategy(store, text=STRATEGY, name="strategy"):
    """Publish the models unless the store has them, then the flow `text`, and return the flow."""
    for reference, model in () if store.versions() else train_models().items():
        store.publish(reference.partition("@")[0], model)
    flow = rulewood.from_flow(text, store.create_model_resolver(None))
    store.publish(name, flow, promote=True, force=True)
    return flow
