"""Conversion between pandas and Polars frames, without PyArrow and without copying numeric columns."""

from collections.abc import Collection
from datetime import timedelta
from itertools import starmap
from typing import Any

import numpy as np
import polars as pl

from rulewood.core.column_names import normalize_name
from rulewood.core.schema import Feature, FeatureKind
from rulewood.data.nested import flatten_frame
from rulewood.data.table import FrameTable, build_column_names


def is_pandas(data: object) -> bool:
    """Return whether `data` is a pandas DataFrame, without importing pandas."""
    return any(
        base_class.__module__.partition(".")[0] == "pandas" for base_class in type(data).__mro__
    ) and hasattr(data, "columns")


def from_pandas(frame: Any, required_columns: Collection[str] | None) -> FrameTable:
    """Convert a pandas DataFrame to a table, with only `required_columns` unless that is None."""
    keys = dict(zip(build_column_names([str(key) for key in frame.columns]), frame.columns, strict=True))
    if required_columns is not None:
        required_keys = set(map(normalize_name, required_columns))
        if required_keys <= set(map(normalize_name, keys)):  # Otherwise keep all, for the error to list.
            keys = {name: key for name, key in keys.items() if normalize_name(name) in required_keys}
    columns = {name: frame[key] for name, key in keys.items()}
    declared_features = [
        Feature(name, FeatureKind.ORDERED, tuple(map(_format_value, column.dtype.categories)))
        if column.dtype.ordered
        else Feature(name, FeatureKind.CATEGORY)
        for name, column in columns.items()
        if column.dtype == "category"
    ]
    return FrameTable(
        flatten_frame(pl.DataFrame(list(starmap(_convert_to_polars, columns.items())))),
        {"format": "pandas"},
        declared_features,
    )


def _convert_to_polars(name: str, column: Any) -> pl.Series:
    """Convert a pandas Series to a Polars series named `name`."""
    if hasattr(column.dtype, "fill_value"):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(name, column.to_numpy())
    if column.dtype.kind in "Mm" or hasattr(column.dtype, "freq"):
        return _convert_temporal_column(name, column)
    try:
        indexes, unique_values = column.factorize()
    except (TypeError, NotImplementedError):  # Lists, structs and maps are not hashable.
        return pl.Series(name, column.tolist(), pl.Object)
    first_value = next(iter(unique_values[:1]), None)
    if isinstance(first_value, timedelta) and all(isinstance(value, timedelta) for value in unique_values):
        return _convert_temporal_column(name, column.astype("timedelta64[us]"))
    if isinstance(first_value, tuple | frozenset | bytes):
        return pl.Series(name, column.tolist(), pl.Object)
    gather_indexes = pl.Series(np.ma.masked_less(indexes, 0).astype(np.uint32))
    if column.dtype.kind in "biuf":
        return pl.Series(name, unique_values.to_numpy(column.dtype.numpy_dtype))[gather_indexes]
    texts = pl.Series(name, [_format_value(value) for value in unique_values.tolist()], pl.String)
    if column.dtype == "category":
        texts = texts.cast(pl.Enum(texts.unique()))
    return texts[gather_indexes]


def _convert_temporal_column(name: str, column: Any) -> pl.Series:
    """Convert dates, timestamps, durations or the starts of periods, with any backend and unit."""
    if hasattr(column.dtype, "freq"):
        column = column.dt.to_timestamp()
    if getattr(getattr(column.dtype, "pyarrow_dtype", column.dtype), "tz", None):
        column = column.dt.tz_localize(None)
    # Polars has no unit of seconds.
    is_supported = isinstance(column.dtype, np.dtype) and np.datetime_data(column.dtype)[0] != "s"
    return pl.Series(
        name, (column if is_supported else column.astype(f"{column.dtype.kind}8[us]")).to_numpy()
    )


def _format_value(value: object) -> str:
    """Convert `value` to text, with booleans in lower case."""
    return str(value).lower() if isinstance(value, bool | np.bool_) else str(value)


def to_pandas(frame: pl.DataFrame, like: Any) -> Any:
    """Convert `frame` to a pandas DataFrame with the index of the DataFrame `like`."""
    import pandas as pd

    def convert_column(series: pl.Series) -> Any:
        """Convert an Enum series to a pandas Categorical, and any other to a writable NumPy array."""
        if isinstance(series.dtype, pl.Enum):
            codes = series.to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
            return pd.Categorical.from_codes(codes, series.dtype.categories.to_list(), validate=False)
        if series.dtype == pl.String and not series.count():  # Skip pandas' slow dtype inference.
            return pd.Series(np.empty(len(series), object), like.index, object, copy=False)
        return series.to_numpy(writable=True)

    return pd.DataFrame(
        {series.name: convert_column(series) for series in frame}, index=like.index, copy=False
    )
