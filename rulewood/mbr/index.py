"""The neighbor index: blocks of nearby reference points, with bounding boxes for pruning the search."""

from typing import NamedTuple

import numpy as np

from rulewood.core.dataset import hash_to_uniform
from rulewood.mbr.embedding import DistanceMetric, compute_root
from rulewood.mbr.simd_distances import LANE_COUNT, to_lane_layout
from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.jit import kernel
from rulewood.utils.simd import Float32Array

_MAX_TERM = 1e30
"""Sums of such terms fit in float32."""
_SPLIT_SAMPLE_ROWS = 256


class NeighborIndex(NamedTuple):
    """Deduplicated reference points in k-d tree order. It does not depend on the order of reference rows."""

    points: FloatArray
    targets: FloatArray
    classes: IntArray
    """All 0 for a numeric target."""
    weights: FloatArray
    reference_indexes: IntArray
    """For each point, the index of one reference row that it represents."""
    blocks: Float32Array
    """The points' float32 approximations, shaped (blocks, axes, LANE_COUNT)."""
    box_lower_bounds: Float32Array
    box_upper_bounds: Float32Array
    """With `box_lower_bounds`, the corners of each block's bounding box."""
    mismatch_costs: Float32Array


def build_neighbor_index(
    points: FloatArray, targets: FloatArray, weights: FloatArray, metric: DistanceMetric, has_classes: bool
) -> NeighborIndex:
    """Build the index of `points`, shaped (rows, axes). With `has_classes`, `targets` are class indexes."""
    reference_indexes, merged_weights = _merge_duplicates(points, targets, weights)
    approximations = approximate_points(points, metric)[reference_indexes]
    order = _compute_spatial_order(approximations, metric.mismatch_costs)
    reference_indexes, blocks = reference_indexes[order], to_lane_layout(approximations[order])
    del approximations
    return NeighborIndex(
        points[reference_indexes],
        targets[reference_indexes],
        (targets[reference_indexes] * has_classes).astype(np.int32),
        merged_weights[order],
        reference_indexes,
        blocks,
        to_lane_layout(blocks.min(axis=2)),
        to_lane_layout(blocks.max(axis=2)),
        np.minimum(metric.mismatch_costs, _MAX_TERM).astype(np.float32),
    )


@kernel
def approximate_points(points: FloatArray, metric: DistanceMetric) -> Float32Array:
    """Convert `points` to float32, with numeric axes centered and scaled so that a term needs no weight."""
    approximations, max_coordinate = np.empty(points.shape, np.float32), compute_root(_MAX_TERM, metric.power)
    for row in range(len(points)):
        for axis in range(points.shape[1]):
            value = points[row, axis]
            if axis < len(metric.ranges):
                value = (value - metric.centers[axis]) / metric.ranges[axis]
                value *= compute_root(metric.weights[axis], metric.power)
                if abs(value) > max_coordinate:  # Clipping never increases a distance.
                    value = np.copysign(max_coordinate, value)
            approximations[row, axis] = value
    return approximations


def _merge_duplicates(
    points: FloatArray, targets: FloatArray, weights: FloatArray
) -> tuple[IntArray, FloatArray]:
    """Return one row index and the total weight for each set of identical rows, ordered by row hash."""
    hashes, is_run_start = np.zeros(len(targets)), np.zeros(len(targets), np.bool_)
    for column in (*points.T, targets + 0.0):
        hashes = hash_to_uniform(hashes.view(np.int64) ^ column.view(np.int64), 0)
    # Sort by weight within a run, so that its sum rounds identically for any row order.
    order = np.lexsort((weights, hashes))
    is_run_start[0] = True
    for column in (*points.T, targets):
        ordered = column[order]
        is_run_start[1:] |= ordered[1:] != ordered[:-1]
    return order[is_run_start], np.add.reduceat(
        weights[order], np.flatnonzero(is_run_start), dtype=np.float64
    )


def _compute_spatial_order(approximations: Float32Array, mismatch_costs: FloatArray) -> IntArray:
    """Return the point indexes in k-d tree leaf order. Each split is on the axis of greatest spread."""
    order = np.arange(len(approximations))
    numeric_count = approximations.shape[1] - len(mismatch_costs)
    pending = [order] if approximations.size else []
    while pending:
        if len(rows := pending.pop()) <= LANE_COUNT:
            continue
        sample = approximations[rows[:: len(rows) // _SPLIT_SAMPLE_ROWS + 1]]
        differences = sample - sample[::-1]
        spreads = np.append(
            (differences[:, :numeric_count] ** 2).sum(axis=0),
            (differences[:, numeric_count:] != 0).sum(axis=0) * mismatch_costs,
        )
        values = approximations[rows, spreads.argmax()]
        ascending = np.argsort(values)
        rows[:] = rows[ascending]
        middle = _find_split_index(values[ascending])
        pending += rows[:middle], rows[middle:]
    return order


def _find_split_index(values: Float32Array) -> int:
    """Return the block boundary nearest the middle of sorted `values`, avoiding runs of equal values."""
    median = values[len(values) // 2]
    ends = np.searchsorted(values, median, "left"), np.searchsorted(values, median, "right")
    end = min(ends, key=lambda end: abs(end - len(values) / 2))
    # An unbalanced split would make the tree deep and slow to build.
    ideal_index = end if len(values) / 16 < end < len(values) * 15 / 16 else len(values) / 2
    return LANE_COUNT * min(max(round(ideal_index / LANE_COUNT), 1), (len(values) - 1) // LANE_COUNT)
