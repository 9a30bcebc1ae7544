"""The schema of a model: its features and its target."""

import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from rulewood.core import values
from rulewood.core.dates import format_day_number, parse_day_number
from rulewood.core.number_notation import (
    NumberNotation,
    compute_unscaled_percent_ranges,
    describe_unscaled_percent,
    parse_number_text,
)
from rulewood.core.text_pool import TextPool
from rulewood.core.value_domain import ValueDomain
from rulewood.errors import truncate_repr

NO_PREDICTION_LABEL = "(no answer)"
"""The label that an imported model predicts where the source model has no prediction."""
FINITE_RANGE = (-sys.float_info.max, sys.float_info.max)


class FeatureKind(StrEnum):
    """The type of a feature. Learners take the first three. The others are for the fields of expressions."""

    NUMBER = "number"
    CATEGORY = "category"
    ORDERED = "ordered"
    DATE = "date"
    """Encoded as a day number."""
    BOOLEAN = "boolean"
    """Encoded as the categories false and true."""
    TEXT = "text"
    """An exact string, encoded as its code in a `TextPool`."""


LEARNABLE_KINDS = FeatureKind.NUMBER, FeatureKind.CATEGORY, FeatureKind.ORDERED
_BOOLEAN_WORDS = {"yes": "true", "y": "true", "t": "true", "no": "false", "n": "false", "f": "false"}


@dataclass(frozen=True)
class Feature:
    """The type of one column, and the settings that encode its values."""

    name: str
    kind: FeatureKind = FeatureKind.NUMBER
    categories: tuple[str, ...] = ()
    """The canonical spelling of each category. Sorted, or lowest first for an ordered feature."""
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The alternative spellings seen in training, by canonical spelling."""
    keep_case: bool = False
    """Whether categories are case-sensitive."""
    refuse_unseen: bool = False
    """Whether an unseen category is an error."""
    missing_markers: tuple[str, ...] = ()
    """The values that mean missing for this feature, in addition to the default markers."""
    special_codes: tuple[float, ...] = ()
    """Sentinel numbers that are treated as categories, such as -9 for "no credit file"."""
    had_missing: bool = False
    """Whether the training data had missing values."""
    open_ended: bool = False
    """Whether any category is valid, so that one outside `categories` is not reported as unseen."""
    training_range: tuple[float, float] | None = None
    """The minimum and maximum number in the training data, without special codes. None if unknown."""
    notation: NumberNotation | None = None
    """How the training data wrote the numbers. None if unknown."""
    is_boolean: bool = False
    """Whether true and 1 are one value, as are false and 0."""
    fold_quotes: bool = False
    """Whether typographic apostrophes and quotation marks equal their ASCII forms."""
    domain: ValueDomain | None = None
    """The valid values that an imported model declares. None for a trained model."""
    bounds: tuple[float | None, float | None] | None = None
    """The declared minimum and maximum of a number or a date, outside which a value is an error."""

    @cached_property
    def is_plain_number(self) -> bool:
        """Whether every finite number, and NaN, encodes as itself."""
        return self.is_numeric and not (
            self.missing_markers or self.bounds or (self.domain and self.domain.restricts_numbers)
        )

    @cached_property
    def refuses_missing(self) -> bool:
        return self.domain is not None and self.domain.refuse_missing

    @cached_property
    def is_percent(self) -> bool:
        return self.notation is not None and self.notation.is_percent

    @cached_property
    def unscaled_percent_ranges(self) -> tuple[tuple[float, float], ...]:
        """The open intervals in which a number without a percent sign is an error, unless it is a code."""
        bounds = self.training_range
        return compute_unscaled_percent_ranges(*bounds) if bounds and self.is_percent else ()

    @cached_property
    def is_numeric(self) -> bool:
        return self.kind is FeatureKind.NUMBER

    @cached_property
    def can_be_unseen(self) -> bool:
        return not (self.is_numeric or self.open_ended)

    @cached_property
    def allowed_range(self) -> tuple[float, float]:
        """`training_range` extended by its width on both sides, inclusive. Always finite.

        It has no negative number unless `training_range` has one.
        """
        low, high = self.training_range or FINITE_RANGE
        lower_limit = 0.0 if low >= 0 else FINITE_RANGE[0]
        return max(low - (high - low), lower_limit), min(high + (high - low), FINITE_RANGE[1])

    @cached_property
    def can_be_out_of_range(self) -> bool:
        return self.training_range is not None

    def is_out_of_range(self, value: float) -> bool:
        """Return whether the encoded `value` is outside `allowed_range` and is not a special code."""
        low, high = self.allowed_range
        return (value < low or value > high) and value not in self.special_codes

    @property
    def unseen_code(self) -> int:
        return len(self.categories)

    def encode(self, value: object, texts: TextPool | None = None) -> float:
        """Encode one value as in `FeatureBlock`. A field of the kind TEXT adds it to `texts`.

        Raises:
            ValueError: If `value` is invalid for the feature's kind, or is an unseen category and
                `refuse_unseen` is set. The message does not name the feature.
        """
        if self.domain:
            encoded = self._encode_in_domain(self.domain, value)
            if encoded != encoded and self.domain.refuse_missing:
                raise ValueError(f"{truncate_repr(value)} is missing, and the model requires a value")
            return encoded
        if self.is_numeric:
            if self.missing_markers and self._matches_missing_marker(value):
                return math.nan
            number = self.parse_number(value)
            # A marker such as -999 also matches in formatted text, such as "($999)".
            is_marker = self.missing_markers and self.notation and self._matches_missing_marker(number)
            return math.nan if is_marker else self.check_bounds(number, value) if self.bounds else number
        if self.kind not in LEARNABLE_KINDS:
            return self._encode_typed_value(value, texts)
        text = values.format_category(value)
        code = self._codes_by_key.get(self.get_category_key(text))
        if code is not None:
            return code
        if self.is_missing_marker(text):
            return math.nan
        if self.refuse_unseen:
            raise ValueError(f"{truncate_repr(value)} is not one of the categories seen in training")
        return float(self.unseen_code)

    def _encode_typed_value(self, value: object, texts: TextPool | None) -> float:
        """Encode a date, a boolean or text. See `encode`."""
        if self.missing_markers and self._matches_missing_marker(value):
            return math.nan
        if self.kind is FeatureKind.DATE:
            return self.check_bounds(parse_day_number(value), value)
        if values.is_null(value) or value != value:
            return math.nan
        if self.kind is FeatureKind.TEXT:
            text = value if isinstance(value, str) else values.format_category(value)
            return math.inf if texts is None else texts.add_text(text)
        key = self.get_category_key(text := values.format_category(value))
        if (code := self._codes_by_key.get(_BOOLEAN_WORDS.get(key, key))) is not None:
            return code
        if text.casefold() in values.NUMERIC_MISSING_MARKERS:
            return math.nan
        raise ValueError(f"{truncate_repr(value)} is not true or false")

    def check_bounds(self, number: float, value: object) -> float:
        """Return `number`, the encoding of `value`. Raise ValueError if it is outside `bounds`."""
        low, high = self.bounds or (None, None)
        format_bound = values.format_exact_number if self.is_numeric else format_day_number
        if low is not None and number < low and number not in self.special_codes:
            raise ValueError(f"{truncate_repr(value)} is below the minimum of {format_bound(low)}")
        if high is not None and number > high and number not in self.special_codes:
            raise ValueError(f"{truncate_repr(value)} is above the maximum of {format_bound(high)}")
        return number

    def _encode_in_domain(self, domain: ValueDomain, value: object) -> float:
        """Encode `value` with only the declared spellings and missing markers. See `encode`."""
        if isinstance(value, str) and value in self.missing_markers:
            return math.nan
        try:
            if (parsed := domain.parse_value(value)) is None or parsed in self.parsed_missing_markers:
                return math.nan
            if isinstance(parsed, float) and not domain.contains_numbers(parsed):
                raise ValueError(domain.describe_invalid_value(value))
            if self.is_numeric:
                return float(parsed)
            text = parsed if isinstance(parsed, str) else values.format_exact_number(parsed)
            if text in domain.invalid_categories:
                raise ValueError(f"{truncate_repr(value)} is declared invalid")
            if text not in self.canonical_codes and self.refuse_unseen:
                raise ValueError(f"{truncate_repr(value)} is not one of the declared categories")
            return self.canonical_codes.get(text, float(self.unseen_code))
        except ValueError:
            if domain.invalid_as_missing:
                return math.nan
            raise

    @cached_property
    def parsed_missing_markers(self) -> frozenset[float | str]:
        """The `missing_markers` that are values of the data type of `domain`. Empty without a domain."""
        markers = set()
        for marker in self.missing_markers:
            with suppress(ValueError):
                if self.domain and (parsed := self.domain.parse_value(marker)) is not None:
                    markers.add(parsed)
        return frozenset(markers)

    def parse_number(self, value: object) -> float:
        """Parse `value` in the training notation, without applying `missing_markers`.

        Raises:
            ValueError: If `value` is not a finite number, or is in a notation with another unit or scale.
        """
        if self.is_boolean and (boolean := values.parse_boolean(value)) is not None:
            return boolean
        if isinstance(value, str):
            number, has_percent_sign = parse_number_text(value, self.notation)
        else:
            number, has_percent_sign = values.parse_number(value), False
        for low, high in () if has_percent_sign else self.unscaled_percent_ranges:
            if low < number < high and not (
                number in self.special_codes or self._matches_missing_marker(number)
            ):
                raise ValueError(describe_unscaled_percent(number))
        return number

    def get_category_key(self, text: str) -> str:
        """Normalize `text`. The key of a boolean is that of the category with the same truth value."""
        key = values.normalize_category(text, self.keep_case, self.fold_quotes)
        if self.is_boolean and key not in self._codes_by_key:
            boolean_key = values.normalize_category(text)
            if (synonym := values.BOOLEAN_SYNONYMS.get(boolean_key)) is not None:
                return next((known for known in (boolean_key, synonym) if known in self._codes_by_key), key)
        return key

    def list_spellings(self, category: str) -> list[str]:
        """List the seen and the common spellings of `category`, for exports that compare strings exactly."""
        spellings = [category, *self.spellings.get(category, ())]
        if self.fold_quotes:
            spellings += [variant for text in spellings for variant in values.list_quote_spellings(text)]
        return spellings + self._list_boolean_spellings(category)

    def _list_boolean_spellings(self, category: str) -> list[str]:
        """List the common spellings of `category`, if the feature is boolean."""
        spellings = (
            "true",
            "True",
            "TRUE",
            "false",
            "False",
            "FALSE",
            "1",
            "1.0",
            "1.00",
            "0",
            "0.0",
            "0.00",
        )
        key = self.get_category_key(category)
        return [text for text in spellings if self.get_category_key(text) == key] if self.is_boolean else []

    def add_category(self, text: str) -> "Feature":
        """Return a copy with the new category `text`, without normalizing the other categories again."""
        feature = replace(self, categories=(*self.categories, text))
        key = values.normalize_category(text, self.keep_case, self.fold_quotes)
        vars(feature)["_codes_by_key"] = self._codes_by_key | {key: float(self.unseen_code)}
        return feature

    def mark_boolean(self) -> "Feature":
        """Return a copy with `is_boolean` set, if some categories are booleans and no other is a number."""
        other_keys = self._codes_by_key.keys() - values.BOOLEAN_SYNONYMS.keys()
        has_boolean = len(other_keys) < len(self._codes_by_key)
        has_number = any(key.lstrip("-").replace(".", "", 1).isdecimal() for key in other_keys)
        return replace(self, is_boolean=True) if has_boolean and not has_number else self

    def enable_quote_folding(self) -> "Feature":
        """Return a copy with `fold_quotes` set, unless spellings are exact or two categories would merge."""
        folded = replace(self, fold_quotes=True)
        is_exact = self.keep_case or self.domain or len(folded._codes_by_key) < len(self.categories)
        return self if is_exact else folded

    def mark_quotes(self) -> "Feature":
        """Return a copy that folds quotes if a category has one. See `enable_quote_folding`."""
        has_quote = values.list_quote_spellings(values.normalize_category(" ".join(self.categories)))
        return self.enable_quote_folding() if has_quote else replace(self, fold_quotes=False)

    def is_missing_marker(self, text: str) -> bool:
        """Return whether `text` is a common missing-value marker or one of `missing_markers`."""
        key = values.normalize_category(text)
        return key in values.COMMON_MISSING_MARKERS or key in self._missing_marker_keys

    def _matches_missing_marker(self, value: object) -> bool:
        """Return whether `value`, formatted as a category, is one of `missing_markers`."""
        try:
            return values.normalize_category(values.format_category(value)) in self._missing_marker_keys
        except ValueError:
            return False

    @cached_property
    def canonical_codes(self) -> dict[str, float]:
        """The code of each canonical spelling, for callers that skip `encode` in the common case."""
        return {category: float(code) for code, category in enumerate(self.categories)}

    @cached_property
    def _codes_by_key(self) -> dict[str, float]:
        keys = (values.normalize_category(text, self.keep_case, self.fold_quotes) for text in self.categories)
        return {key: float(code) for code, key in enumerate(keys)}

    @cached_property
    def _missing_marker_keys(self) -> frozenset[str]:
        return frozenset(
            values.normalize_category(values.format_category(marker)) for marker in self.missing_markers
        )


def create_boolean_feature(name: str) -> Feature:
    """Create a feature of the kind BOOLEAN."""
    return Feature(
        name, FeatureKind.BOOLEAN, ("false", "true"), refuse_unseen=True, open_ended=True, is_boolean=True
    )


@dataclass(frozen=True)
class Schema:
    """The features, the target and the protected columns of a model."""

    features: tuple[Feature, ...]
    """Every column that training could use, in the table's order, then the policy's other numeric fields."""
    target: Feature
    positive: str | None = None
    """The positive class, if the user specified one."""
    protected: tuple[Feature, ...] = ()
    """Columns that no model may use. They are recorded so that decisions can be audited by them."""
    is_positive_favorable: bool = False
    """Whether `positive` is a good outcome, such as a response. Otherwise it is the adverse class."""

    @property
    def favorable(self) -> str | None:
        """The value of the `favorable` option: `positive` if it is a good outcome, and otherwise None."""
        return self.positive if self.is_positive_favorable else None

    @property
    def labels(self) -> tuple[str, ...]:
        """The class labels, in the order of class counts and probabilities. Empty for a numeric target."""
        return self.target.categories

    def __getitem__(self, name: str) -> Feature:
        return self._features_by_name[name]

    def __contains__(self, name: str) -> bool:
        return name in self._features_by_name

    @cached_property
    def _features_by_name(self) -> dict[str, Feature]:
        return {feature.name: feature for feature in self.features}
