"""The view model from which templates render a model."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from rulewood.audit.checks import AuditReport, check
from rulewood.audit.decision_list import build_policy_table
from rulewood.audit.flows.changes import format_bounds
from rulewood.audit.flows.dependencies import PREDICTOR_NODE, DependencyGraph
from rulewood.bayes.predictor import NaiveBayes
from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.schema import Feature, Schema
from rulewood.core.values import format_exact_number
from rulewood.errors import format_list
from rulewood.model import Model
from rulewood.reports.bayes import BayesTable, build_bayes_tables
from rulewood.reports.evaluation import build_evaluation_section
from rulewood.reports.flow_view import FlowView, build_flow_view
from rulewood.reports.tree import TreeView
from rulewood.rules.rule_statistics import RuleSummary, list_rules
from rulewood.rules.ruleset import HitPolicy
from rulewood.stats.metric_format import TextTable

_MAX_VISIBLE_CATEGORIES = _COLOR_COUNT = 8
_TABLE_BUILDERS: dict[str, Callable[[Any, Schema], list[BayesTable]]] = {NaiveBayes.kind: build_bayes_tables}
"""Keyed by predictor kind. A kind without an entry has no parameter tables in a report."""


class ModelView:
    """The data that pages show about one model, each part computed on first access and cached.

    No property exposes a training row, so that no page shows the reference rows of an MBR model.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.rule_set = model.rule_set
        self.has_tree = bool(self.rule_set and self.rule_set.hit_policy is HitPolicy.UNIQUE)

    @cached_property
    def rules(self) -> list[RuleSummary]:
        """Return each rule's text and training statistics, or an empty list if the model has no rules."""
        return list_rules(self.rule_set, self.model.schema) if self.rule_set else []

    @cached_property
    def tree(self) -> TreeView:
        """Return the tree view of the rule set. Requires `has_tree`."""
        assert self.rule_set
        return TreeView(self.rule_set, self.model.schema)

    @cached_property
    def class_color_indexes(self) -> list[int]:
        """Return each class's palette index. The adverse one of two classes is never green (index 0)."""
        labels = self.model.schema.labels
        is_adverse_first = len(labels) == 2 and infer_adverse_class(self.model.schema) == labels[0]
        return [1, 0] if is_adverse_first else [index % _COLOR_COUNT for index in range(len(labels))]

    @cached_property
    def bayes_tables(self) -> list[BayesTable]:
        """Return the tables of counts, or an empty list if the predictor is not naive Bayes."""
        predictor, schema = self.model.body.unwrap_preprocessing(self.model.schema)
        build_tables = _TABLE_BUILDERS.get(predictor.kind)
        return build_tables(predictor, schema) if build_tables else []

    @cached_property
    def audit(self) -> AuditReport:
        """Return the results of the checks that need no data."""
        return check(self.model)

    @cached_property
    def evaluation(self) -> dict[str, Any] | None:
        """Return the template arguments for the holdout metrics, or None if the model stores no curves."""
        metrics = self.model.provenance.evaluation
        return build_evaluation_section(metrics) if "curves" in metrics else None

    @cached_property
    def field_table(self) -> TextTable:
        """Return each field's type and values, and whether the model or the policy uses it."""
        model = self.model
        policy_features, graph = model.policy.fields if model.policy else (), DependencyGraph(model)
        policy_nodes = {feature.name for feature in policy_features}
        model_steps = model.policy.model_steps if model.policy else ()
        names_by_consumer = {
            "model": graph.compute_closure([PREDICTOR_NODE]),
            "flow" if model.is_flow else "policy": policy_nodes,
            **{
                f"model {step.name}": graph.compute_closure(
                    graph.resolve_names(item.name for item in step.pinned.model.inputs)
                )
                for step in model_steps
            },
        }
        protected = {feature.name: feature for feature in model.schema.protected}
        features = {feature.name: feature for feature in (*policy_features, *model.schema.features)}
        features |= {feature.name: feature for feature in model.inputs if feature.name not in features}
        rows = [
            (
                name,
                "protected" if name in protected else feature.kind,
                " and ".join(
                    consumer for consumer in names_by_consumer if name in names_by_consumer[consumer]
                )
                or "nothing",
                "" if name in protected else _describe_values(feature),
            )
            for name, feature in (features | protected).items()
        ]
        return TextTable(["Field", "Type", "Used by", "Values"], rows)

    @cached_property
    def flow(self) -> FlowView:
        """Return the derived features, values, models, decision tables and outputs."""
        return build_flow_view(self.model)

    @cached_property
    def clause_table(self) -> TextTable:
        """Return the policy's clauses as a table."""
        return TextTable(*build_policy_table(self.model))


def format_display_value(value: object) -> str:
    """Format a field value for display: None as "(missing)", and a float without rounding."""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return (
        "(missing)"
        if value is None
        else format_exact_number(value)
        if isinstance(value, float)
        else str(value)
    )


def _describe_values(feature: Feature) -> str:
    """Describe a feature's categories, bounds, special codes and missing values."""
    codes = [f"special code {format_exact_number(code)}" for code in feature.special_codes]
    parts = [
        format_list(feature.categories, _MAX_VISIBLE_CATEGORIES),
        format_bounds(feature),
        *codes,
        "sometimes missing" * feature.had_missing,
    ]
    return "; ".join(filter(None, parts))
