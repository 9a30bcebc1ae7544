import codecs
import csv
import gzip
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pandas as pd
import polars as pl
import pytest
import sqlalchemy as sa

import rulewood
from rulewood.data.output import Output
from rulewood.errors import RulewoodError
from rulewood.scoring import predict_to_file
from tests.support.databases import connect_autocommit

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1"]
NON_FORMULAS = ["-5", "+", "-", "-1.234,5", "-1e-5", "-5%", 'O\'Neil, Jr "x"', "<r>&</r>", "中文"]
EDGE_CASE_FRAME = pl.DataFrame({"=100% (a)": FORMULAS + NON_FORMULAS}).with_columns(
    n=2**40, x=0.1, day=date(2020, 1, 2)
)


@pytest.fixture(scope="module")
def model():
    frame = pl.DataFrame({"x": [n / 4 for n in range(80)], "y": ["no"] * 40 + ["yes"] * 40})
    return rulewood.train(frame, target="y")


def iter_batches_then_raise():
    yield EDGE_CASE_FRAME
    raise RulewoodError("stopped")


def test_csv_output_preserves_values_headers_and_dialect(model, tmp_path):
    lines = ["; X ;code;Prediction", "0;1,50;007; a ", "1;19,25;NA;é"]
    (path := tmp_path / "a.csv").write_text("\n".join(lines), "utf-8")
    path.chmod(0o640)
    assert predict_to_file(model, path, Output(path)).row_count == 2
    output_lines = path.read_text("utf-8-sig").splitlines()
    assert [line[: len(input_line)] for line, input_line in zip(output_lines, lines, strict=True)] == lines
    scored = pd.read_csv(path, sep=";", decimal=",")
    assert scored["prediction_1"].tolist() == ["no", "yes"]
    assert scored["p_yes"].round().tolist() == [0, 1]
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("name", ["b.csv", "b.tsv.gz", "b.parquet", "b.xlsx"])
@pytest.mark.parametrize("row_count", [0, 200])
def test_batches_are_written_in_order(model, tmp_path, monkeypatch, name, row_count):
    monkeypatch.setattr("rulewood.data.readers.text_files._CHUNK_BYTES", 256)
    frame = pl.DataFrame(
        {"x": [n % 20 + 0.5 for n in range(200)], "code": [f"{n:04}" for n in range(200)]}
    ).head(row_count)
    frame.write_csv(tmp_path / "a.csv")
    predict_to_file(model, tmp_path / "a.csv", Output(path := tmp_path / name))
    if name == "b.parquet":
        scored = pd.read_parquet(path)
    elif name == "b.xlsx":
        scored = pd.read_excel(path, dtype=object)
    else:
        scored = pd.read_csv(path, sep="\t" if "tsv" in name else ",", dtype={"code": str})
    expected = [[x, code, "yes" if x > 10 else "no"] for x, code in frame.rows()]
    assert scored[["x", "code", "prediction"]].to_numpy().tolist() == expected


def test_formulas_are_written_as_text(tmp_path):
    Output(tmp_path / "a.csv").write([EDGE_CASE_FRAME])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row[0] for row in csv.reader(file)] == [
            "'" + text for text in ["=100% (a)", *FORMULAS]
        ] + NON_FORMULAS
    Output(tmp_path / "a.xlsx").write([EDGE_CASE_FRAME])
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"]
    assert [cell.value for cell in cells] == ["=100% (a)", *FORMULAS, *NON_FORMULAS]
    assert {cell.data_type for cell in cells} == {"s"}


@pytest.mark.parametrize(("last_value", "expected_bom"), [("e", b""), ("é", codecs.BOM_UTF8)])
def test_only_non_ascii_output_has_byte_order_mark(tmp_path, last_value, expected_bom):
    Output(path := tmp_path / "a.csv.gz").write([pl.DataFrame({"a": [text]}) for text in ("x", last_value)])
    assert gzip.decompress(path.read_bytes()) == expected_bom + f"a\nx\n{last_value}\n".encode()


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.xlsx"])
def test_failed_write_preserves_existing_file(tmp_path, name):
    (path := tmp_path / name).write_text("earlier")
    with pytest.raises(RulewoodError, match="stopped"):
        Output(path).write(iter_batches_then_raise())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_invalid_output_is_rejected(model, tmp_path):
    with pytest.raises(RulewoodError, match="1,048,575 rows"):
        Output(tmp_path / "a.xlsx").write([pl.DataFrame({"a": pl.int_range(2**20, eager=True)})])
    with pytest.raises(RulewoodError, match="must end in"):
        Output(tmp_path / "a.parquet.gz")
    with pytest.raises(RulewoodError, match="belong to the store"):
        Output("sqlite:///a.db", "main.Rulewood_rules", replace_table=True)
    workbook = openpyxl.Workbook()
    workbook.active.append(["x"])
    workbook.create_sheet("notes")
    workbook.save(path := tmp_path / "a.xlsx")
    with pytest.raises(RulewoodError, match="other sheets"):
        predict_to_file(model, path, Output(path))


def test_sql_table_is_written_atomically(model, store_url):
    def fetch_rows():
        with connect_autocommit(store_url) as connection:
            assert sa.inspect(connection).get_table_names() == ["scores"]
            return [tuple(row) for row in connection.exec_driver_sql("SELECT * FROM scores")]

    assert Output(store_url, "scores").write([EDGE_CASE_FRAME]) == EDGE_CASE_FRAME.height
    assert [row[:3] for row in fetch_rows()] == [row[:3] for row in EDGE_CASE_FRAME.rows()]
    original_rows, replacing_output = fetch_rows(), Output(store_url, "scores", replace_table=True)
    with pytest.raises(RulewoodError, match="`replace_table=True`"):
        Output(store_url, "scores").write([EDGE_CASE_FRAME])
    wide_frame = pl.DataFrame({f"c{n}": [1] for n in range(5000)})
    for frames in (iter_batches_then_raise(), [wide_frame]):
        with pytest.raises(RulewoodError):
            replacing_output.write(frames)
        assert fetch_rows() == original_rows
    predict_to_file(model, store_url, replacing_output, table="scores")
    assert [(row[0], row[4]) for row in fetch_rows()] == [(row[0], "no") for row in original_rows]


def test_sql_table_preserves_types_and_special_characters(store_url):
    row = {
        "text %s": "a\tb\\N\n",
        "flag": True,
        "day": date(2020, 1, 2),
        "moment": datetime(2020, 1, 2, 3, 4, 5, 6),
        "money": Decimal("1.25"),
        "bytes": b"\0\xff",
    }
    Output(store_url, "100%").write([pl.DataFrame([row, dict.fromkeys(row)])])
    with connect_autocommit(store_url) as connection:
        table = sa.Table("100%", sa.MetaData(), autoload_with=connection)
        assert connection.execute(table.select()).mappings().all() == [row, dict.fromkeys(row)]
    if store_url.startswith("postgres"):
        with pytest.raises(RulewoodError, match="NUL"):
            Output(store_url, "other").write([pl.DataFrame({"text": ["\0"]})])
