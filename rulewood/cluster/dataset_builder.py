"""Infers the schema of a directory of partitions and builds a dataset without collecting its rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

from rulewood import progress
from rulewood.cluster import tree_growth  # noqa: F401  Registers build_fold_table for DistributedDataset.
from rulewood.cluster.column_summary import MAX_CATEGORIES
from rulewood.cluster.connection import connect_to_cluster
from rulewood.cluster.dataset import DistributedDataset, LabeledPartition, PartitionSet, SampleMask
from rulewood.cluster.derived_partitions import DerivedPartition
from rulewood.cluster.schema_inference import (
    SchemaSample,
    SchemaSampler,
    create_non_categorical_target_error,
)
from rulewood.core.dataset import Dataset
from rulewood.core.schema import FeatureKind, Schema
from rulewood.data.dataset_builder import IngestionReport, build_dataset
from rulewood.data.inference.column_options import ColumnOptions, build_column_specs
from rulewood.data.inference.column_types import contains_integer_codes
from rulewood.data.partitions import Partition, list_partitions
from rulewood.data.sources import DataSource, open_table
from rulewood.data.table import FrameTable, ReadOptions, Table
from rulewood.derivation.inference import TrainingTable
from rulewood.errors import DataError

if TYPE_CHECKING:
    from distributed import Client

_SAMPLE_ROWS, _SAMPLE_SEED = 100_000, 4


class _SampleTable(FrameTable):
    """The rows of a schema sample, with error locations that refer to the source table."""

    def __init__(self, table: Table, schema_sample: SchemaSample) -> None:
        super().__init__(schema_sample.frame, table.metadata)
        self.decimal_separator, self._source_table, self._row_indexes = (
            table.decimal_separator,
            table,
            schema_sample.row_indexes,
        )

    def format_row_location(self, row_index: int) -> str:
        return self._source_table.format_row_location(int(self._row_indexes[row_index]))


@contextmanager
def read_on_cluster(
    data: DataSource,
    target: str,
    scheduler: str,
    read_options: ReadOptions,
    column_options: ColumnOptions,
    supports_regression: bool,
    read_locally: Callable[[DataSource, str], tuple[Dataset, IngestionReport]],
) -> Iterator[tuple[Dataset, IngestionReport]]:
    """Yield a dataset of partitioned Parquet and its ingestion report, valid until the block exits.

    Args:
        data: The path of the partitions.
        target: The name of the column to predict.
        scheduler: A Dask scheduler address, or 'local'.
        read_options: How to read the table.
        column_options: The declared column types and roles.
        supports_regression: Whether the learner accepts a numeric target.
        read_locally: Reads the table instead if it has at most `_SAMPLE_ROWS` labeled rows.

    Raises:
        DataError: The target is numeric, or a feature has over `MAX_CATEGORIES` categories.
        ClusterError: The cluster is unreachable or a task failed.
    """
    partitions = list_partitions(data)
    with open_table(data, read_options) as table:
        (target,), total_row_count = (
            table.resolve_columns([target]),
            sum(partition.row_count for partition in partitions),
        )
        sample_mask = SampleMask(_SAMPLE_SEED, _SAMPLE_ROWS / max(total_row_count, 1))
        derived_table = (
            TrainingTable(table, target, column_options, supports_regression)
            if column_options.derive
            else None
        )
        specs = derived_table.specs if derived_table else build_column_specs(table, column_options)
        sampler = SchemaSampler(specs, target, sample_mask)
        with connect_to_cluster(scheduler) as client:
            with progress.track_task("Reading the partitions"):
                if derived_table:
                    partitions = _derive_partitions(client, sampler, partitions, derived_table)
                    column_options = derived_table.options
                schema_sample = _sample_table(client, sampler, partitions)
                if (labeled_row_count := sum(schema_sample.partition_row_counts)) <= _SAMPLE_ROWS:
                    dataset, ingestion_report = read_locally(data, target)
                else:
                    sample_table = _SampleTable(table, schema_sample)
                    dataset, ingestion_report = build_dataset(
                        sample_table, target, column_options, supports_regression, schema_sample.summaries
                    )
                    if derived_table:
                        ingestion_report = derived_table.extend_report(ingestion_report, dataset)
                    _validate_cardinality(dataset.schema, schema_sample.high_cardinality_columns)
                    ingestion_report.policy_columns = None  # They hold only the sample.
                    ingestion_report.row_count, ingestion_report.missing_target_count = (
                        labeled_row_count,
                        total_row_count - labeled_row_count,
                    )
                    partition_ranges = zip(
                        partitions,
                        accumulate(schema_sample.partition_row_counts, initial=0),
                        schema_sample.partition_row_counts,
                        strict=False,
                    )
                    labeled_partitions = tuple(
                        LabeledPartition(*partition_range, table.decimal_separator)
                        for partition_range in partition_ranges
                        if partition_range[-1]
                    )
                    dataset = DistributedDataset.from_partition_set(
                        PartitionSet(client, dataset.schema, labeled_partitions)
                    )
            if dataset.schema.target.is_numeric:
                raise create_non_categorical_target_error(target)
            yield dataset, ingestion_report


def _derive_partitions(
    client: "Client", sampler: SchemaSampler, partitions: list[Partition], table: TrainingTable
) -> list[Partition]:
    """Infer the derivation of `table` from a sample, and return `partitions` with its columns."""
    names = [sampler.target, *table.field_names]
    headers_by_name = dict(zip(table.source.columns, table.source.headers, strict=True))
    headers = tuple(headers_by_name[name] for name in names)
    schema_sample = _sample_table(
        client,
        replace(sampler, column_specs={name: sampler.column_specs[name] for name in names}),
        [replace(partition, headers=headers) for partition in partitions],
    )
    with table.add_error_location(schema_sample.row_indexes):
        table.fit_derivation(schema_sample.frame)
    return [
        DerivedPartition(
            **vars(partition), derivation=table.derivation, decimal_separator=table.decimal_separator
        )
        for partition in partitions
    ]


def _sample_table(client: "Client", sampler: SchemaSampler, partitions: list[Partition]) -> SchemaSample:
    """Sample `partitions`. If an integer column proves to hold codes, sample again to list its categories."""
    schema_sample: SchemaSample = sampler.sample_partitions(client, partitions).result()
    code_specs = {
        name: replace(spec, feature=replace(spec.feature, kind=FeatureKind.CATEGORY))
        for name, spec in sampler.column_specs.items()
        if not spec.has_declared_kind and contains_integer_codes(schema_sample.frame.get_column(name))
    }
    if code_specs:
        sampler = replace(sampler, column_specs={**sampler.column_specs, **code_specs})
        schema_sample = sampler.sample_partitions(client, partitions).result()
    return schema_sample


def _validate_cardinality(schema: Schema, high_cardinality_columns: set[str]) -> None:
    """Raise DataError if a categorical feature has more than `MAX_CATEGORIES` categories."""
    for feature in (*schema.features, *schema.protected):
        if feature.name in high_cardinality_columns and not feature.is_numeric and not feature.open_ended:
            raise DataError(
                f"Column {feature.name!r} has over {MAX_CATEGORIES:,} categories, which is the limit with "
                f"`scheduler`. Give `ignore={feature.name!r}`."
            )
