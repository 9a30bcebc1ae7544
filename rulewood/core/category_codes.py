"""Translation of category codes between two versions of a schema."""

import numpy as np

from rulewood.core.schema import Schema
from rulewood.utils.array_types import IntArray


def map_category_codes(old_schema: Schema, new_schema: Schema) -> dict[str, IntArray]:
    """Return, for each categorical column of `new_schema`, an array that maps old codes to new codes.

    The target is included. `new_schema` must have every category that `old_schema` lists for the column.
    """
    old_features = {feature.name: feature for feature in (*old_schema.features, old_schema.target)}
    code_maps: dict[str, IntArray] = {}
    for feature in (*new_schema.features, new_schema.target):
        if not feature.is_numeric:
            new_codes = {category: code for code, category in enumerate(feature.categories)}
            old_categories = old_features[feature.name].categories
            code_maps[feature.name] = np.array([new_codes[category] for category in old_categories], np.intp)
    return code_maps
