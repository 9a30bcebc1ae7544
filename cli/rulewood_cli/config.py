"""Read a command's options from a TOML file, whose keys are the flag names."""

import tomllib
from pathlib import Path
from typing import Annotated

import typer

from rulewood.data.sources import is_url
from rulewood.errors import OptionError, format_suggestion
from rulewood.options import to_repeated_values


def _load_config(context: typer.Context, path: Path | None) -> Path | None:
    """Set the command's defaults from the TOML file at `path`, so that explicit flags override it."""
    if path is None:
        return None
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise OptionError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    parameters = {
        parameter.opts[0].lstrip("-").replace("_", "-").lower(): parameter
        for parameter in context.command.params
    }
    defaults = {}
    for key, value in settings.items():
        if (parameter := parameters.get(key.replace("_", "-"))) is None or key == "config":
            raise OptionError(
                f"{path} sets {key!r}, which is not an option. {format_suggestion(key, parameters)}"
            )
        if parameter.multiple:
            value = to_repeated_values(value, parameter.name)
        elif isinstance(value, list | dict):
            raise OptionError(f"{path} sets {key!r} to {value!r}, but it takes a single value.")
        elif key == "data" and not is_url(value):
            value = path.parent / str(value)
        defaults[parameter.name] = (
            value if parameter.multiple else str(value).lower() if isinstance(value, bool) else str(value)
        )
    context.default_map = defaults
    return path


ConfigFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="A TOML file of these options. Flags override it.",
        callback=_load_config,
        is_eager=True,
    ),
]
