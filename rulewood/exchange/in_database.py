"""In-database scoring: no rows leave the database, and the output table is created atomically."""

import secrets
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError

from rulewood.core.column_names import ColumnResolver
from rulewood.core.ranges import OutOfRangeValues, reject_out_of_range_column
from rulewood.data.output import Output
from rulewood.data.readers.sql import open_connection
from rulewood.data.sources import is_url
from rulewood.data.table import ReadOptions
from rulewood.data.table_guard import validate_table_replacement
from rulewood.data.writers.table_marker import validate_target_table, write_marker
from rulewood.errors import DataError, OptionError
from rulewood.exchange.sql import get_dialect
from rulewood.exchange.sql.predicates import ColumnPredicateBuilder
from rulewood.exchange.sql.select import build_query
from rulewood.model import Model
from rulewood.options import build_options, validate_option_names
from rulewood.rules.atoms import FeatureAtoms
from rulewood.scoring import FLAG_DESCRIPTIONS, ScoringSummary, iter_scoring_warnings
from rulewood.utils import database

_MAX_POSTGRES_IDENTIFIER_BYTES = 63


def predict_in_database(
    model: Model,
    data: str,
    output: str,
    output_table: str | None,
    replace_table: bool = False,
    reasons: bool | None = None,
    **options: object,
) -> ScoringSummary:
    """Score a table with SQL and write the result to another table in the same database.

    Args:
        model: A rule set model, or a flow whose models are rule sets.
        data: The SQL URL of the database.
        output: The same URL as `data`.
        output_table: The table to create. It has the input columns, followed by those of `predict` without
            reasons.
        replace_table: Whether to replace `output_table`, if Rulewood wrote it.
        reasons: Must not be True, because SQL does not compute reason codes.
        **options: `table`, the name of the input table or view. No other read option applies.

    Returns:
        The row count and any warnings.

    Raises:
        OptionError: If an option does not apply, or `data` and `output` are not the same SQL URL.
        DataError: If an input is absent, `output_table` cannot be replaced, or the database reports an error.
        ModelError: If SQL cannot express the model.
    """
    validate_option_names(options, [ReadOptions])
    read_options = build_options(ReadOptions, options)
    for name, value in (vars(read_options) | {"reasons": reasons}).items():
        if value and name != "table":
            raise OptionError(f"`{name}` does not apply to `in_database=True`.")
    if not (is_url(data) and is_url(output) and read_options.table):
        raise OptionError(
            "`in_database=True` needs a SQL URL as the input, with `table`, and the same URL as `output`."
        )
    destination, url = Output(output, output_table, replace_table), database.parse_url(data)
    if database.parse_url(output) != url:
        raise OptionError("`in_database=True` needs the same URL as the input and as `output`.")
    if (database_path := database.get_sqlite_path(url)) and not database_path.is_file():
        raise DataError(f"There is no file {database_path}.")
    if replace_table:
        validate_table_replacement(destination, data, read_options, has_every_row=True)
    try:
        with open_connection(url) as connection:
            return _InDatabaseScorer(connection).score_table(
                model, read_options.table, output_table or "", replace_table
            )
    except SQLAlchemyError as error:
        raise DataError(f"Cannot score into {destination}: {database.get_driver_message(error)}.") from None


class _InDatabaseScorer:
    """Runs the scoring statements on one connection."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection, self._backend = connection, connection.dialect.name
        self._dialect = get_dialect(self._backend)

    def _execute_sql(self, statement: str) -> sa.CursorResult[*tuple[Any, ...]]:
        """Execute `statement` verbatim, without parameter substitution."""
        return self._connection.exec_driver_sql(statement, execution_options={"no_parameters": True})

    def score_table(
        self, model: Model, source_table: str, target_table: str, replace: bool
    ) -> ScoringSummary:
        """Create `target_table` from the scored rows of `source_table`, and summarize the result."""
        dialect = self._dialect
        from_clause = f"{dialect.quote_table(source_table)} AS {dialect.quote_identifier('t')}"
        input_columns = list(self._execute_sql(f"SELECT * FROM {from_clause} LIMIT 0").keys())
        query, renamed = build_query(model, dialect, source_table, input_columns)
        ColumnResolver(input_columns).resolve_columns(feature.name for feature in model.inputs)
        output_names = [renamed.get(column.name, column.name) for column in model.output_columns]
        for name in (*target_table.split("."), *output_names) if self._backend == "postgresql" else ():
            if len(name.encode()) > _MAX_POSTGRES_IDENTIFIER_BYTES:
                raise DataError(
                    f"The name {name!r} exceeds PostgreSQL's limit of {_MAX_POSTGRES_IDENTIFIER_BYTES} bytes."
                )
        self._validate_ranges(model, from_clause)
        self._create_table(target_table, query, replace)

        flag_columns = {column.name for column in model.output_columns}
        flag_names = [name for name in FLAG_DESCRIPTIONS if name in flag_columns]
        counts_sql = "".join(
            f", COUNT({dialect.quote_identifier(renamed.get(name, name))})" for name in flag_names
        )
        row_count, *flag_counts = self._execute_sql(
            f"SELECT COUNT(*){counts_sql} FROM {dialect.quote_table(target_table)}"
        ).one()
        warnings = list(iter_scoring_warnings(dict(zip(flag_names, flag_counts, strict=True)), renamed))
        if model.policy and model.policy.has_decisions:
            warnings.append("Scoring in the database gives decisions without their reasons.")
        return ScoringSummary(row_count, warnings)

    def _validate_ranges(self, model: Model, from_clause: str) -> None:
        """Raise FieldError if a column is entirely out of range.

        Each query stops at the first value in range. It also tests the later columns, so that one query
        usually suffices.
        """
        optional_fields = model.compiled_flow.optional_fields if model.compiled_flow else {}
        builders = [
            ColumnPredicateBuilder(FeatureAtoms(feature, ()), self._dialect, "t")
            for feature in model.inputs
            if feature.can_be_out_of_range and feature.name not in optional_fields
        ]
        while builders:
            tests = [f"NOT ({builder.out_of_range_predicate})" for builder in builders]
            is_in_range = self._execute_sql(
                f"SELECT {', '.join(tests)} FROM {from_clause} WHERE {tests[0]} LIMIT 1"
            ).first()
            if is_in_range:
                builders = [builder for builder, flag in zip(builders, is_in_range, strict=True) if not flag]
                continue
            builder = builders.pop(0)
            number = builder.ordinary_number_expression
            values = self._execute_sql(
                f"SELECT COUNT({number}), MIN({number}), MAX({number}) FROM {from_clause}"
            ).one()
            reject_out_of_range_column(builder.feature, OutOfRangeValues(*values))

    def _create_table(self, target_table: str, select: str, replace: bool) -> None:
        """Create `target_table` from `select`, through a staging table because `select` may read it."""
        connection, dialect, execute = self._connection, self._dialect, self._execute_sql
        schema, dot, table_name = target_table.rpartition(".")
        validate_target_table(connection, target_table, replace)  # Fail before scoring.
        quoted_target = dialect.quote_table(target_table)
        staging_name, backup_name = (f"rulewood_staging_{secrets.token_hex(4)}" for _ in range(2))
        staging_table, backup_table = (
            dialect.quote_table(f"{schema}{dot}{name}") for name in (staging_name, backup_name)
        )
        if dialect.setup_statement:
            execute(dialect.setup_statement)
        if self._backend == "mysql":  # MySQL cannot roll back CREATE or DROP, but RENAME is atomic.
            try:
                execute(f"CREATE TABLE {staging_table} AS {select}")
                write_marker(connection, schema, staging_name, table_name)
                exists = validate_target_table(connection, target_table, replace)
                backup_rename = f"{quoted_target} TO {backup_table}, " if exists else ""
                execute(f"RENAME TABLE {backup_rename}{staging_table} TO {quoted_target}")
            finally:
                connection.rollback()
                execute(f"DROP TABLE IF EXISTS {staging_table}, {backup_table}")
            return
        if self._backend == "sqlite":  # Keep the drop and rename from affecting other tables and views.
            for setting in ("foreign_keys = OFF", "legacy_alter_table = ON", "cache_spill = ON"):
                execute(f"PRAGMA {setting}")
            execute("BEGIN IMMEDIATE")
        execute(f"CREATE TABLE {staging_table} AS {select}")
        if validate_target_table(connection, target_table, replace):
            execute(f"DROP TABLE {quoted_target}")
        execute(f"ALTER TABLE {staging_table} RENAME TO {dialect.quote_identifier(table_name)}")
        write_marker(connection, schema, table_name, table_name)
        connection.commit()
