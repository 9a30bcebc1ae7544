import polars as pl

from rulewood.exchange.sql import DIALECTS, to_sql


def execute_export(database, model, frame):
    """Load `frame` into the table `loans`, and run the export of `model`, ordered by the first column."""
    dialect, cursor = database
    quote = DIALECTS[dialect].quote_identifier
    text_type = "VARCHAR(99) CHARACTER SET utf8mb4" if dialect == "mysql" else "TEXT"
    columns = (
        f"{quote(series.name)} {text_type if series.dtype == pl.String else 'DOUBLE PRECISION'}"
        for series in frame
    )
    cursor.execute("DROP TABLE IF EXISTS loans")
    cursor.execute(f"CREATE TABLE loans ({', '.join(columns)})")
    rows = (frame.fill_nan(None) if dialect == "mysql" else frame).rows()
    placeholders = f"({', '.join(['?' if dialect in ('sqlite', 'duckdb') else '%s'] * frame.width)})"
    cursor.execute(
        f"INSERT INTO loans VALUES {', '.join([placeholders] * len(rows))}",
        [value for row in rows for value in row],
    )
    if setup_statement := DIALECTS[dialect].setup_statement:
        cursor.execute(setup_statement)
    cursor.execute(to_sql(model, dialect, "loans") + " ORDER BY 1")
