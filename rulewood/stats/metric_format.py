"""Metric titles, number formats and tables, shared by the terminal and HTML reports."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class MetricFormat(NamedTuple):
    """A metric's display title, format specification and short definition."""

    title: str
    format_spec: str
    description: str


_QUANTITY_FORMAT = "amount"
METRIC_FORMATS = {
    "auc": MetricFormat("AUC", ".3f", "the probability that a positive row ranks above a negative one"),
    "gini": MetricFormat("Gini", ".3f", "twice the AUC, minus 1"),
    "accuracy": MetricFormat("Accuracy", ".1%", "rows classified correctly"),
    "ks": MetricFormat("KS", ".3f", "the maximum difference between TPR and FPR"),
    "lift": MetricFormat("Lift", ".2f", "the positive rate in the top decile, over the overall rate"),
    "majority_accuracy": MetricFormat("Baseline accuracy", ".1%", "of always predicting the majority class"),
    "error_rate": MetricFormat("Error rate", ".1%", "rows misclassified"),
    "log_loss": MetricFormat("Log-loss", ".3f", "the mean negative log-likelihood; lower is better"),
    "brier": MetricFormat("Brier", ".3f", "the mean squared error of the probabilities"),
    "mcc": MetricFormat("MCC", ".3f", "the correlation of predicted and true classes"),
    "f1": MetricFormat("F1", ".3f", "the harmonic mean of TPR and PPV"),
    "tpr": MetricFormat("TPR", ".1%", "positive rows predicted positive (recall)"),
    "fpr": MetricFormat("FPR", ".1%", "negative rows predicted positive"),
    "specificity": MetricFormat("Specificity", ".1%", "negative rows predicted negative"),
    "ppv": MetricFormat("PPV", ".1%", "positive predictions that are correct (precision)"),
    "npv": MetricFormat("NPV", ".1%", "negative predictions that are correct"),
    "fdr": MetricFormat("FDR", ".1%", "positive predictions that are incorrect"),
    "r2": MetricFormat("R²", ".3f", "the fraction of variance explained"),
    "mae": MetricFormat("MAE", _QUANTITY_FORMAT, "the mean absolute error"),
    "rmse": MetricFormat("RMSE", _QUANTITY_FORMAT, "the root mean squared error"),
    "baseline_rmse": MetricFormat("Baseline RMSE", _QUANTITY_FORMAT, "of always predicting the mean"),
}
RATE_METRICS, SUMMARY_METRICS = (
    ("tpr", "fpr", "specificity", "ppv", "npv", "fdr"),
    ("f1", "mcc", "auc", "ks", "lift"),
)
_SPEED_COLUMNS = {
    "training_seconds": ("Seconds\nto train", ",.3f"),
    "growth": ("Growth\n(1 is linear)", ".2f"),
    "rows_per_second": ("Rows scored\na second", ",.0f"),
}
_SIZE_COLUMNS = {
    "size": ("Size", ""),
    "features": ("Columns used", ","),
    "conditions_per_rule": ("Conditions per rule", ".1f"),
}


class TextTable(NamedTuple):
    """A table of formatted strings."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def format_metric(name: str, value: float | None) -> str:
    """Format `value` for the metric `name`, or return "undefined" for None."""
    format_spec = METRIC_FORMATS[name].format_spec
    return (
        "undefined"
        if value is None
        else format_quantity(value)
        if format_spec == _QUANTITY_FORMAT
        else format(value, format_spec)
    )


def format_quantity(value: float) -> str:
    """Format `value` as a grouped integer from 1,000 up to 1e15, and otherwise to 4 significant digits."""
    return format(value, ",.0f" if 1000 <= abs(value) < 1e15 else ".4g")


def format_rates_note(metrics: Mapping[str, Any]) -> str:
    """Return a sentence that states which class the one-vs-rest metrics refer to."""
    positive = metrics["positive"]
    scope = "means over the classes" if positive is None else f"for the class {positive!r}"
    return f"KS, lift, F1 and the rates are {scope}. `positive` chooses a class."


def format_decisions_note(metrics: Mapping[str, Any]) -> str:
    """Return the sentences that state what counts as a prediction in the confusion matrix and the rates."""
    if not (decisions := metrics.get("decisions")):
        return (
            "Accuracy, the rates and the confusion matrix are at the most probable class, without a policy."
        )
    source = "decisions" if decisions["basis"] == "policy" else "cut-off, before its rules and fallback"
    labels = " or ".join(map(repr, decisions["adverse_labels"]))
    return (
        f"Accuracy, the rates and the confusion matrix are at the policy's {source}: "
        f"{decisions['approval_rate']:.1%} of rows are approved, and the rest count as predicted {labels}."
    )


def build_overall_table(metrics: Mapping[str, Any]) -> TextTable:
    """Tabulate each metric in `metrics` with its standard deviation over folds and its definition."""
    standard_deviations = metrics.get("spread", {})
    rows = [
        (
            title,
            format_metric(name, metrics[name]),
            format_metric(name, standard_deviations[name]) if name in standard_deviations else "",
            description,
        )
        for name, (title, _, description) in METRIC_FORMATS.items()
        if name in metrics
    ]
    return TextTable(["Measure", "Value", "SD over folds", "Meaning"], rows)


def build_class_table(
    metrics: Mapping[str, Any], names: Sequence[str] = RATE_METRICS + SUMMARY_METRICS
) -> TextTable:
    """Tabulate the one-vs-rest metrics `names`, with one row per class."""
    rows = [
        (
            label,
            format_quantity(class_metrics["rows"]),
            *(format_metric(name, class_metrics[name]) for name in names),
        )
        for label, class_metrics in metrics["per_class"].items()
    ]
    return TextTable(["Class", "Rows", *(METRIC_FORMATS[name].title for name in names)], rows)


def build_confusion_table(metrics: Mapping[str, Any]) -> TextTable:
    """Tabulate the confusion matrix, with true classes as rows and predicted classes as columns."""
    labels = metrics["labels"]
    rows = [
        (label, *map(format_quantity, row)) for label, row in zip(labels, metrics["confusion"], strict=True)
    ]
    return TextTable(["True \\ predicted", *labels], rows)


def build_gains_tables(metrics: Mapping[str, Any]) -> list[TextTable]:
    """Return a list with the positive class's cumulative gains table, or an empty list if it has none."""
    gains = metrics["per_class"].get(metrics["positive"], {}).get("gains")
    if not gains:
        return []
    rows = [
        (f"{decile}0%", f"{gain:.1%}", f"{gain * 10 / decile:.2f}") for decile, gain in enumerate(gains, 1)
    ]
    return [TextTable(["Likeliest rows", "Gain", "Lift"], rows)]


def build_comparison_tables(comparison: Mapping[str, Any]) -> list[TextTable]:
    """Build the quality, robustness, speed and size tables, each with one row per algorithm."""
    entries = comparison["algorithms"]
    metric_names = [
        name for name in ("accuracy", "auc", "log_loss", "r2", "mae", "rmse") if name in entries[0]
    ]
    quality = {
        METRIC_FORMATS[name].title: [format_metric(name, entry[name]) for entry in entries]
        for name in metric_names
    }
    robustness = {
        f"{METRIC_FORMATS[name].title} lost\nto {perturbation}": [
            format_metric(name, entry[f"loss_with_{perturbation}"][name]) for entry in entries
        ]
        for perturbation in ("noise", "missing")
        for name in entries[0][f"loss_with_{perturbation}"]
    }
    speeds, sizes = (
        {
            title: ["" if entry[key] is None else format(entry[key], format_spec) for entry in entries]
            for key, (title, format_spec) in columns.items()
        }
        for columns in (_SPEED_COLUMNS, _SIZE_COLUMNS)
    )
    names = [entry["algorithm"] for entry in entries]
    sections = quality, robustness, speeds, sizes
    return [
        TextTable(["Algorithm", *section], list(zip(names, *section.values(), strict=True)))
        for section in sections
    ]
