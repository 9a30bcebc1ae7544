"""A naive reference implementation of rule matching, which shares no code with the matcher."""

import math

from rulewood.rules.conditions import Interval


def evaluate_condition(condition, value):
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return condition.matches_missing
    if not isinstance(condition, Interval):
        return (value in condition.values) != condition.negated
    is_above_low = value > condition.low or (condition.low_closed and value == condition.low)
    is_below_high = value < condition.high or (condition.high_closed and value == condition.high)
    return (is_above_low and is_below_high) != (value in condition.special_codes)


def find_matching_rules(rules, record):
    return [
        rule
        for rule in rules
        if all(evaluate_condition(condition, record[condition.feature]) for condition in rule.conditions)
    ]


def generate_boundary_records(model, base):
    """Yield `base` with one field set to each boundary value, category, null and an unseen value."""
    for feature in model.inputs:
        values = [None, *feature.categories[:20], *feature.special_codes]
        if feature.is_numeric:
            conditions = [
                condition for rule in getattr(model.body, "rules", ()) for condition in rule.conditions
            ]
            thresholds = {
                threshold
                for condition in conditions
                if condition.feature == feature.name
                for threshold in (condition.low, condition.high)
            }
            for threshold in sorted(filter(math.isfinite, thresholds))[:20] or [0.0]:
                values += [
                    math.nextafter(threshold, -math.inf),
                    threshold,
                    math.nextafter(threshold, math.inf),
                ]
        else:
            values.append("never seen")
        for value in values:
            yield base | {feature.name: value}
