"""The valid values of an input, as an imported model declares them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

from rulewood.core import values
from rulewood.errors import truncate_repr

DataType: TypeAlias = Literal["double", "integer", "string", "boolean"]
ClosedInterval: TypeAlias = tuple[float, float]

INTEGER_RANGE = (-(2.0**31), 2.0**31 - 1)


@dataclass(frozen=True)
class ValueDomain:
    """A declared data type and its valid values. It replaces the default missing markers and spellings."""

    data_type: DataType = "double"
    valid_intervals: tuple[ClosedInterval, ...] = ()
    """The intervals that contain the valid numbers. Empty if every number is valid."""
    invalid_categories: tuple[str, ...] = ()
    invalid_as_missing: bool = False
    """Whether an invalid value is read as missing. Otherwise it is an error."""
    refuse_missing: bool = False
    """Whether a missing value is an error."""

    @cached_property
    def restricts_numbers(self) -> bool:
        """Whether any finite number, or NaN, is invalid."""
        return bool(self.valid_intervals) or self.data_type == "integer" or self.refuse_missing

    def contains_numbers(self, numbers: Any) -> Any:
        """Return whether a finite float, or each one in an array, is valid. NaN is not."""
        is_valid = False if self.valid_intervals else numbers == numbers
        for low, high in self.valid_intervals:
            is_valid = is_valid | ((numbers >= low) & (numbers <= high))
        if self.data_type == "integer":
            low, high = INTEGER_RANGE
            is_valid = is_valid & (numbers % 1 == 0) & (numbers >= low) & (numbers <= high)
        return is_valid

    def parse_value(self, value: object) -> float | str | None:
        """Convert `value` to `data_type`: text for a string or boolean, and otherwise a float.

        Returns:
            The converted value, or None if `value` is null, NaN or the empty string.

        Raises:
            ValueError: If `value` is not of `data_type`.
        """
        if value == "" if isinstance(value, str) else values.is_null(value) or value != value:
            return None
        if self.data_type == "string":
            return value if isinstance(value, str) else values.format_category(value)
        if (number := values.parse_boolean(value)) is None and math.isnan(
            number := values.parse_number(value)
        ):
            raise ValueError(f"{truncate_repr(value)} is not a declared missing value; send null")
        if self.data_type != "boolean":
            return number
        if number not in (0, 1):
            raise ValueError(f"{truncate_repr(value)} is not a boolean")
        return "true" if number else "false"

    def describe_invalid_value(self, value: object) -> str:
        """Return the error message for a `value` that the domain excludes."""
        intervals = " or ".join(f"[{low:.9g}, {high:.9g}]" for low, high in self.valid_intervals[:5])
        allowed = f" in {intervals}{' ...' * (len(self.valid_intervals) > 5)}" if intervals else ""
        return f"{truncate_repr(value)} is invalid: the model declares valid {self.data_type} values{allowed}"
