"""Options as dataclass fields, from which Python keywords, CLI flags and help text are generated."""

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, field, fields
from decimal import Decimal, InvalidOperation
from functools import cache
from itertools import starmap
from typing import Annotated, Any, ClassVar, Protocol, TypeVar, get_args, get_type_hints

import msgspec

from rulewood.errors import OptionError, format_suggestion, truncate_repr


class OptionGroup(Protocol):
    """A dataclass whose fields are options."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


_Options = TypeVar("_Options", bound=OptionGroup)
_Default = TypeVar("_Default")

PositiveInt = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
Proportion = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Seed = Annotated[int, msgspec.Meta(ge=0, lt=2**20)]


def option(default: _Default, help: str) -> _Default:
    """Declare a dataclass field as a user option. The field's annotation gives its type and range."""
    return field(default=default, metadata={"help": help})


def get_option_names(group: type[OptionGroup]) -> list[str]:
    """Return the names of the fields of `group` that have a default."""
    return [option_field.name for option_field in fields(group) if option_field.default is not MISSING]


@cache
def get_option_types(group: type[OptionGroup]) -> dict[str, Any]:
    """Return the annotation of each field of `group`, including its range constraints."""
    return get_type_hints(group, include_extras=True)


def build_options(group: type[_Options], values: Mapping[str, object]) -> _Options:
    """Create an instance of an option dataclass from user-supplied values.

    Args:
        group: The dataclass.
        values: Option values by keyword. None values and the options of other groups are ignored.

    Returns:
        An instance whose values are converted to the types of their fields.

    Raises:
        OptionError: If a value has the wrong type or is out of range.
    """
    types = get_option_types(group)
    names = [name for name in get_option_names(group) if values.get(name) is not None] if values else []
    return group(**{name: _convert_option(name, values[name], types[name]) for name in names})


def validate_option_names(names: Iterable[str], groups: Iterable[type[OptionGroup]]) -> None:
    """Raise OptionError, with a suggestion, if one of `names` is not an option of any of `groups`."""
    for name in names:
        if name not in (
            valid_names := [valid_name for group in groups for valid_name in get_option_names(group)]
        ):
            raise OptionError(f"There is no option {name!r}. {format_suggestion(name, valid_names)}")


def to_repeated_values(value: object, option_name: str | None = None) -> list[str]:
    """Convert a scalar, a collection or a dict keyed by column to the arguments of a repeatable option.

    The values of a dict are quoted as in CSV, unless they are the expressions of the `option_name` "derive".
    """
    if isinstance(value, Mapping) and option_name == "derive":
        names = (name if name.isidentifier() else f"`{name.replace('`', '``')}`" for name in map(str, value))
        return list(map("{} = {}".format, names, value.values()))
    if isinstance(value, Mapping):
        return list(starmap(_format_assignment, value.items()))
    return list(map(str, value if isinstance(value, list | tuple | set) else [value]))


def _format_assignment(column: object, values: object) -> str:
    """Format `column` and `values` as `grade=A,B`, quoting the values as in CSV."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(values if isinstance(values, list | tuple) else [values])
    return f"{column}={line.getvalue()}"


def _convert_option(name: str, value: Any, expected_type: Any) -> object:
    """Convert `value` to `expected_type`, or raise an OptionError that names the option `name`."""
    if hasattr(value, "tolist"):  # NumPy values, such as those of a grid search.
        value = value.tolist()
    if expected_type == tuple[str, ...]:
        value = to_repeated_values(value, name)
    elif expected_type == str | None and isinstance(value, int | os.PathLike):
        value = str(value)
    normalized = value
    if isinstance(value, str) and str not in (expected_type, *get_args(expected_type)):
        with suppress(InvalidOperation):  # msgspec accepts only JSON number syntax: 0.2, but not .2.
            normalized = str(Decimal(value))
    try:
        return msgspec.convert(normalized, expected_type, strict=False)
    except msgspec.ValidationError as error:
        reason = re.sub(r"`|, got .*| \| null", "", str(error))
        raise OptionError(f"`{name}` cannot be {truncate_repr(value)}. {reason}.") from None
