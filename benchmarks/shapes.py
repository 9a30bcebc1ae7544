"""Synthetic tables of configurable shape, from a generator that is independent of `synthetic.py`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import polars as pl

_INFORMATIVE_COLUMN_COUNT = 5


@dataclass(frozen=True)
class TableShape:
    """The dimensions of a table. Its columns cycle through text, log-normal, integer and normal values."""

    name: str
    row_count: int = 100_000
    column_count: int = 20
    category_count: int = 12
    """The cardinality of the first text column. The other text columns have 12 categories."""
    class_count: int = 2
    missing_fraction: float = 0.02

    def generate_frame(self) -> "pl.DataFrame":
        """Generate the table from a fixed seed, with balanced classes `a`, `b`, ... in column `y`."""
        import polars as pl

        rng = np.random.default_rng(1)
        signal, columns = rng.logistic(size=self.row_count), {}
        for index in range(self.column_count):
            latent = rng.normal(size=self.row_count)
            if index % 4 == 0:
                cardinality = 12 if index else self.category_count
                codes = rng.integers(cardinality, size=self.row_count)
                latent = rng.normal(size=cardinality)[codes]
                values = pl.Series([f"branch {code}" for code in range(cardinality)]).gather(codes)
            else:
                log_normal, integers = np.exp(latent + 9).round(2), (3 * latent + 12).astype(np.int64)
                values = pl.Series((log_normal, integers, latent)[index % 4 - 1])
            signal += latent * (index < _INFORMATIVE_COLUMN_COUNT)
            missing_rows = np.flatnonzero(rng.random(self.row_count) < self.missing_fraction)
            columns[f"x{index}"] = values.scatter(missing_rows, None)
        labels = signal.argsort().argsort() * self.class_count // self.row_count
        return pl.DataFrame(columns | {"y": pl.Series(list("abcdefghijklmnopqrstuvwxyz")).gather(labels)})
