"""Render evaluation metrics and their charts as an HTML page."""

from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any

from rulewood.evaluation.cutoffs import OUTCOME_RATE_TITLES, get_outcome_rate_key
from rulewood.reports.charts import Chart, ChartAxis, ChartSeries
from rulewood.reports.rendering import render_template

_KEY_METRICS = ("auc", "gini", "accuracy", "ks", "lift", "log_loss", "r2", "mae", "rmse", "baseline_rmse")


def render_evaluation_page(metrics: Mapping[str, Any]) -> str:
    """Render an evaluation report.

    Args:
        metrics: The result of an evaluation, including its `curves`.

    Returns:
        A self-contained HTML page.
    """
    return render_template("evaluation.html", evaluation=build_evaluation_section(metrics), metrics=metrics)


def build_evaluation_section(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Build the arguments of the `render_metrics` macro in metrics.html."""
    key_metrics = [name for name in _KEY_METRICS if name in metrics]
    return {"metrics": metrics, "key_metrics": key_metrics, "charts": build_evaluation_charts(metrics)}


def build_evaluation_charts(metrics: Mapping[str, Any]) -> list[Chart]:
    """Build the regression or classification charts. A classifier without a ROC curve has none."""
    curves = metrics["curves"]
    if "labels" not in metrics:
        return _build_regression_charts(curves)
    return (
        [*_build_classification_charts(curves), *_build_cut_off_charts(metrics.get("cut_offs", ()))]
        if curves["roc"]
        else []
    )


def _build_cut_off_charts(table: Sequence[Mapping[str, float]]) -> list[Chart]:
    """Build the chart of bad or response rate by approval rate, unless `table` has fewer than two rows."""
    if len(table) < 2:
        return []
    key = get_outcome_rate_key(table)
    points = [(row["approval_rate"], row[key]) for row in table]
    rate_axis = ChartAxis.from_values(
        f"{OUTCOME_RATE_TITLES[key]} of the approved", [0, *(rate for _, rate in points)], is_percent=True
    )
    caption = "What approving more would cost."
    return [Chart("Cut-offs", caption, ChartAxis("Approval rate"), rate_axis, [ChartSeries("", points)])]


def _build_classification_charts(curves: Mapping[str, Any]) -> list[Chart]:
    """Build the ROC, gains and calibration charts, with one series per class in `curves`."""
    probabilities = [
        0,
        *(value for points in curves["calibration"].values() for point in points for value in point),
    ]
    return [
        Chart(
            "ROC",
            "Further above the diagonal is better.",
            ChartAxis("False positive rate"),
            ChartAxis("True positive rate"),
            list(starmap(ChartSeries, curves["roc"].items())),
            has_diagonal=True,
        ),
        Chart(
            "Gains",
            "The fraction of a class in the highest-ranked rows.",
            ChartAxis("Rows, highest probability first"),
            ChartAxis("Fraction of the class"),
            list(starmap(ChartSeries, curves["gains"].items())),
            has_diagonal=True,
        ),
        Chart(
            "Calibration",
            "On the diagonal, predicted and observed rates agree.",
            ChartAxis.from_values("Predicted probability", probabilities, is_percent=True),
            ChartAxis.from_values("Observed rate", probabilities, is_percent=True),
            [ChartSeries(label, points, "marked") for label, points in curves["calibration"].items()],
            has_diagonal=True,
        ),
    ]


def _build_regression_charts(curves: Mapping[str, Any]) -> list[Chart]:
    """Build the residual histogram and calibration chart, and a scatter plot if `curves` has a sample."""

    def build_actual_chart(title: str, caption: str, series: ChartSeries) -> Chart:
        """Build a chart of actual against predicted values, with the same range on both axes."""
        values = [value for point in series.points for value in point]
        x_axis, y_axis = ChartAxis.from_values("Predicted", values), ChartAxis.from_values("Actual", values)
        return Chart(title, caption, x_axis, y_axis, [series], has_diagonal=True)

    bin_centers, fractions = zip(*curves["errors"], strict=True)
    max_error = bin_centers[-1] + (bin_centers[1] - bin_centers[0]) / 2
    sample = ChartSeries("", curves.get("sample", []), "dots")
    scatter = build_actual_chart("Actual against predicted", f"{len(sample.points):,} of the rows.", sample)
    return [
        *([scatter] if sample.points else []),
        Chart(
            "Errors",
            "Narrow and centred on zero is best.",
            ChartAxis.from_values("Actual minus predicted", [-max_error, max_error]),
            ChartAxis.from_values("Fraction of rows", [0, *fractions], is_percent=True),
            [ChartSeries("", curves["errors"], "bars")],
        ),
        build_actual_chart(
            "Calibration",
            "The mean of each decile of the predictions.",
            ChartSeries("", curves["calibration"], "marked"),
        ),
    ]
