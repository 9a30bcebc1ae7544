"""Decoding of a flow's computed outputs for a block of rows, without Polars."""

import json

import numpy as np

from rulewood.core.result import OutputValue, ScoringResult
from rulewood.core.text_pool import TextPool
from rulewood.expressions.decoding import create_decoder
from rulewood.expressions.typed_values import Value, iter_registers, map_registers
from rulewood.flows.scorer import FlowScorer
from rulewood.utils.array_types import IntArray


class OutputFactorizer:
    """Dictionary-encodes the outputs of one scorer. It holds no reference to the model."""

    def __init__(self, scorer: FlowScorer) -> None:
        self._constants = scorer.program.texts
        self._text_positions = {row: position for position, row in enumerate(scorer.text_output_rows)}

    def factorize_output(self, value: Value, result: ScoringResult) -> tuple[list[OutputValue], IntArray]:
        """Return the distinct values of the output `value` in `result`, and each row's int32 index."""
        assert result.outputs is not None
        positions = {row: position for position, row in enumerate(dict.fromkeys(iter_registers(value)))}
        # An empty list has no registers, and NumPy requires a nonzero item size.
        rows, pool = np.zeros((result.outputs.shape[1], len(positions) or 1)), TextPool(self._constants)
        for output_row, position in positions.items():
            if result.output_texts is not None and output_row in self._text_positions:
                texts = result.output_texts[self._text_positions[output_row]].tolist()
                rows[:, position] = [np.nan if text is None else pool.add_text(text) for text in texts]
            else:
                rows[:, position] = result.outputs[output_row]
        keys = rows.view(np.int64 if len(positions) == 1 else f"V{rows.itemsize * rows.shape[1]}").ravel()
        _, first_rows, indexes = np.unique(keys, return_index=True, return_inverse=True)
        decode = create_decoder(map_registers(value, positions.__getitem__))
        return [decode(row, pool) for row in rows[first_rows].tolist()], indexes.astype(np.int32)


def format_json_output(value: OutputValue) -> str | None:
    """Format a list output as the JSON text that a table holds, or return None for null."""
    return None if value is None else json.dumps(value, ensure_ascii=False)
