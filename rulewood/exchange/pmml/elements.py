"""Creation and parsing of XML elements, with errors that give the line number."""

import math
from collections.abc import Collection
from typing import Any, TypeAlias

from lxml import etree

from rulewood.core.values import format_exact_number
from rulewood.errors import ModelError, truncate_repr

XmlElement: TypeAlias = Any

MAX_DOCUMENT_BYTES = 64 * 2**20


def create_element(
    tag: str, /, *children: XmlElement, text: str | None = None, **attributes: object
) -> XmlElement:
    """Create an XML element, omitting attributes that are None. Raise ModelError for control characters."""
    attribute_texts = {
        name: format_exact_number(value) if isinstance(value, float) else str(value)
        for name, value in attributes.items()
        if value is not None
    }
    try:
        element = etree.Element(tag, attribute_texts)
        element.text = text
    except ValueError:
        value_repr = truncate_repr(text or list(attribute_texts.values()))
        raise ModelError(
            f"PMML and DMN cannot hold {value_repr}: XML does not allow control characters."
        ) from None
    element.extend(children)
    return element


def parse_document(content: bytes, format_name: str = "PMML", root_tag: str = "PMML") -> XmlElement:
    """Parse a document of `format_name` and return its root, with the namespace removed from every tag.

    Raises:
        ModelError: If `content` exceeds `MAX_DOCUMENT_BYTES`, is malformed, has a DOCTYPE, or has a
            root other than `root_tag`.
    """
    if len(content) > MAX_DOCUMENT_BYTES:
        raise ModelError(
            f"The {format_name} has {len(content):,} bytes, and the limit is {MAX_DOCUMENT_BYTES >> 20} MiB."
        )
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        line, column = error.position
        message = error.msg.split(", line ")[0].strip()
        raise ModelError(
            f"Line {max(line, 1)}, column {column}: the XML cannot be read: {message}."
        ) from None
    if root.getroottree().docinfo.doctype:
        raise create_element_error(root, "a DOCTYPE is not allowed, and entities are never expanded")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    if root.tag != root_tag:
        raise create_element_error(root, f"the document is not {format_name}")
    return root


def create_element_error(element: XmlElement, message: str) -> ModelError:
    """Create an error that prefixes `message` with the line number and tag of `element`."""
    return ModelError(f"Line {element.sourceline}, <{element.tag}>: {message}.")


def create_unsupported_error(element: XmlElement, construct: str) -> ModelError:
    """Create an error for a `construct` that cannot be imported exactly."""
    return create_element_error(element, f"{construct} cannot be imported exactly")


def require_child(parent: XmlElement, tag: str) -> XmlElement:
    """Return the first child of `parent` that has `tag`. Raise ModelError if there is none."""
    if (child := parent.find(tag)) is None:
        raise create_element_error(parent, f"it needs a <{tag}>")
    return child


def require_attribute(element: XmlElement, name: str) -> str:
    """Return the attribute `name` of `element`. Raise ModelError if it is absent."""
    if (value := element.get(name)) is None:
        raise create_element_error(element, f"it needs the attribute {name}")
    return str(value)


def get_enum_attribute(
    element: XmlElement, name: str, allowed: Collection[str], default: str | None = None
) -> str:
    """Return the attribute `name`, or `default`. Raise ModelError unless the result is in `allowed`."""
    value: str = element.get(name, default) or require_attribute(element, name)
    if value not in allowed:
        raise create_unsupported_error(element, f"{name}={truncate_repr(value)}")
    return value


def parse_finite_number(element: XmlElement, text: str) -> float:
    """Parse `text` as a float. Raise ModelError, located at `element`, unless it is finite."""
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise create_element_error(element, f"{truncate_repr(text)} is not a finite number")


def get_nonnegative_attribute(element: XmlElement, name: str) -> float:
    """Return the attribute `name` as a float. Raise ModelError unless it is finite and at least 0."""
    if (number := parse_finite_number(element, require_attribute(element, name))) < 0:
        raise create_element_error(element, f"{name} is negative")
    return number
