"""SQL dialects: lossless quoting, number formatting and column casts for each database."""

from collections.abc import Sequence
from decimal import Decimal

from rulewood.errors import ModelError, OptionError, format_suggestion, truncate_repr

_NUMBER_PATTERN = "'^[[:space:]]*[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)?[[:space:]]*$'"
_EXACT_INTEGER_LIMIT, _MAX_EXACT_POWER_OF_TEN, _MAX_SHIFT = 2**53, 22, 62
_MAX_TERMS_PER_GROUP = 30
OPTIMIZATION_FENCE = f"LIMIT {2**61}"
"""Excludes no row, but stops the optimizer from inlining a subquery's computed column at each use."""


class SqlDialect:
    """Standard SQL syntax, which each database's subclass overrides where it differs."""

    double_type, integer_type = "DOUBLE", "INTEGER"
    has_double_literals = True
    underestimates_subqueries = False
    """Whether the planner expects so few rows from a chain of subqueries that a join gets no index."""
    min_function, max_function = "LEAST", "GREATEST"
    length_function, position_function = "LENGTH", "INSTR"
    max_subquery_count = 240
    """The length of the longest chain of common table expressions that an export can have."""
    identifier_quote = '"'
    setup_statement: str | None = None
    """A statement to run before the query, in its transaction. It affects only performance."""

    def quote_identifier(self, name: str) -> str:
        """Quote a column or table name."""
        return (
            self.identifier_quote
            + _require_no_nul(name).replace(self.identifier_quote, self.identifier_quote * 2)
            + self.identifier_quote
        )

    def quote_table(self, name: str) -> str:
        """Quote a table name, treating a dot as the separator between schema and table."""
        return ".".join(map(self.quote_identifier, name.split(".")))

    def quote_string(self, text: str) -> str:
        """Quote `text` as a string literal."""
        return "'" + _require_no_nul(text).replace("'", "''") + "'"

    def format_number(self, number: float) -> str:
        """Format a double literal. It has an exponent, or MySQL and DuckDB would parse it as DECIMAL."""
        text = repr(float(number)).removesuffix(".0")
        return text if "e" in text else f"{text}e0"

    def format_literal(self, value: str | float | None) -> str:
        """Format None, a string, an integer or a float as a SQL literal."""
        if value is None:
            return "NULL"
        if isinstance(value, str):
            return self.quote_string(value)
        return str(value) if isinstance(value, int) else self.format_number(value)

    def cast_to_number(self, column: str) -> str:
        """Build an expression that casts `column` to a double, or to NULL for NaN and non-numeric text."""
        raise NotImplementedError

    def build_error_expression(self, message: str, column: str) -> str:
        """Build an integer expression whose evaluation fails with `message`.

        It references `column`, so that the query planner cannot evaluate it by constant folding.
        """
        return f"CAST({self.quote_string(message)} || {self.cast_to_text(column)} AS INTEGER)"

    def cast_to_text(self, column: str) -> str:
        """Build an expression that casts `column` to trimmed text, with an empty string for NULL."""
        raise NotImplementedError

    def build_text_type_predicate(self, column: str) -> str:
        """Build a predicate that is true if the value of `column` has a text type."""
        return f"LOWER(TYPEOF({column})) IN ('text', 'varchar')"

    def normalize_for_comparison(self, text: str, fold_case: bool) -> str:
        """Wrap the expression `text` so that equality ignores the collation, and case if `fold_case`."""
        return f"LOWER({text})" if fold_case else text

    def strip_trailing_zeros(self, text: str) -> str:
        """Build an expression that removes the trailing zeros of the expression `text`."""
        return f"RTRIM({text}, '0')"

    def build_character_predicate(self, text: str, character_class: str) -> str:
        """Build a predicate that is true if `text` has a character of `character_class`, such as `[a-z]`."""
        return f"REGEXP_MATCHES({text}, {self.quote_string(character_class)})"

    def apply_column_collation(self, literal: str) -> str:
        """Give `literal` the collation of `cast_to_text`, so that LOWER treats both identically."""
        return literal

    def concatenate_strings(self, texts: Sequence[str]) -> str:
        """Build an expression that concatenates the expressions in `texts`."""
        return join_terms("||", texts)

    def build_floor(self, number: str) -> str:
        """Build an expression that rounds the double `number` down."""
        return f"FLOOR({number})"

    def cast_to_exact_text(self, column: str) -> str:
        """Build an expression that casts `column` to text, keeping whitespace and NULL."""
        return self.apply_binary_collation(f"CAST({column} AS TEXT)")

    def apply_binary_collation(self, text: str) -> str:
        """Wrap the expression `text` so that it compares by code point."""
        return f'({text} COLLATE "C")'

    def build_row_key(self, columns: Sequence[str]) -> str:
        """Build text that is equal for two rows only if `columns` have the same exact values in both."""
        texts = map(self.cast_to_exact_text, columns)
        return join_terms("||", [f"COALESCE(LENGTH({text}) || ':' || {text}, '-')" for text in texts])

    def convert_to_date(self, day_number: str) -> str:
        """Build the date that is `day_number` days after 1970-01-01."""
        return f"(DATE '1970-01-01' + CAST({day_number} AS INTEGER))"

    def extract_date_part(self, part: str, day_number: str) -> str:
        """Build the "YEAR", "MONTH" or "DAY" of `day_number`, as a double."""
        return f"CAST(EXTRACT({part} FROM {self.convert_to_date(day_number)}) AS {self.double_type})"


class SqliteDialect(SqlDialect):
    """The dialect of SQLite."""

    double_type = "REAL"
    underestimates_subqueries = True
    min_function, max_function = "MIN", "MAX"

    def format_number(self, number: float) -> str:
        """Format a double as arithmetic on exact operands, as SQLite can misround a decimal's last bit."""
        numerator, denominator = float(number).as_integer_ratio()
        if abs(numerator) < 2**32 and denominator <= 16:
            return repr(float(number))
        decimal = Decimal(repr(float(number)))
        decimal_places = -int(decimal.as_tuple().exponent)
        if (
            0 <= decimal_places <= _MAX_EXACT_POWER_OF_TEN
            and abs(digits := int(decimal.scaleb(decimal_places))) < _EXACT_INTEGER_LIMIT
        ):
            return f"({digits} / 1e{decimal_places})"
        shift = denominator.bit_length() - 1 or max(abs(numerator).bit_length() - 53, 0)
        full_shift_count, remaining_shift = divmod(shift, _MAX_SHIFT)
        factors = [*[2**_MAX_SHIFT] * full_shift_count, 2**remaining_shift]
        significand, operator = (numerator, "/") if denominator > 1 else (numerator >> shift, "*")
        return f"(CAST({significand} AS REAL){''.join(f' {operator} {factor}' for factor in factors)})"

    def cast_to_number(self, column: str) -> str:
        # Text equals its NUMERIC cast only if the entire string is a number.
        return f"CASE WHEN CAST({column} AS NUMERIC) = {column} THEN CAST({column} AS REAL) END"

    def build_error_expression(self, message: str, column: str) -> str:
        return f"JSON_EXTRACT('0', {self.quote_string(f'({message}')} || {self.cast_to_text(column)} || ')')"

    def cast_to_text(self, column: str) -> str:
        return f"COALESCE(TRIM({column}, CHAR(32, 9, 10, 13, 160, 12288)), '')"

    def build_character_predicate(self, text: str, character_class: str) -> str:
        return f"{text} GLOB {self.quote_string(f'*{character_class}*')}"

    def build_floor(self, number: str) -> str:
        # SQLAlchemy's connections replace FLOOR with a function that fails on NULL and returns an integer.
        return f"-CEIL(-({number}))"

    def apply_binary_collation(self, text: str) -> str:
        return f"({text} COLLATE BINARY)"

    def build_row_key(self, columns: Sequence[str]) -> str:
        # A cast to text would round a double to 15 digits.
        return join_terms("||", [f"QUOTE({column}) || ','" for column in columns])

    def convert_to_date(self, day_number: str) -> str:
        return f"DATE({day_number} * 86400, 'unixepoch')"

    def extract_date_part(self, part: str, day_number: str) -> str:
        code = {"YEAR": "Y", "MONTH": "m", "DAY": "d"}[part]
        return f"CAST(STRFTIME('%{code}', {day_number} * 86400, 'unixepoch') AS REAL)"


class PostgresqlDialect(SqlDialect):
    """The dialect of PostgreSQL."""

    double_type = "DOUBLE PRECISION"
    position_function = "STRPOS"
    has_double_literals = False
    # JIT compilation of thousands of tests takes longer than the query.
    setup_statement = "SET LOCAL jit = off"

    def quote_string(self, text: str) -> str:
        literal = super().quote_string(text)
        return "E" + literal.replace("\\", "\\\\") if "\\" in text else literal

    def cast_to_number(self, column: str) -> str:
        return f"CASE WHEN {column}::text ~ {_NUMBER_PATTERN} THEN {column}::text::float8 END"

    def cast_to_text(self, column: str) -> str:
        return rf"""COALESCE(BTRIM({column}::text COLLATE "C", E' \t\n\r\u00a0\u3000'), '')"""

    def build_text_type_predicate(self, column: str) -> str:
        return f"PG_TYPEOF({column})::text NOT IN ('numeric', 'real', 'double precision')"

    def apply_column_collation(self, literal: str) -> str:
        return f'{literal} COLLATE "C"'

    def build_character_predicate(self, text: str, character_class: str) -> str:
        return f"{text} ~ {self.quote_string(character_class)}"


class MysqlDialect(SqlDialect):
    """The dialect of MySQL and MariaDB."""

    identifier_quote = "`"
    integer_type, length_function = "SIGNED", "CHAR_LENGTH"
    max_subquery_count = 60

    def quote_string(self, text: str) -> str:
        """Quote `text`, in hexadecimal if it is unprintable or has a backslash, which depends on sql_mode."""
        if "\\" in text or not text.isprintable():
            return f"_utf8mb4 X'{_require_no_nul(text).encode().hex()}'"
        return "_utf8mb4" + super().quote_string(text)

    def cast_to_number(self, column: str) -> str:
        # Through text, as a client reads it: widening a FLOAT of 0.7 directly would give 0.699999988.
        return f"IF({column} REGEXP {_NUMBER_PATTERN}, CONCAT({column}) + 0e0, NULL)"

    def build_error_expression(self, message: str, column: str) -> str:
        """Build an integer overflow, whose error quotes the expression. An invalid cast would only warn."""
        return f"~0 + LENGTH(CONCAT({self.quote_string(message)}, COALESCE({column}, '')))"

    def cast_to_text(self, column: str) -> str:
        text = f"CONVERT({column} USING utf8mb4)"
        return f"COALESCE(REGEXP_REPLACE({text}, '^[[:space:]]+|[[:space:]]+$', ''), '')"

    def build_text_type_predicate(self, column: str) -> str:
        return f"CHARSET({column}) <> 'binary'"

    def normalize_for_comparison(self, text: str, fold_case: bool) -> str:
        return f"CAST({super().normalize_for_comparison(text, fold_case)} AS BINARY)"

    def concatenate_strings(self, texts: Sequence[str]) -> str:
        return f"CONCAT({', '.join(texts)})"

    def strip_trailing_zeros(self, text: str) -> str:
        return f"TRIM(TRAILING '0' FROM {text})"

    def build_character_predicate(self, text: str, character_class: str) -> str:
        return f"{text} REGEXP {self.quote_string(f'(?-i){character_class}')}"

    def cast_to_exact_text(self, column: str) -> str:
        return f"CONVERT({column} USING utf8mb4)"

    def apply_binary_collation(self, text: str) -> str:
        return f"CAST({text} AS BINARY)"

    def build_row_key(self, columns: Sequence[str]) -> str:
        # A digest is short enough for the index that the join needs.
        texts = ", ".join(f"QUOTE({self.cast_to_exact_text(column)})" for column in columns)
        return f"CAST(SHA2(CONCAT_WS(',', {texts}), 256) AS BINARY(64))"

    def convert_to_date(self, day_number: str) -> str:
        return f"DATE_ADD(DATE '1970-01-01', INTERVAL {day_number} DAY)"


class DuckdbDialect(SqlDialect):
    """The dialect of DuckDB."""

    def cast_to_number(self, column: str) -> str:
        return f"NULLIF(TRY_CAST({column} AS DOUBLE), 'NaN'::DOUBLE)"

    def cast_to_text(self, column: str) -> str:
        return f"COALESCE(TRIM({column}::VARCHAR, E' \\t\\n\\r' || CHR(160) || CHR(12288)), '')"


DIALECTS = {
    "sqlite": SqliteDialect(),
    "postgresql": PostgresqlDialect(),
    "mysql": MysqlDialect(),
    "duckdb": DuckdbDialect(),
}


def get_dialect(name: str) -> SqlDialect:
    """Return the dialect called `name`. Raise OptionError if it is not in `DIALECTS`."""
    if name not in DIALECTS:
        raise OptionError(f"There is no SQL dialect {name!r}. {format_suggestion(name, DIALECTS)}")
    return DIALECTS[name]


def join_terms(operator: str, terms: Sequence[str]) -> str:
    """Join `terms` with `operator`, in parenthesized groups to stay within expression depth limits."""
    while len(terms) > _MAX_TERMS_PER_GROUP:
        starts = range(0, len(terms), _MAX_TERMS_PER_GROUP)
        terms = [join_terms(operator, terms[start : start + _MAX_TERMS_PER_GROUP]) for start in starts]
    return terms[0] if len(terms) == 1 else f"({f' {operator} '.join(terms)})"


def _require_no_nul(text: str) -> str:
    """Return `text`. Raise ModelError if it contains a NUL character."""
    if "\0" in text:
        raise ModelError(f"SQL cannot hold {truncate_repr(text)}, which has a NUL character.")
    return text
