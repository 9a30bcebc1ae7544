"""Suppression lists: keys to exclude, with checks for keys that were reformatted on export."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from rulewood.audience.key_variants import (
    GLOBAL_KEY_PATTERN,
    build_key_variants,
    find_near_matches,
    find_scientific_notation,
    fold_keys,
)
from rulewood.audience.keys import normalize_keys
from rulewood.data.sources import (
    DataSource,
    detect_format,
    format_source,
    is_url,
    open_table,
    wrap_read_errors,
)
from rulewood.data.table import ReadOptions
from rulewood.errors import DataError, FieldError, truncate_repr
from rulewood.utils.array_types import BoolArray

_KEYLESS_ROW_KINDS = ("blank", "repeated header")


class SuppressionList:
    """The keys of all suppression sources, indexed by sorted hash."""

    def __init__(self, sources: Sequence[tuple[DataSource, ReadOptions]], key: str) -> None:
        self.warnings: list[str] = []
        keys = pl.concat(
            [pl.Series("key", dtype=pl.String), *(self._read_keys(*source, key) for source in sources)]
        )
        hashes = keys.hash().to_numpy()
        order = hashes.argsort()
        self.keys, self._hashes, self._rows = keys.rechunk(), hashes[order], order

    def _read_keys(self, source: DataSource, read_options: ReadOptions, key: str) -> pl.Series:
        """Return the non-empty keys of one source, from every sheet. Warn if it has none."""
        title = f"The suppression list, {read_options.table or format_source(source)},"
        sheet_keys = [
            _read_key_column(source, ReadOptions(sheet=sheet), key, f"{title} in its sheet {sheet!r},")
            for sheet in _list_sheets(source)
        ]
        keys = pl.concat(sheet_keys or [_read_key_column(source, read_options, key, title)])
        if (keys := keys.filter(keys != "")).is_empty():
            self.warnings.append(f"{title} holds no keys.")
        return keys

    def contains_keys(self, keys: pl.Series) -> BoolArray:
        """Return a mask of the suppressed `keys`. Unlike `is_in`, reuse one index for all batches."""
        is_suppressed = np.zeros(len(keys), np.bool_)
        if len(self._hashes):
            hashes = keys.hash().to_numpy()
            order = hashes.argsort()  # Searching in sorted order is cache-friendly.
            indexes = np.searchsorted(self._hashes[:-1], hashes[order])
            hash_matches = self._hashes[indexes] == hashes[order]
            list_rows = np.full(len(keys), -1)
            list_rows[order[hash_matches]] = self._rows[indexes[hash_matches]]
            # Verify hash matches by text, in the data's row order, which a list often shares.
            is_suppressed = list_rows >= 0
            is_suppressed[is_suppressed] = (
                self.keys[list_rows[is_suppressed]] == keys.filter(is_suppressed)
            ).to_numpy()
        return is_suppressed

    def validate_key_formats(
        self, key_batches: Iterable[pl.Series], suppressed_keys: pl.Series, key_bounds: pl.Series
    ) -> None:
        """Check that no listed key is a reformatted version of a key that may be selected.

        A listed key that matches a row of the data exactly is exempt, unless it is an e-mail address, a phone
        number or a UUID.

        Args:
            key_batches: The keys that may be selected. Suppressed ones are ignored.
            suppressed_keys: The data's keys that matched this list.
            key_bounds: The minimum and maximum key of the data.

        Raises:
            DataError: A key is in scientific notation, or a listed key is a variant of one in `key_batches`.
        """
        is_checked = self.keys.str.contains(GLOBAL_KEY_PATTERN)
        if len(suppressed_keys) < len(self.keys):  # Otherwise all matched, as the data's keys are unique.
            is_checked |= ~self.keys.is_in(suppressed_keys.implode())
        if not is_checked.any():
            return
        listed = _build_unrounded_variants(self.keys.filter(is_checked), "The suppression list")
        bounds = build_key_variants(fold_keys(key_bounds))
        # If the data has several prefixes, A-7 and B-7 are different customers, but 7 may match either.
        has_one_prefix = bounds["prefix"].n_unique() == 1 and not bounds["rest"].str.contains(r"\D").any()
        near_matches = []
        for keys in key_batches:
            selected = _build_unrounded_variants(keys.filter(~self.contains_keys(keys)), "The data")
            near_matches += find_near_matches(
                listed, selected.with_columns(prefix=pl.lit("")) if has_one_prefix else selected
            )
        if near_matches:
            listed_key, data_key = min(near_matches)
            raise DataError(
                f"The suppression list has {truncate_repr(listed_key)} where the data has "
                f"{truncate_repr(data_key)}. List each key as the data spells it, and remove those that are "
                f"other people's ({len(near_matches):,} to check)."
            )


def _list_sheets(source: DataSource) -> list[str]:
    """Return the names of the non-empty sheets of `source`, or an empty list if it is not a workbook."""
    if not isinstance(source, str | os.PathLike) or is_url(source):
        return []
    with wrap_read_errors(source):
        if detect_format(Path(source)) != "a workbook":
            return []
        from rulewood.data.readers.workbook import list_non_empty_sheets

        return list_non_empty_sheets(Path(source))


def _read_key_column(source: DataSource, read_options: ReadOptions, key: str, title: str) -> pl.Series:
    """Return the normalized column `key` of one table, which `title` names in errors.

    Raises:
        DataError: The column is absent or has a rounded float, or a skipped row may hold a key.
    """
    with open_table(source, read_options, expected_columns=[key]) as table:
        try:
            (name,) = table.resolve_columns([key])
        except FieldError:
            raise DataError(f"{title} needs a column {key!r}, named in a header row.") from None
        batches = []
        for series in (batch.get_column(name) for batch in table.iter_batches()):
            max_exact_integer = 2.0 ** (24 if series.dtype == pl.Float32 else 53)
            if series.dtype.is_float() and (series.fill_nan(None).abs() >= max_exact_integer).any():
                raise DataError(f"{title} has keys that a float has rounded. Export them again as text.")
            batches.append(normalize_keys(series))
        for number, kind in table.skipped_rows.items():
            if kind not in _KEYLESS_ROW_KINDS:
                raise DataError(
                    f"{title} has a {kind} row, row {number:,}, which may hold a key. Complete or delete it."
                )
    return pl.concat(batches)


def _build_unrounded_variants(keys: pl.Series, title: str) -> pl.DataFrame:
    """Return the variants of `keys`. Raise DataError, naming `title`, if one is in scientific notation."""
    folded_keys = fold_keys(keys)
    if len(rounded_keys := find_scientific_notation(folded_keys)):
        raise DataError(
            f"{title} has the key {truncate_repr(rounded_keys[0])}, which a spreadsheet has rounded. "
            "Export it again, with its keys as text."
        )
    return build_key_variants(folded_keys)
