"""Describe the CLI's public interface: each command's parameters, and the structure of its JSON.

After adding a flag or a key, run `python tests/cli/snapshot.py` to write the snapshots again.
"""

import io
import json
import os
from contextlib import chdir, redirect_stdout
from enum import EnumType
from inspect import formatannotation
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import typer

from rulewood.synthetic import loan_applications
from rulewood_cli.main import COMMANDS, build_app
from rulewood_service import Client, Server
from rulewood_store import Store

SNAPSHOT_DIRECTORY = Path(__file__).parent / "snapshots"

POLICY = """\
IF late_payments > 3 THEN decline
IF housing = rnet THEN decline
BAND p_yes < 0.2 THEN approve WITH limit = 500
BAND p_yes >= 0.2 THEN decline
"""
TRAIN = "train loans.csv --target default --positive yes"
COMMANDS_BEFORE_SERVING = [
    "profile loans.csv",
    "profile loans.csv --target default",
    f"{TRAIN} --name credit --max-rules 6 --protected region --policy policy.txt",
    f"{TRAIN} --name credit --max-rules 2 --no-policy --cutoff 0.5",
    f"{TRAIN} --name bayes --algorithm bayes --cutoff 0.3",
    f"{TRAIN} --name traced --algorithm c45 --trace --holdout 0",
    "train loans.csv --target amount --name amount --max-rules 3",
    "update bayes loans.csv",
    "evaluate loans.csv --target default --algorithm bayes --folds 2",
    "evaluate loans.csv --model amount",
    "compare loans.csv --target default --algorithms bayes --folds 2",
    "policy credit",
    "policy bayes --approval-rate 0.7",
    "rules credit",
    "rules amount",
    "export credit --format rules --output credit.rules",
    "export bayes --format json --output bayes.json",
    "import credit.rules --name edited",
    "import bayes.json --name copied",
    "check credit --data loans.csv --min-rows 500 --monotone late_payments=down",
    "diff credit credit@2 --data loans.csv",
    "diff credit bayes --data loans.csv",
    "diff credit traced",
    "report credit --output credit.html",
    "predict credit loans.csv --output scored.csv",
    "audience credit loans.csv --output audience.csv --top 50 --cost 1 --value 20 --control 0.1",
    "promote credit@2 --force --reason test",
    "rollback credit --force",
    "challenge credit@2 --share 0.1 --force",
    "challenge credit --stop",
    "challenge credit@2 --shadow --force",
    "models",
    "models credit",
]
COMMANDS_AFTER_SERVING = [
    "decisions show batch",
    "decisions export credit@1 --output logged.csv",
    "decisions replay credit",
    "decisions replay credit@1 --with credit@2",
    "decisions verify",
    "decisions verify --heads",
    "decisions verify --against heads.json",
    "diff credit credit@2 --logged",
    "outcomes credit outcomes.csv",
    "monitor credit",
    "monitor bayes",
    "decisions erase --subject subject-7",
    "decisions erasures",
    "decisions retention credit --days 30",
    "decisions prune --older-than 0",
]


def iter_commands():
    """Yield the full name and the Click command of every command and subcommand."""
    for summaries in COMMANDS.values():
        for name in summaries:
            command = typer.main.get_command(build_app(name)).commands[name]
            subcommands = getattr(command, "commands", {"": command})
            for subcommand_name, subcommand in subcommands.items():
                yield f"{name} {subcommand_name}".strip(), subcommand


def describe_parameters():
    """Return each command's parameters, in order, as one line of text for each parameter."""
    return {name: list(map(_describe_parameter, command.params)) for name, command in iter_commands()}


def _describe_parameter(parameter):
    is_option = parameter.param_type_name == "option"
    names = "/".join([*parameter.opts, *parameter.secondary_opts]) if is_option else parameter.metavar
    annotation = parameter.type_descriptor.annotation
    is_enum = isinstance(annotation, EnumType)
    attributes = {
        "type": "|".join(annotation) if is_enum else formatannotation(annotation),
        "default": parameter.default,
        "required": parameter.required,
        "multiple": parameter.multiple,
        "min": parameter.min,
        "max": parameter.max,
        "formats": parameter.type_descriptor.parameter_info.formats,
    }
    values = (f"{name}={value}" for name, value in attributes.items() if value is not None)
    return f"{names}: {', '.join(values)}"


def run_in_process(command_line):
    """Run a command in this process, and return its standard output as bytes."""
    arguments = command_line.split()
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="utf-8")) as stdout:
        build_app(arguments[0])(arguments, standalone_mode=False)
    stdout.flush()
    return stdout.buffer.getvalue()


def collect_json_outputs():
    """Run every command with --json on synthetic rows in the working directory, and parse the outputs."""
    loans = loan_applications(800).with_columns(
        region=pl.Series(["north", "south", "North", "south"] * 200),
        reference=pl.Series([f"A{index}" for index in range(800)]),
    )
    loans.write_csv("loans.csv")
    Path("policy.txt").write_text(POLICY)
    Path("heads.json").write_text(json.dumps({"absent": {"sequence": 1, "link": "0" * 64}}))
    outputs = {line: run_in_process(f"{line} --json") for line in COMMANDS_BEFORE_SERVING}
    _log_decisions(loans.head(150))
    outputs |= {line: run_in_process(f"{line} --json") for line in COMMANDS_AFTER_SERVING}
    return {line: json.loads(output) for line, output in outputs.items()}


def _log_decisions(loans):
    records = loans.drop("default").to_dicts()
    with Store() as store, Server(store, port=0, http_port=0) as server, Client(server.address) as client:
        client.predict_batch("credit", records[:60], request_id="batch")
        for index, record in enumerate(records):
            client.predict("credit", record, request_id=f"request-{index}", subject_id=f"subject-{index}")
    request_ids = ["unknown", *(f"request-{index}" for index in range(1, len(records)))]
    loans.select("default", request_id=pl.Series(request_ids)).write_csv("outcomes.csv")


def describe_structure(value, path="$"):
    """Return the path and the type of every leaf in a JSON value, sorted and without duplicates."""
    if value and isinstance(value, dict):
        is_keyed_by_id = path in ("$.heads", "$.examples") or all(map(_is_chain_head, value.values()))
        children = [(f"{path}.{'*' if is_keyed_by_id else key}", child) for key, child in value.items()]
    elif value and isinstance(value, list):
        children = [(f"{path}[]", child) for child in value]
    else:
        return [f"{path}: {type(value).__name__}"]
    return sorted({line for child_path, child in children for line in describe_structure(child, child_path)})


def _is_chain_head(value):
    return isinstance(value, dict) and "sequence" in value


def read_snapshot(name):
    """Return the parsed content of one snapshot file."""
    return json.loads((SNAPSHOT_DIRECTORY / f"{name}.json").read_text("utf-8"))


def write_snapshots():
    """Write both snapshot files from the code that is on the path."""
    os.environ.pop("RULEWOOD_STORE", None)
    with TemporaryDirectory() as directory, chdir(directory):
        os.environ["XDG_STATE_HOME"] = directory
        structures = {line: describe_structure(output) for line, output in collect_json_outputs().items()}
    for name, snapshot in [("parameters", describe_parameters()), ("json_structure", structures)]:
        (SNAPSHOT_DIRECTORY / f"{name}.json").write_text(json.dumps(snapshot, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    write_snapshots()
