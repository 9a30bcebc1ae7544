"""Generate the CLI and Python references from the code: `make docs`."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

from rulewood_cli.main import COMMANDS, build_app

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
GENERATED_NOTICE = "<!-- Generated from the code by `make docs`. Do not edit. -->"

PUBLIC_NAMES: dict[str, list[str] | None] = {
    "rulewood": None,
    "rulewood.errors": [
        "DataError",
        "FieldError",
        "OptionError",
        "RuleTextError",
        "ModelError",
        "PolicyWarning",
        "SkippedRowsWarning",
    ],
    "rulewood.scoring": ["predict_to_file"],
    "rulewood.data.output": ["Output"],
    "rulewood.cluster.scoring": ["predict_to_folder"],
    "rulewood.audit.monitoring": ["monitor_frames"],
    "rulewood.exchange.pmml": ["from_pmml", "to_pmml"],
    "rulewood.exchange.sql": ["to_sql", "column_expressions", "number_check"],
    "rulewood.exchange.xlsx": ["from_xlsx", "to_xlsx"],
    "rulewood.mbr.distances": ["distances"],
    "rulewood.rules.simplify": ["simplified"],
    "rulewood.synthetic": ["loan_applications"],
    "rulewood_store": None,
    "rulewood_store.decision_log.log": ["DecisionStore"],
    "rulewood_store.operations": None,
    "rulewood_store.documents": ["to_document", "from_document"],
    "rulewood_store.monitoring": ["load_outcomes", "monitor"],
    "rulewood_service": None,
    "rulewood_service.console.report": ["audit_report"],
}
"""The public functions and classes of each module. None selects the module's `__all__`."""

_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:    .*\n?)+)", re.MULTILINE)


def render_cli_reference() -> str:
    """Return a Markdown page with every command's usage, description and parameters."""
    blocks = ["# CLI reference", GENERATED_NOTICE, "`rulewood COMMAND --help` prints the same information."]
    for group_title, summaries in COMMANDS.items():
        blocks.append(f"## {group_title}")
        for name in summaries:
            command = typer.main.get_command(build_app(name)).commands[name]
            blocks.extend(_render_command(f"rulewood {name}", command))
    return "\n\n".join(blocks) + "\n"


def _render_command(invocation: str, command: Any) -> Iterator[str]:
    """Yield the Markdown blocks of a command, then those of its subcommands."""
    yield f"### {invocation}"
    yield inspect.cleandoc(command.help)
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    if command.params:
        yield "    " + " ".join([invocation, *map(_format_argument, arguments), "[OPTIONS]"])
        rows = [_render_parameter(parameter) for parameter in command.params if not parameter.hidden]
        yield "\n".join(["| Parameter | Default | Description |", "|---|---|---|", *rows])
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _render_command(f"{invocation} {name}", subcommand)


def _format_argument(argument: Any) -> str:
    name = (argument.metavar or argument.name).upper()
    return name if argument.required else f"[{name}]"


def _render_parameter(parameter: Any) -> str:
    is_argument = parameter.param_type_name == "argument"
    names = [_format_argument(parameter)] if is_argument else [*parameter.opts, *parameter.secondary_opts]
    default = getattr(parameter.default, "value", parameter.default)
    has_default = default is not None and default is not False and default not in ("", (), [])
    default_text = "required" if parameter.required else f"`{default}`" if has_default else ""
    description = " ".join((parameter.help or "").split()).replace("|", "\\|").replace("<", "\\<")
    return f"| {', '.join(f'`{name}`' for name in names)} | {default_text} | {description} |"


def render_python_reference() -> str:
    """Return a Markdown page with the signature and docstring of each of `PUBLIC_NAMES`."""
    blocks = [
        "# Python reference",
        GENERATED_NOTICE,
        "`**options` are the [CLI's flags](cli.md) as keywords: `--max-rules 16` is `max_rules=16`. "
        "The [scikit-learn estimators](sklearn.md) take the same keywords.",
    ]
    for module_name, names in PUBLIC_NAMES.items():
        module = import_module(module_name)
        blocks.append(f"## {module_name}")
        for name in names or module.__all__:
            if inspect.isfunction(value := getattr(module, name)) or inspect.isclass(value):
                blocks.extend(_render_definition(name, value, "###"))
    return "\n\n".join(blocks) + "\n"


def _render_definition(name: str, value: Any, heading_prefix: str) -> Iterator[str]:
    """Yield the Markdown blocks of a function, or of a class with its fields and methods."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    yield f"{heading_prefix} {name}"
    if not inspect.isclass(value):
        parameters = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(definition.args))
        returns = f" -> {ast.unparse(definition.returns)}" if definition.returns else ""
        yield f"    {name.removesuffix('.__init__')}({parameters}){returns}"
    if docstring := ast.get_docstring(definition):
        yield _SECTION.sub(_render_section, docstring)
    if inspect.isclass(value):
        if attributes := list(_render_attributes(definition, value)):
            yield "\n".join(attributes)
        for statement in definition.body:
            method = getattr(value, getattr(statement, "name", ""), None)
            if inspect.isfunction(method) and (statement.name[0] != "_" or statement.name == "__init__"):
                yield from _render_definition(f"{name}.{statement.name}", method, "####")


def _render_attributes(definition: ast.ClassDef, owner: type) -> Iterator[str]:
    """Yield a list item for each public field and property of a class."""
    for statement, following in zip(definition.body, [*definition.body[1:], None], strict=True):
        if isinstance(statement, ast.AnnAssign):
            name, annotation = statement.target.id, statement.annotation
            docstring = following.value.value if isinstance(following, ast.Expr) else ""
        elif isinstance(vars(owner).get(getattr(statement, "name", "")), property | cached_property):
            name, annotation = statement.name, statement.returns
            docstring = ast.get_docstring(statement) or ""
        else:
            continue
        if not name.startswith("_") and f" {name}: " not in (ast.get_docstring(definition) or ""):
            summary = " ".join(docstring.split("\n\n")[0].split())
            yield f"- `{name}: {ast.unparse(annotation)}` {summary}".rstrip()


def _render_section(match: re.Match[str]) -> str:
    """Convert a Google-style docstring section to Markdown."""
    title, text = match[1], textwrap.dedent(match[2])
    if title in ("Returns", "Yields"):
        return f"**{title}:** {text}"
    return f"**{title}:**\n\n" + re.sub(r"^([*\w]+):", r"- `\1`:", text, flags=re.MULTILINE)


PAGE_RENDERERS = {"cli.md": render_cli_reference, "python.md": render_python_reference}

if __name__ == "__main__":
    for file_name, render_page in PAGE_RENDERERS.items():
        (REFERENCE_DIRECTORY / file_name).write_text(render_page(), "utf-8")
