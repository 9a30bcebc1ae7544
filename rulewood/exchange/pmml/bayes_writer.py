"""Export of naive Bayes as PMML, which has no smoothing, evidence weight or likelihood for missing values.

To express them, a derived field maps each value to a bin, and the bin's "counts" are its final likelihoods.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rulewood.bayes.predictor import NaiveBayes
from rulewood.bayes.scorer import compute_bin_edges, compute_bin_log_likelihoods, compute_gaussian_parameters
from rulewood.core.schema import Feature, Schema
from rulewood.exchange.pmml.elements import XmlElement, create_element
from rulewood.exchange.pmml.field_writer import (
    PmmlFieldWriter,
    build_apply,
    build_field_ref,
    build_map_values,
    get_type_attributes,
)
from rulewood.rules.conditions import Interval
from rulewood.utils.array_types import FloatArray


def build_bayes_elements(
    predictor: NaiveBayes, schema: Schema, field_writer: PmmlFieldWriter
) -> list[XmlElement]:
    """Build the LocalTransformations, BayesInputs and BayesOutput elements of a NaiveBayesModel."""
    labels, weight = schema.labels, predictor.settings.evidence_weight
    derived_fields, inputs = [], []
    for table in predictor.informative_tables:
        feature = schema[table.feature]
        edges = compute_bin_edges(feature, table)
        log_likelihoods = weight * compute_bin_log_likelihoods(
            feature, table, edges, predictor.settings.smoothing
        )
        if (
            weight
            and (gaussians := compute_gaussian_parameters(table, predictor.settings.variance_floor))
            is not None
        ):
            # A Gaussian to the power `weight` is a Gaussian with its variance divided by `weight`, times a
            # constant, which is added to the log-likelihoods of the bins.
            is_ordinary = ~np.isnan(edges) & ~np.isin(edges, feature.special_codes)
            log_likelihoods[is_ordinary] += (1 - weight) * np.log(gaussians[1])
            name = field_writer.allocate_name(f"{feature.name} amount")
            is_not_special_code = field_writer.build_expression(
                Interval(name, special_codes=feature.special_codes), feature, feature.name
            )
            ordinary_value = build_apply("if", is_not_special_code, build_field_ref(feature.name))
            derived_fields.append(
                create_element(
                    "DerivedField", ordinary_value, name=name, **get_type_attributes(is_number=True)
                )
            )
            inputs.append(_build_gaussian_input(name, labels, gaussians[0], gaussians[1] ** 2 / weight))
        name = field_writer.allocate_name(f"{feature.name} slot")
        bin_expression = (
            _build_numeric_binning(feature, edges)
            if feature.is_numeric
            else _build_categorical_binning(feature, field_writer)
        )
        derived_fields.append(
            create_element("DerivedField", bin_expression, name=name, **get_type_attributes(is_number=False))
        )
        inputs.append(_build_binned_input(name, labels, log_likelihoods))
    return [
        create_element("LocalTransformations", *derived_fields),
        create_element("BayesInputs", *inputs),
        create_element(
            "BayesOutput", _build_class_counts(labels, predictor.class_counts), fieldName=schema.target.name
        ),
    ]


def _build_numeric_binning(feature: Feature, edges: FloatArray) -> XmlElement:
    """Build a Discretize expression that maps a number to its bin index, and a missing value to 0."""
    margins = [edge if math.isfinite(edge) else None for edge in edges[1:].tolist()]
    bins = (
        create_element(
            "DiscretizeBin",
            create_element("Interval", closure="closedOpen", leftMargin=low, rightMargin=high),
            binValue=bin_index,
        )
        for bin_index, (low, high) in enumerate(pairwise([*margins, None]), start=1)
        if (low, high) != (None, None)
    )
    return create_element(
        "Discretize", *bins, field=feature.name, mapMissingTo=0, defaultValue=1, dataType="string"
    )


def _build_categorical_binning(feature: Feature, field_writer: PmmlFieldWriter) -> XmlElement:
    """Build a MapValues expression that maps a category to its bin index, and a missing value to 0."""
    texts = field_writer.list_category_variants(feature, feature.categories)
    bin_indexes = {text: int(feature.encode(text)) + 1 for text in texts}
    unseen_bin_index = feature.unseen_code + 1
    return build_map_values(
        feature.name, bin_indexes, mapMissingTo=0, defaultValue=unseen_bin_index, dataType="string"
    )


def _build_binned_input(name: str, labels: Sequence[str], log_likelihoods: FloatArray) -> XmlElement:
    """Build a BayesInput from `log_likelihoods`, shaped (bins, classes).

    PMML divides the counts by each class's total, so an unreachable last bin pads the totals to be equal.
    """
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
    padding = len(likelihoods) + 1 - likelihoods.sum(axis=0)
    pairs = (
        create_element("PairCounts", _build_class_counts(labels, counts), value=bin_index)
        for bin_index, counts in (*enumerate(likelihoods), ("rest", padding))
    )
    return create_element("BayesInput", *pairs, fieldName=name)


def _build_gaussian_input(
    name: str, labels: Sequence[str], means: FloatArray, variances: FloatArray
) -> XmlElement:
    """Build a BayesInput with one Gaussian distribution per class."""
    class_statistics = (
        create_element(
            "TargetValueStat",
            create_element("GaussianDistribution", mean=mean, variance=variance),
            value=label,
        )
        for label, mean, variance in zip(labels, means, variances, strict=True)
    )
    return create_element("BayesInput", create_element("TargetValueStats", *class_statistics), fieldName=name)


def _build_class_counts(labels: Sequence[str], counts: FloatArray) -> XmlElement:
    """Build a TargetValueCounts element with one count per label."""
    pairs = zip(labels, counts, strict=True)
    return create_element(
        "TargetValueCounts",
        *(create_element("TargetValueCount", value=label, count=count) for label, count in pairs),
    )
