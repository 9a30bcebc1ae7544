import math
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

import rulewood
from rulewood.core.schema import Feature, FeatureKind


@pytest.mark.parametrize(
    "equivalent_values",
    [
        ["Yes", "yes", " yes "],
        ["1", 1, 1.0, "1.0", np.int8(1), Decimal("1.00")],
        ["TRUE", True, "true", np.True_],
        ["0.5", 0.5, "0.50"],
        ["A1", "Ａ１"],
        ["é", "e\u0301", "É"],
    ],
)
def test_equivalent_values_encode_to_same_code(equivalent_values):
    feature = Feature("x", FeatureKind.CATEGORY, ("other", equivalent_values[0]))
    assert [feature.encode(value) for value in equivalent_values] == [1] * len(equivalent_values)


def test_merged_spellings_are_recorded_and_pandas_na_is_missing():
    model = rulewood.train(pl.DataFrame({"x": ["1.1", "1.1", "1.10", "x"], "y": list("aaab")}), "y")
    assert model.schema["x"].spellings == {"1.1": ("1.10",)}
    assert model.predict_one({"x": pd.NA}).missing == ("x",)


def test_keep_case_makes_categories_case_sensitive():
    feature = Feature("rating", FeatureKind.CATEGORY, ("AA", "Aa"), keep_case=True)
    assert [feature.encode(value) for value in ("AA", "Aa ", "aa")] == [0, 1, feature.unseen_code]


def test_refuse_unseen_rejects_unseen_category():
    with pytest.raises(ValueError, match="'boat' is not one of"):
        Feature("home", FeatureKind.CATEGORY, ("own",), refuse_unseen=True).encode("boat")


@pytest.mark.parametrize("value", [True, "abc", "1_0", math.inf, "inf", [1], 10**400, b"1"])
def test_numeric_feature_rejects_invalid_value(value):
    with pytest.raises(ValueError, match="number"):
        Feature("x").encode(value)


def test_float_beyond_exact_integer_range_is_rejected_as_category():
    with pytest.raises(ValueError, match="send it as text"):
        Feature("x", FeatureKind.CATEGORY, ("9007199254740993",)).encode(2.0**53)


def test_every_source_type_trains_same_model(tmp_path):
    columns = {
        "size": [1.5, None, 3.0, 4.0, 5.5, 6.0] * 5,
        "region": ["NA", "EU", "None", None, "NA", "EU"] * 5,
        "branch": ["007", "07", "7", "7", "07", "007"] * 5,
        "member": [True, False, None, True, False, True] * 5,
        "y": [1, 0, 1, 0, 0, 1] * 5,
    }
    frame = pl.DataFrame(columns)
    frame.write_csv(tmp_path / "table.csv")
    frame.write_parquet(tmp_path / "table.parquet")
    pandas_frame = pd.DataFrame(columns)
    sources = [
        frame.lazy(),
        pandas_frame,
        pandas_frame.convert_dtypes(),
        pandas_frame.astype({"region": "category"}),
    ]
    expected = rulewood.train(frame, "y")
    assert expected.schema["region"].categories == ("EU", "NA", "None")
    assert expected.schema["branch"].categories == ("007", "07", "7")
    for source in [*sources, tmp_path / "table.csv", str(tmp_path / "table.parquet")]:
        model = rulewood.train(source, "y")
        assert (model.schema, model.body) == (expected.schema, expected.body)
        assert list(expected.predict(source)["p_1"]) == list(expected.predict(frame)["p_1"])
