"""Static analysis of a rule set: gaps, overlaps, unreachable rules and redundant rules."""

import math
from collections.abc import Iterator
from functools import cached_property

from rulewood.audit.findings import Finding
from rulewood.core.schema import Schema
from rulewood.errors import ModelError
from rulewood.rules.analysis.region_search import (
    DEFAULT_SEARCH_BUDGET,
    BudgetExceededError,
    FirstMatchPartition,
    IntersectionIndex,
    SearchBudget,
)
from rulewood.rules.analysis.regions import InputSpace, iter_set_bits
from rulewood.rules.atoms import RegionMasks
from rulewood.rules.rule import Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet


class RuleSetAnalyzer:
    """Proves properties of a rule set. A search raises BudgetExceededError after `budget` steps."""

    def __init__(self, rule_set: RuleSet, schema: Schema, budget: float = DEFAULT_SEARCH_BUDGET) -> None:
        self.rule_set, self.rules, self.budget = rule_set, rule_set.rules, budget
        self.space = InputSpace(rule_set.get_input_features(schema), [rule.conditions for rule in self.rules])
        self._boxes = [self.space.intersect_regions({}, box) for box in self.space.boxes]

    @cached_property
    def regions(self) -> list[tuple[RegionMasks, int]]:
        """A partition of the input space by the index of the rule that fires, which is -1 in a gap."""
        partition = FirstMatchPartition(self.space, range(len(self.rules)))
        return list(partition.iter_regions({}, SearchBudget(self.budget)))

    @cached_property
    def _intersection_index(self) -> IntersectionIndex:
        """An index for finding the rules whose boxes intersect a region."""
        return IntersectionIndex(self.space, self.space.boxes)

    def find_gaps(self) -> Iterator[Finding]:
        """Yield a finding for each region that no rule covers. A `sum` rule set has no gaps."""
        if self.rule_set.hit_policy is HitPolicy.SUM or {} in self._boxes:
            return
        for region, rule in self.regions:
            if rule < 0:
                yield Finding("No rule holds here.", (), (self.space.build_example(region),))

    def find_overlaps(self) -> Iterator[Finding]:
        """Yield a finding for each pair of rules that match the same input, which a `unique` set forbids.

        A rule that is the first match in its entire box overlaps no earlier rule, and is skipped.
        """
        try:
            unshadowed_rules = {
                rule for region, rule in self.regions if rule >= 0 and self._is_entire_box(rule, region)
            }
        except BudgetExceededError:
            unshadowed_rules = set()
        for later, box in enumerate(self._boxes):
            if later in unshadowed_rules or box is None:
                continue
            for earlier in iter_set_bits(self._intersection_index(box) & (1 << later) - 1):
                if (intersection := self.space.intersect_regions(box, self.space.boxes[earlier])) is not None:
                    ids = self.rules[earlier].id, self.rules[later].id
                    yield Finding(
                        "Rules {} and {} both hold here.".format(*ids),
                        ids,
                        (self.space.build_example(intersection),),
                    )

    def find_unreachable_rules(self) -> Iterator[Finding]:
        """Yield a finding for each rule that is unsatisfiable or fully shadowed by earlier rules."""
        budget = SearchBudget(self.budget)
        for index, (rule, box) in enumerate(zip(self.rules, self._boxes, strict=True)):
            if box is None:
                yield Finding(f"No input can pass the conditions of rule {rule.id}.", (rule.id,))
            elif (
                self.rule_set.hit_policy is HitPolicy.FIRST
                and self._find_firing_point(index, box, budget) is None
            ):
                message = f"Rule {rule.id} never fires: earlier rules take every input that it holds for."
                yield Finding(message, (rule.id,), (self.space.build_example(box),))

    def find_redundant_rules(self) -> Iterator[Finding]:
        """Yield a finding for each reachable rule whose removal would change no prediction."""
        budget = SearchBudget(self.budget)
        for index, (rule, box) in enumerate(zip(self.rules, self._boxes, strict=True)):
            if box is None:
                continue
            if self.rule_set.hit_policy is HitPolicy.SUM and not rule.points:
                yield Finding(f"Rule {rule.id} adds no points.", (rule.id,), (self.space.build_example(box),))
            elif self.rule_set.hit_policy is HitPolicy.FIRST:
                firing_point = self._find_firing_point(index, box, budget)
                if firing_point is not None and not self._affects_predictions(index, box, budget):
                    message = (
                        f"Removing rule {rule.id} would change no prediction: later rules agree with it."
                    )
                    firing_point = self._intersection_index.expand_point(firing_point, box, (1 << index) - 1)
                    yield Finding(message, (rule.id,), (self.space.build_example(firing_point),))

    def _is_entire_box(self, rule_index: int, region: RegionMasks) -> bool:
        """Return whether `region` equals the box of the rule at `rule_index`."""
        box, full_region = self._boxes[rule_index] or {}, self.space.full_region
        return region == {
            input_index: mask for input_index, mask in box.items() if mask != full_region[input_index]
        }

    def _find_firing_point(
        self, index: int, region: RegionMasks, budget: SearchBudget, ignored_rules: int = 0
    ) -> RegionMasks | None:
        """Return a point of `region` that no rule before `index` matches, or None.

        `ignored_rules` is a bit mask of the rules to treat as removed.
        """
        return self._intersection_index.find_uncovered_point(
            region, (1 << index) - 1 & ~ignored_rules, budget
        )

    def _affects_predictions(self, index: int, box: RegionMasks, budget: SearchBudget) -> bool:
        """Return whether removing the rule at `index` would change a prediction or open a gap."""
        for later in iter_set_bits(self._intersection_index(box) >> index + 1 << index + 1):
            intersection = self.space.intersect_regions(box, self.space.boxes[later])
            differs = _get_prediction(self.rules[later]) != _get_prediction(self.rules[index])
            if (
                differs
                and intersection is not None
                and self._find_firing_point(later, intersection, budget, 1 << index) is not None
            ):
                return True
        return self._find_firing_point(len(self.rules), box, budget, 1 << index) is not None


def _get_prediction(rule: Rule) -> float | None:
    """Return the rule's predicted class index, or its value for a numeric target."""
    return rule.probabilities.index(max(rule.probabilities)) if rule.probabilities else rule.value


def validate_rule_coverage(rule_set: RuleSet, schema: Schema) -> None:
    """Check that the rules cover every input and, in a `unique` set, do not overlap.

    Raises:
        ModelError: There is a gap or an overlap, or the search for gaps exceeded its budget.
    """
    analyzer = RuleSetAnalyzer(
        rule_set,
        schema,
        DEFAULT_SEARCH_BUDGET + 100 * len(rule_set.rules) * math.log2(len(rule_set.rules) + 1),
    )
    try:
        finding = next(analyzer.find_gaps(), None)
    except BudgetExceededError:
        raise ModelError(
            "These rules are too tangled to prove that one always holds. Add a default rule."
        ) from None
    if finding is None and rule_set.hit_policy is HitPolicy.UNIQUE:
        finding = next(analyzer.find_overlaps(), None)
    if finding:
        record = ", ".join(f"{name} = {value!r}" for name, value in finding.witnesses[0].items())
        raise ModelError(f"The rules cannot be published. {finding.message[:-1]}: {record}.")
