"""Render the console's templates, which extend the library's, and add the security headers."""

import base64
import hashlib
from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader
from starlette.responses import HTMLResponse

from rulewood.reports.model_view import format_display_value
from rulewood.reports.rendering import get_template_environment


@cache
def _get_environment() -> Environment:
    """Return the library's Jinja environment, extended with the console's templates and filter."""
    loader = ChoiceLoader([PackageLoader("rulewood_service.console"), PackageLoader("rulewood.reports")])
    environment = get_template_environment().overlay(loader=loader)
    environment.filters = {**environment.filters, "format_value": format_display_value}
    return environment


def render_console_template(template: str, **values: object) -> str:
    """Render a template with `values` as its context."""
    return _get_environment().get_template(template).render(values)


def render_page_response(template: str, status: int = 200, **values: object) -> HTMLResponse:
    """Render a template as an HTML response with the security headers."""
    return HTMLResponse(render_console_template(template, **values), status, _build_security_headers())


@cache
def _build_security_headers() -> dict[str, str]:
    """Build headers whose Content-Security-Policy allows no scripts, and only the console's stylesheet."""
    digest = base64.b64encode(
        hashlib.sha256(render_console_template("console.css").encode()).digest()
    ).decode()
    return {
        "Content-Security-Policy": (
            f"default-src 'none'; style-src 'sha256-{digest}'; style-src-attr 'unsafe-inline'; "
            "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
        ),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-store",
    }
