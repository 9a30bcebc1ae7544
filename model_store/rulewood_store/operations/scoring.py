"""Score a table with a stored version: locally, on a Dask cluster or inside the database."""

import os
from dataclasses import dataclass

from rulewood.cluster.scoring import predict_to_folder
from rulewood.data.output import Output
from rulewood.data.sources import DataSource
from rulewood.errors import OptionError
from rulewood.scoring import predict_to_file
from rulewood_store.operations.versions import load_version
from rulewood_store.registry.versions import Version
from rulewood_store.store import Store


@dataclass(frozen=True)
class BatchPredictionResult:
    """The outcome of scoring a table."""

    version: Version
    row_count: int
    output: str
    """A description of the destination, without any password."""
    warnings: list[str]


def predict_batch(
    store: Store,
    model: str,
    data: DataSource,
    *,
    output: str | os.PathLike[str],
    output_table: str | None = None,
    replace_table: bool = False,
    reasons: bool | None = None,
    in_database: bool = False,
    scheduler: str | None = None,
    **options: object,
) -> BatchPredictionResult:
    """Score every row of a table with a stored version, and write the rows with their predictions.

    Args:
        store: The model store.
        model: A reference to the version.
        data: The rows to score.
        output: A CSV, TSV, Parquet or xlsx file, or a SQL URL. With `scheduler`, a new directory.
        output_table: The table to create, if `output` is a SQL URL.
        replace_table: Whether to replace that table, if Rulewood wrote it.
        reasons: Whether to add reason codes. None adds them under a policy if they are cheap to compute.
        in_database: Whether to run a rule set as SQL in the database that holds `data`.
        scheduler: The address of a Dask scheduler, or "local".
        **options: The options for reading `data`.

    Returns:
        The version, the number of rows and the destination.

    Raises:
        OptionError: If `scheduler` is combined with `in_database`, `output_table` or `replace_table`.
        DataError: If `data` cannot be scored or `output` cannot be written.
    """
    output = os.fspath(output)
    if scheduler is not None:
        if output_table or replace_table:
            raise OptionError("`output_table` and `replace_table` do not apply with `scheduler`.")
        if in_database:
            raise OptionError("Set either `in_database=True` or `scheduler`, but not both.")
        version, loaded_model = load_version(store, model)
        summary = predict_to_folder(loaded_model, data, output, scheduler, reasons=reasons, **options)
        return BatchPredictionResult(version, summary.row_count, output, summary.warnings)

    destination = Output(output, output_table, replace_table)
    version, loaded_model = load_version(store, model)
    if not in_database:
        summary = predict_to_file(loaded_model, data, destination, reasons=reasons, **options)
    elif isinstance(data, str):
        from rulewood.exchange.in_database import predict_in_database  # The SQL dialects are slow to import.

        summary = predict_in_database(
            loaded_model, data, output, output_table, replace_table, reasons, **options
        )
    else:
        raise OptionError(f"`in_database=True` needs a SQL URL as the input, got a {type(data).__name__}.")
    return BatchPredictionResult(version, summary.row_count, str(destination), summary.warnings)
