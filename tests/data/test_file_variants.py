"""Every CSV dialect and encoding of a table trains the same rules as the in-memory frame."""

import csv
import gzip
import io

import polars as pl
import pytest

import rulewood
from rulewood.rules.rule_statistics import list_rules
from tests.support import textbook
from tests.support.public_data import require_public_data


@pytest.fixture(scope="module", params=["notebook", "bank"])
def frame(request):
    """Provide a table whose numbers have thousands and fractional digits, to exercise every number format."""
    if request.param == "notebook":
        return textbook.parse_table(textbook.NOTEBOOK).with_columns(pl.col("收入") * 100 + 0.5)
    bank = pl.read_csv(require_public_data("credit/bank.csv"), separator=";").rename({"age": "âge"})
    return bank.with_columns(pl.col("duration") + 0.25, pl.col("job").replace("retired", "retraité"))


def format_csv(
    frame,
    delimiter=",",
    format_number=str,
    format_text=str,
    preamble="",
    line_ending="\n",
    header=True,
    **dialect,
):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n", **dialect)
    writer.writerows([map(format_text, frame.columns)] * header)
    writer.writerows(
        [format_text(value) if isinstance(value, str) else format_number(value) for value in row]
        for row in frame.rows()
    )
    return preamble + file.getvalue().replace("\n", line_ending)


def format_european_number(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


CSV_VARIANTS = {
    "semicolons": {"delimiter": ";"},
    "tabs": {"delimiter": "\t"},
    "decimal commas": {"delimiter": ";", "format_number": lambda number: str(number).replace(".", ",")},
    "thousands commas": {"format_number": "{:,}".format},
    "thousands points": {"delimiter": ";", "format_number": format_european_number},
    "thousands spaces": {
        "delimiter": ";",
        "format_number": lambda number: format_european_number(number).replace(".", "\u202f"),
    },
    "dollars": {"format_number": lambda number: f"${number:,}" if number >= 0 else f"(${-number:,})"},
    "euros": {"delimiter": ";", "format_number": lambda number: f"{format_european_number(number)} €"},
    "percentages": {"format_number": lambda number: f"{number * 100}%"},
    "CRLF": {"line_ending": "\r\n"},
    "CR": {"line_ending": "\r"},
    "blank rows": {"line_ending": "\n\n,,,\n"},
    "title": {"preamble": "Customers 2026\nExported,2026-03-01\n\n"},
    "padded title": {"preamble": "Customers 2026,,,\n,,,\n"},
    "spaces": {"format_number": " {} ".format, "format_text": " {} ".format},
    "quotes": {"quoting": csv.QUOTE_ALL},
    "trailing delimiter": {"line_ending": ",\n"},
}


def train_rules(source, target, **options):
    model = rulewood.train(source, target, holdout=0, **options)
    return [(rule.text, rule.counts) for rule in list_rules(model.body, model.schema)]


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_same_rules_and_predictions(frame, variant, tmp_path, monkeypatch):
    monkeypatch.setattr("rulewood.data.readers.text_files._CHUNK_BYTES", 100_001)
    path, target = tmp_path / "table.csv", frame.columns[-1]
    path.write_text(format_csv(frame, **CSV_VARIANTS[variant]), newline="")
    assert train_rules(path, target) == train_rules(frame, target)
    model = rulewood.train(path if variant == "percentages" else frame, target, holdout=0)
    assert model.predict(path).equals(model.predict(frame))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "gbk", "big5|cp1252"])
def test_encoding_is_detected(frame, encoding, tmp_path):
    codec_name = encoding.split("|")[0 if "婚姻" in frame.columns else -1]
    if codec_name == "gbk" and "job" in frame.columns:
        frame = frame.rename({"âge": "年龄"}).with_columns(pl.col("job").replace("retraité", "退休人员"))
    path = tmp_path / "table.csv.gz"
    path.write_bytes(gzip.compress(format_csv(frame).encode(codec_name)))
    assert train_rules(path, frame.columns[-1]) == train_rules(frame, frame.columns[-1])


def test_headerless_file_gets_numbered_columns(frame, tmp_path):
    (path := tmp_path / "table.data").write_text(format_csv(frame, header=False, preamble="|a comment\n"))
    numbered_frame = frame.rename(
        {name: f"column_{column_number}" for column_number, name in enumerate(frame.columns, 1)}
    )
    assert train_rules(path, numbered_frame.columns[-1], no_header=True) == train_rules(
        numbered_frame, numbered_frame.columns[-1]
    )


def test_headers_are_case_insensitive_at_prediction(frame, tmp_path):
    (path := tmp_path / "table.csv").write_text(format_csv(frame, format_text=str.upper))
    model = rulewood.train(frame, frame.columns[-1], holdout=0)
    assert model.predict(path).equals(model.predict(frame))
