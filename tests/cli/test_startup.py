"""The help and the lightweight commands must not import slow dependencies."""

import subprocess
import sys

import pytest

from tests.support.commands import COMMAND


@pytest.mark.parametrize(
    ("command_line", "forbidden_modules"),
    [
        ("--help", {"numpy", "sqlalchemy", "polars", "grpc"}),
        *(
            (f"{command} --help", {"polars", "grpc", "jinja2"})
            for command in ("models", "rules", "promote", "rollback", "challenge", "decisions show")
        ),
        ("evaluate --help", {"rulewood_store"}),
    ],
)
def test_command_skips_slow_imports(command_line, forbidden_modules):
    arguments = [sys.executable, "-X", "importtime", *COMMAND[1:], *command_line.split()]
    import_log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & forbidden_modules
