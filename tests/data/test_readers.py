import gzip

import pandas as pd
import polars as pl
import pytest

import rulewood
from rulewood.data.dataset_builder import build_dataset
from rulewood.data.inference.column_options import ColumnOptions
from rulewood.data.output import Output
from rulewood.data.sources import open_table
from rulewood.data.table import ReadOptions
from rulewood.errors import RulewoodError
from rulewood.options import build_options
from rulewood.scoring import predict_to_file
from tests.support.public_data import require_public_data


@pytest.fixture
def read_dataset(tmp_path, monkeypatch):
    """Provide a function that reads file content, or a list of values of column `x`, in 4 KiB chunks."""
    monkeypatch.setattr("rulewood.data.readers.text_files._CHUNK_BYTES", 4096)

    def read_dataset(content, name="table.csv", **options):
        if isinstance(content, list):
            rows = (f"{value};{row % 3};{'ab'[row % 2]}\n" for row, value in enumerate(content))
            content = "x;other;y\n" + "".join(rows)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_table(tmp_path / name, build_options(ReadOptions, options)) as table:
            return build_dataset(table, "y", build_options(ColumnOptions, options))

    return read_dataset


def get_first_column(dataset):
    return pl.Series(dataset.get_column(0), nan_to_null=True).to_list()


def test_missing_markers_in_numeric_column_are_missing(read_dataset):
    dataset, _ = read_dataset([1.5, "", "?", "NA", "NULL", "#N/A", "#DIV/0!", 0])
    assert get_first_column(dataset) == [1.5, *[None] * 6, 0]


def test_percentages_are_read_as_fractions_with_note(read_dataset):
    dataset, report = read_dataset(["12.5%", "7%"])
    assert get_first_column(dataset) == [0.125, 0.07]
    assert "send 0.12 for 12%" in report.notes["x"]


def test_na_and_none_are_categories(read_dataset):
    dataset, _ = read_dataset(["NA", "EU", "None", "", "?"])
    assert dataset.schema["x"].categories == ("EU", "NA", "None")


def test_type_inference_uses_all_rows(read_dataset):
    dataset, report = read_dataset([7, 8] * 2000 + ["007", "07"])
    assert dataset.schema["x"].categories == ("007", "07", "7", "8")
    assert "`number='x'`" in report.notes["x"]
    assert get_first_column(read_dataset(["007", "07", 8], number="x")[0]) == [7, 7, 8]
    assert get_first_column(read_dataset([1, 2] * 2000 + [2.5])[0])[-1] == 2.5
    assert "NA" in read_dataset([1.5, "NA"] * 1000 + ["b", "c"] * 1000)[0].schema["x"].categories


def test_encoding_is_detected_from_non_ascii_byte_in_last_row(read_dataset):
    content = "x,y\n" + "tea,a\ntea,b\n" * 30_000 + "café au lait,a\n"
    assert read_dataset(content.encode("cp1252"))[0].schema["x"].categories == ("café au lait", "tea")


@pytest.mark.parametrize(
    ("values", "encoding"),
    [("男女", "gbk"), ("是否", "big5"), (["£5", "£6"], "cp1252"), (["5 €", "6 €"], "cp1252")],
)
def test_encoding_is_detected_from_few_distinct_characters(read_dataset, values, encoding):
    content = "x,y\n" + f"{values[0]},a\n{values[1]},b\n" * 200
    assert read_dataset(content.encode(encoding))[0].schema == read_dataset(content)[0].schema


def test_unseen_category_warning_names_detected_encoding(tmp_path):
    model = rulewood.train(pl.DataFrame({"sex": ["男", "女"] * 9, "y": [0, 1] * 9}), "y")
    (path := tmp_path / "one.csv").write_bytes("sex,age\n女,30\n".encode("gbk"))
    assert "set `encoding`" in predict_to_file(model, path, Output(tmp_path / "scored.csv")).warnings[-1]
    assert model.predict(path, encoding="gbk")["prediction"].to_list() == ["1"]


def test_accounting_number_formats_are_parsed(read_dataset):
    assert get_first_column(read_dataset([" $ -   ", "1.5万", "20 kr"])[0]) == [0, 15_000, 20]
    assert get_first_column(read_dataset(["£7", "8 GBP"])[0]) == [7, 8]
    with pytest.raises(RulewoodError, match="'无' is not a number"):
        read_dataset([*range(100), *["无"] * 300])
    with pytest.raises(RulewoodError, match="`decimal"):
        read_dataset([0, *(f"2.{row}" for row in range(100, 400))])
    assert get_first_column(read_dataset('x,tags,y\n"3,500","1,2",a\n"3,900","2,5",b\n')[0]) == [3500, 3900]


def test_non_numeric_value_error_names_row_and_column(read_dataset):
    values = [row / 8 for row in range(3000)]
    values[2500] = "unknown"
    with pytest.raises(RulewoodError, match=r"'x', row 2,501 \(line 2,502\): 'unknown' is not a number"):
        read_dataset(values)
    assert get_first_column(read_dataset(values, missing="Unknown")[0])[2499:2501] == [2499 / 8, None]


def test_mixed_column_with_few_distinct_values_is_categorical(read_dataset):
    assert read_dataset([2, 3, 4, "5more"] * 5)[0].schema["x"].categories == ("2", "3", "4", "5more")


def test_ambiguous_decimal_separator_error_names_option(read_dataset):
    with pytest.raises(RulewoodError, match=r"line 2\): '1,234' could be 1234 or 1.234; set `decimal="):
        read_dataset(["1,234", "2,500"])
    assert get_first_column(read_dataset(["1,234", "2,500"], decimal=",")[0]) == [1.234, 2.5]
    assert get_first_column(read_dataset(["1.234", "2.500"], decimal=",")[0]) == [1234, 2500]
    assert get_first_column(read_dataset("x;z;y\n1.234;0,5;a\n2.500;1;b\n")[0]) == [1234, 2500]


@pytest.mark.parametrize(
    "date_template",
    [
        "2026-01-{:02}",
        "{}/1/2026",
        "2026年1月{}日",
        "{} Jan 2026",
        "2026-01-{:02}T10:00:00Z",
        "202601{:02}",
        "{:02}JAN2024:00:00:00",
        "{:02}-JAN-24 12.00.00.000000 AM",
        "{:02}-1月 -24",
        "2024-01-{:02} 10:00:00 CST",
        "2024年10月{}日 10时30分",
    ],
)
def test_date_columns_are_excluded(read_dataset, date_template):
    dataset, report = read_dataset([date_template.format(day) for day in (1, 2, 3)] * 5)
    assert "x" not in dataset.schema
    assert report.excluded_columns["x"].startswith("dates")


def test_identifiers_constants_and_rows_without_target_are_excluded(read_dataset):
    rows = "".join(f"{row * 7},C{row},1,,{row},{'ab'[row % 2]}\n" for row in range(30))
    dataset, report = read_dataset(f"CustomerID,name,one,none,x,y\n{rows}999,C30,1,,all,\n")
    assert [feature.name for feature in dataset.schema.features] == ["x"]
    assert list(report.excluded_columns) == ["CustomerID", "name", "one", "none"]
    assert (report.row_count, report.missing_target_count) == (30, 1)


def test_column_options_override_inference(read_dataset):
    feature = read_dataset(["high", "LOW", "a,b"], ordered={"x": ["low", "a,b", "high"]})[0].schema["x"]
    assert (feature.kind, feature.categories) == ("ordered", ("low", "a,b", "high"))
    assert read_dataset(["Aa", "AA"], keep_case="x")[0].schema["x"].categories == ("AA", "Aa")
    assert read_dataset([1, 1.0, 2], category="X")[0].schema["x"].categories == ("1", "2")
    assert get_first_column(read_dataset([1, 999, "999.0", 2], missing="x=999")[0]) == [1, None, None, 2]
    with pytest.raises(RulewoodError, match="'mid' is not in the order"):
        read_dataset(["high", "mid"], ordered="x=low,high")


def test_special_code_is_not_treated_as_numeric_value():
    table = pl.DataFrame({"months": [-9, 1, 2, 30, 40] * 2, "y": list("baabb") * 2})
    model = rulewood.train(table, "y", special={"months": -9}, max_rules=2)
    assert model.predict(table)["prediction"].to_list() == table["y"].to_list()
    assert model.predict_one({"months": -8}).prediction == "a"


def test_pandas_ordered_categorical_preserves_order():
    grades = pd.Categorical(["lo", "hi", "mid"] * 3, ["lo", "mid", "hi"], ordered=True)
    model = rulewood.train(pd.DataFrame({"grade": grades, "y": list("abb") * 3}), "y")
    assert model.schema["grade"].categories == ("lo", "mid", "hi")


def test_nul_character_is_preserved(read_dataset):
    assert read_dataset(["a\0b", "c"])[0].schema["x"].categories == ("a\0b", "c")


def test_quotes_and_newlines_in_values_are_parsed(read_dataset):
    dataset, _ = read_dataset("x,y\n" + '"two\nlines, ""quoted""",a\n5" disk,b\n' * 1000)
    assert dataset.schema["x"].categories == ('5" disk', 'two\nlines, "quoted"')
    assert len(dataset) == 2000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "It is empty"),
        ("x,y\n", "no rows"),
        ("x,x,y\n1,2,a\n", "Columns 1 and 2 are both named 'x'"),
        ("x,z,y\n" + "1,2,a\n" * 2000 + "1,b\n", "Line 2,002 has 2 cells"),
        ("x,z,y\n1,2,a\n1,2,a\n1,2,b,3\n", "Line 4 has 4 cells"),
        ('x,y\n1,a\n"2,b\n3,a\n', "Line 3 has a stray or unclosed quote"),
        ('y,x\na,"5 disk\nb,x\na,"q"\nb,z\n', "Line 2 has a stray"),
        ("x,y\n1,a\n" + "2" * 200_000 + ",b\n", "a cell of over 131,072"),
        (",".join(f"c{column}" for column in range(20_001)) + "\n", "the limit is 20,000"),
        ("1,a\n2,b\n", "`no_header=True`"),
    ],
    ids=range(10),
)
def test_malformed_csv_is_rejected(read_dataset, content, message):
    with pytest.raises(RulewoodError, match=message):
        read_dataset(content)


def test_arff_is_parsed_and_validated(read_dataset):
    header = "% about\n@relation r\n@attribute 'my x' {'a, b',c}\n@ATTRIBUTE y {1,2}\n@data\n"
    dataset, _ = read_dataset(header + "'a, b',1\r\n% note\n\n c , 2 % why\n?,1\n", "table.arff")
    assert (dataset.schema["my x"].categories, get_first_column(dataset)) == (("a, b", "c"), [0, 1, None])
    with pytest.raises(RulewoodError, match="Line 8 has 3 values"):
        read_dataset(header + "c,1\n\nc,1,2\n", "table.arff")
    with pytest.raises(RulewoodError, match="no rows"):
        read_dataset(header, "table.arff")


def test_truncated_or_oversized_archive_is_rejected(read_dataset, monkeypatch):
    compressed = gzip.compress(b"x,y\n" + b"1,a\n2,b\n" * 10_000)
    with pytest.raises(RulewoodError, match="archive is corrupt or truncated"):
        read_dataset(compressed[:-20], "table.csv.gz")
    monkeypatch.setattr(
        "rulewood.data.readers.text_files.get_max_decompressed_bytes", lambda compressed_size: 10_000
    )
    with pytest.raises(RulewoodError, match="decompresses to more than"):
        read_dataset(compressed, "table.csv.gz")


def test_wrong_encoding_error_shows_decoded_header(read_dataset):
    with pytest.raises(RulewoodError, match=r"As cp1252, the header reads .* set `encoding`"):
        read_dataset("年齡,購買\n1,a\n".encode("big5"), encoding="cp1252")


@pytest.mark.parametrize("directory", ["credit", "classic"])
def test_every_public_dataset_trains_unmodified(directory):
    for path in sorted(require_public_data(directory).iterdir()):
        options = {"no_header": path.name.startswith(("adult", "crx"))}
        with open_table(path, ReadOptions(**options)) as table:
            target = table.columns[-1]
        model = rulewood.train(path, target, holdout=0, max_rules=20, **options)
        assert len(model.predict(path, **options)) == model.provenance.data["rows"] >= 14, path


@pytest.mark.parametrize("algorithm", ["tree", "bayes"])
def test_dominant_column_is_reported(algorithm):
    path = require_public_data("credit/bank-full.csv.gz")
    dominant = rulewood.train(path, "y", algorithm).provenance.evaluation["dominant"]
    reduced_evaluation = rulewood.train(path, "y", algorithm, ignore="duration").provenance.evaluation
    assert (dominant["column"], dominant["auc_without"]) == ("duration", reduced_evaluation["auc"])
    assert "dominant" not in reduced_evaluation
