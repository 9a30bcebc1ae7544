"""A model version that is loaded for serving."""

from collections.abc import Mapping
from functools import cached_property
from time import monotonic

from rulewood.audience.eligibility import build_eligibility_model
from rulewood.audience.propensity import get_ranking_error
from rulewood.core.nested_records import ABSENT, get_nested_value
from rulewood.core.result import PolicyDecision
from rulewood.model import Model
from rulewood.policy.definition import DECLINE, FlowModel
from rulewood_service.observability.version_counters import PredictionCounters
from rulewood_service.runtime.column_encoding import get_optional_fields
from rulewood_store.decision_log.entries import get_logged_features

_EXPENSIVE_ROW_COST_NS, _EXPENSIVE_REASONS_COST_NS = 1000, 4000


class ServedModel:
    """A warmed-up model version, with its counters and the values precomputed for the request path."""

    def __init__(self, name: str, version: int, model: Model, digest: str = "") -> None:
        model.warm_up()
        flow = model.compiled_flow
        self.is_computed = bool(flow and flow.policy.is_computed)
        if self.is_computed:
            model.get_scorer(True).warm_up()
        self.name, self.version, self.model, self.digest = name, version, model, digest
        self.last_used_at = monotonic()
        self.is_expensive = _has_expensive_predictor(model)
        reasons_cost_ns = model.get_scorer(None).row_cost_ns - model.scorer.row_cost_ns
        self.has_expensive_reasons = reasons_cost_ns >= _EXPENSIVE_REASONS_COST_NS
        """Whether the reasons of a request that does not set `reasons` are slow, as sampled ones are."""
        self.is_flow = model.is_flow
        self.is_determined_by_rule = model.body.has_deciding_rule
        """Whether the prediction and its probabilities depend only on the one rule that fired."""
        self.response_part_cache: dict[object, bytes] = {}
        """Serialized response fragments, keyed by rule ID, `decided_by`, reason or output name."""
        self.input_names = frozenset(feature.name for feature in model.inputs)
        self.optional_fields = get_optional_fields(model)
        self.has_dmn_nulls = bool(flow and flow.policy.has_dmn_nulls)
        self.model_fields = frozenset(get_logged_features(model))
        self.set_logged_fields(self.model_fields)
        self.encoder = model.record_encoder
        self.ranking_error = get_ranking_error(model)
        self.counters = PredictionCounters(name, version, model)

    def set_logged_fields(self, names: frozenset[str]) -> None:
        """Set `logged_fields`, and `dotted_fields` to those of them that can read a nested record.

        The registry passes the union over the live, challenger and shadow versions, so that each can score
        the others' logged records.
        """
        self.dotted_fields = sorted(name for name in names if "." in name)
        self.logged_fields = names

    def is_slow_to_score(self, reasons: bool | None) -> bool:
        """Return whether one record with the option `reasons` is too slow to score on a loop thread."""
        return self.is_expensive or (self.has_expensive_reasons if reasons is None else reasons)

    def flatten_record(self, record: Mapping[str, object]) -> dict[str, object]:
        """Return a copy of `record` that also has each nested value of `dotted_fields` under that name."""
        flattened = dict(record)
        for name in self.dotted_fields:
            value = get_nested_value(record, name, self.has_dmn_nulls and name in self.input_names)
            if value is not ABSENT:
                flattened[name] = value
        return flattened

    def is_excluded(self, record: Mapping[str, object], decision: PolicyDecision | None) -> bool:
        """Return whether the policy, whose decision for `record` is `decision`, excludes it from an offer."""
        if decision is None:
            return False
        if self.is_flow:
            return decision.is_adverse
        if decision.fallback_trigger is None:
            return decision.is_adverse and not decision.decided_by.startswith("band ")
        # A fallback decision names only its first trigger, and may have overridden a policy rule.
        eligibility = self._eligibility_model.predict_one(record, reasons=False).policy_decision
        return eligibility is not None and eligibility.decision == DECLINE

    @cached_property
    def _eligibility_model(self) -> Model:
        """The result of `build_eligibility_model`."""
        return build_eligibility_model(self.model)


def _has_expensive_predictor(model: FlowModel) -> bool:
    """Return whether the predictor of `model`, or of any model that it runs, is slow to score a row."""
    return model.predictor_scorer.row_cost_ns >= _EXPENSIVE_ROW_COST_NS or any(
        _has_expensive_predictor(step.pinned.model)
        for step in (model.policy.model_steps if model.policy else ())
    )
