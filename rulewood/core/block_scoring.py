"""Parallel scoring of long columns, in blocks that fit the CPU cache."""

from collections.abc import Sequence

import numpy as np

from rulewood.core.column_view import AnyColumn, ColumnView
from rulewood.core.predictor import Scorer
from rulewood.core.ranges import RangeTracker
from rulewood.core.result import ScoringResult
from rulewood.core.schema import FINITE_RANGE, Feature
from rulewood.errors import CellError
from rulewood.utils.threads import map_in_threads

_VALUES_PER_BLOCK = 720_000
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 768, 40_960


def score_in_blocks(
    scorer: Scorer,
    features: Sequence[Feature],
    columns: Sequence[AnyColumn],
    row_count: int,
    range_tracker: RangeTracker | None = None,
) -> ScoringResult:
    """Score encoded columns block by block, on several threads if the work is large enough.

    Args:
        scorer: The compiled scorer.
        features: The feature of each column, for error messages.
        columns: The encoded columns, in the scorer's input order.
        row_count: The length of each column.
        range_tracker: Records the out-of-range values, if not None.

    Returns:
        The result for all rows. `fired_rules` is None if several rules can fire for one row, because it could
        be larger than the input.

    Raises:
        CellError: If a value is infinite.
    """
    # Slower scorers get smaller blocks: they use more memory per row, and every thread needs a block.
    values_per_row = max(len(columns) + scorer.row_cost_ns / 10, 1)
    block_size = min(max(int(_VALUES_PER_BLOCK / values_per_row), _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
    views = [ColumnView(column) if isinstance(column, np.ndarray) else column for column in columns]

    def score_block(start: int) -> ScoringResult:
        """Decode and score the block that begins at row `start`."""
        block = np.empty((len(columns), min(block_size, row_count - start)))
        exceeding_indexes = []
        for input_index, column in enumerate(views):
            feature, values = features[input_index], block[input_index]
            if not column.copy_to(values, start, feature.allowed_range if range_tracker else FINITE_RANGE):
                if (is_infinite := np.isinf(values)).any():
                    row = int(is_infinite.argmax())
                    raise CellError(feature.name, start + row, f"{values[row]} is not a finite number")
                exceeding_indexes.append(input_index)
        result = scorer.score(block)
        if range_tracker:
            range_tracker.add_block(block, start, exceeding_indexes, result.step_hits)
        return (
            result
            if result.fired_rules is None or len(result.fired_rules) == 1
            else result._replace(fired_rules=None)
        )

    first_result = score_block(0)
    if row_count <= block_size:
        return first_result
    full_result = ScoringResult._make(
        None if array is None else np.empty((*array.shape[:-1], row_count), array.dtype)
        for array in first_result
    )

    def write_block_result(start: int) -> None:
        """Copy the result of the block that begins at row `start` into `full_result`."""
        for destination, array in zip(
            full_result, score_block(start) if start else first_result, strict=True
        ):
            if destination is not None and array is not None:
                destination[..., start : start + block_size] = array

    map_in_threads(
        write_block_result, range(0, row_count, block_size), cost_ns=row_count * scorer.row_cost_ns
    )
    return full_result
