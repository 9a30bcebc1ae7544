"""Detection of categorical columns that hold booleans, as TRUE and FALSE or as 1 and 0."""

from dataclasses import replace

import numpy as np

from rulewood.core.schema import Feature
from rulewood.utils.array_types import ColumnArray


def fit_boolean_feature(feature: Feature, codes: ColumnArray) -> tuple[Feature, ColumnArray]:
    """Mark a categorical feature as boolean if it is one, and merge 1 into true and 0 into false.

    Args:
        feature: The fitted feature.
        codes: Each row's category code, with NaN for missing.

    Returns:
        The updated feature and codes.
    """
    if not (feature := feature.mark_boolean()).is_boolean:
        return feature, codes
    categories_by_key = {feature.get_category_key(category): category for category in feature.categories}
    duplicates = {
        categories_by_key[digit]: categories_by_key[word]
        for digit, word in (("0", "false"), ("1", "true"))
        if digit in categories_by_key and word in categories_by_key
    }
    if not duplicates:
        return feature, codes
    spellings = dict(feature.spellings)
    for duplicate, category in duplicates.items():
        variants = (*spellings.get(category, ()), duplicate, *spellings.pop(duplicate, ()))
        spellings[category] = tuple(sorted(variants))
    categories = tuple(category for category in feature.categories if category not in duplicates)
    merged = replace(feature, categories=categories, spellings=spellings)
    code_map = np.array([*map(merged.encode, feature.categories), np.nan], codes.dtype)
    return merged, code_map[np.nan_to_num(codes, nan=-1).astype(np.intp)]
