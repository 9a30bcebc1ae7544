"""Fits each feature's preprocessing step from the options and the training rows."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

import numpy as np

from rulewood.core.column_names import ColumnResolver, parse_column_assignments, parse_option_numbers
from rulewood.core.dataset import Dataset
from rulewood.core.schema import Feature, FeatureKind
from rulewood.errors import OptionError, format_suggestion
from rulewood.options import PositiveInt, option
from rulewood.preprocessing.predictor import Preparation
from rulewood.preprocessing.steps import PreparationStep
from rulewood.stats.feature_scores import compute_entropy_cuts
from rulewood.stats.thresholds import find_shortest_decimal
from rulewood.utils.array_types import FloatArray

_DEFAULT_BIN_COUNT, _MAX_BINS = 5, 1000


@dataclass(frozen=True)
class PreparationOptions:
    """Preprocessing (without COL=, an option applies to every eligible column)."""

    fill: tuple[str, ...] = option((), "[COL=]mean, median, mode or a value, to impute missing values.")
    clip: tuple[str, ...] = option((), "[COL=]LOW,HIGH, or the fraction to clip from each end, such as 0.01.")
    discretize: tuple[str, ...] = option(
        (), "[COL=]equal-width:N, equal-frequency:N, entropy, or cut points such as 30,50."
    )
    labels: tuple[str, ...] = option((), "COL=low,medium,high: names for a column's bins.")
    merge: tuple[str, ...] = option((), "COL=GROUP:a,b treats some categories as one.")
    rescale: Literal["min-max", "z-score"] | None = option(None, "Rescale numbers: min-max or z-score.")
    select: PositiveInt | None = option(None, "Keep only this many features, by information gain.")


def fit_preparation(data: Dataset, options: PreparationOptions) -> Preparation:
    """Fit the preprocessing steps that `options` request.

    Args:
        data: The training rows.
        options: The preprocessing options. `select` is not applied here.

    Returns:
        One step for each feature that is changed.

    Raises:
        OptionError: An option is malformed or does not apply to its column.
    """
    features = data.schema.features
    resolver = ColumnResolver([feature.name for feature in features])
    options_by_column: defaultdict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
    for name in ("fill", "clip", "discretize", "labels"):
        for column, arguments in _iter_column_arguments(name, getattr(options, name), resolver, features):
            if name != "fill" and not data.schema[column].is_numeric:
                raise OptionError(f"`{name}` applies to numbers, and {column!r} is a category.")
            options_by_column[column][name] = arguments
    groups = _parse_merge_groups(data, resolver, options.merge)
    steps = (
        _fit_step(data, index, options_by_column[feature.name], groups.get(feature.name), options.rescale)
        for index, feature in enumerate(features)
    )
    return Preparation(tuple(step for step in steps if step != PreparationStep(step.feature)))


def _iter_column_arguments(
    option_name: str, texts: tuple[str, ...], resolver: ColumnResolver, features: tuple[Feature, ...]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield (column, arguments) for one option. Defaults come first, so per-column values override them."""
    for text in texts:
        if "=" not in text and option_name != "labels":
            eligible_features = (
                feature
                for feature in features
                if feature.is_numeric or (option_name == "fill" and text == "mode")
            )
            yield from ((feature.name, tuple(text.split(","))) for feature in eligible_features)
    yield from parse_column_assignments(
        resolver, option_name, (text for text in texts if "=" in text or option_name == "labels")
    )


def _fit_step(
    data: Dataset,
    index: int,
    column_options: dict[str, tuple[str, ...]],
    groups: dict[str, str] | None,
    rescale: str | None,
) -> PreparationStep:
    """Fit the step of the feature at `index`. `column_options` maps option names to their arguments."""
    feature = data.schema.features[index]
    step = PreparationStep(feature.name, groups=groups)
    if not column_options and not (rescale and feature.is_numeric):
        return step
    sorted_values, weights = _sort_ordinary_values(data, index)
    if "fill" in column_options:
        step = replace(
            step, fill=_compute_fill_value(feature, ",".join(column_options["fill"]), sorted_values, weights)
        )
    if "clip" in column_options:
        step = replace(
            step, clip=(bounds := _compute_clip_bounds(column_options["clip"], sorted_values, weights))
        )
        sorted_values = sorted_values.clip(*bounds)
    if "discretize" in column_options:
        cuts = _compute_cuts(column_options["discretize"], data, index, sorted_values, weights)
        minimum, maximum = step.clip or (-math.inf, math.inf)
        step = replace(step, cuts=tuple(cut for cut in cuts if minimum < cut <= maximum))
    elif rescale and feature.is_numeric:
        step = replace(step, scale=_compute_scale(rescale, sorted_values, weights))
    if "labels" in column_options:
        labels, bin_count = column_options["labels"], 0 if step.cuts is None else len(step.cuts) + 1
        if len(set(labels)) != bin_count or len(labels) != bin_count:
            has_fitted_cuts = bin_count and (
                "clip" in column_options or column_options["discretize"][0][:1].isalpha()
            )
            if has_fitted_cuts and len(data) < len(data.table_target):
                return step  # A fold's bins may differ from the entire table's, and its labels are not shown.
            raise OptionError(
                f"`discretize` makes {bin_count} bins of {feature.name!r}; `labels` must name each once."
            )
        step = replace(step, labels=labels)
    return step


def _sort_ordinary_values(data: Dataset, index: int) -> tuple[FloatArray, FloatArray]:
    """Return the sorted values that are neither missing nor special codes, and their weights."""
    values = data.get_column(index)
    is_ordinary = ~np.isnan(values) & ~np.isin(values, data.schema.features[index].special_codes)
    if not is_ordinary.any():  # This can happen in a small fold.
        return np.zeros(1), np.ones(1)
    if data.weights is None:
        return np.sort(values[is_ordinary]), np.ones(is_ordinary.sum())
    order = values[is_ordinary].argsort()
    return values[is_ordinary][order], data.weights[is_ordinary][order]


def _compute_fill_value(
    feature: Feature, argument: str, sorted_values: FloatArray, weights: FloatArray
) -> float:
    """Return the encoded value to impute. `argument` is 'mean', 'median', 'mode' or a literal value."""
    if argument == "mode":
        distinct_values, indexes = np.unique(sorted_values, return_inverse=True)
        return float(distinct_values[np.bincount(indexes, weights).argmax()])
    if feature.is_numeric and argument == "mean":
        return float(sorted_values @ (weights / weights.sum()))
    if feature.is_numeric and argument == "median":
        return sum(
            _compute_quantiles(sorted_values[::direction], weights[::direction], [0.5])[0] / 2
            for direction in (1, -1)
        )
    if feature.is_numeric:
        return parse_option_numbers("fill", [argument])[0]
    return float(_encode_category("fill", feature, argument))


def _compute_clip_bounds(
    arguments: tuple[str, ...], sorted_values: FloatArray, weights: FloatArray
) -> tuple[float, float]:
    """Return (low, high) from explicit bounds, or from the quantiles of a tail fraction."""
    match parse_option_numbers("clip", arguments):
        case [fraction] if 0 <= fraction < 0.5:
            low, high = _compute_quantiles(sorted_values, weights, [fraction, 1 - fraction])
            return low, high
        case [low, high] if low < high:
            return low, high
    raise OptionError(f"`clip` takes a fraction below 0.5, or LOW,HIGH, not {','.join(arguments)}.")


def _compute_cuts(
    arguments: tuple[str, ...], data: Dataset, index: int, sorted_values: FloatArray, weights: FloatArray
) -> list[float]:
    """Return increasing cut points from a discretization method or from an explicit list."""
    method, _, count_text = ",".join(arguments).partition(":")
    if method not in ("equal-width", "equal-frequency", "entropy"):
        if method[:1].isalpha():
            hint = format_suggestion(method, ["equal-width", "equal-frequency", "entropy"])
            raise OptionError(f"`discretize` has no method {method!r}. {hint}")
        return sorted(set(parse_option_numbers("discretize", arguments)))
    if count_text and not (count_text.isdecimal() and 2 <= int(count_text) <= _MAX_BINS):
        raise OptionError(f"`discretize` makes from 2 to {_MAX_BINS:,} bins, not {count_text}.")
    if method == "entropy":
        return list(compute_entropy_cuts(data, index, int(count_text or _MAX_BINS)))
    bin_count = int(count_text or _DEFAULT_BIN_COUNT)
    if method == "equal-width":
        fractions = np.arange(1, bin_count) / bin_count
        cuts = sorted_values.min() * (1 - fractions) + sorted_values.max() * fractions
        return sorted({float(f"{cut:.12g}") for cut in cuts if cut > sorted_values.min()})
    distinct_values = np.unique(sorted_values)
    indexes = np.searchsorted(
        distinct_values,
        _compute_quantiles(
            sorted_values, weights, [bin_index / bin_count for bin_index in range(1, bin_count)]
        ),
    )
    lower_indexes = sorted(
        {
            min(value_index, len(distinct_values) - 2)
            for value_index in indexes.tolist()
            if len(distinct_values) > 1
        }
    )
    return [
        find_shortest_decimal(distinct_values[value_index], distinct_values[value_index + 1])
        for value_index in lower_indexes
    ]


def _compute_scale(method: str, sorted_values: FloatArray, weights: FloatArray) -> tuple[float, float]:
    """Return the (offset, divisor) for min-max or z-score rescaling. A constant column has divisor 1."""
    minimum, maximum = float(sorted_values.min()), float(sorted_values.max())
    if method == "min-max":
        return minimum, min(maximum - minimum, sys.float_info.max) or 1
    unit = max(-minimum, maximum) or 1  # Normalize, so that squaring neither overflows nor underflows.
    normalized = sorted_values / unit
    mean = float(np.average(normalized, weights=weights))
    return mean * unit, math.sqrt(np.average((normalized - mean) ** 2, weights=weights)) * unit or 1


def _parse_merge_groups(
    data: Dataset, resolver: ColumnResolver, texts: tuple[str, ...]
) -> dict[str, dict[str, str]]:
    """Parse COL=GROUP:a,b values into a mapping from category to group for each column."""
    groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for column, (first, *rest) in parse_column_assignments(resolver, "merge", texts):
        feature, (group, colon, member) = data.schema[column], first.partition(":")
        if feature.is_numeric or not colon:
            raise OptionError(
                "`merge` takes a category column, a group's name and its members: COL=GROUP:a,b."
            )
        for category in (
            feature.categories[_encode_category("merge", feature, member_name)]
            for member_name in (member, *rest)
        ):
            if groups[column].setdefault(category, group) != group:
                raise OptionError(f"`merge` puts {category!r} in two groups.")
        runs = [
            name
            for name, _ in groupby(groups[column].get(category, category) for category in feature.categories)
        ]
        if feature.kind is FeatureKind.ORDERED and len(set(runs)) < len(runs):
            raise OptionError(f"{column!r} has an order, so `merge` can join only its neighbours.")
    return groups


def _encode_category(option_name: str, feature: Feature, text: str) -> int:
    """Return the code of the category `text`, or raise OptionError that refers to `option_name`."""
    code = replace(feature, refuse_unseen=False).encode(text)
    if not code < feature.unseen_code:
        hint = format_suggestion(text, feature.categories)
        raise OptionError(f"`{option_name}`: {text!r} is not a category of {feature.name!r}. {hint}")
    return int(code)


def _compute_quantiles(sorted_values: FloatArray, weights: FloatArray, fractions: list[float]) -> list[float]:
    """Return weighted quantiles by the inverted CDF. Unlike `np.quantile`, do not sort the values again."""
    cumulative_weights = weights.cumsum()
    quantiles: list[float] = sorted_values[
        np.searchsorted(cumulative_weights / cumulative_weights[-1], fractions)
    ].tolist()
    return quantiles
