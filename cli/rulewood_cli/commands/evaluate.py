"""The evaluate command."""

from typing import Annotated, Any

import typer

from rulewood.core.learner import ALGORITHMS
from rulewood.training.evaluation import EVALUATE_OPTIONS, evaluate
from rulewood_cli.output.evaluation import print_evaluation
from rulewood_cli.output.messages import format_message_fields
from rulewood_cli.output.terminal import print_json, print_notice, print_warnings
from rulewood_cli.parameters.common import AsJson, DataSource, StoreUrl
from rulewood_cli.parameters.generated import add_option_flags


@add_option_flags(EVALUATE_OPTIONS, include_learners=True)
def run_command(
    data: DataSource,
    target: Annotated[str | None, typer.Option(metavar="COL", help="The column to predict.")] = None,
    algorithm: Annotated[
        str | None, typer.Option(metavar="A", help=rf"One of {', '.join(ALGORITHMS)}. \[default: tree]")
    ] = None,
    test: Annotated[
        str | None, typer.Option(metavar="FILE", help="Train on DATA and evaluate on this test set.")
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="Evaluate this stored model on DATA.")
    ] = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write an HTML report with charts.")
    ] = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    options |= {"target": target, "algorithm": algorithm, "test": test, "report": report}
    if model is None:
        metrics = evaluate(data, **options)
    else:
        from rulewood_store import Store  # Slow to import, and only --model needs it.
        from rulewood_store.operations import evaluate_version

        with Store(store_url) as store:
            metrics = evaluate_version(store, model, data, **options).metrics
    print_warnings(metrics["warnings"])
    if as_json:
        print_json(format_message_fields(metrics))
    else:
        print_evaluation(metrics, model)
    if report:
        print_notice(f"Wrote {report}.")
