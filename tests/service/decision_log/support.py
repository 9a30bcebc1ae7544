from contextlib import contextmanager
from functools import cache

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood_service.decision_log.settings import LogSettings
from rulewood_service.runtime.column_encoding import DictionaryColumn
from rulewood_service.runtime.limits import ServerLimits
from rulewood_service.runtime.prediction_service import PredictionService

on_sqlite = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
APPLICANT = {"age": 25.0, "debt": 0.9, "home": "rent"}


def generate_applicants(row_count, seed=0):
    """Generate synthetic applicants. A nonzero `seed` adds the category "boat", which training never sees."""
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "age": rng.integers(16, 70, row_count).astype(float),
            "debt": pl.Series(rng.random(row_count)).scatter(range(0, row_count, 9), None),
            "home": rng.choice(["own", "rent", "boat"] if seed else ["own", "rent"], row_count),
            "time": rng.random(row_count),
            "sex": rng.choice(["f", "m"], row_count),
        }
    )


@cache
def train_lending_model(age=35):
    """Train a tree with a policy on synthetic rows. `time` is an unused feature, and `sex` is protected."""
    is_bad = (pl.col("age") < age) & (pl.col("debt") > 0.3) | (pl.col("home") == "rent") & (
        pl.col("debt") > 0.6
    )
    table = generate_applicants(800).with_columns(
        risk=pl.when(is_bad).then(pl.lit("bad")).otherwise(pl.lit("good"))
    )
    model = rulewood.train(table, target="risk", positive="bad", protected=["sex"], max_rules=6)
    assert {feature.name for feature in model.inputs} == APPLICANT.keys()
    return model.with_policy(
        "IF age < 18 THEN decline\nBAND p_bad < 0.5 THEN approve WITH limit = 500\n"
        "BAND p_bad >= 0.5 THEN decline"
    )


@contextmanager
def start_service(store, journal, sync=True):
    """Yield a `PredictionService`, which ships all its journal entries when the block exits."""
    with PredictionService(store, ServerLimits(), LogSettings(journal and str(journal), sync)) as service:
        service.registry.refresh_aliases()
        yield service
        service.log.flush()


def send_prediction(service, record=APPLICANT, request_id="", model="credit"):
    (prediction,) = service.predict_records(
        [service.create_request(model, "", record, request_id, None, False)]
    )
    if isinstance(prediction, Exception):
        raise prediction
    service.log.flush()
    return prediction


def send_tensor_batch(service, table, request_id="", model="credit"):
    """Score `table` as one tensor batch, and return the batch ID."""
    fields = {}
    for column in table:
        fields[column.name] = column.to_numpy()
        if column.dtype == pl.String:
            values, indexes = np.unique(column.to_numpy(), return_inverse=True)
            fields[column.name] = DictionaryColumn(values.tolist(), indexes)
    batch = service.predict_columns(service.resolve_route(model), fields, table.height, request_id)
    service.log.flush()
    return batch.batch_id
