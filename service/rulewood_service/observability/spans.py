"""OpenTelemetry server spans. Only `tracing.open_tracer` imports this module at run time."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points, version
from typing import TypeAlias

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from rulewood.errors import OptionError, format_list

Attributes: TypeAlias = Mapping[str, str | int]

_SHUTDOWN_TIMEOUT_SECONDS = 3
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


class ServerSpan:
    """The span of one call or stream. It takes no error message, which can quote a record's values."""

    def __init__(self, span: trace.Span) -> None:
        self._span, self.is_recording = span, span.is_recording()

    def set_model(self, name: str, version: int, decision_id: str) -> None:
        """Record the version that answered, and `decision_id` unless it is empty."""
        self._span.set_attributes({"rulewood.model.name": name, "rulewood.model.version": version})
        if decision_id:
            self._span.set_attribute("rulewood.decision.id", decision_id)

    def end(self, attributes: Attributes, error_type: str | None, name: str | None = None) -> None:
        """Add `attributes` and end the span, as failed if `error_type` is set. `name` renames it."""
        self._span.set_attributes(attributes)
        if name:
            self._span.update_name(name)
        if error_type:
            self._span.set_attribute("error.type", error_type)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class ServerTracer:
    """Starts server spans that continue the callers' traces."""

    def __init__(self, provider: trace.TracerProvider) -> None:
        try:
            from opentelemetry.propagate import get_global_textmap  # The import reads OTEL_PROPAGATORS.
        except ValueError as error:
            raise OptionError(f"OTEL_PROPAGATORS is invalid: {error}") from None
        self._tracer = provider.get_tracer("rulewood", version("rulewood"))
        self._propagator = get_global_textmap()
        self._header_names = tuple(self._propagator.fields)

    def start_span(
        self, name: str, get_header: Callable[[str], str | None], attributes: Attributes
    ) -> ServerSpan:
        """Start a span whose parent is in the request headers, which `get_header` returns by name."""
        headers = {key: value for key in self._header_names if (value := get_header(key.lower()))}
        parent = self._propagator.extract(headers, Context())
        return ServerSpan(self._tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes))


@contextmanager
def open_server_tracer(exporter_names: Sequence[str]) -> Iterator[ServerTracer | None]:
    """Yield a tracer on the global provider, or else on a new one with `exporter_names`, or else None."""
    if isinstance(global_provider := trace.get_tracer_provider(), TracerProvider):
        yield ServerTracer(global_provider)
    elif not exporter_names:
        yield None
    else:
        defaults = Resource.create({SERVICE_NAME: "rulewood", "process.pid": os.getpid()})
        provider = TracerProvider(
            resource=defaults.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        try:
            for name in exporter_names:
                provider.add_span_processor(_create_span_processor(name))
            yield ServerTracer(provider)
        finally:
            # `shutdown` takes no timeout, and waits up to 30 s for a collector that does not respond.
            thread = threading.Thread(target=provider.shutdown, name="rulewood-span-export", daemon=True)
            thread.start()
            thread.join(_SHUTDOWN_TIMEOUT_SECONDS)


def _create_span_processor(exporter_name: str) -> BatchSpanProcessor:
    """Create the processor that exports to `exporter_name` from a background thread."""
    if exporter_name == "otlp":
        variables = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
        variable = next(filter(os.environ.get, variables), variables[-1])
        if (protocol := os.environ.get(variable, "").strip() or "http/protobuf") not in _OTLP_EXPORTERS:
            raise OptionError(f"{variable} is {protocol!r}, but must be 'http/protobuf' or 'grpc'.")
        exporter_name = _OTLP_EXPORTERS[protocol]
    exporters = entry_points(group="opentelemetry_traces_exporter")
    if exporter_name not in exporters.names:
        raise OptionError(
            f"OTEL_TRACES_EXPORTER needs the exporter {exporter_name!r}, but the installed exporters are "
            f"{format_list(sorted(exporters.names))}."
        )
    try:
        exporter: SpanExporter = exporters[exporter_name].load()()
        return BatchSpanProcessor(exporter)
    except (ValueError, OSError) as error:
        raise OptionError(
            f"An OTEL_* variable of the exporter {exporter_name!r} is invalid: {error}"
        ) from None
