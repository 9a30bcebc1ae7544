"""Tests of key and date detection, global special codes and pandas dtypes, on synthetic tables."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rulewood
from rulewood.errors import OptionError
from rulewood.training.job import TrainingJob

ROWS = np.arange(200)
BASE_COLUMNS = {"x": ROWS % 7, "y": np.where(ROWS % 7 > 3, "bad", "good")}
KEYS, SERIAL_DATES, EPOCH_SECONDS = 100_002 + 7 * ROWS, 45_000 + 2 * ROWS, 1_700_000_000 + 9000 * ROWS


def read_dataset(columns, **options):
    return TrainingJob.from_options("tree", options).read_dataset(pl.DataFrame(BASE_COLUMNS | columns), "y")


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        *(
            (name, KEYS, "an identifier")
            for name in ("SK_ID_CURR", "id_loan", "LoanIDNumber", "cust_no", "APPID")
        ),
        ("loan_ref", 5000 + ROWS, "an identifier"),
        ("customer_id", np.where(ROWS % 3, np.nan, KEYS), "an identifier"),
        *(
            (name, SERIAL_DATES, "dates")
            for name in ("opened_date", "DateOfBirth", "APP_DT", "opendate", "balance_date", "valid_to_date")
        ),
        ("closed_date", np.where(ROWS % 2, 0, SERIAL_DATES + 0.25), "dates"),
        *(("created_at", EPOCH_SECONDS * scale, "dates") for scale in (1, 10**3, 10**6, 10**9)),
        ("event_time", EPOCH_SECONDS, "dates"),
        ("ts", (EPOCH_SECONDS[ROWS % 5] * 10**6).astype(str), "dates"),
        ("vintage", 2024_01 + ROWS % 12, "dates"),
        ("d1", np.where(ROWS % 9, 2024_01_01 + ROWS % 28, 9999_12_31), "dates"),
        ("d2", 2024_01_01_120000 + ROWS % 28 * 10**6, "dates"),
    ],
)
def test_keys_and_numeric_dates_are_excluded_unless_declared(name, values, reason):
    actual_reason = read_dataset({name: values})[1].excluded_columns[name]
    assert actual_reason.startswith(reason)
    option = "category" if "`category=" in actual_reason else "number"
    assert f"`{option}={name!r}`" in actual_reason
    assert name in read_dataset({name: values}, **{option: name})[0].schema


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *(
            (name, SERIAL_DATES)
            for name in (
                *(
                    "income",
                    "paid",
                    "PAID",
                    "valid",
                    "days_since_last_update",
                    "paid_to_date",
                    "balance_at_date",
                ),
                *(
                    "due_date_balance",
                    "full_time_pay",
                    "mandate",
                    "update_size",
                    "DAYS_ID_PUBLISH",
                    "id_check_count",
                ),
            )
        ),
        ("age_at_date", 18 + ROWS % 60),
        ("date_of_month", 1 + ROWS % 28),
        ("revenue", EPOCH_SECONDS),
        ("region_id", ROWS % 12),
        ("price_index", 100 + ROWS % 150),
    ],
)
def test_features_that_resemble_keys_or_dates_are_kept(name, values):
    assert read_dataset({name: values})[0].schema[name].is_numeric


@pytest.mark.parametrize("special", ["-9,-8", [-9, -8]])
def test_global_special_codes_apply_to_numeric_features_without_changing_types(special):
    columns = {"months": ROWS % 20 - 9, "home": np.where(ROWS % 2, "own", "-9"), "loan_id": KEYS}
    dataset, report = read_dataset(columns, special=special)
    assert [(feature.name, feature.kind, feature.special_codes) for feature in dataset.schema.features] == [
        ("x", "number", (-9, -8)),
        ("months", "number", (-9, -8)),
        ("home", "category", ()),
    ]
    assert list(report.excluded_columns) == ["loan_id"]
    assert dataset.schema.target == read_dataset(columns)[0].schema.target


def test_global_and_column_special_codes_are_combined():
    schema = read_dataset({"months": ROWS % 20}, special=["months=99", "-9"])[0].schema
    assert (schema["months"].special_codes, schema["x"].special_codes) == ((-9, 99), (-9,))
    with pytest.raises(OptionError, match="'months' is not a number"):
        read_dataset({"months": ROWS % 20}, special="months")


def test_declared_date_category_is_same_for_text_and_date_dtypes():
    dates = [date(2025, 1 + row % 3, 1) for row in range(len(ROWS))]
    for values in (dates, list(map(str, dates)), pl.Series(dates).cast(pl.Datetime)):
        feature = read_dataset({"cohort": values}, category="cohort")[0].schema["cohort"]
        assert feature.categories == ("2025-01-01", "2025-02-01", "2025-03-01")


DATETIMES, DURATIONS = [datetime(2025, 1, 1), datetime(2025, 2, 1), None], [timedelta(1), timedelta(2), None]
DATES = [date(2025, 1, 1), date(2025, 2, 1), None]
PANDAS_COLUMNS = [
    (DATETIMES, "datetime64[s]", "dates"),
    (DATETIMES, "datetime64[s, Europe/Paris]", "dates"),
    (DATETIMES, "period[M]", "dates"),
    (DATETIMES, "category", "dates"),
    (DURATIONS, "timedelta64[s]", "dates"),
    (DURATIONS, object, "dates"),
    (DATES, object, "dates"),
    (DATES, pd.ArrowDtype(pa.date32()), "dates"),
    (DATES, pd.ArrowDtype(pa.date64()), "dates"),
    (DATETIMES, pd.ArrowDtype(pa.timestamp("s")), "dates"),
    (DATETIMES, pd.ArrowDtype(pa.timestamp("ns", "Asia/Tokyo")), "dates"),
    (DURATIONS, pd.ArrowDtype(pa.duration("s")), "dates"),
    ([time(9), time(10), None], pd.ArrowDtype(pa.time32("s")), "dates"),
    ([[1], [2, 3], None], pd.ArrowDtype(pa.list_(pa.int64())), "holds lists"),
    ([[1, 2], [2, 3], None], pd.ArrowDtype(pa.list_(pa.int64(), 2)), "holds lists"),
    ([[{"a": 1}], [{"a": 2}], None], pd.ArrowDtype(pa.list_(pa.struct({"a": pa.int64()}))), "holds lists"),
    ([[("a", 1)], [], None], pd.ArrowDtype(pa.map_(pa.string(), pa.int64())), "holds lists"),
    ([b"a", b"\xff", None], pd.ArrowDtype(pa.binary()), "holds lists"),
    ([(1,), (2, 3), None], object, "holds lists"),
    ([None] * 3, pd.ArrowDtype(pa.null()), "empty"),
    ([pd.Interval(0, 1), pd.Interval(1, 2), None], "interval", "category"),
    (["a", "b", None], pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string())), "category"),
    ([True, False, None], pd.ArrowDtype(pa.bool_()), "category"),
    ([Decimal("1.5"), Decimal("2.5"), None], pd.ArrowDtype(pa.decimal128(5, 2)), "number"),
    ([1.5, 2.5, None], "float16", "number"),
]


@pytest.mark.parametrize(("values", "dtype", "expected"), PANDAS_COLUMNS, ids=str)
def test_pandas_dtypes_train_and_score(values, dtype, expected):
    frame = pd.DataFrame(BASE_COLUMNS | {"extra": pd.Series((values * 70)[: len(ROWS)], dtype=dtype)})
    model = rulewood.train(frame, "y", "bayes", holdout=0)
    assert (model.provenance.data["left_out"].get("extra") or model.schema["extra"].kind).startswith(expected)
    ignoring_model = rulewood.train(frame, "y", "bayes", holdout=0, ignore="extra")
    for trained_model in (model, ignoring_model):
        assert trained_model.predict(frame)["prediction"].tolist() == frame["y"].tolist()


@pytest.mark.parametrize("row_count", [200, 20_000])
def test_name_containing_id_is_a_key_only_if_the_values_confirm_it(row_count):
    rng = np.random.default_rng(0)
    scores, row_numbers = rng.integers(0, 1000, row_count), rng.permutation(row_count) + 1
    measurements = dict.fromkeys(["id_risk", "id_score", "IdCheck", "customer_id_risk"], scores)
    keys = dict.fromkeys(["customer_id", "id", "id_cliente", "loan_no"], scores)
    keys |= {"id_dossier": row_numbers, "id_rating": row_numbers, "APP_ID_CUR": scores + 500_000}
    frame = pl.DataFrame(measurements | keys | {"y": rng.choice(["good", "bad"], row_count)})
    dataset, report = TrainingJob.from_options("tree", {}).read_dataset(frame, "y")
    assert [feature.name for feature in dataset.schema.features] == list(measurements)
    assert report.excluded_columns.keys() == keys.keys()
