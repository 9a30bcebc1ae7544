"""Translation of FEEL text to terms, with names resolved and business knowledge models inlined."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from rulewood.errors import RuleTextError, format_suggestion
from rulewood.exchange.dmn.feel_operations import FeelOperations
from rulewood.exchange.dmn.feel_parser import (
    INPUT_PLACEHOLDER,
    create_subset_error,
    normalize_name,
    parse_feel,
)
from rulewood.exchange.dmn.flow_builder import FlowBuilder, Term, describe_element
from rulewood.exchange.dmn.vocabulary import combine_conditions, create_literal, create_membership
from rulewood.exchange.pmml.elements import XmlElement, create_unsupported_error
from rulewood.expressions.syntax import Expression, NodeKind, iter_name_nodes

Invoker: TypeAlias = Callable[[XmlElement, Sequence[Term], Mapping[str, Term], "Environment", int], Term]
"""Takes a business knowledge model, its positional and named arguments, an environment and a line."""


@dataclass(frozen=True)
class Environment:
    """The names that an expression can read, by their normalized spelling."""

    step_name: str
    """The prefix of the names of the steps that the expression adds."""
    bindings: Mapping[str, Term | XmlElement]
    """The parameters, the context entries, and the elements that the decision requires."""
    other_elements: Mapping[str, XmlElement]
    """The elements that can be read although no requirement lists them."""

    def bind_name(self, name: str, term: Term) -> "Environment":
        """Return a copy in which `name` is `term`."""
        return replace(self, bindings={**self.bindings, normalize_name(name): term})

    def enter_entry(self, name: str) -> "Environment":
        """Return a copy for the expression of the entry or argument `name`."""
        return replace(self, step_name=f"{self.step_name}: {normalize_name(name)}")

    def find_binding(self, name: str) -> Term | XmlElement | None:
        """Return the term or the element called `name`, or None."""
        return self.bindings[name] if name in self.bindings else self.other_elements.get(name)


def validate_language(element: XmlElement) -> None:
    """Raise ModelError if the expression language that `element` declares or inherits is not FEEL."""
    for owner in (element, element.getroottree().getroot()):
        if language := owner.get("expressionLanguage"):
            if "feel" not in language.lower():
                raise create_unsupported_error(owner, f"the expression language {language[:60]!r}")
            return


class ExpressionReader:
    """Translates literal expressions and unary tests."""

    def __init__(
        self, flow: FlowBuilder, root: XmlElement, read_element: Callable[[XmlElement], Term], invoke: Invoker
    ) -> None:
        """`read_element` returns the term of an input or a decision of the document `root`."""
        self._flow, self._read_element, self._invoke = flow, read_element, invoke
        self.operations = FeelOperations(flow)
        named_elements = root.iter("itemComponent", "output", "variable", "column")
        self._member_names = {normalize_name(element.get("name", "")) for element in named_elements}
        self._syntax_trees: dict[XmlElement, Expression] = {}

    def read_literal(self, element: XmlElement, environment: Environment) -> Term:
        """Translate a literal expression."""
        return self._translate_node(self._parse_text(element, environment, False), environment)

    def read_tests(self, element: XmlElement, subject: Term, environment: Environment) -> Expression:
        """Translate unary tests of `subject` to tests, or to a boolean expression if they read `?`."""
        tests = self._parse_text(element, environment, True)
        if tests.kind is not NodeKind.LIST:
            return self._translate_tests(subject, tests, environment)
        environment, conditions = environment.bind_name(INPUT_PLACEHOLDER, subject), []
        for item in tests.operands:
            if any(node.names[0] == INPUT_PLACEHOLDER for node in iter_name_nodes(item)):
                conditions.append(self._translate_node(item, environment).node)
            else:
                test = item.create_node(NodeKind.COMPARISON_TEST, item, names=("=",))
                equality = self._translate_tests(subject, item.create_node(NodeKind.TESTS, test), environment)
                conditions.append(create_membership(subject.node, equality))
        return combine_conditions(NodeKind.OR, conditions)

    def call_function(
        self,
        name: str,
        arguments: Sequence[Term],
        named_arguments: Mapping[str, Term],
        environment: Environment,
        line: int,
    ) -> Term:
        """Invoke the business knowledge model or the built-in function `name`."""
        binding = environment.find_binding(name)
        if binding is not None and not isinstance(binding, Term):
            if binding.tag == "businessKnowledgeModel":
                return self._invoke(binding, arguments, named_arguments, environment, line)
            if binding.tag == "decisionService":
                raise create_subset_error(line, f"an invocation of the decision service {name!r}")
        return self.operations.call_function(name, arguments, named_arguments, line)

    def _parse_text(self, element: XmlElement, environment: Environment, is_tests: bool) -> Expression:
        """Parse the <text> of `element`. The names in its scope are the same for every invocation."""
        if element not in self._syntax_trees:
            validate_language(element)
            if element.find("importedValues") is not None:
                raise create_subset_error(element.sourceline, "<importedValues>")
            text_element = element.find("text")
            line = (element if text_element is None else text_element).sourceline
            scopes = environment.bindings, environment.other_elements
            tree = parse_feel(element.findtext("text", ""), line, scopes, self._member_names, is_tests)
            self._syntax_trees[element] = tree
        return self._syntax_trees[element]

    def _translate_tests(self, subject: Term, tests: Expression, environment: Environment) -> Expression:
        """Translate each of the unary `tests`. The name of a list literal tests for any of its items."""
        results = []
        for test in tests.operands:
            endpoints = self._translate_nodes(test.operands, environment)
            items = endpoints[0].items if test.names == ("=",) else ()
            for item in items:
                self._flow.count_operation(test.line)
                operand = self._flow.bind_term(f"{environment.step_name}: item", item, test.line)
                results.append(self.operations.convert_test(subject, test, [operand]))
            if not items:
                results.append(self.operations.convert_test(subject, test, endpoints))
        return replace(tests, operands=tuple(results))

    def _translate_nodes(self, nodes: Sequence[Expression], environment: Environment) -> list[Term]:
        """Translate each of `nodes`."""
        return [self._translate_node(node, environment) for node in nodes]

    def _translate_node(self, node: Expression, environment: Environment) -> Term:
        """Translate one node of the tree that `parse_feel` returns."""
        flow, operations, line = self._flow, self.operations, node.line
        flow.count_operation(line)
        match node.kind:
            case NodeKind.LITERAL:
                return flow.create_term(node)
            case NodeKind.NAME:
                term = self._resolve_name(node.names[0], environment, line)
                for name in node.names[1:]:
                    term = operations.read_member(term, name, line)
                for path in term.untyped_paths:
                    flow.untyped_reads.setdefault(path, (flow.element, line))
                return term
            case NodeKind.MEMBER:
                return self._translate_member(node, environment)
            case NodeKind.CALL:
                return self._translate_call(node, environment)
            case NodeKind.STRUCTURE:
                return self._translate_structure(node, environment)
            case NodeKind.IN:
                subject = self._translate_node(node.operands[0], environment)
                tests = self._translate_tests(subject, node.operands[1], environment)
                return flow.create_term(replace(node, operands=(subject.node, tests)))
        return operations.apply_operator(node, self._translate_nodes(node.operands, environment))

    def _resolve_name(self, name: str, environment: Environment, line: int) -> Term:
        """Return the term of a parameter, a context entry, an input or a decision."""
        if (binding := environment.find_binding(name)) is None:
            suggestion = format_suggestion(name, [*environment.bindings, *environment.other_elements])
            raise RuleTextError(line, 1, f"there is no name {name!r} in scope. {suggestion}")
        if isinstance(binding, Term):
            return binding
        if binding.tag not in ("inputData", "decision"):
            raise create_subset_error(line, f"{describe_element(binding)} as a value")
        return self._read_element(binding)

    def _translate_structure(self, node: Expression, environment: Environment) -> Term:
        """Translate a context literal, in which each entry can read those before it."""
        members = {}
        self._member_names.update(node.names)
        for name, operand in zip(node.names, node.operands, strict=True):
            entry_environment = environment.enter_entry(name)
            term = self._translate_node(operand, entry_environment)
            members[name] = self._flow.bind_term(entry_environment.step_name, term, node.line)
            environment = environment.bind_name(name, members[name])
        return self._flow.create_structure(environment.step_name, members, node.line)

    def _translate_member(self, node: Expression, environment: Environment) -> Term:
        """Translate a path. Flows have no durations, but they can count the whole units of one."""
        (base,), (name,), operations = node.operands, node.names, self.operations
        if base.kind is NodeKind.SUBTRACT and name == "days":
            dates = self._translate_nodes(base.operands[::-1], environment)
            return operations.measure_period("days_between", dates, node.line)
        is_period = base.names == ("call",) and base.operands[0].names == ("years and months duration",)
        if not (is_period and len(base.operands) == 3 and name in ("years", "months")):
            return operations.read_member(self._translate_node(base, environment), name, node.line)
        dates = self._translate_nodes(base.operands[1:], environment)
        years = operations.measure_period("years_between", dates, node.line)
        if name == "years":
            return years
        months = operations.measure_period("months_between", dates, node.line)
        whole_years = node.create_node(NodeKind.MULTIPLY, create_literal(12.0), years.node)
        return self._flow.create_term(node.create_node(NodeKind.SUBTRACT, months.node, whole_years))

    def _translate_call(self, node: Expression, environment: Environment) -> Term:
        """Translate `not(...)` or `call(function, ...)`."""
        name, operands = node.names[0], node.operands
        if name == "call":
            name, operands = operands[0].names[0], operands[1:]
        is_marker = [item.kind is NodeKind.CALL and item.names == ("named",) for item in operands]
        if not any(is_marker):
            return self.call_function(
                name, self._translate_nodes(operands, environment), {}, environment, node.line
            )
        if is_marker != [True, False] * (len(operands) // 2):
            raise node.create_error(f"the call of {name!r} has both named and positional arguments")
        names = [marker.operands[0].names[0] for marker in operands[::2]]
        if len(set(names)) < len(names):
            raise node.create_error(f"the call of {name!r} names a parameter twice")
        named_arguments = dict(zip(names, self._translate_nodes(operands[1::2], environment), strict=True))
        return self.call_function(name, (), named_arguments, environment, node.line)
