"""The uncovered rows that match a conjunction of attribute-value pairs, and their counts.

Rules often start with the same pairs, so coverages are cached and updated by subtracting removed rows.
"""

from typing import NamedTuple

import numpy as np

from rulewood.prism.pairs import PairTable
from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.bitsets import count_set_bits, find_lowest_set_row
from rulewood.utils.jit import kernel

_CACHE_BYTES_PER_ROW, _MIN_CACHE_BYTES = 12, 2**23


class RowCoverage(NamedTuple):
    """A sparse bitset of rows, with their counts for every pair."""

    word_indexes: IntArray
    words: IntArray
    """The initially nonzero words of the bitset, so that a narrow coverage is fast in a large table."""
    counts: FloatArray
    """As returned by `PairTable.compute_pair_counts`."""

    @property
    def size_bytes(self) -> int:
        """Return the memory used by the arrays."""
        return sum(array.nbytes for array in self)

    def get_row_indexes(self) -> IntArray:
        """Return the indexes of the rows in the bitset."""
        return _list_set_rows(self.word_indexes, self.words)


class CoverageCache:
    """An LRU cache of the coverages of pair sets for one class, bounded in bytes."""

    def __init__(self, table: PairTable, class_index: int, uncovered: IntArray) -> None:
        self._table, self._class_index, self._uncovered = table, class_index, uncovered
        self._cache: dict[frozenset[int], RowCoverage] = {}
        self._free_bytes = max(_CACHE_BYTES_PER_ROW * len(table.classes), _MIN_CACHE_BYTES)

    def get_coverage(self, pairs: tuple[int, ...], parent: RowCoverage | None) -> RowCoverage:
        """Return the current coverage of `pairs`. `parent` is that of `pairs[:-1]`, or None for no pairs."""
        if coverage := self._cache.pop(key := frozenset(pairs), None):
            removed_rows = _list_set_rows(
                *_pop_removed_rows(coverage.word_indexes, coverage.words, self._uncovered)
            )
            np.subtract(
                coverage.counts,
                self._table.compute_pair_counts(removed_rows, self._class_index),
                out=coverage.counts,
            )
        else:
            if parent:
                word_indexes, words = _intersect_bitsets(
                    parent.word_indexes, parent.words, self._table.get_row_bitset(pairs[-1])
                )
            else:
                word_indexes, words = np.arange(len(self._uncovered), dtype=np.uint32), self._uncovered.copy()
            coverage = RowCoverage(
                word_indexes,
                words,
                self._table.compute_pair_counts(_list_set_rows(word_indexes, words), self._class_index),
            )
            self._free_bytes -= coverage.size_bytes
        while self._free_bytes < 0 and self._cache:
            self._free_bytes += self._cache.pop(next(iter(self._cache))).size_bytes
        self._cache[key] = coverage
        return coverage

    def remove_covered_rows(self, coverage: RowCoverage) -> None:
        """Clear the rows of `coverage` from the bitset of uncovered rows."""
        self._uncovered[coverage.word_indexes] &= ~coverage.words


@kernel
def _intersect_bitsets(
    word_indexes: IntArray, words: IntArray, dense_words: IntArray
) -> tuple[IntArray, IntArray]:
    """Return the indexes and values of the nonzero words in the AND of a sparse and a dense bitset."""
    result_indexes, result_words, count = np.empty_like(word_indexes), np.empty_like(words), 0
    for position in range(len(word_indexes)):
        result_indexes[count], result_words[count] = (
            word_indexes[position],
            words[position] & dense_words[word_indexes[position]],
        )
        count += result_words[count] != 0
    return result_indexes[:count].copy(), result_words[:count].copy()


@kernel
def _pop_removed_rows(
    word_indexes: IntArray, words: IntArray, uncovered: IntArray
) -> tuple[IntArray, IntArray]:
    """Clear the rows that are not in `uncovered` from `words`, and return them as a sparse bitset."""
    removed_indexes, removed_words, count = np.empty_like(word_indexes), np.empty_like(words), 0
    for position in range(len(word_indexes)):
        word = words[position] & ~uncovered[word_indexes[position]]
        if word:
            removed_indexes[count], removed_words[count], count = word_indexes[position], word, count + 1
            words[position] ^= word
    return removed_indexes[:count], removed_words[:count]


@kernel
def _list_set_rows(word_indexes: IntArray, words: IntArray) -> IntArray:
    """Return the row index of each set bit of a sparse bitset."""
    count = 0
    for word in words:
        count += count_set_bits(word)
    rows, count = np.empty(count, np.uint32), 0
    for position, word in enumerate(words):
        while word:
            rows[count], count = find_lowest_set_row(int(word_indexes[position]), word), count + 1
            word &= word - 1
    return rows
