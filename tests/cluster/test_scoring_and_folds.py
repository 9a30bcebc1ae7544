"""Tests of `predict`, `evaluate` and `compare` on two workers against local runs, with synthetic data."""

import os
import socket
import sys

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import rulewood
from rulewood.cluster.connection import ClusterError, connect_to_cluster
from rulewood.cluster.scoring import predict_to_folder
from rulewood.data import partitions
from rulewood.data.output import Output
from rulewood.errors import DataError, FieldError, OptionError
from rulewood.scoring import predict_to_file

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def address():
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    income, region = rng.normal(size=1200), rng.choice(["north", "south", "東"], 1200)
    bought = income + (region == "north") + rng.normal(size=1200) > 0.5
    return pl.DataFrame({"income": income, "region": region, "y": np.where(bought, "yes", "no")})


@pytest.fixture(scope="module")
def model(table):
    return rulewood.train(table, "y", positive="yes")


def write_partitions(frame, directory):
    directory.mkdir()
    (directory / "_SUCCESS").touch()
    for index, partition in enumerate(frame.iter_slices(100)):
        partition.write_parquet(directory / f"part-{index}.parquet")
    return directory


def test_partitions_cover_rows_in_order(table, tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "_MAX_PARTITION_ROWS", 40)
    directory = write_partitions(table, tmp_path / "in")
    table[100:200].select("y", "region", "income").write_parquet(directory / "part-1.parquet")
    table.clear().write_parquet(directory / "part-1b.parquet")
    actual = partitions.list_partitions(directory)
    assert max(partition.row_count for partition in actual) <= 40
    assert sum(partition.row_count for partition in actual) == table.height
    for partition in actual:
        assert_frame_equal(partition.read(), table.slice(partition.table_row_offset, partition.row_count))


def test_local_predict_reads_directory(table, model, tmp_path):
    assert_frame_equal(model.predict(write_partitions(table, tmp_path / "in")), model.predict(table))


@pytest.mark.parametrize(
    ("projection", "message"),
    [
        (pl.exclude("region"), "part-0.parquet has a column 'region', and part-3.parquet does not"),
        ([pl.all(), pl.lit(1).alias("age")], "part-3.parquet has a column 'age', and part-0"),
        (pl.all().cast(pl.String), "'income' is Float64 in part-0.parquet, but String in part-3.parquet"),
    ],
)
def test_schema_mismatch_error_names_files(table, model, tmp_path, projection, message):
    directory = write_partitions(table, tmp_path / "in")
    table.select(projection).write_parquet(directory / "part-3.parquet")
    for read_directory in (partitions.list_partitions, model.predict):
        with pytest.raises(DataError, match=message):
            read_directory(directory)


@pytest.mark.parametrize("row_count", [1200, 0])
def test_cluster_predictions_match_local_predictions(table, model, address, tmp_path, row_count):
    frame = table.with_columns(pl.col("region").replace("south", "west"), prediction=pl.lit(1)).head(
        row_count
    )
    directory = write_partitions(frame.rename({"income": " income"}), tmp_path / "in")
    frame.rename({"income": " income"}).clear().write_parquet(directory / "empty.parquet")
    expected = predict_to_file(model, directory, Output(tmp_path / "alone.parquet"), reasons=True)
    assert predict_to_folder(model, directory, tmp_path / "out", address, reasons=True) == expected
    assert len(expected.warnings) == (2 if row_count else 1)
    assert_frame_equal(pl.read_parquet(tmp_path / "out"), pl.read_parquet(tmp_path / "alone.parquet"))


def test_failed_job_reports_row_and_writes_no_files(table, model, address, tmp_path):
    incomes = table["income"].cast(pl.String).scatter(1150, "much")
    directory = write_partitions(table.with_columns(incomes), tmp_path / "in")
    with pytest.raises(FieldError, match="'income', row 1,151"):
        predict_to_folder(model, directory, tmp_path / "out", address)
    assert list(tmp_path.iterdir()) == [directory]


def test_column_is_out_of_range_only_if_it_is_in_every_partition(table, model, address, tmp_path):
    shifted = table.with_columns(pl.col("income") + 1000)
    with pytest.raises(FieldError, match="'income' is out of range in all 1,200 rows"):
        predict_to_folder(model, write_partitions(shifted, tmp_path / "all"), tmp_path / "out", address)
    directory = write_partitions(pl.concat([shifted, table[0]]), tmp_path / "most")
    (warning,) = predict_to_folder(model, directory, tmp_path / "out", address).warnings
    assert warning.startswith("1,200 rows hold a number far outside")


def test_existing_output_is_not_overwritten(table, model, address, tmp_path):
    directory = write_partitions(table, tmp_path / "in")
    with pytest.raises(DataError, match="already exists"):
        predict_to_folder(model, directory, directory, address)
    with pytest.raises(OptionError, match="inside the input"):
        predict_to_folder(model, directory, directory / "scored", address)
    assert_frame_equal(model.predict(directory), model.predict(table))
    with pytest.raises(OptionError, match="is a directory for Parquet parts"):
        predict_to_folder(model, directory, tmp_path / "out.csv", address)


@pytest.mark.parametrize("method", [{"folds": 7}, {"bootstrap": 3}])
def test_cluster_evaluate_matches_local_metrics(table, address, method):
    assert rulewood.evaluate(table, "y", scheduler=address, **method) == rulewood.evaluate(
        table, "y", **method
    )


def test_cluster_compare_matches_local_metrics(table, address):
    def compare_without_timings(**options):
        entries = rulewood.compare(table, "y", "tree,bayes", folds=3, **options)["algorithms"]
        return [entry | dict.fromkeys(["training_seconds", "rows_per_second", "growth"]) for entry in entries]

    actual = compare_without_timings(scheduler=address)
    assert len(actual) == 2
    assert actual == compare_without_timings()


def test_unexpected_task_error_raises_cluster_error(address):
    with (
        pytest.raises(ClusterError, match=r"on the cluster\. ValueError"),
        connect_to_cluster(address) as client,
    ):
        client.submit(int, "much").result()


def test_unreachable_scheduler_and_missing_extra_raise_cluster_error(table, monkeypatch):
    monkeypatch.setattr("rulewood.cluster.connection._CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        unreachable_address = f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"
        with pytest.raises(ClusterError, match="Cannot reach the Dask scheduler"):
            rulewood.evaluate(table, "y", scheduler=unreachable_address)
        with pytest.raises(ClusterError, match="unknown address scheme"):
            rulewood.evaluate(table, "y", scheduler=unreachable_address.replace("tcp", "http"))
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ClusterError, match=r"rulewood\[dask\]"):
        rulewood.compare(table, "y", scheduler="local")


def test_cli_scores_on_local_cluster(table, model, shell, tmp_path):
    write_partitions(table, tmp_path / "in")
    shell.run_command("train", "in", "--target", "y", "--name", "offer", "--positive", "yes")
    assert shell.run_json("predict", "offer", "in", "--output", "out", "--scheduler", "local")["rows"] == 1200
    assert_frame_equal(pl.read_parquet(tmp_path / "out"), table.hstack(model.predict(table)))


def test_scoring_completes_after_worker_crash(table, model, address, tmp_path):
    crash_marker = tmp_path / "died"

    class CrashPlugin(distributed.WorkerPlugin):
        def transition(self, key, start, finish, **_):
            if (
                finish == "executing"
                and any(tmp_path.glob(".*/part-000002.parquet"))
                and not crash_marker.exists()
            ):
                crash_marker.touch()
                os._exit(1)

    with connect_to_cluster(address) as client:
        client.register_plugin(CrashPlugin(), name="fatal")
        predict_to_folder(model, write_partitions(table, tmp_path / "in"), tmp_path / "out", address)
    assert crash_marker.exists()
    assert_frame_equal(pl.read_parquet(tmp_path / "out"), table.hstack(model.predict(table)))


def test_flow_on_nested_partitions_matches_local_run(table, model, address, tmp_path):
    text = """FLOW
FIELD account.opened_on date
FIELD account.name text
MODEL buyer = buyer@1 WHEN account.opened_on.year > 1971
IF buyer.p_yes > 0.5 THEN approve WITH greeting = "Dear " + account.name
ELSE decline
"""
    flow = rulewood.from_flow(text, {"buyer@1": model})
    accounts = pl.struct(opened_on=pl.int_range(pl.len()).cast(pl.Date), name="region")
    directory = write_partitions(table.with_columns(account=accounts), tmp_path / "in")
    predict_to_folder(flow, directory, tmp_path / "out", address)
    predict_to_file(flow, directory, Output(tmp_path / "expected.parquet"))
    assert_frame_equal(
        actual := pl.read_parquet(tmp_path / "out"), pl.read_parquet(tmp_path / "expected.parquet")
    )
    assert set(actual["decision"]) == {"approve", "decline", "refer"}
