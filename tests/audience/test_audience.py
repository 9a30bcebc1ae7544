# ruff: noqa: F811
import os
import sqlite3
from functools import cache

import nanoarrow
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import rulewood
from rulewood import choose_audience
from rulewood.audience.key_hash import HASH_MODULUS, KeyHasher
from rulewood.data import table as tables
from rulewood.data.output import Output
from rulewood.exchange.in_database import predict_in_database
from rulewood.exchange.rule_file import from_rules
from rulewood.exchange.sql import DIALECTS
from rulewood.synthetic import loan_applications
from rulewood_store import Store
from tests.exchange.conftest import database  # noqa: F401
from tests.support.databases import connect_autocommit
from tests.support.public_data import require_public_data


@cache
def train_model(algorithm="tree"):
    options = {} if algorithm == "bayes" else {"max_rules": 6}
    return rulewood.train(loan_applications(2000), "default", algorithm, positive="yes", **options)


def generate_customers(row_count=600):
    prefixes = ["", "a", "A", "é", "客户", "😀", "o'\\%"]
    keys = [f"{prefixes[index % 7]}{index // 7}" for index in range(row_count)]
    return loan_applications(row_count, seed=1).with_columns(id=pl.Series(keys))


def test_sql_matches_audience_on_bank_dataset(postgres, tmp_path):
    bank = pl.read_csv(require_public_data("credit/bank-full.csv.gz"), separator=";")
    model = rulewood.train(bank, "y", positive="yes", max_rules=8)
    bank, url = bank.with_row_index("id"), postgres.create_database()
    Output(url, "bank").write([bank])
    options = {"top": 25_000, "key": "id", "control": 0.1, "sql": tmp_path / "q.sql", "table": "bank"}
    audience = choose_audience(model, url, suppress=bank[::50], **options).people
    boundary_propensity = audience["propensity"][-1]
    selected_tie_count = (audience["propensity"] == boundary_propensity).sum()
    assert 1000 < selected_tie_count < (model.predict(bank)["p_yes"] == boundary_propensity).sum() - 2000
    with connect_autocommit(url) as connection:
        actual = connection.connection.cursor().execute((tmp_path / "q.sql").read_text()).fetchall()
    assert actual == audience.select("id", "propensity", "group").rows()
    assert len(actual) == 25_000
    assert (audience["id"] % 50 != 0).all()
    assert 2300 < (audience["group"] == "control").sum() < 2700


@pytest.mark.parametrize("algorithm", ["tree", "scorecard"])
def test_sql_matches_audience_in_every_dialect(database, algorithm, tmp_path):
    (dialect, cursor), frame = database, generate_customers()
    text_type = "VARCHAR(99) CHARACTER SET utf8mb4" if dialect == "mysql" else "TEXT"
    columns = (
        f"{DIALECTS[dialect].quote_identifier(column.name)} "
        f"{text_type if column.dtype == pl.String else 'INT'}"
        for column in frame
    )
    cursor.execute(f"CREATE TABLE data ({', '.join(columns)})")
    placeholders = f"({', '.join(['?' if dialect in ('sqlite', 'duckdb') else '%s'] * frame.width)})"
    values = [value for row in frame.reverse().rows() for value in row]
    cursor.execute(f"INSERT INTO data VALUES {', '.join([placeholders] * frame.height)}", values)
    options = {"share": 0.5, "key": "id", "control": 0.3, "seed": 5, "dialect": dialect}
    audience = choose_audience(
        train_model(algorithm), frame, suppress=frame[::10], sql=tmp_path / "q.sql", **options
    ).people
    cursor.execute((tmp_path / "q.sql").read_text("utf-8"))
    assert [(key, group) for key, _, group in cursor.fetchall()] == audience.select("id", "group").rows()
    assert audience.height == 270


@pytest.mark.parametrize("algorithm", ["tree", "scorecard", "bayes"])
def test_summary_metrics_match_numpy(algorithm, monkeypatch):
    monkeypatch.setattr(tables, "_CELLS_PER_BATCH", 900)
    model, frame = train_model(algorithm), generate_customers()
    probabilities = np.sort(model.predict(frame)["p_yes"].to_numpy())[::-1]
    assert choose_audience(model, frame, top=40).people["propensity"].to_list() == list(probabilities[:40])
    summary, profitable_probabilities = (
        choose_audience(model, frame, cost=3, value=10).summary,
        probabilities[probabilities > 0.3],
    )
    assert (
        summary.reach
        == len(profitable_probabilities)
        == sum(segment.customer_count for segment in summary.segments)
    )
    assert summary.expected_profit == pytest.approx((10 * profitable_probabilities - 3).sum())
    assert summary.lift == pytest.approx(profitable_probabilities.mean() / probabilities.mean())
    assert summary.gains[50][1] == pytest.approx(probabilities[:300].sum() / probabilities.sum(), abs=1e-3)
    assert choose_audience(model, frame, cost=2, value=1).people.is_empty()
    assert choose_audience(model, frame.clear(), top=1, key="id").people.is_empty()


def test_hashes_of_consecutive_keys_are_uniform_and_independent():
    keys = pl.int_range(40_000, eager=True).cast(pl.String)
    hashes = [
        KeyHasher(*arguments).hash_keys(keys) / HASH_MODULUS
        for arguments in [(0, "ties"), (1, "ties"), (0, "control")]
    ]
    baselines = [np.roll(hashes[0], 1), np.arange(len(keys))]
    assert np.abs(np.corrcoef([*hashes, *baselines]) - np.eye(5)).max() < 0.02
    assert np.abs(np.histogram(hashes[0], 10)[0] - 4000).max() < 250


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (["a", "b", " a"], {"key": "id"}, "'a' in more than one row"),
        (["a", None, "c"], {"key": "id"}, "missing in row 2"),
        ([1.5, 2.0, 3.0], {"key": "id", "sql": "q.sql"}, "text or integers"),
        ([1, 2, 3], {"sql": "q.sql"}, "needs `key`"),
        ([1, 2, 3], {"key": "id", "suppress": pl.DataFrame({"7": [8]})}, "needs a column 'id'"),
        ([1, 2, 3], {"cost": 1}, "go together"),
    ],
)
def test_invalid_input_raises_and_writes_no_files(ids, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = generate_customers(3).with_columns(id=pl.Series(ids))
    with pytest.raises(rulewood.RulewoodError, match=message):
        choose_audience(train_model(), frame, "list.csv", top=1, report="page.html", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data_key", "suppressed_key"),
    [
        ("007", "7"),
        ("7", "007"),
        ("007", "'007"),
        ("1040", "1040.0"),
        ("1000", "1,000"),
        ("+44 20 7946", "44207946"),
        ("Ann@example.org", "ann@example.org"),
        ("c7", "c7\u200b"),
        ("7", "C-7"),
        ("C-0007", "7"),
        ("C-0007", "c7"),
        ("1234567890123456", "1.23457E+15"),
    ],
)
def test_suppressed_key_in_different_format_raises(data_key, suppressed_key, tmp_path):
    frame = generate_customers(3).with_columns(id=pl.Series(["12", data_key, "13"]))
    options = {"output": tmp_path / "list.csv", "top": 3, "key": "id"}
    with pytest.raises(rulewood.RulewoodError, match="suppression list has"):
        choose_audience(
            train_model(), frame, suppress=pl.DataFrame({"id": ["12", suppressed_key]}), **options
        )
    assert not list(tmp_path.iterdir())
    exact_keys = pl.DataFrame({"id": ["12", data_key, "99"]})
    assert choose_audience(train_model(), frame, suppress=exact_keys, **options).people["id"].to_list() == [
        "13"
    ]


def test_key_prefixes_are_distinct_only_if_data_has_multiple_prefixes():
    def select_ids(*ids):
        frame = generate_customers(3).with_columns(id=pl.Series(ids))
        suppression_list = pl.DataFrame({"id": ["C-1", "CUST7"]})
        return sorted(
            choose_audience(train_model(), frame, suppress=suppression_list, top=3, key="id").people["id"]
        )

    assert select_ids("C-1", "B-2", "C-7") == ["B-2", "C-7"]
    assert select_ids("al", "bo7", "cy") == ["al", "bo7", "cy"]
    with pytest.raises(rulewood.RulewoodError, match="'CUST7' where the data has 'C-7'"):
        select_ids("C-1", "C-2", "C-7")


def test_cli_applies_every_suppression_list(shell):
    url, frame = f"sqlite:///{shell.directory / 'shop.db'}", generate_customers(8)
    Output(url, "people").write([frame])
    Output(url, "moved").write([frame[:2]])
    frame[2:4].write_csv(shell.directory / "a.csv")
    frame[3:6].write_csv(shell.directory / "b.csv")
    with Store(f"sqlite:///{shell.directory / 'rulewood.db'}") as store:
        store.publish("offer", train_model())
    options = "--table people --top 8 --key id --suppress a.csv --suppress b.csv --suppress-table moved"
    shell.run_command("audience", "offer", url, *options.split(), "--output", "list.csv")
    assert set(pl.read_csv(shell.directory / "list.csv")["id"]) == set(frame[6:]["id"])


def test_selection_without_key_is_independent_of_row_order():
    frame = generate_customers().drop("id")
    expected, actual = (
        choose_audience(train_model(), table, top=250, control=0.3) for table in (frame, frame.reverse())
    )
    assert_frame_equal(expected.people, actual.people)
    duplicates = choose_audience(train_model(), frame[[0] * 1000], top=1000, control=0.3)
    assert 250 < duplicates.summary.control_count < 350


def test_sql_raises_on_number_that_database_cannot_parse(tmp_path):
    url, name = (
        f"sqlite:///{tmp_path / 'shop.db'}",
        next(feature.name for feature in train_model().inputs if feature.is_numeric),
    )
    Output(url, "people").write([generate_customers(1).with_columns(pl.Series(name, ["$1,200.50"]))])
    choose_audience(train_model(), url, table="people", top=1, key="id", sql=tmp_path / "q.sql")
    with connect_autocommit(url) as connection, pytest.raises(sqlite3.Error, match=name):
        connection.connection.execute((tmp_path / "q.sql").read_text()).fetchall()


def test_empty_suppression_list_warns():
    customers = generate_customers(9)
    summary = choose_audience(train_model(), customers, suppress=customers.clear(), top=1, key="id").summary
    assert "no keys" in summary.warnings[0]


def test_output_cannot_overwrite_input_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"sqlite:///{tmp_path / 'shop.db'}"
    Output(url, "people").write([generate_customers(9)])
    for name in ("people", "main.People"):
        with pytest.raises(rulewood.RulewoodError, match="would replace an input table"):
            choose_audience(
                train_model(), url, Output("sqlite:///shop.db", name, True), table="people", top=1
            )
    choose_audience(train_model(), url, Output(url, "chosen_people", True), table="people", top=1)
    assert choose_audience(train_model(), url, table="people", top=1).summary.row_count == 9


def test_output_cannot_overwrite_table_used_by_query_view_or_suppression_list(store_url):
    for name in ("all people", "gone", "people"):
        Output(store_url, name).write([generate_customers(9)])
    quoted_name = "`all people`" if store_url.startswith(("mariadb", "mysql")) else '"all people"'
    with connect_autocommit(store_url) as connection:
        connection.exec_driver_sql(f"CREATE VIEW adults AS SELECT * FROM {quoted_name}")
        connection.exec_driver_sql("CREATE VIEW active AS SELECT * FROM adults")

    def write_audience(name, **options):
        return choose_audience(
            train_model(), store_url, Output(store_url, name, True), top=1, key="id", **options
        )

    for source_options in (
        {"table": "active"},
        {"query": "SELECT * FROM active"},
        {"query": f"SELECT * FROM{quoted_name}"},
    ):
        with pytest.raises(rulewood.RulewoodError, match="would replace an input table"):
            write_audience("all people", **source_options)
    with pytest.raises(rulewood.RulewoodError, match="would replace an input table"):
        write_audience("gone", table="people", suppress_table="gone")
    assert write_audience("gone", query="SELECT * FROM active").summary.row_count == 9


@pytest.mark.parametrize("references", ["balanced", "condensed"])
def test_positive_class_and_unbiased_base_rate_are_required(references):
    biased_model = rulewood.train(
        loan_applications(200), "default", "mbr", positive="yes", references=references
    )
    with pytest.raises(rulewood.RulewoodError, match="base rate"):
        choose_audience(biased_model, generate_customers(), top=1)
    with pytest.raises(rulewood.RulewoodError, match="`favorable`"):
        choose_audience(rulewood.train(loan_applications(200), "default"), generate_customers(), top=1)


def test_cluster_matches_local_selection_after_worker_crash(tmp_path):
    distributed, crash_marker = pytest.importorskip("distributed"), tmp_path / ".died"
    frame = generate_customers(3000).cast({"housing": pl.Categorical})
    for index, partition in enumerate(frame.iter_slices(300)):
        partition.write_parquet(tmp_path / f"{index}.parquet")

    class CrashPlugin(distributed.WorkerPlugin):
        started_count = 0

        def transition(self, key, start, finish, **_):
            self.started_count += finish == "executing"
            if self.started_count == 4 and not crash_marker.exists():
                crash_marker.touch()
                os._exit(1)

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster:
        with distributed.Client(cluster) as client:
            client.register_plugin(CrashPlugin())
        for options in ({"share": 0.3, "key": "id", "control": 0.2, "suppress": frame[::9]}, {"top": 700}):
            actual = choose_audience(train_model(), tmp_path, scheduler=cluster.scheduler_address, **options)
            expected = choose_audience(train_model(), frame, **options)
            assert crash_marker.exists()
            assert_frame_equal(actual.people, expected.people, check_exact=True)
            assert actual.summary == expected.summary


def test_in_database_scoring_matches_predict(store_url):
    model, frame = train_model(), generate_customers().with_row_index("n")
    Output(store_url, "people").write([frame])
    for replace in (False, True):
        assert (
            predict_in_database(model, store_url, store_url, "scored", replace, table="people").row_count
            == 600
        )
    with pytest.raises(rulewood.RulewoodError, match="already a table"):
        predict_in_database(model, store_url, store_url, "scored", table="people")
    with pytest.raises(rulewood.RulewoodError, match="same URL"):
        predict_in_database(model, store_url, "sqlite:///other.db", "scored", table="people")
    with connect_autocommit(store_url) as connection:
        actual = connection.exec_driver_sql(
            "SELECT prediction, p_yes, rule FROM scored ORDER BY n"
        ).fetchall()
    assert actual == model.predict(frame).select("prediction", "p_yes", "rule").rows()


def test_database_error_preserves_existing_table(tmp_path):
    url = f"sqlite:///{tmp_path / 'shop.db'}"
    Output(url, "people").write([generate_customers()])
    Output(url, "scored").write([pl.DataFrame({"kept": [1]})])
    connection = sqlite3.connect(tmp_path / "shop.db")
    connection.execute("CREATE VIEW faulty AS SELECT *, JSON(IIF(rowid > 99, '{', '1')) FROM people")
    with pytest.raises(rulewood.RulewoodError, match="malformed JSON"):
        predict_in_database(train_model(), url, url, "scored", True, table="faulty")
    assert connection.execute("SELECT * FROM scored").fetchall() == [(1,)]
    assert connection.execute("SELECT COUNT(*) FROM sqlite_master WHERE type <> 'trigger'").fetchone() == (3,)
    connection.close()


def test_cli_scores_in_database(shell):
    url = f"sqlite:///{shell.directory / 'shop.db'}"
    Output(url, "people").write([generate_customers()])
    shell.run_command(
        "train", url, "--table", "people", "--target", "default", "--name", "offer", "--ignore", "id"
    )
    arguments = ["predict", "offer", url, "--table", "people", "--output", url, "--output-table"]
    shell.run_command(*arguments, "inside", "--in-database")
    shell.run_command(*arguments, "outside")
    with connect_autocommit(url) as connection:
        actual, expected = (
            connection.exec_driver_sql(f"SELECT id, prediction, rule FROM {name} ORDER BY id").fetchall()
            for name in ("inside", "outside")
        )
    assert len(actual) == 600
    assert actual == expected


def test_rules_imported_without_data_are_rejected():
    text = "TARGET buys category {no, yes} WITH positive = yes\nFIELD income number\n"
    model = from_rules(f"{text}IF income > 9 THEN buys = yes\nELSE buys = no").model
    with pytest.raises(rulewood.RulewoodError, match="imported without data"):
        choose_audience(model, generate_customers(), top=1)


def test_object_column_error_names_column():
    table = generate_customers(20).with_columns(pl.Series("basket", [object] * 20, pl.Object))
    with pytest.raises(rulewood.RulewoodError, match="'basket' holds Python objects"):
        choose_audience(train_model(), table, top=1)


def test_result_does_not_retain_string_buffers_of_unselected_rows():
    table = generate_customers(5000).with_columns(note=pl.col("id") + " has a long history with us" * 4)
    notes = choose_audience(train_model("bayes"), table, top=10, key="id").people["note"]
    array = next(nanoarrow.c_array_stream(notes))
    retained_bytes = sum(array.view().buffer(index).size_bytes for index in range(len(array.buffers)))
    assert retained_bytes < table["note"].str.len_bytes().sum() / 50
