"""The paths by which protected attributes reach a model, an expression or a rule."""

from collections.abc import Iterator, Sequence

from rulewood.audit.findings import CheckStatus, Finding
from rulewood.audit.flows.dependencies import PREDICTOR_NODE, DependencyGraph
from rulewood.audit.flows.probe import get_step_model
from rulewood.core.column_names import normalize_name
from rulewood.model import Model
from rulewood.policy.definition import ModelStep
from rulewood.policy.steps import TableStep


def iter_protected_uses(model: Model, protected: Sequence[str]) -> Iterator[tuple[CheckStatus, Finding]]:
    """Yield a failure where one of `protected` reaches a predictor, and a warning for any other use."""
    graph, keys = DependencyGraph(model), set(map(normalize_name, protected))

    def select_protected(names: set[str]) -> list[str]:
        """Select the `names` that are protected, in full or as the last member of a nested record."""
        return sorted(
            name for name in names if keys & set(map(normalize_name, (name, name.rpartition(".")[2])))
        )

    for title, input_name in _iter_predictor_inputs(model, ""):
        sources = graph.compute_closure([input_name, *graph.resolve_names([input_name])])
        for name in select_protected(sources):
            path = "" if name == input_name else f", through {input_name}"
            yield CheckStatus.FAILED, Finding(f"The {title} uses {name}{path}.")
    for step in model.policy.steps if model.policy else ():
        noun = (
            "model step"
            if isinstance(step, ModelStep)
            else "table"
            if isinstance(step, TableStep)
            else "value"
        )
        for name in select_protected(graph.edges[step.name]):
            yield CheckStatus.WARNING, Finding(f"The {noun} {step.name} reads {name}.")
    for name in select_protected(graph.find_result_nodes()):
        yield CheckStatus.WARNING, Finding(f"A rule or an output uses {name}.")


def _iter_predictor_inputs(model: Model, path: str) -> Iterator[tuple[str, str]]:
    """Yield the title of each predictor inside `model`, with each name of `model` that it depends on."""
    graph = DependencyGraph(model)
    inputs = [(f"model {path}".strip(), name) for name in sorted(graph.edges[PREDICTOR_NODE])]
    for step in model.policy.model_steps if model.policy else ():
        inputs += _iter_predictor_inputs(get_step_model(step), f"{path}.{step.name}".removeprefix("."))
    if not path:
        yield from inputs
        return
    yield from dict.fromkeys(
        (title, source)
        for title, name in inputs
        for source in sorted(graph.compute_closure([name, *graph.resolve_names([name])]))
    )
