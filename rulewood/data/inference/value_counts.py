"""The value counts that type inference uses. Distributed training substitutes those of the entire table."""

from typing import NamedTuple

import numpy as np

from rulewood.core.schema import Feature
from rulewood.data.encoding.factorize import FactorizedColumn
from rulewood.utils.array_types import ColumnArray, IntArray


class Cardinality(NamedTuple):
    """The number of distinct values in a column, and the number of rows that have a value."""

    distinct_count: int
    non_missing_count: int


class ValueCounter:
    """A counter for a column that is entirely in memory."""

    def count_occurrences(self, factorized: FactorizedColumn) -> IntArray:
        """Return the number of rows that have each of `factorized.unique_values`."""
        return factorized.count_occurrences()

    def compute_cardinality(self, feature: Feature, column: ColumnArray) -> Cardinality:
        """Return the cardinality of `column`, which holds the encoded values of the fitted `feature`."""
        is_present = column == column
        distinct_count = len(np.unique(column[is_present]) if feature.is_numeric else feature.categories)
        return Cardinality(distinct_count, int(np.count_nonzero(is_present)))


LOCAL_COUNTER = ValueCounter()
