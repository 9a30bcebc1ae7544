"""Use cases that combine the library with a store. The CLI, the console and Python programs call them.

An operation takes a `Store` and arguments that are named as the CLI's flags are. It prints nothing, and
returns its warnings in its result. Each module is imported on first use.
"""

from typing import TYPE_CHECKING

from rulewood.utils.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from rulewood_store.operations.audience import AudienceSelectionResult, select_audience
    from rulewood_store.operations.checks import VersionCheckResult, check_version
    from rulewood_store.operations.decision_log import (
        DecisionExportResult,
        DecisionPruningResult,
        DecisionSearchResult,
        SubjectErasureResult,
        erase_subject,
        export_decisions,
        find_decisions,
        prune_decisions,
        verify_decisions,
    )
    from rulewood_store.operations.evaluation import VersionEvaluationResult, evaluate_version
    from rulewood_store.operations.incremental import UpdateResult, update_version
    from rulewood_store.operations.model_export import ExportFormat, ExportResult, export_version
    from rulewood_store.operations.model_import import ImportResult, import_version
    from rulewood_store.operations.monitoring import VersionMonitoringResult, monitor_version
    from rulewood_store.operations.policies import PolicyRevisionResult, revise_policy
    from rulewood_store.operations.releases import challenge_version, promote_version
    from rulewood_store.operations.replay import ReplayResult, replay_decisions
    from rulewood_store.operations.scoring import BatchPredictionResult, predict_batch
    from rulewood_store.operations.training import TrainingResult, train_version
    from rulewood_store.operations.version_diff import VersionDiffResult, count_logged_swaps, diff_versions
    from rulewood_store.operations.versions import RuleListResult, list_version_rules, load_version
    from rulewood_store.operations.warm_up import warm_up_algorithm, warm_up_flows

__all__ = [
    "AudienceSelectionResult",
    "BatchPredictionResult",
    "DecisionExportResult",
    "DecisionPruningResult",
    "DecisionSearchResult",
    "ExportFormat",
    "ExportResult",
    "ImportResult",
    "PolicyRevisionResult",
    "ReplayResult",
    "RuleListResult",
    "SubjectErasureResult",
    "TrainingResult",
    "UpdateResult",
    "VersionCheckResult",
    "VersionDiffResult",
    "VersionEvaluationResult",
    "VersionMonitoringResult",
    "challenge_version",
    "check_version",
    "count_logged_swaps",
    "diff_versions",
    "erase_subject",
    "evaluate_version",
    "export_decisions",
    "export_version",
    "find_decisions",
    "import_version",
    "list_version_rules",
    "load_version",
    "monitor_version",
    "predict_batch",
    "promote_version",
    "prune_decisions",
    "replay_decisions",
    "revise_policy",
    "select_audience",
    "train_version",
    "update_version",
    "verify_decisions",
    "warm_up_algorithm",
    "warm_up_flows",
]

_EXPORT_MODULES = {
    "AudienceSelectionResult": "audience",
    "BatchPredictionResult": "scoring",
    "DecisionExportResult": "decision_log",
    "DecisionPruningResult": "decision_log",
    "DecisionSearchResult": "decision_log",
    "ExportFormat": "model_export",
    "ExportResult": "model_export",
    "ImportResult": "model_import",
    "PolicyRevisionResult": "policies",
    "ReplayResult": "replay",
    "RuleListResult": "versions",
    "TrainingResult": "training",
    "UpdateResult": "incremental",
    "VersionCheckResult": "checks",
    "VersionDiffResult": "version_diff",
    "VersionEvaluationResult": "evaluation",
    "VersionMonitoringResult": "monitoring",
    "challenge_version": "releases",
    "check_version": "checks",
    "count_logged_swaps": "version_diff",
    "diff_versions": "version_diff",
    "evaluate_version": "evaluation",
    "SubjectErasureResult": "decision_log",
    "erase_subject": "decision_log",
    "export_decisions": "decision_log",
    "export_version": "model_export",
    "find_decisions": "decision_log",
    "import_version": "model_import",
    "list_version_rules": "versions",
    "load_version": "versions",
    "monitor_version": "monitoring",
    "predict_batch": "scoring",
    "promote_version": "releases",
    "prune_decisions": "decision_log",
    "replay_decisions": "replay",
    "revise_policy": "policies",
    "select_audience": "audience",
    "train_version": "training",
    "update_version": "incremental",
    "verify_decisions": "decision_log",
    "warm_up_algorithm": "warm_up",
    "warm_up_flows": "warm_up",
}

__getattr__ = create_lazy_getattr(__name__, _EXPORT_MODULES)
