"""A binned table with its cross-validation folds."""

from dataclasses import dataclass
from functools import singledispatch

from rulewood.core.dataset import Dataset
from rulewood.trees.histogram.histograms import BinnedTable, LocalRowPartition, RowPartition
from rulewood.trees.size_selection import build_validation_folds
from rulewood.utils.array_types import BoolArray


@dataclass(frozen=True)
class FoldTable:
    """A binned table, and the mask of each fold's held-out rows."""

    table: BinnedTable
    fold_masks: list[BoolArray]

    def select_rows(self, fold: int | None = None, held_out: bool = False) -> RowPartition:
        """Return all rows if `fold` is None, and otherwise the fold's training or `held_out` rows."""
        return LocalRowPartition(self.table, None if fold is None else self.fold_masks[fold] == held_out)


@singledispatch
def build_fold_table(data: Dataset, fold_count: int) -> FoldTable:
    """Bin `data` and assign `fold_count` folds. The distributed overload leaves bins on the workers."""
    return FoldTable(
        BinnedTable.from_dataset(data), build_validation_folds(data, fold_count) if fold_count else []
    )
