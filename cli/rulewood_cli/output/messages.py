"""Format the library's messages where they are part of a result."""

from collections.abc import Iterable, Mapping
from typing import Any

from rulewood_cli.output.terminal import JsonObject, print_message
from rulewood_cli.parameters.flags import format_library_text


def format_messages(messages: Iterable[str]) -> list[str]:
    """Rewrite the option references in each message as flags."""
    return list(map(format_library_text, messages))


def format_message_values(messages: Mapping[str, str]) -> dict[str, str]:
    """Rewrite the option references in each value as flags. The keys are unchanged."""
    return {key: format_library_text(message) for key, message in messages.items()}


def format_message_fields(document: Mapping[str, Any]) -> JsonObject:
    """Copy a dictionary of provenance or metrics, with the option references in its messages as flags."""
    formatted = dict(document)
    for key in document.keys() & {"left_out", "notes", "skipped"}:
        formatted[key] = format_message_values(document[key])
    if "warnings" in document:
        formatted["warnings"] = format_messages(document["warnings"])
    return formatted


def print_excluded_columns(reasons: Mapping[str, str]) -> None:
    """Print one line for each excluded column, with the reason."""
    for name, reason in format_message_values(reasons).items():
        print_message(f"Left out {name}: {reason}.")


def print_regression_hint(target: str) -> None:
    """Print that the target was read as a number, and the flag that makes it categorical."""
    import shlex  # Deferred to keep start-up fast.

    flag = f"--category {shlex.quote(target)}"
    print_message(f"The target {target} was read as a number. For classification, pass {flag}.")
