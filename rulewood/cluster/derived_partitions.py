"""Partitions that compute their derived columns on the workers."""

from dataclasses import dataclass

import polars as pl

from rulewood.cluster.dataset import create_row_error
from rulewood.data.partitions import Partition
from rulewood.data.table import FrameTable
from rulewood.derivation.columns import BatchDeriver
from rulewood.derivation.compiled import CompiledDerivation
from rulewood.errors import CellError
from rulewood.policy.steps import Derivation


@dataclass(frozen=True)
class DerivedPartition(Partition):
    """A partition whose rows have the columns of `derivation`."""

    derivation: Derivation
    decimal_separator: str | None

    def read(self) -> pl.DataFrame:
        table = FrameTable(frame := super().read(), {})
        table.decimal_separator = self.decimal_separator
        deriver = BatchDeriver(table, self.derivation, CompiledDerivation.from_derivation(self.derivation))
        try:
            derived_frame = deriver.derive_batch(frame)
        except CellError as error:
            raise create_row_error(error, self.table_row_offset + error.row_index) from None
        # Each partition's Enum has its own categories, so samples could not be concatenated.
        text_names = [
            step.name for step in self.derivation.steps if derived_frame.schema[step.name] == pl.Enum
        ]
        return derived_frame.with_columns(
            derived_frame.get_column(name).cast(pl.String) for name in text_names
        )
