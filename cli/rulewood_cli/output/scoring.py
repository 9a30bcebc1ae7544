"""Format the result of batch scoring."""

from rulewood_cli.output.messages import format_messages
from rulewood_cli.output.terminal import JsonObject
from rulewood_cli.output.versions import serialize_version_id
from rulewood_store.operations import BatchPredictionResult


def serialize_batch_prediction(result: BatchPredictionResult) -> JsonObject:
    """Return the JSON of `predict`."""
    return {
        **serialize_version_id(result.version),
        "rows": result.row_count,
        "output": result.output,
        "warnings": format_messages(result.warnings),
    }
