"""Synthetic reference rows: the approved rows nearest a cut-off, and each input's most favorable values."""

import math
from collections import defaultdict
from functools import cached_property

import numpy as np

from rulewood.core.predictor import Scorer
from rulewood.core.schema import Feature
from rulewood.explain.background import BackgroundDistribution, MarginalDistribution
from rulewood.explain.objective import AdverseObjective
from rulewood.explain.shapley import BASELINE_COUNT, SampledShapleyExplainer, sample_marginals
from rulewood.flows.compiled_flow import CompiledFlow
from rulewood.flows.scorer import FlowScorer
from rulewood.policy.definition import FlowModel, Policy
from rulewood.rules.atoms import FeatureAtoms
from rulewood.rules.conditions import CategorySet, Condition, Interval
from rulewood.rules.ruleset import get_rule_set
from rulewood.utils.array_types import BoolArray, FeatureBlock, FloatArray

# Logged reason codes are replayed, so a change to these constants needs a new stored setting.
_RULE_SET_SAMPLE_ROWS, _OTHER_SAMPLE_ROWS = 4096, 512
_MAX_EFFECT_VALUES, _MIN_EFFECT_ROWS = 4_000_000, 8
_MAX_BETTER_FRACTION = 0.05
_EFFECT_TOLERANCE = 1e-9
_MAX_DESCENT_SWEEPS = 3
_MAGNITUDES = [digit * 10.0**exponent for exponent in range(-2, 7) for digit in (1, 2, 5)]


class BaselineFinder:
    """Scores a fixed sample of synthetic rows to find the values that the bands of a policy favor.

    The sample is drawn from the training marginals, or uniformly if the model has no background.
    """

    def __init__(
        self,
        model: FlowModel,
        background: BackgroundDistribution | None,
        policy: Policy,
        objective: AdverseObjective,
    ) -> None:
        self._model, self._predictor, self._scorer = model, model.body, model.predictor_scorer
        self._background = background
        self._inputs, self._policy, self._objective = (
            model.body.get_input_features(model.schema),
            policy,
            objective,
        )
        self._explainers: dict[float, SampledShapleyExplainer] = {}

    @cached_property
    def _conditions(self) -> defaultdict[str, set[Condition]]:
        """The rule conditions by feature name. Empty if the predictor has no rules."""
        conditions = defaultdict[str, set[Condition]](set)
        for rule in rule_set.rules if (rule_set := get_rule_set(self._predictor)) else ():
            for condition in rule.conditions:
                conditions[condition.feature].add(condition)
        return conditions

    @cached_property
    def _marginals(self) -> list[MarginalDistribution]:
        """The distribution of each input."""
        if self._background:
            return [self._background.marginals[feature.name] for feature in self._inputs]
        return [
            MarginalDistribution(tuple(values), (1 / len(values),) * len(values))
            for values in map(self._list_distinct_values, self._inputs)
        ]

    @cached_property
    def _sample(self) -> FeatureBlock:
        """The synthetic rows, shaped (inputs, rows)."""
        row_count = _RULE_SET_SAMPLE_ROWS if self._predictor.has_rules else _OTHER_SAMPLE_ROWS
        return sample_marginals(self._marginals, row_count, np.random.RandomState(0))

    @cached_property
    def _band_scorer(self) -> Scorer:
        """A scorer that applies only the bands of the policy."""
        return FlowScorer(CompiledFlow(self._model, self._policy.keep_only_bands()))

    def _list_distinct_values(self, feature: Feature) -> list[float]:
        """List ascending values that cover `feature`: categories, rule intervals, or a fixed grid."""
        if not feature.is_numeric:
            return list(map(float, range(max(len(feature.categories), 1))))
        if self._predictor.has_rules:
            cuts = FeatureAtoms(feature, self._conditions[feature.name]).cuts
            return [math.nextafter(cuts[0], -math.inf), *cuts] if cuts else [0.0]
        if self._background:
            return sorted(self._background.marginals[feature.name].values) or [0.0]
        if feature.training_range:
            return sorted(set(np.linspace(*feature.training_range, BASELINE_COUNT).tolist()))
        return sorted([0.0, *_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])

    def _score_rows(self, block: FeatureBlock, sign: float) -> tuple[FloatArray, BoolArray]:
        """Return each row's objective times `sign`, and whether its band approves it."""
        result = self._band_scorer.score(np.ascontiguousarray(block))
        is_approval = np.array([not decision.is_adverse for decision in self._band_scorer.policy_decisions])
        return sign * self._objective.compute_value(result), is_approval[np.asarray(result.decision_indexes)]

    def get_cut_off_explainer(self, sign: float) -> SampledShapleyExplainer:
        """Return the cached explainer whose baseline is the approved rows nearest the cut-off.

        Contributions sum to a row's objective minus the baseline's mean, so a row that is worse than the
        approved rows has at least one adverse contribution.

        Args:
            sign: 1 if a higher objective is adverse, and -1 if a lower one is.
        """
        if sign not in self._explainers:
            risks, is_approved = self._score_rows(self._sample, sign)
            if (approved_indexes := np.flatnonzero(is_approved)).size:
                nearest_indexes = approved_indexes[np.argsort(-risks[approved_indexes], kind="stable")]
                baselines = self._sample[:, np.resize(nearest_indexes[:BASELINE_COUNT], BASELINE_COUNT)]
            else:
                best_row = self._descend_to_approval(self._sample[:, [risks.argmin()]], sign)
                baselines = np.repeat(best_row, BASELINE_COUNT, axis=1)
            self._explainers[sign] = SampledShapleyExplainer(self._scorer, baselines, self._objective)
        return self._explainers[sign]

    def _descend_to_approval(self, row: FeatureBlock, sign: float) -> FeatureBlock:
        """Improve the one-row block `row` by coordinate descent, until it is approved or the sweeps end."""
        for input_index, feature in [*enumerate(self._inputs)] * _MAX_DESCENT_SWEEPS:
            values = [row[input_index, 0], *self._list_distinct_values(feature)]
            candidates = np.repeat(row, len(values), axis=1)
            candidates[input_index] = values
            risks, is_approved = self._score_rows(candidates, sign)
            row = candidates[:, [risks.argmin()]]
            if is_approved[risks.argmin()]:
                break
        return row

    def find_most_favorable_values(self, name: str, sign: float) -> tuple[list[Condition], bool]:
        """Find the ordinary values of the feature `name` that have the best partial dependence.

        A value qualifies if at most `_MAX_BETTER_FRACTION` of the rows with an ordinary value have a better
        one, so that a rare value whose estimate is noisy does not displace it.

        Args:
            name: The feature's name.
            sign: 1 if a higher objective is adverse, and -1 if a lower one is.

        Returns:
            Conditions whose union is those values, and whether any other ordinary value is worse. There are
            no conditions if the predictor does not read the feature.
        """
        if name not in (names := [feature.name for feature in self._inputs]):
            return [], False
        input_index = names.index(name)
        feature, marginal = self._inputs[input_index], self._marginals[input_index]
        values = np.array(self._list_distinct_values(feature))
        weights = np.zeros(len(values))
        value_indexes = (np.searchsorted(values, marginal.values, "right") - 1).clip(0)
        is_ordinary = ~np.isin(marginal.values, feature.special_codes)
        np.add.at(weights, value_indexes, np.array(marginal.fractions) * is_ordinary)
        effects = self._compute_partial_dependence(input_index, values, sign)
        order = np.argsort(effects)
        tolerance = _EFFECT_TOLERANCE * float(abs(effects).max())
        better_counts = np.searchsorted(effects[order], effects - tolerance)
        is_best = np.append(0, weights[order].cumsum())[better_counts] <= _MAX_BETTER_FRACTION * weights.sum()
        best_indexes, has_worse_values = np.flatnonzero(is_best).tolist(), not is_best[weights > 0].all()
        if not feature.is_numeric:
            categories = (
                category for category, best in zip(feature.categories, is_best, strict=False) if best
            )
            return [CategorySet(name, tuple(sorted(categories)))], has_worse_values
        # A rule set's value starts its interval. A quantile also represents the values down to the previous.
        has_rules, edges = self._predictor.has_rules, [-math.inf, *values.tolist(), math.inf]
        return [
            Interval(name, edges[index + has_rules] if index else -math.inf, edges[index + 2], has_rules)
            for index in best_indexes
        ], has_worse_values

    def _compute_partial_dependence(self, input_index: int, values: FloatArray, sign: float) -> FloatArray:
        """Return the sample's mean objective, times `sign`, with the input set to each of `values`."""
        row_count = min(
            max(_MAX_EFFECT_VALUES // (len(values) * len(self._inputs)), _MIN_EFFECT_ROWS),
            _RULE_SET_SAMPLE_ROWS if self._predictor.has_rules else BASELINE_COUNT,
        )
        block = np.tile(self._sample[:, :row_count], len(values))
        block[input_index] = np.repeat(values, row_count)
        objective_values = self._objective.compute_value(self._scorer.score(np.ascontiguousarray(block)))
        effects: FloatArray = sign * objective_values.reshape(len(values), row_count).mean(axis=1)
        return effects
