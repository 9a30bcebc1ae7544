"""Split criteria, computed from a node's sums (see `TargetStatistics`). Loss is impurity times weight."""

import numpy as np

from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.jit import inline_kernel, kernel_without_refcount

ENTROPY, GINI, SQUARED_ERROR = range(3)


def build_x_log_x_table(length: int) -> FloatArray:
    """Return `x * log(x)` for each integer `x` below `length`, with 0 for 0."""
    counts = np.arange(float(length))
    counts[1:] *= np.log(counts[1:])
    return counts


X_LOG_X_TABLE = build_x_log_x_table(2**16)


@inline_kernel
def get_weight_column_count(criterion: int, statistic_count: int) -> int:
    """Return the number of leading sums that add up to the row weight."""
    return 1 if criterion == SQUARED_ERROR else statistic_count


@inline_kernel
def get_term_column_range(criterion: int, statistic_count: int) -> tuple[int, int]:
    """Return the half-open range of the sums to which `compute_loss_term` applies."""
    return (1, 2) if criterion == SQUARED_ERROR else (0, statistic_count)


@inline_kernel
def compute_x_log_x(count: int, x_log_x_table: FloatArray) -> float:
    """Return `count * log(count)`, from the lookup table if it is long enough."""
    return x_log_x_table[np.uint64(count)] if count < len(x_log_x_table) else count * np.log(count)  # type: ignore[no-any-return]


@inline_kernel
def compute_loss_term(criterion: int, total: int, x_log_x_table: FloatArray) -> float:
    """Return one sum's term in the loss: `total * log(total)` for entropy, and its square otherwise."""
    return compute_x_log_x(total, x_log_x_table) if criterion == ENTROPY else float(total) * float(total)


@inline_kernel
def compute_loss_from_terms(criterion: int, weight: int, terms: float, x_log_x_table: FloatArray) -> float:
    """Return a node's loss. Squared error omits the sum of squares, which no split changes."""
    if criterion == ENTROPY:
        return compute_x_log_x(weight, x_log_x_table) - terms
    return (weight if criterion == GINI else 0) - terms / max(weight, 1)


@kernel_without_refcount
def compute_weight_and_loss(criterion: int, sums: IntArray, x_log_x_table: FloatArray) -> tuple[int, float]:
    """Return the weight and the loss of a node with `sums`."""
    weight, terms = 0, 0.0
    for column in range(get_weight_column_count(criterion, len(sums))):
        weight += sums[column]
    first, last = get_term_column_range(criterion, len(sums))
    for column in range(first, last):
        terms += compute_loss_term(criterion, sums[column], x_log_x_table)
    return weight, compute_loss_from_terms(criterion, weight, terms, x_log_x_table)
