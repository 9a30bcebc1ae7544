"""Cendrowska's PRISM, with a significance-based stopping rule for noisy data."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np

from rulewood import progress
from rulewood.core import tracing
from rulewood.core.dataset import Dataset
from rulewood.core.learner import Learner
from rulewood.options import PositiveInt, option
from rulewood.prism.covering import InducedRule, SequentialCoverer
from rulewood.prism.pairs import PairTable
from rulewood.prism.trace import build_trace_step
from rulewood.rules.decision_lists import build_decision_list
from rulewood.rules.ruleset import RuleSet
from rulewood.utils.bitsets import pack_bits

_MIN_ROWS_FOR_SIGNIFICANCE = 50
_MIN_COVERAGE_FACTOR = 0.5
"""With `max_rules`, a rule must cover at least this multiple of `total weight / max_rules`."""


@dataclass(frozen=True)
class PrismLearner(Learner):
    produces_rules = True
    supports_tracing = True

    max_rules: PositiveInt | None = option(None, "Maximum number of rules.")
    bins: Annotated[int, msgspec.Meta(ge=2, le=256)] = option(6, "Maximum bins per numeric feature.")
    stop: Literal["auto", "significant", "pure"] = option(
        "auto", "Grow a rule while that is significant, or until it is pure. auto: pure under 50 rows."
    )

    def fit(self, data: Dataset) -> RuleSet:
        table = PairTable(data, self.bins)
        totals = table.compute_class_totals(slice(None))
        row_count = max(totals.sum(), len(data))
        requires_significance = self.stop == "significant" or (
            self.stop == "auto" and row_count >= _MIN_ROWS_FOR_SIGNIFICANCE
        )
        min_coverage = (
            _MIN_COVERAGE_FACTOR * totals.sum() / self.max_rules
            if requires_significance and self.max_rules
            else 0
        )
        listener = tracing.current_trace_listener.get()
        coverer = SequentialCoverer(
            table,
            requires_significance,
            min_coverage,
            lambda selection: listener and listener(build_trace_step(selection, table, data.schema)),
        )
        rarest_first = np.argsort(totals, kind="stable").tolist()
        # Every class covers the regions where it is the majority before any covers minority regions.
        passes = [
            (class_index, min_precision)
            for min_precision in ((0.5, 0) if requires_significance else (0,))
            for class_index in rarest_first
        ]
        rules: list[InducedRule] = []
        uncovered = pack_bits(np.ones(len(data), np.bool_))
        with progress.track_task("Growing rules", len(passes)) as advance:
            for class_index, min_precision in passes:
                rules += coverer.iter_rules(
                    class_index, uncovered if requires_significance else uncovered.copy(), min_precision
                )
                advance(1)
        ranking = sorted(range(len(rules)), key=lambda index: -rules[index].likelihood_gain)
        selected_indexes = sorted(ranking[: self.max_rules - 1] if self.max_rules else ranking)
        return build_decision_list(
            (tuple(table.conditions[pair] for pair in rules[index].pairs) for index in selected_indexes), data
        )
