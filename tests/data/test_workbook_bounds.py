"""The memory bound that decides whether a workbook is parsed in process or in a subprocess."""

import io
import zipfile
from datetime import datetime

import openpyxl
import pytest
import xlsxwriter

from rulewood.data.readers.workbook import read_workbook
from rulewood.data.readers.workbook_bounds import build_bounded_archive
from rulewood.data.table import ReadOptions
from rulewood.errors import UnreadableSourceError

LIMIT_BYTES = 50_000_000
SHEET, STRINGS = "xl/worksheets/sheet1.xml", "xl/sharedStrings.xml"
MIDDLE_CELL = '<c r="A300">'
HEADER = ["amount", "home", "code", "is_new", "opened", "mixed"]
ROWS = [
    [
        index / 7,
        "rent",
        "007",
        index % 2 == 0,
        datetime(2025, 1, 1 + index % 28),
        [1.5, "n/a", True][index % 3],
    ]
    for index in range(600)
]


def build_workbook(*replacements):
    """Return an xlsx file of `ROWS`, after applying each (member name, old text, new text) replacement."""
    source, target = io.BytesIO(), io.BytesIO()
    with xlsxwriter.Workbook(source, {"default_date_format": "yyyy-mm-dd"}) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([HEADER, *ROWS]):
            sheet.write_row(index, 0, row)
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    for name, old_text, new_text in replacements:
        assert old_text in members[name]
        members[name] = members[name].replace(old_text, new_text)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, xml in members.items():
            archive.writestr(name, xml)
    return target.getvalue()


def read_rows(content, directory):
    path = directory / "loans.xlsx"
    path.write_bytes(content)
    return read_workbook(path, ReadOptions(), ()).read_all().rows()


def test_both_parsers_return_the_written_values(tmp_path, monkeypatch):
    expected = [(*row[:4], row[4].date(), str(row[5]).lower()) for row in ROWS]
    non_canonical = build_workbook((SHEET, MIDDLE_CELL, "<c r='A300'>"))
    assert build_bounded_archive(non_canonical, LIMIT_BYTES) is None
    rows = read_rows(non_canonical, tmp_path)
    assert [row[1:] for row in rows] == [row[1:] for row in expected]
    assert [row[0] for row in rows] == pytest.approx([row[0] for row in expected], rel=1e-14)
    monkeypatch.delattr("subprocess.Popen")
    assert read_rows(build_workbook(), tmp_path) == rows


@pytest.mark.parametrize("write_only", [False, True])
def test_openpyxl_workbook_is_bounded(write_only):
    workbook, buffer = openpyxl.Workbook(write_only=write_only), io.BytesIO()
    sheet = workbook.create_sheet()
    for row in [HEADER, *ROWS]:
        sheet.append(row * 10)
    workbook.save(buffer)
    assert build_bounded_archive(buffer.getvalue(), LIMIT_BYTES)


@pytest.mark.parametrize(
    "replacement",
    [
        (SHEET, MIDDLE_CELL, '<c r="XFD1048576">'),
        (SHEET, MIDDLE_CELL, '<c r="A1048576">'),
        (SHEET, MIDDLE_CELL, '<c r="xfd300">'),
        (SHEET, MIDDLE_CELL, '<c s="0" r="XFD1048576">'),
        (SHEET, MIDDLE_CELL, '<c r="A300" r="XFD1048576">'),
        (SHEET, MIDDLE_CELL, '<x:c r="XFD1048576">'),
        (SHEET, MIDDLE_CELL, "<c>"),
        (SHEET, '<c r="A601">', '<c r="XFD1048576">'),
        (STRINGS, 'uniqueCount="', 'uniqueCount="9999999999'),
        (STRINGS, "rent", "x" * 100_000),
        (STRINGS, "rent", ("x" * 100 + "</si>") * 1000),
        (STRINGS, "rent", ("x" * 100 + "<!--</t></si>-->") * 1000),
        (STRINGS, "<t>rent</t>", "<x:t>" + ("x" * 100 + "</t></si>") * 1000 + "</x:t>"),
        (SHEET, "<sheetData>", "<sheetData>" + " " * 6_000_000),
    ],
    ids=lambda replacement: replacement[2][:30],
)
def test_expanding_workbook_is_not_bounded(replacement):
    assert build_bounded_archive(build_workbook(), LIMIT_BYTES)
    assert build_bounded_archive(build_workbook(replacement), LIMIT_BYTES) is None


@pytest.mark.parametrize(
    "replacement", [(SHEET, 't="s"><v>', 't="s"><v>999'), ("xl/workbook.xml", 'r:id="rId1"', 'r:id="absent"')]
)
def test_in_process_parser_error_is_reported_as_corruption(replacement, tmp_path):
    content = build_workbook(replacement)
    assert build_bounded_archive(content, LIMIT_BYTES)
    with pytest.raises(UnreadableSourceError, match="corrupt"):
        read_rows(content, tmp_path)


@pytest.mark.parametrize(
    ("cell", "expected", "has_convertible_cells"),
    [
        ("><v>0</v>", 0, False),
        (' t="inlineStr"><is><t>7 days</t></is>', "7 days", False),
        (' t="b"><v>1</v>', True, True),
        (' t="str"><v>007</v>', "007", True),
        (' t="inlineStr"><is><t>007</t></is>', "007", True),
        (' t="inlineStr"><is><t xml:space="preserve">1E3</t></is>', "1E3", True),
        (' t="inlineStr"><is><t>Inf</t></is>', "Inf", True),
        (' t="inlineStr"><is><t>&#48;7</t></is>', "07", True),
        (' t="inlineStr"><is><r><t>in</t></r><r><t>f</t></r></is>', "inf", True),
    ],
)
def test_boolean_pass_is_skipped_only_without_convertible_cells(
    tmp_path, cell, expected, has_convertible_cells
):
    source, target = io.BytesIO(), io.BytesIO()
    with xlsxwriter.Workbook(source) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([("home", "code"), ("rent", 12345)]):
            sheet.write_row(index, 0, row)
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(target, "w") as edited:
        for name in original.namelist():
            edited.writestr(name, original.read(name).replace(b"><v>12345</v>", cell.encode()))
    content = target.getvalue()
    assert build_bounded_archive(content, LIMIT_BYTES).has_convertible_cells == has_convertible_cells
    [(_, actual)] = read_rows(content, tmp_path)
    assert (type(actual), actual) == (type(expected), expected)
