"""Type aliases for NumPy arrays."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

FloatArray: TypeAlias = NDArray[np.float64]
IntArray: TypeAlias = NDArray[np.integer[Any]]
BoolArray: TypeAlias = NDArray[np.bool_]

ColumnArray: TypeAlias = NDArray[np.number[Any]]
"""One feature's values, encoded as in `FeatureBlock`, in any numeric dtype that saves a copy or memory."""

FeatureBlock: TypeAlias = FloatArray
"""Encoded rows, shaped (features, rows), writable and C-contiguous so that kernels compile once.

A number is itself and a category is its index in `Feature.categories`. An unseen category is
`len(categories)`, and a missing value of any kind is NaN. There is no infinity.
"""
