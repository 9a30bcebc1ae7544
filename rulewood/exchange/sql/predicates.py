"""SQL predicates on one column. Each is true if the value matches, and false or NULL otherwise."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from rulewood.core import values
from rulewood.core.schema import Feature
from rulewood.core.value_domain import INTEGER_RANGE
from rulewood.errors import ModelError
from rulewood.exchange.respellings import has_case_sensitive_boolean, list_ambiguous_ranges
from rulewood.exchange.sql.dialects import SqlDialect, join_terms
from rulewood.rules.analysis.regions import compute_ranges, iter_set_bits, simplify_boundary
from rulewood.rules.atoms import MISSING_BIT, FeatureAtoms

SQL_TRUE, SQL_FALSE = "1 = 1", "1 = 0"

_NUMBER_KEY = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]*[1-9])?")


class ColumnPredicateBuilder:
    """Converts masks of a feature's atoms to SQL predicates on its column, or on the expression `column`."""

    def __init__(self, atoms: FeatureAtoms, dialect: SqlDialect, alias: str, column: str = "") -> None:
        self.feature = feature = atoms.feature
        if feature.refuse_unseen and not feature.is_numeric:
            raise ModelError(f"SQL cannot reject an unseen value of {feature.name!r}, as this model does.")
        if (domain := feature.domain) and (
            domain.invalid_as_missing
            or (not feature.is_numeric and (domain.invalid_categories or domain.refuse_missing))
        ):
            raise ModelError(f"SQL cannot treat the invalid values of {feature.name!r} as this model does.")
        self._atoms, self._dialect = atoms, dialect
        self._column = column or f"{dialect.quote_identifier(alias)}.{dialect.quote_identifier(feature.name)}"
        # Some databases lowercase İ to an ASCII i, which would merge two categories.
        self._fold_case = not feature.keep_case and not any(
            "İ" in category for category in feature.categories
        )
        self._predicates_by_mask: dict[int, str] = {}

    @property
    def missing_predicate(self) -> str:
        """The predicate that matches a missing value."""
        return self.build_predicate(MISSING_BIT)

    @property
    def unseen_predicate(self) -> str:
        """The predicate that matches an unseen category."""
        return self.build_predicate(2 << self.feature.unseen_code)

    @property
    def ambiguous_predicate(self) -> str:
        """The predicate that matches an unseen value that may be a respelling of a category."""
        if has_case_sensitive_boolean(self.feature) or not (self._fold_case or self.feature.keep_case):
            return self.unseen_predicate
        ranges = "".join(f"{start:c}-{end:c}" for start, end in list_ambiguous_ranges(self.feature))
        text = self._dialect.cast_to_text(self._column)
        return f"({self.unseen_predicate} AND {self._dialect.build_character_predicate(text, f'[{ranges}]')})"

    @property
    def out_of_range_predicate(self) -> str:
        """The predicate that matches a number outside the allowed range that is not a special code."""
        low, high = map(self._dialect.format_number, self.feature.allowed_range)
        return f"{self.ordinary_number_expression} NOT BETWEEN {low} AND {high}"

    @property
    def ordinary_number_expression(self) -> str:
        """The column as a number, which is NULL for a missing value or a special code."""
        number = self.number_expression
        for code in self.feature.special_codes:
            number = f"NULLIF({number}, {self._dialect.format_number(code)})"
        return number

    def _cast_to_number(self) -> str:
        """Build the column's value as a double. It is NULL for NaN and for text that is not a number."""
        number = self._dialect.cast_to_number(self._column)
        if not self.feature.is_boolean:
            return number
        is_true, is_false = (self._build_in_predicate([text], fold_case=True) for text in ("true", "false"))
        return f"COALESCE({number}, CASE WHEN {is_true} THEN 1e0 WHEN {is_false} THEN 0e0 END)"

    @property
    def number_expression(self) -> str:
        """The column as a number, which is NULL for a missing value."""
        number = self._cast_to_number()
        for marker in self.feature.missing_markers:
            with suppress(ValueError):
                if not math.isnan(marker_value := values.parse_number(marker)):
                    number = f"NULLIF({number}, {self._dialect.format_number(marker_value)})"
        return number

    @property
    def invalid_number_predicate(self) -> str:
        """The predicate that matches infinity, and text that is neither a number nor a missing marker."""
        number = self._cast_to_number()
        markers = [
            *(("", "nan") if self.feature.domain else sorted(values.NUMERIC_MISSING_MARKERS)),
            *map(values.format_category, self.feature.missing_markers),
        ]
        is_infinite = f"ABS({number}) > 1.797693134862315e308"
        is_marker = self._build_in_predicate(markers, fold_case=True)
        return f"CASE WHEN {number} IS NULL THEN NOT {is_marker} ELSE {is_infinite} END"

    @property
    def error_expression(self) -> str:
        """An expression that aborts the query with an invalid number error for this column."""
        return self._dialect.build_error_expression(
            f"Not a plain number in {self.feature.name}: ", self._column
        )

    def iter_notation_checks(self) -> Iterator[tuple[str, str]]:
        """Yield (predicate, error expression) pairs for violations of the notation, bounds or domain."""
        feature, dialect, column = self.feature, self._dialect, self._column
        number = self.number_expression
        for bound, operator, name in zip(
            feature.bounds or (), "<>", ("Below min", "Above max"), strict=False
        ):
            if bound is not None:
                yield (
                    f"{self.ordinary_number_expression} {operator} {dialect.format_number(bound)}",
                    dialect.build_error_expression(f"{name} in {feature.name}: ", column),
                )
        if (domain := feature.domain) and domain.restricts_numbers:
            error = dialect.build_error_expression(f"Not a declared valid value in {feature.name}: ", column)
            if domain.refuse_missing:
                yield (
                    f"{number} IS NULL",
                    dialect.build_error_expression(f"Missing value in {feature.name}", "''"),
                )
            for intervals in (domain.valid_intervals, [INTEGER_RANGE] * (domain.data_type == "integer")):
                bounds = [map(dialect.format_number, interval) for interval in intervals]
                if bounds:
                    yield (
                        join_terms("AND", [f"{number} NOT BETWEEN {low} AND {high}" for low, high in bounds]),
                        error,
                    )
            if domain.data_type == "integer":
                yield f"{number} <> ROUND({number})", error
        for low, high in feature.unscaled_percent_ranges:
            tests = [f"{number} > {dialect.format_number(low)}", f"{number} < {dialect.format_number(high)}"]
            tests += [f"{number} <> {dialect.format_number(code)}" for code in feature.special_codes]
            message = f"Not a fraction in {feature.name}, which was trained on percentages: "
            yield join_terms("AND", tests), dialect.build_error_expression(message, column)
        if feature.notation and feature.notation.decimal_comma:
            text = dialect.cast_to_text(column)
            tests = [
                dialect.build_text_type_predicate(column),
                f"ABS({number}) >= 1",
                f"ABS({number}) < 1000",
                f"SUBSTR({text}, {dialect.max_function}(LENGTH({text}) - 3, 1), 1) = '.'",
            ]
            message = f"Ambiguous number in {feature.name}, which was trained with a decimal comma: "
            yield join_terms("AND", tests), dialect.build_error_expression(message, column)

    def build_predicate(self, mask: int) -> str:
        """Build the predicate that matches the atoms in `mask`. Results are cached."""
        if mask in (0, self._atoms.full_mask):
            return SQL_TRUE if mask else SQL_FALSE
        if mask not in self._predicates_by_mask:
            self._predicates_by_mask[mask] = (
                self._build_numeric_predicate(mask)
                if self.feature.is_numeric
                else self._build_categorical_predicate(mask)
            )
        return self._predicates_by_mask[mask]

    def _build_numeric_predicate(self, mask: int) -> str:
        """Build the predicate for `mask` on a numeric column, as a union of ranges."""
        number = self.number_expression
        if mask == MISSING_BIT:
            return f"{number} IS NULL"
        if mask & MISSING_BIT:
            return f"({self._build_numeric_predicate(self._atoms.full_mask & ~mask)}) IS NOT TRUE"
        ranges = []
        for low, high in compute_ranges(self._atoms, mask):
            bounds = (low, ">=", ">"), (high, "<", "<=")
            tests = [f"{number} {self._format_bound(*bound)}" for bound in bounds if math.isfinite(bound[0])]
            ranges.append(join_terms("AND", tests or [f"{number} IS NOT NULL"]))
        return join_terms("OR", ranges)

    def _format_bound(self, boundary: float, operator: str, simplified_operator: str) -> str:
        """Format a comparison with `boundary` in its shorter form: `<= 5` for `< 5.000000000000001`."""
        simplified_boundary = simplify_boundary(boundary)
        symbol = operator if simplified_boundary == boundary else simplified_operator
        return f"{symbol} {self._dialect.format_number(simplified_boundary)}"

    def _build_categorical_predicate(self, mask: int) -> str:
        """Build the predicate for `mask` on a categorical column, as a complement if it includes unseen."""
        feature = self.feature
        if mask >> feature.unseen_code + 1:
            return f"NOT ({self._build_categorical_predicate(self._atoms.full_mask & ~mask)})"
        categories = (feature.categories[code] for code in iter_set_bits(mask >> 1))
        texts_by_fold_case = {
            self._fold_case: [text for category in categories for text in _list_spellings(feature, category)]
        }
        if mask & MISSING_BIT:
            markers = [
                *([""] if feature.domain else sorted(values.COMMON_MISSING_MARKERS)),
                *map(values.format_category, feature.missing_markers),
            ]
            missing_markers = (marker for marker in markers if math.isnan(feature.encode(marker)))
            texts_by_fold_case.setdefault(not feature.domain, []).extend(missing_markers)
        predicates = [
            self._build_in_predicate(texts, fold_case)
            for fold_case, texts in texts_by_fold_case.items()
            if texts
        ]
        if not (feature.keep_case or feature.domain):
            keys = (
                values.normalize_category(text) for texts in texts_by_fold_case.values() for text in texts
            )
            if numbers := list(dict.fromkeys(filter(_NUMBER_KEY.fullmatch, keys))):
                predicates.append(self._build_trailing_zeros_predicate(numbers))
        return join_terms("OR", predicates)

    def _build_trailing_zeros_predicate(self, numbers: list[str]) -> str:
        """Build the predicate that matches `numbers` with trailing decimal zeros, as `1.00` matches `1`."""
        dialect = self._dialect
        text = dialect.cast_to_text(self._column)
        stripped_text = dialect.strip_trailing_zeros(text)
        literals = ", ".join(
            dialect.quote_string(number if "." in number else f"{number}.") for number in numbers
        )
        is_listed = f"{dialect.normalize_for_comparison(stripped_text, fold_case=False)} IN ({literals})"
        return f"({is_listed} AND LENGTH({stripped_text}) < LENGTH({text}))"

    def _build_in_predicate(self, texts: Iterable[str], fold_case: bool) -> str:
        """Build an IN predicate for `texts`, which is case-insensitive if `fold_case`."""
        dialect = self._dialect

        def format_literal(text: str) -> str:
            """Quote `text`. Non-ASCII text is lowercased by the database, to agree with the column."""
            if text.isascii() or not fold_case:
                return dialect.quote_string(text.lower() if fold_case else text)
            return f"LOWER({dialect.apply_column_collation(dialect.quote_string(text))})"

        literals = ", ".join(dict.fromkeys(map(format_literal, texts)))
        column_text = dialect.normalize_for_comparison(dialect.cast_to_text(self._column), fold_case)
        return f"{column_text} IN ({literals})"


class EncodedPredicateBuilder(ColumnPredicateBuilder):
    """Builds predicates on `column`, which holds a feature's numbers or category codes, or NULL."""

    def __init__(self, atoms: FeatureAtoms, dialect: SqlDialect, column: str) -> None:
        self.feature, self._atoms, self._dialect, self._column = atoms.feature, atoms, dialect, column
        self._predicates_by_mask = {}

    @property
    def number_expression(self) -> str:
        return self._column

    def _build_categorical_predicate(self, mask: int) -> str:
        codes = ", ".join(map(str, iter_set_bits(mask >> 1)))
        tests = [f"{self._column} IN ({codes})"] if codes else []
        return join_terms("OR", tests + [f"{self._column} IS NULL"] * (mask & MISSING_BIT))


def _list_spellings(feature: Feature, category: str) -> list[str]:
    """List the strings that can represent `category` in a column."""
    key = [] if feature.domain else [feature.get_category_key(category)]
    return feature.list_spellings(category) + key
