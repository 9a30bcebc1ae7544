"""The explainer, baselines and reason table of one model, which its reason scorers share."""

from functools import cached_property

from rulewood.core.explainer import Explainer
from rulewood.core.predictor import Scorer
from rulewood.explain.background import BackgroundDistribution
from rulewood.explain.baselines import BaselineFinder
from rulewood.explain.objective import AdverseObjective
from rulewood.explain.reason_table import ReasonTable
from rulewood.explain.reasons import ReasonCodeScorer, create_explainer, find_additive_rule_set
from rulewood.policy.definition import FlowModel


class ModelExplanation:
    """Explains the predictions of `model`, whose policy, if any, is not computed."""

    def __init__(
        self, model: FlowModel, background: BackgroundDistribution | None, objective: AdverseObjective
    ) -> None:
        self._model, self._background, self._objective = model, background, objective
        policy = model.policy
        self._input_features = model.body.get_input_features(model.schema) + (policy.fields if policy else ())
        self._additive_rule_set = find_additive_rule_set(model.body, model.schema, policy)
        self._baseline_finder = (
            BaselineFinder(model, background, policy, objective)
            if policy and policy.has_specific_reasons
            else None
        )

    def create_scorer(self, explain_all: bool) -> Scorer:
        """Create a scorer that adds reason codes, to every result if `explain_all`, else to adverse ones."""
        return ReasonCodeScorer(
            self._model.get_scorer(False),
            self._input_features,
            self._model.policy,
            self._objective,
            self.reason_table,
            lambda: self.explainer,
            self._baseline_finder,
            is_exact=self._model.body.has_explainer or bool(self._background and self._additive_rule_set),
            explain_all=explain_all,
        )

    @cached_property
    def reason_table(self) -> ReasonTable:
        """The reasons that the model can give."""
        model, decisions = self._model, self._model.get_scorer(False).policy_decisions
        return ReasonTable(
            model.schema,
            self._input_features,
            model.policy,
            decisions,
            self._objective,
            self._baseline_finder,
        )

    @cached_property
    def explainer(self) -> Explainer:
        """The explainer that computes each feature's contribution to the objective."""
        model, objective = self._model, self._objective
        if self._baseline_finder and not (self._background or model.body.has_explainer):
            return self._baseline_finder.get_cut_off_explainer(
                max(objective.band_signs, key=abs, default=0) or 1
            )
        return create_explainer(
            model.body,
            model.schema,
            model.predictor_scorer,
            self._additive_rule_set,
            self._background,
            objective,
        )
