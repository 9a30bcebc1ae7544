"""Format the differences between two versions."""

from dataclasses import asdict

from rulewood.audit.diff_regions import ModelDiff
from rulewood.rules.conditions import Condition, Interval
from rulewood_cli.output.swaps import print_swaps, serialize_swaps
from rulewood_cli.output.terminal import JsonObject, format_record, print_message, print_warning
from rulewood_cli.parameters.flags import format_library_text
from rulewood_store.operations import VersionDiffResult


def serialize_version_diff(result: VersionDiffResult) -> JsonObject:
    """Return the JSON of `diff`."""
    return {
        "before": str(result.old_version),
        "after": str(result.new_version),
        "regions": _serialize_regions(result.region_diff) if result.region_diff else None,
        "swaps": serialize_swaps(result.swap_analysis) if result.swap_analysis else None,
        **_serialize_changes(result.region_diff),
    }


def print_version_diff(result: VersionDiffResult) -> None:
    """Print the regions that differ and the swap analysis, whichever were computed."""
    if result.region_diff:
        _print_regions(result.region_diff)
    if result.swap_analysis:
        print_swaps(result.swap_analysis)


def _serialize_changes(region_diff: ModelDiff | None) -> JsonObject:
    """Return the keys that only a comparison of flows has."""
    if region_diff is None or region_diff.changes is None:
        return {}
    example = region_diff.example
    return {
        "changes": list(map(asdict, region_diff.changes)),
        "notes": list(map(format_library_text, region_diff.notes)),
        "example": {"before": example.before, "after": example.after, "record": example.example}
        if example
        else None,
    }


def _serialize_regions(region_diff: ModelDiff) -> JsonObject:
    return {
        "compared": region_diff.compared_output,
        "complete": region_diff.is_complete,
        "count": region_diff.region_count,
        "regions": [
            {
                "text": region.text,
                "before": region.before,
                "after": region.after,
                "example": region.example,
                "conditions": list(map(_serialize_condition, region.conditions)),
                **({} if region.is_confirmed else {"undecided": True}),
            }
            for region in region_diff.regions
        ],
    }


def _serialize_condition(condition: Condition) -> JsonObject:
    if isinstance(condition, Interval):
        return {
            "feature": condition.feature,
            "low": condition.low,
            "high": condition.high,
            "low_closed": condition.low_closed,
            "high_closed": condition.high_closed,
            "missing": condition.matches_missing,
            "codes": condition.special_codes,
        }
    return {
        "feature": condition.feature,
        "values": condition.values,
        "negated": condition.negated,
        "missing": condition.matches_missing,
    }


def _print_regions(region_diff: ModelDiff) -> None:
    region_count, listed_count = region_diff.region_count, len(region_diff.regions)
    if region_diff.changes:
        _print_changes(region_diff)
    elif not region_diff.is_complete:
        print_warning("Undecided: the search exceeded --budget, so there may be more regions than these.")
    elif not region_count:
        print_message(f"The {region_diff.compared_output} is the same for every input.")
    if region_count:
        subject = "A table or a rule" if region_diff.changes else f"The {region_diff.compared_output}"
        summary = f"{subject} differs in {region_count:,} region{'s' * (region_count > 1)}."
        if region_count > listed_count:
            summary += f" These are the simplest {listed_count}."
        print_message(f"{summary}\n")
    for region in region_diff.regions:
        print_message(region.text)
        witness = (
            format_record(region.example) if region.is_confirmed else "Undecided: no record was found here."
        )
        print_message(f"    {witness}\n", "dim")
    if example := region_diff.example:
        print_message(f"An example of a different answer: {example.text}")
        print_message(f"    {format_record(example.example)}\n", "dim")
    for note in region_diff.notes:
        print_message(format_library_text(note))


def _print_changes(region_diff: ModelDiff) -> None:
    for change in region_diff.changes or ():
        print_message(f"{change.kind} {change.name}", "bold")
        for sign, text in ("-", change.before), ("+", change.after):
            if text is not None:
                print_message(f"  {sign} {text}")
    print_message()
    if not region_diff.is_complete:
        print_message("Undecided: the answers may differ for records that no region below describes.\n")
    elif not region_diff.region_count:
        print_message("The changed tables give the same result for every input.")
