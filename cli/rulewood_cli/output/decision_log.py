"""Format logged decisions, and the results of exporting, verifying and pruning the log."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict

from rulewood.core.output_columns import format_probability_column
from rulewood.core.result import FiredRule
from rulewood.core.values import format_exact_number
from rulewood.flows.trace import FlowTrace, TracedStep
from rulewood_cli.output.terminal import JsonObject, print_message, print_table
from rulewood_store.decision_log.erasure import Erasure
from rulewood_store.decision_log.hash_chains import ChainHead, VerificationResult
from rulewood_store.decision_log.search import Decision, DecisionAnswer
from rulewood_store.operations import DecisionExportResult, DecisionPruningResult


def serialize_decision(decision: Decision) -> JsonObject:
    """Return the JSON of one logged decision."""
    return {
        "id": decision.id,
        "time": decision.time,
        "request_id": decision.request_id,
        "subject_id": decision.subject_id,
        "name": decision.name,
        "version": decision.version,
        "record": decision.record,
        "outcome": _serialize_outcome(decision.outcome),
        "rules": _serialize_fired_rules(decision.rules),
        "reasons": [
            {
                "code": reason.code,
                "text": reason.text,
                "feature": reason.feature,
                "contribution": reason.contribution,
            }
            for reason in decision.reasons
        ],
        "warnings": decision.warnings,
        "suggested_change": decision.suggested_change,
        "offer": asdict(decision.offer) if decision.offer else None,
        "retry_status": decision.retry_status.value if decision.retry_status else None,
        "trace": asdict(decision.trace) if decision.trace else None,
        "disagreements": [
            {
                "version": shadow.version,
                "outcome": _serialize_outcome(shadow.outcome),
                "rules": _serialize_fired_rules(shadow.rules),
            }
            for shadow in decision.disagreements
        ],
    }


def serialize_decision_export(result: DecisionExportResult) -> JsonObject:
    """Return the JSON of `decisions export`."""
    return {
        "name": result.name,
        "version": result.version_number,
        "rows": result.row_count,
        "output": result.output,
    }


def serialize_pruning(result: DecisionPruningResult) -> JsonObject:
    """Return the JSON of `decisions prune`."""
    return {"entries": result.entry_count, "before": result.before}


def serialize_erasure(erasure: Erasure) -> JsonObject:
    """Return the JSON of one erasure record."""
    return {
        "time": erasure.time,
        "user": erasure.user,
        "decisions": erasure.decision_count,
        "subject_hash": erasure.subject_hash,
    }


def print_erasures(erasures: Iterable[Erasure]) -> None:
    """Print a table of erasure records."""
    rows = [
        [
            f"{erasure.time:%Y-%m-%d %H:%M:%S}",
            erasure.user,
            f"{erasure.decision_count:,}",
            erasure.subject_hash,
        ]
        for erasure in erasures
    ]
    print_table(["Time (UTC)", "User", "Decisions", "Subject hash"], rows)


def serialize_chain_heads(heads: Mapping[str, ChainHead]) -> JsonObject:
    """Return the JSON of `decisions verify --heads`, which --against reads."""
    return {writer: {"sequence": head.sequence, "link": head.link} for writer, head in heads.items()}


def serialize_verification(verification: VerificationResult) -> JsonObject:
    """Return the JSON of `decisions verify`."""
    return {
        "entries": verification.entry_count,
        "pruned": verification.pruned_count,
        "heads": serialize_chain_heads(verification.heads),
        "faults": [
            {
                "writer": error.writer,
                "first": error.first_sequence,
                "last": error.last_sequence,
                "problem": error.message,
            }
            for error in verification.errors
        ],
    }


def print_verification(verification: VerificationResult) -> None:
    """Print the numbers of entries and hash chains in a log that passed verification."""
    chains = f"{len(verification.heads):,} chain{'s' * (len(verification.heads) != 1)}"
    print_message(
        f"Intact: {verification.entry_count:,} entries, {chains}, {verification.pruned_count:,} pruned."
    )


def print_decision(decision: Decision) -> None:
    """Print a logged decision's response, retry status, shadow disagreements, input record and trace."""
    print_message(f"{decision.id}: {_format_outcome(decision.outcome)}", "bold")
    request = f", request {decision.request_id}" if decision.request_id else ""
    print_message(f"{decision.name}@{decision.version}, {decision.time:%Y-%m-%d %H:%M:%S} UTC{request}")
    if decision.subject_id:
        print_message(f"Subject: {decision.subject_id}")
    if status := decision.retry_status:
        print_message(f"Retry status: {status.value}. {status.description}")
    if offer := decision.offer:
        propensity = "" if offer.propensity is None else f", propensity {offer.propensity:.4f}"
        position = f"Offer {offer.rank} of {offer.offer_count}" if offer.rank else "Not offered"
        print_message(position + propensity)
    if decision.outcome.decided_by:
        print_message(f"Decided by {decision.outcome.decided_by}")
    for rule in decision.rules:
        print_message(f"Rule {rule.id}: {rule.text}")
    for rank, reason in enumerate(decision.reasons, start=1):
        print_message(f"Reason {rank}: {reason.text} ({reason.code})")
    if decision.suggested_change is not None:
        changes = [f"{name} = {_format_value(value)}" for name, value in decision.suggested_change.items()]
        print_message(f"Suggested change: {', '.join(changes) or 'none is needed'}")
    for warning in decision.warnings:
        print_message(f"Warning: {warning}")
    for shadow in decision.disagreements:
        print_message(f"Shadow result of {decision.name}@{shadow.version}: {_format_outcome(shadow.outcome)}")
    if decision.record:
        print_message()
        rows = [[name, _format_value(value)] for name, value in decision.record.items()]
        print_table(["Field", "Value"], rows)
    if decision.trace:
        _print_trace(decision.trace)
    print_message()


def _print_trace(trace: FlowTrace) -> None:
    """Print a table of the steps' values, and a table of the rules."""
    if trace.steps:
        print_message()
        print_table(
            ["Step", "Value", "Source"], [row for step in trace.steps for row in _list_step_rows(step)]
        )
    if trace.rules:
        print_message()
        rows = [
            [
                rule.text,
                rule.decision,
                "decided" if rule.decided else "holds" if rule.holds else "does not hold",
            ]
            for rule in trace.rules
        ]
        print_table(["Rule", "Decision", "Result"], rows)


def _list_step_rows(step: TracedStep) -> list[list[str]]:
    """Return the name, value and source of `step`, with one more row for each member of a structure."""
    source = step.definition
    if step.kind == "table":
        row_numbers = ", ".join(map(str, step.table_rows))
        hits = f"row{'s' * (len(step.table_rows) > 1)} {row_numbers}" if row_numbers else "no row"
        source = f"{hits} of the table ({step.definition})"
    if isinstance(step.value, dict):
        members = [[f"  {name}", _format_value(value), ""] for name, value in step.value.items()]
        return [[step.name, "", source], *members]
    is_skipped = step.kind == "model" and step.value is None
    return [[step.name, "(skipped)" if is_skipped else _format_value(step.value), source]]


def _serialize_outcome(outcome: DecisionAnswer) -> JsonObject:
    return {
        "prediction": outcome.prediction,
        "probabilities": outcome.probabilities,
        "value": outcome.value,
        "score": outcome.score,
        "decision": outcome.decision,
        "decided_by": outcome.decided_by,
        "outputs": outcome.outputs,
    }


def _serialize_fired_rules(rules: Iterable[FiredRule]) -> list[JsonObject]:
    return [{"id": rule.id, "text": rule.text} for rule in rules]


def _format_outcome(outcome: DecisionAnswer) -> str:
    """Format the outputs that are set, as comma-separated names and values."""
    results = {
        "prediction": outcome.prediction,
        **{
            format_probability_column(label): f"{probability:.4f}"
            for label, probability in outcome.probabilities.items()
        },
        "value": outcome.value,
        "score": outcome.score,
    }
    pairs = [
        *([("decision", outcome.decision)] if outcome.decision else []),
        *outcome.outputs.items(),
        *((name, value) for name, value in results.items() if value is not None),
    ]
    return ", ".join(f"{name} {_format_value(value)}" for name, value in pairs)


def _format_value(value: object) -> str:
    """Format a field or an output. A boolean, a list or a structure is written as JSON."""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return (
        format_exact_number(value) if isinstance(value, float) else "(null)" if value is None else str(value)
    )
