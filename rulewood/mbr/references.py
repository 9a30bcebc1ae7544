"""Reference selection: class balancing and condensing."""

from dataclasses import replace

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.mbr.predictor import ReferenceSet
from rulewood.utils.array_types import BoolArray

_SEED = 11


def balance_classes(data: Dataset) -> Dataset:
    """Randomly undersample `data` so that every class has the total weight of the smallest."""
    weights = np.ones(len(data)) if data.weights is None else data.weights
    totals = np.bincount(data.class_indexes, weights)
    order = np.lexsort((data.hash_rows(_SEED), data.class_indexes))
    new_weights = np.zeros(len(weights))
    for rows in np.split(order, np.bincount(data.class_indexes).cumsum()[:-1]):
        preceding_weight = weights[rows].cumsum() - weights[rows]
        new_weights[rows] = (totals[totals > 0].min() - preceding_weight).clip(0, weights[rows])
    table_weights = np.zeros(len(data.table_target))
    table_weights[data.row_indexes] = new_weights
    return replace(data, table_weights=table_weights).take_rows(new_weights > 0)


def condense_references(predictor: ReferenceSet, data: Dataset) -> ReferenceSet:
    """Apply Hart's condensed nearest neighbor rule in batches: add misclassified rows until none remain."""
    mask = np.zeros(len(data), bool)
    order = data.hash_rows(_SEED).argsort()
    mask[order[np.unique(data.class_indexes[order], return_index=True)[1]]] = True
    unsmoothed = replace(predictor, settings=replace(predictor.settings, smoothing=0))
    previous_count = 0
    while previous_count < (previous_count := int(mask.sum())):
        pending, batch_size = order[~mask[order]], 64
        while len(pending):
            rows, pending = pending[:batch_size], pending[batch_size:]
            result = (
                _select_references(unsmoothed, mask)
                .compile(data.schema)
                .score(predictor.values.take(rows, axis=1))
            )
            misclassified, max_additions = (
                rows[result.prediction != data.class_indexes[rows]],
                int(mask.sum()) // 8 + 1,
            )
            mask[misclassified[:max_additions]] = True  # Add few at a time, as each may correct others.
            batch_size *= 2 if len(misclassified) < max_additions else 1
    return _select_references(predictor, mask)


def _select_references(predictor: ReferenceSet, mask: BoolArray) -> ReferenceSet:
    """Return a copy of `predictor` with only the reference rows in `mask`."""
    return replace(
        predictor,
        values=predictor.values[:, mask],
        targets=predictor.targets[mask],
        weights=predictor.weights[mask],
    )
