"""The check that no protected column reaches a model that a flow or a policy runs."""

from collections.abc import Iterable, Iterator, Sequence

from rulewood.core.column_names import normalize_name
from rulewood.errors import ModelError, format_list
from rulewood.expressions.syntax import Expression, iter_name_nodes
from rulewood.policy.definition import FlowModel, ModelStep, Step
from rulewood.policy.steps import TableStep, ValueStep


def validate_model_steps(model: FlowModel, protected_names: Iterable[str]) -> None:
    """Raise ModelError if a predictor in a MODEL step reads a protected column, or a value computed from one.

    Rules and tables can test a protected column, as in a minimum age.
    """
    if not ((policy := model.policy) and (protected_names := list(protected_names))):
        return
    for step in policy.model_steps:
        sources = _trace_names(_list_predictor_sources(step.pinned.model), policy.steps)
        if used_names := _select_names(protected_names, sources):
            raise ModelError(
                f"The model {step.pinned.reference}, on line {step.line}, uses {format_list(used_names)}, "
                "which is protected. Use a model that was trained with `protected`, or first revise the "
                "live version's policy with `unprotect`."
            )


def validate_inherited_protections(flow: FlowModel, live: FlowModel) -> None:
    """Apply `validate_model_steps` to the columns that both protect, unless `live` already uses them."""
    names = {feature.name for feature in live.schema.protected}.difference(list_used_protected_names(live))
    validate_model_steps(flow, (feature.name for feature in flow.schema.protected if feature.name in names))


def list_used_protected_names(model: FlowModel) -> list[str]:
    """List the protected columns of `model` that reach a predictor.

    A flow has some if one of its models protects a column that another uses.
    """
    return _select_names([feature.name for feature in model.schema.protected], _list_predictor_sources(model))


def _select_names(names: Iterable[str], sources: set[str]) -> list[str]:
    """Return the `names` that are among `sources`, or are the last part of a dotted one."""
    keys = {normalize_name(name) for source in sources for name in (source, source.rpartition(".")[2])}
    return [name for name in names if normalize_name(name) in keys]


def _list_predictor_sources(model: FlowModel) -> set[str]:
    """List the names whose values reach the predictor of `model`, or that of any model that it runs."""
    names = set(model.body.feature_names)
    if policy := model.policy:
        for step in policy.model_steps:
            names |= _trace_names(_list_predictor_sources(step.pinned.model), policy.steps)
    return _trace_names(names, model.derivation.steps) if model.derivation else names


def _trace_names(names: set[str], steps: Sequence[Step]) -> set[str]:
    """Return `names` and every name that `steps` compute them from."""
    steps_by_name, traced_names, pending_names = {step.name: step for step in steps}, set(names), list(names)
    while pending_names:
        name = pending_names.pop()
        if step := steps_by_name.pop(name, None) or steps_by_name.pop(name.partition(".")[0], None):
            read_names = {
                ".".join(node.names) for root in _iter_expressions(step) for node in iter_name_nodes(root)
            }
            if isinstance(step, ModelStep):
                read_names.update(feature.name for feature in step.pinned.model.inputs)
            pending_names += read_names - traced_names
            traced_names |= read_names
    return traced_names


def _iter_expressions(step: Step) -> Iterator[Expression]:
    """Yield the expressions that the value of a LET or TABLE step is computed from."""
    if isinstance(step, ValueStep):
        yield step.expression
    elif isinstance(step, TableStep):
        yield from step.inputs
        yield from (output.default for output in step.outputs if output.default)
        yield from (cell for row in step.rows for cell in (*row.tests, *row.outputs))
