"""Property test: a synthetic table has the same schema at any size, from any source and on Dask."""

import csv
import json
import sqlite3
from contextlib import closing
from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from rulewood.training.job import TrainingJob

ROW_COUNT = 600
OPTIONS = {"missing": "unknown", "special": "-9,-8"}
EXPECTED_KINDS = {
    "income": "number",
    "months": "number",
    "late_fraction": "number",
    "amount_text": "number",
    "rate_text": "number",
    "almost_yyyymmdd": "number",
    "fractional_id": "number",
    "id_risk": "number",
    "id_score": "number",
    "id_check": "number",
    "region": "category",
    "rare_code": "category",
    "long_code": "category",
    "half_dates": "category",
    "spelling": "category",
}
EXPECTED_EXCLUSIONS = {
    "month_start": "dates",
    "sparse_dates": "dates",
    "opened_date": "dates",
    "event_time": "dates",
    "yyyymmdd": "dates",
    "SK_ID_CURR": "an identifier",
    "id_cliente": "an identifier",
    "id_dossier": "an identifier",
    "tags": "holds lists",
    "constant": "constant",
    "blank": "empty",
}


def generate_columns(seed):
    """Return columns of Python values. Several have a type that a single random row decides."""
    rng = np.random.default_rng(seed)

    def draw(values):
        return [values[index] for index in rng.integers(len(values), size=ROW_COUNT)]

    def replace_one(values, value):
        values[rng.integers(ROW_COUNT // 2, ROW_COUNT)] = value
        return values

    month_starts = [f"2025-{month:02}-01" for month in range(1, 13)]
    calendar_dates = [int(f"{date(2024, 1, 1) + timedelta(days):%Y%m%d}") for days in range(300)]
    return {
        "income": draw([None, *rng.normal(50, 15, 400).round(2).tolist()]),
        "months": replace_one(draw([-9, -8, *range(3, 60)]), 1),
        "late_fraction": replace_one(draw(range(500)), 0.5),
        "amount_text": replace_one(draw([str(amount) for amount in range(100, 900)]), "$12,345.50"),
        "rate_text": draw(["unknown", *(f"{rate / 10}%" for rate in range(10, 400))]),
        "almost_yyyymmdd": replace_one(draw(calendar_dates), 2024_01_77),
        "fractional_id": replace_one(draw(range(10_000)), 5000.5),
        "region": replace_one(draw(["north", "south", "unknown", None]), "island"),
        "rare_code": replace_one(draw([str(code) for code in range(1, 30)]), "007"),
        "long_code": replace_one(draw(range(1, 30)), 4_000_000_000_000_000),
        "half_dates": ["2025-01-01" if row % 2 == 0 else "pending" for row in range(ROW_COUNT)],
        "spelling": rng.permutation(["Rent"] * 151 + ["rent"] * 150 + ["own"] * (ROW_COUNT - 301)).tolist(),
        "month_start": draw(month_starts),
        "sparse_dates": draw([*month_starts, *["unknown"] * 100]),
        "opened_date": draw([0, *range(45_000, 45_400)]),
        "event_time": draw(range(1_700_000_000, 1_710_000_000)),
        "yyyymmdd": draw(calendar_dates),
        "SK_ID_CURR": draw(range(100_000, 100_400)),
        "tags": draw([["new"], ["new", "online"], []]),
        "constant": [1] * ROW_COUNT,
        "blank": [None] * ROW_COUNT,
        "y": draw(["good", "bad"]),
        "id_risk": draw(range(1000)),
        "id_score": draw(range(300, 851)),
        "id_check": draw(range(1, 400)),
        "id_cliente": draw(range(1, 400)),
        "id_dossier": replace_one(draw(range(9000, 9400)), 10_000),
    }


def build_frame(columns):
    return pl.DataFrame(columns, strict=False).with_columns(pl.col("blank").cast(pl.String))


def write_source(source_format, columns, directory):
    """Return the source and its read options."""
    path = directory / f"table.{source_format}"
    if source_format in ("csv", "xlsx", "sqlite"):
        columns = columns | {"tags": list(map(json.dumps, columns["tags"]))}
    rows = list(zip(*columns.values(), strict=True))
    match source_format:
        case "polars":
            return build_frame(columns), {}
        case "pandas":
            return pd.DataFrame(columns), {}
        case "parquet":
            build_frame(columns).write_parquet(path, row_group_size=100)
        case "csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([columns, *rows])
        case "jsonl":
            path.write_text("".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows))
        case "xlsx":
            with xlsxwriter.Workbook(path) as workbook:
                sheet = workbook.add_worksheet()
                for index, row in enumerate([list(columns), *rows]):
                    sheet.write_row(index, 0, row)
        case "sqlite":
            with closing(sqlite3.connect(path)) as connection, connection:
                connection.execute(f"CREATE TABLE loans ({', '.join(columns)})")
                connection.executemany(f"INSERT INTO loans VALUES ({', '.join('?' * len(columns))})", rows)
            return f"sqlite:///{path}", {"table": "loans"}
    return path, {}


def read_schema(source, **options):
    dataset, report = TrainingJob.from_options("tree", options).read_dataset(source, "y")
    return dataset.schema, report.excluded_columns


def repeat_rows(columns, repeat_count):
    return {name: values * repeat_count for name, values in columns.items()}


@pytest.fixture(scope="module", params=range(3))
def reference(request):
    """Return the columns of one seed, and their schema and exclusions at the default batch sizes."""
    columns = generate_columns(request.param)
    return columns, read_schema(build_frame(columns), **OPTIONS)


def test_reference_schema_has_expected_types(reference):
    _, (schema, exclusions) = reference
    assert {feature.name: feature.kind for feature in schema.features} == EXPECTED_KINDS
    assert exclusions.keys() == EXPECTED_EXCLUSIONS.keys()
    assert all(exclusions[name].startswith(reason) for name, reason in EXPECTED_EXCLUSIONS.items())
    assert schema["months"].training_range == (1, 59)
    assert schema["spelling"].categories == ("own", "Rent")


@pytest.mark.parametrize("repeat_count", [1, 4])
@pytest.mark.parametrize("source_format", ["csv", "xlsx", "jsonl", "parquet", "sqlite", "pandas", "polars"])
def test_schema_is_independent_of_source_and_size(
    reference, source_format, repeat_count, tmp_path, monkeypatch
):
    monkeypatch.setattr("rulewood.data.table._CELLS_PER_BATCH", 30_000)
    monkeypatch.setattr("rulewood.data.readers.text_files._CHUNK_BYTES", 25_000)
    columns, expected = reference
    source, read_options = write_source(source_format, repeat_rows(columns, repeat_count), tmp_path)
    assert read_schema(source, **OPTIONS, **read_options) == expected


@pytest.fixture(scope="module")
def scheduler():
    """Return the address of an in-process cluster, whose workers see patched constants."""
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
    ) as cluster:
        yield cluster.scheduler_address


@pytest.fixture
def read_cluster_schema(scheduler, tmp_path, monkeypatch):
    """Return a function that infers a frame's schema on Dask from a sample of about 30 random rows."""
    from rulewood.cluster.dataset_builder import read_on_cluster

    monkeypatch.setattr("rulewood.cluster.dataset_builder._SAMPLE_ROWS", 30)
    monkeypatch.setattr("rulewood.cluster.column_summary.MAX_CATEGORIES", 40)

    def read(frame, partition_rows, **options):
        for index, partition in enumerate(frame.iter_slices(partition_rows)):
            partition.write_parquet(tmp_path / f"part-{index}.parquet")
        job = TrainingJob.from_options("tree", options)
        with read_on_cluster(
            tmp_path, "y", scheduler, job.read_options, job.column_options, True, job.read_dataset
        ) as (dataset, report):
            return dataset.schema, report.excluded_columns

    return read


@pytest.mark.parametrize(("repeat_count", "partition_rows"), [(1, 600), (1, 70), (4, 1000)])
def test_schema_is_same_on_dask(reference, read_cluster_schema, repeat_count, partition_rows):
    columns, expected = reference
    frame = build_frame(repeat_rows(columns, repeat_count))
    assert read_cluster_schema(frame, partition_rows, **OPTIONS) == expected


@pytest.mark.parametrize("max_hashes", [2**19, 2**17])
def test_identifiers_are_same_on_dask(read_cluster_schema, monkeypatch, max_hashes):
    monkeypatch.setattr("rulewood.cluster.column_summary._MAX_HASHES", max_hashes)
    rows = np.arange(140_000)
    numbers = [str(row) for row in rows]
    frame = pl.DataFrame(
        {
            "column_1": rows,
            "price_index": rows % 100_000,
            "one_code": [*numbers[:90_001], "007", *numbers[90_002:]],
            "no_code": numbers,
            "y": rows % 2,
        }
    )
    schema, exclusions = read_cluster_schema(frame, 50_000)
    assert (schema, exclusions) == read_schema(frame)
    assert list(exclusions) == ["column_1", "one_code"]


def test_dates_in_large_csv_are_excluded(tmp_path):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "snapshot": rng.choice([f"2025-{month:02}-01" for month in range(1, 13)], 60_000),
            "home": rng.choice(["own", "rent"], 60_000),
            "amount": rng.integers(1000, 1020, 60_000),
            "y": rng.choice(["good", "bad"], 60_000),
        }
    )
    frame.write_csv(tmp_path / "large.csv")
    frame.head(1000).write_csv(tmp_path / "small.csv")
    schema, exclusions = read_schema(tmp_path / "large.csv")
    assert (schema, exclusions) == read_schema(tmp_path / "small.csv")
    assert list(exclusions) == ["snapshot"]


def test_regression_target_is_detected_from_all_rows():
    targets = np.zeros(50_000)
    targets[1:400:3] = np.arange(133) + 0.5  # A sample of every third row has only zeros.
    assert read_schema(pl.DataFrame({"x": np.arange(50_000) % 7, "y": targets}))[0].target.is_numeric
