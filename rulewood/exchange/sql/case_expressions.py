"""SQL CASE expressions that select a value by the matching rule."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise

from rulewood.core.schema import Feature
from rulewood.exchange.sql.dialects import SqlDialect, join_terms
from rulewood.exchange.sql.predicates import SQL_TRUE, ColumnPredicateBuilder, EncodedPredicateBuilder
from rulewood.rules.atoms import build_boxes
from rulewood.rules.compiler import RuleCompiler
from rulewood.rules.conditions import Condition

_MAX_LOOKUP_BRANCHES = 32


def build_case_expression(branches: Iterable[tuple[str, str]], default: str) -> str:
    """Build a CASE expression from (predicate, value) pairs, omitting unreachable and redundant branches."""
    live_branches = []
    for test, value in branches:
        if test == SQL_TRUE:
            default = value
            break
        live_branches.append((test, value))
    while live_branches and live_branches[-1][1] == default:
        live_branches.pop()
    lines = [*(f"WHEN {test} THEN {value}" for test, value in live_branches), f"ELSE {default}"]
    return "CASE " + "\n    ".join(lines) + " END" if live_branches else default


def build_lookup_expression(index: str, values: Sequence[str], first_index: int = 0) -> str:
    """Select `values[index - first_index]` in SQL: the last for a larger index, and NULL for NULL."""
    starts = [start for start in range(len(values)) if not start or values[start] != values[start - 1]]

    def build_subtree(runs: Sequence[int]) -> str:
        """Select among the runs of equal values that start at `runs`."""
        if len(runs) == 1:
            return values[runs[0]]
        size = -(-len(runs) // _MAX_LOOKUP_BRANCHES)
        groups = [runs[start : start + size] for start in range(0, len(runs), size)]
        branches = [
            f"WHEN {index} < {first_index + next_group[0]} THEN {build_subtree(group)}"
            for group, next_group in pairwise(groups)
        ]
        return f"CASE {' '.join(branches)} WHEN {index} IS NOT NULL THEN {build_subtree(groups[-1])} END"

    return build_subtree(starts) if len(starts) > 1 else f"CASE WHEN {index} IS NOT NULL THEN {values[0]} END"


def build_name_list(predicates_by_name: Mapping[str, Iterable[str]], dialect: SqlDialect) -> str:
    """Build SQL for the comma-separated names that have a true predicate, or NULL if none has."""
    empty_string = dialect.quote_string("")
    names = [
        build_case_expression(
            [(join_terms("OR", list(predicates)), dialect.quote_string(f", {name}"))], empty_string
        )
        for name, predicates in predicates_by_name.items()
    ]
    return f"NULLIF(SUBSTR({dialect.concatenate_strings(names)}, 3), {empty_string})"


class RuleSqlBuilder:
    """Builds SQL for the conditions of `rules`, on the columns of the table named `alias`.

    If `encoded_columns` is not None, it has the SQL for each feature's encoded value, which is read instead.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        rules: Sequence[Sequence[Condition]],
        dialect: SqlDialect,
        alias: str = "",
        encoded_columns: Sequence[str] | None = None,
    ) -> None:
        self._atoms, self._boxes = build_boxes(features, rules)
        self.column_builders = [
            ColumnPredicateBuilder(atoms, dialect, alias)
            if encoded_columns is None
            else EncodedPredicateBuilder(atoms, dialect, encoded_columns[index])
            for index, atoms in enumerate(self._atoms)
        ]

    @cached_property
    def predicates(self) -> list[str]:
        """The SQL predicate of each rule."""
        return [
            join_terms(
                "AND",
                [self.column_builders[input_index].build_predicate(mask) for input_index, mask in box.items()]
                or [SQL_TRUE],
            )
            for box in self._boxes
        ]

    def build_first_match(self, values: Sequence[str]) -> str:
        """Build SQL that selects the element of `values` for the first matching rule.

        The result is a tree of nested tests, unless a flat list of the rules has fewer tests.
        """
        compiler, root, subtree_sizes = self._graph
        if subtree_sizes[root] > sum(map(len, self._boxes)):
            return build_case_expression(zip(self.predicates, values, strict=True), "NULL")
        leaf_values = ["NULL", *values]

        def build_subtree(node: int) -> str:
            """Build the CASE expression of the subtree at `node`."""
            # The larger child continues the same CASE, so nesting is logarithmic: 20 for a million rules.
            branches = []
            while node >= len(leaf_values):
                input_index, mask, node, nested_node = compiler.branch_nodes[node - len(leaf_values)]
                if subtree_sizes[nested_node] > subtree_sizes[node]:
                    mask, node, nested_node = self._atoms[input_index].full_mask & ~mask, nested_node, node
                branches.append(
                    (self.column_builders[input_index].build_predicate(mask), build_subtree(nested_node))
                )
            return build_case_expression(branches, leaf_values[node])

        return build_subtree(root)

    @cached_property
    def _graph(self) -> tuple[RuleCompiler, int, list[int]]:
        """The compiler, the root node, and each node's test count after shared nodes are expanded."""
        compiler = RuleCompiler(self._atoms, self._boxes)
        root = compiler.compile_first_match(range(len(self._boxes)))
        subtree_sizes = [0] * (len(self._boxes) + 1)
        for branch in compiler.branch_nodes:
            subtree_sizes.append(1 + subtree_sizes[branch.low_child] + subtree_sizes[branch.high_child])
        return compiler, root, subtree_sizes
