"""The attribute-value pairs that PRISM rules consist of, and the rows that match each pair."""

import math
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.core.schema import Feature
from rulewood.rules.conditions import CategorySet, Condition, Interval
from rulewood.stats.contingency import compute_bin_indexes, compute_equal_frequency_cuts
from rulewood.stats.feature_scores import RELEVANCE_SAMPLE_ROWS, compute_entropy_cuts
from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.bitsets import pack_bits
from rulewood.utils.jit import kernel
from rulewood.utils.simd import prefetch

_BITSET_CACHE_SIZE, _PREFETCH_DISTANCE = 128, 16
_FALLBACK_BIN_COUNT = 3


class PairTable:
    """Binned rows. A pair is an index into `conditions`, and sets of rows are bitsets."""

    def __init__(self, data: Dataset, max_bins: int) -> None:
        features = data.schema.features
        sample = data.sample_rows(RELEVANCE_SAMPLE_ROWS)
        cuts = [
            _compute_cuts(sample, index, max_bins) if feature.is_numeric else ()
            for index, feature in enumerate(features)
        ]
        by_feature = list(map(_build_conditions, features, cuts))
        self.conditions = [condition for conditions in by_feature for condition in conditions]
        self.pair_offsets = np.cumsum([0, *map(len, by_feature)])
        """The index of each feature's first pair, followed by the pair count."""
        self._bins = np.empty(
            (len(data), len(features)), np.min_scalar_type(np.diff(self.pair_offsets).max(initial=0))
        )
        for index, feature in enumerate(features):
            self._bins[:, index] = compute_bin_indexes(feature, cuts[index], data.get_column(index))
        self.classes = data.class_indexes
        self._class_count = len(data.schema.labels)
        self._weights = None if data.weights is None else _quantize_weights(data.weights)
        self.get_row_bitset = lru_cache(_BITSET_CACHE_SIZE)(
            partial(_build_pair_bitset, self._bins, self.pair_offsets)
        )

    def compute_class_totals(self, rows: IntArray | slice) -> FloatArray:
        """Return the weight of `rows` in each class."""
        weights = None if self._weights is None else self._weights[rows]
        return np.bincount(self.classes[rows], weights, self._class_count).astype(np.float64)

    def compute_pair_counts(self, rows: IntArray, class_index: int) -> FloatArray:
        """Return the weight of `rows` matching each pair, shaped (pairs, 2): other classes, and
        `class_index`.
        """
        counts = np.zeros((len(self.conditions), 2))
        _accumulate_pair_counts(
            self._bins, self.pair_offsets, self.classes, self._weights, rows, class_index, counts
        )
        return counts


def _build_pair_bitset(bins: IntArray, pair_offsets: IntArray, pair: int) -> IntArray:
    """Return the bitset of the rows that match `pair`."""
    feature = np.searchsorted(pair_offsets, pair, "right") - 1
    return pack_bits(bins[:, feature] == int(pair - pair_offsets[feature]))


def _compute_cuts(data: Dataset, index: int, max_bins: int) -> tuple[float, ...]:
    """Return entropy cuts, or else equal-frequency cuts, which may be useful in a conjunction."""
    return compute_entropy_cuts(data, index, max_bins) or compute_equal_frequency_cuts(
        data, index, min(max_bins, _FALLBACK_BIN_COUNT)
    )


def _build_conditions(feature: Feature, cuts: tuple[float, ...]) -> list[Condition]:
    """Return the condition for each bin of `feature`, in the order of `compute_bin_indexes`."""
    name, codes = feature.name, feature.special_codes
    if not feature.is_numeric:
        return [
            *(CategorySet(name, (category,)) for category in feature.categories),
            CategorySet(name, (), matches_missing=True),
        ]
    return [
        *(
            Interval(
                name, low, high, special_codes=tuple(sorted(code for code in codes if low <= code < high))
            )
            for low, high in pairwise((-math.inf, *cuts, math.inf))
        ),
        *(Interval(name, code, code, high_closed=True) for code in codes),
        Interval(name, math.inf, -math.inf, matches_missing=True),
    ]


def _quantize_weights(weights: FloatArray) -> FloatArray:
    """Round `weights` up to a grid on which every sum and difference is exact."""
    step = 2.0 ** (math.ceil(math.log2(weights.sum())) - 50)
    rounded: FloatArray = np.ceil(weights / step) * step
    return rounded


@kernel
def _accumulate_pair_counts(
    bins: IntArray,
    pair_offsets: IntArray,
    classes: IntArray,
    weights: FloatArray | None,
    rows: IntArray,
    class_index: int,
    counts: FloatArray,
) -> None:
    """Add the weight of `rows` to `counts`, shaped (pairs, 2). `bins` is shaped (rows, features)."""
    for position, row in enumerate(rows):
        prefetch_row = np.int64(rows[min(position + _PREFETCH_DISTANCE, len(rows) - 1)])
        prefetch(bins, prefetch_row * bins.shape[1])
        prefetch(bins, (prefetch_row + 1) * bins.shape[1] - 1)
        prefetch(classes, prefetch_row)
        is_target_class, weight = (
            np.uint64(classes[row] == class_index),
            1.0 if weights is None else weights[row],
        )
        for feature in range(bins.shape[1]):
            counts[np.uint64(pair_offsets[feature] + bins[row, feature]), is_target_class] += weight
