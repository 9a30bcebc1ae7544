"""Import of the derived fields that `category_writer` exports, for a document without its Extension."""

from itertools import product

from rulewood.core.values import normalize_category
from rulewood.exchange.pmml.category_writer import DERIVED_SUFFIXES, build_derived_fields
from rulewood.exchange.pmml.domain_reader import list_values, read_missing_markers
from rulewood.exchange.pmml.elements import XmlElement, require_attribute


def remove_category_normalization(root: XmlElement) -> dict[str, bool]:
    """Rewrite the predicates on normalized inputs to test the inputs, with one spelling per category.

    Returns:
        The `keep_case` setting of each input whose derived fields are exactly those of an export.
    """
    derived_fields = {field.get("name"): field for field in root.iterfind("TransformationDictionary/*")}
    keep_case_by_name = {}
    for data_field, keep_case in product(root.iterfind("DataDictionary/DataField"), (False, True)):
        name = data_field.get("name")
        derived_names = [f"{name} {suffix}" for suffix in DERIVED_SUFFIXES]
        if name in keep_case_by_name or not all(
            derived_name in derived_fields for derived_name in derived_names
        ):
            continue
        values = list_values(data_field, "valid")
        spellings = [require_attribute(value, "value") for value in values]
        expected = build_derived_fields(
            name, derived_names, spellings, read_missing_markers(data_field), keep_case
        )
        if [_list_nodes(derived_fields[key]) for key in derived_names] != list(map(_list_nodes, expected)):
            continue
        keep_case_by_name[name] = keep_case
        categories: dict[str, str] = {}
        for value, text in zip(values, spellings, strict=True):
            if categories.setdefault(normalize_category(text, keep_case), text) != text:
                data_field.remove(value)
        for predicate in root.iter("SimplePredicate"):
            if predicate.get("field") == derived_names[-1]:
                predicate.set("field", name)
                if (text := predicate.get("value")) is not None:
                    predicate.set("value", categories.get(normalize_category(text, keep_case), text))
    return keep_case_by_name


def _list_nodes(element: XmlElement) -> list[tuple[object, ...]]:
    """List the tag, attributes, child count and leaf text of `element` and its descendants."""
    return [
        (node.tag, dict(node.attrib), len(node), "" if len(node) else node.text or "")
        for node in element.iter()
    ]
