"""Inference of a derivation's fields from a training table, and the dataset that has its columns."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rulewood.core.column_names import normalize_name
from rulewood.core.dataset import Dataset
from rulewood.core.schema import Feature, FeatureKind, create_boolean_feature
from rulewood.data.dataset_builder import IngestionReport, build_dataset
from rulewood.data.encoding.columns import ColumnEncoder, nullify_missing_markers
from rulewood.data.encoding.number_formats import NumberReader
from rulewood.data.inference.column_options import ColumnOptions, ColumnSpec, build_column_specs
from rulewood.data.inference.column_types import (
    fit_categorical_feature,
    fit_numeric_feature,
    infer_column_type,
)
from rulewood.data.inference.dates import contains_dates
from rulewood.data.inference.target import read_target
from rulewood.data.table import Table, select_columns
from rulewood.derivation.columns import BatchDeriver, ExtendedTable
from rulewood.derivation.compiled import CompiledDerivation
from rulewood.derivation.parser import NameBinder, build_derivation, locate_errors, parse_entries
from rulewood.errors import DataError, OptionError, format_suggestion
from rulewood.policy.steps import Derivation


@dataclass
class DerivedIngestionReport(IngestionReport):
    """The report of a table that was read with `derive`."""

    derivation: Derivation | None = None


def get_derivation(report: IngestionReport) -> Derivation | None:
    """Return the derivation that the table of `report` was read with, or None."""
    return report.derivation if isinstance(report, DerivedIngestionReport) else None


def list_derived_names(options: ColumnOptions) -> list[str]:
    """List the names in `options.derive`. Raise OptionError if an entry has a syntax error."""
    return [step.name for step in parse_entries(options.derive)]


def build_derived_dataset(
    table: Table, target: str, options: ColumnOptions, numbers_allowed: bool
) -> tuple[Dataset, IngestionReport]:
    """Build a dataset as `build_dataset` does, with the columns of `options.derive`. See `get_derivation`."""
    if not options.derive:
        return build_dataset(table, target, options, numbers_allowed)
    derived_table = TrainingTable(table, target, options, numbers_allowed)
    dataset, report = build_dataset(derived_table, target, derived_table.options, numbers_allowed)
    return dataset, derived_table.extend_report(report, dataset)


class TrainingTable(ExtendedTable):
    """A training table with the columns of `options.derive`. Reading it infers `derivation`.

    Attributes:
        options: The column options, with `derived_columns` set.
        field_names: The columns that the expressions read.
        specs: The specification of each column.
        derivation: The steps, and the inferred fields. It has no fields until `fit_derivation` is called.
    """

    def __init__(self, source: Table, target: str, options: ColumnOptions, numbers_allowed: bool) -> None:
        """Parse `options.derive`, and bind its names. Raise OptionError if an entry is invalid."""
        steps = parse_entries(options.derive)
        super().__init__(source, names := [step.name for step in steps])
        self.options, self._numbers_allowed = replace(options, derived_columns=tuple(names)), numbers_allowed
        inherited_keys = set(map(normalize_name, options.protected_if_present))
        inherited_names = [name for name in self.columns if normalize_name(name) in inherited_keys]
        roles = dict.fromkeys([*self.resolve_columns(options.protected), *inherited_names], "protected")
        (self._target,) = self.resolve_columns([target])
        roles[self._target] = "the target"
        if options.weight and (weight_column := self.resolve_columns([options.weight])[0]) in names:
            raise OptionError(f"`weight` cannot be {weight_column!r}, which is derived.")
        with locate_errors(options.derive):
            binder = NameBinder(steps, source.columns, roles)
        self.derivation, self.field_names = Derivation((), binder.steps), list(binder.column_names)
        self.specs = build_column_specs(self, self.options)
        self._observed_features: list[Feature] = []

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        yield self.read_all()

    def read_all(self, text_columns: Set[str] = frozenset()) -> pl.DataFrame:
        """Read every row. The derived values of a row without a target are computed from nulls."""
        frame = self.source.read_all(text_columns)
        if not frame.height:
            raise DataError("The table has no rows.")
        with self.add_error_location(range(frame.height)):
            targets = read_target(
                self.specs[self._target],
                frame.get_column(self._target),
                self._create_encoder(frame),
                self._numbers_allowed,
                self.options.positive_label,
            )[1]
            # Such rows are often totals or notes with invalid values, and `build_dataset` drops them.
            if (is_unlabeled := np.isnan(targets)).any():
                fields = select_columns(frame, self.field_names)
                frame = frame.with_columns(
                    *fields.select(pl.when(pl.Series(~is_unlabeled)).then(pl.all()).name.keep())
                )
            deriver = self.fit_derivation(frame)
            return BatchDeriver(self.source, self.derivation, deriver).derive_batch(frame)

    def _create_encoder(self, frame: pl.DataFrame) -> ColumnEncoder:
        """Create an encoder for `frame` with the decimal separator settings of the source."""
        return ColumnEncoder(frame, NumberReader(self.decimal_separator, self.default_decimal_separator))

    def fit_derivation(self, frame: pl.DataFrame) -> CompiledDerivation:
        """Infer the fields from `frame`, set `derivation`, and compile it.

        Raises:
            CellError: If a value is invalid for the type of its column.
            DataError: If a column holds lists or objects.
            OptionError: If an expression has a type error.
        """
        encoder = self._create_encoder(frame)
        self._observed_features = [
            infer_field(self.specs[name], frame.get_column(name), encoder) for name in self.field_names
        ]
        with locate_errors(self.options.derive):
            self.derivation = build_derivation(self.derivation.steps, self._observed_features)
        return CompiledDerivation.from_derivation(self.derivation)

    def extend_report(self, report: IngestionReport, dataset: Dataset) -> IngestionReport:
        """Add `derivation` and its notes to `report`. Raise ModelError if a declared type contradicts it."""
        CompiledDerivation.from_derivation(self.derivation).validate_features(dataset.schema.features)
        extended = DerivedIngestionReport(**vars(report), derivation=self.derivation)
        extended.notes |= _describe_unobserved_categories(self.derivation.fields, self._observed_features)
        for field in self.derivation.fields:
            if report.excluded_columns.get(field.name, "").startswith(("dates", "an identifier")):
                extended.excluded_columns[field.name] = "read only by `derive`"
        return extended


def infer_field(spec: ColumnSpec, series: pl.Series, encoder: ColumnEncoder) -> Feature:
    """Infer the feature of a column that an expression reads. Unlike `infer_feature`, it excludes none.

    Raises:
        CellError: If a value is invalid for the declared or inferred type.
        DataError: If the column holds lists or objects.
    """
    feature = spec.feature
    if series.dtype.is_nested() or series.dtype in (pl.Object, pl.Binary):
        raise DataError(f"Column {series.name!r} holds lists or objects, which an expression cannot read.")
    if not spec.is_user_declared and contains_dates(feature, series, spec.counter):
        markers = feature.missing_markers
        return Feature(feature.name, FeatureKind.DATE, missing_markers=markers, open_ended=True)
    if not spec.has_declared_kind:
        inferred_type = infer_column_type(nullify_missing_markers(feature, series), encoder, spec.counter)
        feature = replace(feature, kind=inferred_type.kind)
    if feature.is_numeric:
        feature, column = fit_numeric_feature(feature, series, encoder)
        return encoder.fit_notation(feature, series, column)
    feature = fit_categorical_feature(replace(feature, special_codes=()), series)[0]
    keys = set(map(feature.get_category_key, feature.categories))
    if not spec.is_user_declared and keys <= {"true", "false", "0", "1"} and keys & {"true", "false"}:
        return replace(create_boolean_feature(feature.name), missing_markers=feature.missing_markers)
    return feature.mark_boolean()


def _describe_unobserved_categories(
    fields: Sequence[Feature], observed_features: Sequence[Feature]
) -> Mapping[str, str]:
    """Return a note for each of `fields` that an expression compares with a category that no row has."""
    return {
        field.name: f"no row has {category!r}, which `derive` tests for. "
        + format_suggestion(category, observed.categories).removesuffix(".")
        for field, observed in zip(fields, observed_features, strict=True)
        if field.kind is FeatureKind.CATEGORY and field.open_ended
        for category in field.categories
        if observed.encode(category) == observed.unseen_code
    }
