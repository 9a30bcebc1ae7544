"""Encoding of records, which map feature names to values."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import nan
from typing import Any, TypeAlias

from rulewood.core.nested_records import ABSENT, get_nested_value
from rulewood.core.schema import Feature
from rulewood.core.text_pool import TextPool
from rulewood.errors import FieldError, format_list, truncate_repr

InputFlags: TypeAlias = tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]
"""The last three fields of an `Answer`: `missing`, `unseen` and `out_of_range`."""


class RecordEncoder:
    """An encoder of single records for a fixed sequence of features."""

    def __init__(
        self,
        features: Sequence[Feature],
        optional_names: Collection[str] = (),
        allows_absent_members: bool = False,
    ) -> None:
        """Prepare to encode `features`.

        Args:
            features: The feature of each encoded value.
            optional_names: The fields that are null if they are absent.
            allows_absent_members: See `get_nested_value`.
        """
        self._fields = [
            (feature.name, _get_fast_path_codes(feature), *_get_fast_path_range(feature), feature)
            for feature in features
        ]
        self._names = list(dict.fromkeys(feature.name for feature in features))
        self._optional_names, self._allows_absent_members = optional_names, allows_absent_members

    def encode(
        self, record: Mapping[str, Any], texts: TextPool | None = None
    ) -> tuple[list[float], InputFlags | None]:
        """Encode `record` as one column of a `FeatureBlock`, adding its text fields to `texts`.

        Returns:
            The encoded values, and the names of the flagged fields, or None if there are none.

        Raises:
            FieldError: If `record` is not a mapping, or a field is absent or has an invalid value.
        """
        row: list[float] = []
        missing: tuple[str, ...] = ()
        unseen: tuple[str, ...] = ()
        out_of_range: tuple[str, ...] = ()
        try:
            for name, codes, low, high, feature in self._fields:
                try:
                    raw_value = record[name]
                except KeyError:
                    record = self.select_fields(record)
                    raw_value = record[name]
                # Fast path for numbers in range and canonical categories: a call would double their cost.
                if codes is None:
                    if (
                        (type(raw_value) is float or type(raw_value) is int)
                        and raw_value <= high
                        and raw_value >= low
                    ):
                        row.append(raw_value)
                        continue
                elif type(raw_value) is str and raw_value in codes:
                    row.append(codes[raw_value])
                    continue
                row.append(
                    value := nan
                    if raw_value is None and not feature.domain
                    else feature.encode(raw_value, texts)
                )
                if value != value:
                    missing += (name,) * (name not in missing)
                elif value == feature.unseen_code and feature.can_be_unseen:
                    unseen += (name,) * (name not in unseen)
                elif (value < low or value > high) and feature.is_out_of_range(value):
                    out_of_range += (name,) * (name not in out_of_range)
        except FieldError:
            raise
        except TypeError:
            raise FieldError(
                f"A record must map field names to values, got {truncate_repr(record)}."
            ) from None
        except ValueError as error:
            raise FieldError(f"Field {name!r}: {error}.") from None
        return row, (missing, unseen, out_of_range) if missing or unseen or out_of_range else None

    def select_fields(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Return the value of each field by its dotted name. Raise FieldError if a required one is absent."""
        fields = {}
        for name in self._names:
            if name in record:
                fields[name] = record[name]
            elif (value := get_nested_value(record, name, self._allows_absent_members)) is not ABSENT:
                fields[name] = value
            elif name in self._optional_names:
                fields[name] = None
        if len(fields) < len(self._names):
            raise create_absent_fields_error(self._names, fields) from None
        return fields


def create_absent_fields_error(required_names: Sequence[str], record: Mapping[str, object]) -> FieldError:
    """Create an error that lists the `required_names` that are not keys of `record`."""
    absent_names = [name for name in dict.fromkeys(required_names) if name not in record]
    subject = "Field {} is" if len(absent_names) == 1 else "Fields {} are"
    return FieldError(
        f"{subject.format(format_list(absent_names))} absent. Send null for a value that is missing."
    )


def _get_fast_path_codes(feature: Feature) -> dict[str, float] | None:
    """Return `feature.canonical_codes`, or None if every number within its bounds encodes as itself."""
    is_plain_number = (replace(feature, bounds=None) if feature.bounds else feature).is_plain_number
    return None if is_plain_number else feature.canonical_codes


def _get_fast_path_range(feature: Feature) -> tuple[float, float]:
    """Return the range of the numbers that are neither invalid nor out of range."""
    (low, high), (minimum, maximum) = feature.allowed_range, feature.bounds or (None, None)
    return low if minimum is None else max(low, minimum), high if maximum is None else min(high, maximum)
