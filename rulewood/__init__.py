"""Train, evaluate and score interpretable decision models.

The public names are imported lazily, on first access.
"""

from typing import TYPE_CHECKING

from rulewood.errors import RulewoodError
from rulewood.utils.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from rulewood.audience.selection import choose_audience
    from rulewood.audit.checks import check
    from rulewood.audit.model_diff import diff
    from rulewood.core.result import Answer
    from rulewood.exchange.flow_file import from_flow
    from rulewood.exchange.sklearn_trees import from_sklearn
    from rulewood.model import Model
    from rulewood.training.comparison import compare
    from rulewood.training.evaluation import evaluate
    from rulewood.training.incremental import update
    from rulewood.training.pipeline import train
    from rulewood.training.profiling import profile

__all__ = [
    "Answer",
    "Model",
    "RulewoodError",
    "check",
    "choose_audience",
    "compare",
    "diff",
    "evaluate",
    "from_flow",
    "from_sklearn",
    "profile",
    "train",
    "update",
]

_EXPORT_MODULES = {
    "Answer": "core.result",
    "Model": "model",
    "check": "audit.checks",
    "choose_audience": "audience.selection",
    "diff": "audit.model_diff",
    "compare": "training.comparison",
    "evaluate": "training.evaluation",
    "from_flow": "exchange.flow_file",
    "from_sklearn": "exchange.sklearn_trees",
    "profile": "training.profiling",
    "train": "training.pipeline",
    "update": "training.incremental",
}

__getattr__ = create_lazy_getattr(__name__, _EXPORT_MODULES)
