"""The row mapping for the empty body of a standalone flow. `serialization.flows` stores the flow itself."""

from rulewood.core.schema import Schema
from rulewood.exchange.codec.base import StoredObject
from rulewood.flows.predictor import FlowBody
from rulewood_store.serialization.text import from_json, to_json
from rulewood_store.serialization.version_rows import RowsByTable


class _StoredSettings(StoredObject):
    """Has no keys, so that one from a later release is rejected."""


def to_rows(predictor: FlowBody, schema: Schema) -> tuple[str, RowsByTable]:
    """Return empty settings and no rows."""
    return to_json(_StoredSettings()), {}


def from_rows(settings: str, rows: RowsByTable, schema: Schema) -> FlowBody:
    """Create the body, which has no parameters."""
    from_json(settings, _StoredSettings)
    return FlowBody()
