"""Generates the SELECT statement that reproduces an audience inside a database."""

import polars as pl

from rulewood.audience.key_hash import HASH_MODULUS, KeyHasher
from rulewood.audience.top_k import BatchSelector, get_ranking_key
from rulewood.core.output_columns import format_probability_column
from rulewood.errors import OptionError
from rulewood.exchange.computed_steps import has_computed_steps
from rulewood.exchange.sql import column_expressions, get_dialect, number_check
from rulewood.exchange.sql.dialects import OPTIMIZATION_FENCE
from rulewood.exchange.sql.flow_query import build_flow_query
from rulewood.model import Model
from rulewood.policy.definition import DECLINE

# By dialect: the code point at a 1-based index of a string, as a 64-bit integer, or 0 past its end.
_CODE_POINT_SQL = {
    "sqlite": "COALESCE(UNICODE(SUBSTR({}, {}, 1)), 0)",
    "postgresql": "ASCII(SUBSTR({}, {}, 1))::bigint",
    "mysql": "ORD(CONVERT(SUBSTR({}, {}, 1) USING utf32))",
    "duckdb": "ASCII(SUBSTR({}, {}, 1))::BIGINT",
}


def validate_key_dtype(keys: pl.Series) -> None:
    """Raise OptionError unless `keys` holds text or integers, which SQL casts to the same text as Polars."""
    is_integer_decimal = isinstance(dtype := keys.dtype, pl.Decimal) and not dtype.scale
    if not (
        is_integer_decimal or dtype.is_integer() or isinstance(dtype, pl.String | pl.Categorical | pl.Enum)
    ):
        raise OptionError(f"`sql` needs a key of text or integers, and {keys.name!r} is neither.")


def build_scoring_sql(model: Model, dialect: str, table: str) -> tuple[str, dict[str, str], str]:
    """Translate `model` for the input `table`, whose alias is `t`. Raise ModelError if SQL cannot express it.

    Returns:
        The start of a WITH clause, the SQL of each output column, and the FROM and WHERE clauses.
    """
    writer = get_dialect(dialect)
    from_clause = f"FROM {writer.quote_table(table)} AS {writer.quote_identifier('t')}"
    if not has_computed_steps(model):
        return (
            "WITH ",
            column_expressions(model, dialect),
            f"{from_clause} WHERE {number_check(model, dialect)}",
        )
    with_clause, expressions, join_clause = build_flow_query(model, writer, from_clause)
    return f"{with_clause.rstrip()},\n", expressions, f"{from_clause} {join_clause} WHERE 1 = 1"


def build_audience_query(
    selector: BatchSelector,
    dialect: str,
    table: str,
    key: str,
    output_names: dict[str, str],
    max_key_length: int,
    audience_size: int,
) -> str:
    """Return a query for each selected customer's key, propensity and group, in audience order.

    `output_names` maps 'propensity' and, with a control group, 'group' to their output column names.
    """
    model, options, writer = selector.model, selector.options, get_dialect(dialect)
    quote = writer.quote_identifier
    with_prefix, expressions, source_clauses = build_scoring_sql(model, dialect, table)
    column, sign = get_ranking_key(model)
    probability_sql, ranks_by_points = (
        expressions[format_probability_column(model.schema.positive)],
        column == "score",
    )
    order_by = ("points" if ranks_by_points else "probability") + (" DESC" if sign < 0 else "")
    key_sql = f"{quote('t')}.{quote(key)}"
    exact_key_sql = writer.normalize_for_comparison("key_text", fold_case=False)
    code_points = [_CODE_POINT_SQL[dialect].format("key_text", index + 1) for index in range(max_key_length)]
    select_items = [f"customer AS {quote(key)}", f"probability AS {quote(output_names['propensity'])}"]
    sums = [f"{KeyHasher(options.seed, 'ties').build_weighted_sum_sql(code_points)} AS tie"]
    if options.control:
        sums.append(f"{KeyHasher(options.seed, 'control').build_weighted_sum_sql(code_points)} AS lot")
        is_control_sql = f"{KeyHasher.build_hash_sql('d.lot')} < {compute_control_threshold(options.control)}"
        select_items.append(
            f"CASE WHEN {is_control_sql} THEN 'control' ELSE 'contact' END AS {quote(output_names['group'])}"
        )
    suppressed_keys_sql = ", ".join(map(writer.quote_string, selector.suppression.keys.unique().sort()))
    eligibility_sql = (
        f" AND {expressions['decision']} <> {writer.quote_string(DECLINE)}" if model.policy else ""
    )
    lines = [
        *([f"/* For many rules, first run {writer.setup_statement} */"] if writer.setup_statement else []),
        f"{with_prefix}rulewood_scored AS (SELECT {key_sql} AS customer, "
        f"{writer.cast_to_text(key_sql)} AS key_text,",
        f"  {probability_sql} AS probability"
        + (f",\n  {expressions[column]} AS points" if ranks_by_points else ""),
        f"  {source_clauses}{eligibility_sql} {OPTIMIZATION_FENCE}),",
        "rulewood_ranked AS (SELECT customer, key_text, probability,",
        f"  RANK() OVER (ORDER BY {order_by}) AS standing",
        "  FROM rulewood_scored"
        + (f" WHERE {exact_key_sql} NOT IN ({suppressed_keys_sql}))," if suppressed_keys_sql else "),"),
        f"rulewood_drawn AS (SELECT customer, probability, standing, {exact_key_sql} AS exact_key,",
        "  " + ",\n  ".join(sums),
        f"  FROM rulewood_ranked WHERE standing <= {audience_size} {OPTIMIZATION_FENCE})",
        f"SELECT {', '.join(select_items)}",
        "FROM rulewood_drawn AS d",
        f"ORDER BY d.standing, {KeyHasher.build_hash_sql('d.tie')}, d.exact_key",
        f"LIMIT {audience_size}",
    ]
    return "\n".join(lines) + "\n"


def compute_control_threshold(control_fraction: float) -> int:
    """Return the key hash below which a customer is in the control group."""
    return round(control_fraction * HASH_MODULUS)
