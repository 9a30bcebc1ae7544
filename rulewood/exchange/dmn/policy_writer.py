"""The decision tables of a policy's rules, bands and fallback. See `DecisionCompiler` for their meaning."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from rulewood.core.schema import Feature
from rulewood.exchange.dmn.cells import convert_condition, create_equality_tests
from rulewood.exchange.dmn.document import DmnDocument, SparseRow, TypedExpression
from rulewood.exchange.dmn.feature_writer import mask_expression
from rulewood.exchange.dmn.rule_set_writer import convert_conditions
from rulewood.exchange.dmn.scope_writer import ScopeWriter
from rulewood.exchange.dmn.vocabulary import NULL, create_literal, create_operation
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import ScalarType, is_null_type
from rulewood.flows.decision_compiler import DecisionCompiler, is_null_test
from rulewood.policy.fallback import FALLBACK_SOURCE, MISSING_VALUE, FallbackCheck
from rulewood.policy.steps import TableHitPolicy


def iter_check_rows(
    check: FallbackCheck,
    read_feature: Callable[[Feature], TypedExpression],
    other_cells: Mapping[Expression, Expression | None],
) -> Iterator[SparseRow]:
    """Yield the rows that give the `decided_by` text of `check` where it matches and `other_cells` hold."""
    node, scalar_type = read_feature(check.feature)
    for condition in check.conditions:
        cells = {**other_cells, node: convert_condition(condition, scalar_type)}
        yield cells, [_create_doubt_text(check.feature.name, check.trigger.name)]


def _create_doubt_text(name: str, trigger_name: str) -> Expression:
    """Create the `decided_by` text of a fallback decision."""
    return create_literal(f"{FALLBACK_SOURCE}: {name} is {trigger_name}")


class PolicyWriter:
    """Writes the decisions of one policy.

    Attributes:
        doubt: The `decided_by` text where the fallback decides, and otherwise null.
        columns: The decision, `decided_by`, and the outputs of the rules and bands.
    """

    def __init__(
        self,
        document: DmnDocument,
        prefix: str,
        decider: DecisionCompiler,
        values: ScopeWriter,
        source_doubts: Mapping[int, Expression],
    ) -> None:
        """Add the tables. `source_doubts` has the doubt of each MODEL step's result, by its source index."""
        self._document, self._prefix, self._decider, self._values = document, prefix, decider, values
        self._policy = policy = decider.policy
        names = ["rule", "decision", "decided_by", *policy.clause_output_names]
        rows = list(map(self._create_clause_row, range(len(decider.clauses))))
        self._number, decision, decided_by, *outputs = document.add_sparse_table(
            f"{prefix}policy", TableHitPolicy.FIRST, names, rows
        )
        self._outputs = dict(zip(policy.clause_output_names, outputs, strict=True))
        rows = list(self._iter_doubt_rows(source_doubts)) if policy.fallback_decision is not None else []
        (self.doubt,) = document.add_sparse_table(f"{prefix}fallback", TableHitPolicy.FIRST, ["doubt"], rows)
        self.columns = {"decision": decision, "decided_by": decided_by, **self._outputs}
        if self.doubt != NULL:
            is_trusted = create_operation(NodeKind.EQUAL, self.doubt, NULL)
            self.columns = {
                "decision": create_operation(
                    NodeKind.IF, is_trusted, decision, create_literal(policy.fallback_decision)
                ),
                "decided_by": create_operation(NodeKind.IF, is_trusted, decided_by, self.doubt),
                **{name: mask_expression(is_trusted, node) for name, node in self._outputs.items()},
            }

    def _read_tested_value(self, name: str) -> TypedExpression:
        """Return the value that the conditions of rules on `name` test."""
        fields = self._values.scope.fields
        value = self._values.read_feature(fields[name]) if name in fields else self._values.read_value(name)
        assert value
        return value

    def _read_result_column(self, name: str) -> TypedExpression:
        """Return the result column that a band tests."""
        scalar_type = ScalarType.TEXT if name == "prediction" else ScalarType.NUMBER
        return TypedExpression(self._values.result_columns[name], scalar_type)

    def _create_clause_row(self, index: int) -> SparseRow:
        """Create the row of a rule or a band, whose first output is its one-based number."""
        clause, policy = self._decider.clauses[index], self._policy
        read_value = self._read_tested_value if index < len(policy.rules) else self._read_result_column
        outputs = {
            name: create_literal(value if isinstance(value, str) else float(value))
            for name, value in clause.outputs
        }
        outputs |= {name: self._values.write_expression(node) for name, node in clause.computed_outputs}
        constants: tuple[float | str, ...] = (
            index + 1.0,
            clause.decision,
            self._decider.decisions[index].decided_by,
        )
        return convert_conditions(clause.conditions, read_value), [
            *map(create_literal, constants),
            *(outputs.get(name, NULL) for name in policy.clause_output_names),
        ]

    def _exclude_rules(self, are_excluded: Sequence[bool]) -> dict[Expression, Expression | None]:
        """Return the cell that holds unless a rule for which `are_excluded` is true has matched."""
        numbers = [index + 1.0 for index, is_excluded in enumerate(are_excluded) if is_excluded]
        return {self._number: create_equality_tests(numbers, True)}

    def _iter_doubt_rows(self, source_doubts: Mapping[int, Expression]) -> Iterator[SparseRow]:
        """Yield the rows of the fallback table, in order of precedence."""
        decider, policy = self._decider, self._policy
        checks, exemptions = decider.list_input_checks()
        for check, are_exempt in zip(checks, exemptions.T.tolist(), strict=True):
            yield from iter_check_rows(check, self._values.read_feature, self._exclude_rules(are_exempt))
        if not policy.is_computed:
            return
        for index, doubt in source_doubts.items():
            if doubt != NULL:
                cells = self._exclude_rules(decider.list_knock_outs(1 << index))
                yield {**cells, doubt: create_equality_tests([None], True)}, [doubt]
        yield from self._iter_null_test_rows()
        for name, node in self._outputs.items():
            numbers = [
                index + 1.0
                for index, clause in enumerate(decider.clauses)
                if clause.decision in policy.approvals
                and (expression := dict(clause.computed_outputs).get(name))
                and not is_null_type(self._values.scope.compiler.compile_expression(expression))
            ]
            cells = {self._number: create_equality_tests(numbers), node: create_equality_tests([None])}
            yield cells, [_create_doubt_text(name, MISSING_VALUE.name)]

    def _iter_null_test_rows(self) -> Iterator[SparseRow]:
        """Yield the rows for a null that makes the deciding rule, or an earlier one, undetermined."""
        rules = self._policy.rules
        lenient_rows = [
            (
                convert_conditions(
                    [
                        item if is_null_test(item) else replace(item, matches_missing=True)
                        for item in rule.conditions
                    ],
                    self._read_tested_value,
                ),
                [create_literal(index + 1.0)],
            )
            for index, rule in enumerate(rules)
        ]
        name = f"{self._prefix}first possible rule"
        (first_number,) = self._document.add_sparse_table(name, TableHitPolicy.FIRST, ["rule"], lenient_rows)
        for name in self._decider.tested_registers:
            numbers = [
                index + 1.0
                for index, rule in enumerate(rules)
                if any(item.feature == name and not is_null_test(item) for item in rule.conditions)
            ]
            cells = self._exclude_rules(self._decider.list_knock_outs(0)) | {
                first_number: create_equality_tests(numbers),
                self._read_tested_value(name).node: create_equality_tests([None]),
            }
            yield cells, [_create_doubt_text(name, MISSING_VALUE.name)]
