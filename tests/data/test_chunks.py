"""Columns are read chunk by chunk, and results must not depend on the chunk layout."""

import pickle
from itertools import pairwise

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood.errors import FieldError
from rulewood.training.job import TrainingJob

ROW_COUNT = 30_000
CHUNK_OFFSETS = (0, 5003, 5003, 11_001, 11_002, 24_007, ROW_COUNT)


@pytest.fixture(scope="module")
def contiguous_frame():
    rng = np.random.default_rng(0)
    amount, shops = rng.normal(size=ROW_COUNT), np.arange(ROW_COUNT) // 2000 + rng.integers(3, size=ROW_COUNT)
    columns = {
        "amount": pl.Series(amount),
        "count": pl.Series(rng.integers(-5, 50, ROW_COUNT), dtype=pl.Int16),
        "shop": pl.Series([f"{'the shop on the corner' * (shop % 2)} {shop}x" for shop in shops]),
    }
    nullable_columns = {
        name: series.scatter(rng.choice(ROW_COUNT, 3000), None) for name, series in columns.items()
    }
    return pl.DataFrame(
        nullable_columns
        | {"full": rng.random(ROW_COUNT), "y": amount + shops % 3 > rng.normal(size=ROW_COUNT)}
    )


@pytest.fixture(scope="module")
def chunked_frame(contiguous_frame):
    """Provide slices that start mid-byte in the validity bitmap, and copies with separate buffers."""
    slices = [contiguous_frame[start:stop] for start, stop in pairwise(CHUNK_OFFSETS)]
    frame = pl.concat(
        [pickle.loads(pickle.dumps(chunk)) if index % 2 else chunk for index, chunk in enumerate(slices)]
    )
    assert min(frame.n_chunks("all")) >= 5
    return frame


@pytest.mark.parametrize("reorder", [np.sort, np.flip, lambda row_indexes: row_indexes[:0]])
def test_take_rows_matches_polars_gather(chunked_frame, reorder):
    row_indexes = reorder(
        np.array(
            [*np.random.default_rng(1).integers(ROW_COUNT, size=500), *CHUNK_OFFSETS[:-1], ROW_COUNT - 1]
        )
    )
    dataset = TrainingJob.from_options("tree", {}).read_dataset(chunked_frame, "y")[0].take_rows(row_indexes)
    for index, feature in enumerate(dataset.schema.features):
        values = [None if value != value else value for value in dataset.get_column(index).tolist()]
        if not feature.is_numeric:
            values = [None if code is None else feature.categories[int(code)] for code in values]
        series = chunked_frame[feature.name].gather(row_indexes)
        assert values == (series if feature.is_numeric else series.str.strip_chars()).to_list()


@pytest.mark.parametrize("algorithm", ["tree", "cart", "bayes"])
def test_model_and_predictions_are_independent_of_chunk_layout(contiguous_frame, chunked_frame, algorithm):
    contiguous_model, chunked_model = (
        rulewood.train(frame, "y", algorithm, holdout=0) for frame in (contiguous_frame, chunked_frame)
    )
    assert contiguous_model.provenance.fingerprint == chunked_model.provenance.fingerprint
    assert contiguous_model.predict(contiguous_frame).equals(chunked_model.predict(chunked_frame))
    doubled_frame = pl.concat([chunked_frame, chunked_frame])  # A block then starts inside a chunk.
    assert contiguous_model.predict(doubled_frame).equals(
        pl.concat([contiguous_model.predict(contiguous_frame)] * 2)
    )


def test_infinity_in_later_chunk_reports_table_row_number(contiguous_frame, chunked_frame):
    model = rulewood.train(contiguous_frame, "y", holdout=0)
    with pytest.raises(FieldError, match="row 30,002"):
        model.predict(
            pl.concat(
                [
                    chunked_frame,
                    contiguous_frame.with_columns(contiguous_frame["amount"].clone().scatter(1, np.inf)),
                ]
            )
        )


@pytest.mark.parametrize("chunk_size", [20, 5000])
def test_excluded_columns_are_independent_of_chunk_size(contiguous_frame, chunk_size):
    frame = contiguous_frame.with_columns(
        customer_id=10**18 + np.arange(ROW_COUNT),
        batch=10**18 + np.arange(ROW_COUNT) % 50,
        note=pl.Series((["2020-01-05"] + ["none of the above"] * 19) * (ROW_COUNT // 20)),
        opened=pl.Series(["2020-01-05", None] * (ROW_COUNT // 2)),
    )
    chunked_frame = pl.concat(frame.iter_slices(chunk_size), rechunk=False)
    assert set(TrainingJob.from_options("tree", {}).read_dataset(chunked_frame, "y")[1].excluded_columns) == {
        "customer_id",
        "opened",
    }
