import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier

import rulewood
from rulewood_store import Store


def generate_boundary_rows(tree, rows):
    """Return `rows` and copies with NaN or each threshold's float64 and float32 neighbors."""
    blocks = [rows]
    for column, threshold in zip(tree.tree_.feature, tree.tree_.threshold, strict=True):
        if column >= 0 and np.isfinite(threshold):
            float32_threshold = np.float32(threshold)
            float32_neighbors = np.array(
                [
                    np.nextafter(float32_threshold, -np.inf),
                    float32_threshold,
                    np.nextafter(float32_threshold, np.inf),
                ],
                float,
            )
            boundaries = np.array(
                [threshold, *float32_neighbors, *(float32_neighbors[1:] + float32_neighbors[:-1]) / 2]
            )
            for value in (
                *boundaries,
                *np.nextafter(boundaries, np.inf),
                *np.nextafter(boundaries, -np.inf),
                np.nan,
            ):
                blocks.append(rows[:15].copy())
                blocks[-1][:, column] = value
    return np.concatenate(blocks)


@pytest.mark.parametrize("tree_class", [DecisionTreeClassifier, ExtraTreeClassifier, DecisionTreeRegressor])
def test_imported_tree_matches_sklearn_at_thresholds_and_nulls(tree_class, tmp_path):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(400, 3)) * [1, 1e8, 1e-3]
    target = (rows[:, 0] > 0) + (rows[:, 1] > 3e7) * 9 + rng.integers(0, 2, 400)
    rows[:60, 2], target[:60] = np.nan, 30
    rows[rng.random(400) < 0.1, 0] = np.nan
    tree = tree_class(max_depth=5, random_state=0).fit(rows, target)
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish("tree", rulewood.from_sklearn(tree, list("abc")))
        model = store.load("tree")
    queries = generate_boundary_rows(tree, rows[50:])
    answers = model.predict_many([dict(zip("abc", row, strict=True)) for row in queries.tolist()])
    if tree_class is DecisionTreeRegressor:
        assert [answer.value for answer in answers] == tree.predict(queries).tolist()
    else:
        assert [int(answer.prediction) for answer in answers] == tree.predict(queries).tolist()
        assert [list(answer.probabilities.values()) for answer in answers] == tree.predict_proba(
            queries
        ).tolist()


def test_feature_names_are_read_from_dataframe():
    tree = DecisionTreeClassifier().fit(pd.DataFrame({"age": [1, 2]}), [False, True])
    model = rulewood.from_sklearn(tree, target="late", positive=True)
    assert model.predict_one({"age": 2}).prediction == model.schema.positive == "true"


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (RandomForestClassifier(), {}, "RandomForestClassifier cannot be imported"),
        (DecisionTreeClassifier(), {}, "not fitted"),
        (DecisionTreeRegressor().fit([[1], [2]], [[1, 2], [3, 4]]), {}, "2 targets"),
        (DecisionTreeRegressor().fit([[1], [2]], [1, 2]), {"feature_names": ["a", "b"]}, "feature names"),
        (DecisionTreeClassifier().fit([[1], [2]], [1, 2]), {"positive": 3}, "not a class"),
    ],
)
def test_unsupported_estimator_or_option_is_rejected(estimator, options, message):
    with pytest.raises(rulewood.RulewoodError, match=message):
        rulewood.from_sklearn(estimator, **options)
