"""Render Jinja templates with autoescaping, so that user-supplied text is never interpreted as HTML."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rulewood.data.output import open_atomic_writer
from rulewood.data.overwrite_guard import validate_not_input
from rulewood.errors import OptionError, find_option_references
from rulewood.stats import metric_format


@cache
def get_template_environment() -> Environment:
    """Return the shared Jinja environment, in which an undefined variable is an error."""
    loader = PackageLoader("rulewood.reports")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals["metric_format"] = metric_format
    environment.filters["format_optional"] = format_optional_value
    environment.filters["format_message"] = format_message_html
    return environment


def format_message_html(message: str) -> Markup:
    """Escape `message`, and wrap each of its option references in a `code` element."""
    parts, start = [], 0
    for match in find_option_references(message):
        parts += [message[start : match.start()], Markup("<code>{}</code>").format(match[0][1:-1])]
        start = match.end()
    return Markup().join([*parts, message[start:]])


def format_optional_value(value: object, format_spec: str = ",.0f") -> str:
    """Format `value` with `format_spec`, or return an empty string for None."""
    return "" if value is None else format(value, format_spec)


def render_template(template: str, **values: object) -> str:
    """Render the template named `template` with `values` as its context."""
    return get_template_environment().get_template(template).render(values)


@contextmanager
def open_page_writer(
    path: str | os.PathLike[str] | None, sources: Iterable[object]
) -> Iterator[Callable[[str], object] | None]:
    """Open an HTML file for atomic writing.

    Enter the context before computing the report, so that an invalid path fails early.

    Args:
        path: The output file, or None if no report is requested.
        sources: The inputs of the report, which `path` must not overwrite.

    Yields:
        A function that writes the page, or None if `path` is None.

    Raises:
        OptionError: If `path` does not end in `.html` or `.htm`, or is one of `sources`.
    """
    if path is None:
        yield None
        return
    if Path(path).suffix.lower() not in (".html", ".htm"):  # A mistyped path must not overwrite data.
        raise OptionError(f"Cannot write {path}: the name must end in .html.")
    validate_not_input(path, sources)
    with open_atomic_writer(Path(path)) as file:
        yield lambda page: file.write(page.encode())
