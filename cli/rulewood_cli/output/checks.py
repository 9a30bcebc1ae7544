"""Format the audit checks and fairness metrics of a version."""

from rulewood.audit.checks import AuditReport
from rulewood.audit.fairness import FairnessReport
from rulewood.audit.findings import CheckResult
from rulewood_cli.output.terminal import JsonObject, format_number, format_record, print_message, print_table
from rulewood_cli.output.versions import serialize_version_id
from rulewood_cli.parameters.flags import format_library_text
from rulewood_store import Version

_MAX_PRINTED_FINDINGS = 5


def serialize_audit(version: Version, audit: AuditReport) -> JsonObject:
    """Return the JSON of `check`."""
    return {
        **serialize_version_id(version),
        "passed": audit.passed,
        "checks": list(map(_serialize_check, audit.checks)),
        "fairness": list(map(_serialize_fairness, audit.fairness)),
    }


def print_audit(audit: AuditReport) -> None:
    """Print each check's status, its first findings, and a fairness table for each protected column."""
    rows = [
        (
            check.name,
            check.status,
            format_number(len(check.findings) or None, "d"),
            format_library_text(check.note),
        )
        for check in audit.checks
    ]
    print_table(["Check", "Result", "Findings", "Note"], rows)
    for check in audit.checks:
        if check.findings:
            _print_findings(check)
    for report in audit.fairness:
        print_message()
        _print_fairness(report)


def _serialize_check(check: CheckResult) -> JsonObject:
    return {
        "name": check.name,
        "status": check.status,
        "findings": [
            {
                "message": format_library_text(finding.message),
                "rules": finding.rule_ids,
                "witnesses": finding.witnesses,
            }
            for finding in check.findings
        ],
        "note": format_library_text(check.note),
    }


def _serialize_fairness(report: FairnessReport) -> JsonObject:
    return {
        "column": report.column,
        "groups": [
            {
                "name": group.name,
                "rows": group.row_count,
                "approval_rate": group.approval_rate,
                "impact_ratio": group.impact_ratio,
                "good_refused": group.false_rejection_rate,
                "bad_approved": group.false_approval_rate,
            }
            for group in report.groups
        ],
        "proxies": report.proxies,
    }


def _print_findings(check: CheckResult) -> None:
    print_message(f"\n{check.name if ':' in check.name else check.name.capitalize()}", "bold")
    for finding in check.findings[:_MAX_PRINTED_FINDINGS]:
        print_message(f"  {format_library_text(finding.message)}")
        for witness in finding.witnesses:
            print_message(f"    {format_record(witness)}", "dim")
    if omitted_count := len(check.findings[_MAX_PRINTED_FINDINGS:]):
        print_message(f"  --json lists {omitted_count} more.")


def _print_fairness(report: FairnessReport) -> None:
    print_table(
        [report.column, "Rows", "Approved", "Impact ratio", "False rejection", "False approval"],
        [
            (
                group.name,
                f"{group.row_count:,}",
                f"{group.approval_rate:.1%}",
                format_number(group.impact_ratio, ".2f"),
                format_number(group.false_rejection_rate, ".1%"),
                format_number(group.false_approval_rate, ".1%"),
            )
            for group in report.groups
        ],
    )
