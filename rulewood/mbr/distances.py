"""Distances to reference rows. These reveal other people's records, so no service may expose them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rulewood.core.records import RecordEncoder
from rulewood.core.trained_model import TrainedModel
from rulewood.errors import ModelError
from rulewood.utils.array_types import FloatArray


def distances(model: TrainedModel, record: Mapping[str, Any]) -> FloatArray:
    """Compute the distance from a record to each reference row of an MBR model.

    Args:
        model: A model trained with the `mbr` algorithm.
        record: Feature values by column name.

    Returns:
        One distance per reference row, in training order.

    Raises:
        ModelError: If `model` is not an MBR model.
    """
    predictor, schema = model.body, model.schema
    block = np.array(
        RecordEncoder(model.body.get_input_features(model.schema)).encode(record)[0], np.float64
    ).reshape(-1, 1)
    if (reference_distances := predictor.compute_reference_distances(schema, block)) is None:
        raise ModelError(f"Only an mbr model has distances, and this one is {model.provenance.algorithm}.")
    return reference_distances
