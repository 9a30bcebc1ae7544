"""The synthetic datasets that Rulewood and its peers share, generated once and cached on disk."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.harness import scale_count
from benchmarks.measurements import RESULTS_DIRECTORY

if TYPE_CHECKING:
    import polars as pl

FEATURE_NAMES = [f"x{index}" for index in range(20)]
SMALL_ROW_COUNT = 1_000
_TRAINING_ROW_COUNT = 1_000_000
_TEST_ROW_COUNT = 100_000
_CARDINALITIES = dict(zip(FEATURE_NAMES[::3], (2, 3, 5, 8, 12, 20, 40), strict=True))


@dataclass(frozen=True)
class SyntheticDataset:
    """A row range with 20 numeric features or, if `is_mixed`, 13 numeric and 7 categorical with nulls."""

    is_mixed: bool
    row_count: int
    start_row: int = 0

    def __str__(self) -> str:
        return f"{self.row_count:,} {self.kind}"

    @property
    def kind(self) -> str:
        return "mixed" if self.is_mixed else "numeric"

    @property
    def categories(self) -> dict[str, list[str]]:
        """The labels of each categorical feature, in code order."""
        cardinalities = _CARDINALITIES if self.is_mixed else {}
        return {name: [f"c{code:02}" for code in range(count)] for name, count in cardinalities.items()}

    def head(self, row_count: int) -> "SyntheticDataset":
        """Return the first `row_count` rows."""
        return replace(self, row_count=min(row_count, self.row_count))

    def get_test_set(self, row_count: int = _TEST_ROW_COUNT) -> "SyntheticDataset":
        """Return `row_count` rows from the same distribution that are in no training set."""
        return replace(self, row_count=scale_count(row_count), start_row=_TRAINING_ROW_COUNT)

    def read_column(self, name: str) -> np.ndarray:
        """Read numeric values or category codes as float64, with NaN for missing. `y` is 0 or 1."""
        path = _get_cache_directory(self.is_mixed) / name
        return np.fromfile(path, count=self.row_count, offset=8 * self.start_row)

    def to_matrix(self, dtype: type = np.float32, order: Any = "C") -> np.ndarray:
        """Return the features as a (row_count, 20) array, the peers' input format."""
        return np.array(np.array([self.read_column(name) for name in FEATURE_NAMES]).T, dtype, order=order)

    def to_frame(self) -> "pl.DataFrame":
        """Return the features and `y` as a Polars frame, Rulewood's input format."""
        import polars as pl

        columns = {name: pl.Series(self.read_column(name), nan_to_null=True) for name in FEATURE_NAMES}
        for name, categories in self.categories.items():
            columns[name] = pl.Series(categories, dtype=pl.Categorical).gather(columns[name].cast(pl.UInt32))
        return pl.DataFrame(columns | {"y": self.read_column("y").astype(np.int8)})

    def to_records(self) -> list[dict[str, float | str | None]]:
        """Return one dict of feature values per row, as a client would send it."""
        categories = self.categories

        def decode_value(name: str, value: float) -> float | str | None:
            if np.isnan(value):
                return None
            return categories[name][int(value)] if name in categories else value

        return [
            {name: decode_value(name, value) for name, value in zip(FEATURE_NAMES, row, strict=True)}
            for row in self.to_matrix(np.float64).tolist()
        ]

    def compute_accuracy(self, probabilities: Any) -> float:
        """Compute the accuracy of class-1 `probabilities` against `y`, at a threshold of 0.5."""
        return float(np.mean((np.asarray(probabilities) > 0.5) == self.read_column("y")))


def get_datasets(*row_counts: int) -> list[SyntheticDataset]:
    """Return a numeric and a mixed dataset for each row count, generating the cache on first use."""
    if not (_get_cache_directory(is_mixed=True) / "y").exists():
        _generate_datasets()
    return [
        SyntheticDataset(is_mixed, scale_count(count)) for count in row_counts for is_mixed in (False, True)
    ]


def _get_cache_directory(is_mixed: bool) -> Path:
    return RESULTS_DIRECTORY / "tables" / ("mixed" if is_mixed else "numeric")


def _generate_datasets() -> None:
    """Write the numeric and the mixed dataset to the cache, as one float64 file per column."""
    from sklearn.datasets import make_classification

    row_count = _TRAINING_ROW_COUNT + _TEST_ROW_COUNT
    features, labels = make_classification(
        row_count, len(FEATURE_NAMES), n_informative=10, flip_y=0.05, random_state=0
    )
    rng = np.random.default_rng(0)
    for is_mixed in (False, True):
        directory = _get_cache_directory(is_mixed)
        directory.mkdir(parents=True, exist_ok=True)
        for index, name in enumerate(FEATURE_NAMES):
            column = features[:, index].copy()
            if is_mixed and (cardinality := _CARDINALITIES.get(name)):
                # Permute the quantile bins, so that the order of the codes carries no information.
                bins = np.searchsorted(np.quantile(column, np.arange(1, cardinality) / cardinality), column)
                column[:] = rng.permutation(cardinality)[bins]
            if is_mixed and index % 2:
                column[rng.random(row_count) < 0.1] = np.nan
            column.tofile(directory / name)
        labels.astype(np.float64).tofile(directory / "y")
