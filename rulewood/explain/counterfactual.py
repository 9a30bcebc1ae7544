"""Counterfactual search: the lowest-cost change to a record that makes the policy approve it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rulewood.core.predictor import Scorer
from rulewood.core.result import Change
from rulewood.core.schema import Feature
from rulewood.explain.background import BackgroundDistribution
from rulewood.explain.candidate_values import iter_numeric_candidates, list_category_candidates
from rulewood.explain.objective import AdverseObjective
from rulewood.policy.definition import Policy
from rulewood.rules.conditions import Condition
from rulewood.rules.matcher import RuleMatcher
from rulewood.rules.ruleset import RuleSet
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray

_MAX_CANDIDATES, _BATCH_SIZE = 20_000, 2000
_BEAM_WIDTH, _MAX_BEAM_ITERATIONS = 8, 24


class _FieldCandidates(NamedTuple):
    """The candidate values of one field, in ascending order of cost. Index 0 leaves the field unchanged."""

    name: str
    values: list[float | str]
    costs: FloatArray
    encoded_values: dict[int, FloatArray]
    """Keyed by input index, because the predictor and the policy may each encode the field."""


class CounterfactualProblem(NamedTuple):
    """The parts of a model that the search reads."""

    rule_set: RuleSet
    policy: Policy
    input_features: Sequence[Feature]
    """The rule set's inputs, followed by `policy.fields`."""
    scorer: Scorer
    """Applies both the rule set and the policy."""
    objective: AdverseObjective
    background: BackgroundDistribution | None
    extra_candidates: Mapping[str, Sequence[tuple[float, float]]] = {}
    """(value, cost) pairs for the fields that expressions read. With any, the search is heuristic."""


def find_counterfactual(problem: CounterfactualProblem, row: Sequence[float]) -> Change | None:
    """Search for the lowest-cost change to the policy's changeable fields that gets `row` approved.

    Args:
        problem: The model to search.
        row: The encoded record, with one value per item of `problem.input_features`.

    Returns:
        The change, which is empty if `row` is already approved, or None if no change was found.
    """
    return _CounterfactualSearch(problem, np.array(row, np.float64)).run()


class _CounterfactualSearch:
    """Enumerates candidates in order of cost, and falls back to beam search if there are too many.

    A candidate is one value index per field. Arrays of candidates are shaped (fields, candidates).
    """

    def __init__(self, problem: CounterfactualProblem, row: FloatArray) -> None:
        self._problem, self._policy, self._rules, self._row = (
            problem,
            problem.policy,
            problem.rule_set.rules,
            row,
        )
        input_names = {feature.name for feature in problem.input_features}
        self._fields = [
            self._build_field_candidates(name)
            for name in dict.fromkeys(problem.policy.changeable_fields)
            if name in input_names
        ]
        self._is_approval = np.array(
            [not decision.is_adverse for decision in problem.scorer.policy_decisions]
        )
        signs, rule_count = problem.objective.band_signs, len(problem.policy.rules)
        self._signs = np.zeros(len(self._is_approval))
        self._signs[rule_count : rule_count + len(signs)] = signs

    def _build_field_candidates(self, name: str) -> _FieldCandidates:
        """Collect, sort and encode the candidate values of the field `name`."""
        problem = self._problem
        features = {
            input_index: feature
            for input_index, feature in enumerate(problem.input_features)
            if feature.name == name
        }
        conditions = self._list_conditions(name) + [
            condition
            for rule in self._policy.rules
            for condition in rule.conditions
            if condition.feature == name
        ]
        histogram = problem.background.histograms.get(name) if problem.background else None
        first_index, feature = next(iter(features.items()))
        value_costs: Sequence[tuple[float | str, float]] = (
            list(iter_numeric_candidates(feature, conditions, histogram, float(self._row[first_index])))
            if feature.is_numeric
            else list_category_candidates(list(features.values()), conditions, histogram)
        )
        value_costs = sorted(
            [*value_costs, *problem.extra_candidates.get(name, ())], key=lambda pair: pair[1]
        )
        values = [value for value, _ in value_costs]
        encoded_values = {
            input_index: np.array([self._row[input_index], *map(input_feature.encode, values)])
            for input_index, input_feature in features.items()
        }
        return _FieldCandidates(
            name, ["", *values], np.array([0, *(cost for _, cost in value_costs)], np.float64), encoded_values
        )

    def _list_conditions(self, name: str) -> list[Condition]:
        """List the rule set's distinct conditions on the field `name`."""
        return list(
            dict.fromkeys(
                condition
                for rule in self._rules
                for condition in rule.conditions
                if condition.feature == name
            )
        )

    def run(self) -> Change | None:
        """Return the lowest-cost approved change that the search finds, or None."""
        candidates, is_exhaustive = self._enumerate_by_cost()
        decision_indexes, _ = self._evaluate_candidates(candidates)
        is_optimal = is_exhaustive or bool(self._is_approval[decision_indexes].any())
        if not is_optimal:
            candidates = self._run_beam_search()
            decision_indexes, _ = self._evaluate_candidates(candidates)
        if not (approved_indexes := np.flatnonzero(self._is_approval[decision_indexes])).size:
            return None
        value_indexes = zip(self._fields, candidates[:, approved_indexes[0]].tolist(), strict=True)
        values = {
            field.name: field.values[value_index] for field, value_index in value_indexes if value_index
        }
        return Change(
            values,
            self._problem.scorer.policy_decisions[decision_indexes[approved_indexes[0]]].decision,
            is_optimal and not (values and self._problem.extra_candidates),
        )

    def _enumerate_by_cost(self) -> tuple[IntArray, bool]:
        """Return up to `_MAX_CANDIDATES` lowest-cost candidates in order, and whether they are exhaustive."""
        candidates, costs, is_exhaustive = np.zeros((0, 1), np.int32), np.zeros(1), True
        for field in self._fields:
            # Prefix i with value j (from 1) costs at least as much as i * j combinations, which bounds i.
            counts = np.minimum(len(costs), _MAX_CANDIDATES // np.arange(1, len(field.costs) + 1))
            value_indexes = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
            prefix_indexes = np.arange(len(value_indexes)) - np.repeat(counts.cumsum() - counts, counts)
            is_exhaustive &= len(costs) * len(field.costs) <= _MAX_CANDIDATES
            total_costs = costs[prefix_indexes] + field.costs[value_indexes]
            best_indexes = np.argsort(total_costs, kind="stable")[:_MAX_CANDIDATES]
            candidates, costs = (
                np.vstack([candidates[:, prefix_indexes[best_indexes]], value_indexes[best_indexes]]),
                total_costs[best_indexes],
            )
        return candidates, is_exhaustive

    def _run_beam_search(self) -> IntArray:
        """Run a beam search that changes one field per step, from the nearest point of each rule."""
        beam = self._select_beam(self._project_onto_rules())
        for _ in range(_MAX_BEAM_ITERATIONS):
            neighbors = [beam]
            for field_index, field in enumerate(self._fields):
                neighbors.append(np.repeat(beam, len(field.costs), axis=1))
                neighbors[-1][field_index] = np.tile(np.arange(len(field.costs)), beam.shape[1])
            previous_beam, beam = beam, self._select_beam(np.hstack(neighbors))
            if np.array_equal(previous_beam, beam):
                break
        return beam

    def _project_onto_rules(self) -> IntArray:
        """Return the lowest-cost candidate for each rule's conditions, followed by the unchanged record."""
        candidates = np.zeros((len(self._fields), len(self._rules) + 1), np.int32)
        for field_index, field in enumerate(self._fields):
            if conditions := self._list_conditions(field.name):
                input_index, values = next(iter(field.encoded_values.items()))
                groups = [[index] for index in range(len(conditions))]
                matcher = RuleMatcher(
                    [self._problem.input_features[input_index]],
                    [[condition] for condition in conditions],
                    groups,
                )
                nearest_indexes = dict(
                    zip(conditions, (matcher.match_block(values[None]) >= 0).argmax(axis=1), strict=True)
                )
                candidates[field_index, :-1] = [
                    sum(nearest_indexes.get(condition, 0) for condition in rule.conditions)
                    for rule in self._rules
                ]
        return candidates

    def _select_beam(self, candidates: IntArray) -> IntArray:
        """Return the best distinct candidates: approved ones by cost, then others by objective and cost."""
        candidates = np.unique(candidates, axis=1)
        decision_indexes, objective_values = self._evaluate_candidates(candidates)
        costs = sum(
            field.costs[value_indexes] for field, value_indexes in zip(self._fields, candidates, strict=True)
        )
        is_adverse: BoolArray = ~self._is_approval[decision_indexes]
        signs = self._signs[decision_indexes] * is_adverse
        order = np.lexsort(
            np.array(
                [costs + np.zeros(len(objective_values)), signs * objective_values, signs == 0, is_adverse]
            )
        )
        return candidates.take(order[:_BEAM_WIDTH], axis=1)

    def _evaluate_candidates(self, candidates: IntArray) -> tuple[IntArray, FloatArray]:
        """Return the decision index and objective value of each candidate."""
        starts = range(0, candidates.shape[1], _BATCH_SIZE)
        decision_indexes, objective_values = zip(
            *(self._evaluate_batch(candidates[:, start : start + _BATCH_SIZE]) for start in starts),
            strict=True,
        )
        return np.concatenate(decision_indexes), np.concatenate(objective_values)

    def _evaluate_batch(self, candidates: IntArray) -> tuple[IntArray, FloatArray]:
        """Score one batch of candidates, and return their decision indexes and objective values."""
        block = np.repeat(self._row[:, None], candidates.shape[1], axis=1)
        for field, value_indexes in zip(self._fields, candidates, strict=True):
            for input_index, values in field.encoded_values.items():
                block[input_index] = values[value_indexes]
        result = self._problem.scorer.score(block)
        return np.asarray(result.decision_indexes), self._problem.objective.compute_value(result)
