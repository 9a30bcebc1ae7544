"""The CLI shows the library's option references as flags."""

import re

import pytest

from rulewood.audit.checks import AuditReport
from rulewood.audit.findings import CheckResult, CheckStatus, Finding
from rulewood_cli.output.checks import print_audit
from rulewood_cli.output.messages import format_message_fields
from rulewood_cli.output.terminal import print_error, print_notice, print_warning
from rulewood_cli.parameters.flags import FLAG_NAMES, format_flag, format_library_text
from tests.cli.snapshot import iter_commands


def test_flag_names_match_commands():
    expected = {
        name
        for _, command in iter_commands()
        for parameter in command.params
        for name in (*parameter.opts, *parameter.secondary_opts)
        if name.startswith("--")
    }
    assert set(map(format_flag, FLAG_NAMES)) == expected


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("`max_rules`", "--max-rules"),
        ("`prune='none'`", "--prune none"),
        ("`replace_table=True`", "--replace-table"),
        ("`reasons=False`", "--no-reasons"),
        ("`folds=10`", "--folds 10"),
        ("`category='post code'`", "--category 'post code'"),
        ("`ignore=['a', 'b']`", "--ignore a --ignore b"),
        ("`protected=COL`", "--protected COL"),
    ],
)
def test_option_reference_is_formatted_as_flag(reference, expected):
    assert format_library_text(f"Set {reference}.") == f"Set {expected}."


@pytest.mark.parametrize(
    "text", ["`most`", "`unique=True`", "`force=False`", "`target=None`", "`rulewood train`", "'a `seed`'"]
)
def test_text_without_matching_flag_is_unchanged(text):
    assert format_library_text(text) == text


@pytest.mark.parametrize("print_diagnostic", [print_error, print_warning, print_notice])
def test_diagnostics_refer_to_flags(print_diagnostic, capsys):
    print_diagnostic("Set `prune='none'`.")
    assert capsys.readouterr().err.endswith("Set --prune none.\n")


def test_findings_refer_to_flags(capsys):
    print_audit(
        AuditReport(
            False,
            [CheckResult("thin", CheckStatus.FAILED, [Finding("See `min_rows`.")], "See `budget`.")],
            [],
        )
    )
    assert re.findall(r"See (.*)\.", capsys.readouterr().out) == ["--budget", "--min-rows"]


def test_only_message_fields_of_json_are_formatted():
    document = {"target": "`seed`", "left_out": {"`time`": "the `time` column"}, "warnings": ["Set `folds`."]}
    expected = {"target": "`seed`", "left_out": {"`time`": "the --time column"}, "warnings": ["Set --folds."]}
    assert format_message_fields(document) == expected


def test_operation_error_refers_to_flags(shell):
    assert "one of --share, --shadow and --stop" in shell.run_failing("challenge", "credit@1")
