"""Schema inference and encoding of a training table, with a report of what was inferred."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rulewood.core.column_names import normalize_name
from rulewood.core.dataset import Dataset
from rulewood.core.schema import Feature, FeatureKind, Schema
from rulewood.data.encoding.columns import ColumnEncoder
from rulewood.data.encoding.number_formats import NumberReader
from rulewood.data.inference.column_options import ColumnOptions, ColumnSpec, build_column_specs
from rulewood.data.inference.column_types import InferredFeature, fit_numeric_feature, infer_feature
from rulewood.data.inference.roles import read_groups, read_times
from rulewood.data.inference.target import read_target, resolve_positive_class, validate_target
from rulewood.data.inference.value_counts import ValueCounter
from rulewood.data.table import Table, select_columns
from rulewood.errors import CellError, DataError, OptionError, format_list
from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.threads import map_in_threads

_MAX_STORED_SKIPPED_ROWS = 1000


class PolicyColumns(NamedTuple):
    """The raw columns that a policy may test, with the row order of the dataset's `table_*` arrays."""

    series_by_key: Mapping[str, pl.Series]
    """The columns by normalized name."""
    encoder: ColumnEncoder


@dataclass
class IngestionReport:
    """A summary of how a training table was read: its source, row counts and excluded columns."""

    source_metadata: dict[str, str]
    row_count: int = 0
    missing_target_count: int = 0
    weight_unit: float = 1.0
    """The raw weight that counts as one row."""
    excluded_columns: dict[str, str] = field(default_factory=dict)
    """The exclusion reason of each column that is not a feature."""
    notes: dict[str, str] = field(default_factory=dict)
    skipped_rows: dict[int, str] = field(default_factory=dict)
    """The first items of `Table.skipped_rows`."""
    policy_features: tuple[Feature, ...] = ()
    """The policy's numeric fields whose columns are neither features nor protected, with their ranges."""
    policy_columns: PolicyColumns | None = None
    """None if the rows are not in this process."""

    def to_dict(self) -> dict[str, Any]:
        """Serialize the report under the keys that `provenance.data` stores."""
        skipped_rows = [{"row": number, "kind": kind} for number, kind in self.skipped_rows.items()]
        return {
            "source": dict(self.source_metadata),
            "rows": self.row_count,
            "rows_without_target": self.missing_target_count,
            "weight_unit": self.weight_unit,
            "left_out": dict(self.excluded_columns),
            "notes": dict(self.notes),
            **({"skipped_rows": skipped_rows} if skipped_rows else {}),
        }


def build_dataset(
    table: Table,
    target: str,
    options: ColumnOptions,
    numbers_allowed: bool = False,
    counters: Mapping[str, ValueCounter] | None = None,
) -> tuple[Dataset, IngestionReport]:
    """Read a table, infer its schema and encode its rows.

    Args:
        table: The open training table.
        target: The name of the target column.
        options: The declared column types and roles.
        numbers_allowed: Whether the target may be numeric.
        counters: If `table` is a sample, the value counts of the entire table, by column.

    Returns:
        The dataset and the ingestion report. Rows with a missing target or a zero weight are excluded.

    Raises:
        DataError: If the table has no rows or no usable feature, or the target or a value is invalid.
        OptionError: If `options` are inconsistent with each other or with the table.
    """
    (target,) = table.resolve_columns([target])
    weight_columns, time_columns, group_columns = (
        table.resolve_columns([name] if name else [])
        for name in (options.weight, options.time, options.group)
    )
    role_columns = [target, *weight_columns, *time_columns, *group_columns]
    if len(set(role_columns)) < len(role_columns):
        raise OptionError(
            "`target`, `weight`, `time` and `group` must name different columns, "
            f"got {format_list(role_columns)}."
        )
    specs = build_column_specs(table, options)
    specs |= {name: replace(specs[name], counter=counter) for name, counter in (counters or {}).items()}
    report = IngestionReport(
        table.metadata, excluded_columns=dict.fromkeys(table.resolve_columns(options.ignore), "ignored")
    )
    report.excluded_columns |= dict.fromkeys(time_columns, "the `time` column") | dict.fromkeys(
        group_columns, "the `group` column"
    )
    inherited_keys = set(map(normalize_name, options.protected_if_present))
    protected = list(
        dict.fromkeys(
            [
                *table.resolve_columns(options.protected),
                *(column for column in table.columns if normalize_name(column) in inherited_keys),
            ]
        )
    )
    report.excluded_columns |= dict.fromkeys(protected, "protected")
    feature_names = [name for name in table.columns if name not in {*role_columns, *report.excluded_columns}]
    text_columns = {
        target,
        *time_columns,
        *group_columns,
        *(name for name, spec in specs.items() if _needs_text(spec)),
    }
    policy_keys = set(map(normalize_name, options.policy_columns))
    policy_names = [name for name in table.columns if normalize_name(name) in policy_keys]
    frame = select_columns(
        table.read_all(text_columns),
        dict.fromkeys([*role_columns, *protected, *feature_names, *policy_names]),
    )
    if not frame.height:
        raise DataError("The table has no rows.")
    _check_repeated_header(table, frame)
    report.skipped_rows = dict(sorted(table.skipped_rows.items())[:_MAX_STORED_SKIPPED_ROWS])

    with table.add_error_location(range(frame.height)):
        target_feature, target_values = read_target(
            specs[target],
            frame.to_series(),
            _create_encoder(table, frame),
            numbers_allowed,
            options.positive_label,
        )
    # Drop rows with no target before parsing features: they are often totals or notes with invalid values.
    row_indexes: range | IntArray = range(frame.height)
    if np.isnan(target_values).any():
        row_indexes = np.flatnonzero(target_values == target_values)
        report.missing_target_count, frame, target_values = (
            frame.height - len(row_indexes),
            frame[row_indexes],
            target_values[row_indexes],
        )
    if not target_feature.is_numeric:
        target_values = target_values.astype(np.min_scalar_type(target_feature.unseen_code))
    encoder = _create_encoder(table, frame)
    with table.add_error_location(row_indexes):
        weights = None
        for name in weight_columns:
            weights = read_raw_weights(frame.get_column(name), encoder)
            report.weight_unit = _compute_weight_unit(weights)
            weights /= report.weight_unit
        schema = Schema(
            (),
            replace(target_feature, had_missing=False),
            resolve_positive_class(target_feature, options.positive_label, options.favorable is not None),
            is_positive_favorable=options.favorable is not None,
        )
        data = Dataset(schema, (), target_values, weights)
        for name in time_columns:
            times = read_times(specs[name].feature, frame.get_column(name), encoder, options.time_format)
            data = replace(data, table_times=times)
        for name in group_columns:
            data = replace(data, table_groups=read_groups(specs[name].feature, frame.get_column(name)))
        data = data if weights is None or weights.all() else data.take_rows(weights > 0)
        validate_target(data)
        protected_results = (
            infer_feature(specs[name], frame.get_column(name), encoder) for name in protected
        )
        schema = replace(schema, protected=tuple(map(_build_protected_feature, protected, protected_results)))
        results = map_in_threads(
            lambda name: infer_feature(specs[name], frame.get_column(name), encoder),
            feature_names,
            cost_ns=5 * frame.height * len(feature_names),
        )

    inferred_features = [inferred for inferred in results if isinstance(inferred, InferredFeature)]
    report.row_count = len(data)
    report.excluded_columns |= {
        name: reason for name, reason in zip(feature_names, results, strict=True) if isinstance(reason, str)
    }
    report.notes = {inferred.feature.name: inferred.note for inferred in inferred_features if inferred.note}
    if not inferred_features:
        reasons = "".join(
            f" {name!r} was left out: {reason}." for name, reason in list(report.excluded_columns.items())[:5]
        )
        raise DataError(f"There is no column to predict {target!r} from.{reasons}")
    features, columns, _ = zip(*inferred_features, strict=True)
    schema, policy_frame = replace(schema, features=features), select_columns(frame, policy_names)
    report.policy_columns = PolicyColumns(
        {normalize_name(series.name): series for series in policy_frame}, _create_encoder(table, policy_frame)
    )
    with table.add_error_location(row_indexes):
        report.policy_features = _fit_policy_features(
            options.numeric_policy_columns, report.policy_columns, specs, schema
        )
    return replace(data, schema=schema, table_columns=columns), report


def _fit_policy_features(
    names: Iterable[str], columns: PolicyColumns, specs: Mapping[str, ColumnSpec], schema: Schema
) -> tuple[Feature, ...]:
    """Fit a numeric feature for each of `names` that is in `columns` and is not in `schema`."""
    known_keys = {
        normalize_name(known.name) for known in (*schema.features, *schema.protected, schema.target)
    }
    features = []
    for key, name in {normalize_name(name): name for name in names}.items():
        if key not in known_keys and (series := columns.series_by_key.get(key)) is not None:
            feature = replace(specs[series.name].feature, kind=FeatureKind.NUMBER, categories=())
            feature, column = fit_numeric_feature(feature, series, columns.encoder)
            features.append(replace(columns.encoder.fit_notation(feature, series, column), name=name))
    return tuple(features)


def _build_protected_feature(name: str, inferred: InferredFeature | str) -> Feature:
    """Return the inferred feature, or an open-ended category for an unusable column such as a date."""
    return (
        inferred.feature
        if isinstance(inferred, InferredFeature)
        else Feature(name, FeatureKind.CATEGORY, open_ended=True)
    )


def _check_repeated_header(table: Table, frame: pl.DataFrame) -> None:
    """Raise DataError if a data row equals the header, as in concatenated exports."""
    if frame.width > 1 and all(
        dtype == pl.String or isinstance(dtype, pl.Categorical) for dtype in frame.dtypes
    ):
        is_header = pl.select(
            pl.all_horizontal(pl.lit(series) == series.name for series in frame)
        ).to_series()
        if is_header.any():
            location = table.format_row_location(is_header.arg_true()[0])
            raise DataError(f"The header is repeated at {location}. Remove that row.")


def _needs_text(spec: ColumnSpec) -> bool:
    """Return whether the column must be read as text: it is categorical or has missing-value markers."""
    feature = spec.feature
    return not feature.is_numeric or bool(feature.missing_markers)


def _create_encoder(table: Table, frame: pl.DataFrame) -> ColumnEncoder:
    """Create an encoder for `frame` with the decimal separator settings of `table`."""
    return ColumnEncoder(frame, NumberReader(table.decimal_separator, table.default_decimal_separator))


def read_weights(series: pl.Series, encoder: ColumnEncoder) -> FloatArray:
    """Parse `series` as row weights. If the positive weights average below 1, scale them to average 1."""
    weights = read_raw_weights(series, encoder)
    return weights / _compute_weight_unit(weights)


def read_raw_weights(series: pl.Series, encoder: ColumnEncoder) -> FloatArray:
    """Parse `series` as row weights, without rescaling.

    Raises:
        CellError: If a weight is missing or outside [0, 1e15].
        DataError: If every weight is zero.
    """
    weights = fit_numeric_feature(Feature(series.name), series, encoder)[1].astype(np.float64)
    if (is_invalid := ~((weights >= 0) & (weights <= 1e15))).any():
        raise CellError(series.name, int(is_invalid.argmax()), "a weight must be a number from 0 to 1e15")
    if not weights.any():
        raise DataError(f"Every weight in {series.name!r} is zero.")
    return weights


def _compute_weight_unit(weights: FloatArray) -> float:
    """Return the weight that counts as one row: the mean positive weight, capped at 1.

    Without rescaling, weights normalized to sum to 1 would count as a single row in total.
    """
    return min(float(weights[weights > 0].mean()), 1)
