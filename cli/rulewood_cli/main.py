"""The entry point. Only the selected command's module is imported, which keeps start-up fast."""

import gc
import os
import signal
import sys
import warnings
from importlib import import_module
from keyword import iskeyword

import typer

from rulewood.errors import PolicyWarning, RulewoodError, SkippedRowsWarning
from rulewood.utils.gc import RAISED_GC_THRESHOLD

COMMANDS = {
    "Setup": {
        "demo": "Train, store, serve and score synthetic loan applications.",
        "warm": "Compile the kernels of every algorithm and of flows ahead of their first use.",
    },
    "Training": {
        "profile": "Show each column's type, missing rate and relevance to the target.",
        "train": "Train a model on a table and store it as a new version.",
        "update": "Add rows to a bayes or mbr model and store it as a new version.",
        "evaluate": "Evaluate an algorithm or a stored model on held-out rows.",
        "compare": "Compare several algorithms on the same cross-validation folds.",
        "policy": "Show a version's decision policy, or change it without retraining.",
    },
    "Inspection and editing": {
        "rules": "List a model's rules, or a flow's steps, tables and rules.",
        "export": "Export a model as rule text, JSON, CSV, xlsx, SQL, PMML or DMN.",
        "import": "Import a flow, rule text, model JSON, xlsx, PMML or DMN as a new version.",
        "check": "Verify a model's rules, and measure its fairness.",
        "diff": "Show where two models decide differently.",
        "report": "Write a version's audit report as one HTML file.",
        "console": "Serve a read-only web console of models, rules, checks and decisions.",
    },
    "Release": {
        "models": "List the stored versions, or one model's versions and alias history.",
        "promote": "Make a version live.",
        "rollback": "Restore the previous live version.",
        "challenge": "Start or stop a canary or shadow deployment of a version.",
    },
    "Scoring": {
        "predict": "Score every row of a table.",
        "audience": "Select a campaign audience, and estimate its response.",
        "serve": "Serve predictions over gRPC and REST, and export metrics.",
    },
    "Monitoring": {
        "monitor": "Show a version's drift, rule usage, and predicted and observed rates.",
        "outcomes": "Load the observed outcomes of logged decisions.",
        "decisions": "Show, export, replay, verify and prune the decision log.",
    },
}
"""The one-line summary of each command, grouped by help panel."""


def build_app(selected_command: str | None) -> typer.Typer:
    """Build the Typer application. Commands other than `selected_command` are listed but not imported."""
    app = typer.Typer(
        help="Train interpretable decision models, store them in SQL, and serve them over gRPC.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for panel_title, summaries in COMMANDS.items():
        for name, summary in summaries.items():
            module_name = f"rulewood_cli.commands.{name}{'_' if iskeyword(name) else ''}"
            command = import_module(module_name).run_command if name == selected_command else lambda: None
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name, help=summary, rich_help_panel=panel_title)
            else:
                app.command(name, help=command.__doc__ or summary, rich_help_panel=panel_title)(command)
    return app


def reduce_gc_frequency() -> None:
    """Raise the garbage collection threshold, as imports and rules create many objects but few cycles."""
    gc.set_threshold(RAISED_GC_THRESHOLD)


def main() -> None:
    """Run the command in `sys.argv`. Print a `RulewoodError` without a traceback, and exit with status 1."""
    from rulewood_cli.output.terminal import print_error, print_notice, print_warning, show_progress_bars

    selected_command = sys.argv[1] if len(sys.argv) > 1 else None
    if selected_command != "serve":  # The server configures garbage collection itself.
        reduce_gc_frequency()
    # SystemExit unwinds the stack, which removes incomplete output files.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    warnings.simplefilter("ignore", PolicyWarning)  # Commands print policy warnings themselves.
    warnings.simplefilter("default", SkippedRowsWarning)
    warnings.showwarning = lambda message, *_, **__: print_warning(str(message))
    try:
        with show_progress_bars():
            build_app(selected_command)(prog_name="rulewood")
    except RulewoodError as error:
        for note in getattr(error, "__notes__", ()):
            print_notice(note)
        print_error(str(error))
        sys.exit(1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    finally:
        gc.freeze()  # Skips the full garbage collection at interpreter exit.
