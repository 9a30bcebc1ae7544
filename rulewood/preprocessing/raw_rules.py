"""Rewrites rules that were learned on preprocessed values in terms of the raw values."""

import math
from dataclasses import replace
from itertools import groupby, product

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.preprocessing.predictor import Preparation
from rulewood.preprocessing.steps import FeatureTransformer
from rulewood.rules.conditions import CategorySet, Condition, Interval
from rulewood.rules.counting import recount_rules
from rulewood.rules.ruleset import RuleSet


def convert_rules_to_raw_values(rule_set: RuleSet, preparation: Preparation, data: Dataset) -> RuleSet:
    """Return an equivalent rule set that needs no preprocessing.

    A rule on non-adjacent bins becomes one rule per run of adjacent bins, and the rules are then recounted on
    `data`.
    """
    transformers = preparation.bind_steps(data.schema)
    rules = [
        replace(rule, conditions=conditions)
        for rule in rule_set.rules
        for conditions in product(
            *(
                _convert_condition(condition, transformers[condition.feature])
                if condition.feature in transformers
                else [condition]
                for condition in rule.conditions
            )
        )
    ]
    renumbered_rules = tuple(replace(rule, id=rule_id) for rule_id, rule in enumerate(rules, start=1))
    raw_rule_set = replace(rule_set, rules=renumbered_rules)
    return raw_rule_set if len(rules) == len(rule_set.rules) else recount_rules(raw_rule_set, data)


def _convert_condition(condition: Condition, transformer: FeatureTransformer) -> list[Condition]:
    """Return disjoint conditions on raw values whose union is equivalent to `condition`."""
    if isinstance(condition, Interval):
        fill = _transform_fill_value(transformer)
        matches_missing = condition.matches_missing if fill is None else condition.matches_value(fill)
        return [_unclip_interval(replace(condition, matches_missing=matches_missing), transformer)]
    listed_values = set(condition.values)
    category_matches = [
        (category in listed_values) != condition.negated
        for category in transformer.prepared_feature.categories
    ]
    fill = _transform_fill_value(transformer)
    matches_missing = condition.matches_missing if fill is None else category_matches[int(fill)]
    if transformer.raw_feature.is_numeric:
        return list(_convert_bins_to_intervals(category_matches, matches_missing, transformer))
    groups = transformer.step.groups or {}
    members = sorted(
        category
        for category in transformer.raw_feature.categories
        if groups.get(category, category) in listed_values
    )
    return [CategorySet(condition.feature, tuple(members), condition.negated, matches_missing)]


def _transform_fill_value(transformer: FeatureTransformer) -> float | None:
    """Return the preprocessed value of a missing input, or None if the step does not impute."""
    return None if transformer.step.fill is None else float(transformer.transform(np.array([np.nan]))[0])


def _unclip_interval(interval: Interval, transformer: FeatureTransformer) -> Interval:
    """Extend `interval` to infinity on each side where it contains the clip bound."""
    if transformer.step.clip is None:
        return interval
    clip_low, clip_high = transformer.step.clip
    low = -math.inf if interval.is_within_bounds(clip_low) else interval.low
    high = math.inf if interval.is_within_bounds(clip_high) else interval.high
    extended = replace(interval, low=low, high=high)
    codes = (
        code
        for code in transformer.raw_feature.special_codes
        if interval.matches_value(code) != extended.is_within_bounds(code)
    )
    return replace(extended, special_codes=tuple(codes))


def _convert_bins_to_intervals(
    category_matches: list[bool], matches_missing: bool, transformer: FeatureTransformer
) -> list[Interval]:
    """Return one interval per run of matching bins. `category_matches` lists special codes, then bins."""
    name, special_codes = transformer.raw_feature.name, transformer.raw_feature.special_codes
    edges = [-math.inf, *(transformer.step.cuts or ()), math.inf]
    runs = [
        list(run)
        for is_match, run in groupby(
            range(len(edges) - 1), lambda bin_index: category_matches[len(special_codes) + bin_index]
        )
        if is_match
    ]
    intervals = [Interval(name, edges[run[0]], edges[run[-1] + 1]) for run in runs] or [
        Interval(name, math.inf, -math.inf)
    ]
    # Only the first interval matches the missing value and the matching special codes.
    return [
        replace(
            interval,
            matches_missing=matches_missing and not index,
            special_codes=tuple(
                code
                for code, is_match in zip(special_codes, category_matches, strict=False)
                if (is_match and not index) != interval.is_within_bounds(code)
            ),
        )
        for index, interval in enumerate(intervals)
    ]
