"""Measures the effect of policy rules and the fallback on the held-out rows of training."""

from dataclasses import replace

import numpy as np
import polars as pl

from rulewood.core.column_names import normalize_name
from rulewood.core.output_columns import RULE_COLUMN, list_predictor_columns
from rulewood.core.result import ScoringResult
from rulewood.core.text_pool import TextPool
from rulewood.data.dataset_builder import PolicyColumns
from rulewood.data.encoding.columns import ColumnEncoder
from rulewood.errors import CellError
from rulewood.evaluation.holdout import HoldoutPredictions
from rulewood.explain.decision_metrics import (
    OVERRIDES_KEY,
    PROBABILITY_GROUPS_KEY,
    apply_bands_to_holdout,
    compute_rules_digest,
    convert_to_scores,
)
from rulewood.flows.compiled_flow import CompiledFlow
from rulewood.flows.predictor_call import create_column_getter
from rulewood.model import Model
from rulewood.utils.array_types import FloatArray


def add_override_metrics(model: Model, holdout: HoldoutPredictions, columns: PolicyColumns) -> Model:
    """Return `model` with held-out metrics at its entire policy, in the form of `get_override_weights`.

    It is unchanged if its policy has only bands, the target is not binary, or the policy cannot be applied to
    the held-out rows. The stored metrics then state that they exclude the policy's rules.
    """
    policy, evaluation, labels = model.policy, model.provenance.evaluation, model.schema.labels
    if not (
        policy and (policy.explicit_fields or policy.is_computed) and PROBABILITY_GROUPS_KEY in evaluation
    ):
        return model
    flow = CompiledFlow(model, replace(policy, fields=policy.explicit_fields), predictor_inputs=())
    if (decision_indexes := _decide_held_out_rows(model, flow, holdout, columns)) is None:
        return model
    band_indexes = range(len(policy.rules), len(policy.rules) + len(policy.bands))
    source_indexes = np.array(
        [
            0 if index in band_indexes else 1 + decision.is_adverse
            for index, decision in enumerate(flow.decisions)
        ]
    )
    outcomes, group_starts = holdout.outcomes, [group[0] for group in evaluation[PROBABILITY_GROUPS_KEY]]
    weights = np.zeros((3, len(labels), len(group_starts)))
    cell_indexes = (
        source_indexes[np.nan_to_num(decision_indexes, nan=len(policy.rules)).astype(np.intp)],
        outcomes.targets.astype(np.intp),
        np.searchsorted(group_starts, outcomes.predictions[1], "right") - 1,
    )
    np.add.at(weights, cell_indexes, outcomes.weights)
    overrides = {"digest": compute_rules_digest(policy, labels), "weights": weights.tolist()}
    evaluation = apply_bands_to_holdout(
        {**evaluation, OVERRIDES_KEY: overrides}, model.schema, model.body, policy
    )
    return replace(model, provenance=replace(model.provenance, evaluation=evaluation))


def _decide_held_out_rows(
    model: Model, flow: CompiledFlow, holdout: HoldoutPredictions, columns: PolicyColumns
) -> FloatArray | None:
    """Run `flow` on the held-out rows and their out-of-sample predictions, and return its decision indexes.

    Returns:
        None if `columns` lacks an input or has a value that a computed policy rejects, or if a decision
        depends on `rule`, whose ids differ in the models of the held-out rows.
    """
    row_indexes = np.concatenate([test_set.row_indexes for test_set in holdout.test_sets])
    program, probabilities = flow.link_program([flow.root.decision_index]), holdout.outcomes.predictions
    if RULE_COLUMN.name in program.parameter_names:
        return None
    texts, block = TextPool(program.texts), np.empty((len(flow.input_features), len(row_indexes)))
    frame = pl.DataFrame(list(columns.series_by_key.values()))
    encoder = ColumnEncoder(frame, columns.encoder.number_reader, texts=texts)
    for values, feature in zip(block, flow.input_features, strict=True):
        if (series := columns.series_by_key.get(normalize_name(feature.name))) is None:
            return None
        try:
            values[:] = encoder.encode(feature, series)[row_indexes]
        except CellError:
            if flow.policy.is_computed:
                return None
            raise
    result = ScoringResult(
        prediction=probabilities.argmax(axis=0),
        probabilities=probabilities,
        score=convert_to_scores(probabilities, model.schema, model.body),
    )
    result_columns = {column.name: column for column in list_predictor_columns(model.schema, model.body)}
    parameters = [create_column_getter(result_columns[name])(result) for name in program.parameter_names]
    decision_indexes: FloatArray = program.run(block, parameters, texts)[0][0]
    return decision_indexes
