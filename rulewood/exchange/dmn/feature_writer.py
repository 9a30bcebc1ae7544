"""The FEEL that encodes a value as a feature does: canonical categories, and null for missing markers."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from rulewood.core.schema import Feature
from rulewood.core.values import COMMON_MISSING_MARKERS, format_category, normalize_category
from rulewood.errors import ModelError
from rulewood.exchange.dmn.cells import create_equality_tests
from rulewood.exchange.dmn.document import DmnDocument, SparseRow, TypedExpression
from rulewood.exchange.dmn.vocabulary import (
    NULL,
    TRIM_PATTERN,
    create_call,
    create_literal,
    create_membership,
    create_operation,
)
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import ScalarType
from rulewood.flows.conversions import SCALAR_TYPES
from rulewood.policy.steps import TableHitPolicy


def create_trim(text: Expression) -> Expression:
    """Create the FEEL expression for `text` without its surrounding whitespace."""
    return create_call("replace", text, create_literal(TRIM_PATTERN), create_literal(""))


def mask_expression(condition: Expression | None, node: Expression) -> Expression:
    """Return `node` where `condition` is true and null elsewhere, or everywhere if it is None."""
    return node if condition is None or node == NULL else create_operation(NodeKind.IF, condition, node, NULL)


def write_feature(document: DmnDocument, feature: Feature, source: TypedExpression) -> TypedExpression:
    """Return `source` as `feature` reads it. An unseen category is text that equals no known category.

    Raises:
        ModelError: If FEEL cannot express the conversion.
    """
    if feature.domain:
        raise ModelError(f"DMN export does not support the PMML value domain of {feature.name!r}.")
    node, scalar_type = source.node, SCALAR_TYPES.get(feature.kind)
    if scalar_type is None:
        text = node if source.type is ScalarType.TEXT else create_call("string", node)
        return TypedExpression(_write_category(document, feature, text), ScalarType.TEXT)
    if feature.is_numeric and source.type is ScalarType.BOOLEAN:
        number = create_operation(NodeKind.IF, node, create_literal(1.0), create_literal(0.0))
        node = mask_expression(create_operation(NodeKind.NOT_EQUAL, node, NULL), number)
    elif source.type not in (scalar_type, ScalarType.NULL):
        raise ModelError(f"DMN export cannot read {feature.name!r} as both {source.type} and {scalar_type}.")
    markers = []
    for marker in feature.missing_markers if feature.is_numeric else ():
        with suppress(ValueError):
            markers += _parse_marker(marker)
    if tests := create_equality_tests(markers):
        node = create_operation(NodeKind.IF, create_membership(node, tests), NULL, node)
    return TypedExpression(document.bind_expression(f"{feature.name} value", node), scalar_type)


def write_category_text(
    document: DmnDocument, feature: Feature, category: Expression, constants: Iterable[str]
) -> Expression:
    """Return the text of `category`, a result of `write_feature`, as `emit_category_text` does.

    An unseen category is null, unless `feature` accepts any. It then takes the spelling of a match in
    `constants`.
    """
    if not feature.open_ended:
        tests = create_equality_tests(feature.categories)
        text = mask_expression(create_membership(category, tests), category) if tests else NULL
        return document.bind_expression(f"{feature.name} text", text)
    keys = {
        normalize_category(text, feature.keep_case): text
        for text in (*constants, *feature.categories)
        if text == text.strip() and (text in feature.categories or not feature.is_missing_marker(text))
    }
    if len(keys) == len(feature.categories):
        return category
    return _write_category(
        document, replace(feature, categories=tuple(keys.values()), spellings={}), category
    )


def _parse_marker(marker: str) -> list[float]:
    """Return the finite number that `marker` spells, or no item. Raise ValueError if it is not a number."""
    return [number] if abs(number := float(marker)) < float("inf") else []


def _write_category(document: DmnDocument, feature: Feature, text: Expression) -> Expression:
    """Add the table that maps each spelling of a category to its canonical spelling."""
    trimmed_text = create_trim(text)
    lowercase_text = create_call("lower case", trimmed_text)
    rows: list[SparseRow] = []
    for category in feature.categories:
        spellings = [spelling.strip() for spelling in feature.list_spellings(category)]
        if not feature.keep_case:
            spellings = [*map(str.lower, spellings), normalize_category(category)]
            spellings += [f"{category}.0"] * category.removeprefix("-").isdecimal()
        tests = create_equality_tests(dict.fromkeys(spellings))
        rows.append(
            ({trimmed_text if feature.keep_case else lowercase_text: tests}, [create_literal(category)])
        )
    markers = {
        *COMMON_MISSING_MARKERS,
        *(format_category(marker).lower() for marker in feature.missing_markers),
    }
    rows += ({lowercase_text: create_equality_tests(sorted(markers))}, [NULL]), ({}, [trimmed_text])
    return document.add_sparse_table(f"{feature.name} category", TableHitPolicy.FIRST, ["category"], rows)[0]
