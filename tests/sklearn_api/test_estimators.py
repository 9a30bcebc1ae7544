import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import rulewood
from rulewood.errors import DataError, OptionError
from rulewood.sklearn import CLASSIFIERS, REGRESSORS, BayesClassifier, MbrClassifier, NetworkRegressor
from rulewood.synthetic import loan_applications

EXPECTED_FAILURES = {
    "network": {
        "check_sample_weight_equivalence_on_dense_data": "Minibatches sample rows, so a weight of 2 "
        "and a repeated row give the same objective but different gradient steps."
    }
}
LOANS = loan_applications(600)
parametrize_classifiers = pytest.mark.parametrize("estimator_class", CLASSIFIERS.values())


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator_class", [*CLASSIFIERS.values(), *REGRESSORS.values()])
def test_sklearn_estimator_checks_pass(estimator_class):
    expected_failures = EXPECTED_FAILURES.get(estimator_class.algorithm, {})
    results = check_estimator(estimator_class(), expected_failed_checks=expected_failures, on_fail=None)
    failures = {
        result["check_name"]: result["exception"]
        for result in results
        if result["status"] in ("failed", "xfail")
    }
    assert failures.keys() == expected_failures.keys(), failures
    check_dataframe_column_names_consistency(estimator_class.__name__, estimator_class())


@parametrize_classifiers
def test_fit_on_frames_and_arrays_matches_train(estimator_class):
    weights, table = np.arange(len(LOANS)) % 3 + 1, LOANS.drop("default")
    model = rulewood.train(
        LOANS.with_columns(w=weights),
        "default",
        estimator_class.algorithm,
        weight="w",
        positive="yes",
        holdout=0,
    )
    expected = model.predict(LOANS).select("p_no", "p_yes").to_numpy()
    frame = pd.DataFrame(table.to_dict(as_series=False), index=range(600, 0, -1))
    for rows in (table, frame, frame.astype({"housing": "category"}), frame.to_numpy(), table.rows()):
        estimator = estimator_class(positive="yes").fit(rows, LOANS["default"], sample_weight=weights)
        assert np.array_equal(estimator.predict_proba(rows), expected)
    assert list(frame) == table.columns
    assert estimator_class().fit(table, LOANS["default"]).model_.schema.target.name == "default"


@pytest.mark.parametrize(
    "labels", [[10, 2, -1], [True, False], [2.0, 10.0], ["Aa", "AA", "None"], ["007", "7"]]
)
def test_labels_keep_dtype_and_class_order(labels):
    x, y = np.tile(np.arange(len(labels)), 40)[:, None], np.tile(labels, 40)
    estimator = BayesClassifier().fit(pd.DataFrame(x, columns=["y"]), y)
    predicted = estimator.predict(pd.DataFrame(x, columns=["y"]))
    assert predicted.dtype == y.dtype
    assert predicted.tolist() == y.tolist()
    assert estimator.classes_.tolist() == sorted(labels)


@pytest.mark.parametrize("invalid_label", ["", "a "])
def test_empty_or_colliding_labels_are_rejected(invalid_label):
    with pytest.raises(DataError, match="reads as missing or two are equal"):
        BayesClassifier().fit(np.arange(30)[:, None], ["a", "b", invalid_label] * 10)


@parametrize_classifiers
def test_estimator_works_in_pipeline_and_grid_search(estimator_class):
    grid = {f"{estimator_class.__name__.lower()}__select": np.array([2, 4])}
    search = GridSearchCV(make_pipeline(StandardScaler(), estimator_class()), grid, cv=3, error_score="raise")
    x, y = load_iris(return_X_y=True)
    assert search.fit(x, y == 2).best_score_ > 0.85


def test_regressor_treats_low_cardinality_integer_target_as_numeric():
    x = pl.DataFrame({"grade": list("abc") * 30})
    estimator = NetworkRegressor(hidden=8).fit(x, [1, 2, 5] * 30)
    assert estimator.predict(x[:3]) == pytest.approx([1, 2, 5], abs=0.1)


def test_parameters_appear_in_repr_and_are_validated():
    assert repr(clone(MbrClassifier(k=3))) == "MbrClassifier(k=3)"
    with pytest.raises(TypeError, match="hidden"):
        MbrClassifier(hidden=3)
    with pytest.raises(OptionError, match="`k`"):
        MbrClassifier(k=0).fit(*load_iris(return_X_y=True))
