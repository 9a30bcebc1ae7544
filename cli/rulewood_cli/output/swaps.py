"""Format a swap analysis: the rows that two models decide differently."""

from rulewood.audit.swap_analysis import SwapReport
from rulewood.errors import format_list
from rulewood_cli.output.terminal import JsonObject, print_message, print_table, print_warning


def serialize_swaps(analysis: SwapReport) -> JsonObject:
    """Return the JSON of a swap analysis."""
    return {
        "rows": analysis.row_count,
        "changed": analysis.changed_count,
        "swapped_in": analysis.swap_in_count,
        "swapped_out": analysis.swap_out_count,
        "moves": [
            {"before": transition.before, "after": transition.after, "rows": transition.row_count}
            for transition in analysis.transitions
        ],
        "always_null": analysis.all_null_fields,
        **({"outputs_only": analysis.output_change_count} if analysis.output_change_count else {}),
    }


def print_swaps(analysis: SwapReport) -> None:
    """Print the swap-in and swap-out counts, and one row for each pair of old and new decisions."""
    summary = f"{analysis.changed_count:,} of {analysis.row_count:,} rows are decided differently."
    if analysis.output_change_count:
        summary += f" In {analysis.output_change_count:,} of them, only outputs differ."
    if analysis.swap_in_count is not None:
        summary += f" {analysis.swap_in_count:,} are swapped in, and {analysis.swap_out_count:,} out."
    print_message(summary)
    if analysis.transitions:
        print_message()
        rows = [
            (
                transition.before,
                transition.after,
                f"{transition.row_count:,}",
                f"{transition.row_count / analysis.row_count:.1%}",
            )
            for transition in analysis.transitions
        ]
        print_table(["Before", "After", "Rows", "Share"], rows)
    if analysis.all_null_fields and analysis.row_count:
        print_warning(
            f"No row has a value for {format_list(analysis.all_null_fields)}, which was scored as missing."
        )
