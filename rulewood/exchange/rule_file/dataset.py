"""The table from which a rule file import infers features and computes rule statistics."""

from dataclasses import replace

import numpy as np
import polars as pl

from rulewood.core.column_names import normalize_name
from rulewood.core.dataset import Dataset
from rulewood.core.schema import Feature, Schema
from rulewood.data.dataset_builder import read_weights
from rulewood.data.encoding.booleans import fit_boolean_feature
from rulewood.data.encoding.columns import ColumnEncoder
from rulewood.data.encoding.number_formats import NumberReader
from rulewood.data.inference.column_options import ColumnSpec
from rulewood.data.inference.column_types import (
    fit_categorical_feature,
    fit_numeric_feature,
    infer_column_type,
)
from rulewood.data.inference.target import read_target
from rulewood.data.table import Table
from rulewood.errors import CellError, DataError, format_list


class ImportTable:
    """A table that is read into memory and encoded on demand."""

    def __init__(self, table: Table) -> None:
        self._table, self._frame = table, table.read_all(set(table.columns))
        self._number_reader = NumberReader(table.decimal_separator, table.default_decimal_separator)
        self._encoder = ColumnEncoder(self._frame, self._number_reader)
        self._normalized_names = set(map(normalize_name, table.columns))
        self.metadata = table.metadata

    def has_column(self, name: str) -> bool:
        """Return whether the table has a column that matches `name` after normalization."""
        return normalize_name(name) in self._normalized_names

    def infer_feature(self, name: str) -> Feature:
        """Infer the kind and categories of a feature from the column `name`."""
        series = self._get_series(name, self._frame)
        return self.complete_feature(Feature(series.name, infer_column_type(series, self._encoder).kind))

    def complete_feature(self, feature: Feature) -> Feature:
        """Return `feature` with the categories of its column, and whether the column has missing values."""
        series = self._get_series(feature.name, self._frame)
        with self._table.add_error_location(range(len(series))):
            if feature.is_numeric:
                fitted, column = fit_numeric_feature(feature, series, self._encoder)
                return fitted if fitted.notation else self._encoder.fit_notation(fitted, series, column)
            return fit_boolean_feature(*fit_categorical_feature(feature, series))[0]

    def add_training_range(self, feature: Feature) -> Feature:
        """Return `feature` with the range and notation of its column, if it is numeric and has no range."""
        if not feature.is_numeric or feature.training_range or not self.has_column(feature.name):
            return feature
        return replace(self.complete_feature(feature), had_missing=feature.had_missing)

    def is_numeric_target(self, name: str) -> bool:
        """Return whether the column `name` is inferred to be a regression target."""
        with self._table.add_error_location(range(self._frame.height)):
            series = self._get_series(name, self._frame)
            return read_target(ColumnSpec(Feature(name)), series, self._encoder, True, None)[0].is_numeric

    def build_dataset(
        self, schema: Schema, required_features: frozenset[str], weight_column: str | None
    ) -> Dataset:
        """Encode the rows that have a target value and a positive weight.

        Args:
            schema: The schema of the rule file.
            required_features: The features that the rules test. Any other is dropped if the table lacks it.
            weight_column: The name of the sample weight column, if any.

        Raises:
            DataError: If a column is absent, a value cannot be encoded, or no row has a target value.
        """
        target = replace(schema.target, refuse_unseen=False)
        with self._table.add_error_location(range(self._frame.height)):
            targets = self._encoder.encode(target, self._get_series(target.name, self._frame))
            if schema.labels and (is_unseen := targets == target.unseen_code).any():
                raise CellError(
                    target.name, int(is_unseen.argmax()), f"the classes are {format_list(schema.labels)}"
                )
        if not len(row_indexes := np.flatnonzero(targets == targets)):
            raise DataError(f"The table has no rows with a value of {target.name!r}.")
        frame = self._frame[row_indexes]
        encoder = ColumnEncoder(frame, self._number_reader)
        features = tuple(
            feature
            for feature in schema.features
            if feature.name in required_features or self.has_column(feature.name)
        )
        with self._table.add_error_location(row_indexes):
            feature_series = [(feature, self._get_series(feature.name, frame)) for feature in features]
            columns = tuple(
                fit_numeric_feature(feature, series, encoder)[1]
                if feature.is_numeric
                else encoder.encode(feature, series)
                for feature, series in feature_series
            )
            weights = read_weights(self._get_series(weight_column, frame), encoder) if weight_column else None
        data = Dataset(replace(schema, features=features), columns, targets[row_indexes], weights)
        return data if weights is None else data.take_rows(weights > 0)

    def _get_series(self, name: str, frame: pl.DataFrame) -> pl.Series:
        """Return the column of `frame` that `name` resolves to."""
        return frame.get_column(self._table.resolve_columns([name])[0])
