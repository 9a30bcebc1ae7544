"""Format the result of replaying logged decisions."""

from rulewood_cli.output.swaps import print_swaps, serialize_swaps
from rulewood_cli.output.terminal import JsonObject, print_message
from rulewood_store.operations import ReplayResult


def serialize_replay(result: ReplayResult) -> JsonObject:
    """Return the JSON of `decisions replay`."""
    summary = result.summary
    return {
        "name": result.name,
        "version": result.version_number,
        "decisions": summary.decision_count,
        "reproduced": summary.reproduced_count,
        "unscored": summary.unscored_count,
        "by_prediction": summary.compared_by_prediction_count,
        "swaps": serialize_swaps(summary.swaps),
        "examples": summary.examples,
    }


def print_replay(result: ReplayResult, candidate_reference: str | None) -> None:
    """Print the swap analysis against a candidate version or, without one, how many decisions reproduce."""
    summary = result.summary
    if candidate_reference:
        print_swaps(summary.swaps)
        if summary.unscored_count:
            print_message(
                f"{summary.unscored_count:,} more cannot be scored by {candidate_reference}; "
                "--output lists each one's error."
            )
        return
    print_message(
        f"{summary.reproduced_count:,} of {summary.decision_count:,} decisions were reproduced exactly."
    )
    for decision_id, change in summary.examples.items():
        print_message(f"  {decision_id}: {change}")
