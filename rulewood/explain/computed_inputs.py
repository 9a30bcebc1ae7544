"""Counterfactual search for a model whose expressions read the changeable fields."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rulewood.core.predictor import Scorer
from rulewood.core.result import ScoringResult
from rulewood.core.schema import Feature, FeatureKind
from rulewood.core.text_pool import TextPool
from rulewood.derivation.compiled import CompiledDerivation, DerivedDictionary
from rulewood.errors import ModelError
from rulewood.explain.candidate_values import FIELD_CHANGE_COST
from rulewood.explain.counterfactual import CounterfactualProblem
from rulewood.policy.definition import FlowModel
from rulewood.utils.array_types import FeatureBlock, FloatArray

_MIN_RATIO, _MAX_RATIO = 0.05, 3.0


def extend_problem(
    problem: CounterfactualProblem,
    row: list[float],
    model: FlowModel,
    deriver: CompiledDerivation | None,
    fields: Mapping[str, Any],
) -> tuple[CounterfactualProblem, list[float]]:
    """Extend a search so that each candidate's computed values follow from its fields.

    Args:
        problem: The search over the model's `input_features`.
        row: The encoded record.
        model: The model, which has derived features or a computed policy.
        deriver: Its compiled `active_derivation`, or None.
        fields: The record's value of each of `model.inputs`.

    Returns:
        The problem and the row, with one more input for each changeable field that a derived feature reads.

    Raises:
        ModelError: If the search cannot vary one of the changeable fields.
    """
    policy, derivation = problem.policy, model.active_derivation
    inputs = {feature.name: feature for feature in model.inputs}
    sources = {field.name: field for field in derivation.fields} if derivation else {}
    computed_names = {feature.name for feature in (*model.derived_features, *policy.tested_values)}
    names = list(dict.fromkeys(policy.changeable_fields))
    for name in names:
        if name in computed_names and name not in inputs:
            raise ModelError(
                f"CHANGEABLE names {name!r}, which is computed. Name the fields that it is computed from."
            )
        kinds = {feature.kind for feature in problem.input_features if feature.name == name}
        if kinds & {FeatureKind.DATE, FeatureKind.TEXT} or (name in sources and not sources[name].is_numeric):
            raise ModelError(
                f"CHANGEABLE names {name!r}, which an expression reads. Such a field can be changed only "
                "if it is a number."
            )
    extra_candidates = {
        name: list_grid_candidates(inputs[name], inputs[name].encode(fields[name]))
        for name in names
        if name in inputs and inputs[name].is_numeric and (name in sources or policy.is_computed)
    }
    problem = problem._replace(extra_candidates=extra_candidates)
    if not (deriver and (changed_fields := [sources[name] for name in names if name in sources])):
        return problem, row
    changed_names = [field.name for field in changed_fields]
    problem = problem._replace(
        input_features=(*problem.input_features, *changed_fields),
        scorer=DerivingScorer(problem.scorer, problem.input_features, deriver, fields, changed_names),
    )
    return problem, [*row, *(field.encode(fields[field.name]) for field in changed_fields)]


def list_grid_candidates(feature: Feature, current_value: float) -> list[tuple[float, float]]:
    """List (value, cost) pairs for a field that an expression reads, and that so has no thresholds.

    The values have two significant digits, the sign of `current_value`, and from 5% to 300% of its magnitude.
    They are within the training range and the bounds of `feature`. The cost grows with the relative change.
    """
    if not current_value or math.isnan(current_value) or current_value in feature.special_codes:
        return []
    exponent, is_integer = math.floor(math.log10(abs(current_value))), float(current_value).is_integer()
    low, high = feature.training_range or (-math.inf, math.inf)
    minimum, maximum = feature.bounds or (None, None)
    low, high = max(low, low if minimum is None else minimum), min(high, high if maximum is None else maximum)
    grid = (
        math.copysign(float(f"{digits}e{power}"), current_value)
        for power in range(exponent - 3, exponent + 1)
        for digits in range(10, 100)
    )
    return [
        (
            int(value) if is_integer else value,
            FIELD_CHANGE_COST + abs(value - current_value) / max(abs(value), abs(current_value)),
        )
        for value in grid
        if _MIN_RATIO <= value / current_value <= _MAX_RATIO
        and low <= value <= high
        and value not in (current_value, *feature.special_codes)
        and (value.is_integer() or not is_integer)
    ]


class DerivingScorer(Scorer):
    """Recomputes the derived features of candidates from their changed fields, and then scores them.

    A block has the rows of `input_features`, and then one row for each of `changed_names`.
    """

    def __init__(
        self,
        scorer: Scorer,
        input_features: Sequence[Feature],
        deriver: CompiledDerivation,
        fields: Mapping[str, Any],
        changed_names: Sequence[str],
    ) -> None:
        """Wrap `scorer`. The values that are not in `changed_names` come from the record's `fields`."""
        super().__init__(scorer.labels)
        self._scorer, self._input_features, self._deriver, self._fields = (
            scorer,
            input_features,
            deriver,
            fields,
        )
        self._rows_by_name = {name: row for row, name in enumerate(changed_names, len(input_features))}
        self.policy_decisions = scorer.policy_decisions

    def score(self, block: FeatureBlock) -> ScoringResult:
        def encode_column(feature: Feature, texts: TextPool) -> FloatArray:
            if (row := self._rows_by_name.get(feature.name)) is not None:
                return np.asarray(block[row])
            return np.full(block.shape[1], feature.encode(self._fields[feature.name], texts))

        columns = self._deriver.derive_columns(encode_column, block.shape[1])
        inputs = block[: len(self._input_features)].copy()
        for values, feature in zip(inputs, self._input_features, strict=True):
            if isinstance(column := columns.get(feature.name), DerivedDictionary):
                values[:] = np.array(list(map(feature.encode, column.values)))[column.indexes]
            elif column is not None:
                values[:] = column if feature.is_plain_number else list(map(feature.encode, column.tolist()))
        return self._scorer.score(inputs)
