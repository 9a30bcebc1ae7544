"""`check`: run all structural, monotonicity and fairness checks on a model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rulewood.audit.fairness import FairnessReport, compute_fairness_reports
from rulewood.audit.findings import CheckResult, CheckStatus, Finding
from rulewood.audit.flows.checks import check_flow_structure
from rulewood.audit.flows.coverage import measure_coverage
from rulewood.audit.flows.probe import Record, get_step_model, is_computed, list_nested_models
from rulewood.audit.flows.protected import iter_protected_uses
from rulewood.audit.monotonicity import find_monotonicity_violations
from rulewood.audit.safeguards import SAFEGUARDS_CHECK_NAME, find_missing_safeguards
from rulewood.audit.structure import RuleSetAnalyzer
from rulewood.core.adverse_class import require_adverse_class
from rulewood.core.column_names import normalize_name
from rulewood.core.constraints import parse_monotone_directions
from rulewood.data.sources import DataSource, open_table
from rulewood.data.table import ReadOptions
from rulewood.errors import format_list
from rulewood.model import Model
from rulewood.options import NonNegativeFloat, PositiveInt, build_options, option, validate_option_names
from rulewood.policy.lint import lint_policy
from rulewood.rules.analysis.region_search import DEFAULT_SEARCH_BUDGET
from rulewood.rules.rule_statistics import list_rules
from rulewood.rules.ruleset import HitPolicy, RuleSet
from rulewood.scoring import list_required_columns

_Z_95 = 1.959964
_RULE_CHECK_NAMES = ("gaps", "overlaps", "unreachable rules", "redundant rules", "thin rules")
_INDEPENDENCE_CHECK_NAMES = ("unreachable rules", "redundant rules", "monotonicity")


@dataclass(frozen=True)
class CheckOptions:
    """Checks."""

    protected: tuple[str, ...] = option((), "A protected column, in addition to those the version records.")
    monotone: tuple[str, ...] = option((), "COL=up or COL=down, in addition to the training constraints.")
    min_rows: NonNegativeFloat = option(30, "Report rules with fewer training rows than this as thin.")
    budget: PositiveInt = option(
        DEFAULT_SEARCH_BUDGET, "The maximum number of search steps before a check is undecided."
    )


@dataclass(frozen=True)
class AuditReport:
    """The result of `check`."""

    passed: bool
    """False if any check failed or is undecided."""
    checks: list[CheckResult]
    """One result per check, including those that did not apply."""
    fairness: list[FairnessReport]
    """One report per protected column. Empty if no data was given."""


def check(model: Model, data: DataSource | None = None, **options: object) -> AuditReport:
    """Audit a model's rules, monotonicity, protected features, policy, safeguards and fairness.

    Gaps, overlaps, unreachable rules, redundant rules and monotonicity are proved from the rules alone.
    Adverse impact and proxy features are measured on `data`. A flow or a computed policy also gets the checks
    of its tables, rules and values, their coverage by `data`, and each model's checks under its step's name.

    Args:
        model: The model to audit. Rule checks are reported as not checked if it has no rules.
        data: A data frame, path or database URL with the model's inputs and the protected columns. If it also
            has the target, error rates are computed per group. None skips fairness.
        **options: `protected`, `monotone`, `min_rows`, `budget`, and the options for reading `data`.

    Returns:
        An `AuditReport`. A failed check sets `passed` to False and does not raise.

    Raises:
        OptionError: An option is unknown or invalid.
        DataError: `data` cannot be read, is empty or lacks a required column.
    """
    validate_option_names(options, [CheckOptions, ReadOptions])
    check_options = build_options(CheckOptions, options)
    recorded_names = (feature.name for item in list_nested_models(model) for feature in item.schema.protected)
    protected = list(dict.fromkeys([*recorded_names, *check_options.protected]))
    read_options, coverage = build_options(ReadOptions, options), None
    if data is not None and is_computed(model):
        with open_table(data, read_options, expected_columns=list_required_columns(model)) as table:
            coverage = measure_coverage(model, table)
    checks = _check_structure(model, check_options, coverage.records if coverage else ())
    checks += [_check_protected_features(model, protected), *([coverage.result] if coverage else [])]
    if policy_findings := list(map(Finding, lint_policy(model.policy, model))):
        checks.append(CheckResult.from_findings("policy", policy_findings, CheckStatus.WARNING))
    if safeguard_findings := [] if model.is_flow else list(find_missing_safeguards(model)):
        checks.append(
            CheckResult.from_findings(SAFEGUARDS_CHECK_NAME, safeguard_findings, CheckStatus.WARNING)
        )
    fairness_reports = []
    if model.is_flow and model.policy and not model.policy.has_decisions:
        checks.append(CheckResult("fairness", CheckStatus.NOT_CHECKED, note="The flow makes no decisions."))
    elif data is not None and protected:
        with open_table(data, read_options, expected_columns=protected) as table:
            fairness_reports = compute_fairness_reports(model, table, protected)
        checks.append(_check_adverse_impact(fairness_reports))
        checks.append(
            CheckResult.from_findings(
                "proxies",
                (finding for report in fairness_reports for finding in report.find_proxy_features()),
                CheckStatus.WARNING,
            )
        )
    else:
        requirement = "`protected=COL`" if not protected else "`data`"
        checks.append(
            CheckResult(
                "fairness",
                CheckStatus.NOT_CHECKED,
                note=f"Fairness was not checked. That needs {requirement}.",
            )
        )
    return AuditReport(
        not {result.status for result in checks} & {CheckStatus.FAILED, CheckStatus.UNDECIDED},
        checks,
        fairness_reports,
    )


def _check_structure(model: Model, options: CheckOptions, records: Sequence[Record]) -> list[CheckResult]:
    """Check the predictor of `model`, its computed policy, and the model of each MODEL step.

    `records` can serve as witnesses.
    """
    checks = []
    if not model.is_flow:
        analyzer = RuleSetAnalyzer(model.rule_set, model.schema, options.budget) if model.rule_set else None
        constraints = (*model.provenance.options.get("monotone", ()), *options.monotone)
        checks += _check_rule_structure(model, analyzer, options.min_rows)
        checks.append(_check_monotonicity(model, analyzer, constraints))
    if model.active_derivation:
        checks = [_qualify_derived_proof(model, result, options) for result in checks]
    if not (model.policy and model.policy.is_computed):
        return checks
    checks += check_flow_structure(model, options.budget, records)
    if options.monotone and (model.is_flow or model.policy.model_steps):
        note = "It can be proved only for one model's rules. Check each model by its own name."
        checks.append(CheckResult("flow monotonicity", CheckStatus.UNDECIDED, note=note))
    for step in model.policy.model_steps:
        step_model = get_step_model(step)
        results = _check_structure(step_model, replace(options, monotone=()), ())
        if findings := [] if step_model.is_flow else list(find_missing_safeguards(step_model)):
            results.append(CheckResult.from_findings(SAFEGUARDS_CHECK_NAME, findings, CheckStatus.WARNING))
        checks += (
            replace(result, name=f"{step.name}: {result.name}")
            for result in results
            if result.status is not CheckStatus.NOT_CHECKED
        )
    return checks


def _qualify_derived_proof(model: Model, result: CheckResult, options: CheckOptions) -> CheckResult:
    """Limit a result that treats the derived features of `model` as independent of their fields."""
    if (
        result.status is CheckStatus.NOT_CHECKED
        or result.note
        or result.name not in _INDEPENDENCE_CHECK_NAMES
    ):
        return result
    if result.name == "monotonicity" and result.status is CheckStatus.PASSED and model.active_derivation:
        constraints = (*model.provenance.options.get("monotone", ()), *options.monotone)
        directions = zip(
            model.schema.features, parse_monotone_directions(constraints, model.schema), strict=True
        )
        source_names = {field.name for field in model.active_derivation.fields}
        names = [
            feature.name for feature, direction in directions if direction and feature.name in source_names
        ]
        if names:
            note = f"It holds for fixed derived features, but they depend on {format_list(names)}."
            return replace(result, status=CheckStatus.UNDECIDED, note=note)
    return replace(result, note="Derived features are treated as independent inputs.")


def _check_rule_structure(
    model: Model, analyzer: RuleSetAnalyzer | None, min_rows: float
) -> list[CheckResult]:
    """Return one result for each of `_RULE_CHECK_NAMES`. `analyzer` is None for a model without rules."""
    if analyzer is None:
        return [
            CheckResult(name, CheckStatus.NOT_CHECKED, note="The model has no rules.")
            for name in _RULE_CHECK_NAMES
        ]
    overlaps = CheckResult("overlaps", CheckStatus.NOT_CHECKED, note="Its hit policy lets rules overlap.")
    if analyzer.rule_set.hit_policy is HitPolicy.UNIQUE:
        overlaps = CheckResult.from_findings("overlaps", analyzer.find_overlaps())
    thin_rules = CheckResult(
        "thin rules", CheckStatus.NOT_CHECKED, note="Its rules have not been counted on data."
    )
    if any(analyzer.rule_set.class_totals):
        thin_rules = CheckResult.from_findings(
            "thin rules", _find_thin_rules(model, analyzer.rule_set, min_rows), CheckStatus.WARNING
        )
    return [
        CheckResult.from_findings("gaps", analyzer.find_gaps()),
        overlaps,
        CheckResult.from_findings("unreachable rules", analyzer.find_unreachable_rules()),
        CheckResult.from_findings("redundant rules", analyzer.find_redundant_rules(), CheckStatus.WARNING),
        thin_rules,
    ]


def _find_thin_rules(model: Model, rule_set: RuleSet, min_rows: float) -> Iterator[Finding]:
    """Yield a finding for each rule with fewer than `min_rows` training rows, smallest first."""
    thin_rule_set = replace(
        rule_set, rules=tuple(rule for rule in rule_set.rules if sum(rule.counts) < min_rows)
    )
    for rule in sorted(list_rules(thin_rule_set, model.schema), key=lambda rule: rule.row_count):
        message = f"Rule {rule.id} has {rule.row_count:g} training row{'s' * (rule.row_count != 1)}."
        if rule.confidence is not None:
            low, high = compute_wilson_interval(rule.confidence, rule.row_count)
            message += (
                f" Its confidence of {rule.confidence:.0%} has a 95% interval of {low:.0%} to {high:.0%}."
            )
        yield Finding(message, (rule.id,))


def compute_wilson_interval(proportion: float, row_count: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a `proportion` observed in `row_count` rows."""
    center, half_width = (
        proportion * row_count + _Z_95**2 / 2,
        _Z_95 * math.sqrt(row_count * proportion * (1 - proportion) + _Z_95**2 / 4),
    )
    return (center - half_width) / (row_count + _Z_95**2), (center + half_width) / (row_count + _Z_95**2)


def _check_monotonicity(
    model: Model, analyzer: RuleSetAnalyzer | None, constraints: tuple[str, ...]
) -> CheckResult:
    """Verify each COL=up or COL=down constraint. The result is undecided for a model without rules."""
    if not constraints:
        return CheckResult(
            "monotonicity", CheckStatus.NOT_CHECKED, note="No direction was given with `monotone`."
        )
    directions = parse_monotone_directions(constraints, model.schema)
    if analyzer is None:
        return CheckResult("monotonicity", CheckStatus.UNDECIDED, note="It can be proved only for rules.")
    rule_risks = _compute_rule_risks(model, analyzer.rule_set)
    return CheckResult.from_findings(
        "monotonicity",
        (
            finding
            for feature, direction in zip(model.schema.features, directions.tolist(), strict=True)
            if direction
            for finding in find_monotonicity_violations(
                analyzer, feature.name, [direction * risk for risk in rule_risks]
            )
        ),
    )


def _compute_rule_risks(model: Model, rule_set: RuleSet) -> list[float]:
    """Return, for each rule, a number that increases with the adverse probability or the predicted value."""
    if rule_set.hit_policy is HitPolicy.SUM:
        return [-(rule.points or 0) for rule in rule_set.rules]
    if not model.schema.labels:
        return [rule.value or 0 for rule in rule_set.rules]
    adverse_index = model.schema.labels.index(require_adverse_class(model.schema))
    return [rule.probabilities[adverse_index] for rule in rule_set.rules]


def _check_protected_features(model: Model, protected: list[str]) -> CheckResult:
    """Fail if the predictor uses a protected column, and warn if only the policy does."""
    if not protected:
        return CheckResult("protected features", CheckStatus.NOT_CHECKED, note="No column is protected.")
    if is_computed(model) or model.active_derivation:
        uses = list(iter_protected_uses(model, protected))
        status = CheckStatus.FAILED if CheckStatus.FAILED in dict(uses) else CheckStatus.WARNING
        return CheckResult.from_findings("protected features", (finding for _, finding in uses), status)
    names, rules = set(map(normalize_name, protected)), model.rule_set.rules if model.rule_set else ()
    model_findings = [
        Finding(
            f"The model uses {name}.",
            tuple(
                rule.id for rule in rules if any(condition.feature == name for condition in rule.conditions)
            ),
        )
        for name in sorted(model.body.feature_names)
        if normalize_name(name) in names
    ]
    fields = model.policy.fields if model.policy else ()
    policy_findings = [
        Finding(f"The policy uses {field.name}.") for field in fields if normalize_name(field.name) in names
    ]
    return CheckResult.from_findings(
        "protected features",
        model_findings + policy_findings,
        CheckStatus.FAILED if model_findings else CheckStatus.WARNING,
    )


def _check_adverse_impact(reports: list[FairnessReport]) -> CheckResult:
    """Apply the four-fifths rule. A column with fewer than two comparable groups is undecided."""
    impact = CheckResult.from_findings(
        "adverse impact", (finding for report in reports for finding in report.find_adverse_impacts())
    )
    undecided_columns = [
        report.column
        for report in reports
        if np.sum([group.impact_ratio is not None for group in report.groups]) < 2
    ]
    if undecided_columns and not impact.findings:
        return replace(
            impact,
            status=CheckStatus.UNDECIDED,
            note=f"Too few rows or approvals to compare by {undecided_columns[0]}.",
        )
    return impact
