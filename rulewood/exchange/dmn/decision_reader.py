"""Translation of a DMN file's decision requirements graph and boxed expressions to the lines of a flow."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from rulewood.errors import ModelError, RuleTextError, format_list
from rulewood.exchange.dmn.conformance import ConformanceChecker
from rulewood.exchange.dmn.expression_reader import Environment, ExpressionReader
from rulewood.exchange.dmn.feel_parser import create_subset_error, normalize_name
from rulewood.exchange.dmn.flow_builder import FieldPath, FlowBuilder, Term, describe_element
from rulewood.exchange.dmn.input_reader import declare_input
from rulewood.exchange.dmn.item_types import ItemType, TypeResolver
from rulewood.exchange.dmn.table_reader import TableReader
from rulewood.exchange.dmn.vocabulary import FIELD_ATTRIBUTE, OUTPUT_ATTRIBUTE, combine_conditions
from rulewood.exchange.pmml.elements import XmlElement, create_element_error, require_attribute, require_child
from rulewood.expressions.builder import ProgramSizeError
from rulewood.expressions.formatting import quote_expression_name
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import ScalarType

MAX_INVOCATION_DEPTH = 32

_GRAPH_TAGS = ("inputData", "decision", "businessKnowledgeModel", "decisionService")
_UNSUPPORTED_EXPRESSIONS = {
    "functionDefinition": "a function definition outside a business knowledge model",
    "filter": "a boxed filter",
    "for": "iteration with 'for'",
    "some": "iteration with 'some'",
    "every": "iteration with 'every'",
}
_EXPRESSION_TAGS = (
    *("literalExpression", "decisionTable", "context", "invocation", "list", "relation", "conditional"),
    *_UNSUPPORTED_EXPRESSIONS,
)


def create_located_error(element: XmlElement, line: int, cause: str) -> ModelError:
    """Create an error with `cause` at `line` of the DMN file, which is inside `element`."""
    return ModelError(f"Line {line}, {describe_element(element)}: {cause}{'.' * (cause[-1] not in '.?')}")


class DecisionReader:
    """Translates one document.

    Attributes:
        flow: The result of `read_decisions`.
    """

    def __init__(self, root: XmlElement, inferred_types: dict[FieldPath, ScalarType | None]) -> None:
        """Index the elements of `root`. The translation adds to `inferred_types`."""
        self._root, self._elements = root, dict[str, XmlElement]()
        for element in root.iterchildren(*_GRAPH_TAGS):
            name = normalize_name(require_attribute(element, "name"))
            if not name or self._elements.setdefault(name, element) is not element:
                raise create_element_error(element, f"the name {name!r} is empty or is used twice")
        self._elements_by_id = {element.get("id"): element for element in self._elements.values()}
        self._knowledge = {name: item for name, item in self._elements.items() if item.tag in _GRAPH_TAGS[2:]}
        field_names = [_get_field_name(element) for element in root.findall("inputData")]
        self._field_names = set(field_names)
        reserved_names = [*field_names, *map(_get_name, self._elements.values())]
        self.flow = flow = FlowBuilder(root, reserved_names, inferred_types)
        self._types = TypeResolver(root)
        self._expressions = expressions = ExpressionReader(
            flow, root, self._read_element, self._invoke_knowledge
        )
        self._checker = ConformanceChecker(
            flow,
            lambda element, term: expressions.read_tests(element, term, self._create_tests_environment()),
        )
        self._tables = TableReader(flow, self._types, expressions, self._checker)
        self._terms: dict[XmlElement, Term] = {}
        self._active_elements: list[XmlElement] = []
        self._input_checks: dict[int, Expression] = {}
        """For the dependency mask of an input that has allowed values, the condition that it is valid."""
        self._dependency_masks: dict[XmlElement, int] = {}
        self._invocations: dict[object, Term] = {}

    def read_decisions(self) -> None:
        """Append every input, decision and output to `flow`. Raise ModelError if one cannot be imported."""
        flow, root = self.flow, self._root
        for element in root.findall("import"):
            raise create_located_error(element, element.sourceline, create_subset_error(0, "an import").cause)
        require_child(root, "decision")
        flow.add_line("FLOW WITH nulls = dmn", root.sourceline)
        for index, element in enumerate(root.findall("inputData")):
            with self._enter_element(element):
                self._read_input(element, 1 << index)
        for element in self._sort_decisions():
            self._read_element(element)
        flow.add_line("", root.sourceline)
        for element in root.findall("decision"):
            flow.element, (step_name,) = element, self._terms[element].node.names
            if output_name := element.get(OUTPUT_ATTRIBUTE, _get_name(element)):
                alias = f"{quote_expression_name(output_name)} = " * (output_name != step_name)
                flow.add_line(f"OUTPUT {alias}{quote_expression_name(step_name)}", element.sourceline)

    @contextmanager
    def _enter_element(self, element: XmlElement) -> Iterator[None]:
        """Attribute lines and errors to `element`, and refuse recursion."""
        flow, active_elements, line = self.flow, self._active_elements, element.sourceline
        if element in active_elements:
            names = " → ".join(map(_get_name, [*active_elements[active_elements.index(element) :], element]))
            raise create_located_error(element, line, create_subset_error(line, f"recursion ({names})").cause)
        if len(active_elements) >= MAX_INVOCATION_DEPTH:
            raise create_located_error(
                element, line, f"invocations nest more than {MAX_INVOCATION_DEPTH} deep"
            )
        outer_element, flow.element = flow.element, element
        active_elements.append(element)
        try:
            yield
        except RuleTextError as error:
            raise create_located_error(element, max(error.line, line), error.cause) from None
        except ProgramSizeError as error:
            raise create_located_error(element, line, str(error)) from None
        except RecursionError:
            raise create_located_error(element, line, "expressions and invocations nest too deeply") from None
        active_elements.pop()
        flow.element = outer_element

    def _list_requirements(self, element: XmlElement) -> list[XmlElement]:
        """List the inputs, decisions and business knowledge models that `element` requires."""
        requirements = []
        for reference in element.iter("requiredInput", "requiredDecision", "requiredKnowledge"):
            if reference.getparent().tag in ("informationRequirement", "knowledgeRequirement"):
                href = require_attribute(reference, "href")
                if (requirement := self._elements_by_id.get(href.rpartition("#")[2])) is None:
                    raise create_element_error(reference, f"no element has the id in href={href[:120]!r}")
                requirements.append(requirement)
        return requirements

    def _sort_decisions(self) -> list[XmlElement]:
        """Order the decisions so that each follows those that it requires."""
        graph = {element: self._list_requirements(element) for element in self._root.findall("decision")}
        try:
            return [element for element in TopologicalSorter(graph).static_order() if element in graph]
        except CycleError as error:
            cycle = error.args[1]
            cause = f"these decisions form a cycle: {format_list(map(_get_name, cycle[::-1]))}"
            raise create_located_error(cycle[0], cycle[0].sourceline, cause) from None

    def _create_environment(self, element: XmlElement) -> Environment:
        """Create the scope of a decision or a business knowledge model."""
        bindings = {normalize_name(_get_name(item)): item for item in self._list_requirements(element)}
        return Environment(
            _get_name(element), bindings, self._elements if element.tag == "decision" else self._knowledge
        )

    def _create_tests_environment(self) -> Environment:
        """Create the scope of allowed values, input values and output values, which read no local name."""
        return Environment(_get_name(self.flow.element), {}, self._knowledge)

    def _read_input(self, element: XmlElement, dependency_mask: int) -> None:
        """Declare the fields of an input, and the step that checks its allowed values."""
        flow, name, line = self.flow, _get_field_name(element), element.sourceline
        item_type = self._types.resolve_type(element.find("variable"))
        self._dependency_masks[element] = dependency_mask
        self._terms[element] = term = declare_input(flow, (name,), item_type, dependency_mask, line)
        if conditions := self._checker.list_conditions(term, item_type, line):
            is_valid = flow.create_term(combine_conditions(NodeKind.AND, conditions))
            self._input_checks[dependency_mask] = flow.bind_term(f"{name} is valid", is_valid, line).node

    def _read_element(self, element: XmlElement) -> Term:
        """Return the term of an input or a decision. A decision that depends on an invalid input is null."""
        if element not in self._terms:
            flow, name, line = self.flow, _get_name(element), element.sourceline
            with self._enter_element(element):
                flow.add_line("", line)
                if _find_expression(element) is None:
                    flow.add_warning(line, "the decision has no logic, so it is always null")
                term = self._read_typed_child(element, self._create_environment(element))
                conditions = self._list_input_checks(element)
                term = self._checker.guard_term(term, conditions, line)
                step_name = flow.create_unique_name(name) if name in self._field_names else name
                self._terms[element] = flow.add_value_step(step_name, term, line)
        for reader in self._active_elements:
            reader_mask = self._dependency_masks.get(reader, 0)
            self._dependency_masks[reader] = reader_mask | self._dependency_masks[element]
        return self._terms[element]

    def _list_input_checks(self, decision: XmlElement) -> list[Expression]:
        """List the validity condition of each input that `decision` requires or reads, even indirectly."""
        dependency_mask = self._dependency_masks.get(decision, 0)
        for requirement in self._list_requirements(decision):
            dependency_mask |= self._dependency_masks.get(requirement, 0)
        self._dependency_masks[decision] = dependency_mask
        return [condition for mask, condition in self._input_checks.items() if mask & dependency_mask]

    def _read_typed_child(self, parent: XmlElement, environment: Environment) -> Term:
        """Translate the expression of a decision or a context entry, and apply the type of its variable."""
        item_type = self._types.resolve_type(parent.find("variable"))
        term = self._read_expression(_find_expression(parent), environment, item_type)
        return self._checker.conform_term(term, item_type, environment.step_name, parent.sourceline)

    def _read_expression(
        self, element: XmlElement | None, environment: Environment, result_type: ItemType | None = None
    ) -> Term:
        """Translate a boxed expression. An absent one is null."""
        if element is None:
            return self.flow.null
        flow, line = self.flow, element.sourceline
        flow.count_operation(line)
        match element.tag:
            case "literalExpression":
                return self._expressions.read_literal(element, environment)
            case "decisionTable":
                declared_type = self._types.resolve_type(element)
                table_type = result_type if result_type and declared_type == ItemType() else declared_type
                return self._tables.read_table(element, environment, table_type)
            case "context":
                return self._read_context(element, environment)
            case "invocation":
                return self._read_invocation(element, environment)
            case "conditional":
                return self._read_conditional(element, environment)
            case "list":
                items = [
                    self._read_expression(item, environment)
                    for item in element.iterchildren(*_EXPRESSION_TAGS)
                ]
            case "relation":
                items = [self._read_relation_row(row, environment) for row in element.findall("row")]
            case _:
                raise create_subset_error(line, _UNSUPPORTED_EXPRESSIONS[element.tag])
        return flow.apply_node(Expression(NodeKind.LIST, line=line), items)

    def _read_relation_row(self, row: XmlElement, environment: Environment) -> Term:
        """Translate a row of a relation to a structure."""
        names = [require_attribute(column, "name") for column in row.getparent().findall("column")]
        cells = [self._read_expression(cell, environment) for cell in row.iterchildren(*_EXPRESSION_TAGS)]
        if len(cells) != len(names):
            raise create_element_error(row, f"the row has {len(cells)} cells for {len(names)} columns")
        return self.flow.create_structure(
            environment.step_name, dict(zip(names, cells, strict=True)), row.sourceline
        )

    def _read_conditional(self, element: XmlElement, environment: Environment) -> Term:
        """Translate a boxed conditional. Unlike FEEL's `if`, it is null if its condition is not a boolean."""
        operations, line = self._expressions.operations, element.sourceline
        condition, *branches = (
            self._read_expression(_find_expression(require_child(element, tag)), environment)
            for tag in ("if", "then", "else")
        )
        if operations.require_type(condition, ScalarType.BOOLEAN, line) is not condition:
            return self.flow.null
        return operations.apply_operator(Expression(NodeKind.IF, line=line), [condition, *branches])

    def _read_context(self, context: XmlElement, environment: Environment) -> Term:
        """Translate a context to its result entry, or else to a structure of its entries."""
        members: dict[str, Term] = {}
        for entry in context.findall("contextEntry"):
            if (variable := entry.find("variable")) is None:
                if next(entry.itersiblings("contextEntry"), None) is not None:
                    raise create_element_error(entry, "only the last entry of a context can have no variable")
                return self._read_expression(_find_expression(entry), environment)
            if (name := require_attribute(variable, "name")) in members:
                raise create_element_error(variable, f"the context has two entries called {name!r}")
            entry_environment = environment.enter_entry(name)
            term = self._read_typed_child(entry, entry_environment)
            members[name] = self.flow.bind_term(entry_environment.step_name, term, entry.sourceline)
            environment = environment.bind_name(name, members[name])
        return self.flow.create_structure(environment.step_name, members, context.sourceline)

    def _read_invocation(self, invocation: XmlElement, environment: Environment) -> Term:
        """Translate a boxed invocation."""
        name = normalize_name(require_child(invocation, "literalExpression").findtext("text", ""))
        arguments = {}
        for binding in invocation.findall("binding"):
            parameter_name = normalize_name(require_attribute(require_child(binding, "parameter"), "name"))
            argument_environment = environment.enter_entry(parameter_name)
            arguments[parameter_name] = self._read_expression(_find_expression(binding), argument_environment)
        return self._expressions.call_function(name, (), arguments, environment, invocation.sourceline)

    def _invoke_knowledge(
        self,
        knowledge: XmlElement,
        arguments: Sequence[Term],
        named_arguments: Mapping[str, Term],
        caller: Environment,
        line: int,
    ) -> Term:
        """Inline a business knowledge model. It is null where an argument is outside its parameter's type."""
        flow, name = self.flow, _get_name(knowledge)
        logic = require_child(knowledge, "encapsulatedLogic")
        kind = next((value for key, value in logic.attrib.items() if key.endswith("kind")), "FEEL")
        if kind not in ("FEEL", "F"):
            raise create_subset_error(line, f"the {kind[:60]} function {name!r}")
        parameters = {
            normalize_name(require_attribute(item, "name")): item for item in logic.findall("formalParameter")
        }
        if not named_arguments.keys() <= parameters.keys() or (
            not named_arguments and len(arguments) != len(parameters)
        ):
            actual = f"({', '.join(named_arguments)})" if named_arguments else f"{len(arguments)} arguments"
            error = RuleTextError(line, 1, f"{name!r} takes ({', '.join(parameters)}), not {actual}")
            return self._expressions.operations.convert_type_error(
                error, [*arguments, *named_arguments.values()]
            )
        terms = named_arguments or dict(zip(parameters, arguments, strict=True))
        key = (
            knowledge,
            *((item, term.node, term.untyped_paths, term.unsupported_name) for item, term in terms.items()),
        )
        if key not in self._invocations:
            environment = replace(
                self._create_environment(knowledge), step_name=caller.enter_entry(name).step_name
            )
            conditions = []
            for parameter_name, parameter in parameters.items():
                step_name, item_type = (
                    environment.enter_entry(parameter_name).step_name,
                    self._types.resolve_type(parameter),
                )
                term, checks = self._checker.coerce_term(
                    terms.get(parameter_name, flow.null), item_type, step_name, line
                )
                environment = environment.bind_name(parameter_name, flow.bind_term(step_name, term, line))
                conditions += checks
            with self._enter_element(knowledge):
                result = self._read_expression(_find_expression(logic), environment)
            result = self._checker.guard_term(result, conditions, line)
            self._invocations[key] = flow.bind_term(environment.step_name, result, line)
        return self._invocations[key]


def _get_name(element: XmlElement) -> str:
    """Return the name of `element` on one line."""
    return " ".join(element.get("name", "").splitlines()).strip()


def _get_field_name(element: XmlElement) -> str:
    """Return the name under which callers send the input `element`."""
    return str(element.get(FIELD_ATTRIBUTE) or _get_name(element))


def _find_expression(parent: XmlElement) -> XmlElement | None:
    """Return the boxed expression that is a child of `parent`, or None."""
    return next(parent.iterchildren(*_EXPRESSION_TAGS), None)
