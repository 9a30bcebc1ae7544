"""`profile`: summary statistics of each column, and its relevance to the target."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rulewood.core.dataset import Dataset
from rulewood.data.inference.column_options import ColumnOptions
from rulewood.data.sources import DataSource, open_table
from rulewood.data.table import FrameTable, ReadOptions, Table
from rulewood.derivation.inference import build_derived_dataset
from rulewood.errors import OptionError
from rulewood.options import build_options, validate_option_names
from rulewood.preprocessing.fitting import PreparationOptions, fit_preparation
from rulewood.preprocessing.learner import select_features
from rulewood.stats.feature_scores import compute_entropy, compute_relevance

PROFILE_OPTIONS = (ReadOptions, ColumnOptions, PreparationOptions)
_PLACEHOLDER_TARGET = "(no target)"


@dataclass(frozen=True)
class ColumnProfile:
    """One column's type and summary statistics. The relevance scores are None without a target."""

    name: str
    type: str
    missing_fraction: float
    distinct_count: int
    gain: float | None = None
    gain_ratio: float | None = None
    information_value: float | None = None


@dataclass(frozen=True)
class TableProfile:
    """The result of `profile`."""

    row_count: int
    target: str | None
    entropy: float | None
    """The entropy of the target classes in bits. None for a numeric target or no target."""
    columns: list[ColumnProfile]
    """The columns by descending information gain, or in table order without a target."""
    excluded_columns: dict[str, str]
    """The reason that each excluded column would not be used in training."""


class _PlaceholderTargetTable(FrameTable):
    """A table with an uninformative target column added, for profiling without a target."""

    def __init__(self, table: Table) -> None:
        frame = table.read_all(text_columns=set(table.columns)).with_columns(
            (pl.int_range(pl.len()) % 2).alias(_PLACEHOLDER_TARGET)
        )
        super().__init__(
            frame,
            table.metadata,
            [replace(feature, name=name) for name, feature in table.declared_features.items()],
        )
        self.decimal_separator, self.default_decimal_separator = (
            table.decimal_separator,
            table.default_decimal_separator,
        )


def profile(data: DataSource, target: str | None = None, **options: object) -> TableProfile:
    """Summarize each column as a learner would see it, after type inference and preprocessing.

    Args:
        data: The table: a data frame, a file or directory path, or a database URL.
        target: The column to score relevance against. None omits the relevance scores.
        **options: The reading, column and preprocessing options of `train`.

    Returns:
        A `TableProfile` with each column's type, missing fraction and distinct count and, with a target, its
        information gain, gain ratio and information value.

    Raises:
        OptionError: An option is invalid, or `select` or entropy discretization is set without `target`.
        DataError: `data` cannot be read or lacks `target`.
    """
    validate_option_names(options, PROFILE_OPTIONS)
    preparation_options = build_options(PreparationOptions, options)
    uses_entropy_cuts = any(
        text.rpartition("=")[2].startswith("entropy") for text in preparation_options.discretize
    )
    if not target and (preparation_options.select or uses_entropy_cuts):
        raise OptionError("`select` and `discretize='entropy'` need `target`.")
    with open_table(
        data, build_options(ReadOptions, options), expected_columns=[target] if target else ()
    ) as table:
        source = table if target else _PlaceholderTargetTable(table)
        raw_dataset, ingestion_report = build_derived_dataset(
            source, target or _PLACEHOLDER_TARGET, build_options(ColumnOptions, options), numbers_allowed=True
        )
    dataset = select_features(
        fit_preparation(raw_dataset, preparation_options).transform_dataset(raw_dataset),
        preparation_options.select,
    )
    columns = [
        _profile_column(dataset, index, target is not None) for index in range(len(dataset.schema.features))
    ]
    return TableProfile(
        len(dataset),
        target and dataset.schema.target.name,
        compute_entropy(np.bincount(dataset.class_indexes, dataset.weights))
        if target and dataset.schema.labels
        else None,
        sorted(columns, key=lambda column: -(column.gain or 0)),
        ingestion_report.excluded_columns,
    )


def _profile_column(data: Dataset, index: int, has_target: bool) -> ColumnProfile:
    """Return the profile of the feature at `index`."""
    feature, values = data.schema.features[index], data.get_column(index)
    is_missing = np.isnan(values)
    missing_fraction = float(np.average(is_missing, weights=data.weights))
    summary = feature.name, str(feature.kind), missing_fraction, len(np.unique(values[~is_missing]))
    if not has_target:
        return ColumnProfile(*summary)
    scores = compute_relevance(data, index)
    return ColumnProfile(*summary, scores.gain, scores.gain_ratio, scores.information_value)
