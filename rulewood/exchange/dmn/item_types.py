"""The types that a DMN file declares: FEEL's own, and item definitions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rulewood.errors import format_suggestion
from rulewood.exchange.dmn.vocabulary import FEEL_TYPE_NAMES
from rulewood.exchange.pmml.elements import XmlElement, create_element_error, require_attribute
from rulewood.expressions.typed_values import MAX_STRUCTURE_DEPTH, ScalarType

_SCALAR_TYPES = {name: scalar_type for scalar_type, name in FEEL_TYPE_NAMES.items()} | dict.fromkeys(
    ("integer", "long", "double", "decimal"), ScalarType.NUMBER
)
_UNCONSTRAINED_TYPES = ("", "Any", "any", "context", "<Undefined>")
_UNSUPPORTED_TYPES = (
    *("time", "dateTime", "date and time", "duration", "dayTimeDuration", "days and time duration"),
    *("yearMonthDuration", "years and months duration", "function", "range"),
)


@dataclass(frozen=True)
class ItemType:
    """A scalar, a structure or a collection. With no attribute set, it is any type."""

    scalar_type: ScalarType | None = None
    members: Mapping[str, "ItemType"] = field(default_factory=dict)
    item_type: "ItemType | None" = None
    """The type of a collection's items."""
    constraints: tuple[XmlElement, ...] = ()
    """The elements whose unary tests a value must pass."""
    unsupported_name: str | None = None
    """Describes the type if flows have no such type."""


class TypeResolver:
    """Resolves type references against the item definitions of one document."""

    def __init__(self, root: XmlElement) -> None:
        self._definitions = {require_attribute(item, "name"): item for item in root.findall("itemDefinition")}
        self._types: dict[str, ItemType] = {}

    def resolve_type(self, element: XmlElement | None) -> ItemType:
        """Return the type in the attribute `typeRef` of `element`. Raise ModelError if it is unknown."""
        return ItemType() if element is None else self._resolve_name(element.get("typeRef", ""), element, 0)

    def _resolve_name(self, reference: str, element: XmlElement, depth: int) -> ItemType:
        """Resolve `reference`, which has a namespace prefix in DMN 1.1."""
        name = reference.strip()
        if name not in self._definitions:
            name = name.rpartition("}")[2].rpartition(":")[2].removeprefix("feel.")
        if name in self._definitions and not reference.strip().startswith("feel:"):
            if name not in self._types:
                self._types[name] = ItemType(unsupported_name=f"the recursive type {name!r}")
                self._types[name] = self._read_definition(self._definitions[name], depth + 1)
            return self._types[name]
        if name == "list":
            return ItemType(item_type=ItemType())
        if name in _UNSUPPORTED_TYPES:
            return ItemType(unsupported_name=f"the type {name!r}")
        if name not in _SCALAR_TYPES and name not in _UNCONSTRAINED_TYPES:
            suggestion = format_suggestion(name, [*FEEL_TYPE_NAMES.values(), *self._definitions])
            raise create_element_error(element, f"there is no type {name!r}. {suggestion}".rstrip("."))
        return ItemType(_SCALAR_TYPES.get(name))

    def _read_definition(self, element: XmlElement, depth: int) -> ItemType:
        """Read an item definition or an item component."""
        if depth > MAX_STRUCTURE_DEPTH:
            raise create_element_error(element, f"types nest more than {MAX_STRUCTURE_DEPTH} deep")
        if element.find("functionItem") is not None:
            return ItemType(unsupported_name="a function type")
        if components := element.findall("itemComponent"):
            members = {
                require_attribute(item, "name"): self._read_definition(item, depth + 1) for item in components
            }
            item_type = ItemType(members=members)
        else:
            item_type = self._resolve_name(element.findtext("typeRef", ""), element, depth)
        item_type = replace(
            item_type, constraints=(*item_type.constraints, *element.findall("allowedValues"))
        )
        if element.get("isCollection") in ("true", "1"):
            item_type = ItemType(item_type=item_type)
        return replace(item_type, constraints=(*item_type.constraints, *element.findall("typeConstraint")))
