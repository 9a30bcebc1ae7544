"""Generate flags from the fields of the library's option dataclasses."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import Field, fields
from typing import Annotated, Any, TypeVar, get_origin

import typer

from rulewood.options import OptionGroup, get_option_types, to_repeated_values
from rulewood_cli.parameters.flags import format_flag, format_library_text

_Command = TypeVar("_Command", bound=Callable[..., None])

_OPTION_NAMES_BY_METAVAR = {
    "COL": "category customer_key group id_column ignore keep_case key number outcome_column protected "
    "time unprotect weight",
    "FILE": "policy report sql tls_cert tls_client_ca tls_key tokens",
    "NAME": "customer_table table",
}


def add_option_flags(
    option_groups: Iterable[type[OptionGroup]], include_learners: bool = False
) -> Callable[[_Command], _Command]:
    """Return a decorator that replaces a command's `**options` with one flag for each dataclass field.

    An omitted flag is passed as None. The library converts and validates the other values.

    Args:
        option_groups: The option dataclasses. Each one's docstring is the heading of its help panel.
        include_learners: Whether to add the options of every learning algorithm.
    """
    generated_parameters = [
        _build_parameter(
            field.name,
            get_option_types(group)[field.name],
            _format_help(field),
            (group.__doc__ or "").rstrip("."),
            is_on_by_default=field.default is True,
        )
        for group in option_groups
        for field in fields(group)
        if "help" in field.metadata
    ]
    if include_learners:
        generated_parameters += _iter_learner_parameters()

    def replace_signature(command: _Command) -> _Command:
        *declared_parameters, _ = inspect.signature(command).parameters.values()
        parameters = [*declared_parameters, *generated_parameters]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return replace_signature


def _iter_learner_parameters() -> Iterator[inspect.Parameter]:
    """Yield one parameter for each learner option, with help that groups the algorithms by meaning."""
    from rulewood.core.learner import ALGORITHMS, get_learner_class

    help_by_option: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
    option_types = {}
    for algorithm in ALGORITHMS:
        for field in fields(learner := get_learner_class(algorithm)):
            help_by_option[field.name].setdefault(_format_help(field), []).append(algorithm)
            option_types[field.name] = get_option_types(learner)[field.name]
    for name, algorithms_by_help in help_by_option.items():
        paragraphs = (f"{', '.join(algorithms)}: {text}" for text, algorithms in algorithms_by_help.items())
        yield _build_parameter(name, option_types[name], "\n\n".join(paragraphs), "Algorithms")


def _format_help(field: Field[Any]) -> str:
    """Return an option's help text, followed by its default value if it has one."""
    help_text = format_library_text(field.metadata["help"])
    if field.default is None or field.default == () or isinstance(field.default, bool):
        return help_text
    return rf"{help_text} \[default: {','.join(to_repeated_values(field.default))}]"


def _get_metavar(name: str, option_type: Any) -> str | None:
    """Return the placeholder that the help shows for an option's value, or None for a boolean."""
    metavars = (metavar for metavar, names in _OPTION_NAMES_BY_METAVAR.items() if name in names.split())
    return None if option_type is bool else next(metavars, "VALUE")


def _build_parameter(
    name: str, option_type: Any, help_text: str, panel_title: str, is_on_by_default: bool = False
) -> inspect.Parameter:
    """Build a keyword parameter that Typer parses as a boolean, a string or a repeatable string."""
    flag_type: Any = list[str] if get_origin(option_type) is tuple else bool if option_type is bool else str
    option = typer.Option(
        f"{format_flag(name)}/--no-{format_flag(name)[2:]}" if is_on_by_default else format_flag(name),
        help=help_text,
        metavar=_get_metavar(name, option_type),
        rich_help_panel=format_library_text(panel_title),
    )
    annotation = Annotated[flag_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
