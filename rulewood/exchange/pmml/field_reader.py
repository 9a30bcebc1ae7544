"""Conversion of the fields of a third-party PMML model to features."""

from dataclasses import replace
from typing import NamedTuple

from rulewood.core.schema import NO_PREDICTION_LABEL, Feature, FeatureKind
from rulewood.core.value_domain import ValueDomain
from rulewood.core.values import normalize_category
from rulewood.errors import truncate_repr
from rulewood.exchange.pmml.domain_reader import (
    list_values,
    parse_category,
    read_domain,
    read_missing_markers,
)
from rulewood.exchange.pmml.elements import (
    XmlElement,
    create_element_error,
    create_unsupported_error,
    get_enum_attribute,
    require_attribute,
    require_child,
)


class InputReference(NamedTuple):
    """An input, as a predicate reads it: directly, or through casts."""

    name: str
    is_rounded: bool
    """Whether the value is rounded to float32."""
    is_float32: bool
    """Whether the final data type is float, so that the constants it is compared with are rounded too."""


class PmmlFieldRegistry:
    """The input and target fields of a PMML model.

    Categories are registered as they are parsed, so call `build_features` after reading the model.
    """

    def __init__(self, root: XmlElement, model: XmlElement) -> None:
        data_fields = {
            require_attribute(data_field, "name"): data_field
            for data_field in require_child(root, "DataDictionary").iter("DataField")
        }
        self._data_fields: dict[str, XmlElement] = {}
        self._mining_fields: dict[str, XmlElement] = {}
        self._categories: dict[str, dict[str, str]] = {}
        self._closed_fields: set[str] = set()
        self._domains: dict[str, ValueDomain] = {}
        self._derived_fields = {
            derived_field.get("name"): derived_field
            for derived_field in (
                *root.iterfind("TransformationDictionary/DerivedField"),
                *model.iterfind("LocalTransformations/DerivedField"),
            )
        }
        targets = []
        for mining_field in require_child(model, "MiningSchema").findall("MiningField"):
            if (name := require_attribute(mining_field, "name")) not in data_fields:
                raise create_element_error(
                    mining_field, f"{truncate_repr(name)} is not in the DataDictionary"
                )
            if (usage := mining_field.get("usageType", "active")) in ("active", "target", "predicted"):
                targets += [name] * (usage != "active")
                self._register_field(name, data_fields[name], mining_field, usage == "active")
        if len(targets) != 1:
            raise create_unsupported_error(model, f"a model with {len(targets)} targets")
        self.target_name: str = targets[0]
        function = get_enum_attribute(model, "functionName", ("classification", "regression"))
        if self.is_numeric(self.target_name) != (function == "regression"):
            raise create_element_error(
                model, f"the optype of {truncate_repr(self.target_name)} does not fit {function}"
            )

    def _register_field(
        self, name: str, data_field: XmlElement, mining_field: XmlElement, is_input: bool
    ) -> None:
        """Register a field and its declared categories, and reject unsupported input treatments."""
        self._data_fields[name], self._mining_fields[name] = data_field, mining_field
        if mining_field.get("optype", data_field.get("optype")) != "continuous":
            self._categories[name] = {}
        if is_input:
            self._domains[name] = read_domain(data_field, mining_field, self.is_numeric(name))
        valid_values = [] if self.is_numeric(name) else list_values(data_field, "valid")
        for value in valid_values:
            self.register_category(name, value, require_attribute(value, "value"))
        if is_input and valid_values and mining_field.get("invalidValueTreatment") != "asIs":
            self._closed_fields.add(name)

    def get_data_type(self, name: str) -> str | None:
        """Return the `dataType` of the field `name`."""
        data_type: str | None = self._data_fields[name].get("dataType")
        return data_type

    def refuse_missing_values(self, names: set[str]) -> bool:
        """Make a missing value an error in the inputs `names`, and return whether that changed any."""
        changed = [name for name in names if not self._domains[name].refuse_missing]
        self._domains |= {name: replace(self._domains[name], refuse_missing=True) for name in changed}
        return bool(changed)

    def resolve_reference(self, test: XmlElement) -> InputReference:
        """Follow the `field` of a predicate through casts to an input. Raise ModelError for other fields."""
        element, casts = test, list[XmlElement]()
        while (derived_field := self._derived_fields.get(element.get("field"))) is not None:
            element = derived_field.find("FieldRef")
            if element is None or derived_field in casts:
                raise create_unsupported_error(
                    derived_field, f"the derived field {derived_field.get('name')!r}, which is not a cast,"
                )
            if "mapMissingTo" in element.attrib:
                raise create_unsupported_error(element, "mapMissingTo")
            get_enum_attribute(derived_field, "optype", ("continuous",))
            get_enum_attribute(derived_field, "dataType", ("double", "float"))
            casts.append(derived_field)
        name = self.resolve_input_name(element, "field")
        if casts and not self.is_numeric(name):
            raise create_unsupported_error(element, f"a cast of the category {name!r}")
        data_types = [field.get("dataType") for field in (*casts, self._data_fields[name])]
        return InputReference(name, "float" in data_types, data_types[0] == "float")

    def is_numeric(self, name: str) -> bool:
        """Return whether the field `name` is continuous."""
        return name not in self._categories

    def resolve_input_name(self, element: XmlElement, attribute_name: str) -> str:
        """Return the field name in an attribute of `element`. Raise ModelError unless it is an input."""
        name = require_attribute(element, attribute_name)
        if name not in self._data_fields or name == self.target_name:
            raise create_unsupported_error(element, f"{truncate_repr(name)}, a derived or undeclared field,")
        return name

    def get_missing_replacement(self, name: str) -> str | None:
        """Return the `missingValueReplacement` of the field `name`, or None."""
        value: str | None = self._mining_fields[name].get("missingValueReplacement")
        return value

    def register_category(self, name: str, element: XmlElement, text: str) -> str:
        """Add `text` to the categories of the field `name`, and return its canonical spelling.

        Raises:
            ModelError: If a closed field does not declare `text`, or if `text` has surrounding whitespace or
                normalizes to the same key as another category.
        """
        text = parse_category(self._data_fields[name], element, text)
        if (domain := self._domains.get(name)) and (
            text in domain.invalid_categories or text in read_missing_markers(self._data_fields[name])
        ):
            raise create_unsupported_error(
                element, f"{truncate_repr(text)}, a category that is also declared invalid or missing,"
            )
        categories = self._categories[name]
        key = normalize_category(text.strip(), keep_case=True)
        if name in self._closed_fields and key not in categories:
            raise create_element_error(
                element, f"{truncate_repr(text)} is not a declared value of {truncate_repr(name)}"
            )
        if text != text.strip() or categories.setdefault(key, text) != text:
            raise create_unsupported_error(
                element, f"the category {truncate_repr(text)}, which reads as {truncate_repr(key)},"
            )
        return text

    def register_no_prediction_class(self) -> None:
        """Add `NO_PREDICTION_LABEL` to the target's classes, whatever its data type."""
        self._categories[self.target_name][NO_PREDICTION_LABEL] = NO_PREDICTION_LABEL

    def register_target_class(self, element: XmlElement, attribute_name: str) -> str:
        """Register the class label in an attribute of `element`, and return its canonical spelling."""
        return self.register_category(self.target_name, element, require_attribute(element, attribute_name))

    def build_features(self) -> tuple[Feature, ...]:
        """Build the input features, in MiningSchema order."""
        return tuple(self.build_feature(name) for name in self._data_fields if name != self.target_name)

    def build_feature(self, name: str) -> Feature:
        """Build the feature of the field `name`, with the categories registered so far."""
        markers, domain = read_missing_markers(self._data_fields[name]), self._domains.get(name)
        if self.is_numeric(name):
            return Feature(name, missing_markers=markers, domain=domain)
        is_boolean = self.get_data_type(name) == "boolean"
        return Feature(
            name,
            FeatureKind.CATEGORY,
            tuple(sorted(self._categories[name].values())),
            keep_case=self.get_data_type(name) not in ("double", "integer"),
            refuse_unseen=name in self._closed_fields,
            missing_markers=markers,
            is_boolean=is_boolean,
            domain=domain,
        )
