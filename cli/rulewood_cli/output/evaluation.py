"""Format the metrics of `evaluate` and `compare`."""

from collections.abc import Iterable
from typing import Any

from rulewood.stats import metric_format
from rulewood_cli.output.messages import print_excluded_columns, print_regression_hint
from rulewood_cli.output.terminal import print_message, print_table
from rulewood_cli.parameters.flags import format_library_text


def print_evaluation(metrics: dict[str, Any], model_reference: str | None) -> None:
    """Print the metric tables of an algorithm, or of the stored model that `model_reference` names."""
    subject = f"{model_reference or metrics['algorithm']} predicting {metrics['target']}"
    print_message(f"{subject}, on {metrics['rows']:,} rows ({metrics['method']}).", "bold")
    print_excluded_columns(metrics.get("left_out", {}))
    tables = [metric_format.build_overall_table(metrics)]
    if "labels" in metrics:
        print_message(format_library_text(metric_format.format_rates_note(metrics)))
        print_message(metric_format.format_decisions_note(metrics))
        tables += [
            metric_format.build_confusion_table(metrics),
            metric_format.build_class_table(metrics, metric_format.RATE_METRICS),
            metric_format.build_class_table(metrics, metric_format.SUMMARY_METRICS),
            *metric_format.build_gains_tables(metrics),
        ]
    elif model_reference is None:
        print_regression_hint(metrics["target"])
    _print_tables(tables)


def print_comparison(comparison: dict[str, Any]) -> None:
    """Print the tables that compare several algorithms."""
    target = comparison["target"]
    print_message(f"Predicting {target} from {comparison['rows']:,} rows ({comparison['method']}).", "bold")
    if "rmse" in comparison["algorithms"][0]:
        print_regression_hint(target)
    print_message(f"Noise and missing values each hit {comparison['damage']:.0%} of the held-out cells.")
    _print_tables(metric_format.build_comparison_tables(comparison))


def _print_tables(tables: Iterable[metric_format.TextTable]) -> None:
    for table in tables:
        print_message()
        print_table(*table)
