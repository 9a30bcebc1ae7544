import sqlite3
from contextlib import closing

import openpyxl
import pandas as pd
import polars as pl
import pytest

from rulewood import choose_audience, evaluate
from rulewood.data.output import Output
from rulewood.errors import DataError, OptionError
from rulewood.exchange.in_database import predict_in_database
from rulewood.exchange.rule_file import from_rules
from rulewood.scoring import predict_to_file
from tests.audience.test_audience import generate_customers, train_model
from tests.support.databases import connect_autocommit

MODEL = from_rules("FIELD x number\nIF x < 2 THEN risk = bad\nELSE risk = good\n").model
FRAME = pl.DataFrame({"x": [1, 2, 3]})


def execute_statements(url, *statements):
    with connect_autocommit(url) as connection:
        for statement in statements:
            result = connection.exec_driver_sql(statement)
        return result.fetchall() if result.returns_rows else None


def test_only_tables_that_rulewood_wrote_are_replaced(store_url):
    writers = [
        lambda name: predict_to_file(MODEL, FRAME, Output(store_url, name, replace_table=True)),
        lambda name: predict_in_database(MODEL, store_url, store_url, name, True, table="people"),
    ]
    execute_statements(store_url, "CREATE TABLE people (x INT PRIMARY KEY)", "INSERT INTO people VALUES (7)")
    for write_table in [*writers, *writers]:
        write_table("scores")
    execute_statements(store_url, "ALTER TABLE scores RENAME TO archive")
    writers[0]("scores")
    execute_statements(
        store_url,
        "DROP TABLE scores",
        "CREATE TABLE scores AS SELECT x FROM people",
        "CREATE VIEW everyone AS SELECT x FROM people",
    )
    for name in ("people", "archive", "scores", "everyone"):
        for write_table in writers:
            with pytest.raises(DataError, match="not marked as written by Rulewood"):
                write_table(name)
        assert execute_statements(store_url, f"SELECT x FROM {name}") == [(7,)]


def test_predict_replaces_its_source_table_only_without_loss(store_url):
    output = Output(store_url, "people", replace_table=True)
    output.write([FRAME])
    execute_statements(store_url, "CREATE VIEW few AS SELECT x FROM people WHERE x > 2")
    for read_options in ({"query": "SELECT x FROM people WHERE x > 2"}, {"table": "few"}):
        with pytest.raises(OptionError, match="would replace an input table"):
            predict_to_file(MODEL, store_url, output, **read_options)
    with pytest.raises(OptionError, match="would replace an input table"):
        predict_in_database(MODEL, store_url, store_url, "people", replace_table=True, table="few")
    execute_statements(store_url, "DROP VIEW few")
    predict_to_file(MODEL, store_url, output, table="people")
    rows = execute_statements(store_url, "SELECT x, prediction FROM people ORDER BY x")
    assert rows == [(1, "bad"), (2, "good"), (3, "good")]
    execute_statements(store_url, "CREATE UNIQUE INDEX people_x ON people (x)")
    with pytest.raises(OptionError, match="would replace an input table"):
        predict_to_file(MODEL, store_url, output, table="people")


def test_audience_identifies_its_source_table_through_any_url(tmp_path):
    output = Output(f"sqlite:///{tmp_path}/crm.db", "scores", replace_table=True)
    output.write([generate_customers(20)])
    uri = f"sqlite:///file:{tmp_path}/crm.db?mode=ro&uri=true"
    for read_options in ({"table": "scores"}, {"query": "SELECT * FROM SCORES"}):
        with pytest.raises(OptionError, match="would replace an input table"):
            choose_audience(train_model(), uri, output, top=3, **read_options)
    (other_output := Output(f"sqlite:///{tmp_path}/other.db", "scores", replace_table=True)).write([FRAME])
    assert choose_audience(train_model(), uri, other_output, top=3, table="scores").summary.row_count == 20


@pytest.mark.parametrize(
    "content",
    [
        b"Report for May\nx,a,b\n1,u,v\n2,u,v\n3,u,v\n",
        b"x,a\n1,=B1*2\n",
        b"x,a\n1,u\n2,v\n3,w\nExported on 2024-01-01\n",
        "x,a\n1,caf\u00e9 cr\u00e8me\n".encode("cp1252"),
        "x,a\n1,u\n".encode("utf-16"),
    ],
)
def test_csv_is_not_overwritten_with_loss(content, tmp_path):
    (path := tmp_path / "data.csv").write_bytes(content)
    (link := tmp_path / "link.csv").symlink_to(path)
    for target in (path, link):
        with pytest.raises(OptionError, match="is an input"):
            predict_to_file(MODEL, path, Output(target))
    assert path.read_bytes() == content


def test_plain_csv_and_parquet_are_scored_in_place(tmp_path):
    (tmp_path / "data.csv").write_bytes('"x";"code"\r\n1;007\r\n3;"\u00e9;b"\r\n'.encode())
    predict_to_file(MODEL, tmp_path / "data.csv", Output(tmp_path / "data.csv"))
    scored = pl.read_csv(tmp_path / "data.csv", separator=";")
    assert scored.select("x", "code", "prediction").rows() == [(1, "007", "bad"), (3, "\u00e9;b", "good")]
    FRAME.write_parquet(tmp_path / "data.parquet")
    predict_to_file(MODEL, tmp_path / "data.parquet", Output(tmp_path / "data.parquet"))
    assert pl.read_parquet(tmp_path / "data.parquet")["prediction"].to_list() == ["bad", "good", "good"]


def test_workbook_metadata_partition_and_database_are_not_overwritten(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["x", "double"], [1, "=A2*2"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "data.xlsx")
    pd.DataFrame({"x": [1]}, index=pd.RangeIndex(5, 6)).to_parquet(tmp_path / "pandas.parquet")
    (directory := tmp_path / "parts").mkdir()
    FRAME.write_parquet(tmp_path / "linked.parquet")
    (directory / "0.parquet").symlink_to(tmp_path / "linked.parquet")
    for source, target in [
        (tmp_path / "data.xlsx", directory / ".." / "data.xlsx"),
        (tmp_path / "pandas.parquet", tmp_path / "pandas.parquet"),
        (directory, tmp_path / "linked.parquet"),
        (directory, directory / "new.parquet"),
    ]:
        with pytest.raises(OptionError, match="is an input"):
            predict_to_file(MODEL, source, Output(target))
    with closing(sqlite3.connect(tmp_path / "store.csv")) as connection:
        connection.execute("CREATE TABLE kept (x)")
    with pytest.raises(OptionError, match="SQLite database"):
        predict_to_file(MODEL, FRAME, Output(tmp_path / "store.csv"))


def test_report_and_query_do_not_overwrite_an_input(tmp_path):
    generate_customers(9).write_csv(path := tmp_path / "data.csv")
    content = path.read_bytes()
    for option in ("report", "sql"):
        (link := tmp_path / ("link.html" if option == "report" else "link.sql")).symlink_to(path)
        for data, suppress in ((path, None), (generate_customers(9), path)):
            with pytest.raises(OptionError, match="is an input"):
                choose_audience(train_model(), data, suppress=suppress, key="id", top=1, **{option: link})
    with pytest.raises(OptionError, match="is an input"):
        evaluate(path, model=train_model(), report=tmp_path / "link.html")
    assert path.read_bytes() == content
