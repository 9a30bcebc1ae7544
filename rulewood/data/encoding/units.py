"""Inference and validation of the unit of a numeric column: a percent sign or a currency."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from rulewood.core.number_notation import NumberNotation
from rulewood.core.percent_scale import validate_percent_scale
from rulewood.core.schema import Feature
from rulewood.errors import NotationError, truncate_repr
from rulewood.utils.array_types import BoolArray, ColumnArray

_NUMBER_CHARACTERS = "0123456789.,+-() '’\u00a0\u202f"


class _ColumnUnits:
    """The units in a column of formatted numbers. Zeros and missing values are valid in every unit."""

    def __init__(self, feature: Feature, texts: pl.Series, numbers: ColumnArray) -> None:
        self._name, self._texts = feature.name, texts
        self.has_magnitude: BoolArray = (numbers != 0) & (numbers == numbers)
        self._affixes = texts.str.strip_chars(_NUMBER_CHARACTERS)
        unique_affixes = self._affixes.filter(self.has_magnitude).unique()
        self.notations = {affix: NumberNotation.from_text(affix) for affix in unique_affixes}
        """The unit of each distinct text that remains without the digits, signs and separators."""

    def select_rows(self, affixes: Iterable[str]) -> BoolArray:
        """Return whether each row has one of `affixes`."""
        is_selected = self._affixes.is_in(list(affixes)).fill_null(False).to_numpy()
        return np.asarray(is_selected & self.has_magnitude)

    def select_percent_rows(self) -> BoolArray:
        """Return whether each row has a percent sign."""
        return self.select_rows(affix for affix, unit in self.notations.items() if unit.is_percent)

    def find_conflict(self, notation: NumberNotation) -> tuple[int, str] | None:
        """Return the first row whose unit conflicts with `notation`, and the cause, or None."""
        causes = {
            affix: cause
            for affix, unit in self.notations.items()
            if (cause := notation.describe_unit_conflict(unit))
        }
        if not causes:
            return None
        row = int(self.select_rows(causes).argmax())
        return row, causes[self._affixes[row]]

    def create_error(self, row: int, cause: str) -> NotationError:
        """Create the error for the value at index `row`, of which `cause` is a predicate."""
        return NotationError(self._name, row, f"{truncate_repr(self._texts[row])} {cause}")


def infer_units(feature: Feature, texts: pl.Series, numbers: ColumnArray) -> NumberNotation:
    """Return the notation with the percent sign or the currency of a training column.

    Args:
        feature: The column's feature, whose special codes need no unit.
        texts: The formatted values.
        numbers: The parsed values, with NaN for missing.

    Raises:
        NotationError: If the column mixes percentages with other numbers, or has two currencies.
    """
    units = _ColumnUnits(feature, texts, numbers)
    if any(unit.is_percent for unit in units.notations.values()):
        is_percent = units.select_percent_rows()
        is_bare = units.has_magnitude & ~is_percent & ~np.isin(numbers, feature.special_codes)
        if is_bare.any():
            example = truncate_repr(texts[int(is_percent.argmax())])
            raise units.create_error(
                int(is_bare.argmax()),
                f"has no percent sign, unlike {example}; use one notation, or list a code in `special`",
            )
        return NumberNotation(is_percent=True)
    currencies = sorted({unit.currency for unit in units.notations.values() if unit.currency})
    notation = NumberNotation(currency=max(currencies, key=len, default=None))  # The most specific symbol.
    if conflict := units.find_conflict(notation):
        raise units.create_error(conflict[0], f"is not in {notation.currency}, as other values are")
    return notation


def validate_units(feature: Feature, texts: pl.Series | None, numbers: ColumnArray) -> None:
    """Apply the unit checks of `Feature.parse_number` to a column.

    Args:
        feature: A numeric feature.
        texts: The formatted values, or None if every value is a plain number.
        numbers: The parsed values, with NaN for missing.

    Raises:
        NotationError: If a value's unit or scale conflicts with `feature.notation`.
    """
    has_percent_sign = None
    if texts is not None and feature.notation:
        units = _ColumnUnits(feature, texts, numbers)
        if conflict := units.find_conflict(feature.notation):
            raise units.create_error(*conflict)
        has_percent_sign = units.select_percent_rows() if feature.is_percent else None
    validate_percent_scale(feature, numbers, has_percent_sign)
