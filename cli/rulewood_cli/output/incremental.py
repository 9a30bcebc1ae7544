"""Format the result of an incremental update."""

from rulewood_cli.output.messages import format_message_fields
from rulewood_cli.output.terminal import JsonObject, print_message
from rulewood_cli.output.versions import print_new_version, serialize_version
from rulewood_store.operations import UpdateResult


def serialize_update(result: UpdateResult) -> JsonObject:
    """Return the JSON of `update`."""
    return {
        **serialize_version(result.version),
        "inputs": [feature.name for feature in result.model.inputs],
        "data": format_message_fields(result.model.provenance.data),
    }


def print_update(result: UpdateResult) -> None:
    """Print the numbers of added and skipped rows, and the new version."""
    ingestion = result.model.provenance.data
    print_message(
        f"Added {ingestion['rows_added']:,} rows to {result.parent}, making {ingestion['rows']:,}. "
        "None was held out."
    )
    if skipped_count := ingestion["rows_without_target"]:
        print_message(f"Skipped {skipped_count:,} rows with no {result.model.schema.target.name}.")
    print_new_version(result.version)
