"""The standardization of numeric values, and the number of network inputs per feature."""

from dataclasses import dataclass

from rulewood.core.schema import Feature


@dataclass(frozen=True)
class StandardScaling:
    """The parameters of a z-score. A `standard_deviation` of 0 means that the value was constant."""

    center: float = 0.0
    standard_deviation: float = 0.0


def count_feature_inputs(feature: Feature) -> int:
    """Return the number of network inputs for `feature`. A row sets at most one of them.

    A numeric feature has inputs for its value, each special code, and missing. A categorical feature has
    inputs for each category, and missing.
    """
    return (1 + len(feature.special_codes) if feature.is_numeric else len(feature.categories)) + 1
