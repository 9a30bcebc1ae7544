"""The tabs of a version's page. Each builds the context for the template of the same name."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from rulewood.audit.flows.probe import is_computed
from rulewood.audit.model_diff import diff, supports_region_diff
from rulewood.audit.monitoring import RuleUsage
from rulewood.errors import DataError, FieldError, ModelError, OptionError, truncate_repr
from rulewood.explain.objective import AdverseObjective
from rulewood.reports.model_view import ModelView
from rulewood.reports.rule_table import build_rule_page
from rulewood_service.security.access import Permission, current_grant
from rulewood_store import Store, Version
from rulewood_store.operations import count_logged_swaps, monitor_version
from rulewood_store.references import LIVE

TemplateContext: TypeAlias = dict[str, Any]

_MAX_MONITORED_RULES = 100
MAX_RECENT_DECISIONS = 10_000
"""The maximum number of logged decisions that a page reads, which bounds its latency."""


class PageContext(NamedTuple):
    """The inputs of one request for a version's page."""

    store: Store
    get_model_view: Callable[[str], ModelView]
    version: Version
    model_view: ModelView
    query: Mapping[str, str]
    form: Mapping[str, str] | None


class Tab(NamedTuple):
    """A tab's title, required permission, context builder and test of applicability."""

    title: str
    required_permission: Permission
    build_context: Callable[[PageContext], TemplateContext] = lambda _: {}
    is_applicable: Callable[[ModelView], object] = lambda _: True


def _build_overview_context(context: PageContext) -> TemplateContext:
    """Find the stored version of each MODEL step by its digest, because names differ between stores."""
    steps, grant = context.model_view.flow.models, current_grant.get()
    versions = [item for item in context.store.versions() if grant.allows_model(item.name)] if steps else []
    step_versions = {}
    for step in steps:
        if matches := {str(version): version for version in versions if version.digest == step.digest}:
            step_versions[step.name] = matches.get(step.reference) or next(iter(matches.values()))
    return {"step_versions": step_versions}


def _build_rules_context(context: PageContext) -> TemplateContext:
    """Select the rules by the `search`, `order` and `page` query parameters."""
    search, order = context.query.get("search", ""), context.query.get("order", "")
    rule_page = build_rule_page(
        context.model_view.rules, search, order, _parse_integer("page", context.query.get("page", "1"))
    )
    return {"rule_page": rule_page, "search": search, "order": order}


def _build_tree_context(context: PageContext) -> TemplateContext:
    """Select the subtree at the `branch` query parameter, a dot-separated path of child indexes."""
    path = [_parse_integer("branch", step) for step in context.query.get("branch", "").split(".") if step]
    return {"root": context.model_view.tree.build_visible_subtree(path)}


def _build_diff_context(context: PageContext) -> TemplateContext:
    """Compare the version with the one in the `from` query parameter, else the live or the previous one."""
    store, version = context.store, context.version
    other_versions = [other for other in store.versions(version.name) if other.number != version.number]
    if not other_versions:
        return {"other_versions": other_versions}
    default_baseline = max(
        other_versions, key=lambda other: (LIVE in other.aliases, other.number < version.number, other.number)
    )
    baseline = store.version(f"{version.name}@{context.query.get('from', default_baseline.number)}")
    old, new = context.get_model_view(str(baseline)).model, context.model_view.model
    swap_analysis, warning = None, ""
    if "decisions" in current_grant.get().permissions:
        try:
            swap_analysis, warnings = count_logged_swaps(
                store, version.name, old, new, limit=MAX_RECENT_DECISIONS
            )
            warning = " ".join(warnings)
        except (DataError, ModelError) as error:
            warning = f"The logged decisions cannot be scored by both versions. {error}"
    model_diff = diff(old, new) if supports_region_diff(old, new) else None
    return {
        "other_versions": other_versions,
        "baseline": baseline,
        "model_diff": model_diff,
        "swaps": swap_analysis,
        "warning_message": warning,
    }


def _build_monitoring_context(context: PageContext) -> TemplateContext:
    """Monitor the latest logged decisions, and list the rules whose firing rate changed most."""
    report = monitor_version(context.store, str(context.version), limit=MAX_RECENT_DECISIONS).report
    rules_by_shift = sorted(report.rules, key=_compute_usage_shift, reverse=True)
    return {
        "report": report,
        "is_truncated": report.decision_count >= MAX_RECENT_DECISIONS,
        "rules": rules_by_shift[:_MAX_MONITORED_RULES],
    }


def _compute_usage_shift(rule: RuleUsage) -> float:
    """Return the absolute difference between a rule's live and training firing rates."""
    return abs((rule.live_fraction or 0) - (rule.training_fraction or 0))


def _build_prediction_context(context: PageContext) -> TemplateContext:
    """Score the submitted form, if any, without logging it. Form keys are input indexes."""
    model, form = context.model_view.model, context.form
    record = {feature.name: (form or {}).get(str(index)) for index, feature in enumerate(model.inputs)}
    answer, trace, warning = None, None, ""
    if form is not None:
        has_reasons = AdverseObjective.from_policy(model.schema, model.body, model.policy) is not None
        try:
            answer = model.predict_one(record, reasons=None if is_computed(model) else has_reasons)
            trace = model.trace_record(record) if is_computed(model) or model.derivation else None
        except FieldError as error:
            warning = str(error)
    return {"record": record, "answer": answer, "trace": trace, "warning_message": warning}


def _parse_integer(name: str, text: str) -> int:
    """Parse `text`, from the query parameter `name`, as an integer."""
    try:
        return int(text)
    except ValueError:
        raise OptionError(
            f"Query parameter {name!r} must be an integer, got {truncate_repr(text)}."
        ) from None


TABS = {
    "overview": Tab("Overview", "schema", _build_overview_context),
    "rules": Tab("Rules", "rules", _build_rules_context, lambda model_view: model_view.rule_set),
    "tree": Tab("Tree", "rules", _build_tree_context, lambda model_view: model_view.has_tree),
    "bayes": Tab("Bayes tables", "rules", is_applicable=lambda model_view: model_view.bayes_tables),
    "check": Tab("Check", "rules"),
    "diff": Tab("Compare", "rules", _build_diff_context),
    "monitoring": Tab("Monitoring", "decisions", _build_monitoring_context),
    "try": Tab("Try a record", "predict", _build_prediction_context),
}
