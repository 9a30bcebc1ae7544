"""Conversion of a program's results to Python values."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from rulewood.core.dates import format_day_number
from rulewood.core.result import OutputValue
from rulewood.core.text_pool import TextPool
from rulewood.expressions.typed_values import Scalar, ScalarType, Structure, Value

Decoder: TypeAlias = Callable[[Sequence[float], TextPool], OutputValue]
"""Takes the registers of one row, and the pool of their text."""


def create_decoder(value: Value) -> Decoder:
    """Create the function that decodes `value`, whose registers are indexes into a row.

    Null becomes None, a date becomes YYYY-MM-DD text, a structure becomes a dict and a list becomes a list.
    """
    if isinstance(value, Scalar):
        return _create_scalar_decoder(value.type, value.register)
    presence = value.presence
    if isinstance(value, Structure):
        members = [(name, create_decoder(member)) for name, member in value.members.items()]
        return lambda row, texts: (
            {name: decode(row, texts) for name, decode in members}
            if presence is None or row[presence] == 1
            else None
        )
    items = list(zip(value.item_presences, map(create_decoder, value.items), strict=True))
    return lambda row, texts: (
        [decode(row, texts) for index, decode in items if index is None or row[index] == 1]
        if presence is None or row[presence] == 1
        else None
    )


def _create_scalar_decoder(scalar_type: ScalarType, index: int) -> Decoder:
    """Create the decoder of the scalar at `index` of a row."""
    match scalar_type:
        case ScalarType.TEXT:
            return lambda row, texts: texts.get_text(row[index])
        case ScalarType.BOOLEAN:
            return lambda row, _: number == 1 if (number := row[index]) == number else None
        case ScalarType.DATE:
            return lambda row, _: format_day_number(number) if (number := row[index]) == number else None
    return lambda row, _: number if (number := row[index]) == number else None
