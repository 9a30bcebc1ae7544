"""Scores partitioned Parquet on a cluster, writing a directory of Parquet parts."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import polars as pl

from rulewood import progress
from rulewood.cluster.connection import ClusterError, connect_to_cluster
from rulewood.cluster.tasks import broadcast_value, iter_ordered_results
from rulewood.data.output import Output, open_atomic_writer
from rulewood.data.partitions import Partition, list_partitions
from rulewood.data.passthrough import ColumnPassthrough
from rulewood.data.sources import DataSource, format_source, get_format_suffix, is_url, open_table
from rulewood.data.table import FrameTable, ReadOptions
from rulewood.errors import DataError, OptionError
from rulewood.model import Model
from rulewood.options import build_options, validate_option_names
from rulewood.scoring import (
    FlagSummary,
    ScoringSummary,
    TableScorer,
    iter_scoring_warnings,
    resolve_name_conflicts,
)


def predict_to_folder(
    model: Model,
    data: DataSource,
    output: str | os.PathLike[str],
    scheduler: str,
    reasons: bool | None = None,
    **options: object,
) -> ScoringSummary:
    """Score each partition on a cluster and write one Parquet part per partition, named in row order.

    Args:
        model: The model to score with.
        data: The path of the Parquet partitions.
        output: The directory to create. It must be absent or empty, and visible to all workers.
        scheduler: A Dask scheduler address, or 'local'.
        reasons: Whether to add reason codes, as in `predict_to_file`.
        **options: The options for reading `data`.

    Returns:
        The row count and any warnings.

    Raises:
        OptionError: An option is invalid, or `output` is a URL, a CSV, TSV or Excel path, or inside `data`.
        DataError: A column is missing or invalid, or `output` cannot be written.
        ClusterError: The cluster is unreachable, a task failed, or a worker cannot access `output`.
    """
    validate_option_names(options, [ReadOptions])
    read_options, partitions = build_options(ReadOptions, options), list_partitions(data)
    if is_url(output) or get_format_suffix(Path(output)) in (".csv", ".tsv", ".xlsx"):
        raise OptionError(
            f"With `scheduler`, `output` is a directory for Parquet parts, not {format_source(output)}."
        )
    if Path(os.path.realpath(str(data))) in Path(os.path.realpath(output)).parents:
        raise OptionError(f"`output` is {output}, inside the input, where it would be read as more rows.")
    with open_table(data, read_options) as table:  # Detect a missing column before any worker starts.
        scorer = TableScorer(model, table, reasons)
    with (
        create_atomic_directory(Path(output)) as output_directory,
        connect_to_cluster(scheduler) as client,
        progress.track_task("Scoring", len(partitions)) as advance,
    ):
        score = partial(_score_partition, output_directory, reasons, read_options.decimal)
        tasks = (partial(score, *indexed_partition) for indexed_partition in enumerate(partitions))
        renamed = dict[str, str]()
        for partition_flags, partition_renames in iter_ordered_results(
            client, tasks, broadcast_value(client, model)
        ):
            scorer.flags.merge(partition_flags)
            renamed = partition_renames
            advance(1)
        scorer.validate_ranges()
    return ScoringSummary(
        sum(partition.row_count for partition in partitions),
        list(iter_scoring_warnings(scorer.flags.row_counts, renamed)),
    )


@contextmanager
def create_atomic_directory(path: Path) -> Iterator[Path]:
    """Yield a hidden staging directory that is renamed to `path` if the block succeeds.

    Raises:
        DataError: `path` exists and is not an empty directory, or cannot be written.
    """
    target = Path(os.path.realpath(path))
    staging = target.parent / f".rulewood-{secrets.token_hex(4)}.part"
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise DataError(f"Cannot write {path}: it already exists. Remove it, or give another `output`.")
        staging.mkdir()
        if target.exists():
            shutil.copymode(target, staging)
        yield staging
        for temporary_file in staging.glob(".*"):  # Left by a worker that crashed.
            temporary_file.unlink()
        staging.replace(target)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        # Rename before deleting, so that a task that is still running cannot write more files.
        with suppress(OSError):
            shutil.rmtree(staging.rename(staging.with_suffix(".failed")))


def open_partition(
    partition: Partition, decimal_separator: str | None, model: Model, reasons: bool | None
) -> tuple[FrameTable, TableScorer]:
    """Read a partition on a worker. Return it with a scorer that uses the entire table's row numbers."""
    table = FrameTable(partition.read(), {"format": "Parquet"})
    # The evidence for a decimal comma may be in another partition, so only the `decimal` option sets it.
    table.headers, table.decimal_separator = list(partition.headers), decimal_separator or "."
    scorer = TableScorer(model, table, reasons)
    scorer.row_offset = partition.table_row_offset
    return table, scorer


def _score_partition(
    output_directory: Path,
    reasons: bool | None,
    decimal_separator: str | None,
    partition_index: int,
    partition: Partition,
    model: Model,
) -> tuple[FlagSummary, dict[str, str]]:
    """Score one partition and write its part.

    Return the summary of its flagged values, and the new names of conflicting output columns.
    """
    if not output_directory.is_dir():
        raise ClusterError(
            f"A worker cannot see {output_directory.parent}. Put `output` on a shared file system."
        )
    path = output_directory / f"part-{partition_index:06}.parquet"
    table, scorer = open_partition(partition, decimal_separator, model, reasons)
    predictions = pl.concat(map(scorer.score, table.iter_batches()))
    if partition.stored_headers == partition.headers:
        input_columns = ColumnPassthrough(table, partition.path, Output(path), ()).convert_batch(
            table.read_all()
        )
    else:
        input_columns = partition.read_stored_frame()
    renamed = resolve_name_conflicts(predictions.columns, [*table.columns, *input_columns.columns])
    with open_atomic_writer(path) as file:
        input_columns.hstack(predictions.rename(renamed)).write_parquet(file)
    return scorer.flags, renamed
