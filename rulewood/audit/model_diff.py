"""`diff`: the exact input regions in which two rule sets give different outcomes."""

from collections import defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import islice

from rulewood.audit.decision_list import FlattenedRuleList, merge_features
from rulewood.audit.diff_regions import DiffRegion, ModelDiff, merge_regions
from rulewood.audit.flows.diff import confirm_derived_regions, diff_flows
from rulewood.audit.flows.probe import is_computed
from rulewood.audit.swap_analysis import select_compared_models
from rulewood.core.schema import Feature
from rulewood.errors import ModelError
from rulewood.model import Model
from rulewood.rules.analysis.region_search import (
    DEFAULT_SEARCH_BUDGET,
    BudgetExceededError,
    FirstMatchPartition,
    SearchBudget,
)
from rulewood.rules.analysis.regions import InputSpace
from rulewood.rules.atoms import RegionMasks
from rulewood.rules.language.formatting import format_condition

_MAX_EDITS = 100


def supports_region_diff(old: Model, new: Model) -> bool:
    """Return whether `diff` can compare the two models."""
    if _requires_flow_diff(*select_compared_models(old, new)):
        return True
    try:
        _merge_compared_features(old, new)
    except ModelError:
        return False
    return all(model.body.has_deciding_rule for model in (old, new))


def _merge_compared_features(old: Model, new: Model) -> dict[str, Feature]:
    """Merge the input features of both models, including policy fields only if both have a policy."""
    return merge_features(item for model in select_compared_models(old, new) for item in model.input_features)


def _requires_flow_diff(old: Model, new: Model) -> bool:
    """Return whether the rules and bands of the two models are not all that can differ."""
    old_steps, new_steps = (
        {step.name: step.expression for step in model.active_derivation.steps}
        if model.active_derivation
        else {}
        for model in (old, new)
    )
    return is_computed(old) or is_computed(new) or old_steps != new_steps


def diff(old: Model, new: Model, limit: int | None = 100, budget: float = DEFAULT_SEARCH_BUDGET) -> ModelDiff:
    """Find the input regions in which two rule models give different outcomes, without using any data.

    Decisions are compared if both models have a policy, and predictions otherwise. For a flow, a computed
    policy or changed derived features, the result lists the changed statements, and its regions are those of
    the tables and rules that test the same values in both.

    Args:
        old: The baseline model, with a `unique` or `first` rule set.
        new: The model to compare with it, also with a `unique` or `first` rule set.
        limit: The maximum number of regions to return, or None for all.
        budget: The maximum number of search steps. If it is exceeded, the result is partial.

    Returns:
        A `ModelDiff` with the disjoint regions, each with both outcomes and an example record.

    Raises:
        ModelError: A model is not a `unique` or `first` rule set, or the models parse a feature differently.
    """
    old, new = select_compared_models(old, new)
    if _requires_flow_diff(old, new):
        return diff_flows(old, new, limit, budget)
    use_policy = bool(old.policy and new.policy)
    features = _merge_compared_features(old, new)
    old_rules, new_rules = (FlattenedRuleList(model, features, use_policy) for model in (old, new))
    space = InputSpace(list(features.values()), old_rules.conjunctions + new_rules.conjunctions)
    old_partition, new_partition = (
        _OutcomePartition(space, old_rules, 0),
        _OutcomePartition(space, new_rules, len(old_rules.conjunctions)),
    )
    regions_by_change: defaultdict[tuple[str, str], list[RegionMasks]] = defaultdict(list)
    is_complete, search_budget = True, SearchBudget(budget)
    try:
        for edited_region in _iter_edited_regions(space, old_rules, new_rules, search_budget):
            for region, old_outcome in old_partition.iter_regions(edited_region, search_budget):
                for subregion, new_outcome in new_partition.iter_regions(
                    region, search_budget, excluded_outcome=old_outcome
                ):
                    regions_by_change[old_outcome, new_outcome].append(subregion)
    except BudgetExceededError:
        is_complete = False
    merged = [
        (box, change) for change, boxes in regions_by_change.items() for box in merge_regions(space, boxes)
    ]
    merged.sort(key=lambda item: len(item[0]))
    non_fallback_region = old_rules.compute_non_fallback_region(space) if use_policy else {}
    regions = (
        diff_region
        for box, change in merged
        for diff_region in _iter_diff_regions(space, box, *change, non_fallback_region)
    )
    compared_output = "decision" if use_policy else "prediction" if old.schema.labels else "value"
    result = ModelDiff(compared_output, is_complete, len(merged), list(islice(regions, limit)))
    return confirm_derived_regions((old, new), result, budget) if old.active_derivation else result


def _iter_edited_regions(
    space: InputSpace, old_rules: FlattenedRuleList, new_rules: FlattenedRuleList, budget: SearchBudget
) -> Iterator[RegionMasks]:
    """Yield the regions that added, removed or reordered rules cover.

    Elsewhere only shared rules match, in the same order, so the outcomes are equal. With more than
    `_MAX_EDITS` edits, yield the entire input space.
    """
    old, new = (
        list(zip(rule_list.conjunctions, rule_list.outcomes, strict=True))
        for rule_list in (old_rules, new_rules)
    )
    edits = set(range(len(old) + len(new)))
    if len(set(old) ^ set(new)) <= _MAX_EDITS:
        for old_start, new_start, size in SequenceMatcher(
            None, old, new, autojunk=False
        ).get_matching_blocks():
            edits.difference_update(
                range(old_start, old_start + size), range(len(old) + new_start, len(old) + new_start + size)
            )
    if len(edits) > _MAX_EDITS:
        yield {}
    else:
        yield from (
            box
            for box, edit in FirstMatchPartition(space, sorted(edits)).iter_regions({}, budget)
            if edit >= 0
        )


class _OutcomePartition:
    """Partitions the joint input space by one model's outcome."""

    def __init__(self, space: InputSpace, rule_list: FlattenedRuleList, offset: int) -> None:
        outcomes = dict(enumerate(rule_list.outcomes, offset))
        self._get_outcome = outcomes.get
        first_rule_index = offset + rule_list.policy_clause_count
        self._policy = FirstMatchPartition(space, range(offset, first_rule_index))
        self._model = FirstMatchPartition(space, range(first_rule_index, offset + len(outcomes)))
        self._outcome_bits = {
            outcome: 1 << index for index, outcome in enumerate({*rule_list.outcomes, _NO_RULE})
        }
        self._reachable_outcomes = self._model.compute_reachable_masks(
            lambda box: self._outcome_bits[outcomes.get(box, _NO_RULE)]
        )

    def iter_regions(
        self, within: RegionMasks, budget: SearchBudget, excluded_outcome: str = ""
    ) -> Iterator[tuple[RegionMasks, str]]:
        """Yield each subregion of `within` with its outcome, skipping those that have `excluded_outcome`."""
        excluded_bit = self._outcome_bits.get(excluded_outcome)
        for region, clause in self._policy.iter_regions(within, budget):
            model_regions = self._model.iter_regions(
                region, budget, lambda node: self._reachable_outcomes[node] == excluded_bit
            )
            for subregion, rule in [(region, clause)] if clause >= 0 else model_regions:
                if (outcome := self._get_outcome(rule, _NO_RULE)) != excluded_outcome:
                    yield subregion, outcome


_NO_RULE = "(no rule)"


def _iter_diff_regions(
    space: InputSpace, box: RegionMasks, before: str, after: str, non_fallback_region: RegionMasks
) -> Iterator[DiffRegion]:
    """Yield a `DiffRegion` for each conjunction of `box`.

    Features that are constrained only to not trigger the fallback are summarized in a single term.
    """
    features = {feature.name: feature for feature in space.features}
    fallback_only_names = {
        space.features[input_index].name
        for input_index, mask in non_fallback_region.items()
        if box.get(input_index) == mask != space.full_region[input_index]
    }
    for conditions in space.to_conjunctions(box):
        terms = [
            format_condition(condition, features[condition.feature])
            for condition in conditions
            if condition.feature not in fallback_only_names
        ]
        if fallback_only_names:
            terms.append(f"no doubt about {', '.join(sorted(fallback_only_names))}")
        input_indexes = {feature.name: input_index for input_index, feature in enumerate(space.features)}
        condition_masks = {
            input_indexes[condition.feature]: space.atoms[input_indexes[condition.feature]].compute_mask(
                condition
            )
            for condition in conditions
        }
        example = space.build_example(space.intersect_regions(box, condition_masks) or box)
        yield DiffRegion(
            f"IF {' AND '.join(terms) or 'always'} THEN {before} → {after}",
            before,
            after,
            example,
            conditions,
        )
