"""The expected results of a campaign, assuming that the model's probabilities are calibrated."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from rulewood.audience.options import AudienceOptions
from rulewood.audience.segments import AudienceSegment
from rulewood.audience.top_k import PROPENSITY_SCALE, CandidateSet
from rulewood.stats.metric_format import TextTable

_GAINS_STEP_COUNT = 100


@dataclass(frozen=True)
class AudienceSummary:
    """The size, expected results and segments of an audience."""

    row_count: int
    suppressed_count: int
    excluded_count: int
    """The number of unsuppressed customers whom the policy excludes."""
    selected_count: int
    control_count: int
    reach: int
    """The number of selected customers who are not in the control group."""
    expected_responses: float
    lift: float | None
    """The mean propensity of contacted customers divided by that of all eligible customers."""
    expected_profit: float | None
    segments: list[AudienceSegment]
    gains: list[tuple[float, float]]
    """Points of (fraction of eligible rows by descending propensity, fraction of expected responses)."""
    cutoff_point: tuple[float, float]
    """The point on the gains curve where the audience ends."""
    warnings: list[str]

    def format_key_metrics(self) -> list[tuple[str, str, str]]:
        """Return a (title, formatted value, note) tuple for each headline metric."""
        excluded_note = f"{self.excluded_count:,} excluded by the policy, " if self.excluded_count else ""
        reach_note = (
            f"of {self.row_count:,} rows; {self.suppressed_count:,} suppressed, {excluded_note}"
            f"{self.control_count:,} kept as a control"
        )
        lines = [
            ("Reach", f"{self.reach:,}", reach_note),
            ("Expected responses", f"{self.expected_responses:,.0f}", "the sum of their propensities"),
        ]
        if self.lift is not None:
            lines.append(("Lift", f"{self.lift:.2f}×", "against as many picked at random"))
        if self.expected_profit is not None:
            lines.append(("Expected profit", f"{self.expected_profit:,.0f}", "responses less contacts"))
        return lines

    @property
    def has_surrogate_segments(self) -> bool:
        """Whether the segments come from a surrogate tree instead of the model's rules."""
        return any(segment.rule_id is None for segment in self.segments)

    def build_segment_table(self) -> TextTable:
        """Return a table with one row per segment."""
        rows = [
            ["" if rule_id is None else str(rule_id), f"{customer_count:,}", f"{propensity:.1%}", text]
            for rule_id, text, customer_count, propensity in self.segments
        ]
        return TextTable(
            ["Rule", "Chosen", "Propensity", "Roughly who" if self.has_surrogate_segments else "Who"], rows
        )


def summarize_audience(
    candidates: CandidateSet,
    selected: pl.DataFrame,
    options: AudienceOptions,
    segments: list[AudienceSegment],
    warnings: list[str],
) -> AudienceSummary:
    """Compute the expected responses, lift, profit and gains curve of the `selected` rows."""
    cumulative_counts, cumulative_responses = np.pad(
        candidates.propensity_histogram[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0))
    )
    eligible_count, total_responses = (
        int(cumulative_counts[-1]),
        int(cumulative_responses[-1]) / PROPENSITY_SCALE,
    )
    contact_propensities = selected.filter(group="contact")["propensity"].to_numpy()
    reach, expected_responses = len(contact_propensities), float(contact_propensities.sum())
    steps = np.linspace(0, 1, _GAINS_STEP_COUNT + 1)
    gains = np.interp(steps * eligible_count, cumulative_counts, cumulative_responses / PROPENSITY_SCALE) / (
        total_responses or 1
    )
    cost, value = options.cost, options.value
    return AudienceSummary(
        row_count=candidates.row_count,
        suppressed_count=candidates.row_count - eligible_count - candidates.excluded_count,
        excluded_count=candidates.excluded_count,
        selected_count=selected.height,
        control_count=selected.height - reach,
        reach=reach,
        expected_responses=expected_responses,
        lift=expected_responses / reach * eligible_count / total_responses
        if reach and total_responses
        else None,
        expected_profit=None if cost is None or value is None else expected_responses * value - reach * cost,
        segments=segments,
        gains=list(zip(steps.tolist(), gains.tolist(), strict=True)),
        cutoff_point=(
            selected.height / (eligible_count or 1),
            float(selected["propensity"].to_numpy().sum()) / (total_responses or 1),
        ),
        warnings=warnings,
    )
