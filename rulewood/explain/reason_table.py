"""The code and text of a reason, which depend on the input, its value and the source of the decision."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from rulewood.core.result import PolicyDecision, Reason
from rulewood.core.schema import Feature, Schema
from rulewood.core.values import format_exact_number
from rulewood.explain.baselines import BaselineFinder
from rulewood.explain.objective import AdverseObjective
from rulewood.policy.decisions import POLICY_REASON, POLICY_RULE_PHRASE
from rulewood.policy.definition import DECLINE, Policy, ReasonText
from rulewood.policy.fallback import FALLBACK_TRIGGERS, OUT_OF_RANGE
from rulewood.rules.atoms import FeatureAtoms
from rulewood.rules.conditions import CategorySet, Condition, Interval, intersect_conditions
from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.jit import inline_kernel


class ReasonContext(NamedTuple):
    """The source of a decision, to the extent that it affects the code and text of a reason."""

    sign: int
    """The adverse direction of the objective, or 0 if the model's most favorable values do not apply."""
    is_policy_rule: bool = False
    fallback_trigger: str | None = None


class ReasonTable:
    """Every reason that a model can give, and a lookup table from an input's value to its reason.

    Attributes:
        reasons: The distinct reasons, with contribution 0. `ScoringResult.reason_indexes` refers to these.
            The first are the inputs' general reasons, in input order, which older log entries refer to.
        outcome_contexts: The index of the context of each policy decision, or of each class if there is no
            policy.
        lookup_table: The array that `find_reason_index` reads.
    """

    def __init__(
        self,
        schema: Schema,
        input_features: Sequence[Feature],
        policy: Policy | None,
        decisions: Sequence[PolicyDecision],
        objective: AdverseObjective,
        baseline_finder: BaselineFinder | None,
    ) -> None:
        self._texts = policy.reason_texts if policy else {}
        self._conditional_texts = policy.conditional_reason_texts if policy else ()
        self._has_specific_reasons = bool(policy and policy.has_specific_reasons)
        self._find_favorable_values = (
            cache(baseline_finder.find_most_favorable_values) if baseline_finder else None
        )
        self._adverse_phrase = (
            "counted against the applicant"
            if schema.favorable is None
            else f"lowered the probability that {schema.target.name} is {schema.favorable}"
        )
        contexts = (
            _list_contexts(policy, decisions, objective)
            if policy
            else [ReasonContext(1)] * len(schema.labels)
        )
        self._contexts = list(dict.fromkeys(contexts))
        self.outcome_contexts: IntArray = np.array(list(map(self._contexts.index, contexts)), np.int64)
        self.reasons = [
            self._build_general_reason(feature.name, ReasonContext(0)) for feature in input_features
        ]
        self._reason_indexes = {reason: index for index, reason in enumerate(self.reasons)}
        self.policy_reason_index = self._add_reason(POLICY_REASON)
        sections = list(map(self._build_section, input_features))
        header = np.zeros((len(sections) + 1, 1 + len(self._contexts)))
        header[:, 0] = np.cumsum([len(header), *map(len, sections)])
        self.lookup_table: FloatArray = np.concatenate([header, *sections])

    def _add_reason(self, reason: Reason) -> int:
        """Return the index of `reason` in `reasons`, appending it if it is new."""
        if reason not in self._reason_indexes:
            self._reason_indexes[reason] = len(self.reasons)
            self.reasons.append(reason)
        return self._reason_indexes[reason]

    def _build_section(self, feature: Feature) -> FloatArray:
        """Build the rows of `lookup_table` for one input: the missing value, then ascending intervals."""
        cases = [list(self._iter_cases(feature, context)) for context in self._contexts]
        atoms = FeatureAtoms(
            feature, (condition for context_cases in cases for condition, _ in context_cases)
        )
        section = np.empty((1 + atoms.atom_count, 1 + len(cases)))
        section[:2, 0] = -math.inf
        section[2:, 0] = atoms.cuts if feature.is_numeric else np.arange(1, atoms.atom_count)
        for column, (context, context_cases) in enumerate(zip(self._contexts, cases, strict=True), start=1):
            section[:, column] = self._add_reason(self._build_general_reason(feature.name, context))
            for condition, reason in reversed(context_cases):  # In reverse, so that the first match wins.
                mask = np.frombuffer(atoms.compute_mask(condition).to_bytes(len(section), "little"), np.uint8)
                matches = np.unpackbits(mask, count=len(section), bitorder="little").astype(bool)
                section[matches, column] = self._add_reason(reason)
        is_distinct = np.append([True, True], (section[2:, 1:] != section[1:-1, 1:]).any(axis=1))
        return np.compress(is_distinct, section, axis=0)

    def _build_general_reason(self, name: str, context: ReasonContext) -> Reason:
        """Build the reason for a value of the feature `name` that matches no case."""
        if trigger_name := context.fallback_trigger:
            return self._build_specific_reason(
                name, trigger_name, FALLBACK_TRIGGERS[trigger_name].reason_text
            )
        text = self._texts.get(name, ReasonText(f"{name} {self._get_adverse_phrase(context)}"))
        return Reason(text.code or name, text.text, name, 0.0)

    def _get_adverse_phrase(self, context: ReasonContext) -> str:
        """Return the default text that follows the feature's name."""
        return POLICY_RULE_PHRASE if context.is_policy_rule else self._adverse_phrase

    def _build_specific_reason(self, name: str, suffix: str, phrase: str) -> Reason:
        """Build a built-in reason. Its code has `suffix` if the feature's code denotes the policy's text."""
        code = name
        if text := self._texts.get(name):
            code = f"{name}:{suffix.replace(' ', '_')}" if self._has_specific_reasons else text.code or name
        return Reason(code, f"{name} {phrase}", name, 0.0)

    def _iter_cases(self, feature: Feature, context: ReasonContext) -> Iterator[tuple[Condition, Reason]]:
        """Yield the conditions under which the general reason does not apply, in order of precedence."""
        if not self._has_specific_reasons:
            return
        name = feature.name
        for condition, text in self._conditional_texts:
            if condition.feature == name and isinstance(condition, Interval) == feature.is_numeric:
                yield _restrict_condition(condition, feature), Reason(text.code or name, text.text, name, 0.0)
        if context.fallback_trigger:
            return
        for trigger in FALLBACK_TRIGGERS.values():
            # A policy rule tests the number itself, so its text holds outside the training range too.
            if trigger.applies_to(feature, True) and not (trigger is OUT_OF_RANGE and context.is_policy_rule):
                reason = self._build_specific_reason(name, trigger.name, trigger.reason_text)
                yield from ((condition, reason) for condition in trigger.build_conditions(feature))
        for code in feature.special_codes:
            phrase = f"has the special code {format_exact_number(code)}"
            yield (
                Interval(name, code, code, high_closed=True),
                self._build_specific_reason(name, "special", phrase),
            )
        if name in self._texts and context.sign and self._find_favorable_values:
            conditions, has_worse_values = self._find_favorable_values(name, context.sign)
            phrase = f"{self._get_adverse_phrase(context)}, although its value is among the most favorable"
            for condition in conditions if has_worse_values or not context.is_policy_rule else ():
                yield (
                    _restrict_condition(condition, feature),
                    self._build_specific_reason(name, "best", phrase),
                )


def _restrict_condition(condition: Condition, feature: Feature) -> Condition:
    """Remove from `condition` the categories that `feature` lacks and the special codes that it omits."""
    if isinstance(condition, CategorySet):
        return replace(condition, values=tuple(sorted({*condition.values} & {*feature.categories})))
    unnamed_codes = tuple(code for code in feature.special_codes if code not in condition.special_codes)
    return intersect_conditions(
        condition, Interval(feature.name, matches_missing=True, special_codes=unnamed_codes)
    )


def _list_contexts(
    policy: Policy, decisions: Sequence[PolicyDecision], objective: AdverseObjective
) -> list[ReasonContext]:
    """List the context of each of `decisions`: the policy rules, the bands, then the fallback decisions."""
    signs = set(objective.band_signs)
    rule_sign = signs.pop() if len(signs) == 1 else 0
    return [
        # A value that is declined on its own is unfavorable, whatever its effect in the model.
        *(
            ReasonContext(
                0 if len(rule.conditions) == 1 and rule.decision.casefold() == DECLINE else rule_sign, True
            )
            for rule in policy.rules
        ),
        *map(ReasonContext, objective.band_signs),
        *(
            ReasonContext(0, fallback_trigger=decision.fallback_trigger)
            for decision in decisions[len(policy.rules) + len(policy.bands) :]
        ),
    ]


@inline_kernel
def find_reason_index(table: FloatArray, input_index: int, value: float, context_index: int) -> int:
    """Return the index in `ReasonTable.reasons` for an input's `value`, by binary search.

    Args:
        table: Shaped (rows, 1 + contexts). Column 0 of the first rows holds the start of each input's
            section. A section has a row for the missing value, then one for each interval. Such a row holds
            the interval's lower bound, and then its reason index in each context.
        input_index: The input.
        value: The input's encoded value.
        context_index: An item of `ReasonTable.outcome_contexts`.
    """
    low, high = int(table[input_index, 0]), int(table[input_index + 1, 0])
    while high - low > 1:  # NaN fails every comparison, and so selects the first row.
        middle = (low + high) // 2
        if value >= table[middle, 0]:
            low = middle
        else:
            high = middle
    return int(table[low, 1 + context_index])
