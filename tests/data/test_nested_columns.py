"""Nested records and struct columns read as dotted columns."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rulewood
from rulewood.data.nested import MAX_NESTING_DEPTH
from rulewood.data.output import Output
from rulewood.data.partitions import list_partitions
from rulewood.data.readers import json_lines
from rulewood.data.sources import open_table
from rulewood.data.table import ReadOptions
from rulewood.errors import DataError, FieldError
from rulewood.scoring import predict_to_file

RECORDS = [
    {"id": 1, "person": None},
    {"id": 2, "person": {"age": 30, "home": {"city": "Oslo"}}},
    {"id": 3, "person": {"age": 41, "home": None}},
    {"id": 4, "person": {"home": {"city": "Rome"}}},
]
EXPECTED_COLUMNS = {
    "id": [1, 2, 3, 4],
    "person.age": [None, 30, 41, None],
    "person.home.city": [None, "Oslo", None, "Rome"],
}
SOURCE_FORMATS = ["jsonl", "json", "polars", "parquet", "pandas", "pandas_arrow"]


def create_source(records, source_format, directory):
    path = directory / f"records.{source_format}"
    match source_format:
        case "jsonl":
            path.write_text("\n".join(map(json.dumps, records)))
        case "json":
            path.write_text(json.dumps(records))
        case "parquet":
            pl.from_arrow(pa.Table.from_pylist(records)).write_parquet(path)
        case "polars":
            return pl.from_arrow(pa.Table.from_pylist(records))
        case "pandas":
            return pd.DataFrame(records)
        case "pandas_arrow":
            return pa.Table.from_pylist(records).to_pandas(types_mapper=pd.ArrowDtype)
    return path


def read_columns(source):
    with open_table(source, ReadOptions()) as table:
        assert pl.concat(table.iter_batches()).equals(table.read_all())
        return table.read_all().to_dict(as_series=False)


@pytest.mark.parametrize("source_format", SOURCE_FORMATS)
def test_members_are_dotted_columns(source_format, tmp_path):
    assert read_columns(create_source(RECORDS, source_format, tmp_path)) == EXPECTED_COLUMNS


def test_partitions_have_dotted_columns(tmp_path):
    (partition,) = list_partitions(create_source(RECORDS, "parquet", tmp_path))
    assert partition.read().to_dict(as_series=False) == EXPECTED_COLUMNS


def test_members_can_first_occur_in_a_later_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "compute_object_batch_size", lambda column_count: 1)
    assert read_columns(create_source(RECORDS, "jsonl", tmp_path)) == EXPECTED_COLUMNS


def test_pandas_nulls_and_numpy_scalars_in_dicts():
    people = [np.nan, {"age": np.int64(3), "city": np.nan}, {"age": pd.NA, "city": "Oslo"}, {}]
    assert read_columns(pd.DataFrame({"person": people})) == {
        "person.age": [None, 3, None, None],
        "person.city": [None, None, "Oslo", None],
    }


@pytest.mark.parametrize("source_format", SOURCE_FORMATS)
def test_collision_with_a_flat_name_is_an_error(source_format, tmp_path):
    with pytest.raises(DataError, match=r"'a\.b' is both a flat name and a member"):
        read_columns(create_source([{"a.b": 1, "a": {"b": 2}}], source_format, tmp_path))


@pytest.mark.parametrize("source_format", ["jsonl", "polars", "pandas"])
def test_nesting_limit(source_format, tmp_path):
    record = {"a": 1}
    for _ in range(MAX_NESTING_DEPTH):
        record = {"a": record}
    expected_name = ".".join("a" * (MAX_NESTING_DEPTH + 1))
    assert read_columns(create_source([record], source_format, tmp_path)) == {expected_name: [1]}
    with pytest.raises(DataError, match="nesting limit of 32 levels"):
        read_columns(create_source([{"a": record}], source_format, tmp_path))


@pytest.mark.parametrize("source_format", ["jsonl", "pandas"])
def test_object_in_a_number_field_is_an_error(source_format, tmp_path):
    source = create_source([{"income": 1}, {"income": {"net": 2}}], source_format, tmp_path)
    with pytest.raises(FieldError, match=r"'income', (line|row) 2: .* is not a number"):
        rulewood.from_flow("FLOW\nFIELD income number\nOUTPUT double = income * 2", {}).predict(source)


@pytest.mark.parametrize("source_format", ["jsonl", "parquet", "pandas"])
def test_model_trained_on_nested_data_scores_its_records(source_format, tmp_path):
    ages = np.random.default_rng(0).integers(18, 70, 200).tolist()
    records = [{"person": {"age": age}, "default": "yes" if age < 35 else "no"} for age in ages]
    source = create_source(records, source_format, tmp_path)
    model = rulewood.train(source, "default", holdout=0)
    expected_labels = [record["default"] for record in records]
    assert [feature.name for feature in model.inputs] == ["person.age"]
    assert [model.predict_one(record).prediction for record in records] == expected_labels
    assert list(model.predict(source)["prediction"]) == expected_labels


def test_structs_are_preserved_from_parquet_to_parquet(tmp_path):
    flow = rulewood.from_flow("FLOW\nFIELD person.age number\nOUTPUT age = person.age", {})
    source = create_source(RECORDS, "parquet", tmp_path)
    for name in ("out.parquet", "out.csv"):
        predict_to_file(flow, source, Output(tmp_path / name))
    assert pl.read_parquet(tmp_path / "out.parquet").drop("age").equals(pl.read_parquet(source))
    assert pl.read_csv(tmp_path / "out.csv").columns == [*EXPECTED_COLUMNS, "age"]


def test_members_of_a_parent_that_is_always_null_are_missing(tmp_path):
    flow = rulewood.from_flow("FLOW\nFIELD person.age number\nOUTPUT age = person.age", {})
    assert flow.predict(create_source(RECORDS[:1], "jsonl", tmp_path))["age"].to_list() == [None]
    with pytest.raises(FieldError, match=r"no column 'person\.age'"):
        flow.predict(create_source([{"person": 5}], "jsonl", tmp_path))
