"""Monotonicity and minimum support options, shared by the tree and scorecard learners."""

from collections.abc import Iterable

import numpy as np

from rulewood.core.adverse_class import require_adverse_class
from rulewood.core.column_names import ColumnResolver, parse_column_assignments
from rulewood.core.schema import FeatureKind, Schema
from rulewood.errors import OptionError
from rulewood.utils.array_types import IntArray

MONOTONE_HELP = "COL=up or COL=down: the direction of the positive class's probability as COL increases."
MIN_SUPPORT_HELP = "The minimum fraction of the training rows that a rule must cover."

_DIRECTIONS = {("up",): 1, ("down",): -1}


def parse_monotone_directions(texts: Iterable[str], schema: Schema) -> IntArray:
    """Parse the values of the `monotone` option. Missing values and special codes are unconstrained.

    Args:
        texts: Values of the form `COL=up` or `COL=down`.
        schema: The training schema.

    Returns:
        For each feature, 1 if the adverse probability or predicted value must not decrease as the feature
        increases, -1 if it must not increase, and 0 if it is unconstrained.

    Raises:
        OptionError: If a direction is invalid, a feature is unordered, the target has more than two classes,
            or the adverse class is unknown.
    """
    names = [feature.name for feature in schema.features]
    directions = np.zeros(len(names), np.int64)
    for name, direction in parse_column_assignments(ColumnResolver(names), "monotone", texts):
        if direction not in _DIRECTIONS:
            raise OptionError(f"`monotone` takes {name}=up or {name}=down, got {','.join(direction)!r}.")
        if schema[name].kind is FeatureKind.CATEGORY:
            raise OptionError(
                f"`monotone` needs an order, and {name!r} has none. Declare one with `ordered`."
            )
        if len(schema.labels) > 2:
            raise OptionError(
                f"`monotone` applies to two classes or a numeric target, got {len(schema.labels)} classes."
            )
        if schema.labels:
            require_adverse_class(schema)
        directions[names.index(name)] = _DIRECTIONS[direction]
    # The option refers to the positive class, and the result to the adverse class.
    return -directions if schema.is_positive_favorable else directions
