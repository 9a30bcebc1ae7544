"""scikit-learn estimators for each registered algorithm, such as `TreeClassifier` and `NetworkRegressor`.

The classes are generated from `ALGORITHMS`, and their parameters are the options of `rulewood.train`.
`CLASSIFIERS` and `REGRESSORS` map each algorithm's name to its class.
"""

from dataclasses import fields
from inspect import Parameter, Signature
from itertools import count
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from rulewood.core.column_names import normalize_name
from rulewood.core.learner import ALGORITHMS, get_learner_class
from rulewood.core.output_columns import format_probability_column
from rulewood.core.values import format_category
from rulewood.data.inference.column_options import ColumnOptions
from rulewood.data.readers.pandas_frames import is_pandas
from rulewood.errors import DataError, format_list
from rulewood.model import Model
from rulewood.options import to_repeated_values
from rulewood.preprocessing.fitting import PreparationOptions
from rulewood.training.pipeline import train
from rulewood.utils.array_types import FloatArray

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import (
        check_array,
        check_consistent_length,
        check_is_fitted,
        column_or_1d,
        validate_data,
    )
except ImportError as error:
    raise ImportError("The estimators need scikit-learn. Install 'rulewood[sklearn]'.") from error

# ruff: noqa: N803, N806  (scikit-learn's callers pass `X` by name.)


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """The input validation and training that classifiers and regressors share."""

    algorithm: ClassVar[str]
    model_: Model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _to_frame(self, X: Any, *, is_fitting: bool) -> Any:
        """Validate `X` and convert it to a pandas or Polars frame with the training column names."""
        is_frame = is_pandas(X) or isinstance(X, pl.DataFrame)
        if not is_frame:
            if isinstance(X, list | tuple):  # NumPy would convert a mix of numbers and strings to strings.
                X = np.array(X, object)
            X = check_array(X, dtype=None, ensure_all_finite=False, estimator=self)
        validate_data(self, X, reset=is_fitting, skip_check_array=True)
        names = list(getattr(self, "feature_names_in_", (f"x{index}" for index in range(X.shape[1]))))
        if not is_frame:
            return pl.DataFrame(list(map(_build_series, names, X.T)))
        return (
            X.set_axis(names, axis=1) if is_pandas(X) else X.rename(dict(zip(X.columns, names, strict=True)))
        )

    def _validate_training_data(self, X: Any, y: Any, dtype: type | None) -> tuple[Any, Any, str]:
        """Validate `X` and `y`. Return the frame, the target values and an unused name for the target."""
        if y is None:
            raise DataError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        frame = self._to_frame(X, is_fitting=True)
        values = check_array(y, dtype=dtype, ensure_2d=False, ensure_min_samples=2, input_name="y")
        check_consistent_length(frame, values)
        name = getattr(y, "name", None)
        return (
            frame,
            column_or_1d(values, warn=True),
            _find_unused_name(name if isinstance(name, str) else "", frame),
        )

    def _train_model(
        self, frame: Any, target: str, values: Any, sample_weight: Any, *target_options: str
    ) -> Model:
        """Append the target and weight columns to `frame`, and train a model with no holdout.

        `target_options` names the column options, such as "category", to apply to the target.
        """
        options, extra_columns = self.get_params(), {target: values}
        for name in target_options:
            options[name] = [*to_repeated_values(options[name] or ()), target]
        if sample_weight is not None:
            weights = check_array(
                sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight"
            )
            if weights.shape != values.shape:
                raise DataError(f"sample_weight has the shape {weights.shape}, expected {values.shape}.")
            options["weight"] = _find_unused_name(f"{target}_weight", frame)
            extra_columns[options["weight"]] = weights
        table = (
            frame.assign(**extra_columns) if is_pandas(frame) else frame.hstack(pl.DataFrame(extra_columns))
        )
        return train(table, target, self.algorithm, holdout=0, **options)

    def _predict_frame(self, X: Any) -> Any:
        """Return the fitted model's output columns for `X`."""
        check_is_fitted(self, "model_")
        return self.model_.predict(self._to_frame(X, is_fitting=False))


class _Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """The base class of the generated classifiers."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = get_learner_class(self.algorithm).supports_multiclass
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train the classifier on all rows of `X`.

        Args:
            X: A DataFrame or array-like of shape (n_samples, n_features). It may have text columns and
                missing values.
            y: The class labels, of shape (n_samples,).
            sample_weight: Non-negative row weights of shape (n_samples,), or None for equal weights.

        Returns:
            This estimator, with `model_` and `classes_` set.

        Raises:
            DataError: If the data is invalid, a label is a missing-value marker, or two labels are equal
                after normalization.
            OptionError: If a parameter is invalid.
        """
        frame, labels, target = self._validate_training_data(X, y, None)
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        label_texts = np.array([format_category(label) for label in classes.tolist()])
        model = self._train_model(frame, target, label_texts[codes], sample_weight, "category", "keep_case")
        label_codes = [model.schema.target.encode(text) for text in label_texts.tolist()]
        if np.isnan(label_codes).any() or len(set(label_codes)) < len(label_codes):
            raise DataError(
                f"Of the labels {format_list(label_texts.tolist())}, one reads as missing or two are "
                "equal after normalization."
            )
        self.model_, self.classes_ = model, classes
        self._probability_columns = [
            format_probability_column(model.schema.labels[int(code)]) for code in label_codes
        ]
        return self

    def predict_proba(self, X: Any) -> FloatArray:
        """Predict the probability of each class.

        Args:
            X: A DataFrame or array-like with the same columns as in `fit`.

        Returns:
            An array of shape (n_samples, n_classes), with columns in the order of `classes_`.

        Raises:
            NotFittedError: If `fit` has not been called.
            FieldError: If a value is invalid for its feature.
        """
        predictions = self._predict_frame(X)
        return np.column_stack([predictions[name].to_numpy() for name in self._probability_columns])

    def predict(self, X: Any) -> Any:
        """Predict the most probable class. A tie goes to the first of `classes_`.

        Args:
            X: A DataFrame or array-like with the same columns as in `fit`.

        Returns:
            An array of shape (n_samples,) of labels from `classes_`.

        Raises:
            NotFittedError: If `fit` has not been called.
            FieldError: If a value is invalid for its feature.
        """
        class_indexes = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indexes]


class _Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """The base class of the generated regressors."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train the regressor on all rows of `X`.

        Args:
            X: A DataFrame or array-like of shape (n_samples, n_features). It may have text columns and
                missing values.
            y: The numeric target, of shape (n_samples,).
            sample_weight: Non-negative row weights of shape (n_samples,), or None for equal weights.

        Returns:
            This estimator, with `model_` set.

        Raises:
            DataError: If the data is invalid or `y` is constant.
            OptionError: If a parameter is invalid.
        """
        frame, values, target = self._validate_training_data(X, y, np.float64)
        self.model_ = self._train_model(frame, target, values, sample_weight, "number")
        return self

    def predict(self, X: Any) -> FloatArray:
        """Predict the target value.

        Args:
            X: A DataFrame or array-like with the same columns as in `fit`.

        Returns:
            An array of shape (n_samples,).

        Raises:
            NotFittedError: If `fit` has not been called.
            FieldError: If a value is invalid for its feature.
        """
        return np.array(self._predict_frame(X)["value"].to_numpy())


def _build_series(name: str, values: Any) -> pl.Series:
    """Convert one array column to a series. Objects become text if any is a str or bool, else floats."""
    if values.dtype != object:
        return pl.Series(name, values)
    values = values.copy()
    values[[type(value).__name__ == "NAType" for value in values]] = None  # pandas's null.
    if any(isinstance(value, str | bool) for value in values):
        return pl.Series(name, list(map(format_category, values)), pl.String)
    return pl.Series(name, values.astype(np.float64))


def _find_unused_name(base_name: str, frame: Any) -> str:
    """Append "y" to `base_name` until it differs from every normalized column name of `frame`."""
    used_names, base_name = set(map(normalize_name, frame.columns)), base_name.strip() or "y"
    return next(
        name
        for suffix_length in count()
        if normalize_name(name := base_name + "y" * suffix_length) not in used_names
    )


def _create_estimator_class(algorithm: str, base: type[_Estimator]) -> type[_Estimator]:
    """Create a subclass of `base` whose keyword parameters are the training options of `algorithm`."""
    groups = get_learner_class(algorithm), ColumnOptions, PreparationOptions
    excluded_names = {"weight"} if base is _Classifier else {"weight", "positive", "favorable"}
    options = [
        option
        for group in groups
        for option in fields(group)
        if option.name not in excluded_names and "help" in option.metadata
    ]
    keywords = [Parameter(option.name, Parameter.KEYWORD_ONLY, default=option.default) for option in options]
    signature = Signature([Parameter("self", Parameter.POSITIONAL_OR_KEYWORD), *keywords])

    def initialize_parameters(self: _Estimator, **arguments: object) -> None:
        """Store each keyword argument, or its default, as an attribute of the same name."""
        signature.bind(self, **arguments)
        for option in options:
            setattr(self, option.name, arguments.get(option.name, option.default))

    initialize_parameters.__signature__ = signature  # type: ignore[attr-defined]
    parameter_docs = "".join(
        f"    {option.name}: {option.metadata['help']} Default: {option.default!r}.\n" for option in options
    )
    members = {
        "algorithm": algorithm,
        "__init__": initialize_parameters,
        "__module__": __name__,
        "__doc__": (
            f"A scikit-learn {base.__name__.lstrip('_').lower()} for Rulewood's `{algorithm}` algorithm.\n\n"
            f"Args:\n{parameter_docs}\n"
            "Attributes:\n    model_: The trained `rulewood.Model`, set by `fit`.\n"
        ),
    }
    return type(algorithm.title() + base.__name__.lstrip("_"), (base,), members)


CLASSIFIERS = {name: _create_estimator_class(name, _Classifier) for name in ALGORITHMS}
REGRESSORS = {
    name: _create_estimator_class(name, _Regressor)
    for name in ALGORITHMS
    if get_learner_class(name).supports_regression
}

_ESTIMATORS_BY_NAME = {
    estimator.__name__: estimator for estimator in (*CLASSIFIERS.values(), *REGRESSORS.values())
}
globals().update(_ESTIMATORS_BY_NAME)
__all__ = ["CLASSIFIERS", "REGRESSORS"]
__all__.extend(_ESTIMATORS_BY_NAME)
