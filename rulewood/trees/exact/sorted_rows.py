"""Each node's rows, presorted by every feature. Splits preserve the order.

An entry is a row index with three flag bits, so the search never reads a value. A feature's entries are its
ordered values, then its unordered ones (categories or special codes), then its missing values.
"""

import mmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rulewood.core.dataset import Dataset
from rulewood.errors import DataError
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray
from rulewood.utils.jit import kernel_without_refcount
from rulewood.utils.threads import map_in_threads

NEW_VALUE_FLAG, UNORDERED_FLAG, MISSING_FLAG = 1 << 31, 1 << 30, 1 << 29
ROW_INDEX_MASK = MISSING_FLAG - 1
ALL_BRANCHES = -1
_STACK_FRAME_DTYPE = np.dtype(
    [(name, np.int64) for name in ("node", "depth", "start", "stop", "excluded_feature")]
)


class SortedRows(NamedTuple):
    """A stack of nodes, each a slice of `entries`. Only the top one is split, so its children can expand."""

    entries: IntArray
    """Shaped (features, capacity)."""
    fractional_weights: IntArray
    """The weight in its node of each entry of the first feature. Empty if rows cannot be fractional."""
    stack: NDArray[Any]
    """`excluded_feature` is the one whose missing values the parent routes elsewhere at prediction, or -1."""
    row_branches: IntArray
    """Each row's branch in the node that is being split."""
    scratch_entries: IntArray

    @classmethod
    def from_dataset(
        cls,
        data: Dataset,
        is_ordered: list[bool],
        row_mask: BoolArray,
        row_weights: IntArray | None,
        max_branches: int,
    ) -> "SortedRows":
        """Sort the rows in `row_mask` and push the root. `row_weights` enables fractional rows."""
        if len(data) > ROW_INDEX_MASK:
            raise DataError(f"An exact tree takes at most {ROW_INDEX_MASK:,} rows. Use the algorithm 'tree'.")
        rows = np.flatnonzero(row_mask).astype(np.uint32)
        capacity = len(rows) * (1 if row_weights is None else 4)
        entries = _allocate_lazily(np.uint32, len(is_ordered), capacity)

        def sort_feature(index: int) -> None:
            """Fill `entries[index]` with the rows sorted by feature `index`."""
            values = data.get_column(index) if len(rows) == len(data) else data.get_column(index)[rows]
            order = np.argsort(np.fmin(values, np.inf))  # NaNs make the sort five times slower.
            if codes := data.schema.features[index].special_codes:
                order = order[np.argsort((np.isin(values, codes) | np.isnan(values))[order], kind="stable")]
            values.flags.writeable = False  # So that the kernel compiles once.
            _encode_entries(
                values, order, rows, np.array(codes, np.float64), is_ordered[index], entries[index]
            )

        map_in_threads(sort_feature, range(len(is_ordered)), cost_ns=30 * len(rows) * len(is_ordered))
        fractional_weights, stack = (
            _allocate_lazily(np.int64, 0 if row_weights is None else capacity),
            _allocate_lazily(_STACK_FRAME_DTYPE, capacity),
        )
        if row_weights is not None:
            fractional_weights[: len(rows)] = row_weights[entries[0, : len(rows)] & ROW_INDEX_MASK]
        stack[0] = 0, 0, 0, len(rows), -1
        # A narrow dtype reduces cache misses under random access.
        row_branches = np.empty(len(data), "i1" if max_branches < 128 else "i4")
        return cls(entries, fractional_weights, stack, row_branches, np.empty(len(rows), np.uint32))

    def expand_capacity(self, capacity: int, stack_size: int) -> "SortedRows":
        """Return a copy with `capacity` entries per feature and the first `stack_size` stack frames."""
        entries, stack = (
            _allocate_lazily(np.uint32, len(self.entries), capacity),
            _allocate_lazily(_STACK_FRAME_DTYPE, capacity),
        )
        fractional_weights, used_length = (
            _allocate_lazily(np.int64, capacity),
            self.stack[stack_size - 1]["stop"],
        )
        entries[:, :used_length], fractional_weights[:used_length] = (
            self.entries[:, :used_length],
            self.fractional_weights[:used_length],
        )
        stack[:stack_size] = self.stack[:stack_size]
        return self._replace(entries=entries, fractional_weights=fractional_weights, stack=stack)


class PartitionCursors(NamedTuple):
    """Scratch arrays for `partition_entries`, indexed by branch."""

    write_offsets: IntArray
    last_value_ids: IntArray
    fractional_branches: IntArray


def _allocate_lazily(dtype: DTypeLike, *shape: int) -> NDArray[Any]:
    """Allocate an array that commits small pages on first write, unlike NumPy's huge pages."""
    return np.ndarray(shape, dtype, mmap.mmap(-1, np.dtype(dtype).itemsize * int(np.prod(shape)) or 1))


@kernel_without_refcount
def _encode_entries(
    values: FloatArray,
    order: IntArray,
    rows: IntArray,
    special_codes: FloatArray,
    is_ordered: bool,
    entries: IntArray,
) -> None:
    """Fill `entries` with `rows[order]`, flagged as a new value, unordered or missing."""
    previous = np.nan
    for position in range(len(order)):
        value, is_unordered = values[order[position]], not is_ordered
        for code in special_codes:
            is_unordered |= value == code
        flags = (
            (value != previous) * NEW_VALUE_FLAG
            | is_unordered * UNORDERED_FLAG
            | (value != value) * MISSING_FLAG
        )
        entries[position], previous = rows[order[position]] | flags, value


@kernel_without_refcount
def compute_branch_offsets(
    entries: IntArray,
    start: int,
    row_branches: IntArray,
    branch_fractions: FloatArray,
    branch_offsets: IntArray,
) -> None:
    """Fill `branch_offsets`, shaped (branches + 1,), with the bounds of each child's slice.

    Rows marked `ALL_BRANCHES` count in every branch with a positive fraction.
    """
    for branch in range(len(branch_offsets)):
        branch_offsets[branch] = 0
    for entry in entries:
        branch_offsets[row_branches[entry & ROW_INDEX_MASK] + 1] += 1
    fractional_count, branch_offsets[0] = branch_offsets[0], start
    for branch in range(len(branch_fractions)):
        branch_offsets[branch + 1] += branch_offsets[branch] + fractional_count * (
            branch_fractions[branch] > 0
        )


@kernel_without_refcount
def partition_entries(
    rows: SortedRows,
    stop: int,
    branch_fractions: FloatArray,
    branch_offsets: IntArray,
    cursors: PartitionCursors,
) -> None:
    """Stably partition every feature's entries in `branch_offsets[0]:stop` by `rows.row_branches`.

    `NEW_VALUE_FLAG` is recomputed within each branch.
    """
    row_branches, scratch, fractional_count = rows.row_branches, rows.scratch_entries, 0
    write_offsets, last_value_ids, fractional_branches = cursors
    for branch in range(len(branch_fractions)):
        fractional_branches[fractional_count] = branch
        fractional_count += branch_fractions[branch] > 0
    for column in rows.entries:
        node_entries = column[branch_offsets[0] : stop]
        for position in range(len(node_entries)):
            scratch[position] = node_entries[position]
        for branch in range(len(branch_fractions)):
            write_offsets[branch], last_value_ids[branch] = branch_offsets[branch], -1
        value_id = 0
        for position in range(len(node_entries)):
            value_id += scratch[position] >= NEW_VALUE_FLAG
            entry = scratch[position] & (NEW_VALUE_FLAG - 1)
            row_branch = row_branches[np.uint64(entry & ROW_INDEX_MASK)]
            for copy_index in range(fractional_count if row_branch == ALL_BRANCHES else 1):
                destination = np.uint64(
                    fractional_branches[copy_index] if row_branch == ALL_BRANCHES else row_branch
                )
                column[np.uint64(write_offsets[destination])] = (
                    entry | (last_value_ids[destination] != value_id) * NEW_VALUE_FLAG
                )
                write_offsets[destination] += 1
                last_value_ids[destination] = value_id
