"""Export of category normalization as PMML derived fields, since PMML compares strings exactly."""

from collections.abc import Iterable, Sequence

from rulewood.core.schema import Feature
from rulewood.core.values import COMMON_MISSING_MARKERS, format_category, normalize_category
from rulewood.exchange.pmml.elements import XmlElement, create_element
from rulewood.exchange.pmml.field_writer import (
    PmmlFieldWriter,
    build_apply,
    build_constant,
    build_field_ref,
    build_map_values,
    get_type_attributes,
)
from rulewood.exchange.respellings import has_case_sensitive_boolean, list_ambiguous_ranges
from rulewood.rules.conditions import CategorySet

DERIVED_SUFFIXES = ("key", "spelling", "category")

_SPACES = r"[\t-\r\x1c-\x20\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]+"
_TRAILING_ZEROS = r"^(-?(?:0|[1-9][0-9]*))(?:\.0+|(\.[0-9]*[1-9])0+)$"


def add_category_normalization(root: XmlElement, field_writer: PmmlFieldWriter) -> None:
    """Add a derived field for each categorical input of the document `root`, and make the model read it."""
    derived_fields: list[XmlElement] = []
    derived_names = {}
    for name, features in field_writer.features_by_name.items():
        if not any(feature.is_numeric or feature.domain for feature in features):
            derived_fields += build_derived_fields(
                name,
                [field_writer.allocate_name(f"{name} {suffix}") for suffix in DERIVED_SUFFIXES],
                [
                    text
                    for item in features
                    for text in field_writer.list_category_variants(item, item.categories)
                ],
                features[0].missing_markers,
                any(feature.keep_case for feature in features),
            )
            derived_names[name] = derived_fields[-1].get("name")
    for element in root.iter("SimplePredicate", "FieldRef", "FieldColumnPair"):
        element.set("field", derived_names.get(element.get("field"), element.get("field")))
    if derived_fields:
        root.find("DataDictionary").addnext(create_element("TransformationDictionary", *derived_fields))


def build_ambiguity_expression(feature: Feature, field_writer: PmmlFieldWriter) -> XmlElement:
    """Build the expression that is true if an unmatched value may be a category of `feature`."""
    is_unseen = field_writer.build_expression(
        CategorySet(feature.name, feature.categories, negated=True), feature, feature.name
    )
    keep_case_flags = {other.keep_case for other in field_writer.features_by_name[feature.name]}
    if has_case_sensitive_boolean(feature) or (True in keep_case_flags and not feature.keep_case):
        return is_unseen
    ranges = "".join(rf"\x{{{start:x}}}-\x{{{end:x}}}" for start, end in list_ambiguous_ranges(feature))
    has_character = build_apply("matches", build_field_ref(feature.name), build_constant(f"[{ranges}]"))
    return build_apply("if", is_unseen, has_character, build_constant(False))


def build_derived_fields(
    name: str, derived_names: Sequence[str], spellings: Iterable[str], markers: Iterable[str], keep_case: bool
) -> list[XmlElement]:
    """Build the fields that map an input to a known spelling, or to missing. The last holds the result.

    Args:
        name: The input field.
        derived_names: One field name for each of `DERIVED_SUFFIXES`.
        spellings: The known spellings of all categories.
        markers: The missing markers, in addition to the common ones.
        keep_case: Whether to normalize only surrounding whitespace.
    """
    spellings_by_key = {
        key: text
        for text in sorted(spellings)
        for key in ((text,) if keep_case else (text.lower(), normalize_category(text)))
    }
    text_field = create_element("FieldRef", field=name, mapMissingTo=" ")  # `replace` rejects missing values.
    key = _build_replacement(text_field, f"^{_SPACES}|{_SPACES}$", "")
    if not keep_case:
        key = _build_replacement(build_apply("lowercase", key), _TRAILING_ZEROS, "$1$2")
    key_name, known_name, result_name = derived_names
    lowercase_key = build_apply("lowercase", build_field_ref(key_name))
    marker_keys = sorted(
        {normalize_category(format_category(text)) for text in (*COMMON_MISSING_MARKERS, *markers)}
    )
    is_present = build_apply("isNotIn", lowercase_key, *map(build_constant, marker_keys))
    result = build_apply("if", is_present, build_field_ref(key_name))  # Without a third argument: missing.
    expressions = {key_name: key}
    if spellings_by_key:
        expressions[known_name] = build_map_values(key_name, spellings_by_key)
        is_known = build_apply("isNotMissing", build_field_ref(known_name))
        result = build_apply("if", is_known, build_field_ref(known_name), result)
    return [
        create_element("DerivedField", expression, name=field_name, **get_type_attributes(False))
        for field_name, expression in (expressions | {result_name: result}).items()
    ]


def _build_replacement(text: XmlElement, pattern: str, replacement: str) -> XmlElement:
    """Build the expression that replaces each match of `pattern` in `text`."""
    return build_apply("replace", text, build_constant(pattern), build_constant(replacement))
