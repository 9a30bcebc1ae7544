"""A DMN 1.5 document under construction. Its expressions are syntax trees of standard FEEL."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from lxml import etree

from rulewood.core.schema import Feature
from rulewood.errors import ModelError
from rulewood.exchange.dmn.cells import create_bounds_tests
from rulewood.exchange.dmn.vocabulary import (
    ANY_VALUE,
    EXTENSION_NAMESPACE,
    FEEL_KEYWORDS,
    FEEL_TYPE_NAMES,
    FIELD_ATTRIBUTE,
    NULL,
    OUTPUT_ATTRIBUTE,
    TRUE,
    create_call,
    create_literal,
    create_member,
    create_name,
)
from rulewood.exchange.pmml.elements import XmlElement, create_element
from rulewood.expressions.formatting import format_expression, format_literal
from rulewood.expressions.functions import FUNCTIONS
from rulewood.expressions.syntax import Expression, NodeKind, iter_name_nodes
from rulewood.expressions.typed_values import ScalarType
from rulewood.flows.conversions import SCALAR_TYPES
from rulewood.flows.language.parser import MAX_TABLE_CELLS
from rulewood.flows.scope import iter_step_expressions
from rulewood.policy.steps import TableHitPolicy, TableOutput, TableRow, TableStep

_MODEL_NAMESPACE = "https://www.omg.org/spec/DMN/20230324/MODEL/"
_INVALID_NAME_PART = re.compile(r"[^\w/'-]|(?<!\w)[/'-]|[/'-](?!\w)")

SparseRow: TypeAlias = tuple[Mapping[Expression, Expression | None], Sequence[Expression]]
"""The tests of a rule by input expression, and its outputs. A test is None if no value passes it."""
_FieldTree: TypeAlias = "Feature | dict[str, _FieldTree]"


class TypedExpression(NamedTuple):
    """A FEEL expression of a scalar."""

    node: Expression
    type: ScalarType


def convert_to_feel_name(name: str) -> str:
    """Return `name` if every FEEL parser accepts it, and otherwise a similar name."""
    words = _INVALID_NAME_PART.sub(" ", name).split()
    text = ("_" if FEEL_KEYWORDS.intersection(re.findall(r"\w+", name)) else " ").join(words[:20])
    if FEEL_KEYWORDS.intersection(re.findall(r"\w+", text)):
        text = re.sub(r"\W", "_", text) + "_"
    return text if text[:1].isalpha() or text.startswith("_") else f"_{text}"


def read_member(base: Expression, name: str) -> Expression:
    """Return the FEEL expression for the member `name` of `base`."""
    is_valid = convert_to_feel_name(name) == name
    return create_member(base, name) if is_valid else create_call("get value", base, create_literal(name))


class DmnDocument:
    """Collects input data and decisions, and gives each a unique, valid name.

    Attributes:
        inputs: The expression that reads each field.
    """

    def __init__(self, fields: Sequence[Feature], output_names: Iterable[str]) -> None:
        """Declare the input data for `fields`, and reserve a decision's name for each of `output_names`."""
        self._used_names = {*FUNCTIONS, "replace", "get value"} - {"trim", "round"}
        self._item_definitions: list[XmlElement] = []
        self._elements: dict[str, XmlElement] = {}
        self._requirements: dict[str, list[str]] = {}
        self._outputs: dict[str, None] = {}
        self.inputs: dict[str, TypedExpression] = {}
        for field_name, tree in _group_fields(fields).items():
            self._add_input(field_name, tree)
        self._output_names = {name: self._create_unique_name(name) for name in output_names}

    def add_decision(self, name: str, logic: Expression | TableStep, is_output: bool = False) -> Expression:
        """Add a decision, and return the expression that reads it."""
        feel_name = self._output_names[name] if is_output else self._create_unique_name(name)
        nodes = [logic] if isinstance(logic, Expression) else iter_step_expressions(logic)
        requirements = list(dict.fromkeys(item.names[0] for node in nodes for item in iter_name_nodes(node)))
        element = create_element("decision", create_element("variable", name=feel_name), name=feel_name)
        element.set("id", f"decision_{len(self._requirements) + 1}")
        if not is_output or feel_name != name:
            element.set(OUTPUT_ATTRIBUTE, name * is_output)
        for requirement in map(self._elements.__getitem__, requirements):
            tag = "requiredInput" if requirement.tag == "inputData" else "requiredDecision"
            element.append(
                create_element(
                    "informationRequirement", create_element(tag, href=f"#{requirement.get('id')}")
                )
            )
        element.append(
            _create_text_element("literalExpression", logic)
            if isinstance(logic, Expression)
            else _create_table(logic)
        )
        self._elements[feel_name], self._requirements[feel_name] = element, requirements
        if is_output:
            self._outputs[feel_name] = None
        return create_name(feel_name)

    def bind_expression(self, name: str, node: Expression) -> Expression:
        """Return `node` if it is a name or a literal, and otherwise a new decision of it."""
        return node if node.kind in (NodeKind.NAME, NodeKind.LITERAL) else self.add_decision(name, node)

    def add_sparse_table(
        self, name: str, hit_policy: TableHitPolicy, output_names: Sequence[str], rows: Sequence[SparseRow]
    ) -> list[Expression]:
        """Add a table with a column for each input that `rows` test, and return an expression per output."""
        rows = [(tests, outputs) for tests, outputs in rows if None not in tests.values()]
        if not rows:
            return [NULL] * len(output_names)
        columns = tuple(dict.fromkeys(column for tests, _ in rows for column in tests)) or (TRUE,)
        if (len(columns) + len(output_names)) * len(rows) > MAX_TABLE_CELLS:
            raise ModelError(
                f"The DMN table {name!r} would have more than the limit of {MAX_TABLE_CELLS:,} cells."
            )
        used_names: set[str] = set()
        outputs = tuple(TableOutput(_reserve_name(output_name, used_names)) for output_name in output_names)
        table_rows = tuple(
            TableRow(tuple(tests.get(column) or ANY_VALUE for column in columns), tuple(results))
            for tests, results in rows
        )
        table = self.add_decision(name, TableStep(name, hit_policy, columns, outputs, table_rows))
        return [table] if len(outputs) == 1 else [create_member(table, output.name) for output in outputs]

    def create_structure(self, members: Mapping[str, Expression]) -> Expression:
        """Create a context. A member that reads a name that an earlier key hides becomes a decision."""
        self._used_names.update(members)
        earlier_keys, nodes = set[str](), []
        for key, node in members.items():
            is_hidden = any(item.names[0] in earlier_keys for item in iter_name_nodes(node))
            nodes.append(self.add_decision(key, node) if is_hidden else node)
            earlier_keys.add(key)
        return Expression(NodeKind.STRUCTURE, tuple(nodes), tuple(members))

    def format_document(self, name: str) -> str:
        """Return the XML of the input data, the outputs, and the decisions that the outputs require."""
        required_names = set(self._outputs)
        for decision_name, requirements in reversed(self._requirements.items()):
            required_names.update(requirements if decision_name in required_names else ())
        intermediate_names = [
            item for item in self._requirements if item in required_names and item not in self._outputs
        ]
        root = etree.Element(
            f"{{{_MODEL_NAMESPACE}}}definitions",
            {
                "id": "definitions",
                "name": name,
                "namespace": f"{EXTENSION_NAMESPACE}:model",
                "exporter": "Rulewood",
            },
            {None: _MODEL_NAMESPACE, "rulewood": EXTENSION_NAMESPACE},
        )
        root.extend(self._item_definitions)
        root.extend(element for element in self._elements.values() if element.tag == "inputData")
        root.extend(self._elements[item] for item in (*intermediate_names, *self._output_names.values()))
        etree.cleanup_namespaces(root, {"rulewood": EXTENSION_NAMESPACE})
        content: bytes = etree.tostring(root, encoding="UTF-8", xml_declaration=True, pretty_print=True)
        return content.decode()

    def _create_unique_name(self, name: str) -> str:
        """Reserve and return a valid name for an input or a decision."""
        return _reserve_name(name, self._used_names)

    def _add_input(self, field_name: str, tree: _FieldTree) -> None:
        """Add the input data of a field, or of a structure of fields."""
        name = self._create_unique_name(field_name)
        definition = self._create_item(
            "itemDefinition", f"tInput{len(self._item_definitions) + 1}", tree, (name,)
        )
        if [child.tag for child in definition] == ["typeRef"]:
            type_name = definition[0].text
        else:
            type_name = definition.get("name")
            self._item_definitions.append(definition)
        variable = create_element("variable", name=name, typeRef=type_name)
        self._elements[name] = create_element(
            "inputData", variable, name=name, id=f"input_{len(self._elements) + 1}"
        )
        if name != field_name:
            self._elements[name].set(FIELD_ATTRIBUTE, field_name)

    def _create_item(self, tag: str, name: str, tree: _FieldTree, path: tuple[str, ...]) -> XmlElement:
        """Create the item definition or component of `tree`, whose value FEEL reads at `path`."""
        if isinstance(tree, dict):
            components = (
                self._create_item("itemComponent", key, member, (*path, key)) for key, member in tree.items()
            )
            return create_element(tag, *components, name=name)
        scalar_type = SCALAR_TYPES.get(tree.kind, ScalarType.TEXT)
        self.inputs[tree.name] = TypedExpression(create_name(*path), scalar_type)
        element = create_element(tag, create_element("typeRef", text=FEEL_TYPE_NAMES[scalar_type]), name=name)
        if tree.bounds:
            element.append(
                _create_text_element("allowedValues", create_bounds_tests(tree.bounds, scalar_type))
            )
        return element


def _reserve_name(name: str, used_names: set[str]) -> str:
    """Add to `used_names`, and return, a valid name that is like `name` and is not in it."""
    unique_name = name = convert_to_feel_name(name)
    number = 1
    while unique_name in used_names:
        number += 1
        unique_name = f"{name}_{number}"
    used_names.add(unique_name)
    return unique_name


def _group_fields(fields: Sequence[Feature]) -> dict[str, _FieldTree]:
    """Nest the `fields` whose dotted names FEEL can read as paths. Any other field is at the top level."""
    names, trees = {field.name for field in fields}, dict[str, _FieldTree]()
    for field in fields:
        parts = field.name.split(".")
        has_field_prefix = any(".".join(parts[:length]) in names for length in range(1, len(parts)))
        if has_field_prefix or any(convert_to_feel_name(part) != part for part in parts[1:]) or not parts[0]:
            parts = [field.name]
        parent: _FieldTree = trees
        for index, part in enumerate(parts, 1):
            assert isinstance(parent, dict)
            parent = parent.setdefault(part, field if index == len(parts) else {})
    return trees


def _format_feel(node: Expression) -> str:
    """Format `node`. Only the key of a context can be an invalid name, and it is then a string."""
    return format_expression(
        node, lambda name: name if convert_to_feel_name(name) == name else format_literal(name)
    )


def _create_text_element(tag: str, *nodes: Expression) -> XmlElement:
    """Create an element whose <text> is `nodes`, separated by commas."""
    return create_element(tag, create_element("text", text=", ".join(map(_format_feel, nodes))))


def _create_table(step: TableStep) -> XmlElement:
    """Create the decision table of `step`."""
    hit_policy, aggregation = step.hit_policy.upper(), None
    if hit_policy.startswith("COLLECT "):
        hit_policy, aggregation = hit_policy.split()
    table = create_element("decisionTable", hitPolicy=hit_policy, aggregation=aggregation)
    table.extend(
        create_element("input", _create_text_element("inputExpression", node)) for node in step.inputs
    )
    for output in step.outputs:
        table.append(clause := create_element("output", name=output.name if len(step.outputs) > 1 else None))
        if output.priorities:
            clause.append(_create_text_element("outputValues", *output.priorities))
        if output.default:
            clause.append(_create_text_element("defaultOutputEntry", output.default))
    for row in step.rows:
        table.append(rule := create_element("rule"))
        rule.extend(_create_text_element("inputEntry", tests) for tests in row.tests)
        rule.extend(_create_text_element("outputEntry", node) for node in row.outputs)
    return table
