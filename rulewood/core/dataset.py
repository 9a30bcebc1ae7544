"""The encoded training data that every learner receives."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rulewood.core.column_view import AnyColumn, decode_column
from rulewood.core.schema import Schema
from rulewood.utils.array_types import BoolArray, ColumnArray, FeatureBlock, FloatArray, IntArray
from rulewood.utils.jit import inline_kernel, kernel

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIN_GROUP_COUNT = 20

PartialSums = list[NDArray[Any]]


@dataclass(frozen=True)
class Dataset:
    """A subset of the rows of an encoded table. Columns are copied only when they are accessed.

    The `table_*` fields cover every row of the table, and `subset_indexes` selects rows, or all if None.
    """

    schema: Schema
    table_columns: tuple[AnyColumn, ...]
    """One column per feature, encoded as in `FeatureBlock`. Never write to them: they may alias user data."""
    table_target: ColumnArray
    table_weights: FloatArray | None = None
    subset_indexes: IntArray | None = None
    table_groups: IntArray | None = None
    table_times: FloatArray | None = None
    table_row_ids: IntArray | None = None
    """If the table is part of a larger one, each row's index in the larger table."""

    def __len__(self) -> int:
        return len(self.table_target if self.subset_indexes is None else self.subset_indexes)

    def get_column(self, index: int) -> FloatArray:
        """Return feature `index` as a contiguous array, always read-only so that kernels compile once."""
        return self._decode_subset(self.table_columns[index])

    def build_block(self, names: list[str]) -> FeatureBlock:
        """Copy the features `names` into a new array of shape (features, rows)."""
        indexes_by_name = {feature.name: index for index, feature in enumerate(self.schema.features)}
        block = np.empty((len(names), len(self)))
        for input_index, name in enumerate(names):
            block[input_index] = self.get_column(indexes_by_name[name])
        return block

    @property
    def target(self) -> FloatArray:
        """Each row's target value or class index, as read-only floats."""
        return self._decode_subset(self.table_target)

    @cached_property
    def class_indexes(self) -> IntArray:
        """Each row's index into `schema.labels`."""
        return (
            self.table_target if self.subset_indexes is None else self.table_target[self.subset_indexes]
        ).astype(np.int32)

    @cached_property
    def weights(self) -> FloatArray | None:
        """Positive row weights, where 2 is equivalent to two rows. None if the rows are unweighted."""
        return None if self.table_weights is None else self._decode_subset(self.table_weights)

    @cached_property
    def groups(self) -> IntArray | None:
        """Each row's group id, or None. A group, such as one customer's rows, is held out together."""
        return None if self.table_groups is None else self.table_groups[self.row_indexes]

    @cached_property
    def times(self) -> FloatArray | None:
        """Each row's time as a sortable number, or None if there is no time column."""
        return None if self.table_times is None else self._decode_subset(self.table_times)

    @property
    def row_indexes(self) -> IntArray:
        """Each row's index in the `table_*` arrays."""
        return np.arange(len(self)) if self.subset_indexes is None else self.subset_indexes

    @property
    def row_ids(self) -> IntArray:
        """Each row's index in the full table, including the rows that other processes hold."""
        return self.row_indexes if self.table_row_ids is None else self.table_row_ids[self.row_indexes]

    def collect_rows(self) -> "Dataset":
        """Return a dataset that holds all of these rows in this process."""
        return self

    def sum_over_partitions(self, function: Callable[["Dataset"], PartialSums]) -> PartialSums:
        """Apply `function` to each partition of the rows and sum the results. A local dataset has one."""
        return function(self)

    def take_rows(self, rows: IntArray | BoolArray) -> "Dataset":
        """Return the subset that `rows` selects, as indexes or a boolean mask, without copying columns."""
        return replace(self, subset_indexes=self.row_indexes[rows])

    def iter_batches(self, batch_size: int) -> Iterator["Dataset"]:
        """Yield consecutive subsets of at most `batch_size` rows."""
        for start in range(0, len(self), batch_size):
            stop = min(start + batch_size, len(self))
            yield replace(
                self,
                subset_indexes=np.arange(start, stop)
                if self.subset_indexes is None
                else self.subset_indexes[start:stop],
            )

    def select_features(self, indexes: Sequence[int]) -> "Dataset":
        """Return a dataset with only the features at `indexes`, in that order."""
        schema = replace(self.schema, features=tuple(self.schema.features[index] for index in indexes))
        return replace(
            self, schema=schema, table_columns=tuple(self.table_columns[index] for index in indexes)
        )

    def sample_rows(self, sample_size: int, seed: int = 0) -> "Dataset":
        """Return a deterministic sample of about `sample_size` rows, or all rows if there are no more."""
        return (
            self
            if len(self) <= sample_size
            else self.take_rows(self.hash_rows(seed) < sample_size / len(self))
        )

    def hash_groups(self, seed: int) -> FloatArray:
        """Return a value in [0, 1) for each row that is equal within a group, for validation splits.

        With no groups, or fewer than `_MIN_GROUP_COUNT`, use `hash_rows`: a few groups could all fall on one
        side of a split.
        """
        if self.groups is None or len(np.unique(self.groups)) < _MIN_GROUP_COUNT:
            return self.hash_rows(seed)
        return hash_to_uniform(self.groups, seed)

    def hash_rows(self, seed: int) -> FloatArray:
        """Return a uniform value in [0, 1) for each row that depends only on `seed` and the row id."""
        return hash_to_uniform(self.row_ids, seed)

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 digest that changes if a name, category, value or the row order changes."""
        names = [
            (feature.name, feature.categories) for feature in (*self.schema.features, self.schema.target)
        ]
        checksums = self.sum_over_partitions(_compute_checksums)[0].tolist()
        return hashlib.sha256(repr((names, checksums)).encode()).hexdigest()

    def _decode_subset(self, column: AnyColumn) -> FloatArray:
        """Return the selected rows of `column` as a read-only float64 array."""
        view = decode_column(column, self.subset_indexes).view()
        view.flags.writeable = False
        return view


def hash_to_uniform(keys: IntArray, seed: int) -> FloatArray:
    """Hash each of `keys` with `seed` to a uniform value in [0, 1)."""
    return _hash_to_unit_interval(keys.astype(np.int64, copy=False), seed)


def _compute_checksums(data: Dataset) -> PartialSums:
    """Return one array with the checksum of each feature, the target and the weights, if any."""
    row_ids = data.row_ids
    checksums = [
        _compute_checksum(data.get_column(index), row_ids) for index in range(len(data.schema.features))
    ]
    checksums += [
        _compute_checksum(column, row_ids) for column in (data.target, data.weights) if column is not None
    ]
    return [np.array(checksums, np.uint64)]


@inline_kernel
def _mix_bits(bits: np.uint64) -> np.uint64:
    """Apply the SplitMix64 finalizer to `bits`."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def _hash_to_unit_interval(keys: IntArray, seed: int) -> FloatArray:
    """Hash `keys`, of shape (rows,), to floats in [0, 1) with SplitMix64."""
    hashes = np.empty(len(keys))
    for row in range(len(keys)):
        bits = _mix_bits(np.uint64(keys[row] + 1 + (seed << 40)) * _GOLDEN_GAMMA)
        hashes[row] = (bits >> np.uint64(11)) * 2.0**-53
    return hashes


@kernel
def _compute_checksum(values: FloatArray, row_ids: IntArray) -> np.uint64:
    """Sum the SplitMix64 hashes of each value and its row id, modulo 2**64. Both have shape (rows,).

    The checksums of a table's partitions sum to the table's checksum. All NaNs hash equally.
    """
    bits, total = values.view(np.uint64), np.uint64(0)
    for row in range(len(values)):
        canonical_bits = bits[row] if values[row] == values[row] else np.uint64(1)
        total += _mix_bits(canonical_bits + np.uint64(row_ids[row] + 1) * _GOLDEN_GAMMA)
    return total
