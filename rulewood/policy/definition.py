"""The data classes of a decision policy. Precedence is policy rules, fallback, then bands."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self, TypeAlias

from rulewood.core.predictor import Scorer
from rulewood.core.result import PolicyOutputs, Reason
from rulewood.core.schema import LEARNABLE_KINDS, Feature
from rulewood.core.trained_model import TrainedModel
from rulewood.errors import ModelError
from rulewood.expressions.syntax import Expression
from rulewood.policy.steps import Derivation, NamedStep, TableStep, ValueStep
from rulewood.rules.conditions import Condition

APPROVE, REFER, DECLINE = "approve", "refer", "decline"


def create_range_only_field(feature: Feature) -> Feature:
    """Create the policy field that checks the range of `feature`, a numeric source of a derived feature.

    It is marked by both `had_missing` and `open_ended`. No other numeric field has both, because a declared
    one has only `open_ended`, and a trained one never has it.
    """
    return replace(feature, had_missing=True, open_ended=True)


def is_range_only_field(feature: Feature) -> bool:
    """Return whether `feature` is from `create_range_only_field`, so that a null in it is not flagged."""
    return feature.had_missing and feature.open_ended and feature.can_be_out_of_range


class FlowModel(TrainedModel, Protocol):
    """The parts of `rulewood.model.Model` that a flow uses."""

    @property
    def policy(self) -> "Policy | None": ...

    @property
    def derivation(self) -> Derivation | None: ...

    @property
    def active_derivation(self) -> Derivation | None: ...

    @property
    def derived_features(self) -> tuple[Feature, ...]: ...

    @property
    def inputs(self) -> tuple[Feature, ...]: ...

    @property
    def predictor_scorer(self) -> Scorer: ...

    @property
    def reason_templates(self) -> Sequence[Reason]: ...

    def get_scorer(self, reasons: bool | None) -> Scorer: ...

    def create_reason_model(self, outer_policy: "Policy") -> Self | None: ...


def list_range_checked_sources(derivation: Derivation | None, input_names: Collection[str]) -> list[Feature]:
    """List the fields with a training range that `input_names` are derived from, and do not include."""
    selected = derivation and derivation.select_steps(input_names)
    sources = selected.fields if selected else ()
    return [source for source in sources if source.can_be_out_of_range and source.name not in input_names]


@dataclass(frozen=True)
class PinnedModel:
    """A stored version that a flow runs."""

    reference: str
    """NAME@NUMBER, in the store where the flow was first imported."""
    digest: str
    model: FlowModel = field(compare=False)


@dataclass(frozen=True)
class ModelStep(NamedStep):
    """A MODEL statement."""

    pinned: PinnedModel
    condition: Expression | None = None
    """The WHEN condition. The model's columns are null unless it is true."""


Step: TypeAlias = ValueStep | ModelStep | TableStep


@dataclass(frozen=True)
class ReasonText:
    """The text and optional code that a policy reports when a feature is a reason."""

    text: str
    code: str | None = None


@dataclass(frozen=True)
class PolicyClause:
    """A policy rule or a band. A band has exactly one condition, on a result column, and ELSE has none."""

    conditions: tuple[Condition, ...]
    decision: str
    outputs: PolicyOutputs = ()
    """The outputs that are constant numbers or text."""
    computed_outputs: tuple[tuple[str, Expression], ...] = ()
    reason: ReasonText | None = None

    @property
    def output_names(self) -> list[str]:
        """The names of the constant outputs, and then of the computed ones."""
        return [name for name, _ in (*self.outputs, *self.computed_outputs)]


@dataclass(frozen=True)
class Policy:
    """A parsed policy or flow, which maps fields and model results to a decision and outputs.

    A policy is a flow with one implicit model: the predictor of the `Model` that holds it.
    """

    source: str
    """The original text. It is parsed again for each new version, to recompute an approval rate's cut-off."""
    fields: tuple[Feature, ...] = ()
    """The fields that the policy declares, reads or range-checks. Requests must include them."""
    rules: tuple[PolicyClause, ...] = ()
    bands: tuple[PolicyClause, ...] = ()
    """Exactly one band matches any result. Empty if the last rule is ELSE, or if there is no decision."""
    approvals: tuple[str, ...] = (APPROVE,)
    """The decisions that count as approvals. Every other decision is adverse."""
    fallback_decision: str | None = REFER
    """The decision for missing or unseen inputs, or None to use the model's result regardless."""
    reason_texts: Mapping[str, ReasonText] = field(default_factory=dict)
    changeable_fields: tuple[str, ...] = ()
    conditional_reason_texts: tuple[tuple[Condition, ReasonText], ...] = ()
    """The first whose condition matches a feature's value takes precedence over `reason_texts`."""
    has_specific_reasons: bool = False
    """Whether reasons depend on the value, and every adverse decision has one. False in older versions."""
    steps: tuple[Step, ...] = ()
    """The LET, MODEL and TABLE statements in file order, and then the implicit steps of the rules."""
    tested_values: tuple[Feature, ...] = ()
    """The features through which rules test computed values, and date and text fields."""
    outputs: tuple[tuple[str, Expression], ...] = ()
    """The OUTPUT statements."""
    has_dmn_nulls: bool = False
    """Whether an overlap in a `unique` table, and an absent member of a structure, are null as in DMN."""
    checks_predictor_inputs: bool = True
    """Whether the predictor's inputs can trigger the fallback. Only an eligibility policy clears it."""

    @cached_property
    def is_computed(self) -> bool:
        """Whether there is more than bands and rules that test number and category fields against constants.

        Code that reads `rules` and `bands` as the whole policy applies only if this is false.
        """
        return bool(
            self.steps
            or self.tested_values
            or self.outputs
            or not self.bands
            or any(clause.computed_outputs or clause.reason for clause in (*self.rules, *self.bands))
            or any(field.bounds or field.kind not in LEARNABLE_KINDS for field in self.fields)
        )

    @property
    def explicit_fields(self) -> tuple[Feature, ...]:
        """The `fields` that `source` declares or reads."""
        return tuple(field for field in self.fields if not is_range_only_field(field))

    @property
    def has_decisions(self) -> bool:
        """False for a flow that has only outputs."""
        return bool(self.rules or self.bands)

    @property
    def model_steps(self) -> list[ModelStep]:
        """The MODEL statements."""
        return [step for step in self.steps if isinstance(step, ModelStep)]

    @cached_property
    def rule_features(self) -> dict[str, Feature]:
        """The feature that each condition of a rule refers to, by name."""
        return {feature.name: feature for feature in (*self.fields, *self.tested_values)}

    @property
    def clause_output_names(self) -> list[str]:
        """The names of the outputs that the rules and bands assign, in order of first use."""
        return list(
            dict.fromkeys(name for clause in (*self.rules, *self.bands) for name in clause.output_names)
        )

    @property
    def output_names(self) -> list[str]:
        """`clause_output_names`, and then the names of `outputs`."""
        return [*self.clause_output_names, *(name for name, _ in self.outputs)]

    def get_pinned_model(self, reference: str) -> PinnedModel:
        """Return the version `reference` of a MODEL statement. Raise ModelError if none names it."""
        pinned_models = {step.pinned.reference: step.pinned for step in self.model_steps}
        if reference not in pinned_models:
            raise ModelError(f"There is no model {reference!r}. Only a store can find a model by its name.")
        return pinned_models[reference]

    def keep_only_bands(self) -> "Policy":
        """Return a copy with only the bands and the reason texts, which reads only the model's result."""
        bands = tuple(replace(band, computed_outputs=(), reason=None) for band in self.bands)
        return replace(
            self,
            fields=(),
            rules=(),
            bands=bands,
            fallback_decision=None,
            steps=(),
            tested_values=(),
            outputs=(),
        )

    def add_reason_texts(self, other: "Policy") -> "Policy":
        """Return a copy that also has the reason texts of `other`, where it has none of its own."""
        return replace(
            self,
            reason_texts={**other.reason_texts, **self.reason_texts},
            conditional_reason_texts=(*self.conditional_reason_texts, *other.conditional_reason_texts),
        )

    def is_known_non_approval(self, rule: PolicyClause) -> bool:
        """Return whether the decision of `rule` is not an approval and is decline, refer or a band's.

        Any other decision, such as `accept`, may mean approval to the caller.
        """
        known_decisions = {DECLINE, REFER, *(band.decision.casefold() for band in self.bands)}
        return rule.decision not in self.approvals and rule.decision.casefold() in known_decisions
