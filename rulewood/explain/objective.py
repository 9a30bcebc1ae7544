"""The model output that explanations attribute to features, and its adverse direction."""

from dataclasses import dataclass

import numpy as np

from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.output_columns import parse_probability_column
from rulewood.core.predictor import Predictor
from rulewood.core.result import ScoringResult
from rulewood.core.schema import Schema
from rulewood.policy.definition import Policy, PolicyClause
from rulewood.rules.conditions import CategorySet, Interval
from rulewood.utils.array_types import FloatArray


@dataclass(frozen=True)
class AdverseObjective:
    """The total probability of `class_indexes`, or the predicted value in regression."""

    class_indexes: tuple[int, ...]
    band_signs: tuple[int, ...] = ()
    """For each band: 1 if a higher objective value is adverse, -1 if a lower one is, and 0 if neither is."""

    @classmethod
    def from_policy(
        cls, schema: Schema, predictor: Predictor, policy: Policy | None
    ) -> "AdverseObjective | None":
        """Derive the objective from the bands of `policy`, or from the schema's adverse class if it has none.

        Returns:
            The objective, or None if there is neither a policy nor an adverse class.
        """
        labels = schema.labels
        if policy is None or not policy.bands:
            if schema.favorable is not None:
                return cls(tuple(index for index, label in enumerate(labels) if label != schema.favorable))
            adverse = infer_adverse_class(schema)
            return None if adverse is None else cls((labels.index(adverse),))
        bands = policy.bands
        band_column = bands[0].conditions[0].feature
        if band_column == "prediction":
            adverse_conditions = [
                band.conditions[0] for band in bands if band.decision not in policy.approvals
            ]
            class_indexes = tuple(
                index
                for index, label in enumerate(labels)
                if any(
                    isinstance(condition, CategorySet) and (label in condition.values) != condition.negated
                    for condition in adverse_conditions
                )
            )
            return cls(class_indexes, (int(0 < len(class_indexes) < len(labels)),) * len(bands))
        signs = tuple(_compute_band_sign(band, policy) for band in bands)
        if band_column == "score" and (adverse := predictor.get_score_adverse_class(schema)) is not None:
            # The score decreases as the adverse probability increases.
            return cls((labels.index(adverse),), tuple(-sign for sign in signs))
        return cls((labels.index(parse_probability_column(band_column)),) if labels else (), signs)

    def compute_value(self, result: ScoringResult) -> FloatArray:
        """Return the objective value of each row of `result`."""
        if result.probabilities is None:
            return np.asarray(result.value)
        probabilities = result.probabilities
        return sum((probabilities[index] for index in self.class_indexes), np.zeros(probabilities.shape[1]))


def _compute_band_sign(band: PolicyClause, policy: Policy) -> int:
    """Return the adverse direction for `band`: 1 for higher, -1 for lower, or 0 if there is none.

    For an adverse band, it points away from the nearest approving band. For an approving band, it points
    toward the nearest adverse band.
    """
    interval, is_approval = band.conditions[0], band.decision in policy.approvals
    assert isinstance(interval, Interval)
    opposite_bands = [
        (
            max(other_interval.low - interval.high, interval.low - other_interval.high),
            (other_interval.low, other_interval.high) > (interval.low, interval.high),
        )
        for other in policy.bands
        if (other.decision in policy.approvals) != is_approval
        and isinstance(other_interval := other.conditions[0], Interval)
    ]
    return 0 if not opposite_bands else 1 if min(opposite_bands)[1] == is_approval else -1
