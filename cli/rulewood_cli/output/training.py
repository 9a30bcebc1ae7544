"""Format the result of training."""

import shlex
from collections.abc import Mapping
from typing import Any

from rulewood.core.column_names import normalize_name
from rulewood.core.schema import Feature
from rulewood.errors import format_list
from rulewood.model import Model
from rulewood.stats.metric_format import build_confusion_table, format_decisions_note, format_metric
from rulewood_cli.output.messages import format_message_fields, format_message_values, print_regression_hint
from rulewood_cli.output.policy import print_policy, serialize_policy
from rulewood_cli.output.terminal import JsonObject, print_message, print_table, print_warning
from rulewood_cli.output.trace import print_trace, serialize_step
from rulewood_cli.output.versions import print_new_version, serialize_version
from rulewood_store.operations import TrainingResult

_MAX_PRINTED_MERGES = 5


def serialize_training(result: TrainingResult, include_trace: bool) -> JsonObject:
    """Return the JSON of `train`."""
    model, features = result.model, result.model.schema.features
    document: JsonObject = {
        **serialize_version(result.version),
        "features": {feature.name: feature.kind for feature in features},
        "merges": {feature.name: feature.spellings for feature in features if feature.spellings},
        "inputs": [feature.name for feature in model.inputs],
        "options": model.provenance.options,
        "data": format_message_fields(model.provenance.data),
        **serialize_policy(model),
    }
    if include_trace:
        document["trace"] = list(map(serialize_step, result.trace))
    return document


def print_training(result: TrainingResult) -> None:
    """Print the trace, the columns, the holdout metrics and the policy of a new version."""
    model, ingestion = result.model, result.model.provenance.data
    target = model.schema.target.name
    print_trace(result.trace)
    print_message(
        f"Learned {target} from {ingestion['rows']:,} rows ({_format_source(ingestion['source'])})."
    )
    if skipped_count := ingestion["rows_without_target"]:
        print_message(f"Skipped {skipped_count:,} rows with no {target}.")
    if not model.schema.labels:
        print_regression_hint(target)
    print_message()
    _print_columns(model)
    print_message()
    if model.provenance.evaluation:
        _print_holdout_metrics(model.provenance.evaluation)
    if model.policy:
        print_message()
        print_policy(model)
    print_new_version(result.version)


def _print_columns(model: Model) -> None:
    """Print each column's type and whether the model uses it, then the excluded columns."""
    used_names, notes = model.body.feature_names, format_message_values(model.provenance.data["notes"])
    exclusion_reasons = format_message_values(model.provenance.data["left_out"])
    excluded_keys = set(map(normalize_name, exclusion_reasons))
    rows = [
        (
            feature.name,
            _format_type(feature),
            "yes" if feature.name in used_names else "no",
            _format_note(feature, notes),
        )
        for feature in model.schema.features
        if normalize_name(feature.name) not in excluded_keys  # An excluded column can be a policy field.
    ]
    rows += [(name, "left out", "no", reason) for name, reason in exclusion_reasons.items()]
    print_table(["Column", "Type", "Used", "Note"], rows)


def _print_holdout_metrics(metrics: Mapping[str, Any]) -> None:
    """Print the holdout metrics, and warn of possible target leakage and of classes never predicted."""
    prefix = f"On {metrics['rows']:,} held-out rows ({metrics['method']}):"
    if "rmse" in metrics:
        r2, mae, rmse, baseline = (
            format_metric(name, metrics[name]) for name in ("r2", "mae", "rmse", "baseline_rmse")
        )
        print_message(f"{prefix} R² {r2}, MAE {mae}, RMSE {rmse} (always the mean: {baseline}).")
        return
    auc = format_metric("auc", metrics["auc"])
    print_message(
        f"{prefix} AUC {auc}, Gini {format_metric('gini', metrics['gini'])}, "
        f"log-loss {metrics['log_loss']:.3f}, accuracy {metrics['accuracy']:.1%} "
        f"(always the commonest class: {metrics['majority_accuracy']:.1%})."
    )
    if "decisions" in metrics:
        print_message(format_decisions_note(metrics))
        print_table(*build_confusion_table(metrics))
    if dominant := metrics.get("dominant"):
        names = [dominant["column"], *dominant.get("other_columns", ())]
        verb, pronoun, clause = (
            ("dominate", "them", "they are") if names[1:] else ("dominates", "it", "it is")
        )
        flags = " ".join(f"--ignore {shlex.quote(name)}" for name in names)
        print_warning(
            f"{', '.join(map(repr, names))} {verb} the model: without {pronoun}, AUC falls from {auc} to "
            f"{dominant['auc_without']:.3f}. If {clause} unknown at decision time, this is target leakage: "
            f"pass {flags}."
        )
    if labels := metrics["never_predicted"]:
        subject = (
            f"The class {labels[0]!r} was" if len(labels) == 1 else f"The classes {format_list(labels)} were"
        )
        advice = (
            "Check the cut-off." if "decisions" in metrics else "Rank rows by their probabilities instead."
        )
        print_warning(f"{subject} never predicted on held-out rows. {advice}")


def _format_type(feature: Feature) -> str:
    return str(feature.kind) if feature.is_numeric else f"{feature.kind} ({len(feature.categories):,})"


def _format_source(metadata: Mapping[str, str]) -> str:
    return ", ".join(value if name == "format" else f"{name}: {value}" for name, value in metadata.items())


def _format_note(feature: Feature, notes: Mapping[str, str]) -> str:
    """Join a column's type inference note and the category spellings that were merged."""
    merges = [
        f"{format_list(variants)} read as {canonical!r}" for canonical, variants in feature.spellings.items()
    ]
    if len(merges) > _MAX_PRINTED_MERGES:
        merges[_MAX_PRINTED_MERGES:] = [
            f"{len(merges) - _MAX_PRINTED_MERGES:,} more merges, which --json lists"
        ]
    if merges:
        merges[-1] += f" (to keep them apart, give --keep-case {shlex.quote(feature.name)})"
    return "; ".join(filter(None, [notes.get(feature.name), *merges]))
