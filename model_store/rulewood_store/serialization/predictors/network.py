"""The row mapping for a neural network: one row for each unit, with its outgoing weights.

The weights are one JSON array. With one row for each weight, a high-cardinality categorical feature would
produce millions of rows.
"""

from itertools import groupby
from operator import itemgetter

import msgspec
import numpy as np
from sqlalchemy import Column, Double

from rulewood.core.schema import Schema
from rulewood.exchange.codec.base import StoredObject
from rulewood.network.predictor import Network
from rulewood.network.scaling import StandardScaling
from rulewood_store.database.column_types import TEXT_TYPE
from rulewood_store.errors import StoreError
from rulewood_store.serialization.text import from_json, to_json
from rulewood_store.serialization.version_rows import RowsByTable, content_table

inputs_table = content_table(
    "rulewood_network_inputs", ["feature"], Column("centre", Double), Column("spread", Double)
)
weights_table = content_table(
    "rulewood_network_weights", ["layer", "unit"], Column("weights", TEXT_TYPE, nullable=False)
)


class _StoredScaling(StoredObject):
    """The stored format of a `StandardScaling`."""

    center: float = msgspec.field(name="centre", default=0.0)
    scale: float = msgspec.field(name="spread", default=0.0)


class _StoredNetworkSettings(StoredObject):
    """A network without its input scaling and weights."""

    target: _StoredScaling = msgspec.field(default_factory=_StoredScaling)


def to_rows(predictor: Network, schema: Schema) -> tuple[str, RowsByTable]:
    """Return the settings as JSON, and the rows. Raise StoreError if a weight is not finite."""
    if not all(np.isfinite(layer).all() for layer in predictor.layers):
        raise StoreError("The model cannot be stored, as one of its weights is not a finite number.")
    feature_indexes = {feature.name: index for index, feature in enumerate(schema.features)}
    rows: RowsByTable = {
        inputs_table: [
            (feature_indexes[name], scaling.center, scaling.standard_deviation)
            for name, scaling in predictor.features.items()
        ],
        weights_table: [
            (layer_index, unit_index, msgspec.json.encode(weights.tolist()).decode())
            for layer_index, layer in enumerate(predictor.layers)
            for unit_index, weights in enumerate(layer)
        ],
    }
    target = _StoredScaling(center=predictor.target.center, scale=predictor.target.standard_deviation)
    return to_json(_StoredNetworkSettings(target=target)), rows


def from_rows(settings: str, rows: RowsByTable, schema: Schema) -> Network:
    """Rebuild a network from the output of `to_rows`."""
    features = {
        schema.features[index].name: StandardScaling(center, scale)
        for index, center, scale in rows[inputs_table]
    }
    layers = tuple(
        np.array([np.array(msgspec.json.decode(weights_json), np.float64) for *_, weights_json in units])
        for _, units in groupby(rows[weights_table], itemgetter(0))
    )
    target = from_json(settings, _StoredNetworkSettings).target
    return Network(
        features=features,
        layers=layers,
        target=StandardScaling(center=target.center, standard_deviation=target.scale),
    )
