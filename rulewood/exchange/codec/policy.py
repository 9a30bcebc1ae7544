"""The stored format of decision policies."""

from collections.abc import Mapping
from typing import Self

from msgspec import UNSET, UnsetType, field
from msgspec.structs import asdict

from rulewood.core.result import PolicyOutputs
from rulewood.exchange.codec.base import StoredObject
from rulewood.exchange.codec.conditions import StoredCondition
from rulewood.exchange.codec.schema import StoredFeature
from rulewood.policy.definition import Policy, PolicyClause, ReasonText


class StoredClause(StoredObject):
    """The stored form of `PolicyClause`."""

    conditions: tuple[StoredCondition, ...]
    decision: str
    outputs: PolicyOutputs

    @classmethod
    def from_clause(cls, clause: PolicyClause) -> Self:
        conditions = tuple(map(StoredCondition.from_condition, clause.conditions))
        return cls(conditions=conditions, decision=clause.decision, outputs=clause.outputs)

    def to_clause(self) -> PolicyClause:
        conditions = tuple(condition.to_condition() for condition in self.conditions)
        return PolicyClause(conditions=conditions, decision=self.decision, outputs=self.outputs)


class StoredReasonText(StoredObject):
    """The stored form of `ReasonText`."""

    text: str
    code: str | None = None


class StoredConditionalReasonText(StoredObject):
    """The stored form of an item of `Policy.conditional_reason_texts`."""

    condition: StoredCondition
    text: str
    code: str | None = None


class _StoredPolicyOptions(StoredObject, kw_only=True):
    """The keys that end both `StoredPolicySettings` and `StoredPolicy`."""

    approvals: tuple[str, ...] = ("approve",)
    fallback_decision: str | None = field(name="on_doubt", default="refer")
    reason_texts: Mapping[str, StoredReasonText] = field(default_factory=dict)
    mutable_fields: tuple[str, ...] = field(name="changeable", default=())
    conditional_reason_texts: tuple[StoredConditionalReasonText, ...] | UnsetType = UNSET
    has_specific_reasons: bool | UnsetType = UNSET
    has_dmn_nulls: bool | UnsetType = UNSET
    checks_predictor_inputs: bool | UnsetType = UNSET


class StoredPolicySettings(_StoredPolicyOptions):
    """A policy without its source text and clauses, which the store keeps in SQL rows."""

    fields: tuple[StoredFeature, ...] = ()

    @classmethod
    def from_policy(cls, policy: Policy) -> Self:
        return cls(
            fields=tuple(map(StoredFeature.from_feature, policy.fields)),
            approvals=policy.approvals,
            fallback_decision=policy.fallback_decision,
            reason_texts={
                name: StoredReasonText(text=reason.text, code=reason.code)
                for name, reason in policy.reason_texts.items()
            },
            mutable_fields=policy.changeable_fields,
            conditional_reason_texts=tuple(
                StoredConditionalReasonText(
                    StoredCondition.from_condition(condition), reason.text, reason.code
                )
                for condition, reason in policy.conditional_reason_texts
            )
            or UNSET,
            has_specific_reasons=policy.has_specific_reasons or UNSET,
            has_dmn_nulls=policy.has_dmn_nulls or UNSET,
            checks_predictor_inputs=UNSET if policy.checks_predictor_inputs else False,
        )

    def build_policy(
        self, source: str, rules: tuple[PolicyClause, ...], bands: tuple[PolicyClause, ...]
    ) -> Policy:
        """Combine these settings with the separately stored parts of a policy."""
        return _build_policy(self, source, rules, bands)


class StoredPolicy(_StoredPolicyOptions):
    """The stored form of a complete `Policy` that is not computed."""

    source: str
    fields: tuple[StoredFeature, ...]
    rules: tuple[StoredClause, ...]
    bands: tuple[StoredClause, ...]

    @classmethod
    def from_policy(cls, policy: Policy) -> Self:
        return cls(
            source=policy.source,
            rules=tuple(map(StoredClause.from_clause, policy.rules)),
            bands=tuple(map(StoredClause.from_clause, policy.bands)),
            **asdict(StoredPolicySettings.from_policy(policy)),
        )

    def to_policy(self) -> Policy:
        rules = tuple(rule.to_clause() for rule in self.rules)
        return _build_policy(self, self.source, rules, tuple(band.to_clause() for band in self.bands))


def _build_policy(
    stored: StoredPolicySettings | StoredPolicy,
    source: str,
    rules: tuple[PolicyClause, ...],
    bands: tuple[PolicyClause, ...],
) -> Policy:
    """Build a policy from the settings in `stored` and the decoded clauses."""
    return Policy(
        source=source,
        fields=tuple(feature.to_feature() for feature in stored.fields),
        rules=rules,
        bands=bands,
        approvals=stored.approvals,
        fallback_decision=stored.fallback_decision,
        reason_texts={
            name: ReasonText(text=reason.text, code=reason.code)
            for name, reason in stored.reason_texts.items()
        },
        changeable_fields=stored.mutable_fields,
        conditional_reason_texts=tuple(
            (reason.condition.to_condition(), ReasonText(text=reason.text, code=reason.code))
            for reason in stored.conditional_reason_texts or ()
        ),
        has_specific_reasons=stored.has_specific_reasons is True,
        has_dmn_nulls=stored.has_dmn_nulls is True,
        checks_predictor_inputs=stored.checks_predictor_inputs is not False,
    )
