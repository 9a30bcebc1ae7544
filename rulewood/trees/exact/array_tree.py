"""An exact tree stored as arrays. Pruning often removes most of it, so only the rest becomes `TreeNode`s."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rulewood.core.dataset import Dataset
from rulewood.stats.thresholds import find_shortest_decimal
from rulewood.trees.exact.split import ExactSplit, gather_feature_values
from rulewood.trees.nodes import TreeNode
from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.jit import kernel

NODES, SPLITS, ROUTES = range(3)
NO_ROW = -1
_INTEGER_FIELDS = (
    "node feature first_child branches nonempty_count unseen missing below above first_route routes"
)
_SPLIT_DTYPE = np.dtype(
    [("gain", np.float64), ("information", np.float64)]
    + [(name, np.int32) for name in _INTEGER_FIELDS.split()]
    + [("is_active", np.bool_), ("is_trial", np.bool_)],
    align=True,
)
"""A split record. `is_active` is False if it is pruned or a trial.

Its first `nonempty_count` branches have rows.
Its threshold lies between the values of the rows `below` and `above`.
"""


class FlatTree(NamedTuple):
    """Growable tree arrays. A split follows its parent's. Trial splits, for traces, are unattached."""

    counts: FloatArray
    """Shaped (nodes, sums). Node 0 is the root."""
    splits: NDArray[Any]
    routes: IntArray
    """For each category or special code of a split: the index of a row with that value, and its branch."""
    used_lengths: IntArray
    """The used lengths of `counts`, `splits` and `routes`."""

    @classmethod
    def from_root_counts(cls, counts: FloatArray) -> "FlatTree":
        """Return a tree with only a root, whose sums are `counts`."""
        return cls(counts[None], np.zeros(0, _SPLIT_DTYPE), np.zeros((0, 2), np.int32), np.array([1, 0, 0]))

    def ensure_capacity(self, extra_count: int) -> "FlatTree":
        """Return a tree with capacity for `extra_count` more elements in each array."""

        def grow_array(array: NDArray[Any], used_length: int) -> NDArray[Any]:
            """Return `array`, or a copy with twice the required capacity if it is too short."""
            if used_length + extra_count <= len(array):
                return array
            resized = np.zeros((2 * (used_length + extra_count), *array.shape[1:]), array.dtype)
            resized[:used_length] = array[:used_length]
            return resized

        counts, splits, routes = map(grow_array, self[:3], self.used_lengths)
        return FlatTree(counts, splits, routes, self.used_lengths)

    def get_used_arrays(self) -> tuple[FloatArray, NDArray[Any], IntArray]:
        """Return the used parts of `counts`, `splits` and `routes`."""
        return (
            self.counts[: self.used_lengths[NODES]],
            self.splits[: self.used_lengths[SPLITS]],
            self.routes[: self.used_lengths[ROUTES]],
        )


class TracedSplit(NamedTuple):
    """One feature's best split of a node."""

    split: ExactSplit
    gain: float
    """Per unit of row weight."""
    split_information: float
    counts: FloatArray
    """Shaped (non-empty branches, sums), without the rows with missing values that C4.5 excludes."""


@dataclass(frozen=True)
class ExactTree:
    """A grown tree's arrays, with the training data to which their row indexes refer."""

    counts: FloatArray
    weights: FloatArray
    """The row weight of each node."""
    splits: NDArray[Any]
    routes: IntArray
    data: Dataset
    is_ordered_feature: list[bool]
    seen_categories: list[list[float]]
    """For each feature, the category codes in the training rows."""

    @property
    def leaf_count(self) -> int:
        """Return the number of leaves after pruning."""
        return 1 + int((self.splits["branches"][self.splits["is_active"]] - 1).sum())

    def prune_by_errors(self, leaf_errors: FloatArray, margin: float = 0.0) -> None:
        """Prune bottom-up the subtrees that save at most `margin` errors. `leaf_errors` is by node."""
        _prune_by_errors(self.splits, leaf_errors.copy(), margin)

    def build_root(self) -> TreeNode:
        """Build the unpruned nodes and return the root."""
        return self.build_nodes()[0]

    def build_nodes(self) -> dict[int, TreeNode]:
        """Build the unpruned nodes, keyed by node index."""
        nodes, active_splits = {0: TreeNode(self.counts[0])}, self.splits[self.splits["is_active"]]
        first_children = active_splits["first_child"].tolist()
        for node_index, first_child, split in zip(
            active_splits["node"].tolist(), first_children, self._decode_splits(active_splits), strict=True
        ):
            node, child_indexes = nodes[node_index], range(first_child, first_child + split.branch_count)
            node.split, node.children = (
                split,
                [TreeNode(self.counts[child], node.depth + 1) for child in child_indexes],
            )
            nodes.update(zip(child_indexes, node.children, strict=True))
        return nodes

    def build_traced_splits(self) -> dict[int, dict[int, TracedSplit]]:
        """Return the trial splits, keyed by node index and then by feature index."""
        traced_splits, trial_splits = (
            dict[int, dict[int, TracedSplit]](),
            self.splits[self.splits["is_trial"]],
        )
        for record, split in zip(trial_splits, self._decode_splits(trial_splits), strict=True):
            counts = self.counts[record["first_child"] :][: record["nonempty_count"]]
            trial = TracedSplit(split, float(record["gain"]), float(record["information"]), counts)
            traced_splits.setdefault(int(record["node"]), {})[split.feature_index] = trial
        return traced_splits

    def _decode_splits(self, splits: NDArray[Any]) -> Iterator[ExactSplit]:
        """Yield an `ExactSplit` for each record of `splits`, reading thresholds and codes from the data."""
        features, route_counts = self.data.schema.features, splits["routes"]
        example_rows, route_branches = self.routes[_concatenate_ranges(splits["first_route"], route_counts)].T
        route_pairs = zip(
            self._gather_values(splits["feature"].repeat(route_counts), example_rows),
            route_branches.tolist(),
            strict=True,
        )
        lower_values, upper_values = (
            self._gather_values(splits["feature"], splits[side]) for side in ("below", "above")
        )
        gains = (splits["gain"] * self.weights[splits["node"]]).tolist()
        records = splits[["feature", "branches", "nonempty_count", "unseen", "missing", "routes"]].tolist()
        for (
            index,
            branch_count,
            nonempty_count,
            unseen_branch,
            missing_branch,
            route_count,
        ), lower_value, upper_value, gain in zip(records, lower_values, upper_values, gains, strict=True):
            threshold = (
                -np.inf
                if lower_value != lower_value
                else np.inf
                if upper_value != upper_value
                else find_shortest_decimal(lower_value, upper_value)
            )
            routes = dict(next(route_pairs) for _ in range(route_count))
            if self.is_ordered_feature[index]:
                routes |= {code: int(code >= threshold) for code in self.seen_categories[index]}
            elif branch_count > nonempty_count:
                empty_codes = [code for code in self.seen_categories[index] if code not in routes]
                routes |= {
                    code: min(nonempty_count + offset, branch_count - 1)
                    for offset, code in enumerate(empty_codes)
                }
            yield ExactSplit(
                index, features[index], branch_count, threshold, routes, unseen_branch, missing_branch, gain
            )

    def _gather_values(self, features: IntArray, rows: IntArray) -> list[float]:
        """Return the value of `features[i]` in `rows[i]` for each `i`, or NaN for `NO_ROW`."""
        values = np.full(len(rows), np.nan)
        for index in np.unique(features).tolist():
            positions = np.flatnonzero((features == index) & (rows != NO_ROW))
            values[positions] = gather_feature_values(self.data, index, rows[positions])
        value_list: list[float] = values.tolist()
        return value_list


def _concatenate_ranges(starts: IntArray, counts: IntArray) -> IntArray:
    """Return the concatenation of `range(start, start + count)` for each of `starts` and `counts`."""
    indexes: IntArray = np.repeat(starts + counts - counts.cumsum(), counts) + np.arange(counts.sum())
    return indexes


@kernel
def _prune_by_errors(splits: NDArray[Any], errors: FloatArray, margin: float) -> None:
    """Clear `is_active` on splits that save at most `margin` errors, and on their descendants.

    `errors` has each node's errors as a leaf, and is overwritten with those of its pruned subtree.
    """
    for split in splits[::-1]:
        subtree_errors = 0.0
        for child in range(split.first_child, split.first_child + split.branches):
            subtree_errors += errors[child]
        split.is_active &= subtree_errors + margin < errors[split.node]
        errors[split.node] = subtree_errors if split.is_active else errors[split.node]
    is_reachable = np.zeros(len(errors), np.bool_)
    is_reachable[0] = True
    for split in splits:
        split.is_active &= is_reachable[split.node]
        for child in range(split.first_child, split.first_child + split.branches):
            is_reachable[child] = split.is_active
