"""A dataset whose rows stay in their partitions. Workers read them and return only sums and samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NoReturn, TypeVar

import numpy as np

from rulewood.cluster.tasks import submit_task
from rulewood.core.dataset import Dataset, PartialSums, hash_to_uniform
from rulewood.core.schema import Feature, Schema
from rulewood.data.encoding.columns import ColumnEncoder
from rulewood.data.encoding.number_formats import NumberReader
from rulewood.data.inference.column_types import fit_numeric_feature
from rulewood.data.partitions import Partition
from rulewood.data.table import Table
from rulewood.errors import CellError, DataError, FieldError
from rulewood.utils.array_types import BoolArray, ColumnArray, IntArray

if TYPE_CHECKING:
    from distributed import Client

_Result = TypeVar("_Result")

_OVERSAMPLING_FACTOR = 1.3


def create_row_error(error: CellError, row_index: int) -> FieldError:
    """Convert `error` to a FieldError located at `row_index`, which is 0-based in the entire table."""
    return FieldError(error.format_with_location(f"row {row_index + 1:,}"))


@dataclass(frozen=True)
class SampleMask:
    """A lazy mask of the rows whose seeded hash is below `fraction`, or its complement if not `is_below`."""

    seed: int
    fraction: float
    is_below: bool = True

    def compute_mask(self, row_ids: IntArray) -> BoolArray:
        """Evaluate the mask for `row_ids`."""
        return np.asarray((hash_to_uniform(row_ids, self.seed) < self.fraction) == self.is_below)

    def __invert__(self) -> "SampleMask":
        return replace(self, is_below=not self.is_below)

    def any(self) -> bool:
        """Return whether the mask can select a row, as `ndarray.any` does for a materialized mask."""
        return self.fraction > 0 if self.is_below else self.fraction < 1

    def all(self) -> bool:
        """Return whether the mask selects every row, as `ndarray.all` does for a materialized mask."""
        return not (~self).any()


@dataclass(frozen=True)
class LazyRowHash:
    """A placeholder for the array of row hashes. Its only operation is `< fraction`, which gives a mask."""

    seed: int

    def __lt__(self, fraction: float) -> SampleMask:
        return SampleMask(self.seed, fraction)


@dataclass(frozen=True)
class LabeledPartition:
    """The rows of a partition that have a target value, with consecutive ids from `first_row_id`."""

    partition: Partition
    first_row_id: int
    row_count: int
    decimal_separator: str | None

    def select_row_ids(self, sample_masks: tuple[SampleMask, ...]) -> IntArray:
        """Return the ids of the rows that all `sample_masks` select."""
        row_ids: IntArray = np.arange(self.first_row_id, self.first_row_id + self.row_count)
        for sample_mask in sample_masks:
            row_ids = row_ids[sample_mask.compute_mask(row_ids)]
        return row_ids

    def read_dataset(self, schema: Schema, sample_masks: tuple[SampleMask, ...]) -> Dataset:
        """Read and encode the selected rows. Raise DataError if the partition's row count has changed."""
        frame, row_ids = self.partition.read(), self.select_row_ids(sample_masks)
        encoder = ColumnEncoder(frame, NumberReader(self.decimal_separator, Table.default_decimal_separator))
        targets = encoder.encode(schema.target, frame.get_column(schema.target.name))
        rows = np.flatnonzero(targets == targets)
        if len(rows) != self.row_count:
            raise DataError("A partition changed while it was being read. Train again when it is complete.")
        rows = rows[row_ids - self.first_row_id]

        def encode_column(feature: Feature) -> ColumnArray:
            """Encode the selected rows of one feature."""
            series = frame.get_column(feature.name)
            series = series if len(rows) == len(series) else series[rows]
            if feature.is_numeric:
                return fit_numeric_feature(feature, series, encoder)[1]
            return encoder.encode(feature, series)

        try:
            columns = tuple(
                encode_column(feature) if len(rows) else np.empty(0) for feature in schema.features
            )
        except CellError as error:
            raise create_row_error(
                error, self.partition.table_row_offset + int(rows[error.row_index])
            ) from None
        return Dataset(schema, columns, targets[rows], table_row_ids=row_ids)


@dataclass(frozen=True)
class PartitionSet:
    """A table's partitions, and the client of the cluster that reads them."""

    client: "Client"
    schema: Schema
    partitions: tuple[LabeledPartition, ...]
    _samples: dict[int, tuple[float, Dataset]] = field(default_factory=dict)

    def map_partitions(
        self, function: Callable[[Dataset], _Result], schema: Schema, sample_masks: tuple[SampleMask, ...]
    ) -> list[_Result]:
        """Apply `function` to the selected rows of each partition on the workers, and gather the results."""
        task = partial(_apply_to_partition, function, schema, sample_masks)
        return list(
            self.client.gather(
                [submit_task(self.client, partial(task, partition)) for partition in self.partitions]
            )
        )

    def get_covering_sample(self, sample_mask: SampleMask) -> Dataset:
        """Return a superset of the rows of `sample_mask`, cached by seed to avoid rereading the files."""
        if sample_mask.seed not in self._samples or self._samples[sample_mask.seed][0] < sample_mask.fraction:
            wider_mask = SampleMask(sample_mask.seed, sample_mask.fraction * _OVERSAMPLING_FACTOR)
            self._samples[sample_mask.seed] = (
                wider_mask.fraction,
                _concatenate_datasets(self.map_partitions(Dataset.collect_rows, self.schema, (wider_mask,))),
            )
        return self._samples[sample_mask.seed][1]


@dataclass(frozen=True, kw_only=True)
class DistributedDataset(Dataset):
    """A dataset with no local columns. Its samples are local datasets, identical to a single machine's."""

    partition_set: PartitionSet
    row_count: int
    sample_masks: tuple[SampleMask, ...] = ()

    @classmethod
    def from_partition_set(cls, partition_set: PartitionSet) -> "DistributedDataset":
        """Create a dataset of all rows in `partition_set`."""
        return cls(
            partition_set.schema,
            (),
            np.empty(0),
            partition_set=partition_set,
            row_count=sum(partition.row_count for partition in partition_set.partitions),
        )

    def __len__(self) -> int:
        return self.row_count

    def get_column(self, index: int) -> NoReturn:
        raise NotImplementedError("The rows are on the workers: use sample_rows or sum_over_partitions.")

    @property
    def row_indexes(self) -> NoReturn:
        self.get_column(0)

    @property
    def target(self) -> NoReturn:
        self.get_column(0)

    @property
    def class_indexes(self) -> NoReturn:
        self.get_column(0)

    def hash_rows(self, seed: int) -> LazyRowHash:  # type: ignore[override]
        return LazyRowHash(seed)

    def take_rows(self, rows: SampleMask) -> Dataset:  # type: ignore[override]
        """Fetch the rows of a sample mask into this process. For a complement mask, stay distributed."""
        sample_masks = (*self.sample_masks, rows)
        if not rows.is_below:
            return replace(
                self, sample_masks=sample_masks, row_count=self.row_count - len(self.take_rows(~rows))
            )
        sample = self.partition_set.get_covering_sample(rows)
        sample = sample.take_rows(
            np.all([sample_mask.compute_mask(sample.row_ids) for sample_mask in sample_masks], axis=0)
        )
        return sample.select_features(
            [sample.schema.features.index(feature) for feature in self.schema.features]
        )

    def select_features(self, indexes: Sequence[int]) -> Dataset:
        features = tuple(self.schema.features[index] for index in indexes)
        return replace(self, schema=replace(self.schema, features=features))

    def collect_rows(self) -> Dataset:
        return self.take_rows(SampleMask(0, 1))

    def sum_over_partitions(self, function: Callable[[Dataset], PartialSums]) -> PartialSums:
        return [
            np.sum(partial_sums, axis=0)
            for partial_sums in zip(
                *self.partition_set.map_partitions(function, self.schema, self.sample_masks), strict=True
            )
        ]


def _apply_to_partition(
    function: Callable[[Dataset], _Result],
    schema: Schema,
    sample_masks: tuple[SampleMask, ...],
    partition: LabeledPartition,
) -> _Result:
    """Read the selected rows of `partition` on a worker, and apply `function` to them."""
    return function(partition.read_dataset(schema, sample_masks))


def _concatenate_datasets(datasets: list[Dataset]) -> Dataset:
    """Concatenate the rows of datasets that have the same schema."""
    columns = tuple(map(np.concatenate, zip(*(dataset.table_columns for dataset in datasets), strict=True)))
    target, row_ids = (
        np.concatenate(arrays)
        for arrays in zip(*((dataset.target, dataset.row_ids) for dataset in datasets), strict=True)
    )
    return Dataset(datasets[0].schema, columns, target, table_row_ids=row_ids)
