"""Import of a third-party PMML NaiveBayesModel as count tables."""

import numpy as np

from rulewood.bayes.predictor import NaiveBayes
from rulewood.bayes.settings import BayesSettings
from rulewood.core.schema import Schema
from rulewood.exchange.pmml.elements import (
    XmlElement,
    create_element_error,
    create_unsupported_error,
    get_nonnegative_attribute,
    parse_finite_number,
    require_attribute,
    require_child,
)
from rulewood.exchange.pmml.field_reader import PmmlFieldRegistry
from rulewood.stats.contingency import CountTable
from rulewood.utils.array_types import FloatArray


def read_bayes(model: XmlElement, fields: PmmlFieldRegistry) -> tuple[Schema, NaiveBayes]:
    """Convert a NaiveBayesModel element to a schema and a predictor.

    Raises:
        ModelError: If the element is malformed or cannot be imported exactly.
    """
    if fields.is_numeric(fields.target_name):
        raise create_element_error(model, "naive Bayes needs classes")
    for element in model.iter("TargetValueCount", "TargetValueStat"):
        fields.register_target_class(element, "value")
    class_counts = _read_class_counts(require_child(model, "BayesOutput"), fields)
    if not class_counts.all():
        raise create_element_error(require_child(model, "BayesOutput"), "every class needs a count")
    threshold, tables = get_nonnegative_attribute(model, "threshold"), {}
    for bayes_input in require_child(model, "BayesInputs").findall("BayesInput"):
        name = fields.resolve_input_name(bayes_input, "fieldName")
        if name in tables:
            raise create_element_error(bayes_input, f"{name!r} has an input already")
        if bayes_input.find("DerivedField") is not None or fields.get_missing_replacement(name) is not None:
            raise create_unsupported_error(
                bayes_input, f"a DerivedField or a missingValueReplacement for {name!r}"
            )
        if fields.get_data_type(name) == "float":
            raise create_unsupported_error(bayes_input, f"dataType='float' of {name!r} in naive Bayes")
        is_number = fields.is_numeric(name)
        table = (
            _read_gaussian_table(name, bayes_input, fields, class_counts)
            if is_number
            else _read_categorical_table(name, bayes_input, fields)
        )
        if threshold and (is_number or (table.counts[:-1] < threshold * table.counts.sum(axis=0)).any()):
            raise create_unsupported_error(
                bayes_input, f"threshold={threshold}, a floor under the likelihoods of {name!r},"
            )
        tables[name] = table
    schema = Schema(fields.build_features(), fields.build_feature(fields.target_name))
    ordered_tables = tuple(tables[feature.name] for feature in schema.features if feature.name in tables)
    return schema, NaiveBayes(class_counts, ordered_tables, BayesSettings(smoothing=0.0, variance_floor=0.0))


def _read_class_counts(parent: XmlElement, fields: PmmlFieldRegistry) -> FloatArray:
    """Read the TargetValueCounts of `parent` in label order. An absent class has a count of 0."""
    count_elements = require_child(parent, "TargetValueCounts").findall("TargetValueCount")
    counts = {
        fields.register_target_class(element, "value"): get_nonnegative_attribute(element, "count")
        for element in count_elements
    }
    return np.array([counts.get(label, 0.0) for label in fields.build_feature(fields.target_name).categories])


def _read_categorical_table(name: str, bayes_input: XmlElement, fields: PmmlFieldRegistry) -> CountTable:
    """Read the PairCounts of the input `name`. The last row, for missing values, is zero."""
    require_child(bayes_input, "PairCounts")
    pairs = bayes_input.findall("PairCounts")
    counts_by_category = {
        fields.register_category(name, pair, require_attribute(pair, "value")): _read_class_counts(
            pair, fields
        )
        for pair in pairs
    }
    zero_counts = np.zeros_like(next(iter(counts_by_category.values())))
    table_rows = [
        counts_by_category.get(category, zero_counts) for category in fields.build_feature(name).categories
    ]
    return CountTable(name, np.array([*table_rows, zero_counts]))


def _read_gaussian_table(
    name: str, bayes_input: XmlElement, fields: PmmlFieldRegistry, class_counts: FloatArray
) -> CountTable:
    """Read the mean and variance of the numeric input `name` for each class."""
    moments_by_class = {}
    for stat in require_child(bayes_input, "TargetValueStats").findall("TargetValueStat"):
        if (distribution := stat.find("GaussianDistribution")) is None:
            raise create_unsupported_error(stat, "any distribution but a GaussianDistribution")
        if not (variance := get_nonnegative_attribute(distribution, "variance")):
            raise create_unsupported_error(distribution, "a variance of 0")
        moments_by_class[fields.register_target_class(stat, "value")] = (
            parse_finite_number(distribution, require_attribute(distribution, "mean")),
            variance,
        )
    labels = fields.build_feature(fields.target_name).categories
    if len(moments_by_class) < len(labels):
        raise create_element_error(bayes_input, "every class needs a distribution")
    moments = np.array([moments_by_class[label] for label in labels]).T.copy()
    return CountTable(name, np.array([class_counts, np.zeros_like(class_counts)]), moments=moments)
