"""Conversion between the encoding of a feature and the typed value of an expression."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from rulewood.core.schema import Feature, FeatureKind, create_boolean_feature
from rulewood.core.values import normalize_category
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.instructions import Opcode, Register
from rulewood.expressions.text_functions import create_text_function
from rulewood.expressions.typed_values import Scalar, ScalarType, Value

SCALAR_TYPES = {
    FeatureKind.NUMBER: ScalarType.NUMBER,
    FeatureKind.DATE: ScalarType.DATE,
    FeatureKind.BOOLEAN: ScalarType.BOOLEAN,
    FeatureKind.TEXT: ScalarType.TEXT,
}
"""The type of each kind of field whose encoding is that of an expression's value."""


def emit_text_lookup(
    builder: ProgramBuilder, text: Register, results: Mapping[str, float], default: float
) -> Register:
    """Map each key of `results` in the register `text` to its result, and any other string to `default`."""
    codes = {int(builder.texts.add_text(key)): result for key, result in results.items()}
    items = [codes.get(code, default) for code in range(max(codes, default=-1) + 1)]
    return builder.emit_lookup(text, items, default)


def emit_category_text(
    builder: ProgramBuilder, feature: Feature, codes: Register, load_input: Callable[[Feature], Register]
) -> Register:
    """Convert the `codes` of a category field to text, in which an unseen category is null.

    If the field accepts any category, an unlisted one is read again as text. It takes the spelling of a text
    constant that differs only in case, so that comparisons ignore case as they do for the field itself.
    """
    listed_text = builder.emit_lookup(codes, list(map(builder.texts.add_text, feature.categories)))
    if not feature.open_ended:
        return listed_text

    @cache
    def get_constants_by_key() -> dict[str, str]:
        """Index the text constants when the program first runs, since they are then complete."""
        constants = (builder.texts.get_text(code) or "" for code in range(len(builder.texts)))
        return {normalize_category(constant, feature.keep_case): constant for constant in constants}

    def respell_category(text: str) -> str:
        return get_constants_by_key().get(normalize_category(text := text.strip(), feature.keep_case), text)

    raw_text = builder.emit_mask(builder.emit_is_present(codes), load_input(create_text_field(feature.name)))
    function = create_text_function("category text", respell_category, [True], feature)
    return builder.emit_coalesce([listed_text, builder.emit(Opcode.HOST_CALL, raw_text, argument=function)])


def create_text_field(name: str) -> Feature:
    """Create a field of the type `text`."""
    return Feature(name, FeatureKind.TEXT, keep_case=True, open_ended=True)


def emit_feature_encoding(builder: ProgramBuilder, value: Value, feature: Feature) -> Register | None:
    """Encode `value` as an input of `feature`, or return None if their types are incompatible."""
    if not isinstance(value, Scalar):
        return None
    if value.type is ScalarType.NULL:
        return builder.null
    if expected_type := SCALAR_TYPES.get(feature.kind):
        if value.type is not expected_type and not (feature.is_numeric and value.type is ScalarType.BOOLEAN):
            return None
        if feature.is_plain_number or not feature.is_numeric:
            return value.register
    elif value.type is ScalarType.DATE:
        return None
    encode = replace(feature, refuse_unseen=False, notation=None).encode

    def encode_constant(constant: object) -> float:
        try:
            return encode(constant)
        except ValueError:
            return math.nan

    if value.type is ScalarType.BOOLEAN and not feature.is_numeric:
        return builder.emit_lookup(value.register, [encode_constant(False), encode_constant(True)])
    if value.possible_texts is not None:
        codes = {text: encode_constant(text) for text in sorted(value.possible_texts)}
        return emit_text_lookup(builder, value.register, codes, math.nan)
    function = create_text_function("encode", encode, [value.type is ScalarType.TEXT], feature)
    return builder.emit(Opcode.HOST_CALL, value.register, argument=function)


def create_tested_feature(name: str, value: Scalar) -> Feature:
    """Create the feature through which conditions test `value`. Tests of text add their own categories."""
    if value.type is ScalarType.BOOLEAN:
        return create_boolean_feature(name)
    if value.type is not ScalarType.TEXT:
        return Feature(name)
    is_closed = value.possible_texts is not None
    categories = tuple(sorted(value.possible_texts or ()))
    return Feature(
        name, FeatureKind.CATEGORY, categories, keep_case=True, refuse_unseen=is_closed, open_ended=True
    )


def emit_tested_value(builder: ProgramBuilder, value: Scalar, feature: Feature) -> Register:
    """Encode `value` for conditions on `feature`, which extends the result of `create_tested_feature`."""
    if value.type is not ScalarType.TEXT:
        return value.register
    return emit_text_lookup(builder, value.register, feature.canonical_codes, feature.unseen_code)
