"""Evaluate a stored version on labeled rows."""

from dataclasses import dataclass
from typing import Any

from rulewood.data.sources import DataSource
from rulewood.training.evaluation import evaluate
from rulewood_store.operations.versions import load_version
from rulewood_store.registry.versions import Version
from rulewood_store.store import Store


@dataclass(frozen=True)
class VersionEvaluationResult:
    """The metrics of one version."""

    version: Version
    metrics: dict[str, Any]
    """The result of `rulewood.evaluate`, which includes the key "warnings"."""


def evaluate_version(store: Store, model: str, data: DataSource, **options: Any) -> VersionEvaluationResult:
    """Compute the metrics of a stored version on a labeled table.

    Args:
        store: The model store.
        model: A reference to the version.
        data: The labeled rows.
        **options: The options of `rulewood.evaluate` that apply to a model, such as `target` and `report`.

    Returns:
        The version and its metrics.

    Raises:
        NotFoundError: If `model` names no version.
        OptionError: If an option applies only to training.
    """
    version, loaded_model = load_version(store, model)
    return VersionEvaluationResult(version, evaluate(data, model=loaded_model, **options))
