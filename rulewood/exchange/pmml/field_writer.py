"""Export of a model's fields as PMML fields, and of its conditions as PMML predicates and expressions."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rulewood.core.schema import Feature
from rulewood.core.value_domain import ValueDomain
from rulewood.core.values import (
    COMMON_MISSING_MARKERS,
    GENERIC_NUMERIC_MISSING_MARKERS,
    NUMERIC_MISSING_MARKERS,
)
from rulewood.errors import ModelError
from rulewood.exchange.pmml.elements import XmlElement, create_element
from rulewood.model import Model
from rulewood.rules.conditions import Condition, Interval


class PmmlFieldWriter:
    """Builds the fields, predicates and expressions of one document.

    PMML compares strings exactly, so each category is expanded to all of its known spellings.
    """

    def __init__(self, model: Model) -> None:
        self._used_names = {model.schema.target.name, *(feature.name for feature in model.input_features)}
        self.features_by_name: dict[str, list[Feature]] = {}
        """The features of each field: the predictor's, the policy's, or both."""
        for feature in model.input_features:
            self.features_by_name.setdefault(feature.name, []).append(feature)
        self._spellings_by_name = {
            name: _list_spellings(features) for name, features in self.features_by_name.items()
        }
        self._spellings_by_key: dict[tuple[object, ...], defaultdict[str, list[str]]] = {}
        for name, features in self.features_by_name.items():
            if len({(feature.is_numeric, feature.missing_markers) for feature in features}) > 1:
                raise ModelError(
                    f"PMML cannot express that the policy and the model read {name!r} differently."
                )

    def allocate_name(self, name: str) -> str:
        """Reserve and return a unique field name, appending underscores to `name` as needed."""
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name

    def list_category_variants(self, feature: Feature, categories: Iterable[str]) -> list[str]:
        """List every known spelling of `categories`, as `feature` normalizes them."""
        if feature.domain:
            return list(categories)
        boolean_categories = feature.categories if feature.is_boolean else ()
        cache_key = feature.name, feature.keep_case, feature.fold_quotes, boolean_categories
        if (spellings := self._spellings_by_key.get(cache_key)) is None:
            spellings = self._spellings_by_key[cache_key] = defaultdict(list)
            for text in self._spellings_by_name.get(feature.name, feature.categories):
                spellings[feature.get_category_key(text)].append(text)
        return [text for category in categories for text in spellings[feature.get_category_key(category)]]

    def build_data_field(self, name: str) -> XmlElement:
        """Build the DataField of the input `name`, with its valid values and missing markers."""
        feature, spellings = self.features_by_name[name][0], self._spellings_by_name[name]
        if feature.domain:
            return _build_declared_data_field(feature, feature.domain)
        # Import compares a document with its re-export, so a feature without a notation keeps its markers.
        numeric_markers = NUMERIC_MISSING_MARKERS if feature.notation else GENERIC_NUMERIC_MISSING_MARKERS
        default_markers = numeric_markers if feature.is_numeric else COMMON_MISSING_MARKERS
        markers = {*default_markers, *map(str.upper, default_markers), *feature.missing_markers} - {
            *spellings
        }
        return create_element(
            "DataField",
            *_iter_valid_intervals(feature),
            *(create_element("Value", value=text) for text in spellings),
            *(create_element("Value", value=text, property="missing") for text in sorted(markers)),
            name=name,
            **get_type_attributes(feature.is_numeric),
        )

    def build_mining_field(self, name: str) -> XmlElement:
        """Build the MiningField of the input `name`, with its treatment of invalid values."""
        rejects_invalid = any(
            feature.is_numeric or feature.refuse_unseen for feature in self.features_by_name[name]
        )
        treatment, domain = (
            "returnInvalid" if rejects_invalid else "asIs",
            self.features_by_name[name][0].domain,
        )
        if domain and (domain.invalid_as_missing or domain.invalid_categories):
            treatment = "asMissing" if domain.invalid_as_missing else "returnInvalid"
        return create_element(
            "MiningField",
            name=name,
            invalidValueTreatment=treatment,
            missingValueTreatment="returnInvalid" if domain and domain.refuse_missing else None,
        )

    def build_predicate(self, conditions: Sequence[Condition], operator: str = "and") -> XmlElement:
        """Join `conditions` with `operator` into a predicate that is false or unknown unless they match."""
        return _join_predicates(
            operator,
            [
                self._build_condition_predicate(condition, self.features_by_name[condition.feature][0])
                for condition in conditions
            ],
        )

    def build_expression(self, condition: Condition, feature: Feature, name: str) -> XmlElement:
        """Build a Boolean expression for `condition` on the field `name`. It never evaluates to missing."""
        if isinstance(condition, Interval):
            bound_tests, exclusion_tests, inclusion_tests = _list_comparisons(condition)
            range_tests = [
                build_apply(operator, build_field_ref(name), build_constant(bound))
                for operator, bound in bound_tests + exclusion_tests
            ]
            code_tests = [
                build_apply(operator, build_field_ref(name), build_constant(code))
                for operator, code in inclusion_tests
            ]
            test = join_expressions(
                "or",
                [join_expressions("and", range_tests), *code_tests] if _has_range(condition) else code_tests,
            )
        else:
            texts = self.list_category_variants(feature, condition.values)
            membership_test = (
                build_apply("isIn", build_field_ref(name), *map(build_constant, texts))
                if texts
                else build_constant(False)
            )
            test = build_apply("not", membership_test) if condition.negated else membership_test
        return build_apply(
            "if",
            build_apply("isMissing", build_field_ref(name)),
            build_constant(condition.matches_missing),
            test,
        )

    def _build_condition_predicate(self, condition: Condition, feature: Feature) -> XmlElement:
        """Build the predicate of a single condition."""

        def build_simple_predicate(operator: str, value: float | str | None = None) -> XmlElement:
            return create_element("SimplePredicate", field=feature.name, operator=operator, value=value)

        if isinstance(condition, Interval):
            bound_tests, exclusion_tests, inclusion_tests = _list_comparisons(condition)
            alternatives = [build_simple_predicate(*test) for test in inclusion_tests]
            if _has_range(condition):
                range_tests = [build_simple_predicate(*test) for test in bound_tests + exclusion_tests] or [
                    build_simple_predicate("isNotMissing")
                ]
                alternatives.append(_join_predicates("and", range_tests))
        elif condition.negated:
            inequalities = [
                build_simple_predicate("notEqual", text)
                for text in self.list_category_variants(feature, condition.values)
            ]
            alternatives = [_join_predicates("and", [build_simple_predicate("isNotMissing"), *inequalities])]
        else:  # An Array is avoided because its quoting cannot represent every string.
            alternatives = [
                build_simple_predicate("equal", text)
                for text in self.list_category_variants(feature, condition.values)
            ]
        return _join_predicates(
            "or",
            [build_simple_predicate("isMissing"), *alternatives]
            if condition.matches_missing
            else alternatives,
        )


def _iter_valid_intervals(feature: Feature) -> Iterator[XmlElement]:
    """Yield the Interval elements that exclude unscaled percentages, if `feature` rejects any."""
    if ranges := feature.unscaled_percent_ranges:
        bounds = [None, *(bound for excluded_range in ranges for bound in excluded_range), None]
        code_intervals = [(code, code) for code in feature.special_codes]
        for low, high in [*zip(bounds[::2], bounds[1::2], strict=True), *code_intervals]:
            yield create_element("Interval", closure="closedClosed", leftMargin=low, rightMargin=high)


def _build_declared_data_field(feature: Feature, domain: ValueDomain) -> XmlElement:
    """Build the DataField of an imported input from its `domain`."""
    values_by_property = {
        "valid": feature.categories if feature.refuse_unseen else (),
        "invalid": domain.invalid_categories,
        "missing": feature.missing_markers,
    }
    return create_element(
        "DataField",
        *(
            create_element("Interval", closure="closedClosed", leftMargin=low, rightMargin=high)
            for low, high in domain.valid_intervals
        ),
        *(
            create_element("Value", value=text, property=value_property)
            for value_property, texts in values_by_property.items()
            for text in texts
        ),
        name=feature.name,
        optype="continuous" if feature.is_numeric else "categorical",
        dataType=domain.data_type,
    )


def _list_spellings(features: Sequence[Feature]) -> list[str]:
    """List the distinct spellings of the categories of `features`, adding lowercase forms of Booleans."""
    texts = [
        text
        for feature in features
        for category in feature.categories
        for text in feature.list_spellings(category)
    ]
    booleans = [text.lower() for text in texts if text.lower() in ("true", "false")]
    return list(dict.fromkeys(texts + booleans))


def _has_range(interval: Interval) -> bool:
    """Return whether the bounds of `interval` enclose any finite number."""
    return interval.low <= interval.high and interval.low < math.inf and interval.high > -math.inf


def _list_comparisons(interval: Interval) -> tuple[list[tuple[str, float]], ...]:
    """List the (operator, value) comparisons of `interval`.

    Returns:
        Three lists: for the finite bounds, for the special codes excluded within the bounds, and for those
        included outside them.
    """
    bound_tests = [
        ("greaterOrEqual" if interval.low_closed else "greaterThan", float(interval.low)),
        ("lessOrEqual" if interval.high_closed else "lessThan", float(interval.high)),
    ]
    return (
        [test for test in bound_tests if math.isfinite(test[1])],
        [("notEqual", float(code)) for code in interval.special_codes if interval.is_within_bounds(code)],
        [("equal", float(code)) for code in interval.special_codes if not interval.is_within_bounds(code)],
    )


def _join_predicates(operator: str, operands: Sequence[XmlElement]) -> XmlElement:
    """Join predicates with "and" or "or". No operands give the operator's identity element."""
    if len(operands) > 1:
        return create_element("CompoundPredicate", *operands, booleanOperator=operator)
    return operands[0] if operands else create_element(str(operator == "and"))


def get_type_attributes(is_number: bool) -> dict[str, str]:
    """Return the `optype` and `dataType` attributes of a numeric or categorical field."""
    optype, data_type = ("continuous", "double") if is_number else ("categorical", "string")
    return {"optype": optype, "dataType": data_type}


def build_field_ref(name: str) -> XmlElement:
    """Build a FieldRef expression for the field `name`."""
    return create_element("FieldRef", field=name)


def build_constant(value: float | str) -> XmlElement:
    """Build a Constant expression whose `dataType` is boolean, string or double, according to `value`."""
    if isinstance(value, bool):
        return create_element("Constant", text=str(value).lower(), dataType="boolean")
    if isinstance(value, str):
        return create_element("Constant", text=value, dataType="string")
    return create_element("Constant", text=repr(float(value)), dataType="double")


def build_apply(function: str, *arguments: XmlElement) -> XmlElement:
    """Build an Apply expression that calls the PMML built-in `function`."""
    return create_element("Apply", *arguments, function=function)


def join_expressions(function: str, operands: Sequence[XmlElement]) -> XmlElement:
    """Join Boolean expressions with "and" or "or". No operands give the function's identity element."""
    if len(operands) > 1:
        return build_apply(function, *operands)
    return operands[0] if operands else build_constant(function == "and")


def build_map_values(name: str, table: Mapping[str, object], **attributes: Any) -> XmlElement:
    """Build a MapValues expression that looks up the field `name` in `table`."""
    rows = (
        create_element("row", create_element("key", text=key), create_element("result", text=str(result)))
        for key, result in table.items()
    )
    pair = create_element("FieldColumnPair", field=name, column="key")
    return create_element(
        "MapValues", pair, create_element("InlineTable", *rows), outputColumn="result", **attributes
    )


def build_computed_output(name: str, expression: XmlElement, is_number: bool) -> XmlElement:
    """Build an OutputField whose value is `expression`."""
    return create_element(
        "OutputField", expression, name=name, feature="transformedValue", **get_type_attributes(is_number)
    )
