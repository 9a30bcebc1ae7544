"""Incremental update of a naive Bayes model's count tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.stats.contingency import CountTable, build_count_table
from rulewood.stats.moments import compute_class_moments, pool_moments
from rulewood.utils.array_types import FloatArray, IntArray


def add_counts(
    old_class_counts: FloatArray,
    old_tables: Sequence[CountTable],
    data: Dataset,
    new_codes: Mapping[str, IntArray],
) -> tuple[FloatArray, tuple[CountTable, ...]]:
    """Return the class counts and count tables with the rows of `data` added.

    `data` has one feature per table. `new_codes` maps a column's old category codes to its new ones.
    """
    class_codes = new_codes[data.schema.target.name]

    def update_table(index: int, old: CountTable) -> CountTable:
        """Return `old` plus the counts and moments of feature `index` in `data`."""
        new = build_count_table(data, index, old.cuts)
        bin_indexes = np.arange(len(old.counts))
        if old.feature in new_codes:
            bin_indexes = np.append(new_codes[old.feature], len(new.counts) - 1)
        moments = None
        if old.moments is not None:
            moments = compute_class_moments(data, index)
            for old_class, new_class in enumerate(class_codes):
                moment_pair = np.column_stack([old.moments[:, old_class], moments[:, new_class]])
                moments[:, new_class] = pool_moments(
                    np.array([old.counts[0, old_class], new.counts[0, new_class]]), moment_pair
                )
        new.counts[np.ix_(bin_indexes, class_codes)] += old.counts
        return replace(new, moments=moments)

    class_counts = np.bincount(data.class_indexes, data.weights, len(data.schema.labels)).astype(np.float64)
    class_counts[class_codes] += old_class_counts
    tables = tuple(update_table(index, table) for index, table in enumerate(old_tables))
    return class_counts, tables
