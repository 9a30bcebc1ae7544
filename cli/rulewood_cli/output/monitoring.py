"""Format a version's monitoring report, and the result of loading outcomes."""

from collections.abc import Sequence

from rulewood.audit.drift import DriftReport
from rulewood.audit.flows.usage import FlowUsage, HitRate
from rulewood.audit.monitoring import MonitoringReport, MonthlyMetrics, RuleUsage
from rulewood_cli.output.terminal import JsonObject, format_number, print_message, print_notice, print_table
from rulewood_cli.output.versions import serialize_version_id
from rulewood_store import Version
from rulewood_store.monitoring import OutcomeLoadResult


def serialize_monitoring(version: Version, report: MonitoringReport) -> JsonObject:
    """Return the JSON of `monitor`."""
    return {
        **serialize_version_id(version),
        "decisions": report.decision_count,
        "first": report.first_decision_time,
        "last": report.last_decision_time,
        "score": _serialize_drift(report.score) if report.score else None,
        "features": list(map(_serialize_drift, report.features)),
        "rules": list(map(_serialize_rule_usage, report.rules)),
        "never_fired": report.never_fired,
        "outcomes": report.outcome_count,
        "rate": report.rate_description,
        "months": list(map(_serialize_month, report.months)),
        **({"flow": _serialize_flow_usage(report.flow)} if report.flow else {}),
    }


def serialize_outcome_counts(name: str, counts: OutcomeLoadResult) -> JsonObject:
    """Return the JSON of `outcomes`."""
    return {
        "name": name,
        "matched": counts.matched_count,
        "blank": counts.blank_count,
        "unmatched": counts.unmatched_count,
        "examples": counts.unmatched_examples,
        "ambiguous": counts.ambiguous_count,
        "ambiguous_examples": counts.ambiguous_examples,
    }


def print_monitoring(version: Version, report: MonitoringReport) -> None:
    """Print the drift, the rule usage and the monthly rates of a report that has at least one decision."""
    period = f"{report.first_decision_time:%Y-%m-%d %H:%M} to {report.last_decision_time:%Y-%m-%d %H:%M} UTC"
    print_message(f"{version}: {report.decision_count:,} decisions, {period}\n", "bold")
    if report.score or not report.flow:
        _print_drift(report.score, report.features)
    if report.flow:
        _print_flow_usage(report.flow)
    rate_format = ".4g" if report.rate_description.startswith("mean") else ".1%"
    if report.rules:
        print_message()
        print_table(
            ["Rule", "Training", "Live", "Outcomes", "Promised", "Realised", "Text"],
            [
                [
                    str(rule.id),
                    format_number(rule.training_fraction, ".1%"),
                    format_number(rule.live_fraction, ".1%"),
                    *_format_rates(rule, rate_format),
                    rule.text,
                ]
                for rule in report.rules
            ],
        )
    if report.never_fired:
        print_message(f"Rules that never fired: {', '.join(map(str, report.never_fired))}.")
    if not report.outcome_count:
        print_notice("No outcomes are known. `rulewood outcomes` loads them.")
        return
    print_message()
    print_table(
        ["Month", "Decisions", "Outcomes", "Promised", "Realised", "AUC"],
        [
            [
                month.month,
                f"{month.decision_count:,}",
                *_format_rates(month, rate_format),
                format_number(month.auc, ".3f"),
            ]
            for month in report.months
        ],
    )
    subject = (
        "Realised is"
        if all(month.predicted_rate is None for month in report.months)
        else "Promised and realised are"
    )
    print_message(f"{subject} the {report.rate_description}, among decisions with an outcome.")


def _serialize_drift(drift: DriftReport) -> JsonObject:
    return {
        "name": drift.name,
        "used": drift.is_used,
        "rows": drift.row_count,
        "psi": drift.psi,
        "level": drift.level,
        "bins": [
            {
                "label": drift_bin.label,
                "training_share": drift_bin.training_fraction,
                "live_share": drift_bin.live_fraction,
            }
            for drift_bin in drift.bins
        ],
    }


def _serialize_rule_usage(rule: RuleUsage) -> JsonObject:
    return {
        "id": rule.id,
        "text": rule.text,
        "fired": rule.fired_count,
        "live_share": rule.live_fraction,
        "training_share": rule.training_fraction,
        "outcomes": rule.outcome_count,
        "promised": rule.predicted_rate,
        "realised": rule.observed_rate,
    }


def _serialize_month(month: MonthlyMetrics) -> JsonObject:
    return {
        "month": month.month,
        "decisions": month.decision_count,
        "outcomes": month.outcome_count,
        "promised": month.predicted_rate,
        "realised": month.observed_rate,
        "auc": month.auc,
    }


def _serialize_flow_usage(usage: FlowUsage) -> JsonObject:
    return {
        "decisions": list(map(_serialize_hit_rate, usage.decisions)),
        "rules": list(map(_serialize_hit_rate, usage.rules)),
        "tables": [
            {"name": table.name, "rows": list(map(_serialize_hit_rate, table.rows))} for table in usage.tables
        ],
        "models": [
            {
                "name": model.name,
                "version": model.reference,
                "rows": model.row_count,
                "score": _serialize_drift(model.score) if model.score else None,
                "features": list(map(_serialize_drift, model.features)),
            }
            for model in usage.models
        ],
    }


def _serialize_hit_rate(rate: HitRate) -> JsonObject:
    return {
        "label": rate.label,
        "rows": rate.row_count,
        "share": rate.fraction,
        "outcomes": rate.outcome_count,
        "bad_rate": rate.bad_rate,
    }


def _print_flow_usage(usage: FlowUsage) -> None:
    """Print the rates of the decisions, rules and table rows, and then the drift of each model."""
    sections = [("Decision", usage.decisions), ("Decided by", usage.rules)]
    for title, rates in [*sections, *((f"Table {table.name}", table.rows) for table in usage.tables)]:
        if rates:
            rows = [
                [
                    rate.label,
                    f"{rate.row_count:,}",
                    format_number(rate.fraction, ".1%"),
                    format_number(rate.outcome_count or None, ","),
                    format_number(rate.bad_rate, ".1%"),
                ]
                for rate in rates
            ]
            print_table([title, "Records", "Share", "Outcomes", "Bad rate"], rows)
            print_message()
    for model in usage.models:
        print_message(f"Model {model.name} ({model.reference}) ran for {model.row_count:,} records", "bold")
        _print_drift(model.score, model.features)
        print_message()


def _print_drift(score: DriftReport | None, features: Sequence[DriftReport]) -> None:
    if not score:
        print_message("Drift is not measured, as this version has no stored training distribution.")
        return
    rows = [_format_drift_row(score, f"score ({score.name})")]
    rows += (
        _format_drift_row(drift, drift.name if drift.is_used else f"{drift.name} (unused)")
        for drift in features
    )
    print_table(["Column", "PSI", "Drift", "Largest move", "Training", "Live"], rows)


def _format_drift_row(drift: DriftReport, name: str) -> list[str]:
    """Format a column's PSI, its drift level and the bin whose proportion changed most."""
    bin_columns = [""] * 3
    if shifted_bin := drift.most_shifted_bin:
        bin_columns = [
            shifted_bin.label,
            f"{shifted_bin.training_fraction:.1%}",
            f"{shifted_bin.live_fraction:.1%}",
        ]
    return [name, format_number(drift.psi, ".3f"), drift.level, *bin_columns]


def _format_rates(group: RuleUsage | MonthlyMetrics, rate_format: str) -> list[str]:
    """Format the outcome count, the predicted rate and the observed rate of a rule or a month."""
    return [
        format_number(group.outcome_count or None, ","),
        format_number(group.predicted_rate, rate_format),
        format_number(group.observed_rate, rate_format),
    ]
