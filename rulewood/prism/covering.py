"""Sequential covering: grow a rule for a class, remove the rows that it covers, and repeat."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rulewood.prism.coverage import CoverageCache, RowCoverage
from rulewood.prism.pairs import PairTable
from rulewood.rules.likelihood import compute_likelihood_gain, compute_pessimistic_precision
from rulewood.utils.array_types import FloatArray, IntArray


class PairSelection(NamedTuple):
    """The choice of one more pair for a rule."""

    class_index: int
    pairs: tuple[int, ...]
    coverage: RowCoverage
    candidate_pairs: IntArray
    selected_pair: int


class InducedRule(NamedTuple):
    """A conjunction of pairs, with its quality on the rows that were uncovered when it was grown."""

    pairs: tuple[int, ...]
    precision: float
    likelihood_gain: float


@dataclass(frozen=True)
class SequentialCoverer:
    """Grows rules greedily, one attribute-value pair at a time."""

    table: PairTable
    requires_significance: bool
    """Whether a pair must be significant. If not, rules grow until they are pure."""
    min_coverage: float
    on_selection: Callable[[PairSelection], object]

    def iter_rules(
        self, class_index: int, uncovered: IntArray, min_precision: float = 0
    ) -> Iterator[InducedRule]:
        """Yield rules while their precision exceeds `min_precision`, clearing their rows from `uncovered`."""
        cache = CoverageCache(self.table, class_index, uncovered)
        while True:
            rule, coverage = self._grow_rule(class_index, cache)
            if not rule.pairs or rule.precision <= min_precision:
                return
            yield rule
            cache.remove_covered_rows(coverage)

    def _grow_rule(self, class_index: int, cache: CoverageCache) -> tuple[InducedRule, RowCoverage]:
        """Add the best pair until the rule is pure or has no candidate. Return the rule and its coverage."""
        pairs: tuple[int, ...] = ()
        coverage = cache.get_coverage(pairs, None)
        # The pairs of the first feature partition the rows, so their counts sum to the totals.
        initial_counts = covered_counts = coverage.counts[: self.table.pair_offsets[:2][-1]].sum(axis=0)
        while covered_counts.all() and len(
            candidates := self._find_candidate_pairs(coverage.counts, covered_counts)
        ):
            selected_pair = int(candidates[self._select_best_pair(coverage.counts[candidates])])
            self.on_selection(PairSelection(class_index, pairs, coverage, candidates, selected_pair))
            pairs, covered_counts = (*pairs, selected_pair), coverage.counts[selected_pair]
            coverage = cache.get_coverage(pairs, coverage)
        return InducedRule(
            pairs,
            covered_counts[1] / covered_counts.sum() if pairs else 0,
            float(compute_likelihood_gain(covered_counts, initial_counts)),
        ), coverage

    def _find_candidate_pairs(self, counts: FloatArray, covered_counts: FloatArray) -> IntArray:
        """Return the pairs that narrow the rule and meet the coverage and significance requirements."""
        sizes = counts[:, 0] + counts[:, 1]
        narrowing = np.flatnonzero(
            (counts[:, 1] > 0) & (self.min_coverage <= sizes) & (sizes < covered_counts.sum())
        )
        if not self.requires_significance:
            return narrowing
        # Correct for multiple comparisons: the threshold grows with the number of candidates.
        min_gain = 1 + math.log(max(len(narrowing), 1))
        return narrowing[compute_likelihood_gain(counts[narrowing], covered_counts) > min_gain]

    def _select_best_pair(self, counts: FloatArray) -> int:
        """Return the index in `counts` with the highest precision. Break ties by coverage, then by index."""
        precision = (
            compute_pessimistic_precision(counts)
            if self.requires_significance
            else counts[:, 1] / counts.sum(axis=1)
        )
        return int(np.where(precision == precision.max(), counts[:, 1], 0).argmax())
