"""Import of a PMML document as a model."""

import math
from dataclasses import replace
from itertools import zip_longest

from rulewood.errors import truncate_repr
from rulewood.exchange.pmml.bayes_reader import read_bayes
from rulewood.exchange.pmml.category_reader import remove_category_normalization
from rulewood.exchange.pmml.elements import (
    XmlElement,
    create_element_error,
    create_unsupported_error,
    get_enum_attribute,
    parse_document,
)
from rulewood.exchange.pmml.extension import MODEL_EXTENSION_NAME, read_model_extension
from rulewood.exchange.pmml.field_reader import PmmlFieldRegistry
from rulewood.exchange.pmml.rules_reader import read_rule_set, read_tree
from rulewood.exchange.pmml.writer import build_document
from rulewood.model import Model, Provenance
from rulewood.rules.analysis.region_search import BudgetExceededError

_READERS = {"TreeModel": read_tree, "RuleSetModel": read_rule_set, "NaiveBayesModel": read_bayes}
_NON_MODEL_TAGS = ("Header", "MiningBuildTask", "DataDictionary", "TransformationDictionary", "Extension")
_TARGET_ADJUSTMENTS = ("rescaleFactor", "rescaleConstant", "min", "max", "castInteger")


def from_pmml(content: bytes) -> Model:
    """Import a PMML document.

    Args:
        content: A Rulewood export, or a third-party TreeModel, RuleSetModel or NaiveBayesModel.

    Returns:
        A model that gives the same predictions as the document.

    Raises:
        ModelError: If the document is malformed or cannot be imported exactly. The message gives the line.
    """
    root = parse_document(content)
    if (extension := root.find(f"Extension[@name='{MODEL_EXTENSION_NAME}']")) is not None:
        return _read_rulewood_export(root, extension)
    models = [element for element in root if element.tag not in _NON_MODEL_TAGS]
    if len(models) != 1:
        raise create_element_error(root, f"it must hold one model, not {len(models)}")
    (model,) = models
    _validate_supported_constructs(model)
    keep_case_by_name = remove_category_normalization(root)
    try:
        schema, predictor = _READERS[model.tag](model, PmmlFieldRegistry(root, model))
    except BudgetExceededError:
        raise create_element_error(model, "its predicates are too complex to convert to rules") from None
    features = tuple(
        replace(feature, domain=None, keep_case=keep_case_by_name[feature.name])
        if feature.name in keep_case_by_name
        else feature
        for feature in schema.features
    )
    schema = replace(schema, features=features)
    return Model(schema, predictor, Provenance("pmml", {"model": model.tag}))


def _validate_supported_constructs(model: XmlElement) -> None:
    """Raise ModelError if `model` uses a PMML construct that cannot be imported exactly."""
    if model.tag not in _READERS:
        raise create_unsupported_error(model, f"a {model.tag}, unlike a {', a '.join(_READERS)},")
    get_enum_attribute(model, "isScorable", ("true",), "true")
    for name in ("mathContext", "x-mathContext"):
        get_enum_attribute(model, name, ("double",), "double")
    for embedded in model.iter("Regression", "DecisionTree"):
        raise create_unsupported_error(embedded, "a model within a node")
    for output in model.iterfind("Output/OutputField"):
        if output.get("feature") in ("transformedValue", "decision"):
            raise create_unsupported_error(output, f"the computed output {output.get('name')!r}")
    for target in model.iterfind("Targets/Target"):
        for name in _TARGET_ADJUSTMENTS:
            if name in target.attrib:
                raise create_unsupported_error(target, name)
    for value in model.iterfind("Targets/Target/TargetValue"):
        for name in ("defaultValue", "priorProbability"):
            if name in value.attrib:
                raise create_unsupported_error(value, name)


def _read_rulewood_export(root: XmlElement, extension: XmlElement) -> Model:
    """Decode the model in `extension`, and check that exporting it again reproduces the rest of `root`."""
    try:
        model = read_model_extension(extension)
        model.body.compile(model.schema)
        root.remove(extension)
        changed_element = _find_changed_element(root, build_document(model))
        if changed_element is not None and root.find("TransformationDictionary") is None:
            changed_element = _find_changed_element(root, build_document(model, normalize_categories=False))
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise create_element_error(
            extension, f"the embedded model is damaged: {truncate_repr(error, 120)}"
        ) from None
    if changed_element is not None:
        hint = f"Remove the Extension {MODEL_EXTENSION_NAME!r} to import it as another tool's"
        raise create_element_error(changed_element, f"this was changed after export. {hint}")
    return model


def _find_changed_element(root: XmlElement, expected_root: XmlElement) -> XmlElement | None:
    """Return the first element of `root` that differs from `expected_root`, or None if there is none."""
    for actual, expected in zip_longest(root.iter(), expected_root.iter()):
        if actual is None or expected is None or not _is_equivalent_element(actual, expected):
            return root if actual is None else actual
    return None


def _is_equivalent_element(actual: XmlElement, expected: XmlElement) -> bool:
    """Return whether two elements have the same tag, child count, leaf text and attributes."""
    if actual.tag != expected.tag or len(actual) != len(expected):
        return False
    if not len(actual) and (actual.text or "") != (expected.text or ""):
        return False
    actual_attributes, expected_attributes = dict(actual.attrib), dict(expected.attrib)
    # Likelihoods are computed with exp and log, whose last digit varies by platform.
    if "count" in expected_attributes:
        try:
            return (
                math.isclose(float(actual_attributes.pop("count")), float(expected_attributes.pop("count")))
                and actual_attributes == expected_attributes
            )
        except (KeyError, ValueError):
            return False
    return actual_attributes == expected_attributes
