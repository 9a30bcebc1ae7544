"""Converts PRISM's pair selections to trace steps. The measure is the textbook log2 P(class | pair)."""

import math

from rulewood.core.schema import Schema
from rulewood.core.tracing import Step, TraceCandidate
from rulewood.prism.covering import PairSelection
from rulewood.prism.pairs import PairTable
from rulewood.rules.language.formatting import format_condition


def build_trace_step(selection: PairSelection, table: PairTable, schema: Schema) -> Step:
    """Return the trace step for `selection`, with the score of every candidate pair."""

    def format_pair(pair: int) -> str:
        return format_condition(table.conditions[pair], schema[table.conditions[pair].feature])

    counts = table.compute_class_totals(selection.coverage.get_row_indexes())
    parent_score = math.log2(counts[selection.class_index] / counts.sum())

    def build_candidate(pair: int) -> TraceCandidate:
        """Return the trace entry for adding `pair` to the rule."""
        score = math.log2(selection.coverage.counts[pair, 1] / selection.coverage.counts[pair].sum())
        feature, is_selected = table.conditions[pair].feature, pair == selection.selected_pair
        return TraceCandidate(
            feature, (format_pair(pair),), (score,), score, score - parent_score, None, None, is_selected
        )

    return Step(
        " AND ".join(map(format_pair, selection.pairs)),
        len(selection.pairs),
        float(counts.sum()),
        dict(zip(schema.labels, counts.tolist(), strict=True)),
        f"log2 P({schema.labels[selection.class_index]})",
        parent_score,
        tuple(map(build_candidate, selection.candidate_pairs.tolist())),
    )
