"""The row mapping for each kind of predictor. To add a kind, add a module here and list it in `MAPPINGS`."""

from typing import Any, Protocol

from rulewood.core.predictor import Predictor
from rulewood.core.schema import Schema
from rulewood_store.errors import StoreError
from rulewood_store.serialization.predictors import bayes, flow, mbr, network, preprocessed, rules
from rulewood_store.serialization.version_rows import RowsByTable


class PredictorMapping(Protocol):
    """The functions that a module provides to convert one kind of predictor to and from rows."""

    def to_rows(self, predictor: Any, schema: Schema) -> tuple[str, RowsByTable]:
        """Return the predictor's settings as JSON, and its rows by table."""

    def from_rows(self, settings: str, rows: RowsByTable, schema: Schema) -> Predictor:
        """Rebuild a predictor from the output of `to_rows`."""


MAPPINGS: dict[str, PredictorMapping] = {
    "rules": rules,
    "bayes": bayes,
    "mbr": mbr,
    "network": network,
    "prepared": preprocessed,
    "flow": flow,
}


def get_predictor_mapping(kind: str) -> PredictorMapping:
    """Return the mapping for a predictor `kind`. Raise StoreError if it is unknown to this release."""
    if kind not in MAPPINGS:
        raise StoreError(f"This release of Rulewood cannot store or load a model of the kind {kind!r}.")
    return MAPPINGS[kind]
