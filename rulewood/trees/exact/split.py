"""Splits on raw feature values. `BinSplit` is the equivalent for binned values."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from rulewood.core.column_view import decode_column
from rulewood.core.dataset import Dataset
from rulewood.core.schema import Feature
from rulewood.rules.conditions import Condition
from rulewood.trees.branches import build_categorical_conditions, build_numeric_conditions
from rulewood.trees.nodes import TreeNode
from rulewood.trees.target_statistics import TargetStatistics
from rulewood.utils.array_types import FloatArray, IntArray


@dataclass(eq=False, slots=True)
class ExactSplit:
    """A threshold or categorical split with two or more branches."""

    feature_index: int
    feature: Feature
    branch_count: int
    threshold: float
    routes: dict[float, int]
    """The branch of each category or special code. Any other goes to `unseen_branch`."""
    unseen_branch: int
    missing_branch: int
    gain: float
    """The total decrease in loss over the node's rows."""

    def build_conditions(self) -> tuple[Condition, ...]:
        """Return one condition per branch."""
        feature = self.feature
        if feature.is_numeric:
            codes_high = (self.routes.get(code, self.unseen_branch) == 1 for code in feature.special_codes)
            return build_numeric_conditions(feature, self.threshold, codes_high, self.missing_branch == 1)
        routes = {int(code): branch for code, branch in self.routes.items()}
        return build_categorical_conditions(
            feature, self.branch_count, routes, self.unseen_branch, self.missing_branch
        )

    def assign_branches(self, values: FloatArray) -> IntArray:
        """Return the branch index of each of `values`."""
        if self.feature.is_numeric:
            branches = (values >= self.threshold).astype(np.int64)
            for code in self.feature.special_codes:
                branches[values == code] = self.routes.get(code, self.unseen_branch)
        else:
            codes, inverse = np.unique(values, return_inverse=True)
            branches = np.array(
                [self.routes.get(code, self.unseen_branch) for code in codes.tolist()], np.int64
            )[inverse]
        branches[np.isnan(values)] = self.missing_branch
        return branches


def gather_feature_values(data: Dataset, index: int, rows: IntArray) -> FloatArray:
    """Return the values of feature `index` at `rows`, without copying the whole column."""
    return decode_column(
        data.table_columns[index], rows if data.subset_indexes is None else data.subset_indexes[rows]
    )


def compute_node_sums(
    root: TreeNode, data: Dataset, rows: IntArray, statistics: TargetStatistics
) -> dict[TreeNode, FloatArray]:
    """Route `rows` down the tree as prediction does, and return the sums of those that reach each node."""
    node_rows, sums = {root: np.arange(len(rows))}, {}
    get_column = cache(data.take_rows(rows).get_column)
    zero_sums = np.zeros(statistics.statistic_count)
    for node in root.iter_preorder():
        positions = node_rows.pop(node, rows[:0])
        sums[node] = statistics.sum_rows(rows[positions]) if len(positions) else zero_sums
        if len(positions) and isinstance(split := node.split, ExactSplit):
            branches = split.assign_branches(get_column(split.feature_index)[positions])
            offsets = np.bincount(branches, minlength=split.branch_count).cumsum()[:-1]
            node_rows.update(
                zip(node.children, np.split(positions[branches.argsort()], offsets), strict=True)
            )
    return sums
