import polars as pl
import pytest

import rulewood
from rulewood.exchange.in_database import predict_in_database
from tests.support.databases import connect_autocommit


@pytest.mark.parametrize("server_name", ["mysql", "mariadb", "postgres"])
def test_single_precision_value_on_threshold_matches_predict(server_name, request):
    url = request.getfixturevalue(server_name).create_database()
    frame = pl.DataFrame({"dti": [0.6, 0.7] * 20, "bad": ["no", "yes"] * 20})
    model = rulewood.train(frame, "bad", "cart", positive="yes", holdout=0).with_policy(
        "IF dti >= 0.7 THEN refer\nCUTOFF probability 0.5"
    )
    column_type = "REAL" if server_name == "postgres" else "FLOAT"
    with connect_autocommit(url) as connection:
        connection.exec_driver_sql(f"CREATE TABLE loans (id INTEGER PRIMARY KEY, dti {column_type})")
        connection.exec_driver_sql("INSERT INTO loans VALUES (1, 0.6), (2, 0.7)")
        predict_in_database(model, url, url, "scored", table="loans")
        in_database = connection.exec_driver_sql("SELECT decision FROM scored ORDER BY id").scalars().all()
    assert in_database == model.predict(url, table="loans")["decision"].to_list() == ["approve", "refer"]
