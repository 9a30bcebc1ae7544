"""Conversion of a PMML input's declared values and value treatments to a `ValueDomain`."""

import math
from typing import cast

from rulewood.core.schema import FINITE_RANGE
from rulewood.core.value_domain import ClosedInterval, DataType, ValueDomain
from rulewood.core.values import format_exact_number
from rulewood.errors import truncate_repr
from rulewood.exchange.float32 import compute_float32_preimage, round_to_float32
from rulewood.exchange.pmml.elements import (
    XmlElement,
    create_element_error,
    create_unsupported_error,
    get_enum_attribute,
    parse_finite_number,
    require_attribute,
)

NUMERIC_DATA_TYPES = ("double", "float", "integer")
_CATEGORICAL_DATA_TYPES = ("double", "integer", "string", "boolean")
_CLOSURES = ("openOpen", "openClosed", "closedOpen", "closedClosed")
_MISSING_TREATMENTS = ("asIs", "asMean", "asMode", "asMedian", "asValue", "returnInvalid")


def read_domain(data_field: XmlElement, mining_field: XmlElement, is_numeric: bool) -> ValueDomain:
    """Read the domain of an input. Raise ModelError for a treatment that substitutes another value."""
    allowed_types = NUMERIC_DATA_TYPES if is_numeric else _CATEGORICAL_DATA_TYPES
    data_type = get_enum_attribute(data_field, "dataType", allowed_types)
    get_enum_attribute(mining_field, "outliers", ("asIs",), "asIs")
    treatment = get_enum_attribute(
        mining_field, "invalidValueTreatment", ("asIs", "asMissing", "returnInvalid"), "returnInvalid"
    )
    if "invalidValueReplacement" in mining_field.attrib:
        raise create_unsupported_error(mining_field, "invalidValueReplacement")
    if not is_numeric and data_field.find("Interval") is not None:
        raise create_unsupported_error(data_field, "an Interval of a categorical field")
    missing_treatment = get_enum_attribute(mining_field, "missingValueTreatment", _MISSING_TREATMENTS, "asIs")
    is_enforced = treatment != "asIs"
    return ValueDomain(
        cast(DataType, "double" if data_type == "float" else data_type),
        _read_valid_intervals(data_field, is_enforced) if is_numeric else (),
        tuple(
            parse_category(data_field, value, require_attribute(value, "value"))
            for value in (list_values(data_field, "invalid") if is_enforced and not is_numeric else ())
        ),
        invalid_as_missing=treatment == "asMissing",
        refuse_missing=missing_treatment == "returnInvalid",
    )


def list_values(data_field: XmlElement, value_property: str) -> list[XmlElement]:
    """List the Value children of `data_field` whose `property` is `value_property`."""
    return [
        value
        for value in data_field.findall("Value")
        if get_enum_attribute(value, "property", ("valid", "invalid", "missing"), "valid") == value_property
    ]


def read_missing_markers(data_field: XmlElement) -> tuple[str, ...]:
    """Read the declared missing values. Those of a float field also match when rounded to float32."""
    markers = [require_attribute(value, "value") for value in list_values(data_field, "missing")]
    if data_field.get("dataType") == "float":
        numbers = [(number, round_to_float32(number)) for number in _parse_numbers(markers)]
        markers += [repr(rounded) for number, rounded in numbers if rounded != number]
    return tuple(markers)


def parse_category(data_field: XmlElement, element: XmlElement, text: str) -> str:
    """Return the canonical spelling of `text`, found in `element`, in the data type of `data_field`."""
    if (data_type := data_field.get("dataType")) in ("double", "integer"):
        return format_exact_number(parse_finite_number(element, text) + 0.0)
    if data_type != "boolean":
        return text
    try:
        return str(ValueDomain("boolean").parse_value(text or "?"))
    except ValueError:
        raise create_element_error(element, f"{truncate_repr(text)} is not a boolean") from None


def _parse_numbers(texts: list[str]) -> list[float]:
    """Parse the `texts` that are finite numbers, and skip the others."""
    numbers = []
    for text in texts:
        try:
            numbers.append(float(text))
        except ValueError:
            continue
    return list(filter(math.isfinite, numbers))


def _read_valid_intervals(data_field: XmlElement, is_enforced: bool) -> tuple[ClosedInterval, ...]:
    """Read the valid float64 inputs of a continuous field, or return () if all are valid.

    The declared Intervals and Values restrict them only if `is_enforced`.
    """
    is_float32 = data_field.get("dataType") == "float"

    def list_point_intervals(numbers: list[float]) -> list[ClosedInterval]:
        """Return the interval of the inputs that equal each of `numbers` in the field's data type."""
        return [
            compute_float32_preimage(*[round_to_float32(number)] * 2) if is_float32 else (number, number)
            for number in numbers
        ]

    # JPMML ignores the Intervals of a field that lists valid Values.
    intervals = list_point_intervals(
        [
            parse_finite_number(value, require_attribute(value, "value"))
            for value in list_values(data_field, "valid")
        ]
    ) or [
        compute_float32_preimage(*interval) if is_float32 else interval
        for interval in map(_read_interval, data_field.findall("Interval"))
    ]
    excluded_values = list_values(data_field, "invalid")
    if not is_enforced:
        intervals, excluded_values = [], []
    if is_float32:  # A number that only rounds to a missing marker must not be scored as a number.
        excluded_values += list_values(data_field, "missing")
    invalid_texts = [require_attribute(value, "value") for value in excluded_values]
    invalid_intervals = list_point_intervals(_parse_numbers(invalid_texts))
    if not (intervals or invalid_intervals):
        return ()
    intervals = intervals or [FINITE_RANGE]
    for invalid_low, invalid_high in invalid_intervals:
        below, above = math.nextafter(invalid_low, -math.inf), math.nextafter(invalid_high, math.inf)
        parts = (
            part for low, high in intervals for part in ((low, min(high, below)), (max(low, above), high))
        )
        intervals = [(low, high) for low, high in parts if low <= high]
    if not (valid_intervals := tuple(sorted({(low, high) for low, high in intervals if low <= high}))):
        raise create_element_error(data_field, "it has no valid value")
    return valid_intervals


def _read_interval(interval: XmlElement) -> ClosedInterval:
    """Convert an Interval element to inclusive, finite bounds."""
    closure = get_enum_attribute(interval, "closure", _CLOSURES)
    low, high = FINITE_RANGE
    if (text := interval.get("leftMargin")) is not None:
        low = parse_finite_number(interval, text)
        low = math.nextafter(low, math.inf) if closure.startswith("open") else low
    if (text := interval.get("rightMargin")) is not None:
        high = parse_finite_number(interval, text)
        high = math.nextafter(high, -math.inf) if closure.endswith("Open") else high
    return low, high
