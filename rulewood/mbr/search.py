"""Exact k-nearest neighbor search. Float32 approximations prune candidates, and float64 ranks the rest."""

from typing import NamedTuple

import numpy as np

from rulewood.mbr.embedding import DistanceMetric, compute_power, compute_reduced_distance, compute_root
from rulewood.mbr.index import NeighborIndex, approximate_points
from rulewood.mbr.simd_distances import (
    LANE_COUNT,
    compute_block_distances,
    compute_box_distances,
    find_min_lane,
)
from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.jit import inline_kernel, kernel, kernel_without_refcount
from rulewood.utils.simd import Float32Array

_QUERY_TILE_SIZE = 64
"""The number of queries that scan a block together, while it is in the L1 cache."""
_INITIAL_BLOCK_COUNT = 2


class VoteParameters(NamedTuple):
    """Vote settings. A vote vector holds each class's weight, followed by the weighted sum of targets."""

    k_values: FloatArray
    """Ascending. One search serves all of them."""
    capacity: int
    class_count: int
    distance_exponent: float
    """A vote is divided by its reduced distance to this power."""
    excluded_indexes: IntArray
    """For leave-one-out, the point from which each query excludes one row. Otherwise empty."""


class _Neighbors(NamedTuple):
    """The nearest neighbors found so far for each query of a tile. All distances are reduced distances."""

    radii: FloatArray
    """The distance at which the neighbours' weight reaches k."""
    tied_votes: FloatArray
    """The vote vector of the points at exactly the radius, of which there can be any number."""
    counts: IntArray
    distances: FloatArray
    points: IntArray
    """The `counts` points inside the radius, nearest first."""
    cumulative_weights: FloatArray
    """The cumulative weight of `points`."""


def compute_neighbor_capacity(k: float, weights: FloatArray) -> int:
    """Return the maximum number of points that a search for `k` holds at once, plus one for rounding."""
    return int(np.searchsorted(np.sort(weights).cumsum(), k)) + 2


@kernel
def count_votes(
    index: NeighborIndex, metric: DistanceMetric, queries: FloatArray, parameters: VoteParameters
) -> tuple[FloatArray, FloatArray]:
    """Search for the neighbors of `queries`, shaped (queries, axes), and sum their votes for each k.

    Return the votes, shaped (k values, classes + 1, queries), and the reduced distance of the farthest voting
    neighbor, shaped (k values, queries).
    """
    votes = np.empty((len(parameters.k_values), parameters.class_count + 1, len(queries)))
    radii, query_votes = (
        np.empty((len(parameters.k_values), len(queries))),
        np.empty((1, parameters.class_count + 1)),
    )
    max_k = parameters.k_values[-1] + (len(parameters.excluded_indexes) > 0)
    for start in range(0, len(queries), _QUERY_TILE_SIZE):
        stop = min(start + _QUERY_TILE_SIZE, len(queries))
        tile_size = stop - start
        neighbors = _Neighbors(
            np.empty(tile_size),
            np.zeros((tile_size, parameters.class_count + 1)),
            np.zeros(tile_size, np.int64),
            np.empty((tile_size, parameters.capacity)),
            np.empty((tile_size, parameters.capacity), np.int64),
            np.empty((tile_size, parameters.capacity)),
        )
        _search_tile(index, metric, queries[start:stop], max_k, neighbors)
        for query in range(tile_size):
            excluded_point = (
                parameters.excluded_indexes[start + query] if len(parameters.excluded_indexes) else -1
            )
            for k_index in range(len(parameters.k_values)):
                radius = _sum_votes(
                    index,
                    neighbors,
                    query,
                    parameters.k_values[k_index],
                    parameters.distance_exponent,
                    excluded_point,
                    query_votes,
                )
                radii[k_index, start + query] = radius
                for column in range(parameters.class_count + 1):
                    votes[k_index, column, start + query] = query_votes[0, column]
    return votes, radii


@inline_kernel
def _sum_votes(
    index: NeighborIndex,
    neighbors: _Neighbors,
    query: int,
    k: float,
    distance_exponent: float,
    excluded_point: int,
    query_votes: FloatArray,
) -> float:
    """Fill `query_votes` from groups of equidistant points, nearest first, until their weight reaches `k`.

    Return the distance of the last group.
    """
    count, column_count = neighbors.counts[query], query_votes.shape[1]
    excluded_weight = min(index.weights[excluded_point], 1.0) if excluded_point >= 0 else 0.0
    for column in range(column_count):
        query_votes[0, column] = 0
    start, total_weight, total_votes, min_distance, radius = 0, 0.0, 0.0, 0.0, np.inf
    while start <= count and total_weight < k and not (distance_exponent > 0 and radius == 0):
        distance = neighbors.distances[query, start] if start < count else neighbors.radii[query]
        stop, weight = start, -excluded_weight * (distance == 0)
        while stop < count and neighbors.distances[query, stop] == distance:
            weight += index.weights[neighbors.points[query, stop]]
            stop += 1
        for column in range((column_count - 1) * (start == count)):
            weight += neighbors.tied_votes[query, column]
        if weight > 0:
            min_distance, radius = min_distance if total_weight else distance, distance
            used_weight = min(weight, k - total_weight) if distance > 0 else weight
            vote_factor = (
                used_weight
                / weight
                * (
                    (min_distance / distance) ** distance_exponent
                    if distance_exponent and distance > min_distance
                    else 1
                )
            )
            total_weight, total_votes = (
                k if used_weight < weight else total_weight + weight,
                total_votes + vote_factor * weight,
            )
            for position in range(start, stop):
                point = neighbors.points[query, position]
                _add_vote(index, point, vote_factor * index.weights[point], query_votes, 0)
            for column in range(column_count * (start == count)):
                query_votes[0, column] += vote_factor * neighbors.tied_votes[query, column]
            if excluded_point >= 0 and distance == 0:
                _add_vote(index, excluded_point, -excluded_weight, query_votes, 0)
        start = max(stop, start + 1)
    for column in range(column_count * (distance_exponent > 0 and total_votes > 0)):
        query_votes[0, column] *= (
            total_weight / total_votes
        )  # Keep the total, to which smoothing is relative.
    return radius


@inline_kernel
def _add_vote(index: NeighborIndex, point: int, weight: float, votes: FloatArray, row: int) -> None:
    """Add the vote of `point`, with `weight`, to `votes[row]`."""
    votes[row, index.classes[point]] += weight
    votes[row, votes.shape[1] - 1] += weight * index.targets[point]


@kernel
def _search_tile(
    index: NeighborIndex, metric: DistanceMetric, queries: FloatArray, k: float, neighbors: _Neighbors
) -> None:
    """Fill `neighbors` for `queries`, skipping blocks whose bounding box is outside the current radius."""
    approximations = approximate_points(queries, metric)
    blocks, mismatch_costs, power = index.blocks, index.mismatch_costs, metric.power
    bounds = np.empty((len(queries), len(index.box_lower_bounds) * LANE_COUNT), np.float32)
    limits, approximate_distances = np.empty(len(queries)), np.empty(LANE_COUNT, np.float32)
    for query in range(len(queries)):
        compute_box_distances(
            index.box_lower_bounds,
            index.box_upper_bounds,
            approximations,
            query,
            mismatch_costs,
            power,
            bounds,
        )
        neighbors.radii[query] = limits[query] = np.inf
        # Scan the nearest boxes first, so that most others can be skipped.
        for _ in range(min(_INITIAL_BLOCK_COUNT, len(blocks))):
            nearest_block, min_bound = 0, np.inf
            for block in range(len(blocks)):
                if bounds[query, block] < min_bound:
                    nearest_block, min_bound = block, bounds[query, block]
            bounds[query, nearest_block] = np.nan  # Mark as visited: NaN is never within a limit.
            if compute_block_distances(
                blocks,
                nearest_block,
                approximations,
                query,
                mismatch_costs,
                power,
                limits[query],
                approximate_distances,
            ):
                _refine_block(
                    index,
                    metric,
                    queries,
                    approximations,
                    query,
                    nearest_block,
                    approximate_distances,
                    k,
                    neighbors,
                    limits,
                )
    pending = np.empty(len(queries), np.int64)
    for block in range(len(blocks)):
        count = 0
        for query in range(len(queries)):  # Branchless, as the condition is unpredictable.
            pending[count] = query
            count += bounds[query, block] <= limits[query]
        for position in range(count):
            query = pending[position]
            if compute_block_distances(
                blocks,
                block,
                approximations,
                query,
                mismatch_costs,
                power,
                limits[query],
                approximate_distances,
            ):
                _refine_block(
                    index,
                    metric,
                    queries,
                    approximations,
                    query,
                    block,
                    approximate_distances,
                    k,
                    neighbors,
                    limits,
                )


@kernel_without_refcount
def _refine_block(
    index: NeighborIndex,
    metric: DistanceMetric,
    queries: FloatArray,
    approximations: Float32Array,
    query: int,
    block: int,
    approximate_distances: Float32Array,
    k: float,
    neighbors: _Neighbors,
    limits: FloatArray,
) -> None:
    """Compute exact distances for the points of `block` that are within the query's limit, nearest first."""
    points, limit = index.points, limits[query]
    rounding_error = _compute_rounding_error(approximations, query, len(metric.ranges), metric.power)
    for _ in range(LANE_COUNT):
        lane = find_min_lane(approximate_distances)
        if approximate_distances[lane] > limit:
            break
        point, approximate_distances[lane] = block * LANE_COUNT + lane, np.nan
        if point >= len(points):
            continue
        distance = compute_reduced_distance(metric, queries, query, points, point)
        if distance == neighbors.radii[query]:
            _add_vote(index, point, index.weights[point], neighbors.tied_votes, query)
        elif distance < neighbors.radii[query]:
            _insert_neighbor(index, neighbors, query, point, distance, k)
            limit = _compute_approximate_limit(
                neighbors.radii[query], rounding_error, approximations.shape[1], metric.power
            )
    limits[query] = limit


@inline_kernel
def _insert_neighbor(
    index: NeighborIndex, neighbors: _Neighbors, query: int, point: int, distance: float, k: float
) -> None:
    """Insert a point that is inside the radius, and shrink the radius if the weight reaches `k`."""
    (radii, tied_votes, counts, distances, points, cumulative_weights), weights = neighbors, index.weights
    position, last, weight = counts[query], counts[query], weights[point]
    while position > 0 and distances[query, position - 1] > distance:
        distances[query, position], points[query, position] = (
            distances[query, position - 1],
            points[query, position - 1],
        )
        cumulative_weights[query, position] = cumulative_weights[query, position - 1] + weight
        position -= 1
    distances[query, position], points[query, position] = distance, point
    cumulative_weights[query, position] = (
        cumulative_weights[query, position - 1] if position else 0.0
    ) + weight
    counts[query] += 1

    if cumulative_weights[query, last] >= k:
        while last and cumulative_weights[query, last - 1] >= k:
            last -= 1
        radii[query] = distances[query, last]
        for column in range(tied_votes.shape[1]):
            tied_votes[query, column] = 0
        while counts[query] and distances[query, counts[query] - 1] >= radii[query]:
            counts[query] -= 1
            if distances[query, counts[query]] == radii[query]:
                point = points[query, counts[query]]
                _add_vote(index, point, weights[point], tied_votes, query)


@inline_kernel
def _compute_approximate_limit(radius: float, rounding_error: float, axis_count: int, power: int) -> float:
    """Return an upper bound on the float32 distance of a point, or its box, at exact distance `radius`.

    Lengths are in the norm of `power`. With u = 2^-24, rounding moves a point by at most u times its length.
    A point within r of the query q is no longer than |q| + r, so their approximations lie within r + u(2|q| +
    r). Subtracting, raising and summing n terms multiplies its power by at most (1 + u)^(n + 7). Both bounds
    are about doubled here, which covers float64 rounding, and the last term covers underflow.
    """
    return float(
        compute_power(compute_root(radius, power) + rounding_error, power)
        * (1 + (axis_count + 12) * 2.0**-23)
        + 1e-30
    )


@inline_kernel
def _compute_rounding_error(
    approximations: Float32Array, query: int, numeric_count: int, power: int
) -> float:
    """Return the term 4u|q| of `_compute_approximate_limit`."""
    length = 0.0
    for axis in range(numeric_count):
        value = np.float64(approximations[query, axis])
        length += 0.0 if np.isnan(value) else compute_power(value, power)
    return 2.0**-22 * compute_root(length, power)
