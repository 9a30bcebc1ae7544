import gzip
import json
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import polars as pl
import pytest
import xlwt
from sqlalchemy import make_url

import rulewood
from rulewood.data.sources import open_table
from rulewood.data.table import ReadOptions
from rulewood.errors import RulewoodError
from tests.support.databases import connect_autocommit

ROWS = [
    ["x", "region", "code", "mixed", "day", "ok"],
    [0.1234567890123456, "NA", "007", 1e-12, date(2020, 1, 2), True],
    [1e-12, "None", "7", "NA", date(2021, 3, 4), False],
]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("rulewood.data.table._CELLS_PER_BATCH", 60)


def read_frame(source, **options):
    with open_table(source, ReadOptions(**options)) as table:
        assert pl.concat(table.iter_batches()).equals(table.read_all())
        return table.read_all()


def get_read_error(source, **options):
    with pytest.raises(RulewoodError) as raised:
        read_frame(source, **options)
    return str(raised.value)


def save_xlsx(path, rows):
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("数据")
    for row in rows:
        sheet.append(row)
    workbook.save(path)


def save_xls(path, rows):
    workbook, date_style = xlwt.Workbook(), xlwt.easyxf(num_format_str="yyyy-mm-dd")
    workbook.add_sheet("Sheet")
    sheet = workbook.add_sheet("数据")
    for row_index, row in enumerate(rows):
        for column_index, value in enumerate(row):
            sheet.write(row_index, column_index, value, *[date_style] * isinstance(value, date))
    workbook.save(path)


@pytest.mark.parametrize("row_count", [0, 100])
def test_parquet_is_read_in_batches(tmp_path, row_count):
    frame = pl.DataFrame({"*": range(100), " b ": ["x"] * 100}).head(row_count)
    frame.write_parquet(path := tmp_path / "plain.parquet")
    path = path.rename(tmp_path / "a[1].parquet")
    assert read_frame(path).rows() == frame.rows()
    with open_table(path, ReadOptions()) as table:
        assert table.columns == ["*", "b"]
        assert max(batch.height for batch in table.iter_batches()) <= 30


def test_json_lines_type_inference_uses_all_rows(tmp_path):
    records = [{"a": 1, "b": 1}] * 50 + [{"a": 0.5, "b": "007", "c": ["é"], "id": 10**30}]
    (path := tmp_path / "a.ndjson.gz").write_bytes(
        gzip.compress("\r\n".join(map(json.dumps, records)).encode())
    )
    assert read_frame(path).rows() == [(1.0, "1", None, None)] * 50 + [(0.5, "007", '["é"]', str(10**30))]


@pytest.mark.parametrize(
    "invalid_line", ['{"a": ', "[1]", "[" * 100_000], ids=["truncated", "list", "nested"]
)
def test_invalid_json_line_error_names_line_number(tmp_path, invalid_line):
    (path := tmp_path / "a.jsonl").write_text('{"a": 1}\n\n' + invalid_line)
    assert "Line 3" in get_read_error(path)


@pytest.mark.parametrize(("suffix", "save_workbook"), [("xlsx", save_xlsx), ("xls", save_xls)])
def test_workbook_cells_preserve_values_and_types(tmp_path, suffix, save_workbook):
    save_workbook(path := tmp_path / f"a.{suffix}", [[], ["Report"], [], *ROWS[:2], [], ROWS[2]])
    expected = [
        tuple(
            "1e-12" if (column_index, value) == (3, 1e-12) else value
            for column_index, value in enumerate(row)
        )
        for row in ROWS
    ]
    for options in ({}, {"sheet": "数据"}, {"sheet": "2", "header_row": 4}):
        frame = read_frame(path, **options)
        assert [tuple(frame.columns), *frame.rows()] == expected
    assert "数据" in get_read_error(path, sheet="other")
    assert "empty" in get_read_error(path, sheet="1")
    with open_table(path, ReadOptions()) as table:
        assert table.format_row_location(1) == "row 7 of sheet '数据'"


def test_workbook_error_cells_are_missing(tmp_path):
    timestamp = datetime(2020, 1, 2, 3, 4, 5)
    save_xlsx(path := tmp_path / "a.xlsx", [["a", "b"], ["#DIV/0!", timestamp], [2, "#N/A"]])
    assert read_frame(path).rows() == [(None, timestamp), (2, None)]


def test_workbook_over_decompression_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "rulewood.data.readers.workbook.get_max_decompressed_bytes", lambda compressed_size: compressed_size
    )
    save_xlsx(path := tmp_path / "a.xlsx", ROWS)
    assert "limit" in get_read_error(path)


def test_invalid_file_or_option_error_states_cause(tmp_path):
    save_xlsx(tmp_path / "book.csv", ROWS)
    for name in ("a.json", "a.csv", "a.xlsx", "a.parquet"):
        (tmp_path / name).write_text("a,b\n1,2\n")
    assert ".xlsx" in get_read_error(tmp_path / "book.csv")
    assert "The directory" in get_read_error(tmp_path)
    assert "one array of objects" in get_read_error(tmp_path / "a.json")
    assert "not a workbook" in get_read_error(tmp_path / "a.xlsx")
    assert "a.parquet" in get_read_error(tmp_path / "a.parquet")
    assert "`sheet` does not apply to CSV" in get_read_error(tmp_path / "a.csv", sheet="1")
    assert "`encoding` does not apply" in get_read_error(tmp_path / "a.xlsx", encoding="gbk")
    assert "no such file" in get_read_error(f"sqlite:///{tmp_path}/absent.db", table="t")
    assert not (tmp_path / "absent.db").exists()


@pytest.fixture
def url(store_url):
    with connect_autocommit(store_url) as connection:
        connection.exec_driver_sql("CREATE TABLE loans (n INTEGER, x DECIMAL(8, 2), y VARCHAR(9))")
        rows = ", ".join(f"({n}, {n / 4 if n > 9 else 'NULL'}, '{'ab'[n > 20]}')" for n in range(40))
        connection.exec_driver_sql(f"INSERT INTO loans VALUES {rows}")
    return store_url


def test_sql_table_and_query_are_read(url):
    assert read_frame(url, table="loans").rows() == [
        (n, Decimal(n) / 4 if n > 9 else None, "ab"[n > 20]) for n in range(40)
    ]
    assert read_frame(url, query="-- b\nSELECT n, ':a' AS t FROM loans WHERE y LIKE 'b%';").shape == (19, 2)
    assert read_frame(url, query="SELECT * FROM loans WHERE n < 0").shape == (0, 3)
    assert "both named" in get_read_error(url, query="SELECT n, n FROM loans")
    assert "Did you mean 'loans'" in get_read_error(url, table="loan")
    assert "`table` or `query`" in get_read_error(url)


def test_query_cannot_modify_database(url):
    if url.startswith(("postgres", "mariadb")):  # The others have no sequences.
        with connect_autocommit(url) as connection:
            connection.exec_driver_sql("CREATE SEQUENCE tickets")
        nextval_sql = "nextval('tickets')" if url.startswith("postgres") else "nextval(tickets)"
        assert "read only" in get_read_error(url, query=f"SELECT {nextval_sql}").lower().replace("-", " ")
    for query in (
        "DROP TABLE loans",
        "SELECT 1; COMMIT; DELETE FROM loans; COMMIT",
        "WITH gone AS (DELETE FROM loans RETURNING n) SELECT * FROM gone",
        "WITH one AS (SELECT 1) DELETE FROM loans RETURNING n",
    ):
        get_read_error(url, query=query)
    assert read_frame(url, table="loans").height == 40


def test_password_is_redacted_from_provenance_and_errors(url):
    provenance = repr(rulewood.train(url, target="y", table="loans").provenance)
    assert "loans" in provenance
    if password := make_url(url).password:
        assert password not in provenance + get_read_error(url, query="SELECT nothing")
        assert password not in get_read_error(url.replace(password, password + "x"), table="loans")
        assert password not in get_read_error(url.replace(password, "a@" + password), table="loans")
