"""Factorization of a column, compared with Python lists."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rulewood
from rulewood.data.encoding import factorize
from rulewood.data.encoding.factorize import FactorizedColumn

# Lengths around the 12-byte inline limit of an Arrow string view, and strings that differ in one byte.
TEXTS = [None, "", "\0", "é", "x" * 12, "x" * 13, "x" * 12 + "y", "x" * 8 + "y" + "x" * 15, "x" * 24]


def assert_round_trip(series):
    unique_values, indexes = FactorizedColumn.from_series(series)
    assert [unique_values[index] for index in indexes] == series.to_list()
    assert len(set(indexes.tolist())) == series.n_unique()


@given(st.lists(st.lists(st.sampled_from(TEXTS) | st.text(max_size=20)), min_size=1), st.integers(0, 9))
def test_chunked_and_sliced_strings_round_trip(chunks, offset):
    assert_round_trip(pl.concat([pl.Series(chunk, dtype=pl.String) for chunk in chunks])[offset:])


def test_strings_round_trip_when_all_hashes_collide(monkeypatch):
    monkeypatch.setattr(factorize, "_MULTIPLIER", np.uint64(0))
    assert_round_trip(pl.Series(TEXTS * 3))


@pytest.mark.parametrize("row_count", [3, 5000])
@pytest.mark.parametrize(
    "series",
    [
        pl.Series([f"a long name of branch {number}" for number in range(3000)] + [None]),
        pl.Series(["b", None, "a"], dtype=pl.Categorical),
        pl.Series(["b", None, "a"], dtype=pl.Enum(["a", "unused", "b"])),
        pl.Series([True, None, False]),
        pl.Series([0, 2, 7], dtype=pl.Int8),
        pl.Series([-1, None, 2]),
        pl.Series([2**32 - 1, None, 0, 2**32 - 2]),
        pl.Series([0.5, None, 1e300]),
        pl.Series([date(2020, 1, 1), None]),
        pl.Series([None]),
    ],
    ids=lambda series: str(series.dtype),
)
def test_every_dtype_round_trips(series, row_count):
    assert_round_trip(series.sample(row_count + 5, with_replacement=True, seed=0)[5:])


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32, pl.Int64, pl.Int16, pl.UInt8])
def test_nulls_in_sliced_column_are_missing(dtype):
    amounts = pl.Series("amount", [1, None, 5] * 1000, dtype)
    frame = pl.DataFrame([amounts, pl.Series("y", ["low", "none given", "high"] * 1000)])
    model = rulewood.train(frame, target="y", algorithm="tree", prune="none", holdout=0)
    assert model.predict(frame[5:])["prediction"].to_list() == frame["y"][5:].to_list()
