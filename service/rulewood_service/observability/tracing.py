"""Decides whether the server traces its calls. OpenTelemetry is imported only if it does."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rulewood_service.observability.spans import ServerTracer

MAX_INSPECTED_RESPONSE_BYTES = 2**16
"""A span takes its model, version and decision ID from a response of up to this size."""
_ENDPOINT_VARIABLES = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"

_log = logging.getLogger(__name__)


@contextmanager
def open_tracer() -> Iterator["ServerTracer | None"]:
    """Yield a tracer, or None if tracing is off. On exit, export the remaining spans.

    The tracer uses the process's global tracer provider if one is set, and otherwise the `OTEL_*` variables.

    Raises:
        OptionError: If an `OTEL_*` variable has an invalid value.
    """
    exporter_names = _get_exporter_names()
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if is_disabled or not (exporter_names or "opentelemetry.sdk.trace" in sys.modules):
        yield None
        return
    try:
        from rulewood_service.observability.spans import open_server_tracer
    except ImportError as error:
        # A platform can set the variables for every container, so this must not prevent serving.
        _log.warning("Tracing is off, because it needs `pip install 'rulewood[otel]'`: %s.", error)
    else:
        with open_server_tracer(exporter_names) as tracer:
            yield tracer
        return
    yield None


def _get_exporter_names() -> list[str]:
    """Return the names in OTEL_TRACES_EXPORTER, which defaults to "otlp" if an OTLP endpoint is set."""
    default = "otlp" if any(map(os.environ.get, _ENDPOINT_VARIABLES)) else "none"
    names = (os.environ.get("OTEL_TRACES_EXPORTER") or default).lower().replace(",", " ").split()
    return [name for name in names if name != "none"]
