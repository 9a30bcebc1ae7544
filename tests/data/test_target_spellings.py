"""A class label with a stray trailing period does not become another class."""

import polars as pl
import pytest

import rulewood
from rulewood.errors import DataError


def test_classes_that_differ_by_trailing_period_require_keep_case():
    frame = pl.DataFrame({"home": ["own", "rent", "own"] * 20, "outcome": ["good", "bad", "Good."] * 20})
    with pytest.raises(DataError, match=r"'good' and 'Good\.' of 'outcome' differ only by a trailing period"):
        rulewood.train(frame, "outcome", holdout=0)
    assert len(rulewood.train(frame, "outcome", holdout=0, keep_case="outcome").schema.labels) == 3
