"""A chain of common table expressions, in which each column is computed once from earlier columns."""

import re
from typing import NamedTuple

from rulewood.errors import ModelError
from rulewood.exchange.sql.case_expressions import build_case_expression
from rulewood.exchange.sql.dialects import OPTIMIZATION_FENCE, SqlDialect

_WORD = re.compile(r"\w+")
_MAX_INLINE_LENGTH, _MAX_NAME_LENGTH = 100, 40
_MAX_COLUMN_COUNT = 1_000


class _Expression(NamedTuple):
    """SQL that is evaluated in the subquery at `stage`, from the earlier columns in `sources`."""

    sql: str
    stage: int
    sources: frozenset[str]
    step_name: str


class StagedQuery:
    """Assigns each column to the first subquery that follows the columns that it reads.

    Attributes:
        step_name: The step being translated, which names new columns and appears in errors.
    """

    def __init__(self, dialect: SqlDialect) -> None:
        self.dialect, self.step_name = dialect, "value"
        self._columns: dict[str, _Expression] = {}
        self._names_by_sql: dict[str, str] = {}
        self._checks: dict[_Expression, None] = {}

    def add_column(self, sql: str, suffix: str = "", reads_table: bool = False) -> str:
        """Return the name of a column that holds `sql`, which reads the input table if `reads_table`."""
        if sql in self._columns:
            return sql
        if sql not in self._names_by_sql:
            words = re.findall("[a-z][a-z0-9]*", f"{self.step_name[:_MAX_NAME_LENGTH]} {suffix}".lower())
            name = "_".join([*(words or ["value"]), str(len(self._columns) + 1)])
            self._columns[name], self._names_by_sql[sql] = self._create_expression(sql, reads_table), name
        return self._names_by_sql[sql]

    def add_number_column(self, sql: str, suffix: str = "", reads_table: bool = False) -> str:
        """Return the name of a column that holds `sql` as a double. See `add_column`."""
        if sql in self._columns:
            return sql
        return self.add_column(f"CAST({sql} AS {self.dialect.double_type})", suffix, reads_table)

    def shorten_number(self, sql: str) -> str:
        """Return `sql` as a double if it is short enough to repeat, and otherwise a column that holds it."""
        if len(sql) > _MAX_INLINE_LENGTH or sql in self._columns:
            return self.add_number_column(sql)
        return f"CAST({sql} AS {self.dialect.double_type})"

    def add_check(self, predicate: str, message: str, column: str, reads_table: bool = False) -> None:
        """Make the query fail with `message` and the value of `column` where `predicate` is true."""
        error = self.dialect.build_error_expression(message, column)
        sql = f"{build_case_expression([(predicate, error)], '1')} = 1"
        self._checks[self._create_expression(sql, reads_table)] = None

    def _create_expression(self, sql: str, reads_table: bool) -> _Expression:
        """Find the columns that `sql` reads. A string literal that has a column's name only keeps it live."""
        sources = frozenset(() if reads_table else self._columns.keys() & set(_WORD.findall(sql)))
        stage = 0 if reads_table else 1 + max((self._columns[name].stage for name in sources), default=0)
        if stage >= self.dialect.max_subquery_count:
            raise ModelError(
                f"SQL cannot compute {self.step_name!r}, which needs a chain of more than "
                f"{self.dialect.max_subquery_count} subqueries in this dialect."
            )
        return _Expression(sql, stage, sources, self.step_name)

    def build_with_clause(self, from_clause: str, table_check: str, results: list[str]) -> tuple[str, str]:
        """Build the subqueries that compute the columns `results` for each distinct row of inputs.

        Returns:
            The WITH clause, and the name of its last subquery.
        """
        expressions = [*map(self._columns.__getitem__, results), *self._checks]
        last_stage = max(expression.stage for expression in expressions)
        live_names, subqueries = set(results), []
        order = {name: index for index, name in enumerate(self._columns)}
        for stage in range(last_stage, -1, -1):
            names = sorted(live_names, key=order.__getitem__)
            columns = {name: self._columns[name] for name in names if self._columns[name].stage == stage}
            if len(names) > _MAX_COLUMN_COUNT:
                raise ModelError(
                    f"SQL cannot compute {self._columns[names[-1]].step_name!r}, which needs more than "
                    f"{_MAX_COLUMN_COUNT:,} columns at once."
                )
            checks = [check for check in self._checks if check.stage == stage]
            copied_names = ", ".join(name for name in names if name not in columns)
            items = [
                *filter(None, [copied_names]),
                *(f"{item.sql} AS {name}" for name, item in columns.items()),
            ]
            conditions = [*[table_check] * (not stage), *(check.sql for check in checks)]
            lines = [
                f"rulewood_{stage + 1} AS (SELECT {'' if stage else 'DISTINCT '}" + ",\n  ".join(items),
                f"FROM rulewood_{stage}" if stage else from_clause,
                *(f"{'AND' if index else 'WHERE'} {sql}" for index, sql in enumerate(conditions)),
            ]
            if stage == last_stage and self.dialect.underestimates_subqueries:
                # This adds no row, but restores the table's row estimate. The join is otherwise quadratic.
                lines.append(f"UNION ALL SELECT {', '.join(['NULL'] * len(names))} {from_clause} WHERE 0")
            subqueries.append("\n  ".join(lines) + f" {OPTIMIZATION_FENCE})")
            live_names -= columns.keys()
            live_names.update(*(expression.sources for expression in (*columns.values(), *checks)))
        return "WITH " + ",\n".join(reversed(subqueries)) + "\n", f"rulewood_{last_stage + 1}"
