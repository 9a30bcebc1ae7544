"""Compare the decisions of two stored versions."""

import os
from dataclasses import dataclass

from rulewood.audit.diff_regions import ModelDiff
from rulewood.audit.model_diff import diff, supports_region_diff
from rulewood.audit.swap_analysis import SwapReport, compute_swaps, format_skipped_versions_warning
from rulewood.data.output import Output
from rulewood.data.overwrite_guard import validate_no_source_overwrite
from rulewood.data.sources import DataSource, open_table
from rulewood.data.table import ReadOptions
from rulewood.errors import OptionError
from rulewood.model import Model
from rulewood.options import build_options, validate_option_names
from rulewood.rules.analysis.region_search import DEFAULT_SEARCH_BUDGET
from rulewood.scoring import list_required_columns
from rulewood_store.operations.notices import add_error_notes
from rulewood_store.operations.versions import load_version
from rulewood_store.registry.versions import Version
from rulewood_store.store import Store

DEFAULT_REGION_LIMIT = 20


@dataclass(frozen=True)
class VersionDiffResult:
    """The differences between two versions."""

    old_version: Version
    new_version: Version
    region_diff: ModelDiff | None
    """The input regions that are decided differently. None if the models can only be compared on rows."""
    swap_analysis: SwapReport | None
    """The rows that are decided differently. None without `data` or `logged`."""
    warnings: list[str]


def diff_versions(
    store: Store,
    old: str,
    new: str,
    *,
    data: DataSource | None = None,
    logged: bool = False,
    output: str | os.PathLike[str] | None = None,
    output_table: str | None = None,
    replace_table: bool = False,
    limit: int = DEFAULT_REGION_LIMIT,
    budget: int = DEFAULT_SEARCH_BUDGET,
    **options: object,
) -> VersionDiffResult:
    """Find where two versions decide differently: as exact regions for rule sets, and on rows for any model.

    Args:
        store: The model store.
        old: A reference to the baseline version.
        new: A reference to the version to compare with it.
        data: The rows on which to count swap-ins and swap-outs.
        logged: Whether to count them on the logged decisions of the baseline's model instead.
        output: A file or SQL URL for the rows whose decision changes.
        output_table: The table to create, if `output` is a SQL URL.
        replace_table: Whether to replace that table if it exists.
        limit: The maximum number of regions to return.
        budget: The maximum number of search steps, after which the regions are incomplete.
        **options: The options for reading `data`.

    Returns:
        The two versions, the regions and the swap analysis.

    Raises:
        OptionError: If both `data` and `logged` are set, or `output` is set with neither.
        ModelError: If no rows are given and the models cannot be compared by regions.
    """
    validate_option_names(options, [ReadOptions])
    row_source_count = (data is not None) + logged
    if row_source_count > 1 or (output and not row_source_count):
        raise OptionError("Set either `data` or `logged=True`, but not both, to select the rows to compare.")
    if output_table and not output:
        raise OptionError("`output_table` needs a SQL URL as `output`.")
    destination = Output(output, output_table, replace_table, is_private=logged) if output else None
    (old_version, old_model), (new_version, new_model) = load_version(store, old), load_version(store, new)
    swap_analysis, warnings = None, []
    if bool(old_model.policy) != bool(new_model.policy):
        has_flow = old_model.is_flow or new_model.is_flow
        consequence = "rows are compared only by approval" if has_flow else "the comparison ignores it"
        warnings.append(f"Only {old if old_model.policy else new} has a policy, so {consequence}.")
    with add_error_notes(warnings):
        if data is not None:
            read_options = build_options(ReadOptions, options)
            input_names = [*list_required_columns(old_model), *list_required_columns(new_model)]
            with open_table(data, read_options, expected_columns=input_names) as table:
                if destination:
                    validate_no_source_overwrite(destination, [(data, read_options)])
                swap_analysis = compute_swaps(old_model, new_model, [table], destination)
        elif logged:
            swap_analysis, log_warnings = count_logged_swaps(
                store, old_version.name, old_model, new_model, output=destination
            )
            warnings += log_warnings
        is_rows_only = swap_analysis is not None and not supports_region_diff(old_model, new_model)
        region_diff = None if is_rows_only else diff(old_model, new_model, limit, budget)
    return VersionDiffResult(old_version, new_version, region_diff, swap_analysis, warnings)


def count_logged_swaps(
    store: Store,
    name: str,
    old_model: Model,
    new_model: Model,
    *,
    limit: int | None = None,
    output: Output | None = None,
) -> tuple[SwapReport, list[str]]:
    """Score a model's logged requests with two loaded models, and count the decisions that change.

    Args:
        store: The model store.
        name: The model name whose decision log is read.
        old_model: The baseline.
        new_model: The model to compare with it.
        limit: The maximum number of decisions to read, latest first.
        output: The destination for the rows whose decision changes.

    Returns:
        The swap analysis, and a warning if some versions were skipped because they logged too few fields.

    Raises:
        DataError: If a model cannot score the logged records.
    """
    frames = store.decisions.frames(name, most=limit).require_model_inputs(old_model, new_model)
    swap_analysis = compute_swaps(old_model, new_model, frames, output)
    skipped_versions = frames.skipped_versions
    return swap_analysis, [format_skipped_versions_warning(skipped_versions)] if skipped_versions else []
