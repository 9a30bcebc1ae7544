"""Rows that are not records are skipped and reported, and records that resemble them are kept."""

import csv
import json
import warnings

import openpyxl
import polars as pl
import pytest

import rulewood
from rulewood.data.output import Output
from rulewood.data.sources import open_table
from rulewood.data.table import ReadOptions
from rulewood.errors import RulewoodError, SkippedRowsWarning
from rulewood.scoring import predict_to_file

HEADER = ["name", "home", "amount", "bad"]


def build_records(count, start=0):
    return [
        [f"C{index}", ("rent", "own", "other")[index % 3], 1000 + index * 7919 % 9000, index % 2]
        for index in range(start, start + count)
    ]


def sum_columns(records):
    return [sum(record[2] for record in records), sum(record[3] for record in records)]


def write_rows(path, rows):
    if path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append([None if value == "" else value for value in row])
        workbook.save(path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    return path


def read_rows(path):
    """Return the rows as text, and the skipped rows."""
    with warnings.catch_warnings(action="ignore", category=SkippedRowsWarning):  # noqa: SIM117
        with open_table(path, ReadOptions()) as table:
            frame = pl.concat(table.iter_batches())
            assert table.read_all().height == frame.height
    return [list(row) for row in frame.cast(pl.String).fill_null("").rows()], table.skipped_rows


def format_rows(rows):
    return [list(map(str, row)) for row in rows]


RECORDS = build_records(30)
AMOUNT_SUM, BAD_SUM = sum_columns(RECORDS)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_report_layout_yields_only_records(tmp_path, suffix):
    first_group, second_group = RECORDS[:12], RECORDS[12:]
    rows = [
        ["Loan extract"],
        HEADER,
        ["", "", "USD", "(0/1)"],
        *first_group,
        ["Subtotal", "", *sum_columns(first_group)],
        HEADER,
        *second_group,
        ["", "South Total", *sum_columns(second_group)],
        ["Grand Total", "", AMOUNT_SUM, BAD_SUM],
        ["", "", "", ""],
        ["Source: loan ledger"],
        ["Confidential"] if suffix == ".csv" else ["For internal use"],
    ]
    assert read_rows(write_rows(tmp_path / f"loans{suffix}", rows)) == (
        format_rows(RECORDS),
        {3: "units", 16: "total", 17: "repeated header", 36: "total", 37: "total"}
        | {38: "blank", 39: "note", 40: "note"},
    )


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        (["TOTAL:", "-", f"${AMOUNT_SUM:,}.00", ""], "total"),
        (["合计", "", AMOUNT_SUM, BAD_SUM], "total"),
        (["", "", AMOUNT_SUM, BAD_SUM], "total"),
        (["All loans", "", AMOUNT_SUM, BAD_SUM], "total"),
        (["Total", "", AMOUNT_SUM + 500, ""], "total"),
        (["Average", "", round(AMOUNT_SUM / 30, 2), 0.5], "total"),
        (["Total", "", "", ""], "total"),
        (["(30 rows affected)"], "note"),
        (["Generated on 1 March", " by the ledger"], "note"),
        (["Figures are not yet audited", "", "", ""], "note"),
    ],
    ids=str,
)
def test_trailing_non_record_is_skipped(tmp_path, row, kind):
    path = write_rows(tmp_path / "loans.csv", [HEADER, *RECORDS, row])
    assert read_rows(path) == (format_rows(RECORDS), {32: kind})


@pytest.mark.parametrize("index", [0, 2, 30])
@pytest.mark.parametrize(
    "record",
    [
        ["Total", "rent", 4321, 1],
        ["Total", "", 4321, 1],
        ["Total", "own", AMOUNT_SUM, BAD_SUM],
        ["Total Foods Ltd", "", 9999, ""],
        ["C99", "total loss", 4321, 0],
        ["C99", "", "", ""],
        ["Jo Smith", "", "", ""],
        ["Bank of New York", "", "", ""],
        ["bank of new york mellon", "", "", ""],
        ["C99", "rent", "unknown", "n/a"],
        ["", "", 4321, 1],
        ["name", "rent", 4321, 1],
    ],
    ids=str,
)
def test_record_that_resembles_non_record_is_kept(tmp_path, record, index):
    records = [*RECORDS[:index], record, *RECORDS[index:]]
    assert read_rows(write_rows(tmp_path / "loans.csv", [HEADER, *records])) == (format_rows(records), {})


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    ("previous_row", "record"),
    [
        (HEADER, ["bank of new york", "", "", ""]),
        (["", "", "", ""], ["Bank of New York", "", "", ""]),
        (["", "", "", ""], ["bank of new york", "", 4321, ""]),
    ],
    ids=str,
)
def test_sparse_last_record_after_non_record_is_kept(tmp_path, suffix, previous_row, record):
    path = write_rows(tmp_path / f"loans{suffix}", [HEADER, *RECORDS, previous_row, record])
    assert read_rows(path)[0] == format_rows([*RECORDS, record])


@pytest.mark.parametrize("record_count", [30, 2500])
@pytest.mark.parametrize(
    "text_cells",
    [
        ["South Total", "-", "USD"],
        ["Zwischensumme", "n/a", ""],
        ["All", "Region sum", "USD"],
        ["-", "-", "Totaal"],
        ["South Total", "Subtotal", "-"],
    ],
    ids=str,
)
def test_subtotal_detection_is_independent_of_row_count(tmp_path, record_count, text_cells):
    records = [[*record, "USD"] for record in build_records(record_count + 60)]
    subtotal = [*text_cells[:2], *sum_columns(records[:record_count]), text_cells[2]]
    rows = [[*HEADER, "currency"], *records[:record_count], subtotal, *records[record_count:]]
    path = write_rows(tmp_path / "loans.csv", rows)
    assert read_rows(path) == (format_rows(records), {record_count + 2: "total"})


@pytest.mark.parametrize("name", ["Total", "Mei Sum"])
def test_record_with_one_coinciding_sum_in_small_file_is_kept(tmp_path, name):
    records = [["Acme", 5000, 30000], ["Shell", 5000, 41000], [name, 10000, 52000]]
    path = write_rows(tmp_path / "loans.csv", [["employer", "amount", "income"], *records])
    assert read_rows(path) == (format_rows(records), {})


def test_record_equal_to_numeric_header_is_kept(tmp_path):
    records = [[0, 1], [1, 1], [0, 1]]
    assert read_rows(write_rows(tmp_path / "a.csv", [[0, 1], *records])) == (format_rows(records), {})


def test_total_above_records_is_skipped(tmp_path):
    path = write_rows(tmp_path / "loans.csv", [HEADER, ["Total", "", AMOUNT_SUM, BAD_SUM], *RECORDS])
    assert read_rows(path) == (format_rows(RECORDS), {2: "total"})


@pytest.mark.parametrize("record_count", range(1000, 1240, 60))
def test_skipped_rows_are_independent_of_chunk_boundaries(tmp_path, monkeypatch, record_count):
    monkeypatch.setattr("rulewood.data.readers.text_files._CHUNK_BYTES", 4096)
    first_group, second_group = build_records(700), build_records(record_count - 700, start=700)
    records = first_group + second_group
    rows = [HEADER, *first_group, ["Total", "", *sum_columns(first_group)], HEADER, *second_group]
    path = write_rows(tmp_path / "loans.csv", [*rows, ["Total", "", *sum_columns(records)], [], ["Draft"]])
    assert read_rows(path) == (
        format_rows(records),
        {702: "total", 703: "repeated header", record_count + 4: "total", record_count + 6: "note"},
    )


@pytest.mark.parametrize(
    "rows",
    [[["C30"]], [["Bank of New York"]], [["C30", "rent"]], [[], ["C30", "rent"]], [["Draft"], RECORDS[0]]],
)
def test_truncated_record_is_rejected(tmp_path, rows):
    with pytest.raises(RulewoodError, match=r"Line 3[23] has"):
        read_rows(write_rows(tmp_path / "loans.csv", [HEADER, *RECORDS, *rows]))


def test_training_and_scoring_report_skipped_rows(tmp_path):
    rows = [HEADER, RECORDS[0], ["", "", "", ""], *RECORDS[1:], ["Total", "", AMOUNT_SUM, BAD_SUM]]
    path = write_rows(tmp_path / "loans.csv", rows)
    expected = r"Skipped 2 rows that are not records: line 3 \(blank\); line 33 \(total\)"
    with pytest.warns(SkippedRowsWarning, match=expected):
        model = rulewood.train(path, "bad", holdout=0)
    assert model.schema.labels == ("0", "1")
    assert json.loads(json.dumps(model.provenance.data["skipped_rows"])) == [
        {"row": 3, "kind": "blank"},
        {"row": 33, "kind": "total"},
    ]
    with pytest.warns(SkippedRowsWarning, match=expected):
        assert model.predict(path).height == 30
    summary = predict_to_file(model, path, Output(tmp_path / "scored.csv"))
    assert pl.read_csv(tmp_path / "scored.csv")["name"].to_list() == [record[0] for record in RECORDS]
    assert "Skipped 2 rows that are not records: line 3 (blank); line 33 (total)." in summary.warnings


def test_error_location_accounts_for_skipped_rows(tmp_path):
    path = write_rows(tmp_path / "loans.csv", [HEADER, ["two\nlines", "own", 1, 0], HEADER, *RECORDS])
    with open_table(path, ReadOptions()) as table:
        assert table.format_row_location(1) == "row 2 (line 5)"
