"""Detection of keys that may identify the same customer in different notations."""

import unicodedata
from functools import cache

import polars as pl

_IGNORED_PATTERN = r"""^=|['"‘’“”\s\p{Cf}\p{Cc}\p{Default_Ignorable_Code_Point}]"""
_EMAIL_PATTERN = r"[^<>(),;:@]+@[^<>(),;:@]*[^<>(),;:@.]"
_SCIENTIFIC_NOTATION_PATTERN = r"^[-+]?\d([.,]\d+e\+?|e\+)\d+$"
_SPREADSHEET_DIGITS = 15
GLOBAL_KEY_PATTERN = r"@|^\+|^0[1-9][\d ]{8}|^\{?[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}\}?$"
"""Matches an e-mail address, a phone number or a UUID, which identifies one customer in any notation."""


def fold_keys(keys: pl.Series) -> pl.DataFrame:
    """Return each `key` with its `text`: in NFKC and lower case, without quotes or invisible characters."""
    texts = keys
    if (keys.str.len_bytes() != keys.str.len_chars()).any():
        texts = texts.str.normalize("NFKC").str.replace_many(_build_character_replacements())
    texts = texts.str.to_lowercase().str.replace_all(_IGNORED_PATTERN, "")
    return pl.DataFrame({"key": keys, "text": texts})


def find_scientific_notation(folded_keys: pl.DataFrame) -> pl.Series:
    """Return the keys in the result of `fold_keys` that are in scientific notation."""
    return folded_keys.filter(pl.col("text").str.contains(_SCIENTIFIC_NOTATION_PATTERN))["key"]


def build_key_variants(folded_keys: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each canonical form of each key in the result of `fold_keys`.

    A form has a non-digit `prefix`, and the `rest` without punctuation or leading zeros. `length` counts
    those zeros too, and `is_international` is whether the key starts with an international call prefix.
    """
    text = pl.col("text")
    is_email = text.str.contains(_EMAIL_PATTERN)
    others = folded_keys.filter(~is_email).with_columns(text.str.replace(r"^(urn:uuid|tel):", ""))
    alternatives = [
        others.filter(text.str.contains(pattern)).with_columns(text.str.replace(pattern, replacement))
        for pattern, replacement in (
            (r"[.,]0+$", ""),  # A zero decimal part.
            (r"^((?:\(?\+|00)\d{1,3}?)[-.()]*0(.{7,})$", "${1}${2}"),  # A trunk prefix after a country code.
            (r"^8(\D*(?:\d\D*){10})$", "+7${1}"),  # The trunk prefix of country code 7.
            (r"^([-+.()\d]{7,})[,;]?(?:x|ext[.=]?|#)\d+$", "${1}"),  # A phone extension.
        )
    ]
    alphanumeric = text.str.replace_all(r"[\W_]", "")
    unpadded = pl.concat([others, *alternatives]).select(
        "key", alphanumeric, is_international=text.str.contains(r"^(\(?\+|00[1-9])")
    )
    prefix = text.str.extract(r"^(\D*)\d+$").fill_null("")
    variants = unpadded.with_columns(prefix=prefix).select(
        "key",
        "prefix",
        "is_international",
        rest=text.str.strip_prefix(pl.col("prefix")).str.strip_chars_start("0"),
        length=text.str.len_chars(),
    )
    emails = (
        folded_keys.filter(is_email)
        .select("key", rest=text.str.extract_all(_EMAIL_PATTERN))
        .explode("rest")
        .with_columns(prefix=pl.lit(""))
    )
    return pl.concat([variants, emails], how="diagonal")


def find_near_matches(listed: pl.DataFrame, selected: pl.DataFrame) -> list[tuple[str, str]]:
    """Return the (listed key, selected key) pairs that may be one customer, given their variants."""
    pairs = [
        listed.join(selected, on=["prefix", "rest"]),
        listed.filter(prefix="").join(selected, on="rest"),
        listed.join(selected.filter(prefix=""), on="rest"),
        _join_phone_numbers(listed, selected),
        _join_phone_numbers(selected, listed).rename({"key": "key_right", "key_right": "key"}),
        _join_truncated_numbers(listed, selected),
    ]
    return pl.concat(pair.select("key", "key_right") for pair in pairs).unique().rows()


def _join_phone_numbers(international: pl.DataFrame, national: pl.DataFrame) -> pl.DataFrame:
    """Join the variants of `international`, without a country code, to those of `national`.

    Without an international call prefix, only long numbers are joined, as short ids often share a suffix.
    """
    rest, has_call_prefix = pl.col("rest"), pl.col("is_international")
    numbers = international.filter(rest.str.contains(r"^\d{8,}$"), prefix="").filter(
        has_call_prefix | (rest.str.len_bytes() >= 11)
    )
    without_codes = pl.concat(
        numbers.with_columns(rest.str.slice(code_length).str.strip_chars_start("0"))
        for code_length in (1, 2, 3)
    ).filter(rest.str.len_bytes() >= pl.when(has_call_prefix).then(7).otherwise(9))
    # Zero-padded ids have equal lengths, and two numbers with a plus sign both have a country code.
    has_plus, right_has_plus = (pl.col(name).str.contains("+", literal=True) for name in ("key", "key_right"))
    return without_codes.join(national.filter(prefix=""), on="rest").filter(
        ~right_has_plus, has_plus | (pl.col("length") != pl.col("length_right"))
    )


def _join_truncated_numbers(listed: pl.DataFrame, selected: pl.DataFrame) -> pl.DataFrame:
    """Join long numbers by their leading digits, if a spreadsheet has zeroed the rest throughout `listed`."""
    rest = pl.col("rest")
    is_long = rest.str.contains(rf"^\d{{{_SPREADSHEET_DIGITS + 1},}}$")
    listed = listed.filter(is_long, prefix="")
    if listed["rest"].str.slice(_SPREADSHEET_DIGITS).str.contains("[1-9]").any():
        listed = listed.clear()
    # The last significant digit may have been rounded.
    masked_digits = rest.str.head(_SPREADSHEET_DIGITS - 1) + "/" + rest.str.len_bytes().cast(pl.String)
    return listed.with_columns(masked_digits).join(
        selected.filter(is_long).with_columns(masked_digits), on="rest"
    )


@cache
def _build_character_replacements() -> dict[str, str]:
    """Map the digits of other scripts to ASCII, and the letters that lower-casing does not fold."""
    digits = filter(str.isdecimal, map(chr, range(0x80, 0x10000)))
    return {digit: str(unicodedata.decimal(digit)) for digit in digits} | {"ß": "ss", "İ": "i", "ı": "i"}
