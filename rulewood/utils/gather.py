"""A fast gather from a small lookup table."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from rulewood.utils.array_types import IntArray
from rulewood.utils.jit import kernel

_Value = TypeVar("_Value", bound=np.generic)


def gather_values(table: NDArray[_Value], indexes: IntArray) -> NDArray[_Value]:
    """Return `table[..., indexes]` for a 1-D or 2-D `table`, several times faster, with no bounds check."""
    out = np.empty((*table.shape[:-1], len(indexes)), table.dtype)
    _gather_into(*((table, indexes, out) if table.ndim == 2 else (table[None], indexes, out[None])))
    return out


@kernel
def _gather_into(tables: NDArray[_Value], indexes: IntArray, out: NDArray[_Value]) -> None:
    """Gather `tables[:, indexes]` into `out`, shaped (tables, rows)."""
    for table_index in range(len(tables)):
        for row in range(len(indexes)):
            out[table_index, row] = tables[table_index, np.uint64(indexes[row])]
