"""Type inference, encoding and validation of the target column."""

from dataclasses import replace

import numpy as np
import polars as pl

from rulewood.core.dataset import Dataset
from rulewood.core.schema import Feature, FeatureKind
from rulewood.data.encoding.booleans import fit_boolean_feature
from rulewood.data.encoding.columns import ColumnEncoder, nullify_missing_markers
from rulewood.data.inference.column_options import ColumnSpec
from rulewood.data.inference.column_types import (
    fit_categorical_feature,
    fit_numeric_feature,
    infer_column_type,
)
from rulewood.errors import DataError, OptionError, format_list, format_suggestion
from rulewood.utils.array_types import ColumnArray

MAX_CLASSES = 1000
_MAX_INTEGER_CLASSES = 30
_SAMPLE_ROWS = 20_000
_MAX_MAGNITUDE = 1e100


def read_target(
    spec: ColumnSpec, series: pl.Series, encoder: ColumnEncoder, numbers_allowed: bool, positive: object
) -> tuple[Feature, ColumnArray]:
    """Infer whether the target is numeric or categorical, and encode it.

    Args:
        spec: The target's column specification.
        series: The target column.
        encoder: Parses numeric values.
        numbers_allowed: Whether the algorithm supports regression.
        positive: The positive class, or None. Setting it implies classification.

    Returns:
        The target feature, and each row's value or class index, with NaN for missing.

    Raises:
        OptionError: If the target is declared numeric but must be categorical.
        CellError: If a value is invalid.
    """
    feature = replace(spec.feature, special_codes=())
    if feature.is_numeric and spec.is_user_declared:
        if not numbers_allowed or positive is not None:
            reason = "`positive` names a class" if numbers_allowed else "this algorithm predicts classes"
            raise OptionError(f"The target {feature.name!r} cannot be a number: {reason}.")
        return _fit_numeric_target(feature, series, encoder)
    may_be_numeric = feature.is_numeric and numbers_allowed and positive is None and series.dtype != pl.Object
    # A sample gives a lower bound on the number of unique values, which avoids factorizing a numeric target.
    sample = series.gather_every(len(series) // _SAMPLE_ROWS + 1).drop_nulls()
    if may_be_numeric and _is_regression_target(feature, series, encoder, sample_count := sample.n_unique()):
        return _fit_numeric_target(feature, series, encoder)
    categorical, codes = fit_categorical_feature(
        replace(feature, kind=FeatureKind.CATEGORY) if feature.is_numeric else feature,
        series,
        counter=spec.counter,
    )
    if (
        may_be_numeric
        and (class_count := len(categorical.categories)) > sample_count
        and _is_regression_target(feature, series, encoder, class_count)
    ):
        return _fit_numeric_target(feature, series, encoder)
    if not categorical.keep_case:
        _reject_trailing_period_duplicates(categorical)
    return fit_boolean_feature(categorical, codes)


def _reject_trailing_period_duplicates(target: Feature) -> None:
    """Raise DataError if two classes of `target` differ only by a trailing period, as in "good."."""
    labels_by_key = {target.get_category_key(label): label for label in target.categories}
    for key, label in labels_by_key.items():
        if (duplicate := labels_by_key.get(f"{key}.")) is not None:
            raise DataError(
                f"The classes {label!r} and {duplicate!r} of {target.name!r} differ only by a trailing "
                f"period. Use one spelling or, if they are distinct, set `keep_case={target.name!r}`."
            )


def _fit_numeric_target(
    feature: Feature, series: pl.Series, encoder: ColumnEncoder
) -> tuple[Feature, ColumnArray]:
    """Encode a numeric target, and record its notation. Only a percentage keeps its range, for its scale."""
    feature, column = fit_numeric_feature(feature, series, encoder)
    feature = encoder.fit_notation(feature, series, column)
    return feature if feature.is_percent else replace(feature, training_range=None), column


def _is_regression_target(
    feature: Feature, series: pl.Series, encoder: ColumnEncoder, unique_count: int
) -> bool:
    """Return whether `series` is numeric with over two unique values, which are many or not all integers."""
    if (
        unique_count <= 2
        or infer_column_type(nullify_missing_markers(feature, series), encoder).kind is not FeatureKind.NUMBER
    ):
        return False
    if unique_count > min(_MAX_INTEGER_CLASSES, max(len(series) / 2, 5)):
        return True
    return bool((fit_numeric_feature(feature, series, encoder)[1] % 1 > 0).any())


def validate_target(data: Dataset) -> None:
    """Raise DataError if the target is constant, exceeds `_MAX_MAGNITUDE` or has too many classes."""
    target = data.schema.target
    if target.is_numeric:
        if not len(data) or data.target.min() == data.target.max():
            raise DataError(f"Column {target.name!r} never varies, so there is nothing to learn.")
        if abs(data.target).max() > _MAX_MAGNITUDE:
            raise DataError(f"Column {target.name!r} holds numbers beyond the limit of {_MAX_MAGNITUDE:g}.")
        return
    observed_labels = [target.categories[code] for code in np.flatnonzero(np.bincount(data.class_indexes))]
    if len(observed_labels) < 2:
        description = f"only the class {format_list(observed_labels)}" if observed_labels else "no values"
        raise DataError(f"Column {target.name!r} has {description}. Learning needs at least two classes.")
    if len(observed_labels) > min(MAX_CLASSES, max(len(data) / 3, 20)):
        raise DataError(
            f"Column {target.name!r} has {len(observed_labels):,} different values in {len(data):,} rows, "
            f"which is too many for classes. The limit is {MAX_CLASSES:,}, with three rows for each. "
            "If it is numeric, use an algorithm that supports regression."
        )


def resolve_positive_class(target: Feature, positive: object, is_favorable: bool = False) -> str | None:
    """Return the label that `positive` matches, or None for None. Raise OptionError if none matches."""
    if positive is None:
        return None
    code = replace(target, refuse_unseen=False).encode(positive)
    if not code < target.unseen_code:
        hint = format_suggestion(str(positive), target.categories)
        option_name = "favorable" if is_favorable else "positive"
        raise OptionError(f"`{option_name}` {positive!r} is not a class of {target.name!r}. {hint}")
    return target.categories[int(code)]
