"""The dependency graph of a model's fields, derived features and steps, by name."""

from collections.abc import Iterable

from rulewood.core.output_columns import list_predictor_columns
from rulewood.expressions.syntax import Expression, iter_name_nodes
from rulewood.flows.scope import iter_step_expressions
from rulewood.model import Model
from rulewood.policy.definition import ModelStep, Policy, Step

PREDICTOR_NODE = "(model)"
"""The node of the predictor to which a policy belongs."""


class DependencyGraph:
    """The names that each step reads.

    Attributes:
        steps: The derived features and the policy's steps, by name.
        edges: The nodes that each step, and `PREDICTOR_NODE`, reads directly.
    """

    def __init__(self, model: Model) -> None:
        self._policy = policy = model.policy or Policy("")
        derived_steps = model.derivation.steps if model.derivation else ()
        self.steps: dict[str, Step] = {step.name: step for step in (*derived_steps, *policy.steps)}
        self._field_names = {feature.name for feature in (*model.inputs, *policy.fields)}
        self._column_names = {column.name for column in list_predictor_columns(model.schema, model.body)}
        self.edges = {PREDICTOR_NODE: {item.name for item in model.body.get_input_features(model.schema)}}
        for name, step in self.steps.items():
            self.edges[name] = self.resolve_expressions(iter_step_expressions(step))
            if isinstance(step, ModelStep):
                self.edges[name] |= self.resolve_names(item.name for item in step.pinned.model.inputs)

    def resolve_names(self, names: Iterable[str]) -> set[str]:
        """Return the nodes that the dotted `names` read."""
        nodes = set()
        for name in names:
            parts = name.split(".")
            prefixes = [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
            if known := [item for item in prefixes if item in self.steps or item in self._field_names]:
                nodes.add(known[0])
            elif name in self._column_names:
                nodes.add(PREDICTOR_NODE)
            else:
                nodes.update(field for field in self._field_names if field.startswith(f"{name}."))
        return nodes

    def resolve_expressions(self, expressions: Iterable[Expression]) -> set[str]:
        """Return the nodes that `expressions` read directly."""
        return self.resolve_names(
            ".".join(node.names) for expression in expressions for node in iter_name_nodes(expression)
        )

    def compute_closure(self, nodes: Iterable[str]) -> set[str]:
        """Return `nodes` and every node that they depend on."""
        closure, stack = set[str](), list(nodes)
        while stack:
            if (node := stack.pop()) not in closure:
                closure.add(node)
                stack += self.edges.get(node, ())
        return closure

    def find_result_nodes(self) -> set[str]:
        """Return the nodes that the rules and the outputs read directly."""
        policy = self._policy
        outputs = [item for clause in (*policy.rules, *policy.bands) for item in clause.computed_outputs]
        return self.resolve_names(
            condition.feature for rule in policy.rules for condition in rule.conditions
        ) | self.resolve_expressions(expression for _, expression in (*outputs, *policy.outputs))
