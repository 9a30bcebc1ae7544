"""Conversion of a flow's computed outputs to Polars columns, whose dtypes do not depend on the rows."""

import numpy as np
import polars as pl

from rulewood.core.result import ScoringResult
from rulewood.expressions.typed_values import Scalar, ScalarType
from rulewood.flows.output_values import OutputFactorizer, format_json_output
from rulewood.flows.scorer import FlowScorer
from rulewood.utils.array_types import IntArray

_MIN_MASKED_GATHER_ROWS = 20_000


class OutputColumnBuilder:
    """Builds the columns of `CompiledFlow.output_columns`. It holds no reference to the model."""

    def __init__(self, scorer: FlowScorer) -> None:
        self._values, self._constants = scorer.flow.output_columns, scorer.program.texts
        self._text_positions = {row: position for position, row in enumerate(scorer.text_output_rows)}
        self._factorizer = OutputFactorizer(scorer)
        texts = map(self._constants.get_text, range(len(self._constants)))
        self._constant_texts = pl.Series([None, *texts], dtype=pl.String)

    def build_column(self, name: str, result: ScoringResult) -> pl.Series:
        """Build the column `name`: Float64, Boolean, Date or String. A list is JSON text."""
        assert result.outputs is not None
        if not isinstance(value := self._values[name], Scalar):
            items, indexes = self._factorizer.factorize_output(value, result)
            return pl.Series(name, list(map(format_json_output, items)), pl.String).gather(indexes)
        if value.register in self._text_positions:
            return pl.Series(name, self._list_computed_texts(value.register, result), pl.String)
        numbers = result.outputs[value.register]
        if value.type is ScalarType.TEXT:
            return gather_texts(self._constant_texts, np.fmax(numbers, -1).astype(np.int32)).alias(name)
        series = pl.Series(name, numbers, nan_to_null=True)
        match value.type:
            case ScalarType.BOOLEAN:
                return series == 1
            case ScalarType.DATE:
                return series.cast(pl.Int32).cast(pl.Date)
        return series

    def _list_computed_texts(self, output_row: int, result: ScoringResult) -> list[str | None]:
        """List the strings of one of `FlowScorer.text_output_rows`."""
        assert result.output_texts is not None
        texts: list[str | None] = result.output_texts[self._text_positions[output_row]].tolist()
        return texts


def gather_texts(texts: pl.Series, indexes: IntArray) -> pl.Series:
    """Return the item of `texts` after each of the int32 `indexes`. Item 0, for index -1, must be null."""
    if indexes.max(initial=-1) < 0:
        return texts.new_from_index(0, len(indexes))
    positions = pl.Series((indexes + 1).view(np.uint32))
    if len(indexes) < _MIN_MASKED_GATHER_ROWS:
        return texts[positions]
    # Polars gathers several times as fast from a series without nulls.
    return texts.fill_null("")[positions].zip_with(positions != 0, texts[:1])
