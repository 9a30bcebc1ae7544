"""`update`: incremental training, which adds rows to a fitted model."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from rulewood import progress
from rulewood.core.category_codes import map_category_codes
from rulewood.core.dataset import Dataset
from rulewood.core.schema import Feature, FeatureKind, Schema
from rulewood.data.dataset_builder import read_raw_weights
from rulewood.data.encoding.columns import ColumnEncoder
from rulewood.data.encoding.number_formats import NumberReader
from rulewood.data.inference.column_types import fit_categorical_feature, fit_numeric_feature
from rulewood.data.sources import DataSource, open_table
from rulewood.data.table import ReadOptions, Table, select_columns
from rulewood.derivation.columns import add_derived_columns
from rulewood.errors import DataError, ModelError
from rulewood.model import Model, Provenance
from rulewood.options import build_options, validate_option_names
from rulewood.training.background import ScoredSample, update_background
from rulewood.utils.array_types import ColumnArray, FloatArray

_MIN_ROWS_FOR_NEW_CUT_OFFS = 1000


def update(model: Model, data: DataSource, **read_options: object) -> Model:
    """Return a `bayes` or `mbr` model with the rows of `data` added, keeping its bins, settings and policy.

    Args:
        model: The model to update. It is not modified.
        data: The new rows, with the target, the model's features and any weight column. New categories are
            added to the schema, training ranges are widened, and rows without a target value are skipped.
        **read_options: The options for reading `data`, as in `train`.

    Returns:
        A new model. It has no held-out metrics, and `provenance.data["parent"]` identifies `model`. Its
        cut-off table is recomputed only if at least 1,000 rows were added.

    Raises:
        ModelError: The algorithm does not support updates, or the model kept only some reference rows.
        DataError: `data` cannot be read, lacks a column or has no row with a target value.
        OptionError: A reading option is invalid.
    """
    validate_option_names(read_options, [ReadOptions])
    feature_names = _get_updatable_features(model)
    with (
        progress.track_task("Reading the table"),
        open_table(
            data, build_options(ReadOptions, read_options), expected_columns=[model.schema.target.name]
        ) as table,
    ):
        derivation = model.derivation and model.derivation.select_steps(feature_names)
        sources = [field for field in derivation.fields if field.training_range] if derivation else []
        new_data, skipped_count, widened_sources = _read_new_rows(
            add_derived_columns(table, derivation), model, feature_names, sources
        )
    extended_features = {feature.name: feature for feature in new_data.schema.features}
    schema = replace(
        new_data.schema,
        features=tuple(extended_features.get(feature.name, feature) for feature in model.schema.features),
    )

    code_maps = map_category_codes(model.schema, schema)
    predictor = model.body.add_rows(new_data, model.schema)
    provenance = _build_provenance(model.provenance, new_data, skipped_count, table.metadata)
    scored_sample = ScoredSample.from_predictor(predictor, new_data)
    background = model.background and update_background(
        model.background, predictor, new_data, scored_sample, code_maps
    )
    if len(new_data) >= _MIN_ROWS_FOR_NEW_CUT_OFFS:
        provenance = replace(
            provenance, data={**provenance.data, "cut_offs": scored_sample.compute_cut_offs()}
        )
    schema = replace(schema, protected=model.schema.protected)
    derivation = model.derivation and replace(
        model.derivation,
        fields=tuple(widened_sources.get(field.name, field) for field in model.derivation.fields),
    )
    updated = Model(schema, predictor, provenance, background=background, derivation=derivation)
    if not model.policy:
        return updated
    return updated.with_policy(model.policy.source, model.policy.get_pinned_model)


def _get_updatable_features(model: Model) -> Sequence[str]:
    """Return the features that an update reads. Raise ModelError if `model` cannot be updated."""
    if model.is_flow:
        raise ModelError(
            "A flow cannot be updated. Update one of its models, and import the flow with that version."
        )
    feature_names, provenance = model.body.updatable_features, model.provenance
    if feature_names is None:
        raise ModelError(
            f"Only bayes and mbr models can be updated, and this one is {provenance.algorithm}. "
            "Train it again on all the rows."
        )
    if (selection := provenance.options.get("references", "all")) != "all":
        raise ModelError(
            f"A model with {selection} references cannot be updated, as it has dropped rows that it "
            "may now need. Train it again on all the rows."
        )
    return feature_names


def _read_new_rows(
    table: Table, model: Model, feature_names: Sequence[str], sources: Sequence[Feature]
) -> tuple[Dataset, int, dict[str, Feature]]:
    """Read the new rows of `table`. `sources` are the numeric fields that derived features read.

    Returns:
        The labeled rows, with a schema extended by new categories; the unlabeled row count; and each of
        `sources` by name, with its training range widened to include the labeled rows.
    """
    weight_name = model.provenance.options.get("weight")
    features = [model.schema.target, *(model.schema[name] for name in feature_names)]
    column_names, weight_columns = (
        table.resolve_columns(feature.name for feature in features),
        table.resolve_columns([weight_name] if weight_name else []),
    )
    text_columns = {
        name
        for name, feature in zip(column_names, features, strict=True)
        if not feature.is_numeric
        or feature.missing_markers
        or (feature.notation and feature.notation.decimal_comma)
    }
    source_columns = table.resolve_columns(source.name for source in sources)
    frame = select_columns(
        table.read_all(text_columns=text_columns),
        list(dict.fromkeys([*column_names, *weight_columns, *source_columns])),
    )
    number_reader = NumberReader(table.decimal_separator, table.default_decimal_separator)
    with table.add_error_location(range(frame.height)):
        target, targets = _extend_feature(features[0], frame.to_series(), ColumnEncoder(frame, number_reader))
    rows = np.flatnonzero(targets == targets)
    if not len(rows):
        raise DataError(f"The table has no rows with a value of {target.name!r}.")
    skipped_count, frame = frame.height - len(rows), frame[rows]
    encoder = ColumnEncoder(frame, number_reader)
    with table.add_error_location(rows):
        encoded_features = [
            _extend_feature(feature, frame.get_column(name), encoder)
            for feature, name in zip(features[1:], column_names[1:], strict=True)
        ]
        widened_sources = {
            source.name: replace(
                _extend_feature(source, frame.get_column(name), encoder)[0], had_missing=False
            )
            for source, name in zip(sources, source_columns, strict=True)
        }
        weights = (
            _read_scaled_weights(frame.get_column(weight_columns[0]), encoder, model.provenance)
            if weight_name
            else None
        )
    schema = Schema(
        tuple(feature for feature, _ in encoded_features),
        replace(target, had_missing=False),
        model.schema.positive,
        is_positive_favorable=model.schema.is_positive_favorable,
    )
    data = Dataset(schema, tuple(column for _, column in encoded_features), targets[rows], weights)
    return data if weights is None else data.take_rows(weights > 0), skipped_count, widened_sources


def _extend_feature(
    feature: Feature, series: pl.Series, encoder: ColumnEncoder
) -> tuple[Feature, ColumnArray]:
    """Return `feature` extended with the categories and spellings in `series`, and the encoded values."""
    if feature.is_numeric:
        fitted, column = fit_numeric_feature(feature, series, encoder)
        # If the range of the earlier rows is unknown, that of the new rows alone would be too narrow.
        return fitted if feature.training_range else replace(fitted, training_range=None), column

    feature = feature.enable_quote_folding()
    normalize_key = feature.get_category_key
    observed, _ = fit_categorical_feature(
        feature if feature.kind is FeatureKind.ORDERED else replace(feature, categories=()),
        series,
        fold_quotes=feature.fold_quotes,
    )
    canonical_names = {normalize_key(category): category for category in feature.categories}
    keys = [
        *canonical_names,
        *(
            normalize_key(category)
            for category in observed.categories
            if normalize_key(category) not in canonical_names
        ),
    ]
    if list(canonical_names) == sorted(canonical_names):  # Otherwise the order was declared, and is kept.
        keys.sort()
    spellings = dict(feature.spellings)
    for category in observed.categories:
        name = canonical_names.setdefault(normalize_key(category), category)
        if variants := {category, *observed.spellings.get(category, ()), *spellings.get(name, ())} - {name}:
            spellings[name] = tuple(sorted(variants))
    had_missing = feature.had_missing or observed.had_missing
    extended = replace(
        feature,
        categories=tuple(map(canonical_names.__getitem__, keys)),
        spellings=spellings,
        had_missing=had_missing,
    ).mark_quotes()
    return extended, encoder.encode(extended, series)


def _read_scaled_weights(series: pl.Series, encoder: ColumnEncoder, provenance: Provenance) -> FloatArray:
    """Read weights in the model's training unit, so that old and new rows keep their relative weights."""
    weights, unit = read_raw_weights(series, encoder), float(provenance.data.get("weight_unit", 1))
    if weights.max() > 1e15 * unit:
        raise DataError(f"A weight in {series.name!r} is over 1e15 times the mean of the model's own.")
    return weights / unit


def _build_provenance(
    parent: Provenance, new_data: Dataset, skipped_count: int, source: dict[str, str]
) -> Provenance:
    """Return the provenance of an updated model, with a fingerprint chained to that of `parent`."""
    parent_row_count = parent.data.get("rows", 0)
    data_summary = {
        **parent.data,
        "source": source,
        "rows": parent_row_count + len(new_data),
        "rows_added": len(new_data),
        "rows_without_target": skipped_count,
        "parent": {"fingerprint": parent.fingerprint, "rows": parent_row_count},
    }
    fingerprint = hashlib.sha256((parent.fingerprint + new_data.compute_fingerprint()).encode()).hexdigest()
    return Provenance(parent.algorithm, {**parent.options, "holdout": 0}, fingerprint, data_summary)
