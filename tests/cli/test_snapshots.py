"""The flags and the JSON of every command are public, so they must match the stored snapshots."""

from contextlib import chdir

import pytest

from tests.cli.snapshot import (
    COMMANDS_AFTER_SERVING,
    COMMANDS_BEFORE_SERVING,
    collect_json_outputs,
    describe_parameters,
    describe_structure,
    read_snapshot,
)

COMMAND_LINES = [*COMMANDS_BEFORE_SERVING, *COMMANDS_AFTER_SERVING]


@pytest.fixture(scope="module")
def json_outputs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch, chdir(tmp_path_factory.mktemp("commands")):
        monkeypatch.delenv("RULEWOOD_STORE", raising=False)
        return collect_json_outputs()


def test_parameters_match_snapshot():
    assert describe_parameters() == read_snapshot("parameters")


def test_json_structure_matches_snapshot(json_outputs):
    actual = {line: describe_structure(output) for line, output in json_outputs.items()}
    assert actual == read_snapshot("json_structure")


def test_every_command_with_json_flag_has_snapshot():
    for command, parameters in describe_parameters().items():
        if any(parameter.startswith("--json:") for parameter in parameters):
            assert any(f"{line} ".startswith(f"{command} ") for line in COMMAND_LINES), command


def test_messages_in_json_refer_to_flags(json_outputs):
    assert "--category reference" in json_outputs["profile loans.csv"]["left_out"]["reference"]
    assert "--category reference" in json_outputs["update bayes loans.csv"]["data"]["left_out"]["reference"]
