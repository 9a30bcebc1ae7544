"""Datasets built directly from encoded values."""

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.core.schema import Feature, FeatureKind, Schema

MIXED = (
    Feature("amount"),
    Feature("coded", special_codes=(-9.0, 3.0)),
    Feature("home", FeatureKind.CATEGORY, ("boat", "own", "rent", "van")),
    Feature("grade", FeatureKind.ORDERED, ("a", "b", "c", "d", "e")),
    Feature("age"),
)


def build_dataset(columns, class_indexes, features=None, weights=None, labels=None):
    """Build a dataset. `features` defaults to numeric features, and `labels` is the number of classes."""
    columns = np.array(columns, float)
    features = features or [Feature(f"x{index}") for index in range(len(columns))]
    labels = tuple(f"c{label}" for label in range(labels or max(class_indexes) + 1))
    schema = Schema(tuple(features), Feature("y", FeatureKind.CATEGORY, labels))
    return Dataset(
        schema, tuple(columns), np.array(class_indexes), None if weights is None else np.array(weights, float)
    )


def predict_probabilities(learner, dataset, queries):
    """Fit `learner` and return probabilities (classes, queries) for `queries` shaped (features, queries)."""
    return (
        learner.fit(dataset).compile(dataset.schema).score(np.array(queries, float, order="C")).probabilities
    )


def generate_mixed_block(rng, row_count, missing_fraction, include_unseen=False):
    """Generate synthetic `MIXED` values. `include_unseen` adds outliers and unseen categories."""
    max_magnitude = 40 if include_unseen else 8
    block = np.array(
        [
            rng.integers(-max_magnitude, max_magnitude + 1, row_count),
            rng.choice([-9, 3, 0, 1, 2, 4, 8], row_count),
            rng.choice(range(5) if include_unseen else [1, 2, 3], row_count),
            rng.choice(range(6) if include_unseen else [0, 1, 2, 4], row_count),
            rng.choice([0, 1, 16], row_count),
        ],
        float,
    )
    block[rng.random(block.shape) < missing_fraction] = np.nan
    return block
