"""Format a table's column profile."""

from rulewood.training.profiling import TableProfile
from rulewood_cli.output.messages import format_message_values, print_excluded_columns
from rulewood_cli.output.terminal import JsonObject, format_number, print_message, print_table


def serialize_profile(profile: TableProfile) -> JsonObject:
    """Return the JSON of `profile`."""
    return {
        "rows": profile.row_count,
        "target": profile.target,
        "entropy": profile.entropy,
        "columns": [
            {
                "name": column.name,
                "type": column.type,
                "missing_share": column.missing_fraction,
                "distinct": column.distinct_count,
                "gain": column.gain,
                "gain_ratio": column.gain_ratio,
                "information_value": column.information_value,
            }
            for column in profile.columns
        ],
        "left_out": format_message_values(profile.excluded_columns),
    }


def print_profile(profile: TableProfile) -> None:
    """Print the row count, one row of statistics for each column, and the excluded columns."""
    summary = f"{profile.row_count:,} rows."
    if profile.entropy is not None:
        summary += f" The entropy of {profile.target} is {profile.entropy:.4f} bits."
    print_message(f"{summary}\n")
    print_table(
        ["Column", "Type", "Missing", "Distinct", "Gain", "Gain ratio", "Information value"],
        [
            (
                column.name,
                column.type,
                f"{column.missing_fraction:.1%}",
                f"{column.distinct_count:,}",
                format_number(column.gain, ".4f"),
                format_number(column.gain_ratio, ".4f"),
                format_number(column.information_value, ".3f"),
            )
            for column in profile.columns
        ],
    )
    print_excluded_columns(profile.excluded_columns)
