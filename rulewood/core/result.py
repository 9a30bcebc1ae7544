"""Prediction results: `ScoringResult` for a block of rows, and `Answer` for one record."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rulewood.utils.array_types import FloatArray, IntArray

OutputValue: TypeAlias = "float | str | bool | list[OutputValue] | dict[str, OutputValue] | None"
"""The value of a computed output. A date is YYYY-MM-DD text."""
PolicyOutputs: TypeAlias = tuple[tuple[str, float | str], ...]


class ScoringResult(NamedTuple):
    """The outputs for a block, as arrays whose last axis is rows. An output that does not apply is None."""

    prediction: IntArray | None = None
    """The most probable class, as an int32 index into the labels. A tie goes to the first label."""
    probabilities: FloatArray | None = None
    """Shaped (classes, rows)."""
    value: FloatArray | None = None
    score: FloatArray | None = None
    fired_rules: IntArray | None = None
    """Indexes into `Scorer.rules`, shaped (maximum rules fired per row, rows). -1 means no rule."""
    decision_indexes: IntArray | None = None
    """Indexes into `Scorer.policy_decisions`, if there is a policy. Negative indexes count from the end."""
    reason_indexes: IntArray | None = None
    """Indexes into `Model.reason_templates`, shaped (4, rows), most adverse first. -1 means none."""
    outputs: FloatArray | None = None
    """The registers of `CompiledFlow.outputs`, shaped (registers, rows), if the policy is computed."""
    output_texts: NDArray[np.object_] | None = None
    """The strings of the outputs in `FlowScorer.text_output_rows`, shaped (outputs, rows)."""
    step_hits: IntArray | None = None
    """For each of `CompiledFlow.step_hits`, the table row that held or 0 if the model ran, or else -1."""

    @classmethod
    def from_probabilities(cls, probabilities: FloatArray) -> "ScoringResult":
        """Create a result from `probabilities`, shaped (classes, rows), with their argmax as prediction."""
        return cls(probabilities.argmax(axis=0).astype(np.int32), probabilities)


class FiredRule(NamedTuple):
    """A rule that matched a record.

    Attributes:
        id: The rule's id in its rule set.
        text: The rule in rule text syntax.
    """

    id: int
    text: str


class PolicyDecision(NamedTuple):
    """A policy's decision for a record, and its source."""

    decision: str
    """The decision, such as "approve"."""
    decided_by: str
    """The band, policy rule or fallback that made the decision."""
    outputs: PolicyOutputs
    """The (name, value) pairs of the outputs that the policy assigns with this decision."""
    is_adverse: bool
    """Whether the decision is adverse, and so gets reason codes by default."""
    field_names: tuple[str, ...]
    """The fields of the policy rule or fallback trigger that decided. Empty if a band decided."""
    fallback_trigger: str | None = None
    """The name of the trigger, if the policy's fallback made the decision."""


class Reason(NamedTuple):
    """A reason code: one feature that contributed to an adverse result."""

    code: str
    """The code that the policy assigns to the feature, or by default the feature's name."""
    text: str
    """The human-readable explanation."""
    feature: str
    """The feature's name. Empty if no field accounts for the decision."""
    contribution: float
    """The feature's adverse contribution. 0 unless the result of the model decided."""


class Change(NamedTuple):
    """A counterfactual: new field values that the policy approves."""

    values: dict[str, float | str]
    """The new value of each changed field. Empty if the record is already approved."""
    decision: str
    """The decision for the changed record."""
    smallest: bool = True
    """Whether the change is proven minimal. False if there were too many combinations to search them all."""


class Answer(NamedTuple):
    """The result of scoring one record. It is immutable."""

    prediction: str | None = None
    """The most probable class, or None for a numeric target."""
    label_probabilities: tuple[tuple[str, float], ...] = ()
    """The (label, probability) pairs. A tuple, because one cached answer can be returned to many callers."""
    value: float | None = None
    """The predicted value of a numeric target, or None for classification."""
    score: float | None = None
    """The score in points, or None if the model has no score."""
    rules: tuple[FiredRule, ...] = ()
    """The rules that fired. Empty if the model has no rules."""
    policy_decision: PolicyDecision | None = None
    """The policy's decision and its source, or None if the model has no policy."""
    reasons: tuple[Reason, ...] = ()
    """Up to four reason codes, most adverse first. Empty if none were computed."""
    computed_outputs: tuple[tuple[str, OutputValue], ...] | None = None
    """The (name, value) pairs of a flow's outputs. None if they are the constants of `policy_decision`."""
    step_hits: tuple[int, ...] = ()
    """For each of a flow's tables and models, the row that held or 0 if the model ran, or else -1."""
    missing: tuple[str, ...] = ()
    """The names of the input fields whose value is missing."""
    unseen: tuple[str, ...] = ()
    """The names of the input fields whose category was not seen in training."""
    out_of_range: tuple[str, ...] = ()
    """The names of the input fields whose number is out of range, given their training range."""

    @property
    def probabilities(self) -> dict[str, float]:
        """The probability of each class, by label. Empty for a numeric target."""
        return dict(self.label_probabilities)

    @property
    def decision(self) -> str | None:
        """The policy's decision, such as "approve", or None if the model has no policy."""
        return self.policy_decision.decision if self.policy_decision else None

    @property
    def decided_by(self) -> str | None:
        """The band, policy rule or fallback that made the decision, or None if the model has no policy."""
        return self.policy_decision.decided_by if self.policy_decision else None

    @property
    def outputs(self) -> dict[str, OutputValue]:
        """The outputs that the policy or flow assigned, by name. Empty if there are none."""
        if self.computed_outputs is not None:
            return dict(self.computed_outputs)
        return dict(self.policy_decision.outputs) if self.policy_decision else {}

    def with_policy_decision(self, policy_decision: PolicyDecision) -> "Answer":
        """Return a copy with `policy_decision` set, and with no reasons and no input flags."""
        return tuple.__new__(Answer, (*self[:5], policy_decision, (), None, (), (), (), ()))

    def with_reasons(self, reasons: tuple[Reason, ...]) -> "Answer":
        """Return a copy with `reasons` set, and with no input flags."""
        return tuple.__new__(Answer, (*self[:6], reasons, None, (), (), (), ()))

    @property
    def warnings(self) -> list[str]:
        """One warning message for each field in `unseen` and in `out_of_range`."""
        messages = [f"Field {name!r} holds a category that training did not see." for name in self.unseen]
        for name in self.out_of_range:
            messages.append(f"Field {name!r} holds a number far outside its training range.")  # noqa: PERF401
        return messages
