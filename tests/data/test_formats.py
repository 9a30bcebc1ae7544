"""Layouts and formats other than a plain CSV file, and files that expand far beyond their size."""

import gzip
import json
import subprocess
import sys

import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import xlsxwriter
import xlwt

import rulewood
from rulewood.data.sources import open_table
from rulewood.data.table import ReadOptions
from rulewood.errors import RulewoodError
from rulewood.training.job import TrainingJob

LOANS = pl.DataFrame({"amount": [100, 2500, 30, 4000] * 5, "home": ["rent", "own"] * 10, "bad": [0, 1] * 10})


def read_frame(path, expected_columns=()):
    with open_table(path, ReadOptions(), expected_columns=expected_columns) as table:
        return table.read_all()


@pytest.mark.parametrize(
    "template",
    ["{} {} {}\n", '{} "{}" {}\n', "{:>8} {:<6} {:>4}\n", '{},"{}"\t,{}\n', ' "{}" ,\t"{}","{}" \r\n'],
)
def test_space_delimiter_and_padded_quotes_are_read(tmp_path, template):
    content = "".join(template.format(*row) for row in [LOANS.columns, *LOANS.rows()])
    (path := tmp_path / "loans.txt").write_text(content, newline="")
    assert read_frame(path).equals(LOANS.cast(pl.String))


def test_spaces_inside_quotes_are_preserved(tmp_path):
    (path := tmp_path / "a.csv").write_text('a,b\n"x"" ,y" ,1\n" ,z",2\n' + "w,3\n" * 5)
    assert read_frame(path)["a"].to_list()[:2] == ['x" ,y', " ,z"]


def test_single_column_of_names_is_not_split_at_spaces(tmp_path):
    (path := tmp_path / "a.csv").write_text("Full Name\nJo Smith\nAl Jones\n")
    assert read_frame(path, ["full_name"]).rows() == [("Jo Smith",), ("Al Jones",)]


@pytest.mark.parametrize(("name", "indent"), [("a.json", 2), ("a.json", None), ("a.jsonl", 1)])
def test_json_array_is_read(tmp_path, monkeypatch, name, indent):
    monkeypatch.setattr("rulewood.data.readers.text_files._CHUNK_BYTES", 17)
    (path := tmp_path / name).write_text(json.dumps(LOANS.to_dicts(), indent=indent))
    assert read_frame(path).equals(LOANS)


@pytest.mark.parametrize(
    "content", ['[{"a": 1}', '[{"a": 1}, 2]', '[{"a": 1}, {"a": ]', '[{"a": 1}][{"a": 2}]']
)
def test_invalid_json_array_error_names_item(tmp_path, content):
    (path := tmp_path / "a.json").write_text(content)
    with pytest.raises(RulewoodError, match="Item 2 of the array"):
        read_frame(path)


def test_sheet_with_required_columns_is_selected(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Quarterly loans", "Confidential"])
    sheet = workbook.create_sheet("Loans")
    for row in [LOANS.columns, *LOANS.rows()]:
        sheet.append(row)
    workbook.save(path := tmp_path / "a.xlsx")
    model = rulewood.train(path, "bad", holdout=0)
    assert model.provenance.data["source"]["sheet"] == "Loans"
    assert model.predict(path).equals(model.predict(LOANS))
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    with pytest.raises(RulewoodError, match=r"'Loans Copy'.*Set `sheet`"):
        model.predict(path)


def test_text_cells_with_decimal_comma_disambiguate_thousands_points(tmp_path):
    frame = pl.DataFrame({"amount": ["1.200", "25.300"] * 5, "rate": ["1,5", "12,25"] * 5, "bad": [0, 1] * 5})
    frame.write_excel(path := tmp_path / "a.xlsx")
    dataset, _ = TrainingJob.from_options("tree", {}).read_dataset(path, "bad")
    assert dataset.get_column(0).tolist() == [1200, 25300] * 5


@pytest.mark.parametrize(("suffix", "writer"), [("dta", "dta"), ("sav", "sav"), ("xpt", "xport")])
def test_statistical_file_is_read(tmp_path, suffix, writer):
    getattr(pyreadstat, f"write_{writer}")(LOANS.to_pandas(), str(path := tmp_path / f"a.{suffix}"))
    assert read_frame(path).equals(LOANS)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(RulewoodError, match="not a valid"):
        read_frame(path)


def test_stata_value_labels_become_categories(tmp_path):
    frame = pd.DataFrame({"home": pd.Categorical(["rent", "own", None]), "income": [1.5, None, 99]})
    frame.to_stata(path := tmp_path / "a.dta", write_index=False, value_labels={"income": {99: "refused"}})
    assert read_frame(path).rows() == [("rent", 1.5), ("own", None), (None, 99)]


def test_absent_extra_error_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    (path := tmp_path / "a.sas7bdat").write_bytes(b"x")
    with pytest.raises(
        RulewoodError, match=r"SAS files needs pyreadstat: pip install 'rulewood\[readstat\]'"
    ):
        read_frame(path)


def write_expanding_files(directory):
    """Write small files whose content needs gigabytes of memory."""
    with xlsxwriter.Workbook(directory / "corner.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, LOANS.columns)
        sheet.write("XFD1048576", 1)
    with xlsxwriter.Workbook(directory / "shared_string.xlsx") as workbook:
        workbook.add_worksheet().write_column(0, 0, ["home"] + ["x" * 32_000] * 60_000)
    workbook = xlwt.Workbook()
    for index in range(12):
        sheet = workbook.add_sheet(str(index))
        sheet.write(0, 0, "home")
        sheet.write(65_535, 255, 1)
    workbook.save(directory / "corners.xls")
    with pq.ParquetWriter(directory / "rows.parquet", pa.schema({"home": pa.int8()})) as writer:
        for _ in range(7):
            writer.write_table(pa.table({"home": pa.nulls(10**7, pa.int8())}), 10**7)
    text = pa.DictionaryArray.from_arrays(pa.array([0] * 6000), ["x" * 10**6])
    table = pa.table({"amount": [1] * 6000, "home": text, "bad": [0, 1] * 3000})
    pq.write_table(table, directory / "text.parquet", compression="zstd", store_schema=False)
    (directory / "rows.csv.gz").write_bytes(gzip.compress(b"1,a,0\n" * 10**6) * 100)


READ_UNDER_LIMIT = """
import pathlib, resource, sys
import polars as pl, rulewood
from rulewood.data.output import Output
from rulewood.data.partitions import list_partitions
from rulewood.scoring import predict_to_file

directory = pathlib.Path(sys.argv[1])
model = rulewood.train(pl.DataFrame({"home": ["rent", "own"] * 9, "bad": [0, 1] * 9}), "bad", holdout=0)
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
for path in sorted(directory.iterdir()):
    actions = [lambda: predict_to_file(model, path, Output(directory / "scored.csv"))]
    if path.suffix == ".parquet":
        actions.append(lambda: rulewood.train(path, "bad"))
        actions.append(lambda: [partition.read() for partition in list_partitions(path)])
    for action in actions:
        try:
            action()
        except rulewood.RulewoodError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the memory limits.")
def test_expanding_files_are_rejected_in_bounded_memory(tmp_path):
    write_expanding_files(tmp_path)
    input_paths = set(tmp_path.iterdir())
    command = [sys.executable, "-c", READ_UNDER_LIMIT, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    errors = result.stdout.splitlines()
    assert ["than the limit of" in error for error in errors] == [True] * 10, errors
    assert set(tmp_path.iterdir()) == input_paths
