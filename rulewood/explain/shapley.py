"""Shapley values: each feature's contribution to the difference between a row's objective and the mean.

The mean is over a baseline that draws each feature independently from its training marginal.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
from llvmlite import ir

from rulewood.core.explainer import ROUNDING_TOLERANCE
from rulewood.core.predictor import Scorer
from rulewood.core.schema import Feature, Schema
from rulewood.explain.background import MarginalDistribution, sample_systematically
from rulewood.explain.objective import AdverseObjective
from rulewood.rules.matcher import RuleMatcher, match_rules
from rulewood.rules.ruleset import HitPolicy, RuleSet
from rulewood.utils.array_types import FeatureBlock, FloatArray, IntArray
from rulewood.utils.jit import kernel
from rulewood.utils.simd import SimdVector, define_intrinsic

BASELINE_COUNT = 64
PERMUTATION_COUNT = 2 * BASELINE_COUNT
_MAX_SAMPLE_VALUES = 60_000  # The array elements per scorer call, unless one step needs more.
_LANE_COUNT = 4
_NODE_VECTOR = SimdVector(ir.DoubleType(), _LANE_COUNT)
_broadcast = define_intrinsic(_NODE_VECTOR, _NODE_VECTOR.broadcast, 1)
_load = define_intrinsic(_NODE_VECTOR, _NODE_VECTOR.load, 2)
_store = define_intrinsic(_NODE_VECTOR, _NODE_VECTOR.store, 3)
_add = define_intrinsic(_NODE_VECTOR, lambda builder, x, y: builder.fadd(x, y), 2)
_multiply = define_intrinsic(_NODE_VECTOR, lambda builder, x, y: builder.fmul(x, y), 2)


class ExactShapleyExplainer:
    """Exact Shapley values for `unique` and `sum` rule sets, whose objective is a sum over matching rules.

    Let `a` be 1 if the row satisfies a condition and 0 otherwise, and let `p` be the fraction of training
    rows that satisfy it. The condition's Shapley value in a rule is the rule's value times `a - p` times the
    integral, for `t` from 0 to 1, of the product of `p + t * (a - p)` over the rule's other conditions. The
    integrand is a polynomial, so Gauss-Legendre quadrature is exact.
    """

    def __init__(
        self,
        rule_set: RuleSet,
        schema: Schema,
        inputs: Sequence[Feature],
        marginals: Sequence[MarginalDistribution],
        objective: AdverseObjective,
    ) -> None:
        rules = rule_set.rules
        conditions = list(dict.fromkeys(condition for rule in rules for condition in rule.conditions))
        condition_indexes = {condition: index for index, condition in enumerate(conditions)}
        input_index_by_name = {feature.name: input_index for input_index, feature in enumerate(inputs)}
        input_indexes = np.array(
            [input_index_by_name[condition.feature] for condition in conditions], np.int64
        )
        matcher = RuleMatcher(
            inputs, [[condition] for condition in conditions], [[index] for index in range(len(conditions))]
        )
        lengths = [len(rule.conditions) for rule in rules]
        nodes, weights = np.polynomial.legendre.leggauss(
            _LANE_COUNT * (1 + max(max(lengths) - 1, 0) // (2 * _LANE_COUNT))
        )
        t, weights = (
            (nodes.reshape(-1, 1, 1, _LANE_COUNT) + 1) / 2,
            weights.reshape(-1, 1, 1, _LANE_COUNT) / 2,
        )
        p = _compute_match_fractions(matcher, input_indexes, marginals)[:, None]
        # `factors` and `ratios` are shaped (node groups, conditions, 2, lanes), with `a` on the third axis.
        p, a = p[:, :, None], np.array([[0.0], [1.0]])
        factors = p + t * (a - p)
        ratios = weights * np.divide(a - p, factors, out=np.zeros_like(factors), where=factors > 0)
        rule_values = _compute_rule_values(rule_set, schema, objective)
        rule_conditions = np.array(
            [condition_indexes[condition] for rule in rules for condition in rule.conditions], np.uint32
        )
        rule_offsets = np.cumsum([0, *lengths]).astype(np.uint32)
        self._tables = (
            matcher.graph,
            input_indexes,
            rule_offsets,
            rule_conditions,
            rule_values,
            factors,
            ratios,
        )
        self.tolerance, self.values_per_row = (
            ROUNDING_TOLERANCE * float(abs(rule_values).max()),
            len(conditions) + len(inputs),
        )

    def compute_contributions(self, block: FeatureBlock) -> FloatArray:
        """Return the Shapley values of `block`, shaped (features, rows)."""
        return _integrate_shapley_values(block, *self._tables)


def _compute_rule_values(rule_set: RuleSet, schema: Schema, objective: AdverseObjective) -> FloatArray:
    """Return the amount that each rule adds to the objective when it matches, up to a common offset."""
    rules = rule_set.rules
    if rule_set.hit_policy is HitPolicy.SUM and rule_set.scale:
        points = np.array([rule.points for rule in rules], np.float64)
        return (
            -points
            if schema.labels.index(str(rule_set.scale.get_adverse_class(schema))) in objective.class_indexes
            else points
        )
    outcomes = [
        sum(rule.probabilities[index] for index in objective.class_indexes) if schema.labels else rule.value
        for rule in rules
    ]
    rule_values = np.array(outcomes, np.float64)
    # Exactly one rule matches, so centering changes no contribution. It only reduces rounding error.
    return rule_values - float(np.median(rule_values))


def _compute_match_fractions(
    matcher: RuleMatcher, input_indexes: IntArray, marginals: Sequence[MarginalDistribution]
) -> FloatArray:
    """Return the fraction of training rows that satisfy each condition in `matcher`."""
    shape = len(marginals), 1 + max((len(marginal.values) for marginal in marginals), default=0)
    values, fractions = np.full(shape, np.nan), np.zeros(shape)
    for input_index, marginal in enumerate(marginals):
        values[input_index, : len(marginal.values)], fractions[input_index, : len(marginal.values)] = (
            marginal.values,
            marginal.fractions,
        )
        fractions[input_index, -1] = marginal.missing_fraction
    match_fractions: FloatArray = (fractions[input_indexes] * (matcher.match_block(values) >= 0)).sum(axis=1)
    return match_fractions


@kernel
def _integrate_shapley_values(
    block: FeatureBlock,
    graph: IntArray,
    input_indexes: IntArray,
    rule_offsets: IntArray,
    rule_conditions: IntArray,
    rule_values: FloatArray,
    factors: FloatArray,
    ratios: FloatArray,
) -> FloatArray:
    """Compute exact Shapley values by Gauss-Legendre quadrature, with one quadrature node per SIMD lane.

    Args:
        block: The encoded inputs, shaped (features, rows).
        graph: The matcher graph, with one group per distinct condition.
        input_indexes: The input that each condition tests, shaped (conditions,).
        rule_offsets: The start of each rule in `rule_conditions`, shaped (rules + 1,).
        rule_conditions: The concatenated condition indexes of all rules.
        rule_values: Shaped (rules,).
        factors: `p + t * (a - p)`, shaped (node groups, conditions, 2, lanes).
        ratios: The quadrature weight times `(a - p) / factors`, shaped like `factors`.

    Returns:
        The contributions, shaped (features, rows).
    """
    condition_count, row_count = len(input_indexes), block.shape[1]
    matches = np.empty((condition_count, row_count), np.int32)
    match_rules(graph, block, matches)
    # The workspace holds each condition's factor, followed by each condition's sum of rule products.
    contributions, workspace = np.zeros(block.shape), np.empty((2 * condition_count, _LANE_COUNT))
    for row in range(row_count):
        for group in range(len(factors)):
            for condition in range(condition_count):
                index = 2 * (group * condition_count + condition) + (matches[condition, row] >= 0)
                _store(workspace, condition, _load(factors, index))
                _store(workspace, condition_count + condition, _broadcast(0.0))
            for rule in range(len(rule_values)):
                product = _broadcast(rule_values[rule])
                for offset in range(rule_offsets[rule], rule_offsets[rule + 1]):
                    product = _multiply(product, _load(workspace, np.int64(rule_conditions[offset])))
                for offset in range(rule_offsets[rule], rule_offsets[rule + 1]):
                    index = condition_count + np.int64(rule_conditions[offset])
                    _store(workspace, index, _add(_load(workspace, index), product))
            for condition in range(condition_count):
                is_match, total = np.int64(matches[condition, row] >= 0), 0.0
                for node in range(_LANE_COUNT):
                    total += (
                        workspace[condition_count + condition, node]
                        * ratios[group, condition, is_match, node]
                    )
                contributions[input_indexes[condition], row] += total
    return contributions


def sample_marginals(
    marginals: Sequence[MarginalDistribution], row_count: int, random: np.random.RandomState
) -> FeatureBlock:
    """Draw each feature independently by systematic sampling. The result is shaped (features, row_count)."""
    block = np.empty((len(marginals), row_count))
    for input_index, marginal in enumerate(marginals):
        fractions = np.array([*marginal.fractions, marginal.missing_fraction])
        value_indexes = random.permutation(sample_systematically(fractions, row_count))
        block[input_index] = np.array([*marginal.values, np.nan])[value_indexes]
    return block


class SampledShapleyExplainer:
    """Approximate Shapley values for any model, by antithetic permutation sampling.

    Each of a fixed set of synthetic baseline rows takes on the explained row's values, one feature at a time.
    A feature's contribution is the mean change in the objective at its step. Every permutation is also
    applied in reverse. Only the model's outputs are used, so no stored training row is disclosed.
    """

    def __init__(
        self,
        scorer: Scorer,
        baselines: FeatureBlock,
        objective: AdverseObjective,
        random: np.random.RandomState | None = None,
    ) -> None:
        """Score `baselines`, shaped (features, BASELINE_COUNT), and draw the permutations from `random`."""
        self._scorer, self._objective, feature_count = scorer, objective, len(baselines)
        self._baselines = np.ascontiguousarray(np.tile(baselines, 2))
        random = random or np.random.RandomState(0)
        orders = np.array([random.permutation(feature_count) for _ in range(BASELINE_COUNT)], np.intp)
        self._permutations = np.ascontiguousarray(np.concatenate([orders, orders[:, ::-1]]).T)
        self._feature_steps = np.ascontiguousarray(self._permutations.argsort(axis=0))
        self._baseline_values = objective.compute_value(scorer.score(self._baselines))
        self.tolerance = ROUNDING_TOLERANCE * float(abs(self._baseline_values).max())
        self.values_per_row = 2 * PERMUTATION_COUNT * (feature_count + 1)

    @classmethod
    def from_marginals(
        cls, scorer: Scorer, marginals: Sequence[MarginalDistribution], objective: AdverseObjective
    ) -> Self:
        """Create an explainer whose baseline rows are sampled from `marginals`."""
        random = np.random.RandomState(0)  # RandomState's stream is stable across NumPy releases.
        explainer = cls(scorer, sample_marginals(marginals, BASELINE_COUNT, random), objective, random)
        explainer.tolerance = ROUNDING_TOLERANCE * float(np.ptp(explainer._baseline_values))
        return explainer

    def compute_contributions(self, block: FeatureBlock) -> FloatArray:
        """Return the estimated Shapley values of `block`, shaped (features, rows)."""
        feature_count, row_count = block.shape
        deltas = np.empty((feature_count, row_count, PERMUTATION_COUNT))
        previous_values = np.repeat(self._baseline_values[None], row_count, axis=0)
        step_count = max(_MAX_SAMPLE_VALUES // max(deltas.size, 1), 1)
        for start in range(0, feature_count, step_count):
            step_features = self._permutations[start : start + step_count]
            samples, sample_indexes = _build_samples(
                block, self._baselines, self._feature_steps, step_features, start
            )
            values = self._objective.compute_value(self._scorer.score(samples))
            _record_deltas(values, sample_indexes, step_features, previous_values, deltas)
        means: FloatArray = deltas.mean(axis=2)
        return means


def warm_up_sampling() -> None:
    """Compile the kernels of `SampledShapleyExplainer`, without scoring any row."""
    block, steps = np.zeros((1, 1)), np.zeros((1, 1), np.intp)
    _, sample_indexes = _build_samples(block, block, steps, steps, 0)
    _record_deltas(np.zeros(1), sample_indexes, steps, block, np.empty((1, 1, 1)))


@kernel
def _build_samples(
    block: FeatureBlock, baselines: FeatureBlock, feature_steps: IntArray, step_features: IntArray, start: int
) -> tuple[FeatureBlock, IntArray]:
    """Build the rows to score for consecutive steps of permutation sampling.

    A step needs no row if it leaves the value unchanged. The last steps of all permutations share one row.

    Args:
        block: The rows to explain, shaped (features, rows).
        baselines: The first row of each permutation, shaped (features, permutations).
        feature_steps: The step that replaces each feature, shaped (features, permutations).
        step_features: The feature that each step replaces, shaped (steps, permutations).
        start: The index of the first of these steps.

    Returns:
        The samples, shaped (features, samples); and each step's sample index, or -1 if it needs no row,
        shaped (steps, permutations, rows).
    """
    (feature_count, row_count), (step_count, permutation_count) = block.shape, step_features.shape
    sample_indexes = np.empty((step_count, permutation_count, row_count), np.int32)
    # The samples of each step and permutation are consecutive, and `stops` holds their ends.
    sample_rows = np.empty(sample_indexes.size, np.uint32)
    stops, sample_count = np.empty((step_count, permutation_count), np.int64), 0
    for step in range(step_count):
        is_last = start + step == feature_count - 1
        for permutation in range(permutation_count):
            feature = step_features[step, permutation]
            baseline = baselines[feature, permutation]
            if is_last and permutation:
                for row in range(row_count):
                    sample_indexes[step, permutation, row] = sample_indexes[step, 0, row]
            else:
                for row in range(row_count):
                    value = block[feature, row]
                    is_new = is_last | ((value != baseline) & ((value == value) | (baseline == baseline)))
                    sample_indexes[step, permutation, row] = (sample_count + 1) * is_new - 1
                    sample_rows[sample_count] = row
                    sample_count += is_new
            stops[step, permutation] = sample_count
    samples = np.empty((feature_count, sample_count))
    for feature in range(feature_count):
        first_index = 0
        for step in range(step_count):
            for permutation in range(permutation_count):
                stop, baseline = stops[step, permutation], baselines[feature, permutation]
                if feature_steps[feature, permutation] <= start + step:
                    for index in range(np.uint64(first_index), np.uint64(stop)):
                        samples[feature, index] = block[feature, sample_rows[index]]
                else:
                    for index in range(np.uint64(first_index), np.uint64(stop)):
                        samples[feature, index] = baseline
                first_index = stop
    return samples, sample_indexes


@kernel
def _record_deltas(
    values: FloatArray,
    sample_indexes: IntArray,
    step_features: IntArray,
    previous_values: FloatArray,
    deltas: FloatArray,
) -> None:
    """Record the change in the objective at consecutive steps of permutation sampling.

    Args:
        values: The objective of each sample, shaped (samples,).
        sample_indexes: From `_build_samples`, shaped (steps, permutations, rows).
        step_features: The feature that each step replaces, shaped (steps, permutations).
        previous_values: The objective before these steps, shaped (rows, permutations). Updated in place.
        deltas: The output, shaped (features, rows, permutations).
    """
    step_count, permutation_count, row_count = sample_indexes.shape
    for step in range(step_count):
        for row in range(row_count):
            for permutation in range(permutation_count):
                index, previous = sample_indexes[step, permutation, row], previous_values[row, permutation]
                value = values[index] if index >= 0 else previous
                deltas[step_features[step, permutation], row, permutation] = value - previous
                previous_values[row, permutation] = value
