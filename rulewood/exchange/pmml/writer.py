"""Export of a model as a PMML document."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from lxml import etree

from rulewood.bayes.predictor import NaiveBayes
from rulewood.core.output_columns import RULE_COLUMN, format_probability_column
from rulewood.core.schema import Schema
from rulewood.errors import ModelError
from rulewood.exchange.computed_steps import reject_computed_steps
from rulewood.exchange.pmml.bayes_writer import build_bayes_elements
from rulewood.exchange.pmml.category_writer import add_category_normalization
from rulewood.exchange.pmml.elements import XmlElement, create_element
from rulewood.exchange.pmml.extension import build_model_extension
from rulewood.exchange.pmml.field_writer import (
    PmmlFieldWriter,
    build_apply,
    build_computed_output,
    build_constant,
    build_field_ref,
    get_type_attributes,
)
from rulewood.exchange.pmml.policy_writer import iter_policy_outputs
from rulewood.exchange.pmml.rules_writer import build_tree_element
from rulewood.model import Model
from rulewood.policy.bands import list_result_fields
from rulewood.rules.ruleset import RuleSet


class _ModelContent(NamedTuple):
    """The parts of a PMML model element that depend on the predictor kind."""

    tag: str
    attributes: dict[str, Any]
    outputs: list[XmlElement]
    children: list[XmlElement]


def to_pmml(model: Model) -> str:
    """Export a model, including its policy, as PMML 4.4.

    Args:
        model: A rule set, a scorecard, or a naive Bayes model without preprocessing.

    Returns:
        The XML document, with an Extension from which `from_pmml` restores the model.

    Raises:
        ModelError: If PMML cannot express the model exactly.
    """
    reject_computed_steps(model, "PMML")
    root = build_document(model)
    root.append(build_model_extension(model))
    root.set("xmlns", "http://www.dmg.org/PMML-4_4")
    text: str = etree.tostring(root, encoding="unicode", pretty_print=True)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}'


def build_document(model: Model, normalize_categories: bool = True) -> XmlElement:
    """Build the root PMML element of `model`, without the namespace and the model extension.

    `normalize_categories=False` reproduces the export of an earlier release, to verify it on import.
    """
    schema, field_writer = model.schema, PmmlFieldWriter(model)
    output_names = {
        column.name: field_writer.allocate_name(column.name) for column in list_result_fields(model)
    }
    content = _build_model_content(model, field_writer, output_names)
    data_fields = [field_writer.build_data_field(name) for name in field_writer.features_by_name]
    mining_fields = [field_writer.build_mining_field(name) for name in field_writer.features_by_name]
    if schema.target.name in field_writer.features_by_name:
        raise ModelError(f"PMML cannot hold a policy that tests the target, {schema.target.name!r}.")
    if content.tag != "Scorecard":  # A Scorecard predicts points, not the target.
        classes = (create_element("Value", value=label) for label in schema.labels)
        data_fields.append(
            create_element(
                "DataField", *classes, name=schema.target.name, **get_type_attributes(not schema.labels)
            )
        )
        mining_fields.append(create_element("MiningField", name=schema.target.name, usageType="target"))
    policy_outputs = (
        iter_policy_outputs(model, model.policy, field_writer, output_names, normalize_categories)
        if model.policy
        else ()
    )
    outputs = create_element("Output", *content.outputs, *policy_outputs)
    root = create_element(
        "PMML",
        create_element("Header", create_element("Application", name="Rulewood")),
        create_element("DataDictionary", *data_fields),
        create_element(
            content.tag,
            create_element("MiningSchema", *mining_fields),
            outputs,
            *content.children,
            **content.attributes,
        ),
        version="4.4",
    )
    if normalize_categories:
        add_category_normalization(root, field_writer)
    return root


def _build_model_content(
    model: Model, field_writer: PmmlFieldWriter, output_names: dict[str, str]
) -> _ModelContent:
    """Dispatch on the predictor kind. Raise ModelError if the kind cannot be exported."""
    if (build_content := _CONTENT_BUILDERS.get(model.body.kind)) is None:
        raise ModelError(
            f"A {model.body.kind!r} model cannot be exported as PMML: "
            "only rule sets, scorecards, and naive Bayes without preparation steps can."
        )
    return build_content(model.body, model.schema, field_writer, output_names)


def _build_bayes_content(
    predictor: NaiveBayes, schema: Schema, field_writer: PmmlFieldWriter, output_names: dict[str, str]
) -> _ModelContent:
    """Build the contents of a NaiveBayesModel element."""
    children = build_bayes_elements(predictor, schema, field_writer)
    attributes = {"functionName": "classification", "threshold": 0}
    return _ModelContent(
        "NaiveBayesModel", attributes, _build_prediction_outputs(schema, output_names), children
    )


def _build_rules_content(
    rule_set: RuleSet, schema: Schema, field_writer: PmmlFieldWriter, output_names: dict[str, str]
) -> _ModelContent:
    """Build the contents of a Scorecard element for a `sum` rule set, and of a TreeModel for any other."""
    if rule_set.has_score:
        return _build_scorecard_content(rule_set, schema, field_writer, output_names)
    root = build_tree_element(rule_set, schema, field_writer)
    rule_name = field_writer.allocate_name(RULE_COLUMN.name)
    rule_output = create_element(
        "OutputField", name=rule_name, feature="entityId", **get_type_attributes(False)
    )
    attributes = {"functionName": "classification" if schema.labels else "regression"}
    return _ModelContent(
        "TreeModel", attributes, [*_build_prediction_outputs(schema, output_names), rule_output], [root]
    )


_CONTENT_BUILDERS: dict[str, Callable[[Any, Schema, PmmlFieldWriter, dict[str, str]], _ModelContent]] = {
    NaiveBayes.kind: _build_bayes_content,
    RuleSet.kind: _build_rules_content,
}
"""Keyed by predictor kind. A kind without an entry cannot be exported."""


def _build_prediction_outputs(schema: Schema, output_names: dict[str, str]) -> list[XmlElement]:
    """Build the OutputField elements for the prediction and each class probability."""
    name = output_names["prediction" if schema.labels else "value"]
    return [
        create_element(
            "OutputField", name=name, feature="predictedValue", **get_type_attributes(not schema.labels)
        ),
        *(
            create_element(
                "OutputField",
                name=output_names[format_probability_column(label)],
                feature="probability",
                value=label,
                **get_type_attributes(True),
            )
            for label in schema.labels
        ),
    ]


def _build_scorecard_content(
    rule_set: RuleSet, schema: Schema, field_writer: PmmlFieldWriter, output_names: dict[str, str]
) -> _ModelContent:
    """Build the contents of a Scorecard element, with outputs that convert the score to probabilities."""
    scale = rule_set.scale
    if scale is None or (adverse := scale.get_adverse_class(schema)) is None or len(schema.labels) != 2:
        raise ModelError("PMML needs a scorecard to have a scale and two classes, one of them positive.")
    characteristics = (
        create_element(
            "Characteristic",
            create_element(
                "Attribute", field_writer.build_predicate(rule.conditions), partialScore=rule.points
            ),
            create_element("Attribute", create_element("True"), partialScore=0),
            name=f"rule {rule.id}",
        )
        for rule in rule_set.rules
    )
    score_offset = build_apply("-", build_field_ref(output_names["score"]), build_constant(scale.base_score))
    log2_odds = build_apply(
        "+",
        build_apply("/", score_offset, build_constant(scale.points_to_double)),
        build_constant(math.log2(scale.base_odds)),
    )
    odds = build_apply("pow", build_constant(2), build_apply("min", log2_odds, build_constant(1000)))
    probability_names = {label: output_names[format_probability_column(label)] for label in schema.labels}
    first, second = schema.labels
    other = second if adverse == first else first
    predicts_first = build_apply(
        "greaterOrEqual",
        build_field_ref(probability_names[first]),
        build_field_ref(probability_names[second]),
    )
    outputs = [
        create_element(
            "OutputField", name=output_names["score"], feature="predictedValue", **get_type_attributes(True)
        ),
        build_computed_output(
            probability_names[adverse],
            build_apply("/", build_constant(1), build_apply("+", build_constant(1), odds)),
            True,
        ),
        build_computed_output(
            probability_names[other],
            build_apply("-", build_constant(1), build_field_ref(probability_names[adverse])),
            True,
        ),
        build_computed_output(
            output_names["prediction"],
            build_apply("if", predicts_first, build_constant(first), build_constant(second)),
            False,
        ),
    ]
    attributes: dict[str, Any] = {"functionName": "regression", "useReasonCodes": "false"}
    return _ModelContent(
        "Scorecard", attributes, outputs, [create_element("Characteristics", *characteristics)]
    )
