"""`choose_audience`: score a table and select the customers to contact."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from rulewood import progress
from rulewood.audience.eligibility import build_eligibility_model
from rulewood.audience.key_hash import KeyHasher
from rulewood.audience.keys import DuplicateKeyDetector, normalize_keys
from rulewood.audience.options import AudienceOptions
from rulewood.audience.propensity import get_ranking_error
from rulewood.audience.query import (
    build_audience_query,
    build_scoring_sql,
    compute_control_threshold,
    validate_key_dtype,
)
from rulewood.audience.report import render_audience_page
from rulewood.audience.segments import build_segments
from rulewood.audience.summary import AudienceSummary, summarize_audience
from rulewood.audience.suppression import SuppressionList
from rulewood.audience.top_k import BatchSelector, CandidateSet
from rulewood.cluster.connection import ClusterOptions, connect_to_cluster
from rulewood.cluster.scoring import open_partition
from rulewood.cluster.tasks import broadcast_value, iter_ordered_results
from rulewood.data.output import Output, open_atomic_writer
from rulewood.data.overwrite_guard import validate_no_source_overwrite, validate_not_input
from rulewood.data.partitions import Partition, list_partitions
from rulewood.data.passthrough import ColumnPassthrough
from rulewood.data.sources import DataSource, is_url, open_table
from rulewood.data.table import ReadOptions, Table
from rulewood.errors import ModelError, OptionError
from rulewood.model import Model
from rulewood.options import build_options, option, validate_option_names
from rulewood.reports.rendering import open_page_writer
from rulewood.scoring import TableScorer, list_required_columns, resolve_name_conflicts
from rulewood.utils.database import get_backend_name, parse_url


@dataclass(frozen=True)
class AudienceFileOptions:
    """Additional outputs."""

    report: str | None = option(None, "An HTML file for the metrics, the segments and a gains chart.")
    sql: str | None = option(None, "A .sql file for the query that selects the same customers. Needs `key`.")
    dialect: str | None = option(
        None, "For `sql`: sqlite, postgresql, mysql or duckdb. Default: the data's database, or sqlite."
    )
    sql_table: str | None = option(None, "For `sql`: the table to query. Default: `table`, or else 'data'.")


AUDIENCE_OPTION_GROUPS = (AudienceOptions, AudienceFileOptions, ReadOptions, ClusterOptions)


@dataclass(frozen=True)
class Audience:
    """The result of `choose_audience`."""

    people: pl.DataFrame
    """The selected rows by descending propensity, with a `propensity` column and, with `control`, a `group`.
    """
    summary: AudienceSummary
    """The counts, expected responses, segments and warnings."""


def choose_audience(
    model: Model,
    data: DataSource,
    output: Output | str | os.PathLike[str] | None = None,
    suppress: DataSource | list[DataSource] | None = None,
    **options: object,
) -> Audience:
    """Select the customers who are most likely to respond to a campaign.

    Rows are ranked by the probability of the model's positive class, and ties are broken by a seeded hash of
    the key. A customer whom a policy rule declines or refers is never selected, and the policy's bands are
    ignored. The table is scored in batches.

    Args:
        model: A classifier with a declared positive class, which is the response.
        data: The customers: a data frame, a file or directory path, or a database URL.
        output: A destination to also write the selected rows to.
        suppress: One or more files or data frames whose `key` column lists customers to exclude.
        **options: The audience size (`top`, `share`, or `cost` with `value`), `key`, `suppress_table`,
            `control`, `seed`, `report`, `sql`, `dialect`, `sql_table`, `scheduler`, and the options for
            reading `data`.

    Returns:
        An `Audience` with the selected rows in `people` and the expected results in `summary`.

    Raises:
        OptionError: An option is unknown, out of range or conflicts with another.
        ModelError: The model is a flow or has no positive class, its probabilities may not match the base
            rate, or `sql` is set and the model cannot be expressed in SQL.
        DataError: A table cannot be read or written, a key is missing or duplicated, or a suppression list
            formats a key differently from `data`.
    """
    validate_option_names(options, AUDIENCE_OPTION_GROUPS)
    audience_options, file_options = (
        build_options(AudienceOptions, options),
        build_options(AudienceFileOptions, options),
    )
    read_options, scheduler = (
        build_options(ReadOptions, options),
        build_options(ClusterOptions, options).scheduler,
    )
    output = output if output is None or isinstance(output, Output) else Output(output)
    if model.is_flow:
        raise ModelError(
            "A flow cannot choose an audience, because it has no probability of its own to rank by. "
            "Use the response model, with the flow's rules as its policy."
        )
    model = build_eligibility_model(model)
    dialect = file_options.dialect or (get_backend_name(parse_url(str(data))) if is_url(data) else "sqlite")
    _validate_request(model, audience_options, file_options, dialect)
    suppression_sources = _list_suppression_sources(suppress, audience_options, data)
    suppression = SuppressionList(suppression_sources, audience_options.key or "")
    warnings = [*suppression.warnings]
    input_sources = [data, *(source for source, _ in suppression_sources)]
    _validate_output_paths(
        [output.path if output else None, file_options.report, file_options.sql], input_sources
    )
    with ExitStack() as stack:
        write_page = stack.enter_context(open_page_writer(file_options.report, input_sources))
        sql_file = (
            stack.enter_context(open_atomic_writer(Path(file_options.sql))) if file_options.sql else None
        )
        table = stack.enter_context(
            open_table(data, read_options, expected_columns=list_required_columns(model))
        )
        if output:
            validate_no_source_overwrite(output, [(data, read_options), *suppression_sources])
        key = table.resolve_columns([audience_options.key])[0] if audience_options.key else ""
        if sql_file:
            validate_key_dtype(next(table.iter_batches()).get_column(key))
        partitions = list_partitions(data) if scheduler else []
        row_counts = (
            (partition.row_count for partition in partitions) if scheduler else map(len, table.iter_batches())
        )
        selector = BatchSelector(
            model,
            audience_options,
            suppression,
            audience_options.compute_audience_size(sum(row_counts) if audience_options.share else 0),
        )
        duplicate_detector = DuplicateKeyDetector(stack)
        candidates = _collect_candidates(selector, duplicate_detector, table, partitions, scheduler)
        selected = candidates.top_rows.to_frame()[
            : audience_options.compute_audience_size(int(candidates.propensity_histogram[0].sum()))
        ]
        if key:
            duplicate_detector.validate_unique_keys(
                key, (batch.get_column(key) for batch in table.iter_batches())
            )
            # The query may select any customer later, when the table's values have changed.
            key_batches = (
                (normalize_keys(batch.get_column(key)) for batch in table.iter_batches())
                if sql_file
                else [selected["key"]]
            )
            suppression.validate_key_formats(
                key_batches, pl.concat(candidates.suppressed_keys), duplicate_detector.key_bounds
            )
        selected = selected.with_columns(group=_assign_groups(selected["key"], audience_options))

        output_names = {
            name: name for name in (["propensity", "group"] if audience_options.control else ["propensity"])
        }
        output_names |= (renamed := resolve_name_conflicts(list(output_names), table.columns))
        warnings += (
            f"The input has a column {old!r}, so the output column is named {new!r}."
            for old, new in renamed.items()
        )
        warnings += _iter_warnings(selector, candidates, selected.height)
        segments = build_segments(model, table, selected, candidates.sample)
        summary = summarize_audience(candidates, selected, audience_options, segments, warnings)
        if write_page:
            write_page(render_audience_page(summary, model.schema))
        if sql_file:
            source = file_options.sql_table or read_options.table or "data"
            query = build_audience_query(
                selector,
                dialect,
                source,
                key,
                output_names,
                duplicate_detector.max_key_length,
                selected.height,
            )
            sql_file.write(query.encode())
        input_columns, added_columns = (
            selected["row"].struct.unnest(),
            selected.select(**{new: old for old, new in output_names.items()}),
        )
        if output:
            passthrough = ColumnPassthrough(
                table, data, output, [feature.name for feature in model.schema.features if feature.is_numeric]
            )
            output.write([passthrough.convert_batch(input_columns).hstack(added_columns)], passthrough.style)
    return Audience(input_columns.hstack(added_columns), summary)


def _validate_request(
    model: Model, audience_options: AudienceOptions, file_options: AudienceFileOptions, dialect: str
) -> None:
    """Raise ModelError if `model` cannot rank customers, or OptionError if the SQL options conflict."""
    if model.schema.positive is None:
        raise ModelError("An audience needs to know which class is a response. Train with `favorable`.")
    if ranking_error := get_ranking_error(model):
        raise ModelError(f"This model cannot choose an audience, as {ranking_error}.")
    if not file_options.sql:
        if file_options.dialect or file_options.sql_table:
            raise OptionError("`dialect` and `sql_table` apply only with `sql`.")
        return
    if not audience_options.key:
        raise OptionError("`sql` needs `key` to break ties as the list does.")
    if Path(file_options.sql).suffix.lower() != ".sql":  # Prevents a mistyped path from overwriting the data.
        raise OptionError(f"Cannot write {file_options.sql}: the name must end in .sql.")
    build_scoring_sql(model, dialect, "data")  # Fail before scoring if SQL cannot express the model.


def _validate_output_paths(paths: Sequence[str | Path | None], sources: Sequence[DataSource]) -> None:
    """Raise OptionError if one of `paths` is one of `sources`, or two of them are the same file."""
    real_paths = [os.path.realpath(path) for path in paths if path]
    if len(set(real_paths)) < len(real_paths):
        raise OptionError("`output`, `report` and `sql` must be different files.")
    for path in filter(None, paths):
        validate_not_input(path, sources)


def _list_suppression_sources(
    suppress: DataSource | list[DataSource] | None, audience_options: AudienceOptions, data: DataSource
) -> list[tuple[DataSource, ReadOptions]]:
    """Return the source and read options of each suppression file and table."""
    files = [] if suppress is None else suppress if isinstance(suppress, list) else [suppress]
    if any(map(is_url, files)) or (audience_options.suppress_table and not is_url(data)):
        raise OptionError("`suppress` takes a file, and `suppress_table` a table in the data's database.")
    if (files or audience_options.suppress_table) and not audience_options.key:
        raise OptionError("A suppression list needs `key`.")
    tables = [(data, ReadOptions(table=name)) for name in audience_options.suppress_table]
    return [*((file, ReadOptions()) for file in files), *tables]


def _assign_groups(keys: pl.Series, audience_options: AudienceOptions) -> pl.Series:
    """Return 'contact' or 'control' for each key."""
    # Without a key column, identical rows have the same hash. Number them to assign them independently.
    if audience_options.control and not audience_options.key:
        occurrence_indexes = keys.to_frame().select(pl.int_range(pl.len()).over("key")).to_series()
        keys += "/" + occurrence_indexes.cast(pl.String)
    is_control = KeyHasher(audience_options.seed, "control").hash_keys(keys) < compute_control_threshold(
        audience_options.control
    )
    return pl.Series(["contact", "control"]).gather(is_control.astype(np.uint32))


def _iter_warnings(selector: BatchSelector, candidates: CandidateSet, selected_count: int) -> Iterator[str]:
    """Yield warnings for flagged values, an unmatched suppression list or an undersized audience."""
    if candidates.flags:
        yield from candidates.flags.list_warnings()
    if len(selector.suppression.keys) and not any(map(len, candidates.suppressed_keys)):
        yield "No key on the suppression list is in the data. Check that both spell their keys alike."
    if selected_count < (selector.options.top or 1):
        yield f"Only {selected_count:,} rows qualify." if selected_count else "No row qualifies."


def _collect_candidates(
    selector: BatchSelector,
    duplicate_detector: DuplicateKeyDetector,
    table: Table,
    partitions: Sequence[Partition],
    scheduler: str | None,
) -> CandidateSet:
    """Score every row, locally or on a cluster, and merge the candidates of all batches."""
    scorer, candidates = TableScorer(selector.model, table), selector.create_candidate_set()
    with ExitStack() as stack:
        if scheduler:
            client = stack.enter_context(connect_to_cluster(scheduler))
            tasks = (
                partial(
                    _select_partition_candidates,
                    partition,
                    table.decimal_separator,
                    candidates.top_rows.threshold,
                )
                for partition in partitions
            )
            batch_results = iter_ordered_results(client, tasks, broadcast_value(client, selector))
        else:
            batch_results = (
                selector.select_candidates(table, scorer, batch, candidates.top_rows.threshold)
                for batch in table.iter_batches()
            )
        advance = stack.enter_context(progress.track_task("Scoring"))
        for batch_candidates, keys in batch_results:
            candidates.merge(batch_candidates)
            if scheduler and batch_candidates.flags:  # Each partition has its own scorer.
                scorer.flags.merge(batch_candidates.flags)
            duplicate_detector.add(keys)
            advance(batch_candidates.row_count)
    scorer.validate_ranges()
    candidates.flags = scorer.flags
    return candidates


def _select_partition_candidates(
    partition: Partition, decimal_separator: str | None, rank_threshold: float, selector: BatchSelector
) -> tuple[CandidateSet, pl.Series]:
    """Run `BatchSelector.select_candidates` on one partition, on a worker."""
    table, scorer = open_partition(partition, decimal_separator, selector.model, reasons=False)
    return selector.select_candidates(table, scorer, table.read_all(), rank_threshold)
