"""Scalar kernels for decimal arithmetic and calendar dates."""

import numpy as np

from rulewood.utils.jit import kernel

SIGNIFICANT_DIGITS = 15
SNAP_TOLERANCE = 5e-16
"""A bound on the relative error of one operation on the nearest doubles to two decimals."""
MIN_SNAPPED_MAGNITUDE, MAX_SNAPPED_MAGNITUDE = 1e-8, 1e15
"""Outside this range, the power of ten that scales a number to 15 digits is not an exact double."""

_POWERS_OF_TEN = np.array([float(f"1e{exponent}") for exponent in range(-8, 23)])
_UNIT_INDEX = 8
_DAYS_PER_ERA, _EPOCH_DAY_OF_ERA_ZERO = 146_097, 719_468


@kernel
def snap_to_decimal(result: float, operand_magnitude: float) -> float:
    """Remove the binary rounding error from the result of an operation on decimals.

    Return the nearest decimal of 15 significant digits if it is within the operation's error bound, and
    otherwise `result`. So 431.72 / 1004 is exactly 0.43, and 1 / 3 keeps its full precision. The digits are
    those of `operand_magnitude` if it is larger, which a sum needs. A result that is not finite becomes NaN.
    """
    magnitude = max(abs(result), operand_magnitude)
    if not MIN_SNAPPED_MAGNITUDE <= magnitude < MAX_SNAPPED_MAGNITUDE:
        return result + 0.0 if abs(result) < np.inf else np.nan
    binary_exponent = (np.float64(magnitude).view(np.int64) >> 52) - 1023
    exponent = (binary_exponent * 1233 >> 12) + 1  # 1233 / 4096 approximates log10(2).
    exponent -= magnitude < _POWERS_OF_TEN[_UNIT_INDEX + exponent]
    scale = _POWERS_OF_TEN[_UNIT_INDEX + SIGNIFICANT_DIGITS - 1 - exponent]
    decimal: float = np.rint(result * scale) / scale
    return decimal + 0.0 if abs(decimal - result) <= SNAP_TOLERANCE * magnitude else result


@kernel
def to_calendar_date(day_number: int) -> tuple[int, int, int]:
    """Convert a day number to its Gregorian year, month and day, by 400-year eras from 1 March."""
    era, day_of_era = divmod(day_number + _EPOCH_DAY_OF_ERA_ZERO, _DAYS_PER_ERA)
    year_of_era = (day_of_era - day_of_era // 1460 + day_of_era // 36_524 - day_of_era // 146_096) // 365
    day_of_year = day_of_era - _count_days_before_year(year_of_era)
    month_index = (5 * day_of_year + 2) // 153
    day = day_of_year - _count_days_before_month(month_index) + 1
    return 400 * era + year_of_era + (month_index >= 10), (month_index + 2) % 12 + 1, day


@kernel
def to_day_number(year: float, month: float, day: float) -> float:
    """Convert a Gregorian date to its day number, or NaN if there is no such date in the years 1 to 9999."""
    if not (1 <= year <= 9999 and 1 <= month <= 12 and 1 <= day <= 31):
        return np.nan
    era, year_of_era = divmod(int(year) - (month < 3), 400)
    day_of_era = _count_days_before_year(year_of_era) + _count_days_before_month((int(month) + 9) % 12)
    day_number = era * _DAYS_PER_ERA + day_of_era + int(day) - 1 - _EPOCH_DAY_OF_ERA_ZERO
    return float(day_number) if to_calendar_date(day_number) == (year, month, day) else np.nan


@kernel
def _count_days_before_year(year_of_era: int) -> int:
    """Count the days of an era before the year `year_of_era`."""
    return 365 * year_of_era + year_of_era // 4 - year_of_era // 100


@kernel
def _count_days_before_month(month_index: int) -> int:
    """Count the days from 1 March to the month that is `month_index` months later."""
    return (153 * month_index + 2) // 5
