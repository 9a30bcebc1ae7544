import numpy as np
import pandas as pd

from rulewood.sklearn import BayesClassifier


def test_pandas_na_in_array_is_missing():
    frame = pd.DataFrame({"x": [1.5, None, 2.5, None] * 3, "c": ["a", "b", None, "a"] * 3}).convert_dtypes()
    labels = [0, 1, 0, 1] * 3
    expected, actual = (
        BayesClassifier().fit(rows, labels).predict_proba(rows) for rows in (frame, frame.to_numpy())
    )
    np.testing.assert_allclose(actual, expected)
