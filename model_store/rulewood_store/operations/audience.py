"""Select a campaign audience with a stored version."""

import os
from dataclasses import dataclass

from rulewood.audience.selection import choose_audience
from rulewood.audience.summary import AudienceSummary
from rulewood.data.output import Output
from rulewood.data.sources import DataSource
from rulewood_store.operations.versions import load_version
from rulewood_store.registry.versions import Version
from rulewood_store.store import Store


@dataclass(frozen=True)
class AudienceSelectionResult:
    """The outcome of selecting an audience."""

    version: Version
    output: str
    """A description of the destination, without any password."""
    summary: AudienceSummary
    """The counts, expected responses, segments and warnings."""


def select_audience(
    store: Store,
    model: str,
    data: DataSource,
    *,
    output: str | os.PathLike[str],
    output_table: str | None = None,
    replace_table: bool = False,
    suppress: DataSource | list[DataSource] | None = None,
    **options: object,
) -> AudienceSelectionResult:
    """Rank customers by propensity with a stored version, and write those who are selected.

    Args:
        store: The model store.
        model: A reference to the version.
        data: The customers.
        output: A CSV, TSV, Parquet or xlsx file, or a SQL URL.
        output_table: The table to create, if `output` is a SQL URL.
        replace_table: Whether to replace that table, if Rulewood wrote it.
        suppress: Suppression lists, which hold the keys of customers to exclude.
        **options: The options of `rulewood.choose_audience`, such as `top`, `key` and `control`.

    Returns:
        The version, the destination and the campaign summary.

    Raises:
        OptionError: If an option is unknown or invalid.
        DataError: If `data` cannot be scored or `output` cannot be written.
    """
    destination = Output(output, output_table, replace_table)
    version, loaded_model = load_version(store, model)
    audience = choose_audience(loaded_model, data, destination, suppress, **options)
    return AudienceSelectionResult(version, str(destination), audience.summary)
