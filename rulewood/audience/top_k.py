"""Streaming top-k selection. The candidates of batches can be merged in any order with the same result."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rulewood.audience.key_hash import HASH_MODULUS, KeyHasher
from rulewood.audience.keys import read_validated_keys
from rulewood.audience.options import AudienceOptions
from rulewood.audience.suppression import SuppressionList
from rulewood.core.dataset import hash_to_uniform
from rulewood.core.output_columns import format_probability_column
from rulewood.data.table import Table
from rulewood.errors import DataError
from rulewood.model import Model
from rulewood.policy.definition import DECLINE
from rulewood.scoring import FlagSummary, TableScorer
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray

SAMPLE_ROWS, _SAMPLE_SEED = 5_000, 5
PROPENSITY_SCALE = 2**30
"""Propensities are summed as integer multiples of 1 / PROPENSITY_SCALE, so sums are order-independent."""
_HISTOGRAM_BIN_COUNT = 1_000


class TopK:
    """Buffers the `size` rows with the lowest `rank`, breaking ties by key hash. A size of None keeps all."""

    def __init__(self, size: int | None, tie_breaker: KeyHasher | None = None) -> None:
        self._size, self._tie_breaker = size, tie_breaker
        self.frames: list[pl.DataFrame] = []
        self.threshold = np.inf
        """An upper bound on the rank of the top rows. Rows above it can be discarded."""

    def add(self, frame: pl.DataFrame) -> None:
        """Buffer the rows of `frame`, and prune the buffer once it exceeds twice the size."""
        if frame.height or not self.frames:
            self.frames.append(frame)
        if self._size is not None and sum(map(len, self.frames)) > 2 * self._size:
            self.threshold = _compute_rank_threshold(
                np.concatenate([buffered["rank"].to_numpy() for buffered in self.frames]), self._size
            )
            # Filter one frame at a time, so that the next one reuses its memory.
            for index, buffered in enumerate(self.frames):
                self.frames[index] = buffered.filter(buffered["rank"] <= self.threshold)
            if sum(map(len, self.frames)) > 1.5 * self._size:  # Sort only if many ties remain.
                self.frames = [self.to_frame()]

    def to_frame(self) -> pl.DataFrame:
        """Return the top rows, sorted by rank, key hash, key and row index."""
        frame = pl.concat(self.frames, how="vertical_relaxed", rechunk=False)
        ranks = frame["rank"].to_numpy()
        candidate_rows = pl.Series(
            np.flatnonzero(ranks <= _compute_rank_threshold(ranks, self._size)), dtype=pl.UInt32
        )
        order = pl.DataFrame(
            [
                _gather_rows(frame[name], candidate_rows)
                for name in ("rank", "key", "row_index")
                if name in frame
            ]
        )
        if self._tie_breaker:  # Packing rank and hash into one integer makes the sort several times faster.
            dense_ranks, key_hashes = (
                order["rank"].rank("dense").cast(pl.Int64),
                self._tie_breaker.hash_keys(order["key"]),
            )
            order = order.with_columns(rank=dense_ranks * HASH_MODULUS + pl.Series(key_hashes))
        top_rows = candidate_rows[order.select(pl.arg_sort_by(order.columns)).to_series()[: self._size]]
        return pl.DataFrame([_gather_rows(series, top_rows) for series in frame])


@dataclass
class CandidateSet:
    """The top rows and mergeable statistics of part of a table."""

    top_rows: TopK
    sample: TopK
    """A uniform sample of eligible rows for the surrogate tree. Empty if the scores name a rule."""
    row_count: int = 0
    excluded_count: int = 0
    """The number of unsuppressed rows that the policy excludes."""
    flags: FlagSummary | None = None
    """The summary of the scorer, which covers all of its batches so far. `merge` ignores it."""
    suppressed_keys: list[pl.Series] = field(default_factory=list)
    """The data's keys that matched the suppression list."""
    propensity_histogram: NDArray[np.int64] = field(
        default_factory=lambda: np.zeros((2, _HISTOGRAM_BIN_COUNT + 1), np.int64)
    )
    """Shape (2, bins): the count and the scaled propensity sum of eligible rows, by propensity bin."""

    def merge(self, other: "CandidateSet") -> None:
        """Add the rows and statistics of `other` to this set."""
        for buffer, other_buffer in ((self.top_rows, other.top_rows), (self.sample, other.sample)):
            for frame in other_buffer.frames:
                buffer.add(frame)
        self.row_count += other.row_count
        self.excluded_count += other.excluded_count
        self.suppressed_keys += other.suppressed_keys
        self.propensity_histogram += other.propensity_histogram


@dataclass(frozen=True)
class BatchSelector:
    """Scores one batch at a time and filters it down to the rows that may be in the audience."""

    model: Model
    """The result of `build_eligibility_model`."""
    options: AudienceOptions
    suppression: SuppressionList
    audience_size: int | None

    def create_candidate_set(self) -> CandidateSet:
        """Return an empty candidate set for this audience size and seed."""
        return CandidateSet(TopK(self.audience_size, KeyHasher(self.options.seed, "ties")), TopK(SAMPLE_ROWS))

    def select_candidates(
        self, table: Table, scorer: TableScorer, batch: pl.DataFrame, rank_threshold: float
    ) -> tuple[CandidateSet, pl.Series]:
        """Score the scorer's next batch, and return its candidates and its normalized keys.

        Rows ranked above `rank_threshold`, the `TopK.threshold` of earlier batches, are discarded.
        """
        options, offset, candidates = self.options, scorer.row_offset, self.create_candidate_set()
        for name in (name for name, dtype in batch.schema.items() if dtype == pl.Object):
            raise DataError(f"Column {name!r} holds Python objects, which a list cannot hold. Drop it first.")
        keys, eligible = pl.Series("key", dtype=pl.String), np.arange(batch.height)
        if options.key:
            keys = read_validated_keys(batch.get_column(table.resolve_columns([options.key])[0]), offset)
            is_suppressed = self.suppression.contains_keys(keys)
            eligible, candidates.suppressed_keys = (
                eligible[~is_suppressed],
                [_filter_rows(keys.to_frame(), is_suppressed).to_series()],
            )
        predictions = scorer.score(batch)
        candidates.row_count, candidates.flags = batch.height, scorer.flags
        if self.model.policy:
            is_excluded = (predictions["decision"] == DECLINE).to_numpy()[eligible]
            eligible, candidates.excluded_count = eligible[~is_excluded], int(is_excluded.sum())
        probabilities = predictions.get_column(format_probability_column(self.model.schema.positive))
        propensity = probabilities.to_numpy()[eligible]
        bins = (propensity * _HISTOGRAM_BIN_COUNT).astype(np.int64)
        np.add.at(candidates.propensity_histogram[0], bins, 1)
        np.add.at(
            candidates.propensity_histogram[1], bins, np.rint(propensity * PROPENSITY_SCALE).astype(np.int64)
        )

        def build_candidate_frame(
            rows: IntArray, ranks: FloatArray, **extra_columns: pl.Series
        ) -> pl.DataFrame:
            """Return the batch's `rows` as structs, with their table row indexes, ranks and extra columns."""
            mask = np.zeros(batch.height, np.bool_)
            mask[rows] = True
            row_structs = _filter_rows(batch, mask).to_struct("row")
            frame = pl.DataFrame({"row": row_structs, "row_index": rows + offset, "rank": ranks})
            return frame.hstack(_filter_rows(pl.DataFrame(extra_columns), mask)) if extra_columns else frame

        if "rule" not in predictions:
            row_hashes = hash_to_uniform(eligible + offset, _SAMPLE_SEED)
            is_sampled = row_hashes <= _compute_rank_threshold(row_hashes, SAMPLE_ROWS)
            candidates.sample.add(build_candidate_frame(eligible[is_sampled], row_hashes[is_sampled]))
        if options.cost is not None and options.value is not None:
            eligible = eligible[propensity * options.value > options.cost]
        column, sign = get_ranking_key(self.model)
        ranks = predictions.get_column(column).to_numpy() * sign
        rows = eligible[
            ranks[eligible]
            <= min(rank_threshold, _compute_rank_threshold(ranks[eligible], self.audience_size))
        ]
        extra_columns = ({"rule": predictions["rule"]} if "rule" in predictions else {}) | (
            {"key": keys} if options.key else {}
        )
        top_rows = build_candidate_frame(rows, ranks[rows], propensity=probabilities, **extra_columns)
        if not options.key:
            top_rows = top_rows.with_columns(key=top_rows["row"].struct.unnest().hash_rows().cast(pl.String))
        candidates.top_rows.add(top_rows)
        return candidates, keys


def _filter_rows(frame: pl.DataFrame, mask: BoolArray) -> pl.DataFrame:
    """Filter `frame`. If at most half remains, copy its strings so that the batch's buffers can be freed."""
    filtered = frame.filter(mask)
    if 2 * filtered.height > frame.height:
        return filtered
    return pl.DataFrame([series + "" if series.dtype == pl.String else series for series in filtered])


def _gather_rows(series: pl.Series, rows: pl.Series) -> pl.Series:
    """Gather `rows` one struct field at a time, because gathering from many chunks first copies them all."""
    if series.dtype != pl.Struct:
        return series.rechunk()[rows]
    return pl.DataFrame([struct_field.rechunk()[rows] for struct_field in series.struct.unnest()]).to_struct(
        series.name
    )


def _compute_rank_threshold(ranks: FloatArray, size: int | None) -> float:
    """Return the `size`-th smallest rank, or infinity if `size` excludes no row."""
    return np.inf if size is None or size >= len(ranks) else float(np.sort(ranks)[max(size - 1, 0)])


def get_ranking_key(model: Model) -> tuple[str, int]:
    """Return the prediction column to sort by, and the sign that puts the highest propensity first.

    A scorecard is ranked by points, which are exact in every database, unlike the derived probability.
    """
    predictor, schema = model.body, model.schema
    if predictor.has_score:
        return "score", 1 if predictor.get_score_adverse_class(schema) == schema.positive else -1
    return format_probability_column(schema.positive), -1
