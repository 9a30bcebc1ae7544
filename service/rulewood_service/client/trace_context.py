"""Passes the caller's OpenTelemetry trace to the server."""

import sys
from typing import TypeAlias

Metadata: TypeAlias = tuple[tuple[str, str], ...] | None


def add_trace_context(metadata: Metadata) -> Metadata:
    """Return `metadata` with the current trace's headers, if the process has imported OpenTelemetry."""
    if "opentelemetry.trace" not in sys.modules:
        return metadata
    from opentelemetry.propagate import inject

    headers: dict[str, str] = {}
    inject(headers)
    return (*(metadata or ()), *((name.lower(), value) for name, value in headers.items()))
