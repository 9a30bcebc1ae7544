"""Export of a rule set as SQL that reproduces `predict` inside a database."""

from rulewood.exchange.sql.dialects import DIALECTS, SqlDialect, get_dialect
from rulewood.exchange.sql.select import column_expressions, number_check, to_sql

__all__ = ["DIALECTS", "SqlDialect", "column_expressions", "get_dialect", "number_check", "to_sql"]
