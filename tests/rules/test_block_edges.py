"""Tests of category sets wider than a machine word, and of batches that underfill a SIMD vector."""

import numpy as np
import polars as pl
import pytest

import rulewood


@pytest.mark.parametrize("category_count", [2, 61, 62, 63, 64, 130])
def test_every_category_matches_at_every_batch_size(category_count):
    rng = np.random.default_rng(category_count)
    codes = rng.permutation(np.arange(category_count * 40) % category_count)
    frame = pl.DataFrame({"kind": [f"c{code}" for code in codes], "y": codes % 2})
    model = rulewood.train(frame, target="y", algorithm="tree", prune="none", holdout=0)
    for row_count in [*range(1, 20), len(frame)]:
        assert model.predict(frame.head(row_count))["prediction"].to_list() == list(
            map(str, codes[:row_count] % 2)
        )
