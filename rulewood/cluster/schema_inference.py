"""Samples the rows that schema inference needs, independently of how the table is partitioned.

The sample is a uniform one, plus the first row with each column's minimum, maximum, missing value, number
format and category, and the rows that rule out an exclusion. Counts come from summaries of the entire table.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from rulewood.cluster.column_summary import MAX_CATEGORIES, ColumnSummary
from rulewood.cluster.dataset import SampleMask, create_row_error
from rulewood.cluster.tasks import submit_task
from rulewood.core.schema import Feature, FeatureKind
from rulewood.data.encoding.columns import ColumnEncoder, nullify_missing_markers
from rulewood.data.encoding.number_formats import (
    DecimalCandidates,
    NumberReader,
    is_missing,
    may_contain_numbers,
)
from rulewood.data.inference.column_options import ColumnSpec
from rulewood.data.inference.column_types import fit_categorical_feature
from rulewood.data.inference.exclusions import find_exclusion_evidence_rows
from rulewood.data.inference.name_hints import NameHint, get_key_hint
from rulewood.data.partitions import Partition
from rulewood.errors import CellError, DataError
from rulewood.utils.array_types import IntArray

if TYPE_CHECKING:
    from distributed import Client, Future

_MERGE_FAN_IN = 4


class SchemaSample(NamedTuple):
    """A sample of the labeled rows in consecutive partitions."""

    partition_row_counts: list[int]
    """The number of labeled rows in each partition."""
    frame: pl.DataFrame
    row_indexes: IntArray
    """The index in the entire table of each row of `frame`."""
    summaries: Mapping[str, ColumnSummary]
    """The summary of each column whose type or exclusion can depend on its value counts."""

    @property
    def high_cardinality_columns(self) -> set[str]:
        """The summarized columns with over `MAX_CATEGORIES` values, which the sample does not cover."""
        return {name for name, summary in self.summaries.items() if summary.value_counts is None}


@dataclass(frozen=True)
class SchemaSampler:
    """Builds a `SchemaSample` on the workers."""

    column_specs: Mapping[str, ColumnSpec]
    target: str
    sample_mask: SampleMask

    def sample_partitions(self, client: "Client", partitions: Sequence[Partition]) -> "Future[SchemaSample]":
        """Submit a tree reduction over `partitions`, and return the future of their sample.

        Merging happens on the workers, because a small file's sample can hold all its rows: each is the first
        with its identifier.
        """
        if len(partitions) == 1:
            return submit_task(client, partial(self._sample_partition, partitions[0]))
        step = -(-len(partitions) // _MERGE_FAN_IN)
        futures = (
            self.sample_partitions(client, partitions[start : start + step])
            for start in range(0, len(partitions), step)
        )
        return submit_task(client, self._merge_samples, *futures)

    def _sample_partition(self, partition: Partition) -> SchemaSample:
        """Read one partition and sample its labeled rows."""
        frame, feature = partition.read(), self.column_specs[self.target].feature
        if frame.get_column(self.target).n_unique() > MAX_CATEGORIES:
            raise create_non_categorical_target_error(self.target)
        try:
            categorical_target = (
                replace(feature, kind=FeatureKind.CATEGORY) if feature.is_numeric else feature
            )
            targets = fit_categorical_feature(categorical_target, frame.get_column(self.target))[1]
        except CellError as error:
            raise create_row_error(error, partition.table_row_offset + error.row_index) from None
        rows = np.flatnonzero(targets == targets)
        frame = frame if len(rows) == frame.height else frame[rows]
        summaries = {
            series.name: ColumnSummary.from_series(self.column_specs[series.name].feature, series)
            for series in frame
            if not (series.dtype.is_nested() or series.dtype in (pl.Object, pl.Binary, pl.Duration))
            and not (self._is_numeric(series) and get_key_hint(series.name) is NameHint.NONE)
        }
        return self._reduce_sample(
            SchemaSample([len(rows)], frame, rows + partition.table_row_offset, summaries)
        )

    def _is_numeric(self, series: pl.Series) -> bool:
        """Return whether `series` is a numeric feature by its dtype, and so has no categories."""
        feature = self.column_specs[series.name].feature
        return series.dtype.is_numeric() and feature.is_numeric and series.name != self.target

    def _merge_samples(self, *samples: SchemaSample) -> SchemaSample:
        """Concatenate the samples of consecutive partitions and reduce the result."""
        counts, frames, row_indexes, summary_maps = zip(*samples, strict=True)
        merged_sample = SchemaSample(
            [count for sample_counts in counts for count in sample_counts],
            pl.concat(frames),
            np.concatenate(row_indexes),
            {
                name: ColumnSummary.merge_summaries([summaries[name] for summaries in summary_maps])
                for name in summary_maps[0]
            },
        )
        return self._reduce_sample(merged_sample)

    def _reduce_sample(self, sample: SchemaSample) -> SchemaSample:
        """Keep only the uniformly sampled rows, the boundary rows and the first row of each category."""
        mask = self.sample_mask.compute_mask(sample.row_indexes)
        for series in sample.frame if len(sample.row_indexes) else ():
            feature, summary = self.column_specs[series.name].feature, sample.summaries.get(series.name)
            if self._is_numeric(series):
                mask[_find_boundary_rows(feature, series)] = True
            elif summary and summary.value_counts is not None:
                mask[series.arg_unique().to_numpy()] = True
            elif summary and not series.dtype.is_temporal():
                mask[_find_text_boundary_rows(feature, series.cast(pl.String))] = True
        return sample._replace(
            frame=sample.frame.filter(pl.Series(mask)), row_indexes=sample.row_indexes[mask]
        )


def create_non_categorical_target_error(target: str) -> DataError:
    """Return the error for a target that distributed training cannot treat as classes."""
    return DataError(f"With `scheduler` the target must be classes, and {target!r} is not.")


def _find_text_boundary_rows(feature: Feature, series: pl.Series) -> list[int]:
    """Return the first row of a missing value, of other text and of each number format, and the extremes."""
    texts = nullify_missing_markers(feature, series)
    is_absent = is_missing(texts)
    rows: list[int] = is_absent.arg_true().head(1).to_list()
    if not may_contain_numbers(texts):
        return rows + (~is_absent).arg_true().head(1).to_list()
    candidates = DecimalCandidates.from_series(texts)
    is_number = candidates.point_values.is_not_null() | candidates.comma_values.is_not_null()
    # A format is the text with a leading zero as Z and other digits as 1, such as `Z11` or `$1,111.11`.
    formats = texts.str.replace(r"^\s*0", "Z").str.replace_all(r"\d", "1").set(~is_number, "")
    rows += formats.set(is_absent, None).arg_unique().to_list()
    numeric_feature = replace(feature, kind=FeatureKind.NUMBER)
    return rows + [row for numbers in candidates for row in _find_boundary_rows(numeric_feature, numbers)]


def _find_boundary_rows(feature: Feature, series: pl.Series) -> list[int]:
    """Return rows of exclusion evidence, a missing value, and extremes with and without special codes."""
    numbers = ColumnEncoder(series.to_frame(), NumberReader(None, None)).encode(feature, series)
    evidence_rows = find_exclusion_evidence_rows(feature, numbers)
    masks = [numbers != numbers, numbers == np.fmin.reduce(numbers), numbers == np.fmax.reduce(numbers)]
    masks.append((numbers > 0) & (numbers < 1))  # A fraction shows that a column from 0 to 1 is not boolean.
    if feature.special_codes:
        numbers = np.where(np.isin(numbers, feature.special_codes), np.nan, numbers)
        masks += numbers == np.fmin.reduce(numbers), numbers == np.fmax.reduce(numbers)
    return evidence_rows + [int(mask.argmax()) for mask in masks if mask.any()]
