"""Format the summary of a campaign audience."""

from rulewood_cli.output.messages import format_messages
from rulewood_cli.output.terminal import JsonObject, print_message, print_table
from rulewood_cli.output.versions import serialize_version_id
from rulewood_store.operations import AudienceSelectionResult

_MAX_PRINTED_SEGMENTS = 15


def serialize_audience(result: AudienceSelectionResult) -> JsonObject:
    """Return the JSON of `audience`."""
    summary = result.summary
    return {
        **serialize_version_id(result.version),
        "output": result.output,
        "rows": summary.row_count,
        "suppressed": summary.suppressed_count,
        "excluded": summary.excluded_count,
        "chosen": summary.selected_count,
        "control": summary.control_count,
        "reach": summary.reach,
        "expected_responses": summary.expected_responses,
        "lift": summary.lift,
        "expected_profit": summary.expected_profit,
        "segments": [
            {
                "rule": segment.rule_id,
                "text": segment.text,
                "people": segment.customer_count,
                "propensity": segment.mean_propensity,
            }
            for segment in summary.segments
        ],
        "gains": summary.gains,
        "cut": summary.cutoff_point,
        "warnings": format_messages(summary.warnings),
    }


def print_audience(result: AudienceSelectionResult) -> None:
    """Print the audience's size, its expected response and its first segments."""
    summary = result.summary
    print_message(
        f"Chose {summary.selected_count:,} of {summary.row_count:,} rows "
        f"with {result.version} into {result.output}."
    )
    for title, value, explanation in summary.format_key_metrics():
        print_message(f"{title}: {value} ({explanation})")
    headers, rows = summary.build_segment_table()
    if rows:
        print_message()
        print_table(headers, rows[:_MAX_PRINTED_SEGMENTS])
    if omitted_count := len(rows[_MAX_PRINTED_SEGMENTS:]):
        print_message(f"And {omitted_count:,} more, which --report and --json list.")
