"""Distillation: fits a tree to a teacher's predictions on the training rows and on synthetic variations."""

import math
from dataclasses import replace

import numpy as np

from rulewood.trees.histogram.grower import grow_tree
from rulewood.trees.histogram.histograms import BinnedTable, LocalRowPartition
from rulewood.trees.histogram.teacher import ObliviousBooster
from rulewood.trees.limits import GrowthLimits
from rulewood.trees.nodes import TreeNode
from rulewood.trees.pruning import (
    compute_pruning_path,
    compute_unpruned_leaf_limit,
    prune_to_max_leaves,
    rank_splits_by_gain,
)
from rulewood.trees.smoothing import NodeEstimates, list_nodes_top_down
from rulewood.utils.array_types import FloatArray, IntArray

_TARGET_ROW_COUNT = 10_000
_SWAP_PROBABILITY = 0.25
_LABEL_WEIGHT = 0.5
_MIN_GAIN_NATS = 0.05
_MIN_GAIN_FRACTION = 0.0003
_TEACHER_PRIOR_WEIGHT = 50


def distill_tree(
    teacher: ObliviousBooster, table: BinnedTable, weights: FloatArray, limits: GrowthLimits
) -> tuple[TreeNode, NodeEstimates]:
    """Fit a tree to the soft labels of `teacher`. Return the root and each node's class probabilities.

    Counts exclude synthetic rows. Probabilities use the teacher's as a prior of weight 50.
    """
    copy_count = max(_TARGET_ROW_COUNT // len(weights), 1)
    # Scale the sample weights, so that the split-gain penalty matches the lower variance of soft labels.
    weight_scale = (copy_count / _LABEL_WEIGHT) ** 2
    bins = _augment_rows(table.bins, copy_count)
    probabilities, sample_weights = (
        teacher.predict_probabilities(bins),
        np.tile(weights, copy_count) * weight_scale / copy_count,
    )
    # Add a margin, as half of the leaves have fewer real rows than their synthetic weight implies.
    min_leaf = limits.min_leaf + (copy_count > 1) * math.sqrt(limits.min_leaf)
    growth_limits = replace(
        limits,
        max_leaves=compute_unpruned_leaf_limit(limits.max_leaves),
        min_leaf=weight_scale * min_leaf,
        min_gain=0,
    )
    targets = probabilities.copy()
    targets[: len(weights)] += _LABEL_WEIGHT * (
        table.target_statistics.classes - probabilities[: len(weights)]
    )
    root = grow_tree(
        LocalRowPartition(_build_soft_label_table(table, bins, targets, sample_weights)), growth_limits
    )
    teacher_counts = _compute_node_counts(
        root, _build_soft_label_table(table, bins, probabilities, sample_weights)
    )
    for node, counts in _compute_node_counts(root, table).items():
        node.counts = counts
    _prune_distilled_tree(root, replace(limits, min_gain=_MIN_GAIN_NATS * weight_scale))
    blended = {
        node: node.counts + _TEACHER_PRIOR_WEIGHT * teacher_counts[node] / teacher_counts[node].sum()
        for node in root.iter_preorder()
    }
    return root, {node: (counts / counts.sum()).tolist() for node, counts in blended.items()}


def _augment_rows(bins: IntArray, copy_count: int) -> IntArray:
    """Return `copy_count` copies of the rows. All but the first take some values from random other rows."""
    rng, row_count = np.random.default_rng(0), bins.shape[1]
    augmented = np.tile(bins, copy_count)
    for column in augmented:
        swapped = row_count + np.flatnonzero(rng.random(len(column) - row_count) < _SWAP_PROBABILITY)
        column[swapped] = column[rng.integers(row_count, size=len(swapped))]
    return augmented


def _build_soft_label_table(
    table: BinnedTable, bins: IntArray, probabilities: FloatArray, weights: FloatArray
) -> BinnedTable:
    """Return a table in which each row appears once per class, weighted by its probability of that class."""
    classes = np.repeat(np.arange(2, dtype=np.int32), len(probabilities))
    statistics = table.target_statistics.replace_rows(
        classes, np.concatenate([weights * (1 - probabilities), weights * probabilities])
    )
    return BinnedTable(table.binning, np.tile(bins, 2), statistics)


def _compute_node_counts(root: TreeNode, table: BinnedTable) -> dict[TreeNode, FloatArray]:
    """Return the sums of the rows of `table` that reach each node."""
    splits = [node for node in root.iter_preorder() if node.children]
    return dict(
        zip(
            list_nodes_top_down(root, splits),
            LocalRowPartition(table).compute_node_sums(root, splits),
            strict=True,
        )
    )


def _prune_distilled_tree(root: TreeNode, limits: GrowthLimits) -> None:
    """Prune the splits that leave too few real rows in a child, and then those with little gain."""
    for node in root.iter_preorder():
        if any(child.counts.sum() < limits.min_leaf for child in node.children):
            node.make_leaf()
    gains = [gain for _, gain in compute_pruning_path(root)]
    min_gain = max(limits.min_gain, _MIN_GAIN_FRACTION * sum(gains))
    prune_to_max_leaves(
        rank_splits_by_gain(root), min(1 + sum(gain >= min_gain for gain in gains), limits.max_leaves)
    )
