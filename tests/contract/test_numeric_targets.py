"""Contract tests of every registered algorithm with a numeric target."""

import polars as pl
import pytest
from sklearn.metrics import r2_score

import rulewood
from rulewood.core.learner import ALGORITHMS, get_learner_class
from rulewood.errors import RulewoodError
from rulewood.synthetic import loan_applications
from rulewood_service import Client, Server
from rulewood_store import Store
from tests.support.oracle import generate_boundary_records
from tests.support.public_data import require_public_data

REGRESSION_ALGORITHMS = [name for name in ALGORITHMS if get_learner_class(name).supports_regression]


def generate_credit_limits(row_count, seed):
    limit = (
        pl.col("income").fill_null(9000) / 4
        + 5000 * (pl.col("housing") == "own")
        - 900 * pl.col("late_payments")
    )
    return loan_applications(row_count, seed).with_columns(limit=limit + pl.col("age") % 7 * 100)


@pytest.mark.parametrize("algorithm", REGRESSION_ALGORITHMS)
def test_regression_value_round_trips_through_store_and_service(algorithm, tmp_path):
    model, test_table = (
        rulewood.train(generate_credit_limits(3000, 0), "limit", algorithm),
        generate_credit_limits(1000, 1),
    )
    predicted = model.predict(test_table)
    assert "prediction" not in predicted
    assert r2_score(test_table["limit"], predicted["value"]) > 0.7
    assert model.provenance.evaluation["r2"] > 0.7
    records = list(generate_boundary_records(model, test_table.row(0, named=True)))
    expected = model.predict(pl.DataFrame(records, infer_schema_length=None))["value"].to_list()
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish("limit", model)
        with Server(store, port=0, http_port=0) as server, Client(server.address) as client:
            assert [client.predict("limit", record).value for record in records] == expected


@pytest.mark.parametrize("algorithm", REGRESSION_ALGORITHMS)
@pytest.mark.parametrize("name", ["cpu", "autompg"])
def test_r2_exceeds_half_on_public_datasets(algorithm, name):
    path = require_public_data(f"regression/{name}.arff")
    target = rulewood.profile(path).columns[-1].name
    assert rulewood.train(path, target, algorithm).provenance.evaluation["r2"] > 0.5


@pytest.mark.parametrize("algorithm", sorted(ALGORITHMS.keys() - set(REGRESSION_ALGORITHMS)))
def test_classification_only_algorithms_reject_numeric_target(algorithm):
    with pytest.raises(RulewoodError, match="algorithm that supports regression"):
        rulewood.train(generate_credit_limits(300, 0), "limit", algorithm)
